"""`python -m jaxopt_kernels --check` passes on these kernels, and fails on wrong ones."""

import dataclasses

import jax
import numpy as np
import pytest
from emulation import emulated_cuda
from helpers import run_python

from jaxopt_kernels import __main__ as command
from jaxopt_kernels._check import cases, report, values
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._xla import native

CPU, OTHER_DEVICE = jax.devices("cpu")[:2]


def case_named(name, folder):
    return next(case for case in cases.all_cases(folder) if case.name == name)


@pytest.mark.slow
def test_the_command():
    output = run_python("-m", "jaxopt_kernels", "--check").stdout
    assert output.count("| ok           | ok ") >= 34
    assert "| a clip and AdamW " in output
    assert output.endswith("All checks passed.\n")


@pytest.mark.emulated
@pytest.mark.further
@pytest.mark.parametrize("name", ["AdamW", "AdamW, 4-bit state", "row-wise Adagrad"])
def test_emulated_cuda_passes(name, tmp_path):
    with emulated_cuda():
        assert values.mismatches(case_named(name, tmp_path), CPU) == (None, None)


@pytest.fixture
def wrong_noise(monkeypatch):
    """The kernels round with another leaf's noise, which moves no value past its neighbour."""
    right = DenseStep.attributes

    def attributes(step, scalars):
        return (given := right(step, scalars)) | {"salts": given["salts"] + np.uint32(1)}

    monkeypatch.setattr(DenseStep, "attributes", attributes)


@pytest.mark.usefixtures("wrong_noise")
def test_a_wrong_kernel_fails_the_command(monkeypatch, capsys, tmp_path):
    chosen = [case_named(name, tmp_path) for name in ("SGD", "AdamW, 8-bit state")]
    monkeypatch.setattr(cases, "all_cases", lambda _: chosen)
    monkeypatch.setattr(report.speed, "timed", lambda _: [])
    monkeypatch.setattr("sys.argv", ["jaxopt_kernels", "--check"])
    with pytest.raises(SystemExit) as ended:
        command._command_line()
    assert ended.value.code == 1
    output = capsys.readouterr().out
    assert "| SGD                              | ok " in output
    assert "| AdamW, 8-bit state               | MISMATCH " in output
    assert "AdamW, 8-bit state: params/0 differs in " in output


def test_one_bit_that_differs_from_the_cpus_is_a_mismatch(tmp_path):
    """Another CPU device stands in for a GPU, whose gradients are off in their last place."""
    right = case_named("SGD", tmp_path)

    class Nudged(cases.Case):
        def batch(self, seed):
            is_other = jax.config.jax_default_device == OTHER_DEVICE
            return [np.nextafter(x, np.inf) if is_other else x for x in super().batch(seed)]

    right = dataclasses.replace(right, dtypes=(np.float32,))
    assert values.mismatches(right, OTHER_DEVICE) == (None, None)
    from_reference, from_cpu = values.mismatches(Nudged(**vars(right)), OTHER_DEVICE)
    assert from_reference is None
    assert "differs from the CPU" in from_cpu


def test_a_card_that_the_build_does_not_serve_fails(monkeypatch, capsys):
    card = type("Card", (), {"platform": "gpu", "device_kind": "A card"})
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [] if backend else [card])
    monkeypatch.setattr(native, "cuda", None)
    assert not report.check_all_devices()
    assert "A card: no kernel can run, because" in capsys.readouterr().out
