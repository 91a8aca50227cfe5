"""Trains a small Flax transformer twice, with jaxopt_kernels and with Optax, and compares them."""

import argparse
import collections
import dataclasses
import re
import statistics
import time
import unicodedata
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from precisions import PRECISIONS
from texts import read_text
from tqdm import trange
from transformer import Transformer, matrices, train_step

import jaxopt_kernels as jk

BATCH, LENGTH = 4, 64
VOCABULARY = 8192
MEMORY_BUDGET = 2**22


# Optax's optimizers that `--optimizer` takes beside AdamW and Muon, and their highest learning rates.
FUSED = {
    "adabelief": (optax.adabelief, 1e-3),
    "adafactor": (optax.adafactor, 1e-2),
    "lamb": (optax.lamb, 1e-2),
}
MUON_RATE = 3e-3
OPTIMIZERS = ["adamw", "muon", *FUSED]


def optimizer(
    library: ModuleType, steps: int, name: str = "adamw", **keywords: Any
) -> optax.GradientTransformation:
    """`library` is `jk` or `optax`: nothing else need differ between the two."""
    factory, rate = FUSED.get(name, (None, MUON_RATE if name == "muon" else 1e-3))
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps, rate / 10)
    if name == "muon":
        tx = (jk.muon if library is jk else optax.contrib.muon)(schedule, **keywords)
    elif factory is None:
        tx = library.adamw(schedule, weight_decay=0.1, mask=matrices, **keywords)
    else:
        tx = jk.fuse(factory(schedule), **keywords) if library is jk else factory(schedule)
    return optax.chain(library.clip_by_global_norm(1.0), tx)


def tokenize(text: str) -> np.ndarray:
    """Words and punctuation, numbered by frequency. The rarest share id 0."""
    # `\w` leaves out the accents and vowel signs that have no composed form.
    marks = "".join(c for c in set(text) if unicodedata.category(c).startswith("M"))
    words = re.findall(rf"[\w{marks}]+|\S", text)
    common = collections.Counter(words).most_common(VOCABULARY - 1)
    ids = {word: rank for rank, (word, _) in enumerate(common, start=1)}
    return np.array([ids.get(word, 0) for word in words], np.int32)


def size_in_bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def spread(tree: Any) -> Any:
    """Splits each array over all devices along its first axis, if that divides."""
    mesh = jax.sharding.Mesh(jax.devices(), "devices")

    def sharding(array: jax.Array) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, jax.P() if len(array) % mesh.size else jax.P("devices"))

    return jax.device_put(tree, jax.tree.map(sharding, tree))


@dataclasses.dataclass
class Run:
    state: TrainState
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def bytes_per_parameter(self) -> float:
        stored = size_in_bytes((self.state.params, self.state.opt_state))
        return stored / optax.tree.size(self.state.params)

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-20:])


def start(
    tokens: np.ndarray,
    width: int,
    seed: int,
    dtype: Any,
    tx: optax.GradientTransformation,
    fsdp: bool = False,
) -> Run:
    model = Transformer(int(tokens.max()) + 1, width, layers=4, heads=4, positions=LENGTH)
    # Drawn in float32, so that every precision starts from the same weights.
    params = jax.jit(model.init)(jax.random.key(seed), tokens[None, :LENGTH])["params"]
    apply = model.clone(param_dtype=dtype).apply
    params = optax.tree.cast(spread(params) if fsdp else params, dtype)
    return Run(TrainState.create(apply_fn=apply, params=params, tx=tx))


def train(
    runs: dict[str, Run], tokens: np.ndarray, steps: int, seed: int, fsdp: bool = False
) -> None:
    step = jax.jit(train_step, donate_argnums=0)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
    rng = np.random.default_rng(seed)
    progress = trange(steps, unit="step")
    for _ in progress:
        batch = windows[rng.integers(len(windows), size=BATCH)]
        batch = spread(batch) if fsdp else batch
        for run in runs.values():  # In turn, so that both meet the same load on the machine.
            began = time.perf_counter()
            run.state, loss = jax.block_until_ready(step(run.state, batch))
            run.seconds.append(time.perf_counter() - began)
            run.losses.append(float(loss))
        progress.set_postfix({name: run.recent_loss for name, run in runs.items()}, refresh=False)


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
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="float32", help="of our run; Optax's is float32"
    )
    parser.add_argument(
        "--optimizer",
        choices=OPTIMIZERS,
        default="adamw",
        help="ours runs all but AdamW and Muon by jk.fuse",
    )
    parser.add_argument(
        "--ns-dtype", choices=["bfloat16", "float16"], help="of our Muon's matrix products"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="save the loss curves in this file")
    parser.add_argument(
        "--offload", type=Path, metavar="DIR", help="keep our optimizer's state in files there"
    )
    parser.add_argument(
        "--fsdp", action="store_true", help="split the weights, state and batch over all devices"
    )
    args = parser.parse_args()
    if args.offload and args.optimizer not in ("adamw", "adabelief"):
        parser.error(f"--offload needs an elementwise optimizer, which {args.optimizer} is not")
    if args.ns_dtype and args.optimizer != "muon":
        parser.error("--ns-dtype needs --optimizer muon")
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    if args.width < 4 or args.width % 4:
        parser.error("--width must be a positive multiple of 4")
    if args.plot and not (
        args.plot.parent.is_dir() and args.plot.suffix in (".png", ".svg", ".pdf")
    ):
        parser.error(f"--plot must be a .png, .svg or .pdf file in an existing folder: {args.plot}")
    tokens = tokenize(read_text(args.text, parser))
    if len(tokens) <= LENGTH:
        parser.error(f"{args.text} has {len(tokens)} words and marks, but needs {LENGTH + 1}")

    dtype, keywords = PRECISIONS[args.precision]
    keywords = keywords | ({"ns_dtype": args.ns_dtype} if args.ns_dtype else {})
    in_memory = optimizer(jk, args.steps, args.optimizer, **keywords)
    tx = (
        jk.offload(in_memory, args.offload, memory_budget=MEMORY_BUDGET)
        if args.offload
        else in_memory
    )
    try:
        ours = start(tokens, args.width, args.seed, dtype, tx, args.fsdp)
    except OSError as error:
        parser.error(f"cannot use --offload: {error}")
    runs = {
        "jaxopt_kernels": ours,
        "optax": start(
            tokens,
            args.width,
            args.seed,
            jnp.float32,
            optimizer(optax, args.steps, args.optimizer),
            args.fsdp,
        ),
    }
    print(f"{len(tokens):,} tokens, {optax.tree.size(runs['optax'].state.params):,} parameters")
    train(runs, tokens, args.steps, args.seed, args.fsdp)
    print(f"{'':<16}{'final loss':>12}{'ms per step':>14}{'bytes per parameter':>22}")
    for name, run in runs.items():
        milliseconds = 1e3 * statistics.median(run.seconds)
        print(
            f"{name:<16}{run.recent_loss:>12.4f}{milliseconds:>14.1f}{run.bytes_per_parameter:>22.2f}"
        )
    if args.offload:
        state = size_in_bytes(jax.eval_shape(in_memory.init, ours.state.params))
        buffers = MEMORY_BUDGET * (jax.device_count() if args.fsdp else 1)
        saved = state - size_in_bytes(ours.state.opt_state) - min(buffers, state)
        print(
            f"{state / 1e6:.1f} MB of state passed through at most {buffers / 1e6:.1f} MB of "
            f"buffers, which saved {max(saved, 0) / 1e6:.1f} MB of memory."
        )
        jk.remove_offloaded(args.offload)
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
