"""Trains a language model with each clip, with and without spikes, and prints its held-out loss."""

import argparse
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange
from train_lm import LENGTH, tokenize
from transformer import Transformer, matrices

import jaxopt_kernels as jk

SEEDS = (0, 1, 2)
SPIKE_EVERY, SPIKE_SIZE = 37, 100.0  # A spike is a batch of random tokens, with its loss magnified.
CLIPS = {"global": jk.clip_by_global_norm(1.0), "by shares": jk.clip_by_shares(1.0)}


def from_scratch(text: str) -> tuple[Transformer, np.ndarray, Callable[[int], Any]]:
    """The model, the tokens, and the first weights for a seed."""
    tokens = tokenize(text)
    model = Transformer(int(tokens.max()) + 1, 128, layers=4, heads=4, positions=LENGTH)
    init = jax.jit(lambda seed: model.init(jax.random.key(seed), tokens[None, :LENGTH])["params"])
    return model, tokens, init


def pretrained(text: str, name: str) -> tuple[Transformer, np.ndarray, Callable[[int], Any]]:
    from pretrained import Checkpoint

    checkpoint = Checkpoint(name)
    return checkpoint.model, checkpoint.tokens(text), lambda _: checkpoint.weights(jnp.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="fine-tune this GPT-2, such as distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, help="default: 600, or 100 with --model")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    text = "\n".join(topics.values())
    model, tokens, first_params = pretrained(text, args.model) if args.model else from_scratch(text)
    steps, batch_size, rate = (100, 2, 1e-4) if args.model else (600, 4, 1e-3)
    steps = args.steps or steps
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps, rate / 10)
    pieces = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    held_out, windows = np.split(np.random.default_rng(0).permutation(pieces), [32])

    @jax.jit
    def loss(params: Any, batch: jax.Array, size: float = 1.0) -> jax.Array:
        logits = model.apply({"params": params}, batch[:, :-1])
        return size * optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    print(f"{'held-out loss':<16}{'clean':>10}{'spikes':>10}")
    for name, clip in CLIPS.items():
        tx = optax.chain(clip, jk.adamw(schedule, weight_decay=0.1, mask=matrices))

        @jax.jit(donate_argnums=(0, 1))
        def step(params: Any, state: Any, batch: jax.Array, size: float, tx: Any = tx) -> Any:
            updates, state = tx.update(jax.grad(loss)(params, batch, size), state, params)
            return optax.apply_updates(params, updates), state

        means = []
        for has_spikes in (False, True):
            losses = []
            for seed in SEEDS:
                rng, params = np.random.default_rng(seed), first_params(seed)
                state = tx.init(params)
                for number in trange(1, steps + 1, unit="step", leave=False):
                    batch, size = windows[rng.integers(len(windows), size=batch_size)], 1.0
                    noise = rng.integers(tokens.max() + 1, size=batch.shape, dtype=np.int32)
                    if has_spikes and number % SPIKE_EVERY == 0:
                        batch, size = noise, SPIKE_SIZE
                    params, state = jax.block_until_ready(step(params, state, batch, size))
                losses += [float(loss(params, part)) for part in np.split(held_out, 4)]
            means.append(statistics.fmean(losses))
        print(f"{name:<16}{means[0]:>10.4f}{means[1]:>10.4f}", flush=True)


if __name__ == "__main__":
    main()
