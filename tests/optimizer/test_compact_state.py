"""Where a state in few bits could go wrong without a word."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, RECIPES, assert_equal, normal, ours, step_of, train

import jaxopt_kernels as jk

SHAPE = (32, 128)


def fitted(tx, steps=400):
    """The loss of a least-squares fit on noisy batches, and its largest step."""
    truth = normal(0, SHAPE)

    def step(carry, key):
        x, noise = (jax.random.normal(jax.random.fold_in(key, n), (64, n)) for n in SHAPE)
        gradient = jax.grad(lambda w: jnp.mean((x @ (w - truth) - 0.1 * noise) ** 2))(carry[0])
        new = step_of(tx)(*carry, gradient)
        return new, jnp.abs(new[0] - carry[0]).max()

    start, keys = jnp.zeros(SHAPE), jax.random.split(jax.random.key(0), steps)
    (w, _), sizes = jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), keys))()
    return float(jnp.mean((w - truth) ** 2) * SHAPE[0] + 0.01), float(sizes.max())


@pytest.mark.wide
@pytest.mark.parametrize("state_dtype", ["int8", "float16", "bfloat16"])
def test_centered_rmsprop_converges(state_dtype, backend):
    want, exact_step = fitted(optax.rmsprop(1e-2, centered=True))
    got, step = fitted(jk.rmsprop(1e-2, centered=True, state_dtype=state_dtype, backend=backend))
    assert got <= 1.1 * want
    assert step <= 1.5 * exact_step


@pytest.mark.wide
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_step_far_exceeds_the_exact_one(recipe):
    # Elements of one block differ by six orders of magnitude, and some gradients are steady.
    sizes = 10.0 ** np.linspace(-4, 2, SHAPE[1])
    gradients = sizes * (normal(1, SHAPE) + normal(2, (60, *SHAPE)) * (np.arange(32) % 2)[:, None])

    def largest_steps(tx):
        def step(carry, gradient):
            new = step_of(tx)(*carry, gradient)
            return new, jnp.abs(new[0] - carry[0]).max()

        start = jnp.zeros(SHAPE)
        return jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), gradients)[1].max())()

    exact = largest_steps(ours(recipe))
    # FTRL's weight is computed from its state, and so moves with each rounding: docs/precision.md.
    for state_dtype in ("int8", "float16", "bfloat16")[recipe == "ftrl" :]:
        assert largest_steps(ours(recipe, state_dtype=state_dtype)) <= 3 * exact, state_dtype


@pytest.mark.parametrize("state_dtype", ["float16", "int8"])
@pytest.mark.parametrize("recipe", ["adam", "lion"])
def test_codes_restored_without_their_scales_are_refused(recipe, state_dtype):
    params = normal(0, SHAPE)
    _, saved = train(ours(recipe, state_dtype=state_dtype), params, [params])
    plain = ours(recipe)
    stored = flax.serialization.to_state_dict(saved[:-1])
    state = flax.serialization.from_state_dict(plain.init(params), stored)
    with pytest.raises(ValueError, match="convert_state"):
        plain.update(params, state, params)


def test_a_converted_state_holds_no_infinity():
    params = jnp.ones(SHAPE)
    _, plain = train(optax.adam(0.1), params, [params.at[0, 0].set(np.inf)])
    compact = jk.convert_state(plain, jk.adam(0.1, state_dtype="int8").init(params))
    np.testing.assert_allclose(jk.convert_state(compact, plain)[0].mu[0], [0] + [0.1] * 127, 1e-6)


@pytest.mark.parametrize("keywords", [{"master_weights": True}, {"rounding": "stochastic"}])
def test_explain_says_that_flatten_defeats_a_keyword(keywords):
    tx = optax.flatten(jk.sgd(1e-3, **keywords))
    params = [jnp.ones(3, BF16), jnp.ones(3, F32)]
    report = jk.explain(jax.jit(step_of(tx)), params, tx.init(params), params)
    (finding,) = (own for own in report.findings if own.kind == "no effect")
    assert f"`{next(iter(keywords))}` does nothing" in finding.cause
    assert "optax.flatten" in finding.mend


def test_ftrl_warms_up_from_zero_under_inject_hyperparams():
    schedule, params = optax.linear_schedule(0, 0.1, 3), normal(0, 5)
    gradients = [normal(seed, 5) for seed in range(1, 6)]
    got, _ = train(optax.inject_hyperparams(jk.ftrl)(schedule), params, gradients)
    assert_equal(got, train(jk.ftrl(schedule), params, gradients)[0])
