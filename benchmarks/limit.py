"""Builds and calls limit.cc."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Contender

THREADS = len(os.sched_getaffinity(0))


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "limit.so")
        flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cc"), "-o", built], check=True)
        return ctypes.CDLL(str(built))


def memory_limit(params: Sequence[jax.Array], slots: int) -> Contender:
    """Moves the bytes of an in-place step, in buffers that XLA allocated as it does the others'."""
    streams = jax.block_until_ready([jnp.copy(leaf) for leaf in params for _ in range(2 + slots)])
    words = np.array([leaf.nbytes // 4 for leaf in params], np.int64)
    pointers = np.array([stream.unsafe_buffer_pointer() for stream in streams], np.uintp)

    def run() -> object:
        count = ctypes.c_int64(len(words))
        _library().add_streams(pointers.ctypes, words.ctypes, count, 1 + slots, THREADS)
        return streams  # Keeps the buffers alive.

    return run
