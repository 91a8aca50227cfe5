"""A state on disk with more leaves than one call takes, and on an awkward file system."""

import subprocess
import sys

import jax
import pytest
from helpers import ROOT, Program, assert_equal, normal, ours, run_python, step_of, train
from offloading import in_memory, on_disk

import jaxopt_kernels as jk


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_several_calls_write_one_file(tmp_path):
    params = [normal(i, 300) for i in range(130)]
    bad = [x / 0 for x in params]
    plain = jk.apply_if_finite(ours("adam"), 5)
    tx = on_disk(tmp_path, plain)
    program = Program(jax.jit(step_of(tx)), params, tx.init(params), params)
    assert len(program.calls("offloaded_step")) == 2
    got = params, tx.init(params)
    for gradients in (params, bad, params):
        got = program.compiled(*got, gradients)
    want = train(plain, params, [params, bad, params])
    assert_equal((got[0], in_memory(got[1], want[1], tmp_path)), want)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_an_awkward_file_system(tmp_path):
    source, library = ROOT / "tests" / "native" / "awkward_file_system.cc", tmp_path / "shim.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    code = """
import sys, helpers as h, offloading as o
after = lambda tx: o.advance(tx, o.model(0), tx.init(o.model(0)), 3)[0]
h.assert_equal(after(o.on_disk(sys.argv[1])), after(h.ours("adamw")))
"""
    result = run_python("-c", code, tmp_path / "scratch", LD_PRELOAD=str(library))
    assert result.stderr.count("posix_fallocate refused") == 4
