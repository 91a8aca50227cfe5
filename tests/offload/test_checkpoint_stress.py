"""Checkpoints under other writers and signals, and of every kind of leaf."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal, ours, run_python, tree
from offloading import advance, model, on_disk

import jaxopt_kernels as jk
from jaxopt_kernels._offload import archive


def test_writers_of_one_path_leave_one_whole_checkpoint(tmp_path):
    # Each holds its own `flock`, so threads contend just as processes do.
    arrays, path = [np.full(2**21, i, np.float32) for i in range(3)], tmp_path / "saved.jk"
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(5):
            list(pool.map(lambda array: jk.save_offloaded(path, array), arrays))
            assert len(np.unique(jk.restore_offloaded(path, arrays[0]))) == 1
    assert os.listdir(tmp_path) == ["saved.jk"]


@pytest.mark.parametrize("name", ["periodic.jk", "last.jk"])
def test_a_signal_handler_saves_during_a_save(name, tmp_path):
    tx = on_disk(tmp_path / "scratch")
    _, state = advance(tx, model(0), tx.init(model(0)))
    write, signals, saved = archive.Archive.write, [signal.SIGUSR1], []

    def interrupted_write(self, number, run):
        if isinstance(run, memoryview) and signals:  # While the directory's files are locked.
            os.kill(os.getpid(), signals.pop())
        write(self, number, run)

    def handler(*_):
        saved.append(jk.save_offloaded(tmp_path / name, state))

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with mock.patch.object(archive.Archive, "write", interrupted_write):
            jk.save_offloaded(tmp_path / "periodic.jk", state)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(saved) == 1
    want = advance(ours("adamw"), model(0), ours("adamw").init(model(0)))[1]
    for own in {name, "periodic.jk"}:
        assert_equal(jk.restore_offloaded(tmp_path / own, want), want)


@pytest.mark.parametrize(
    ("leaf", "like"),
    [
        (np.float64(1798327003.25), np.float64(0)),
        (np.arange(6.0)[::2], np.zeros(3)),
        (np.arange(6).reshape(2, 3).T + 2**40, np.zeros((3, 2), np.int64)),
        (np.arange(3, dtype=">i4"), np.zeros(3, np.int32)),
        (1798327003.25, 0.0),
        (2**40 + 1, 0),
        (-(2**100), 0),
        (True, False),
        (1 + 0.1j, 0j),
        ("naïve \udc80", ""),
        (b"\0\xff", b""),
        (jnp.arange(3, dtype=jnp.float8_e4m3fn), jnp.zeros(3, jnp.float8_e4m3fn)),
        (jax.random.key(7), jax.random.key(0)),
        (
            jax.random.split(jax.random.key(7, impl="rbg")),
            jax.random.split(jax.random.key(0, impl="rbg")),
        ),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_comes_back_exactly(leaf, like, tmp_path):
    jk.save_offloaded(tmp_path / "saved.jk", {"leaf": leaf, "activation": jnp.tanh})
    got = jk.restore_offloaded(tmp_path / "saved.jk", {"leaf": like, "activation": jnp.tanh})
    assert got["activation"] is jnp.tanh
    assert type(got["leaf"]) is type(leaf)
    assert getattr(got["leaf"], "dtype", None) == getattr(like, "dtype", None)
    assert np.all(got["leaf"] == leaf)


def test_the_lock_outlives_a_copy_of_its_directory(tmp_path):
    on_disk(tmp_path / "scratch").init(tree(0))
    shutil.copytree(tmp_path / "scratch", tmp_path / "copy")
    # As `locks.try_lock`, without the seconds that importing JAX takes.
    code = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    result = run_python("-c", code, tmp_path / "scratch" / "lock.jkstate", check=False)
    assert "BlockingIOError" in result.stderr
