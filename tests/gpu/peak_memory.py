"""Prints and draws the peak of a train step in each mode, as XLA plans it for an H100.

A second table has the steps with each clip, with accumulation, and with layers under `scan`.

Usage: PYTHONPATH=.:tests/support python tests/gpu/peak_memory.py PICTURE. It needs no card.
"""

import sys

import h100
import jax
import jax.numpy as jnp
import models
import optax
from matplotlib.figure import Figure

import jaxopt_kernels as jk
from examples.precisions import PRECISIONS

CASES = {
    "Optax, float32": (jnp.float32, optax.adamw(1e-3)),
    "Optax, bfloat16": (jnp.bfloat16, optax.adamw(1e-3)),
} | {name: (dtype, jk.adamw(1e-3, **own)) for name, (dtype, own) in PRECISIONS.items()}


def bytes_per_parameter(dtype, tx, kind="remat"):
    step, args = models.train_step(tx, kind, dtype, length=256, width=2048, depth=12)
    program = h100.compiled(jax.jit(step, donate_argnums=(0, 1)), *args)
    kept = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(own)) for own in args[:2]]
    count = sum(x.size for x in jax.tree.leaves(args[0]))
    return [own / count for own in (*kept, program.temporary_bytes)]


figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.subplots()
for name, case in CASES.items():
    parts = bytes_per_parameter(*case)
    print(f"{name:<18}", *(f"{own:6.2f}" for own in (*parts, sum(parts))), flush=True)
    starts = [sum(parts[:i]) for i in range(3)]
    bars = axes.barh(name, parts, left=starts, color=["C0", "C1", "C7"])
    axes.annotate(f" {sum(parts):.1f}", (sum(parts), name), va="center")
axes.legend(bars, ["weights", "state", "temporaries"], loc="lower right")
axes.set(xlabel="bytes per parameter at the peak of an AdamW train step", xlim=(0, 15.5))
axes.invert_yaxis()
figure.savefig(sys.argv[1], dpi=90)


def windowed(tx):
    return jk.MultiSteps(tx, 4, accumulator_dtype=jnp.bfloat16, rounding="stochastic")


GLOBAL, SHARES = jk.clip_by_global_norm(1.0), jk.clip_by_shares(1.0)
STEPS = {
    "by shares": lambda tx: (optax.chain(SHARES, tx), "remat"),
    "global clip": lambda tx: (optax.chain(GLOBAL, tx), "remat"),
    "window": lambda tx: (windowed(optax.chain(GLOBAL, tx)), "remat"),
    "scanned": lambda tx: (optax.chain(GLOBAL, tx), "scan"),
}
print(f"\n{'':<18}", *(f"{name:>12}" for name in STEPS))
for name in PRECISIONS:
    dtype, tx = CASES[name]
    peaks = (sum(bytes_per_parameter(dtype, *step(tx))) for step in STEPS.values())
    print(f"{name:<18}", *(f"{peak:12.2f}" for peak in peaks), flush=True)
