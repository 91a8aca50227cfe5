"""The trees and steps that are timed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import Contender, looping
from examples.transformer import Transformer


def transformer_shapes(**sizes: int) -> list[tuple[int, ...]]:
    tokens = jnp.zeros((1, 8), jnp.int32)
    params = jax.eval_shape(Transformer(**sizes).init, jax.random.key(0), tokens)
    return [leaf.shape for leaf in jax.tree.leaves(params)]


def small_shapes(count: int = 1000) -> list[tuple[int, ...]]:
    """Leaves of 1K to 64K elements."""
    return [(1024 * int(n),) for n in np.random.default_rng(0).integers(1, 65, count)]


def random_tree(shapes: Sequence[tuple[int, ...]], dtype: Any, seed: int) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(shapes))
    return [
        (0.02 * jax.random.normal(key, shape)).astype(dtype)
        for key, shape in zip(keys, shapes, strict=True)
    ]


def optimizer_step(tx: optax.GradientTransformation) -> Callable[..., Any]:
    def step(carry: Any, gradients: Any) -> Any:
        params, state = carry
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=0)


def stepping(tx: optax.GradientTransformation, params: Any, gradients: Any) -> Contender:
    """The optimizer alone, jitted and donated, on arrays of its own."""
    params, gradients = jax.tree.map(jnp.copy, (params, gradients))
    return looping(optimizer_step(tx), (params, jax.tree.map(jnp.copy, tx.init(params))), gradients)
