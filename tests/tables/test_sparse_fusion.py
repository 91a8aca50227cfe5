"""An ordinary step keeps a table's gradient sparse: no table-sized copy, temporary or pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import BF16, Program, assert_close, assert_same_change, normal, ours, step_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive

ROWS, WIDTH = 20_000, 8
IDS = np.random.default_rng(0).integers(0, 50, (16, 5))

quiet = pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")


def assert_sparse(program):
    assert len(program.calls("table_step")) == 1
    assert program.copies(at_least=ROWS) == []
    assert max(program.sizes("fusion"), default=0) < ROWS
    assert program.temporary_bytes < ROWS * WIDTH


def recipe(backend, sparse="rowwise_decay"):
    def labels(params):
        return jax.tree.map(lambda p: "tables" if len(p) == ROWS else "dense", params)

    optimizers = {"tables": ours(sparse, backend), "dense": ours("adamw", backend)}
    return optax.chain(
        jk.clip_by_global_norm(0.1, backend=backend), optax.partition(optimizers, labels)
    )


def check(loss, differentiate, params=None, sparse="rowwise_decay"):
    """The step is sparse, and equals the one that materialises JAX's own gradient."""
    params = params or {"table": normal(0, (ROWS, WIDTH)), "head": normal(1, WIDTH)}
    tx, dense_tx = recipe("native", sparse), recipe("auto", sparse)
    gradients = jax.jit(jax.grad(loss))(params, IDS)
    want, _ = jax.jit(step_of(dense_tx))(params, dense_tx.init(params), gradients)

    def step(params, state, ids):
        value, gradients = differentiate(loss)(params, ids)
        return *step_of(tx)(params, state, gradients), value

    args = jax.tree.map(jnp.copy, params), tx.init(params), IDS
    program = Program(jax.jit(step, donate_argnums=(0, 1)), *args)
    assert_sparse(program)
    assert_same_change(program.compiled(*args)[0], want, params)
    return program


def headed(lookup):
    return lambda params, ids: jnp.sin(lookup(params["table"], ids) @ params["head"]).sum()


@pytest.mark.wide
@quiet
@pytest.mark.parametrize(
    "loss",
    [
        headed(jk.embedding_lookup),
        headed(lambda t, ids: jk.embedding_bag(t, ids, pooling="mean")),
        headed(lambda t, ids: jk.embedding_bag(t, ids.ravel(), ids[:, 0] % 7)),
        headed(jax.vmap(jk.embedding_bag, (None, 0))),
        lambda p, ids: jk.embedding_lookup(p["table"], ids).sum(),
        lambda p, ids: jk.embedding_bag(p["table"], ids, weights=p["head"][ids % 8]).sum(),
    ],
    ids=["lookup", "padded", "ragged", "vmap", "linear", "weights"],
)
def test_with_plain_jax_grad(loss):
    program = check(loss, jax.value_and_grad)
    assert (
        len(program.calls("table_sort")) + len(program.calls("table_join")) == 1
    )  # The clip and the step share it.


@pytest.mark.wide
@quiet
@pytest.mark.parametrize(
    "sparse", ["lazy_adam", "every_row_adam", "sparse_adagrad", "sparse_ftrl", "sgd"]
)
def test_every_optimizer(sparse):
    check(headed(jk.embedding_bag), jax.value_and_grad, sparse=sparse)


@pytest.mark.wide
@quiet
@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, ids: (
            jk.embedding_lookup(t, ids[:, 0].astype(jnp.uint32))
            * jk.embedding_bag(t, ids, weights=ids / 9)
        ),
        jax.jit(jk.embedding_bag),
        jax.checkpoint(lambda t, ids: jnp.tanh(jax.jit(jk.embedding_bag)(t, ids) + t[ids[:, 1]])),
        lambda t, ids: jnp.take(t, ids - 25, axis=0),
        lambda t, ids: jnp.take(t, ids * 1000 - 9, axis=0, mode="clip"),
        lambda t, ids: jnp.take(t, ids * 1000, axis=0, mode="fill", fill_value=0),
        lambda t, ids: nn.Embed(ROWS, WIDTH).apply({"params": {"embedding": t}}, ids),
        lambda t, ids: jnp.ones(WIDTH),
    ],
    ids=["twice", "jit", "remat", "wrapped", "clipped", "dropped", "embed", "unused"],
)
def test_with_our_value_and_grad(lookup):
    check(headed(lookup), jk.value_and_grad)


@quiet
def test_many_tables():
    params = [normal(i, (ROWS, WIDTH)) for i in range(6)]
    check(lambda p, ids: sum(jnp.sin(t[ids]).sum() for t in p), jk.value_and_grad, params)


