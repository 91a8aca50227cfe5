"""What the tests of offload share."""

import functools

import jax
import optax
from helpers import F32, normal, ours

import jaxopt_kernels as jk

BUDGET = 2**19

# Past the budget, with rows that are whole, ragged, and longer than a block of the file.
SHAPES = {"big": (700, 256), "ragged": (513, 201), "long": (2, 35_001), "bias": (9,), "one": ()}


@functools.cache
def model(seed, dtype=F32):
    shapes = SHAPES | {"empty": (0, 3)}
    return {name: normal([seed, i], s, dtype) for i, (name, s) in enumerate(shapes.items())}


def gradients(count, dtype=F32):
    return [model(seed, dtype) for seed in range(1, count + 1)]


def on_disk(directory, tx=None, budget=BUDGET):
    return jk.offload(tx or ours("adamw"), directory, memory_budget=budget)


def in_memory(state, like, folder):
    """The state as `like` would hold it."""
    jk.save_offloaded(folder / "converted.jk", state)
    return jk.restore_offloaded(folder / "converted.jk", like)


@functools.cache
def _step(tx):
    def step(params, state):
        updates, state = tx.update(jax.tree.map(lambda p: p * p - 0.5, params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def advance(tx, params, state, steps=1):
    """Steps whose gradients follow from the parameters, so that any run can continue another."""
    for _ in range(steps):
        params, state = jax.block_until_ready(_step(tx)(params, state))
    return params, state
