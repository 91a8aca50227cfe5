"""Inputs that have broken other fused optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    DTYPES,
    F16,
    F32,
    assert_close,
    assert_equal,
    assert_within_last_place,
    normal,
    ours,
    step_of,
    theirs,
    train,
    tree,
    wide,
)

import jaxopt_kernels as jk


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_the_vector_widths(dtype, target):
    params = [
        np.ones(size, dtype) for size in (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 1023, 1024, 1025)
    ]
    got, _ = train(jk.sgd(0.5, 0.9, backend="native"), params, [params] * 2)
    assert_within_last_place(got, [np.full_like(p, -0.45) for p in params])


@pytest.mark.usefixtures("kernels")
def test_empty_leaves_between_others():
    params = [jnp.ones(size) for size in (1, 1, 0, 1, 0)]
    got, _ = train(
        optax.chain(jk.clip_by_global_norm(9), jk.sgd(0.5, backend="native")), params, [params]
    )
    assert_equal(got, [p / 2 for p in params])


@pytest.mark.large
@pytest.mark.usefixtures("kernels")
def test_a_leaf_past_two_to_the_31():
    params, gradients = (jnp.ones(2**31 + 17, BF16) for _ in range(2))
    tx = jk.sgd(0.5, backend="native")
    got, _ = jax.jit(step_of(tx), donate_argnums=0)(params, tx.init(params), gradients)
    assert np.asarray(got)[[0, 2**31, -1]].tolist() == [0.5, 0.5, 0.5]


def test_lion_leaves_a_weight_with_no_direction(backend):
    tx = jk.lion(0.1, weight_decay=0, backend=backend)
    got, _ = train(tx, jnp.ones(4), [jnp.array([0.0, -0.0, 2.0, np.nan])])
    assert_close(got, jnp.array([1, 1, 0.9, np.nan]))


def test_lion_decays_outside_the_sign(backend):
    got, _ = train(
        jk.lion(0.1, weight_decay=0.5, backend=backend), jnp.ones(1), [jnp.array([-0.1])]
    )
    assert_close(got, jnp.array([1.05]))


def test_b2_is_not_narrowed_to_the_parameters_dtype(backend):
    tx, ones = jk.adam(0.1, backend=backend), jnp.ones(3, BF16)
    _, state = train(tx, ones, [ones], state=tx.init(jnp.ones(3)))
    assert_close(state[0].nu, jnp.full(3, 0.001), rtol=1e-7, atol=0)


def test_float16_adam_keeps_its_epsilon(backend):
    got, _ = train(jk.adam(0.1, backend=backend), jnp.ones(3, F16), [jnp.zeros(3, F16)])
    assert_equal(got, jnp.ones(3, F16))


def test_an_infinite_weight_without_decay_stays_infinite(backend):
    params = {"decayed": jnp.ones(2), "bias": jnp.array([-np.inf, 1.0])}
    tx = jk.adamw(0.1, mask={"decayed": True, "bias": False}, backend=backend)
    got, _ = train(tx, params, [jax.tree.map(jnp.zeros_like, params)])
    assert_equal(got["bias"], params["bias"])


def test_ftrl_waits_while_the_rate_is_zero(backend):
    tx = jk.ftrl(optax.linear_schedule(0.0, 0.1, 1), backend=backend)
    got, state = train(tx, jnp.full(1, 2.0), [jnp.ones(1)])
    assert_equal((got, state[0]), (jnp.full(1, 2.0), tx.init(got)[0]))
    assert_close(train(tx, got, [jnp.ones(1)], state)[0], jnp.array([1.30163]))


@pytest.mark.parametrize("recipe", ["adamw", "momentum", "adagrad", "ftrl", "ftrl_power"])
def test_a_nan_gradient_is_not_hidden(recipe, backend):
    got, _ = train(ours(recipe, backend), jnp.ones(2), [jnp.array([np.nan, 1.0])])
    assert np.isnan(got).tolist() == [True, False]


def test_a_nan_of_any_payload_stays_a_nan_in_bfloat16(target):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    params = jnp.ones(3, BF16)
    assert np.isnan(wide(train(jk.sgd(1.0, backend="native"), params, [nans])[0])).all()

    @jax.jit
    def with_rate(params, rate):
        tx = jk.sgd(lambda _: rate, backend="native")
        return step_of(tx)(params, tx.init(params), params)[0]

    for rate in nans:
        assert np.isnan(wide(with_rate(params, rate))).all()


@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "params",
    [
        {"0-d": jnp.array(2.0), "float": 1.5, "numpy": np.arange(3.0), "scalar": np.float32(3)},
        {"none": None, "masked": optax.MaskedNode(), "x": jnp.ones(2)},
        {},
        None,
    ],
    ids=["scalars", "holes", "empty", "none"],
)
def test_unusual_leaves(params, transform):
    got, want = (
        train(
            optax.chain(library.clip_by_global_norm(1.0), make("adam")),
            params,
            [params] * 2,
            transform=own,
        )
        for library, make, own in ((jk, ours, transform), (optax, theirs, jax.jit))
    )
    assert_close(got, want)


def test_a_leaf_with_no_gradient_keeps_its_state():
    tx, params = ours("adamw"), tree(0)
    _, state = train(tx, params, [tree(1)])
    got, new_state = jax.jit(step_of(tx, jk.apply_updates))(params, state, tree(2) | {"b": None})
    assert_equal((got["b"], new_state[0].mu["b"]), (params["b"], state[0].mu["b"]))
    assert_equal(got["w"], train(tx, params, [tree(2)], state)[0]["w"])


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_arrays_that_appear_twice(donated):
    def run(tx):
        def step(pair, state):
            a, b = pair
            params = [a, a, b]
            new, state = step_of(tx)(params, state, [a, b, a])
            return new, state, a + b  # The old parameters are read after the step.

        pair = [normal(0, 300_000), normal(1, 300_000)]
        results = jax.jit(step, donate_argnums=donated)(pair, tx.init([pair[0]] * 3))
        if not donated:
            assert_equal(pair, [normal(0, 300_000), normal(1, 300_000)])
        return results

    assert_close(run(ours("momentum")), run(theirs("momentum")))


def test_an_eager_step_changes_no_input():
    tx, params, gradients = ours("adamw"), tree(0), tree(1)
    state = tx.init(params)
    jax.block_until_ready(tx.update(gradients, state, params))
    assert_equal((params, gradients, state), (tree(0), tree(1), tx.init(params)))


@pytest.mark.parametrize(
    ("gradient", "dtype", "want"),
    [
        ([300, 400], F16, [0.6, 0.8]),
        ([3e25, 4e25], F32, [0.6, 0.8]),
        ([0, 0], F32, [0, 0]),
        ([np.inf, 1], F32, [np.nan, 0]),
        ([np.nan, 1], F32, [np.nan, np.nan]),
    ],
)
def test_clip_at_the_extremes(gradient, dtype, want, backend):
    got, _ = jk.clip_by_global_norm(1, backend=backend).update(jnp.array(gradient, dtype), ())
    assert_close(got, jnp.array(want, dtype))


def test_unscaling_float16_does_not_underflow():
    tx = optax.chain(jk.scale(2.0**-20), jk.sgd(2.0**30, backend="native"))
    got, _ = train(tx, jnp.zeros(2), [jnp.full(2, 2.0**-10, F16)])
    assert_equal(got, jnp.full(2, -1.0))
