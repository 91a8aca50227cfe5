"""Whatever happens to the files or the process, no step runs on wrong numbers."""

import contextlib
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import struct
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import MODES, ROOT, assert_equal, normal, ours, python, run_python, tree
from offloading import BUDGET, advance, in_memory, model, on_disk

import jaxopt_kernels as jk
from jaxopt_kernels._offload import orbax_guard

SAMPLES = ROOT / "tests" / "data" / "offload"
FAILED_STEP = (jax.errors.JaxRuntimeError, ValueError)  # JAX raises either.


def after(steps, params=None, tx=None):
    tx, params = tx or PLAIN, model(0) if params is None else params
    return advance(tx, params, tx.init(params), steps)


PLAIN = ours("adamw")


@pytest.fixture
def run(tmp_path):
    """An optimizer, its parameters and state after two steps, and the file that holds that."""
    tx = on_disk(tmp_path / "scratch")
    params, state = after(2, tx=tx)
    token = np.asarray(state.handle)[2:4].tobytes()
    (file,) = (f for f in (tmp_path / "scratch").glob("state-*") if token in f.read_bytes()[:64])
    return tx, params, state, file


def patch(file, offset, data):
    with open(file, "r+b") as opened:
        opened.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        opened.write(data)


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past this offset fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_checkpoint_resumes_elsewhere_after_the_scratch_is_gone(run, tmp_path):
    _, params, state, file = run
    jk.save_offloaded(tmp_path / "a" / "saved.jk", {"params": params, "state": state, "step": 2})
    shutil.rmtree(file.parent)
    for tx in (on_disk(tmp_path / "new", budget=9 * BUDGET), jk.offload(PLAIN), PLAIN):
        like = {"params": model(0), "state": tx.init(model(0)), "step": 0}
        got = jk.restore_offloaded(tmp_path / "a" / "saved.jk", like)
        assert got["step"] == 2
        for a, b in zip(jax.tree.leaves(got["state"]), jax.tree.leaves(like["state"]), strict=True):
            assert a.sharding == b.sharding
        assert_equal(advance(tx, got["params"], got["state"])[0], after(3)[0])


@pytest.mark.parametrize("mode", ["int8", "float16_master"])
def test_state_converts_from_memory_and_back(mode, tmp_path):
    dtype, keywords = MODES[mode]
    plain = ours("adamw", **keywords)
    params, state = after(1, model(0, dtype), plain)
    moved = in_memory(state, on_disk(tmp_path, plain).init(params), tmp_path)
    assert_equal(in_memory(moved, jax.eval_shape(plain.init, params), tmp_path), state)


def test_a_state_before_its_first_step_is_saved(tmp_path):
    tx = ours("ftrl", state_dtype="int8")
    want = tx.init(model(0))
    assert_equal(in_memory(on_disk(tmp_path, tx).init(model(0)), want, tmp_path), want)


def test_a_handle_that_orbax_once_saved_and_a_moved_directory_still_serve(tmp_path, monkeypatch):
    tx = on_disk(tmp_path / "old")
    saved = after(2, tree(0), tx)
    with ocp.StandardCheckpointer() as checkpointer:
        with monkeypatch.context() as patches:  # As release 0.1.0, which let that pass.
            patches.setattr(orbax_guard, "_is_handle", lambda _: False)
            checkpointer.save(tmp_path / "orbax", saved)
            checkpointer.wait_until_finished()
        tx = on_disk((tmp_path / "old").rename(tmp_path / "new"))
        restored = checkpointer.restore(tmp_path / "orbax", (tree(0), tx.init(tree(0))))
    params, state = advance(tx, *restored)
    want = after(3, tree(0))
    assert_equal((params, in_memory(state, want[1], tmp_path)), want)


def _swap_blocks(file):
    data = file.read_bytes()
    patch(file, 4096, data[4096 + 65536 :][:65536] + data[4096:][:65536])


