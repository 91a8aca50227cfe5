"""No optimizer that trains in float32 reaches NaN, diverges or stalls in a precision mode."""

import itertools

import jax
import numpy as np
import optax
import pytest

import jaxopt_kernels as jk
from benchmarks import stability
from examples.precisions import PRECISIONS

pytestmark = pytest.mark.filterwarnings("ignore:With `state_dtype")
# These have an optimizer inside, or need more of the step than a wrapper hands on.
UNWRAPPED = {"dpsgd", "sam", "sophia"}
WRAPPED = list(
    zip(sorted(stability.OPTIMIZERS.keys() - UNWRAPPED), itertools.cycle(stability.WRAPPERS))
)


def assert_trains(name, modes, wrapper=None):
    plain = stability.trained(name, "float32", wrapper, seeds=1).error
    assert plain < 0.5
    errors = {mode: stability.trained(name, mode, wrapper, seeds=1).error for mode in modes}
    assert all(error < min(5 * plain, 0.5) for error in errors.values()), (plain, errors)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*stability.OURS, *stability.OPTIMIZERS])
def test_every_optimizer_trains_in_every_mode(name):
    warned_of = ("int8-state", "int4-state") if name == "jk.ftrl" else ()
    assert_trains(name, [mode for mode in stability.MODES if mode not in warned_of])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "wrapper"), WRAPPED)
def test_every_optimizer_trains_inside_a_wrapper_with_the_fewest_bits(name, wrapper):
    assert_trains(name, ["int4-state"], wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["master", "int4-state"])
def test_lbfgs_trains_without_noise(mode):
    (dtype, keywords), noisy = PRECISIONS[mode], stability.problem_of(0)
    problem = noisy._replace(
        noise=jax.tree.map(np.zeros_like, noisy.noise), is_seen=np.ones_like(noisy.is_seen)
    )
    tx = jk.fuse(optax.lbfgs(1.0, linesearch=None), **keywords)
    assert jax.jit(lambda x: stability.final_error(tx, dtype, x, "lbfgs"))(problem) < 1e-5
