"""Trains a recommender with sparse optimizers, and with dense Optax, and compares them."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from recommender import (
    BATCH,
    Batch,
    Recommender,
    labels,
    load_ratings,
    sparse_optimizer,
    squared_error,
    train_step,
)
from tqdm import tqdm

import jaxopt_kernels as jk


def dense_optimizer() -> optax.GradientTransformation:
    parts = {
        "tables": optax.adagrad(0.02, initial_accumulator_value=1e-7, eps=1e-16),
        "wide": optax.adagrad(0.05, initial_accumulator_value=1e-3),  # Optax has no FTRL.
        "dense": optax.adamw(1e-3),
    }
    return optax.chain(optax.clip_by_global_norm(5.0), optax.partition(parts, labels))


def plain_bags(
    tables: Batch, ids: Batch, pooling: dict[str, str], table_of: dict[str, str]
) -> dict[str, jax.Array]:
    results = {}
    for name, bags in ids.items():
        weights = (bags >= 0).astype(jnp.float32)
        if pooling.get(name) == "mean":
            weights /= jnp.maximum(weights.sum(1, keepdims=True), 1)
        results[name] = jnp.einsum(
            "bs,bs...->b...", weights, tables[table_of.get(name, name)][bags]
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700, help="the default is two epochs")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    data = load_ratings()
    print("MovieLens ratings by GroupLens Research, for non-commercial use.")
    mean, count = float(data.train["rating"].mean()), len(data.train["rating"])
    states = {}
    for name, bags, tx in (
        ("jaxopt_kernels", jk.embedding_bags, sparse_optimizer()),
        ("optax", plain_bags, dense_optimizer()),
    ):
        model = Recommender(data.sizes, mean, bags)
        params = jax.jit(model.init)(jax.random.key(0), data.held_out)["params"]
        states[name] = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    rng, step = np.random.default_rng(0), jax.jit(train_step, donate_argnums=0)
    order = np.concatenate([rng.permutation(count) for _ in range(steps * BATCH // count + 1)])
    seconds: dict[str, list[float]] = {name: [] for name in states}
    for rows in tqdm(order[: steps * BATCH].reshape(steps, BATCH), unit="step"):
        batch = {name: column[rows] for name, column in data.train.items()}
        for name, state in states.items():
            start = time.perf_counter()
            states[name] = jax.block_until_ready(step(state, batch))
            seconds[name].append(time.perf_counter() - start)

    print(f"{'':<16}{'held-out RMSE':>14}{'ms per step':>14}")
    print(f"{'the mean':<16}{np.sqrt(np.mean((data.held_out['rating'] - mean) ** 2)):>14.4f}")
    for name, state in states.items():
        error = jnp.sqrt(squared_error(state, state.params, data.held_out))
        print(f"{name:<16}{error:>14.4f}{1e3 * statistics.median(seconds[name]):>14.2f}")


if __name__ == "__main__":
    main()
