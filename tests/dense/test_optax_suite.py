"""Optax's own installed tests, with our factories in place of its own.

They check the interface; their tolerances are too wide to check the numbers.
"""

import functools
import importlib
import re
import unittest

import optax
import pytest
from helpers import run_python
from optax._src import alias, transform
from optax.transforms import _accumulation, _clipping, _conditionality

import jaxopt_kernels as jk

pytestmark = pytest.mark.slow

NAMES = ["adam", "adamw", "lion", "sgd", "adagrad", "rmsprop"]


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


@pytest.fixture
def uses(monkeypatch):
    """Patches the factories in, and lists each use of one."""
    seen = []

    def counted(factory):
        @functools.wraps(factory)
        def wrapper(*args, **kwargs):
            seen.append(factory)
            return factory(*args, **kwargs)

        return wrapper

    for name in NAMES:
        for module in (alias, optax):
            monkeypatch.setattr(module, name, counted(getattr(jk, name)))
    monkeypatch.setattr(transform, "scale", counted(jk.scale))
    monkeypatch.setattr(_clipping, "clip_by_global_norm", counted(jk.clip_by_global_norm))
    monkeypatch.setattr(_conditionality, "apply_if_finite", counted(jk.apply_if_finite))
    monkeypatch.setattr(_accumulation, "MultiSteps", counted(jk.MultiSteps))
    return seen


@pytest.mark.parametrize(
    ("module", "pattern"),
    [
        *(("_src.alias_test", f"opt_name='{name}(_mom)?'") for name in NAMES),
        ("_src.float64_test", "ada|sgd"),
        ("schedules._inject_test", "InjectHyperparams"),
        ("transforms._accumulation_test", "multi_steps"),
        ("transforms._clipping_test", "global_norm"),
        ("transforms._combining_test", ""),
        ("transforms._conditionality_test", ""),
        ("transforms._freezing_test", ""),
        ("transforms._layouts_test", ""),
        ("transforms._masking_test", ""),
        ("tree_utils._state_utils_test", ""),
    ],
)
def test_optax_tests_pass_with_ours(module, pattern, uses):
    # Reloaded, because some of them hold a factory from the time of their import.
    tests = importlib.reload(importlib.import_module(f"optax.{module}"))
    loaded = cases(unittest.defaultTestLoader.loadTestsFromModule(tests))
    result = unittest.TestResult()
    unittest.TestSuite(test for test in loaded if re.search(pattern, test.id())).run(result)
    assert not (problems := result.errors + result.failures), "\n".join(
        f"{t}\n{e}" for t, e in problems
    )
    assert result.testsRun > 0
    assert uses


def test_optaxs_sharding_test_passes_with_ours():
    tests = ["abstract_input", "match_update", "with_jit"]
    code = f"""
import optax, unittest, jaxopt_kernels as jk
for name in {NAMES}:
    setattr(optax, name, getattr(jk, name))
from optax._src import sharding_test
unittest.main(sharding_test, argv=["", *(f"-k*{{test}}_{{name}}" for test in {tests} for name in {NAMES})])
"""
    assert (
        f"Ran {len(tests) * len(NAMES)} tests"
        in run_python("-c", code, JAX_NUM_CPU_DEVICES="8").stderr
    )
