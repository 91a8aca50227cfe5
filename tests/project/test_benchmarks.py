"""What the benchmark command reports. Nothing here is timed."""

import json
import shutil

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_kernels as jk
from benchmarks import device_time, earlier, peers, reinforcement, report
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


@pytest.mark.slow
def test_another_copy_of_the_package_is_timed_in_turn(tmp_path):
    package = tmp_path / "abc1234"
    for folder in reversed(jk.__path__):  # The native modules may be installed elsewhere.
        shutil.copytree(folder, package / "jaxopt_kernels", dirs_exist_ok=True)
    with earlier.beside(package, "ppo", rounds=1):
        result = race("PPO, elapsed time", {OURS: lambda: Elapsed(1)}, rounds=1, warmups=0)
    assert result.milliseconds.keys() == {OURS, "abc1234"}
    assert result.milliseconds["abc1234"] > 0
    assert race("After it", {OURS: lambda: Elapsed(1)}, rounds=1).milliseconds == {OURS: 1000}


@pytest.mark.slow
def test_the_ppo_benchmark_learns_to_balance():
    tx = optax.chain(jk.clip_by_global_norm(0.5), jk.adam(reinforcement.RATE, eps=1e-5))
    falls = reinforcement.training(tx)(jax.random.key(0))
    assert falls[-10:].mean() < falls[0] / 4
