"""Loading the native module, and `python -m jaxopt_kernels`."""

import types

import jax
import pytest
from helpers import run_python

from jaxopt_kernels._xla import native


def test_the_report_and_the_instruction_set_override():
    report = run_python("-m", "jaxopt_kernels", JAXOPT_KERNELS_ISA="baseline").stdout
    assert "instruction set  baseline" in report
    assert jax.__version__ in report
    assert "reference" in report


def test_an_unknown_instruction_set_is_an_error():
    result = run_python("-c", "import jaxopt_kernels", check=False, JAXOPT_KERNELS_ISA="mmx")
    assert "JAXOPT_KERNELS_ISA is 'mmx', but this CPU runs only" in result.stderr


@pytest.mark.parametrize(
    ("interface", "jaxlib", "message"),
    [(0, "0.10.2", "another version"), (native.INTERFACE_VERSION, "9.0.0", "against jaxlib 9.0.0")],
)
def test_a_module_that_does_not_fit_is_refused(interface, jaxlib, message):
    module = types.SimpleNamespace(INTERFACE_VERSION=interface, JAXLIB_VERSION=jaxlib, __file__="")
    with pytest.raises(ImportError, match=message):
        native.check_versions(module)
