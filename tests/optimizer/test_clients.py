"""Libraries that take any Optax transformation take ours."""

import flax.errors
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as distributions
import optax
import optimistix
import pytest
from helpers import BF16, F32, assert_close, assert_equal, normal, train, wide

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
TARGET = normal(0, 8)
PAIRS = {
    "adam": lambda library: library.adam(0.1),
    "lion": lambda library: library.lion(optax.linear_schedule(0.1, 0, 50)),
    "chain": lambda library: optax.chain(
        library.clip_by_global_norm(1.0), library.rmsprop(0.1), library.scale(0.5)
    ),
    "wrapped": lambda library: library.apply_if_finite(
        library.MultiSteps(library.sgd(0.1, 0.5), 2).gradient_transformation(), 3
    ),
    "fuse": lambda library: (jk.fuse if library is jk else lambda tx: tx)(optax.lamb(0.1)),
}


def minimised(tx, steps=20):
    solver = optimistix.OptaxMinimiser(tx, rtol=0, atol=0)

    def loss(x, _):
        return jnp.sum((x - TARGET) ** 2)

    return optimistix.minimise(loss, solver, jnp.ones(8), max_steps=steps, throw=False).value


@pytest.mark.wide
@pytest.mark.parametrize("name", PAIRS)
def test_optimistix(name):
    assert_close(minimised(PAIRS[name](jk)), minimised(PAIRS[name](optax)), 1e-4, 1e-4)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.parametrize(
    "tx",
    [
        jk.adamw(0.1, lr_ratio=1.0, master_weights=True, state_dtype="int8", seed=1),
        jk.adagrad(0.5),
        jk.ftrl(0.5),
        jk.sparse_adam(0.1),
        jk.sparse_adagrad(0.5),
        jk.sparse_ftrl(0.5),
        jk.rowwise_adagrad(0.5),
        jk.MultiSteps(jk.adam(0.2), 2),
        jk.fuse(optax.adam(0.1), state_dtype=(optax.ScaleByAdamState(None, "int8", None), None)),
        optax.chain(jk.adam(0.1), jk.params_ema(0.9)),
        jk.offload(jk.sgd(0.1)),
    ],
)
def test_optimistix_with_what_optax_lacks(tx):
    assert_close(minimised(tx, 150), TARGET, atol=0.05)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("stable_update", [False, True])
@pytest.mark.parametrize("name", ["adam", "chain", "fuse"])
def test_numpyro(name, stable_update):
    def model(data):
        mean = numpyro.sample("mean", distributions.Normal(jnp.zeros(8), 10).to_event(1))
        numpyro.sample("data", distributions.Normal(mean, 1).to_event(1), obs=data)

    def fitted(tx):
        guide = numpyro.infer.autoguide.AutoNormal(model)
        svi = numpyro.infer.SVI(model, guide, tx, numpyro.infer.Trace_ELBO())
        return svi.run(
            jax.random.key(0), 20, TARGET, progress_bar=False, stable_update=stable_update
        ).params

    assert_close(fitted(PAIRS[name](jk)), fitted(PAIRS[name](optax)), 1e-4, 1e-4)


ANY_STATE = {
    "plain": jk.adamw(0.1),
    "compact": jk.adamw(0.1, master_weights=True, state_dtype="int8"),
    "fused": jk.fuse(optax.adamw(0.1), master_weights=True, state_dtype="int8"),
    "window": jk.MultiSteps(jk.adam(0.1), 2),
    "average": optax.chain(jk.sgd(0.1), jk.params_ema(0.9)),
    "host": jk.offload(jk.adam(0.1)),
}


def layer():
    return {"kernel": normal(0, (64, 128)), "bias": normal(1, 128)}


@pytest.mark.parametrize("name", ANY_STATE)
def test_init_on_refs(name):
    tx, refs = ANY_STATE[name], jax.tree.map(jax.new_ref, layer())
    assert_equal(tx.init(refs), tx.init(layer()))
    assert_equal(jax.jit(tx.init)(refs), jax.jit(tx.init)(layer()))


