"""Compiles a step with XLA's own GPU compiler, for H100s that are not there.

That gives the real kernels, copies and memory, but no times. It needs a CUDA toolkit, and the plugin
of the installed JAX's version without its libraries:

    pip install --no-deps jax-cuda13-pjrt==VERSION jax-cuda13-plugin==VERSION
"""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers import Program
from jax.experimental import topologies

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
    def moved(x):
        on_host = jax.typeof(x).memory_space == jax.memory.Space.Host
        card = jax.sharding.SingleDeviceSharding(
            devices()[0], memory_kind="pinned_host" if on_host else "device"
        )
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card)

    return jax.tree.map(moved, tree)


class GpuProgram(Program):
    def __init__(self, lowered):
        self.compiled = lowered.compile(_options())
        self.text = self.compiled.as_text()

    @property
    def launches(self):
        """The fusions, calls, sorts and copies of arrays. One call of ours may launch two."""
        fused = set(re.findall(r"calls=(%[\w.-]+)", self.text))
        bodies = re.findall(r"^(?:ENTRY )?(%\S+) \((.*?)^}", self.text, re.MULTILINE | re.DOTALL)
        pattern = r" (?:fusion|custom-call|sort|copy-start)\(|(?<!\[\]) copy\("
        return sum(len(re.findall(pattern, body)) for name, body in bodies if name not in fused)


def compiled(step, *args):
    """`step` is jitted, and its arguments, which may be shapes, go on one card."""
    return GpuProgram(step.lower(*on_one_card(args)))
