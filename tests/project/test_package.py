"""Loading the native module, and `python -m jaxopt_kernels`."""

import re
import shutil
import subprocess
import sys
import tomllib
import types

import jax
import pytest
from helpers import ROOT, run_python
from jax.extend.core import Primitive
from packaging.requirements import Requirement

from jaxopt_kernels._xla import native, value_checks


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


@pytest.mark.version_sensitive
def test_a_jax_that_moves_checkify_loses_only_that(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.checkify", None)
    value_checks.register(primitive := Primitive("unchecked"))
    monkeypatch.undo()
    assert primitive not in sys.modules["jax._src.checkify"].error_checks


def test_one_private_module_of_jax_is_named_and_only_where_its_loss_is_caught():
    paths = (ROOT / "jaxopt_kernels").rglob("*.py")
    named = [(p.name, name) for p in paths for name in re.findall(r"\b_src\b[\w.]*", p.read_text())]
    assert named == [("value_checks.py", "_src.checkify")]


@pytest.mark.parametrize("python", ["3.11", "3.14", "3.15", "3.16"])
def test_each_python_builds_against_one_jaxlib(python):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    (jaxlib,) = (
        own
        for own in map(Requirement, needs)
        if own.name == "jaxlib" and own.marker.evaluate({"python_version": python})
    )
    assert ("0.10.2" in jaxlib.specifier) == (python != "3.15")


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")
def test_windows_stops_the_build_with_one_line(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_SYSTEM_NAME=Windows"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stderr.count("CMake Error at") == 1
    assert "does not build on Windows" in result.stderr
