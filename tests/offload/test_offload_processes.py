"""Real processes on loopback, each with a disk of its own, that are killed or run out of room."""

import contextlib
import socket
import subprocess
import time

import offloading_process as run
import pytest
from helpers import assert_equal, python

import jaxopt_kernels as jk

pytestmark = pytest.mark.slow
ENDLESS = 10**9


@contextlib.contextmanager
def started(folder, steps, faults, devices_each=2):
    """A process for each fault, which may be None."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common = run.__file__, folder, steps, f"127.0.0.1:{probe.getsockname()[1]}", len(faults)
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices_each)}
    workers = [
        subprocess.Popen(
            **python(*common, i, *filter(None, [fault]), **environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for i, fault in enumerate(faults)
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
            worker.stdout.close()


def output_of(worker):
    return worker.communicate(timeout=12 * run.TIMEOUT)[0]


def steps_in_the_checkpoint(folder):
    """After checking that it equals an uninterrupted run on one device, with nothing offloaded."""
    want, step = (run.first_params(), run.ADAMW.init(run.first_params())), run.stepping(run.ADAMW)
    got = jk.restore_offloaded(folder / "shared" / "run.jk", want)
    for _ in range(count := int(got[1][0].count)):
        want = step(*want)
    assert_equal(got, want)
    return count


def assert_it_resumes(folder, processes, devices_each):
    steps = steps_in_the_checkpoint(folder) + 2
    with started(folder, steps, [None] * processes, devices_each) as workers:
        for worker in workers:
            output = output_of(worker)
            assert worker.returncode == 0, output
            assert output.count("saved") == 2
    assert steps_in_the_checkpoint(folder) == steps
    assert len(list((folder / "shared" / "run.jk.parts").iterdir())) == processes


def test_a_run_that_is_killed_from_outside_resumes_on_other_numbers_of_processes(tmp_path):
    with started(tmp_path, ENDLESS, [None, None]) as (survivor, victim):
        assert any("saved 5" in line for line in victim.stdout)
        time.sleep(0.03)  # Anywhere in a step or a save.
        victim.kill()
        output_of(survivor)
        assert survivor.returncode != 0
    for process, shards in enumerate((["0", "1"], ["2", "3"])):
        folder = tmp_path / f"disk {process}" / "4-shards"
        assert sorted(path.name for path in folder.iterdir()) == shards
    assert_it_resumes(tmp_path, processes=1, devices_each=2)
    assert_it_resumes(tmp_path, processes=2, devices_each=2)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([None, "killed before its part is flushed"], ""),
        (["killed with all parts written", None], ""),
        ([None, "its disk fills in a step"], ""),
        ([None, "its disk fills in a save"], "Process 1 could not write its part"),
        ([None, "its count is of another step"], "different step counts"),
    ],
    ids=lambda x: "".join(filter(None, x)) if isinstance(x, list) else "",
)
def test_a_fault_in_one_process_ends_all_and_spares_the_checkpoint(faults, message, tmp_path):
    with started(tmp_path, ENDLESS, faults) as workers:
        outputs = list(map(output_of, workers))
        assert all(worker.returncode != 0 for worker in workers)
    assert message in outputs[0]
    assert steps_in_the_checkpoint(tmp_path) == 2, outputs
    assert_it_resumes(tmp_path, processes=1, devices_each=4)
