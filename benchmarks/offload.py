"""Offloaded state, against the disk's or the bus's own rate. Files go where TMPDIR says."""

import contextlib
import ctypes
import dataclasses
import mmap
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import gpu, workloads
from benchmarks.timing import OURS, Contender, Result, looping, race
from jaxopt_kernels._xla import native

BUDGET = 20 * 2**20  # A twelfth of the smallest state.


@contextlib.contextmanager
def _disk_alone(size: int, piece: int, threads: int) -> Iterator[Contender]:
    """Reads one file and writes another, past the page cache. Each thread has one buffer."""
    flags = os.O_RDWR | os.O_TMPFILE | os.O_DIRECT
    files = [os.open(tempfile.gettempdir(), flags) for _ in range(2)]
    buffers = [mmap.mmap(-1, piece, mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(piece))
    for file in files:
        for offset in range(0, size, piece):
            os.pwrite(file, buffers[0], offset)

    def share(thread: int) -> None:
        for offset in range(thread * piece, size, threads * piece):
            view = memoryview(buffers[thread])[: size - offset]
            os.preadv(files[0], [view], offset)
            os.pwrite(files[1], view, offset)

    def run() -> None:
        list(pool.map(share, range(threads)))
        files.reverse()

    with ThreadPoolExecutor(threads) as pool:
        yield run
    for file in files:
        os.close(file)


def _race_on_disk(case: str, params: Any, rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        tx = jk.offload(jk.adamw(1e-3), folder, memory_budget=BUDGET)
        ours = workloads.stepping(tx, params, params)
        size = Path(folder, "state-0.jkstate").stat().st_size
        with _disk_alone(size, BUDGET // 8, 6) as six, _disk_alone(size, 2**22, 1) as simple:
            contenders = {OURS: ours, "six buffers": six, "one 4 MiB buffer": simple}
            result = race(f"{case}, {size / 1e6:,.0f} MB", contenders, rounds)
    rate = size / result.milliseconds[OURS] / 1e6
    return dataclasses.replace(result, remark=f"{rate:.2f} GB/s each way")


def _peak_bytes(optimizer: str) -> int:
    """Of this process's resident memory, in steps that are compiled already."""
    params = workloads.random_tree(workloads.transformer_shapes(), jnp.float32, 0)
    with tempfile.TemporaryDirectory() as folder:
        offloaded = jk.offload(jk.adamw(1e-3), folder, memory_budget=BUDGET)
        tx = {"SGD": jk.sgd(1e-3), "in memory": jk.adamw(1e-3), "offloaded": offloaded}[optimizer]
        step = workloads.stepping(tx, params, params)
        step()
        ctypes.CDLL(None).malloc_trim(0)  # What the compiler has freed varies by 10 MB.
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        for _ in range(3):
            step()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _memory_above_sgd() -> str:
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        sgd, *others = pool.map(_peak_bytes, ("SGD", "offloaded", "in memory"))
    offloaded, in_memory = ((peak - sgd) / 2**20 for peak in others)
    return (
        f"peak memory {offloaded:.1f} MiB above SGD's, with a budget of {BUDGET >> 20} "
        f"({in_memory:.0f} in memory)"
    )


def to_disk(rounds: int) -> Iterator[Result]:
    for times in (1, 2, 4):
        params = workloads.random_tree(times * workloads.transformer_shapes(), jnp.float32, 0)
        result = _race_on_disk("AdamW on disk", params, rounds)
        memory = f", {_memory_above_sgd()}" if times == 1 else ""
        yield dataclasses.replace(result, remark=result.remark + memory)

    for megabytes in (1, 16, 256):
        source, target = (np.full((megabytes << 20) + 3, fill, np.uint8) for fill in (1, 2))
        contenders = {
            OURS: lambda s=source, t=target: native.cpu.copy(t[1:], s[:-1]),
            "numpy": lambda s=source, t=target: np.copyto(t[1:], s[:-1]),
        }
        yield race(f"Copying {megabytes} MiB", contenders, rounds)


def _whole_leaves(params: Any) -> tuple[Any, Any]:
    """Optax's step, between two moves of the whole state, and its first arguments."""
    tx, spaces = optax.adamw(1e-3), jax.memory.Space

    def step(carry: Any, gradients: Any) -> Any:
        params, state = carry
        updates, state = tx.update(gradients, jax.device_put(state, spaces.Device), params)
        return optax.apply_updates(params, updates), jax.device_put(state, spaces.Host)

    carry = jax.tree.map(jnp.copy, params), jax.device_put(tx.init(params), spaces.Host)
    return jax.jit(step, donate_argnums=0), carry


def from_a_gpu(rounds: int) -> Iterator[Result]:
    params = workloads.random_tree(workloads.transformer_shapes(**gpu.TRAINED), jnp.float32, 0)
    tx = jk.offload(jk.adamw(1e-3))
    ours = workloads.optimizer_step(tx), (jax.tree.map(jnp.copy, params), tx.init(params))
    contenders, temporaries = {}, []
    for name, (step, carry) in {OURS: ours, "Optax": _whole_leaves(params)}.items():
        compiled = step.lower(carry, params).compile()
        contenders[name] = looping(compiled, carry, params)
        temporaries.append(f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f}")
    result = race("AdamW in host memory, 355M", contenders, rounds)
    yield dataclasses.replace(result, remark=f"temporaries {' against '.join(temporaries)} MB")

    params = workloads.random_tree(workloads.transformer_shapes(), jnp.float32, 0)
    yield _race_on_disk("AdamW on disk", params, rounds)
