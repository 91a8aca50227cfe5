"""A host state that is no argument of the step is read from one array, and written to another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal, normal, ours, step_of
from offloading import BUDGET

import jaxopt_kernels as jk


@pytest.mark.parametrize("skipped", [False, True])
@pytest.mark.parametrize("source", ["NumPy arrays", "init"])
def test_it_gives_the_same_bits(source, skipped, backend):
    params, gradients = ([normal(seed, (700, 256)), normal(seed, (9,))] for seed in range(2))
    gradients[1] *= jnp.nan if skipped else 1

    def run(inner):
        tx = jk.apply_if_finite(inner, 3)
        if source == "init":
            return jax.jit(lambda p, g: step_of(tx)(p, tx.init(p), g))(params, gradients)
        return jax.jit(step_of(tx))(params, jax.tree.map(np.asarray, tx.init(params)), gradients)

    # Its first state is not zero, so it differs from the array that the pieces are written to.
    tx = ours("adagrad", backend, initial_accumulator_value=3.0)
    assert_equal(run(jk.offload(tx, memory_budget=BUDGET)), run(tx))
