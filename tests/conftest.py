import contextlib
import gc
import importlib
import os

import hypothesis
import jax
import pytest
from emulation import emulated_cuda
from helpers import ROOT, threads_for
from offloading import BUDGET
from targets import EMULATED, TARGETS, running_on

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native

CPU_DEVICES = 4
jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
os.environ |= threads_for(CPU_DEVICES)
if native.cuda and not native.cuda.compute_capabilities():
    # JAX's CUDA plugin may be installed for its compiler alone: see support/h100.py.
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    jax.config.update("jax_platforms", "cpu")
# A GPU's default has 10 bits, and would magnify a last-place difference between two optimizers.
jax.config.update("jax_default_matmul_precision", "highest")

# Most of the tests' time is LLVM's, on programs that then run once. XLA's own passes all stay.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    phases=[
        hypothesis.Phase.explicit,
        hypothesis.Phase.generate,
    ],  # Shrinking compiles for minutes.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

# Most of the tests' time is XLA's compiler, and many tests compile the same steps. The variables
# are for the processes that tests start.
for name, value in {
    "jax_compilation_cache_dir": str(ROOT / "build" / "jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("wide") and item.function in seen:
            item.add_marker(pytest.mark.further)
        seen.add(item.function)
        arguments = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "nnx" in [*item.fixturenames, *(x for x in arguments if isinstance(x, str))]:
            item.add_marker(pytest.mark.nnx)


def pytest_collection_finish():
    # All that is imported by now lives to the end, so the collector need not walk it again.
    gc.freeze()


@pytest.fixture(params=["default device", EMULATED])
def kernels(request):
    """Runs a test on the kernels of JAX's default device, and on the CUDA kernels emulated."""
    with emulated_cuda() if request.param == "emulated CUDA" else contextlib.nullcontext():
        yield


@pytest.fixture(params=["native", EMULATED, "reference"])
def backend(request):
    """As `kernels`, and then on the reference. Gives the `backend` argument to pass."""
    with emulated_cuda() if request.param == "emulated CUDA" else contextlib.nullcontext():
        yield "reference" if request.param == "reference" else "native"


@pytest.fixture(params=["host", "disk"])
def offloaded(request, tmp_path):
    """A function that offloads an optimizer: to host memory, and then to disk."""
    directory = tmp_path / "scratch" if request.param == "disk" else None
    return lambda tx, budget=BUDGET: jk.offload(tx, directory, memory_budget=budget)


@pytest.fixture
def nnx():
    """It uses JAX's private names, so it may not import for a while after a JAX release.

    Its tests then fail. They are marked, so that `-m "not nnx"` can leave them out on purpose.
    """
    return importlib.import_module("flax.nnx")


@pytest.fixture(params=TARGETS)
def target(request):
    """Runs a test on every instruction set, on emulated CUDA, and on a GPU if there is one."""
    with running_on(request.param):
        yield request.param
