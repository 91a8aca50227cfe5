"""Trains train_lm.py's model in every precision over three seeds, and plots the mean curves."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from precisions import PRECISIONS
from train_lm import OPTIMIZERS, optimizer, start, tokenize, train

import jaxopt_kernels as jk

SEEDS, WIDTH, SMOOTHING = (0, 1, 2), 128, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument(
        "--modes", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="beside float32"
    )
    args = parser.parse_args()
    if args.steps <= SMOOTHING:
        parser.error(f"--steps must be above {SMOOTHING}")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent}")

    tokens = tokenize("\n".join(topics.values()))
    modes = {name: (jk, *PRECISIONS[name]) for name in ("float32", *args.modes)}
    if args.optimizer == "muon":  # Its float32 is not Optax's to the last place, as the others' is.
        modes = {"Optax": (optax, jnp.float32, {})} | modes
        for dtype in ("bfloat16", "float16"):
            modes[f"ns-{dtype}"] = jk, jnp.float32, {"ns_dtype": dtype}
    losses: dict[str, list[list[float]]] = {name: [] for name in modes}
    base = next(iter(modes))
    for name, (library, dtype, keywords) in modes.items():
        tx = optimizer(library, args.steps, args.optimizer, **keywords)
        for seed in SEEDS:
            run = start(tokens, WIDTH, seed, dtype, tx)
            train({name: run}, tokens, args.steps, seed)
            losses[name].append(run.losses)

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    whole, gap = figure.subplots(1, 2)
    window = np.ones(SMOOTHING) / SMOOTHING
    curves = {
        name: np.convolve(np.mean(runs, axis=0), window, "valid") for name, runs in losses.items()
    }
    for name, curve in curves.items():
        steps, excess = np.arange(SMOOTHING, args.steps + 1), 100 * (curve / curves[base] - 1)
        whole.plot(steps, curve, label=name, linewidth=1)
        gap.plot(steps, excess, linewidth=1)
        finals = " ".join(f"{np.mean(run[-SMOOTHING:]):.4f}" for run in losses[name])
        print(f"{name:<16}{curve[-1]:.4f} ({excess[-1]:+.2f}%), by seed {finals}")
    whole.set(xlabel="step", ylabel="training loss")
    gap.set(xlabel="step", ylabel=f"% above {base}")
    whole.legend()
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