DAMAGE = {
    "missing": (Path.unlink, "cannot open .*: No such file"),
    "empty": (lambda file: os.truncate(file, 0), "is truncated"),
    "truncated": (lambda file: os.truncate(file, file.stat().st_size - 1), "is truncated"),
    "foreign": (lambda file: file.write_bytes(b"text" * 9999), "not a file of offloaded state"),
    "newer": (lambda file: patch(file, 8, b"\2"), "format version 2, which needs a newer"),
    "header": (lambda file: patch(file, 33, b"\0\0\0"), "corrupted header"),
    "first block": (
        lambda file: patch(file, 5000, b"\1\2\3"),
        "corrupted in the block at byte 4096",
    ),
    "last byte": (lambda file: patch(file, -1, b"\1"), "corrupted in the block"),
    "zeroed block": (lambda file: patch(file, 4096 + 65536 * 9, bytes(65536)), "corrupted in"),
    "swapped blocks": (_swap_blocks, "corrupted in the block"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(damage, run, tmp_path):
    (tx, params, state, file), (harm, message) = run, DAMAGE[damage]
    jk.save_offloaded(checkpoint := tmp_path / "saved.jk", state)
    harm(file)
    with pytest.raises(FAILED_STEP, match=message) as caught:
        advance(tx, params, state)
    assert str(file) in str(caught.value)
    with pytest.raises(OSError, match=message):
        jk.save_offloaded(checkpoint, state)

    jk.remove_offloaded(file.parent)
    state = jk.restore_offloaded(checkpoint, tx.init(params))
    assert_equal(advance(tx, params, state)[0], after(3)[0])


def test_an_old_or_foreign_handle_is_refused(run, tmp_path):
    tx, params, state, _ = run
    with pytest.raises(FAILED_STEP, match="out of date, or from another run"):
        advance(tx, *after(1, tx=on_disk(tmp_path / "other")))
    advance(tx, params, state, 2)
    with pytest.raises(FAILED_STEP, match=r"out of date.*state-0\.jkstate"):
        advance(tx, params, state)


def test_a_write_that_fails_mid_step_leaves_the_old_state(run, tmp_path):
    tx, params, state, file = run
    jk.save_offloaded(tmp_path / "saved.jk", state)
    with files_limited_to(file.stat().st_size // 2):
        with pytest.raises(FAILED_STEP, match=r"cannot write .*\.jkstate: File too large"):
            advance(tx, params, state)
        with pytest.raises(OSError, match=r"File too large: .*saved\.jk"):
            jk.save_offloaded(tmp_path / "saved.jk", state)
    assert sorted(os.listdir(tmp_path)) == ["saved.jk", "scratch"]
    assert_equal(jk.restore_offloaded(tmp_path / "saved.jk", PLAIN.init(params)), after(2)[1])
    assert_equal(advance(tx, params, state)[0], after(3)[0])


def test_init_reserves_the_space_or_says_why_not(tmp_path):
    tx = on_disk(tmp_path)
    with pytest.raises(OSError, match=r"needs 16,000,000,000,000,000 bytes, but only"):
        tx.init(jax.ShapeDtypeStruct((10**9, 10**6), jnp.float32))
    with (
        files_limited_to(2**20),
        pytest.raises(OSError, match=r"cannot reserve space for .*state-0"),
    ):
        tx.init(model(0))
    assert list(tmp_path.glob("state*")) == []
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Not a directory: .*file"):
        on_disk(tmp_path / "file" / "below").init(model(0))

    tx.init(model(0))
    sizes = [file.stat().st_blocks * 512 for file in tmp_path.glob("state*")]
    assert len(sizes) == 2
    assert all(1 <= size / (8 * optax.tree.size(model(0))) < 1.05 for size in sizes)


def test_init_harms_no_state_that_is_there(run):
    tx, params, state, file = run
    tx.init(params)
    with pytest.raises(OSError, match="belongs to another optimizer or other parameters"):
        tx.init(tree(0))
    with pytest.raises(OSError, match=r"in use by another jk\.offload in this process"):
        on_disk(file.parent).init(params)
    assert_equal(advance(tx, params, state)[0], after(3)[0])


@pytest.mark.costly
def test_a_second_process_is_kept_out(run):
    code = """
import sys, pytest, jaxopt_kernels as jk, offloading as o
for act in (lambda: o.on_disk(sys.argv[1]).init(o.model(0)), lambda: jk.remove_offloaded(sys.argv[1])):
    with pytest.raises(OSError, match="in use by a run in another process"):
        act()
"""
    run_python("-c", code, run[-1].parent)


def test_names_stay_text_and_one_call_cleans_up(tmp_path):
    directory = tmp_path / "a b;$(c) ~é*"
    params = {"../../escape": jnp.ones(3), "/absolute": jnp.ones(2)}
    _, state = after(1, params, on_disk(directory))
    jk.save_offloaded(directory / "kept.jk", state)
    for _ in range(2):
        jk.remove_offloaded(directory)
    jk.remove_offloaded(tmp_path / "never made")
    assert set(tmp_path.rglob("*")) == {directory, directory / "kept.jk"}


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.write_bytes(b""), "not a checkpoint"),
        (lambda file: os.truncate(file, 12), "is truncated"),
        (lambda file: os.truncate(file, file.stat().st_size - 9), "is truncated"),
        (lambda file: patch(file, 8, b"\3"), "format version 3"),
        (lambda file: patch(file, -40, b"\1"), "corrupted index"),
        (lambda file: patch(file, 16, b"\7"), "corrupted in the array 0/count"),
        (lambda file: patch(file, 900_000, b"\1\2\3"), "corrupted in the array 0/mu/"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_harms_nothing(harm, message, run, tmp_path):
    tx, params, state, _ = run
    jk.save_offloaded(tmp_path / "saved.jk", after(1)[1])
    harm(tmp_path / "saved.jk")
    with pytest.raises(OSError, match=rf"saved\.jk .*{message}"):
        jk.restore_offloaded(tmp_path / "saved.jk", state)
    assert_equal(advance(tx, params, state)[0], after(3)[0])


def test_bad_trees(run, tmp_path):
    tx, params, state, _ = run
    jk.save_offloaded(path := tmp_path / "saved.jk", state)
    with pytest.raises(ValueError, match=r"has 0/mu/bias as float32\[9\] where `like` has 0/mu/b "):
        jk.restore_offloaded(path, PLAIN.init(tree(0)))
    with pytest.raises(ValueError, match=r"Call `tx\.init` first"):
        jk.restore_offloaded(path, jax.eval_shape(tx.init, params))
    with pytest.raises(TypeError, match="thing is object, which cannot be stored"):
        jk.save_offloaded(path, {"thing": object()})
    with pytest.raises(TypeError, match="handle outside its OffloadedState"):
        jk.save_offloaded(path, state._asdict())


def _remember(path, value):
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(jax.device_get(value)))
    partial.replace(path)


SMALL = {"w": (400, 300), "b": (7,)}


def _small():
    return {name: normal(0, shape) for name, shape in SMALL.items()}


def train_until_killed(folder, running):
    """After each step it keeps the parameters and the handle, and after some a checkpoint."""
    tx, folder = on_disk(Path(folder, "scratch")), Path(folder)
    carry = _small(), tx.init(_small())
    if (folder / "last").exists():
        carry = pickle.loads((folder / "last").read_bytes())
    for step in range(10**6):
        _remember(folder / "last", carry := advance(tx, *carry))
        if step % 4 == 0:
            jk.save_offloaded(folder / "saved.jk", carry)
        if step == 1:
            running.send(True)


@pytest.mark.slow
def test_kill_9_at_random_moments(tmp_path, monkeypatch):
    # The children are forked from a server that has imported JAX, which takes most of their time.
    monkeypatch.setenv("PYTHONPATH", python()["env"]["PYTHONPATH"])
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    rng, history = random.Random(0), [(_small(), PLAIN.init(_small()))]
    for attempt in range(25):
        started, running = processes.Pipe()
        child = processes.Process(target=train_until_killed, args=(tmp_path, running), daemon=True)
        child.start()
        running.close()
        assert started.recv()
        time.sleep(rng.uniform(0, 0.05))
        child.kill()
        child.join()
        # A copy, since this process would keep the next child out.
        tx = on_disk(shutil.copytree(tmp_path / "scratch", tmp_path / f"copy {attempt}"))
        last = advance(tx, *pickle.loads((tmp_path / "last").read_bytes()))
        saved = jk.restore_offloaded(tmp_path / "saved.jk", history[0])
        for params, state in (saved, (last[0], in_memory(last[1], history[0][1], tmp_path))):
            while len(history) <= (count := int(state[0].count)):
                history.append(advance(PLAIN, *history[-1]))
            assert_equal((params, state), history[count])


@pytest.mark.costly
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_steps_and_checkpoints_stay_within_the_budget(tmp_path):
    code = """
import re, sys, jax, jax.numpy as jnp, jaxopt_kernels as jk, helpers
def peak(work):
    read = lambda: 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
    open("/proc/self/clear_refs", "w").write("5")
    before = read()
    work()
    return read() - before
budget, params, gradient = 2**23, jnp.ones(2**24), jnp.ones(2**24)
tx = jk.offload(jk.adamw(0.1), sys.argv[1], memory_budget=budget)
state = tx.init(params)
step = jax.jit(helpers.step_of(tx), donate_argnums=0).lower(params, state, gradient).compile()
def work():
    new = step(*step(params, state, gradient), gradient)[1]
    jk.save_offloaded(sys.argv[1] + "/saved.jk", new)
    jk.restore_offloaded(sys.argv[1] + "/saved.jk", new)
assert (used := peak(work)) <= 1.1 * budget, used
"""
    run_python("-c", code, tmp_path, JAX_PLATFORMS="cpu")


def sample_run(directory):
    keywords = {"master_weights": True, "state_dtype": "int8"}
    params = {"w": normal(0, (130, 131), jnp.bfloat16), "b": normal(1, 5)}
    return on_disk(directory, ours("adamw", **keywords)), ours("adamw", **keywords), params


def test_version_1_still_opens(tmp_path):
    tx, plain, params = sample_run(shutil.copytree(SAMPLES, tmp_path / "scratch"))
    like = tx.init(params)
    handle = np.load(SAMPLES / "handle.npy")
    handle[:2] = like.handle[:2]  # It names the directory in which the sample was made.
    state = jax.tree.map(lambda count: count + 2, like)._replace(handle=handle)
    saved = jk.restore_offloaded(SAMPLES / "checkpoint.jk", (params, plain.init(params)))
    assert_equal(in_memory(state, saved[1], tmp_path), saved[1])
    assert_equal(advance(tx, saved[0], state)[0], advance(plain, *saved)[0])
    want = after(2, params, plain)
    np.testing.assert_allclose(saved[1][0].mu["b"], want[1][0].mu["b"], rtol=1e-5)
    np.testing.assert_allclose(saved[1][-1].scales["nu"]["w"], want[1][-1].scales["nu"]["w"], 1e-2)


def test_the_layout_is_as_documented(tmp_path):
    _, state = after(1, normal(0, 20_000), on_disk(tmp_path))
    data = (tmp_path / "state-0.jkstate").read_bytes()
    magic, version, _, blocks, token, sequence = struct.unpack("<8s5Q", data[:48])
    assert (magic, version, blocks, sequence) == (b"\x89JKSTATE", 1, 3, 1)
    assert struct.pack("<Q", token) == np.asarray(state.handle)[2:4].tobytes()

    block = data[4096 + 65536 :][:65536]
    words = np.frombuffer(block[:48] + bytes(16) + block[64:], "<u4").astype(np.uint64)
    sums = words.sum(), (words * np.arange(len(words), 0, -1, np.uint64)).sum()
    assert struct.unpack("<2Q32x2Q", block[:64]) == (token, 1, *sums)
    moments, window = after(1, normal(0, 20_000))[1][0], 8064
    want = [moments.mu[window : 2 * window], moments.nu[window : 2 * window]]
    np.testing.assert_array_equal(np.frombuffer(block[64:], "<f4")[: 2 * window], np.ravel(want))
