"""What a window of `MultiSteps` makes of None, and of float16 sums."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import F16, assert_close, assert_equal, step_of

import jaxopt_kernels as jk

both_ways = pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])


def after(tx, gradients, transform):
    params = {"w": jnp.zeros(1), "other": jnp.zeros(1)}
    state, step = tx.init(params), transform(step_of(tx, jk.apply_updates))
    for g in gradients:
        params, state = step(params, state, {"w": g and jnp.full(1, g), "other": jnp.ones(1)})
    return params["w"], state


@both_ways
@pytest.mark.parametrize("gradients", [[6.0, 6.0, None], [None, 6.0, 6.0], [12.0, None, None]])
def test_none_counts_as_zero(gradients, transform):
    assert_close(after(jk.MultiSteps(jk.sgd(1.0), 3), gradients, transform)[0], jnp.full(1, -4.0))


@both_ways
@pytest.mark.parametrize("library", [jk, optax])
def test_a_window_of_none_takes_no_step(library, transform):
    if library is optax and transform is not jax.jit:
        pytest.skip("Optax's optimizers refuse None")
    tx = jk.MultiSteps(library.sgd(1.0, momentum=0.5), 2)
    w, state = after(tx, [2.0, 2.0, None, None], transform)
    assert_equal((w, state.inner_opt_state[0].trace["w"]), (jnp.full(1, -2.0), jnp.full(1, 2.0)))


@both_ways
def test_a_float16_sum_does_not_overflow(transform):
    inner = optax.chain(jk.scale(2**-16), jk.sgd(0.25, master_weights=True))
    tx, params = jk.MultiSteps(inner, 2, use_grad_mean=False), jnp.ones(1, F16)
    carry = params, tx.init(params)
    for _ in range(2):
        carry = transform(step_of(tx))(*carry, jnp.full(1, 40960, F16))
    assert_equal(carry[0], jnp.full(1, 0.6875, F16))


def test_a_step_on_disk_that_cannot_be_undone_is_refused(tmp_path):
    inner = jk.offload(jk.sgd(1.0, 0.5), tmp_path)
    tx = jk.MultiSteps(optax.GradientTransformation(inner.init, jax.jit(inner.update)), 2)
    with pytest.raises(ValueError, match=r"w is None.*Remove that `jit`"):
        after(tx, [None], jax.jit)
