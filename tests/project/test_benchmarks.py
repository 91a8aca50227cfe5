"""What the benchmark command reports. Nothing here is timed."""

import json

import jax.numpy as jnp
import pytest

from benchmarks import device_time, peers, report
from benchmarks.timing import OURS, Elapsed, Result, race


def test_contenders_run_in_turn_and_give_medians_after_the_warmup():
    order, times = [], iter([9, 9, 1, 2, 5, 8, 2, 6])

    def contender(name):
        return lambda: order.append(name) or Elapsed(next(times))

    result = race("case", {OURS: contender(0), "Optax": contender(1)}, rounds=3, warmups=1)
    assert order == [0, 1] * 4
    assert result.milliseconds == {OURS: 2000, "Optax": 6000}
    assert "Optax 6000 ms (3.00x)" in str(result)


def test_the_report_names_a_peer_that_is_not_installed(tmp_path, capsys):
    assert peers.installed("no_such_peer") is None
    assert "no_such_peer is not installed" in capsys.readouterr().out

    results = {"dense": [Result("AdamW", {OURS: 1.0, "limit": 0.9})]}
    report.write_json(tmp_path / "results.json", results, 3)
    report.draw_chart(tmp_path / "chart.png", results)
    written = json.loads((tmp_path / "results.json").read_text())
    assert written["skipped"] == ["no_such_peer"]
    assert written["suites"]["dense"][0]["milliseconds"] == {OURS: 1.0, "limit": 0.9}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_busy_time_counts_overlapping_kernels_once():
    assert device_time.covered([(5, 6), (0, 2), (1, 3), (1, 2)]) == 4


@pytest.mark.version_sensitive
def test_the_profile_can_be_read():
    def work():
        return jnp.ones(9).block_until_ready()

    assert device_time.busy_seconds(work, "/host:CPU", "") > 0
    assert device_time.busy_seconds(work, "/device:none") == 0
