"""Runs the checks on each kind of device, and prints them as tables for a bug report."""

import tempfile
from pathlib import Path

import jax

from jaxopt_kernels._check import cases, speed, values
from jaxopt_kernels._check.values import Device
from jaxopt_kernels._xla import native


def check_all_devices() -> bool:
    """Whether everything agreed."""
    kinds = {device.device_kind: device for device in jax.local_devices(backend="cpu")[:1]}
    kinds |= {x.device_kind: x for x in jax.local_devices() if x.platform != "cpu"}
    problems = []
    for kind, device in kinds.items():
        print(f"\n## {kind}\n")
        if device.platform not in ("cpu", "gpu"):
            print("There are no kernels for it, so it runs the jnp reference.")
        elif device.platform == "gpu" and (cause := native.cuda_problem()):
            problems.append(f"{kind}: no kernel can run, because {cause}")
        else:
            problems += [f"{kind}, {problem}" for problem in check_values(device)]
            _print_times(device)
    print("\n## Result\n")
    print(*(f"- {problem}" for problem in problems), sep="\n", end="\n\n" * bool(problems))
    print("FAILED. Please report all of this output." if problems else "All checks passed.")
    return not problems


def check_values(device: Device) -> list[str]:
    """Prints a row for each case, and returns what was wrong."""
    is_cpu = device.platform == "cpu"
    others = "Bits of each instruction set" if is_cpu else "Bits of the CPU"
    _print_head("Kernel", "Reference", others)
    problems: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases.all_cases(Path(scratch)):
            if case.needs_cpu and not is_cpu:
                continue
            try:
                found = values.mismatches(case, device)
            except Exception as error:  # It is a finding, and the other cases may tell more.
                found = f"{type(error).__name__}: {error}", None
                cells = ["ERROR", ""]
            else:
                cells = ["MISMATCH" if problem else "ok" for problem in found]
                cells[1] = cells[1] if is_cpu or case.has_portable_bits else "not expected"
            _print_row(case.name, *cells)
            problems += [f"{case.name}: {problem}" for problem in found if problem]
    return problems


def _print_times(device: Device) -> None:
    print(
        f"\nMedian times in ms for {speed.parameters_for(device):,} parameters. The copy moves as"
    )
    print("many bytes as our step must, without a clip's own read.\n")
    _print_head("Step", "Ours", "Optax", "Optax / ours", "Copy")
    try:
        for name, ours, optax, copy in speed.timed(device):
            cells = (
                f"{ours:.3g}",
                f"{optax:.3g}",
                f"{optax / ours:.2f}",
                f"{copy:.3g}" if copy else "",
            )
            _print_row(name, *cells)
    except jax.errors.JaxRuntimeError as error:  # Such as a card that another program has filled.
        print(f"\nThe timing stopped: {error}")


def _print_row(name: str, *cells: str) -> None:
    print(f"| {name:<32} | " + " | ".join(f"{cell:<12}" for cell in cells) + " |", flush=True)


def _print_head(*titles: str) -> None:
    _print_row(*titles)
    _print_row("-" * 32, *["-" * 12] * (len(titles) - 1))
