"""Memory stays flat however many steps run."""

import ctypes
import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, normal, ours, step_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.slow

# Each takes a scratch directory, and gives the optimizer and the parameters' dtype.
OPTIMIZERS = {
    "dense": lambda _: (optax.chain(jk.clip_by_global_norm(1.0), ours("adamw")), F32),
    "int8": lambda _: (ours("adamw", rounding="stochastic", state_dtype="int8"), BF16),
    "sparse": lambda _: (ours("rowwise"), F32),
    "accumulated": lambda _: (jk.MultiSteps(jk.apply_if_finite(ours("lion"), 3), 4), F32),
    "on disk": lambda folder: (jk.offload(ours("adagrad"), folder, memory_budget=2**19), F32),
}


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def allocations():
    """How many of its smallest kind each source of memory has given out: malloc, Python and mmap.

    The resident size alone is too coarse, since a large heap's free pages come and go.
    """
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = MallocInfo
    heap = libc.mallinfo2()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (heap.uordblks + heap.hblkhd) / 32, sys.getallocatedblocks(), pages


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_thousand_steps(name, tmp_path):
    tx, dtype = OPTIMIZERS[name](tmp_path)
    # Two tasks, so that the thread pool takes part. A disk's time goes by the size.
    table = normal(0, (64 if name == "on disk" else 2100, 64), dtype)

    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        gradient = jax.grad(lambda t: jnp.sum(jk.embedding_bag(t, ids) ** 2))(table)
        return step_of(tx)(table, state, gradient)

    carry, ids, sizes = (table, tx.init(table)), jnp.arange(64).reshape(8, 8), []
    for steps in (500, *[1000] * 10):
        for _ in range(steps):
            carry = jax.block_until_ready(step(*carry, ids))
        sizes.append(allocations())
    assert jnp.isfinite(carry[0]).all()
    # A leak shows in every thousand steps, and the allocator's own moves in few. The bound is well
    # under one allocation lost in every step.
    assert (np.median(np.diff(sizes, axis=0), axis=0) < 500).all()
