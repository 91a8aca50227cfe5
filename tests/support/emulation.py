"""Runs the CUDA handlers and kernels on the host: see tests/native/cuda_on_host."""

import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
from helpers import ROOT

from jaxopt_kernels._xla import lowering, native, primitive
from jaxopt_kernels._xla.operation import Lowering

STAND_IN = ROOT / "tests" / "native" / "cuda_on_host"
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC"]
INCLUDES = [f"-I{STAND_IN}", f"-I{ROOT / 'cpp'}", "-include", "cuda_runtime.h"]


def _build(library):
    includes = [*INCLUDES, "-isystem", jax.ffi.include_dir()]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:

        def compiled(source):
            own = Path(folder, f"{source.name}.o")
            subprocess.run(["c++", *FLAGS, *includes, "-c", "-xc++", source, "-o", own], check=True)
            return own

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compiled, [*STAND_IN.glob("*.cc"), *ROOT.glob("cuda/*.cu")]))
        subprocess.run(["c++", "-shared", *objects, "-o", Path(folder, "linked")], check=True)
        Path(folder, "linked").rename(library)


def _built():
    files = sorted(
        path for folder in (ROOT / "cpp", ROOT / "cuda", STAND_IN) for path in folder.rglob("*.*")
    )
    contents = b"".join(path.read_bytes() for path in files) + jax.__version__.encode()
    path = ROOT / "build" / f"cuda_on_host_{hashlib.sha256(contents).hexdigest()[:16]}.so"
    path.parent.mkdir(exist_ok=True)
    with open(path.parent / "cuda_on_host.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test processes may want it at once.
        if not path.exists():
            _build(path)
    return path


def _emulated_name(handler):
    return f"jaxopt_kernels_{handler}_emulated"


@functools.cache
def library():
    loaded = ctypes.CDLL(str(_built()))
    loaded.handler_named.restype = ctypes.CFUNCTYPE(None)
    loaded.launch_count.restype = loaded.slow_zero_count.restype = ctypes.c_int64
    loaded.is_copy_in_flight.restype = ctypes.c_bool
    for name in [*native.cpu.handlers(), "bag_entries", "table_join", "table_split"]:
        if handler := loaded.handler_named(name.encode()):
            jax.ffi.register_ffi_target(
                _emulated_name(name), jax.ffi.pycapsule(handler), platform="cpu"
            )
    return loaded


@contextlib.contextmanager
def emulated_cuda():
    """Whatever is lowered in here gets the calls that a GPU would get."""
    library()

    def for_cuda(*args):
        return dataclasses.replace(Lowering(*args), platform="cuda")

    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(native, "target_name", _emulated_name),
        mock.patch.object(lowering, "Lowering", for_cuda),
    ):
        primitive._compiled.clear_cache()
        try:
            yield
        finally:
            primitive._compiled.clear_cache()
