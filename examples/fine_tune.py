"""Fine-tunes a pretrained GPT-2 on your text, and prints the loss, the step's time and its memory."""

import argparse
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from gpt2 import Checkpoint
from precisions import PRECISIONS
from texts import read_text
from tqdm import trange
from transformer import matrices, train_step

import jaxopt_kernels as jk

# By default, a CPU makes every gradient before it steps any weight.
LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def peak_bytes() -> int:
    """On a GPU, of its memory. On a CPU, of the whole process."""
    if stats := jax.devices()[0].memory_stats():
        return int(stats["peak_bytes_in_use"])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def first_state(checkpoint: Checkpoint, args: argparse.Namespace) -> TrainState:
    dtype, keywords = PRECISIONS[args.precision]
    schedule = optax.linear_schedule(args.learning_rate, 0, args.steps)
    # There is no clip, since that would keep every gradient alive at once.
    tx: Any = jk.adamw(schedule, weight_decay=0.1, mask=matrices, **keywords)
    if args.offload is not None:
        tx = jk.offload(tx, args.offload or None, memory_budget=2**26)
    # Only master weights have a use for the low bits, which take twice the memory to load.
    weights = checkpoint.weights(jnp.float32 if keywords.get("master_weights") else dtype)
    params, opt_state = jk.start_from(tx, weights, dtype)
    apply = checkpoint.model.clone(param_dtype=dtype).apply
    return TrainState(jnp.int32(0), apply, params, tx, opt_state)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument(
        "--offload",
        nargs="?",
        const="",
        metavar="DIRECTORY",
        help="keep the state there, or else in host memory",
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0, help="of the batches")
    return parser


def main() -> None:
    args = (parser := arguments()).parse_args()
    if min(args.steps, args.batch, args.length) < 1 or args.seed < 0 or not args.learning_rate > 0:
        parser.error("--seed must be at least 0, and the other numbers above 0")
    text = read_text(args.text, parser)
    try:
        checkpoint = Checkpoint(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if args.length > checkpoint.model.positions:
        parser.error(f"--length can be at most {checkpoint.model.positions} for this model")
    tokens = np.array(checkpoint.tokenizer.encode(text).ids, np.int32)
    if len(tokens) <= args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, but needs {args.length + 1}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, args.length + 1)
    starts = np.random.default_rng(args.seed).integers(len(windows), size=(args.steps, args.batch))

    state = first_state(checkpoint, args)
    options = LEAST_MEMORY if jax.default_backend() == "cpu" else None
    step = jax.jit(train_step, donate_argnums=0, compiler_options=options)
    print(f"{len(tokens):,} tokens, {optax.tree.size(state.params):,} parameters")
    print(jk.explain(step, state, windows[starts[0]]).memory)
    losses, seconds = [], []
    for index in (progress := trange(args.steps, unit="step")):
        began = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, windows[starts[index]]))
        seconds.append(time.perf_counter() - began)
        losses.append(float(loss))
        progress.set_postfix(loss=statistics.fmean(losses[-20:]), refresh=False)
    print(f"first loss   {losses[0]:.4f}")
    print(f"final loss   {statistics.fmean(losses[-20:]):.4f}")
    print(f"ms per step  {1e3 * statistics.median(seconds):.0f}")
    print(f"peak in MB   {peak_bytes() / 1e6:.0f}")
    if args.offload:
        jk.remove_offloaded(args.offload)


if __name__ == "__main__":
    main()
