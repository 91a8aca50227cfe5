"""Linen, NNX, Equinox and checkpoints."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from checkpointing import through_flax, through_orbax
from flax.training.train_state import TrainState
from helpers import Program, assert_close, assert_same_change, normal, train, tree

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
