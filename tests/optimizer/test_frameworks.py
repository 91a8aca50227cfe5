"""Linen, NNX, Equinox and checkpoints."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from checkpointing import through_flax, through_orbax
from flax.training.train_state import TrainState
from helpers import BF16, Program, assert_close, assert_same_change, normal, step_of, train, tree
from meshes import mesh_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive

X = normal(0, (8, 64))


def recipe(library):
    native = {"backend": "native"} if library is jk else {}
    return optax.chain(
        library.clip_by_global_norm(1.0, **native),
        library.adamw(
            optax.cosine_decay_schedule(0.01, 10),
            weight_decay=optax.constant_schedule(0.1),
            mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
            **native,
        ),
    )


def assert_in_place(program):
    (call,) = program.calls("dense_step")
    assert program.copies(at_least=64 * 64) == []
    # Two layers' weights, mu and nu, and no updates.
    assert call.split("custom-call(")[0].count("[64,64]") == 6


def test_linen_train_state():
    model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64)])

    def step(state):
        gradients = jax.grad(lambda params: jnp.mean(model.apply(params, X) ** 2))(state.params)
        return state.apply_gradients(grads=gradients)

    def start(library):
        return TrainState.create(
            apply_fn=None, params=model.init(jax.random.key(0), X), tx=recipe(library)
        )

    jitted = jax.jit(step, donate_argnums=0)
    got, want = (jitted(jitted(jitted(start(library)))).params for library in (jk, optax))
    assert_same_change(got, want, start(jk).params)
    assert_in_place(Program(jitted, start(jk)))


def test_nnx_optimizer(nnx):
    def start(library):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 64, rngs=rngs)
        )
        return model, nnx.Optimizer(model, recipe(library), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))

    def after(steps, library):
        model, optimizer = start(library)
        for _ in range(steps):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_same_change(after(3, jk), after(3, optax), after(0, jk))
    assert_in_place(Program(step, *start(jk)))


def test_equinox():
    def after(steps, library):
        model = eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0))
        tx = recipe(library)
        state = tx.init(eqx.filter(model, eqx.is_array))

        @eqx.filter_jit(donate="all")
        def step(model, state):
            gradients = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(X) ** 2))(model)
            updates, state = tx.update(gradients, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        if library is jk:
            assert_in_place(Program(step.lower(model, state).lowered))
        for _ in range(steps):
            model, state = step(model, state)
        return jax.tree.leaves(eqx.filter(model, eqx.is_array))

    assert_same_change(after(3, jk), after(3, optax), after(0, optax))


@pytest.mark.parametrize("through", [through_orbax, through_flax])
@pytest.mark.parametrize(
    ("first", "second"), [(optax, jk), (jk, optax)], ids=["to_ours", "to_optax"]
)
def test_checkpoints_resume_both_ways(first, second, through, tmp_path):
    gradients = [tree(seed) for seed in range(1, 7)]
    saved = train(recipe(first), tree(0), gradients[:3])
    params, state = through(saved, (tree(0), recipe(second).init(tree(0))), tmp_path)
    got = train(recipe(second), params, gradients[3:], state)
    assert_close(got, train(recipe(optax), tree(0), gradients))


@pytest.mark.parametrize("how", ["equinox", "indexing"])
def test_a_lookup_under_vmap_is_sparse(how):
    table, ids = normal(0, (50, 4)), jnp.array([3, -1, 3, 70])

    def loss(table, ids):
        look_up = eqx.nn.Embedding(weight=table) if how == "equinox" else table.__getitem__
        return (jax.vmap(look_up)(ids) ** 2).sum()

    def after(tx, value_and_grad):
        def step(table, ids):
            return step_of(tx)(table, tx.init(table), value_and_grad(loss)(table, ids)[1])[0]

        return jax.jit(step)(table, ids)

    got = after(jk.sparse_adagrad(0.1, 1.0, 0.0, backend="native"), jk.value_and_grad)
    assert_close(got, after(optax.adagrad(0.1, 1.0, 0.0), jax.value_and_grad))


def test_nnx_accumulates_rows(nnx):
    def after(tx, grad):
        model = nnx.Embed(50, 4, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, ids):
            definition, params = nnx.split(model)
            gradients = grad(lambda own: (nnx.merge(definition, own)(ids) ** 2).sum())(params)[1]
            optimizer.update(model, gradients)

        for ids in ([1, 2], [2, 7], [1, 1], [0, 9]):
            step(model, optimizer, jnp.array(ids))
        return model.embedding[...]

    got = after(jk.MultiSteps(jk.sgd(0.1), 2, sparse_rows=4), jk.value_and_grad)
    assert_close(got, after(optax.MultiSteps(optax.sgd(0.1), 2), jax.value_and_grad))


@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.parametrize("tx", [jk.adam(0.1, state_dtype="int8"), jk.rowwise_adagrad(0.1)])
def test_nnx_state_of_another_shape_gets_names_that_fit(tx, nnx):
    start, gradient = normal(0, (32, 128)), normal(1, (32, 128))
    with jax.set_mesh(mesh_of(kind=jax.sharding.AxisType.Auto)):
        model = nnx.Dict(w=nnx.Param(jax.device_put(start, jax.P()), out_sharding=(None, "x")))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        gradients = jax.tree.map(lambda _: gradient, nnx.state(model))
        nnx.jit(nnx.Optimizer.update)(optimizer, model, gradients)
        state = nnx.state(optimizer)
        jax.device_put(state, nnx.get_named_sharding(state, jax.sharding.get_mesh()))
    assert_close(model.w[...], train(tx, start, [gradient])[0])


def test_master_params_of_an_nnx_state(nnx):
    model = nnx.Dict(w=nnx.Param(jnp.ones(2, BF16)))
    optimizer = nnx.Optimizer(model, jk.sgd(2.0**-10, master_weights=True), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    for state in (optimizer.opt_state, nnx.state(optimizer)):
        assert jk.master_params(state, nnx.state(model))["w"][...].tolist() == [1 - 2.0**-10] * 2


def test_a_mask_of_concrete_arrays():
    def after(library):
        mask = {"w": jnp.array(True), "b": jnp.array(False)}
        return train(library.adamw(0.1, weight_decay=0.5, mask=mask), tree(0), [tree(1)])[0]

    assert_close(after(jk), after(optax))


@pytest.mark.parametrize("keywords", [{}, {"master_weights": True, "state_dtype": "int8"}])
def test_a_buffer_without_a_gradient(keywords):
    params = {"w": jnp.ones(2), "steps": jnp.arange(3), "key": jax.random.key(0)}
    gradients = {"w": jnp.ones(2), "steps": None, "key": None}
    for tx in (jk.sgd(0.1), jk.MultiSteps(jk.adam(0.1, **keywords), 1)):
        new, _ = jax.jit(step_of(tx, jk.apply_updates))(params, tx.init(params), gradients)
        assert_close((new["w"], new["steps"]), (jnp.full(2, 0.9), jnp.arange(3)))
