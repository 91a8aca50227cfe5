"""Compiles a step with XLA's own GPU compiler, for H100s that are not there.

That gives the real kernels, copies and memory, but no times. It needs a CUDA toolkit, and the plugin
of the installed JAX's version without its libraries:

    pip install --no-deps jax-cuda13-pjrt==VERSION jax-cuda13-plugin==VERSION
"""

import collections
import functools
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import Program
from jax.experimental import topologies
from jaxlib import xla_client

from jaxopt_kernels._xla import native

MARKS = [
    pytest.mark.h100,
    pytest.mark.further,
    pytest.mark.version_sensitive,
    pytest.mark.filterwarnings("ignore:Error reading persistent"),  # That needs a card too.
]

# An H100 SXM, as NVIDIA's data sheet and programming guide give it.
_TARGET = """
platform_name: "CUDA"
device_description_str: "H100"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85899345920 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def _toolkit():
    """pip's if it is installed, or else that of the nvcc on the PATH."""
    for folder in sys.path:
        if Path(folder, "nvidia/cu13/nvvm").exists():
            return f"{folder}/nvidia/cu13"
    if not shutil.which("nvcc"):
        return None
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
    return re.search(r"\bTOP=(.*)", plan.stderr)[1]


@functools.cache
def _options():
    if not (native.cuda and importlib.util.find_spec("jax_cuda13_plugin") and _toolkit()):
        if os.environ.get("JK_NEEDS_H100_COMPILER"):
            pytest.fail("XLA's GPU compiler is missing")
        pytest.skip("needs the CUDA kernels, a toolkit and JAX's CUDA plugin")
    jax.devices()  # Loads the plugin.
    # Each of the last three would ask a real device.
    return {
        "xla_gpu_cuda_data_dir": _toolkit(),
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_cub_radix_sort": False,
    }


@functools.cache
def devices(count=1):
    _options()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
    ).devices


def on_one_card(tree):
    card = jax.NamedSharding(jax.sharding.Mesh(devices(), "card"), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), tree)


class GpuProgram(Program):
    def __init__(self, lowered, **options):
        self.compiled = lowered.compile(_options() | options)
        self.text = self.compiled.as_text()

    @property
    def launches(self):
        """The fusions, calls, sorts and copies of arrays. One call of ours may launch two."""
        fused = set(re.findall(r"calls=(%[\w.-]+)", self.text))
        bodies = self.bodies.items()
        pattern = r" (?:fusion|custom-call|sort|copy-start)\(|(?<!\[\]) copy\("
        return sum(len(re.findall(pattern, body)) for name, body in bodies if name not in fused)


def compiled(step, *args):
    """`step` is jitted, and its arguments, which may be shapes, go on one card."""
    return GpuProgram(step.lower(*on_one_card(args)))


class HostProgram(GpuProgram):
    """A step with arguments in host memory.

    A card that is not there has no memories, so JAX forgets the `memory_kind` of a sharding on it.
    This lowers the step for the CPU's arrays, which keep theirs, and hands that straight to XLA.
    """

    def __init__(self, step, *args, cards=1, **options):
        module = step.trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir()
        settings = xla_client.CompileOptions()
        settings.env_option_overrides = list((_options() | options).items())
        if cards > 1:
            build = settings.executable_build_options
            build.use_spmd_partitioning = build.use_shardy_partitioner = True
            settings.num_partitions = cards
            settings.device_assignment = xla_client.DeviceAssignment.create(
                np.arange(cards, dtype=np.int32)[None]
            )
        chosen = xla_client.DeviceList(tuple(devices(cards)))
        executable = chosen[0].client.compile(module, chosen, settings)
        self.text = executable.hlo_modules()[0].to_string()
        self.memory = executable.get_compiled_memory_stats()

    @property
    def temporary_bytes(self):
        return self.memory.temp_size_in_bytes


def shared_results(handler, compile_it):
    """The pairs of one call's results that XLA put in the same bytes, for each call of a handler.

    `compile_it` takes XLA's options as keywords, and gives a `GpuProgram`.
    """
    with tempfile.TemporaryDirectory() as folder:
        program = compile_it(xla_dump_to=folder)
        (dump,) = Path(folder).glob("*buffer-assignment.txt")
        places = _places_of_results(dump.read_text())
    calls = _running(program, handler)
    assert calls, f"the program does not call {handler}"
    pairs = []
    for call in calls:
        assert places[call], f"XLA's dump does not say where the results of {call} are"
        pairs += [
            (call, a.index, b.index)
            for a, b in itertools.combinations(places[call], 2)
            if a.allocation == b.allocation and max(a.start, b.start) < min(a.end, b.end)
        ]
    return pairs


def _running(program, handler):
    """The names of a handler's calls. One that XLA has put in a fusion goes by the fusion's name."""
    fusions = re.findall(r"%(\S+) = .* fusion\(.*calls=(%[\w.-]+)", program.text)
    names = []
    for line in program.calls(handler):
        (home,) = (name for name, body in program.bodies.items() if line in body)
        around = [name for name, called in fusions if called == home]
        names += around or [re.search(r"%(\S+) = ", line)[1]]
    return names


class _Place(NamedTuple):
    index: int  # Among the results of its instruction.
    allocation: int
    start: int
    end: int


def _places_of_results(dump):
    """By the instruction's name. Under each allocation, XLA lists the values in it:

    allocation 3: size 4096, ...
     value: <17 ffi_call.2{1} @0> (size=1024,offset=2048): f32[256]{0}
    """
    places, allocation = collections.defaultdict(list), None
    for line in dump.splitlines():
        if found := re.match(r"allocation (\d+):", line):
            allocation = int(found[1])
        elif found := re.match(r" value: <\d+ (\S+)\{(\d+)\}.*\(size=(\d+),offset=(\d+)", line):
            index, size, start = map(int, found.groups()[1:])
            places[found[1]].append(_Place(index, allocation, start, start + size))
    return places