def test_an_embed_that_computes_in_bfloat16_stays_sparse():
    embed, tx = nn.Embed(ROWS, WIDTH, dtype=BF16), ours("rowwise")

    def step(params, state, ids):
        _, gradients = jk.value_and_grad(lambda p: embed.apply(p, ids).astype("f").sum())(params)
        return step_of(tx)(params, state, gradients)

    params = embed.init(jax.random.key(0), IDS)
    assert_sparse(Program(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), IDS))


def test_value_and_grad_keeps_jaxs_interface():
    def loss(scale, table, flag, *, ids):
        picked = table[ids] if flag == "rows" else table
        return scale * picked.sum(), {"name": "aux", "rows": picked}

    def run(differentiate):
        def step(table):
            (value, aux), gradients = differentiate(loss, (0, 1), has_aux=True)(
                2.0, table, "rows", ids=IDS
            )
            assert aux.pop("name") == "aux"
            return value, aux, gradients

        with jax.checking_leaks():
            return step(normal(0, (50, 2))), jax.jit(step)(normal(0, (50, 2)))

    assert_close(run(jk.value_and_grad), run(jax.value_and_grad))


def test_value_and_grad_keeps_the_barrier_of_a_remat():
    step = jax.jit(jk.value_and_grad(jax.checkpoint(lambda t: jnp.sin(t[IDS]).sum())))
    assert "optimization_barrier" in step.lower(normal(0, (50, 2))).as_text()


def test_linen_train_state():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            table = self.param("table", nn.initializers.normal(), (ROWS, WIDTH))
            return nn.Dense(1)(jk.embedding_bag(table, ids)).sum()

    def step(state, ids):
        return state.apply_gradients(grads=jax.grad(Model().apply)(state.params, ids))

    state = TrainState.create(
        apply_fn=None, params=Model().init(jax.random.key(0), IDS), tx=recipe("native")
    )
    assert_sparse(Program(jax.jit(step, donate_argnums=0), state, IDS))


@pytest.mark.parametrize("stock", [False, True], ids=["nnx.grad", "nnx.Embed"])
def test_nnx_optimizer(nnx, stock):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(ROWS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, recipe("native"), wrt=nnx.Param)

    def with_bag(model, ids):
        return model.layers[1](jk.embedding_bag(model.layers[0].embedding[...], ids)).sum()

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        if stock:
            _, gradients = jk.value_and_grad(lambda model: model(ids).sum())(model)
        else:
            gradients = nnx.grad(with_bag)(model, ids)
        optimizer.update(model, gradients)

    assert_sparse(Program(step, model, optimizer, IDS))
    before = np.array(model.layers[0].embedding[...])
    step(model, optimizer, IDS)
    moved = np.any(model.layers[0].embedding[...] != before, axis=1)
    assert np.flatnonzero(moved).tolist() == np.unique(IDS).tolist()


@pytest.mark.parametrize(
    ("first", "loss"),
    [
        (optax.identity(), lambda t: (jk.embedding_bag(t, IDS) @ t.T).mean()),
        (optax.clip_by_global_norm(1e9), lambda t: jk.embedding_bag(t, IDS).sum()),
    ],
    ids=["tied", "optax clip"],
)
def test_lost_sparsity_warns_once_or_raises(first, loss):
    def step(backend, params):
        tx = optax.chain(first, ours("rowwise", backend))
        _, gradients = jk.value_and_grad(lambda p: loss(p["words"]))(params)
        return step_of(tx)(params, tx.init(params), gradients)[0]

    params = {"words": normal(0, (60, 4))}
    with pytest.warns(jk.DenseGradientWarning, match=r"leaf \['words'\].*tied.*clip") as caught:
        got = jax.jit(step, static_argnums=0)("auto", params)
    assert len(caught) == 1
    gradient = jax.grad(loss)(params["words"])
    assert_close(
        got["words"],
        params["words"] - 0.1 * gradient / (jnp.sqrt((gradient**2).mean(1, keepdims=True)) + 1e-3),
    )
    with pytest.raises(jk.NoKernelError, match=r"leaf \['words'\] is dense"):
        jax.jit(step, static_argnums=0)("native", params)


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_sparse_step_can_be_exported(backend):
    tx, table = ours("rowwise", backend), normal(0, (60, 4))

    @jax.jit
    def step(table, ids):
        gradient = jax.grad(lambda t: jk.embedding_bag(t, ids, backend=backend).sum())(table)
        return step_of(tx)(table, tx.init(table), gradient)[0]

    exported = jax.export.export(step, disabled_checks=jk.export_checks())(table, IDS)
    assert_close(jax.export.deserialize(exported.serialize()).call(table, IDS), step(table, IDS))
