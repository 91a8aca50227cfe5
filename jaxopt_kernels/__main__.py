"""`python -m jaxopt_kernels`: what is installed, and what it runs on."""

import argparse
import platform
import sys
from types import ModuleType

import jax
import jaxlib.version
import optax

import jaxopt_kernels
from jaxopt_kernels._check.report import check_all_devices
from jaxopt_kernels._xla import native


def _describe_cuda(module: ModuleType) -> str:
    driver = native.dotted(module.driver_version()) if module.driver_version() else "not installed"
    return f"built with {native.dotted(module.TOOLKIT_VERSION)}; driver {driver}"


def main() -> None:
    supported = ", ".join(native.cpu.supported_instruction_sets())
    facts = {
        "jaxopt_kernels": jaxopt_kernels.__version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "jax": jax.__version__,
        "jaxlib": f"{jaxlib.version.__version__} (built against {native.cpu.JAXLIB_VERSION})",
        "optax": optax.__version__,
        "instruction set": f"{native.cpu.active_instruction_set()} (this CPU runs {supported})",
        "back ends": "cpu, reference" if native.cuda_problem() else "cpu, cuda, reference",
        "shortcuts": f"off, by {native.PLAIN_VARIABLE}" if native.is_plain else "on",
        "cuda": native.cuda_problem() or (native.cuda and _describe_cuda(native.cuda)),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }
    for name, value in facts.items():
        print(f"{name:<16} {value}")


def _command_line() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxopt_kernels", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compare every kernel with the reference and time a few, on each kind of device; "
        "it takes about a minute, and exits with 1 on any mismatch",
    )
    args = parser.parse_args()
    if args.check and (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # A GPU is held to the CPU's bits.
    main()
    if args.check and not check_all_devices():
        sys.exit(1)


if __name__ == "__main__":
    _command_line()
