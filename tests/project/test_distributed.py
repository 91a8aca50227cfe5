"""Two real processes on loopback, as examples/train_distributed.py runs them."""

import re
import socket
import subprocess

import pytest
from helpers import ROOT, python, run_python

EXAMPLE = ROOT / "examples" / "train_distributed.py"
TIMEOUT = 10


@pytest.mark.slow
def test_a_killed_process_ends_the_other_and_a_restart_matches_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = (EXAMPLE, "--checkpoints", tmp_path / "my checkpoints")
    endless = ("--steps", 10**9, "--save-every", 20, "--timeout", TIMEOUT, "--coordinator", address)
    survivor, victim = workers = [
        subprocess.Popen(
            **python(*common, *endless, "--process-id", i, JAX_PLATFORMS="cpu"),
            stdout=subprocess.PIPE,
        )
        for i in (0, 1)
    ]
    try:
        assert any("saved step 20" in line for line in survivor.stdout)
        victim.kill()
        rest, _ = survivor.communicate(timeout=3 * TIMEOUT)
        assert survivor.returncode != 0
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()

    steps = 20 * rest.count("saved step") + 70
    output = run_python(*common, "--steps", steps, JAX_PLATFORMS="cpu").stdout
    starts = [int(step) for step in re.findall(r"starts at step (\d+)", output)]
    assert len(starts) == 2
    assert 20 <= starts[0] == starts[1] < steps
    assert f"saved step {steps}" in output
    # Against an uninterrupted run in one process.
    assert float(re.search(r"Largest difference in a weight: (\S+)", output)[1]) == 0
