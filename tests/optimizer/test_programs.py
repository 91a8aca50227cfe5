"""Random train steps, each held to the same step with Optax.

In float32 the two must agree to rounding. In a precision mode, ours must follow Optax in float64,
or else say that it cannot, which it may do only where the manual promises nothing.

`JK_PROGRAMS=100:5000 python -m pytest -m "" tests/optimizer/test_programs.py` draws those cases.
"""

import os
import warnings

import jax
import numpy as np
import optax
import pytest
from program_comparing import Comparison
from program_drawing import drawn
from program_optimizers import MODES
from program_promises import must_be_quiet
from program_running import inputs_for, run

import jaxopt_kernels as jk

# Each has shown a kind of fault that the first seeds do not reach. A change to the drawing gives
# them other programs.
RARE_SEEDS = [65, 105, 118, 134, 135, 239, 345, 1076, 2931, 3081, 3283, 4743, 5322, 8890]
RARE_SEEDS += [1199, 1859, 4286, 10337, 12114]
SEEDS = [*range(60), *RARE_SEEDS]
if "JK_PROGRAMS" in os.environ:
    SEEDS = range(*map(int, os.environ["JK_PROGRAMS"].split(":")))
SEEDS_BETWEEN_CLEARINGS = 100


@pytest.fixture(autouse=True)
def _bounded_caches(seed):
    """Thousands of compiled programs would use up the process's memory maps, and fill the disk."""
    option = "jax_persistent_cache_min_compile_time_secs"
    usual = getattr(jax.config, option)
    if len(SEEDS) > SEEDS_BETWEEN_CLEARINGS:
        jax.config.update(option, float("inf"))
    yield
    jax.config.update(option, usual)
    if (seed + 1) % SEEDS_BETWEEN_CLEARINGS == 0:
        jax.clear_caches()


def with_optax(program, inputs):
    if program.mode == "float32":
        return run(program, optax, inputs)
    with jax.enable_x64():
        return run(program, optax, jax.tree.map(lambda x: x.astype(np.float64), inputs))


def is_refusal(program, error):
    if isinstance(error, UserWarning):
        return "whole step" in str(error)
    if isinstance(error, TypeError):  # JAX's, if a sum without a cast widens a loop's weights.
        return "must have equal" in str(error) and "float32" in str(error)
    return MODES[program.mode].has_masters and "two different factors" in str(error)


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_is_right_or_loud(seed):
    print(program := drawn(seed))
    inputs = inputs_for(program, seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*whole step", UserWarning)
            got = run(program, jk, inputs)
    except (UserWarning, ValueError, TypeError) as error:
        if must_be_quiet(program) or not is_refusal(program, error):
            raise
        return
    Comparison(program, got, with_optax(program, inputs)).check()
