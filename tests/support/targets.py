"""Everything on which the kernels can run here."""

import contextlib

import jax
import pytest
from emulation import emulated_cuda

from jaxopt_kernels._xla import native

INSTRUCTION_SETS = native.cpu.supported_instruction_sets()
EMULATED = pytest.param("emulated CUDA", marks=[pytest.mark.emulated, pytest.mark.further])
TARGETS = [*INSTRUCTION_SETS, EMULATED, "GPU"]


@contextlib.contextmanager
def running_on(target):
    if target == "GPU":
        if jax.default_backend() != "gpu":
            pytest.skip("there is no GPU")
        yield
    elif target == "emulated CUDA":
        with emulated_cuda():
            yield
    else:
        before = native.cpu.active_instruction_set()
        native.cpu.select_instruction_set(target)
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                yield
        finally:
            native.cpu.select_instruction_set(before)
