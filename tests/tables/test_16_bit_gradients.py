"""A check or a norm is of the gradient that the optimizer really gets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F16, F32, step_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")


@pytest.mark.wide
@pytest.mark.parametrize("factory", [jk.adamw, jk.rowwise_adagrad, optax.adam])
@pytest.mark.parametrize("unscales", [True, False])
def test_rows_whose_sum_overflows_float16(factory, unscales):
    keywords = {"eps": 1e-3} if factory is optax.adam else {"master_weights": True}
    first = [jk.scale(2.0**-15), jk.clip_by_global_norm(1.0)] if unscales else []
    tx = jk.apply_if_finite(optax.chain(*first, factory(1e-3, **keywords)), 30)

    @jax.jit
    def step(table, ids):
        gradient = jax.grad(lambda t: 2**15 * jk.embedding_lookup(t, ids).astype(F32).sum())(table)
        return step_of(tx)(table, tx.init(table), gradient)

    table, state = step(jnp.ones((4, 2), F16), jnp.array([0, 0]))
    assert not state.last_finite
    assert (table == 1).all()
    # The norm is as large as before, but no element is.
    table, state = step(table, jnp.array([0, 1]))
    assert state.last_finite
    assert np.isfinite(table).all()


@pytest.mark.parametrize("momentum", [0.0, None], ids=["dense", "rows"])
def test_many_equal_ids_are_clipped_as_they_are_summed(momentum):
    tx = optax.chain(jk.clip_by_global_norm(1.0), jk.sgd(1.0, momentum=momentum))

    @jax.jit
    def step(table, ids):
        gradient = jk.value_and_grad(lambda t: t[ids].astype(F32).sum())(table)[1]
        return step_of(tx)(table, tx.init(table), gradient)[0]

    assert step(jnp.zeros((2, 1), BF16), jnp.zeros(4096, int)).ravel().tolist() == [-1, 0]
