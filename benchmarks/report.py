"""Writes the results as JSON, and draws them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import optax
from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.limit import THREADS
from benchmarks.timing import OURS, Result
from jaxopt_kernels._xla import native

Results = Mapping[str, Sequence[Result]]  # By suite.

_COLOURS = {
    OURS: "#0072b2",
    "Optax": "#e69f00",
    "PyTorch": "#d55e00",
    "DeepSpeed": "#009e73",
    "FBGEMM": "#cc79a7",
    "limit": "#bbbbbb",
}


def _device() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    return f"{THREADS} CPU threads, {native.cpu.active_instruction_set()}"


def write_json(path: Path, results: Results, rounds: int) -> None:
    content = {
        "device": _device(),
        "jax": jax.__version__,
        "optax": optax.__version__,
        "skipped": peers.skipped,
        "rounds": rounds,
        "suites": {name: list(map(dataclasses.asdict, suite)) for name, suite in results.items()},
    }
    path.write_text(json.dumps(content, indent=2) + "\n")


def draw_chart(path: Path, results: Results) -> None:
    """A panel for each dense optimizer and for row-wise Adagrad, if they were timed."""
    shown = [*results.get("dense", ()), *results.get("gpu", ())]
    shown += [
        result for result in results.get("sparse", ()) if result.case == "Row-wise Adagrad, Zipf"
    ]
    if not shown:
        return
    rows = -(-len(shown) // 3)
    figure = Figure(figsize=(11, 0.5 + 1.55 * rows), layout="constrained")
    figure.suptitle(f"Milliseconds for a step ({_device()}). Shorter is better.")
    for place, result in enumerate(shown, 1):
        times = {
            name: result.milliseconds[name] for name in _COLOURS if name in result.milliseconds
        }
        axes = figure.add_subplot(rows, 3, place)
        labels = ["memory limit" if name == "limit" else name for name in times]
        bars = axes.barh(labels, list(times.values()), color=[_COLOURS[name] for name in times])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(xticks=[], xlim=(0, 1.25 * max(times.values())), ylim=(4.5, -0.5))
        axes.set_title(result.case, fontsize=9, fontweight="bold", loc="left")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=90)
