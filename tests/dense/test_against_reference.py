"""The kernels against the jnp reference, in every mix of dtypes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    DTYPES,
    F16,
    RECIPES,
    assert_close,
    assert_same_change,
    assert_within_last_place,
    normal,
    ours,
    train,
    tree,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_kernels as jk


def random_state(tx, params, dtypes):
    """A state in mid-training, whose arrays take their dtypes from the iterator."""
    seeds = itertools.count(100)
    return jax.tree.map(
        lambda x: (
            x + 3 if x.dtype == jnp.int32 else abs(normal(next(seeds), x.shape, next(dtypes)))
        ),
        tx.init(params),
    )


def assert_one_step_agrees(recipe, params, state, gradients):
    def everything(tx):
        def run(params, state, gradients):
            updates, state = tx.update(gradients, state, params)
            return optax.apply_updates(params, updates), updates, state

        return jax.jit(run)(params, state, gradients)

    got, want = (everything(ours(recipe, backend)) for backend in ("native", "reference"))
    assert_within_last_place(got, want)


@pytest.mark.parametrize("recipe", RECIPES)
def test_forty_steps(recipe):
    gradients = [tree(seed) for seed in range(1, 41)]
    (got, state), (want, reference_state) = (
        train(ours(recipe, backend), tree(0), gradients) for backend in ("native", "reference")
    )
    assert_same_change(got, want, tree(0), tolerance=1e-5)
    assert_close(state, reference_state, atol=2e-5)


@pytest.mark.wide
@pytest.mark.parametrize(
    "recipe", ["adamw", "lion", "nesterov", "sgd", "adagrad", "ftrl", "rmsprop_all"]
)
@pytest.mark.usefixtures("kernels")
def test_every_mix_of_dtypes(recipe):
    mixes = list(itertools.product(DTYPES, repeat=3))
    params = [normal(i, 77, dtype) for i, (dtype, _, _) in enumerate(mixes)]
    gradients = [normal(50 + i, 77, dtype) for i, (_, dtype, _) in enumerate(mixes)]
    state = random_state(ours(recipe), params, itertools.cycle(mix[2] for mix in mixes))
    assert_one_step_agrees(recipe, params, state, gradients)


SIZES = st.integers(0, 70) | st.integers(2**17 - 70, 2**17 + 70)  # Around a task's end, too.
ANY_DTYPE = st.sampled_from(DTYPES)


@pytest.mark.costly
@pytest.mark.usefixtures("kernels")
@given(
    st.sampled_from(list(RECIPES)),
    st.lists(st.tuples(SIZES, ANY_DTYPE, ANY_DTYPE), min_size=1, max_size=4),
    st.lists(ANY_DTYPE, min_size=1, max_size=5),
)
def test_any_sizes_and_dtypes(recipe, leaves, state_dtypes):
    # FTRL multiplies the last-place error of two powers by weight / learning rate.
    scale = 1 / 64 if "ftrl" in recipe else 1
    params = [scale * normal(i, size, dtype) for i, (size, dtype, _) in enumerate(leaves)]
    gradients = [normal(9 + i, size, dtype) for i, (size, _, dtype) in enumerate(leaves)]
    state = random_state(ours(recipe), params, itertools.cycle(state_dtypes))
    # A large leaf's state in float16 would be taken for codes that have lost their scales.
    state = jax.tree.map(lambda x: x.astype(BF16) if x.dtype == F16 and x.size > 70 else x, state)
    assert_one_step_agrees(recipe, params, state, gradients)


@pytest.mark.usefixtures("kernels")
def test_each_of_many_leaves_gets_its_own_scalars():
    params = [jnp.full(i % 5 + 1, 1.0) for i in range(150)]
    ratios = [i / 150 for i in range(150)]
    mask = [i % 3 == 0 for i in range(150)]
    tx = jk.lion(1.0, weight_decay=0.5, mask=mask, lr_ratio=ratios, backend="native")
    got, _ = train(tx, params, [params])
    for leaf, ratio, decays in zip(got, ratios, mask, strict=True):
        np.testing.assert_allclose(leaf, 1 - ratio * (1 + 0.5 * decays), atol=1e-6)


@pytest.mark.parametrize("lr_power", [0.0, -0.01, -0.3, -0.5, -1.0, -1.7])
@pytest.mark.usefixtures("kernels")
def test_ftrl_power_over_the_range_of_float32(lr_power):
    n = np.geomspace(1e-20, 1e20, 5000).astype(np.float32)
    tx = jk.ftrl(1.0, lr_power=lr_power, backend="native")
    zeros = jnp.zeros(n.shape)
    updates, _ = tx.update(zeros, (jk.FtrlState(n, zeros - 1), optax.EmptyState()), zeros)
    np.testing.assert_allclose(updates, wide(n) ** float(np.float32(lr_power)), rtol=4e-7)


@pytest.mark.parametrize("magnitude", [1e-3, 1.0, 1e30])
def test_norm_is_accurate_and_does_not_overflow(backend, magnitude):
    gradients = [normal(0, 3_000_001) * magnitude, normal(1, 33, jnp.bfloat16), jnp.zeros(0)]
    norm = np.sqrt(sum(np.sum(wide(g) ** 2) for g in gradients))
    got, _ = jax.jit(jk.clip_by_global_norm(1.0, backend=backend).update)(gradients, ())
    rtol = 3e-7 if backend == "native" else 3e-6
    np.testing.assert_allclose(got[0], wide(gradients[0]) / norm, rtol=rtol)
