"""Loads the native modules and registers their handlers with XLA."""

import functools
import importlib
import importlib.util
import os
import re
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jaxlib.version
from packaging.version import Version

from jaxopt_kernels._common.types import Shaped, Tree

# It must equal kInterfaceVersion in cpp/ffi/handlers.h.
INTERFACE_VERSION = 10
INSTRUCTION_SET_VARIABLE = "JAXOPT_KERNELS_ISA"
PLAIN_VARIABLE = "JAXOPT_KERNELS_PLAIN"

_REINSTALL = "Reinstall jaxopt_kernels (`pip install .` in its checkout)."


def target_name(handler: str) -> str:
    """Exported programs hold these names, so a handler's operands can never change."""
    return f"jaxopt_kernels_{handler}_v1"


def call(handler: str, result_types: Sequence[Shaped], **options: Any) -> Callable[..., Tree]:
    """The custom call of a handler, on whichever platform it is lowered for."""
    return jax.ffi.ffi_call(target_name(handler), list(result_types), **options)


def check_versions(module: ModuleType) -> None:
    """Refuses a module whose registration would stop JAX's whole back end from starting."""
    if module.INTERFACE_VERSION != INTERFACE_VERSION:
        raise ImportError(
            f"{module.__file__} was built from another version of jaxopt_kernels. {_REINSTALL}"
        )
    if Version(module.JAXLIB_VERSION).release > Version(jaxlib.version.__version__).release:
        raise ImportError(
            f"{module.__file__} was built against jaxlib {module.JAXLIB_VERSION}, and cannot run "
            f"on the older jaxlib {jaxlib.version.__version__}. {_REINSTALL}"
        )


def _register(module: ModuleType, platform: str) -> None:
    check_versions(module)
    for handler, capsule in module.handlers().items():
        jax.ffi.register_ffi_target(target_name(handler), capsule, platform=platform)


def _load_cpu() -> ModuleType:
    try:
        module = importlib.import_module("jaxopt_kernels._cpu")
    except ImportError as error:
        raise ImportError(f"The CPU kernels did not load: {error}. {_REINSTALL}") from error
    _register(module, "cpu")
    if wanted := os.environ.get(INSTRUCTION_SET_VARIABLE):
        if wanted not in (supported := module.supported_instruction_sets()):
            raise ImportError(
                f"{INSTRUCTION_SET_VARIABLE} is {wanted!r}, but this CPU runs only "
                f"{', '.join(supported)}."
            )
        module.select_instruction_set(wanted)
    return module


def _load_cuda() -> ModuleType | None:
    if importlib.util.find_spec("jaxopt_kernels._cuda") is None:
        return None
    module = importlib.import_module("jaxopt_kernels._cuda")
    _register(module, "CUDA")  # This waits until JAX's CUDA plugin is loaded, if it ever is.
    return module


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


cpu = _load_cpu()
cuda = _load_cuda()
is_plain = is_switched_on(PLAIN_VARIABLE)


def takes_shortcuts(backend: str) -> bool:
    """False if the user has set JAXOPT_KERNELS_PLAIN, to find out whether a fault is ours.

    An explicit `backend="native"` overrides that variable.
    """
    return backend == "native" or not is_plain


def handler_names() -> list[str]:
    return list(cpu.handlers() | (cuda.handlers() if cuda else {}))


def dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def cuda_problem() -> str | None:
    """Says why the CUDA kernels cannot run on these GPUs and how to fix it, or returns None."""
    if cuda is None:
        return (
            "jaxopt_kernels was built without CUDA; reinstall it with "
            "`JAXOPT_KERNELS_CUDA=pip pip install .`, which needs no CUDA toolkit"
        )
    # Any driver of the toolkit's major version will do, but the kernels' arguments need 12.1.
    needed = max(cuda.TOOLKIT_VERSION // 1000 * 1000, 12010)
    # With no driver at all, the program is being lowered for another machine.
    if 0 < (driver := cuda.driver_version()) < needed:
        return (
            f"the NVIDIA driver supports CUDA {dotted(driver)}, but this build of jaxopt_kernels "
            f"needs {dotted(needed)}; update the driver, or reinstall with an nvcc that it supports"
        )
    for capability in cuda.compute_capabilities():
        if not any(_serves(built, capability) for built in cuda.ARCHITECTURES.split(",")):
            return (
                f"a GPU has compute capability {capability / 10}, which the kernels were not built "
                "for; from 7.5 on, reinstall without CUDAARCHS, or else hide it with "
                "CUDA_VISIBLE_DEVICES"
            )
    return None


def _serves(architecture: str, capability: int) -> bool:
    """Whether code built for an architecture, such as "80-real", runs on a GPU of this capability.

    Machine code ("-real") runs on later GPUs of the same generation, and PTX on any later GPU. Code
    for a family, such as "100f", stays within the generation even as PTX, and code with one GPU's
    own features, such as "90a", runs only on that GPU.
    """
    if not (parts := re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", architecture)):
        return False
    built, variant, form = int(parts[1]), parts[2], parts[3]
    if variant == "a":
        return capability == built
    stays_in_generation = variant == "f" or form == "-real"
    return built <= capability and (built // 10 == capability // 10 or not stays_in_generation)


def missing_kernels(platform: str) -> str | None:
    """Why the platform cannot run kernels, or None if it can."""
    if platform == "cuda":
        return cuda_problem()
    if platform == "cpu":
        return None
    return f"there are no kernels for the {platform} platform; they run on a CPU and on CUDA"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
