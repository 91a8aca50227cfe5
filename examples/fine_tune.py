"""Fine-tunes a pretrained language model on your text. docs/fine-tuning.md walks through it."""

import argparse
import hashlib
import math
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import lora
import numpy as np
import optax
from precisions import PRECISIONS
from pretrained import Checkpoint
from resuming import Checkpoints
from texts import read_text
from tqdm import trange
from transformer import matrices, next_token_loss

import jaxopt_kernels as jk

CLIPS = {"none": None, "shares": jk.clip_by_shares, "global": jk.clip_by_global_norm}
# By default, a CPU makes every gradient before it steps any weight.
LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def optimizer(args: argparse.Namespace) -> Any:
    keywords = PRECISIONS[args.precision][1]
    schedule = optax.linear_schedule(args.learning_rate, 0, args.steps)
    if args.optimizer == "muon":
        # With updates as large as AdamW's usually are, one learning rate suits both.
        keywords = keywords | {
            "consistent_rms": 0.2,
            "muon_weight_dimension_numbers": hidden_matrices,
        }
        tx = jk.muon(schedule, weight_decay=0.1, **keywords)
    else:
        tx = jk.adamw(schedule, weight_decay=0.1, mask=matrices, **keywords)
    if args.offload is not None:
        tx = jk.offload(tx, args.offload or None, memory_budget=2**26)
    if clip := CLIPS[args.clip]:
        tx = optax.chain(clip(1.0), tx)
    if args.accumulate == 1:
        return tx
    if keywords.get("rounding") == "stochastic":  # These modes are for when memory is short.
        return jk.MultiSteps(
            tx, args.accumulate, accumulator_dtype="bfloat16", rounding="stochastic"
        )
    return jk.MultiSteps(tx, args.accumulate)


def hidden_matrices(params: Any) -> Any:
    """Muon takes the blocks' matrices, and leaves embeddings, biases and norms to AdamW."""

    def axes(path: Any, leaf: jax.Array) -> Any:
        is_hidden = leaf.ndim == 2 and path[0].key.startswith("Block_")
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    return jax.tree.map_with_path(axes, params)


def spread(array: np.ndarray) -> jax.Array:
    """Splits an array over all devices along its first axis, or else gives each a copy."""
    divides = array.ndim > 1 and len(array) % jax.device_count() == 0
    return jax.device_put(array, jax.P("devices") if divides else jax.P())


def started(checkpoint: Checkpoint, tx: Any, args: argparse.Namespace) -> tuple[Any, Any, Any]:
    """The parameters to train, the optimizer's state, and with LoRA the frozen weights."""
    dtype, keywords = PRECISIONS[args.precision]
    if args.lora:
        frozen = checkpoint.weights(dtype, spread)
        adapters = jax.tree.map(spread, lora.first_adapters(frozen, args.lora, args.seed))
        return *jk.start_from(tx, adapters, dtype), frozen
    # Only master weights have a use for the low bits, which take twice the memory to load.
    weights = checkpoint.weights(jnp.float32 if keywords.get("master_weights") else dtype, spread)
    return *jk.start_from(tx, weights, dtype), None


def compiled_step(model: Any, tx: Any) -> Any:
    # Without remat, the backward pass would need every block's activations, and the float32 copy
    # that the forward pass makes of every 16-bit weight.
    model = model.clone(remat=True)

    def loss_of(params: Any, frozen: Any, batch: jax.Array) -> jax.Array:
        if frozen is None:
            return next_token_loss(model.apply({"params": params}, batch[:, :-1]), batch[:, 1:])
        return next_token_loss(lora.logits(model, frozen, params, batch[:, :-1]), batch[:, 1:])

    def step(params: Any, state: Any, frozen: Any, batch: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, frozen, batch)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    options = LEAST_MEMORY if jax.default_backend() == "cpu" else None
    return jax.jit(step, donate_argnums=(0, 1), compiler_options=options)


def batches(checkpoint: Checkpoint, text: str, args: argparse.Namespace) -> Any:
    """A function from a batch's number to its tokens, so that a resumed run sees the same ones."""
    if args.length > checkpoint.model.positions:
        raise ValueError(f"--length can be at most {checkpoint.model.positions} for this model")
    if len(tokens := checkpoint.tokens(text)) <= args.length:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, but needs {args.length + 1}")
    print(f"{len(tokens):,} tokens")
    if args.batch % jax.device_count():
        print(
            f"--batch is no multiple of the {jax.device_count()} devices, so each takes all of it."
        )
    windows = np.lib.stride_tricks.sliding_window_view(tokens, args.length + 1)
    shape = args.steps * args.accumulate, args.batch
    starts = np.random.default_rng(args.seed).integers(len(windows), size=shape)
    return lambda number: spread(windows[starts[number]])