@pytest.mark.nnx
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["ref", "hijax"])
@pytest.mark.parametrize("name", [name for name in ANY_STATE if name != "host"])
def test_nnx_variables_that_are_references(name, kind, nnx):
    gradients = nnx.State({name: nnx.Param(x) for name, x in layer().items()})

    def after(tx, jit, **defaults):
        with nnx.var_defaults(**defaults):
            model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            step = jit(lambda model, optimizer, gradients: optimizer.update(model, gradients))
            for _ in range(2):
                step(model, optimizer, gradients)
            return model.kernel[...], model.bias[...]

    tx, jit, usual_jit = ANY_STATE[name], jax.jit, nnx.jit
    try:
        after(optax.sgd(0.1), jit, **{kind: True})
    except flax.errors.ImmutableVariableError:  # A newer Flax updates hijax variables only eagerly.
        jit = usual_jit = lambda step: step
    assert_equal(after(tx, jit, **{kind: True}), after(tx, usual_jit, ref=False))


@pytest.mark.parametrize("name", [*ANY_STATE, "rows", "rows by a function", "disk", "fused disk"])
def test_tree_map_params(name, tmp_path):
    rows = {"kernel": 128, "bias": None}
    tx = ANY_STATE | {
        "rows": jk.MultiSteps(jk.adam(0.1), 2, sparse_rows=rows),
        "rows by a function": jk.MultiSteps(jk.adam(0.1), 2, sparse_rows=lambda p: p | rows),
        "disk": jk.offload(jk.adam(0.1), tmp_path),
        "fused disk": jk.offload(jk.fuse(optax.adam(0.1)), tmp_path),
    }
    _, state = train(tx[name], layer(), [layer()])
    mapped = optax.tree_map_params(tx[name], lambda x: x, state)
    assert_equal(mapped, state)
    assert_equal(*(train(tx[name], layer(), [layer()], x)[0] for x in (mapped, state)))


def clashing(seed, dtype):
    return {
        "a/b": normal([seed, 0], (64, 128), dtype),
        "a": {"b": normal([seed, 1], (64, 128), dtype)},
    }


@pytest.mark.wide
@pytest.mark.parametrize(
    "make",
    [
        lambda _: optax.chain(jk.sgd(0.1), jk.params_ema(0.5)),
        lambda _: jk.fuse(optax.adam(0.1), master_weights=True),
        lambda _: jk.fuse(optax.sgd(0.1, 0.5), master_weights=True, state_dtype="float16"),
        lambda _: jk.MultiSteps(jk.sgd(0.1), 2, accumulator_dtype=BF16, rounding="stochastic"),
        lambda folder: jk.offload(jk.fuse(optax.adam(0.1), master_weights=True), folder),
    ],
    ids=["average", "master", "scales", "window", "disk"],
)
def test_leaves_whose_names_clash(make, tmp_path):
    def after(rename, folder):
        params, *gradients = (rename(clashing(seed, BF16)) for seed in range(4))
        tx = make(tmp_path / folder)
        params, state = train(tx, params, gradients[:2])
        jk.save_offloaded(tmp_path / "saved.jk", state)
        state = jk.convert_state(jk.restore_offloaded(tmp_path / "saved.jk", state), state)
        params, state = train(tx, params, gradients[2:], state)
        kept = optax.tree.get(state, "ema") or optax.tree.get(state, "acc_grads")
        return [wide(x) for x in jax.tree.leaves((jk.master_params(state, params), kept))]

    # Their noise differs, since that goes by a leaf's name.
    assert_close(after(lambda tree: tree, "clashing"), after(jax.tree.leaves, "apart"), 2**-5, 0.02)


def test_a_plain_state_converts_to_one_with_masters_on_the_host():
    params, tx = optax.tree.cast(layer(), BF16), jk.adam(0.1, master_weights=True)
    _, plain = train(optax.adam(0.1), optax.tree.cast(params, F32), [layer()])
    got = jk.convert_state(plain, like := jk.offload(tx).init(params))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, like)
    assert_equal(got, jk.convert_state(plain, tx.init(params)))
