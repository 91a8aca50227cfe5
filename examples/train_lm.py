"""Trains a small Flax transformer twice, with jaxopt_kernels and with Optax, and compares them."""

import argparse
import collections
import dataclasses
import re
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import trange
from transformer import Transformer, matrices, train_step

import jaxopt_kernels as jk

BATCH, LENGTH = 4, 64
VOCABULARY = 8192


def optimizer(library: ModuleType, steps: int) -> optax.GradientTransformation:
    """`library` is `jk` or `optax`: nothing else differs between the two runs."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, steps // 10, steps, 1e-4)
    return optax.chain(
        library.clip_by_global_norm(1.0),
        library.adamw(schedule, weight_decay=0.1, mask=matrices),
    )


def tokenize(text: str) -> np.ndarray:
    """Words and punctuation, numbered by frequency. The rarest share id 0."""
    words = re.findall(r"\w+|\S", text)
    common = collections.Counter(words).most_common(VOCABULARY - 1)
    ids = {word: rank for rank, (word, _) in enumerate(common, start=1)}
    return np.array([ids.get(word, 0) for word in words], np.int32)


@dataclasses.dataclass
class Run:
    state: TrainState
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-20:])


def train(tokens: np.ndarray, steps: int, width: int) -> dict[str, Run]:
    model = Transformer(int(tokens.max()) + 1, width, layers=4, heads=4, positions=LENGTH)
    init, step = jax.jit(model.init), jax.jit(train_step, donate_argnums=0)
    runs = {}
    for library in (jk, optax):
        params = init(jax.random.key(0), tokens[None, :LENGTH])["params"]
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer(library, steps))
        runs[library.__name__] = Run(state)
    print(f"{len(tokens):,} tokens, {optax.tree.size(params):,} parameters")

    windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
    rng = np.random.default_rng(0)
    progress = trange(steps, unit="step")
    for _ in progress:
        batch = windows[rng.integers(len(windows), size=BATCH)]
        for run in runs.values():  # In turn, so that both meet the same load on the machine.
            start = time.perf_counter()
            run.state, loss = jax.block_until_ready(step(run.state, batch))
            run.seconds.append(time.perf_counter() - start)
            run.losses.append(float(loss))
        progress.set_postfix({name: run.recent_loss for name, run in runs.items()}, refresh=False)
    return runs


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        axes.plot(run.losses, style, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--width", type=int, default=256, help="of the model; a multiple of 4")
    parser.add_argument("--plot", type=Path, help="save the loss curves in this file")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.width < 4 or args.width % 4:
        parser.error("--width must be a positive multiple of 4")
    if args.plot and not (
        args.plot.parent.is_dir() and args.plot.suffix in (".png", ".svg", ".pdf")
    ):
        parser.error(f"--plot must be a .png, .svg or .pdf file in an existing folder: {args.plot}")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    tokens = tokenize(text)
    if len(tokens) <= LENGTH:
        parser.error(f"{args.text} has {len(tokens)} words and marks, but needs {LENGTH + 1}")

    runs = train(tokens, args.steps, args.width)
    print(f"{'':<16}{'final loss':>12}{'ms per step':>14}")
    for name, run in runs.items():
        print(f"{name:<16}{run.recent_loss:>12.4f}{1e3 * statistics.median(run.seconds):>14.1f}")
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