def peak_bytes() -> int:
    """On a GPU, of its memory. On a CPU, of the whole process."""
    if stats := jax.devices()[0].memory_stats():
        return int(stats["peak_bytes_in_use"])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(
    checkpoint: Checkpoint, batch_of: Any, saved: Checkpoints | None, args: argparse.Namespace
) -> tuple[Any, Any]:
    """The last parameters and state."""
    first, tx = saved.batches_done if saved else 0, optimizer(args)
    if first and args.offload:
        jk.remove_offloaded(args.offload)  # A killed run leaves files, perhaps for other devices.
    params, state, frozen = started(checkpoint, tx, args)
    if saved and first:
        try:
            params, state = saved.restore(params, state)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot restore the checkpoint in {args.checkpoints}: {error}")
        print(f"Resuming after batch {first}")
    last = min(args.steps * args.accumulate, first + (args.stop_after or math.inf))
    if last <= first:
        print("That run is finished, so there is nothing to train.")
        return params, state

    step = compiled_step(checkpoint.model.clone(param_dtype=PRECISIONS[args.precision][0]), tx)
    print(f"{optax.tree.size(params):,} parameters to train, on {jax.device_count()} device(s)")
    print(jk.explain(step, params, state, frozen, batch_of(first)).memory)
    losses, seconds = [], []
    for number in (progress := trange(first, last, unit="batch")):
        began = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, frozen, batch_of(number)))
        seconds.append(time.perf_counter() - began)
        losses.append(float(loss))
        progress.set_postfix(loss=statistics.fmean(losses[-20:]), refresh=False)
        is_kept = (number + 1) % args.save_every == 0 or number + 1 == last
        # A save replaces the checkpoint before it, so it must not hold weights that are spoilt.
        if not math.isfinite(losses[-1] + (float(jk.global_norm(params)) if is_kept else 0)):
            sys.exit(
                f"The loss or weights are not finite at batch {number + 1}, so it is not saved."
            )
        if saved and is_kept:
            saved.save(number + 1, params, state)
    print(f"first loss   {losses[0]:.4f}")
    print(f"final loss   {statistics.fmean(losses[-20:]):.4f}")
    print(f"ms per step  {1e3 * statistics.median(seconds):.0f}")
    print(f"peak in MB   {peak_bytes() / 1e6:.0f}")
    return params, state


def write_model(checkpoint: Checkpoint, params: Any, state: Any, args: argparse.Namespace) -> None:
    if PRECISIONS[args.precision][1].get("master_weights"):
        params = jk.master_params(state, params)
    if args.lora:
        params = lora.merged(checkpoint.weights(np.float32, np.asarray), params)
    checkpoint.write(args.output, params)
    print(f"The model is in {args.output}")


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    add(
        "--model",
        default="distilbert/distilgpt2",
        help="a GPT-2 or Llama on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    add("--output", type=Path, metavar="FOLDER", help="a new folder for the fine-tuned model")
    add("--optimizer", choices=["adamw", "muon"], default="adamw")
    add("--precision", choices=PRECISIONS, default="float32")
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, and not all weights")
    add("--clip", choices=CLIPS, default="none", help="how to hold the gradients' norm to 1")
    add(
        "--offload",
        nargs="?",
        const="",
        metavar="FOLDER",
        help="keep the state there, or else in host memory",
    )
    add("--steps", type=int, default=100, help="of the optimizer")
    add("--accumulate", type=int, default=1, metavar="BATCHES", help="in each step")
    add("--batch", type=int, default=2, help="sequences in a batch, on all devices together")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4)
    add("--seed", type=int, default=0, help="of the batches and the adapters")
    add("--checkpoints", type=Path, metavar="FOLDER", help="save there, and resume from there")
    add("--save-every", type=int, default=50, metavar="BATCHES")
    add("--stop-after", type=int, metavar="BATCHES", help="end this run early, to resume it later")
    return parser


def check_arguments(args: argparse.Namespace) -> None:
    counts = [
        "steps",
        "accumulate",
        "batch",
        "length",
        "save_every",
        "lora",
        "stop_after",
        "learning_rate",
    ]
    for name in counts:
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0")
    if args.seed < 0:
        raise ValueError("--seed must be at least 0")
    if args.optimizer == "muon" and args.offload:
        raise ValueError("Muon's state can go only to host memory: give --offload no folder")
    if args.stop_after and not args.checkpoints:
        raise ValueError("--stop-after needs --checkpoints, or the run could not be resumed")
    for folder in filter(None, (args.checkpoints, args.offload, args.output)):
        Path(folder).mkdir(parents=True, exist_ok=True)  # If that fails, it does before training.
    if args.output and args.checkpoints and args.output.samefile(args.checkpoints):
        raise ValueError("--output and --checkpoints must be different folders")
    if args.output and any(args.output.iterdir()):
        raise ValueError(f"--output must be a new or empty folder, but {args.output} is not empty")


def settings_of(checkpoint: Checkpoint, text: str, args: argparse.Namespace) -> dict[str, Any]:
    """What a resumed run must share with the run that it continues."""
    names = "optimizer precision lora clip steps accumulate batch length learning-rate seed"
    return {f"--{name}": getattr(args, name.replace("-", "_")) for name in names.split()} | {
        "--model": str(checkpoint.folder.resolve()) if Path(args.model).is_dir() else args.model,
        "the text's SHA-256": hashlib.sha256(text.encode()).hexdigest(),
    }


def main() -> None:
    args = (parser := arguments()).parse_args()
    jax.set_mesh(jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,)))
    context, saved = "", None
    try:
        check_arguments(args)
        text = read_text(args.text, parser)
        context = f"cannot load {args.model}: "
        checkpoint = Checkpoint(args.model)
        context = ""
        batch_of = batches(checkpoint, text, args)
        if args.checkpoints:
            context = f"cannot use the checkpoints in {args.checkpoints}: "
            settings = settings_of(checkpoint, text, args)
            saved = Checkpoints(args.checkpoints, settings, is_state_on_disk=bool(args.offload))
    except (OSError, ValueError) as error:
        parser.error(f"{context}{error}")

    params, state = train(checkpoint, batch_of, saved, args)
    if saved and saved.batches_done < args.steps * args.accumulate:
        print(f"Stopped after batch {saved.batches_done}. Run this again to go on.")
    elif args.output:
        write_model(checkpoint, params, state, args)
    if args.offload:
        jk.remove_offloaded(args.offload)


if __name__ == "__main__":
    main()
