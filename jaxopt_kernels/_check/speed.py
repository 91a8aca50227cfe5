"""Times a few steps beside Optax's, and beside a plain copy of as many bytes."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from jaxopt_kernels._check.values import Device
from jaxopt_kernels._common.types import State, Tree

_ROUNDS, _LEAVES = 7, 8
_EIGHT_BITS: dict[str, Any] = {"rounding": "stochastic", "state_dtype": "int8"}


class Times(NamedTuple):
    """Medians, in milliseconds."""

    name: str
    ours: float
    optax: float
    copy: float | None


def parameters_for(device: Device) -> int:
    """Far more than its caches hold, and few enough for a card of 8 GB."""
    return 2**24 if device.platform == "cpu" else 2**26


def timed(device: Device) -> Iterator[Times]:
    def clipped(library: Any) -> optax.GradientTransformation:
        return optax.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))

    # Optax has no such formats, so those rows have its float32 step.
    steps = {
        "AdamW, float32": (jk.adamw(1e-3), "float32", optax.adamw(1e-3), "float32"),
        "AdamW, bfloat16": (jk.adamw(1e-3), "bfloat16", optax.adamw(1e-3), "bfloat16"),
        "Lion, float32": (jk.lion(1e-4), "float32", optax.lion(1e-4), "float32"),
        "a clip and AdamW": (clipped(jk), "float32", clipped(optax), "float32"),
        "8-bit AdamW (Optax's float32)": (
            *(jk.adamw(1e-3, **_EIGHT_BITS), "bfloat16"),
            *(optax.adamw(1e-3), "float32"),
        ),
    }
    rows = parameters_for(device) // 64
    for name, (ours, our_dtype, theirs, their_dtype) in steps.items():
        with jax.default_device(device):
            leaves = _leaves(rows, our_dtype)
            # A step reads the gradients, and both reads and writes the parameters and the state.
            state = jax.eval_shape(ours.init, leaves)
            moved = 3 * _bytes_in(leaves) + 2 * _bytes_in(state)
            contenders = (
                _stepping(ours, leaves),
                _stepping(theirs, _leaves(rows, their_dtype)),
                _copying(moved // 2),
            )
            times = Times(name, *_medians(contenders))
        del contenders, leaves
        yield times
    with jax.default_device(device):
        ours_time, their_time = _medians([_table_step(jk, rows), _table_step(optax, rows)])
    yield Times("a table's rows (Optax's Adagrad)", ours_time, their_time, None)


def _leaves(rows: int, dtype: str) -> list[jax.Array]:
    row = np.random.default_rng(0).normal(0, 0.02, 1024)
    return [jnp.tile(jnp.asarray(row, dtype), (rows // 16 // _LEAVES, 1)) for _ in range(_LEAVES)]


def _bytes_in(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _looping(step: Callable[..., Tree], carried: Tree, constant: Tree) -> Callable[[], None]:
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True)

    def run() -> None:
        nonlocal carried
        carried = jax.block_until_ready(jitted(carried, constant))

    return run


def _stepping(
    tx: optax.GradientTransformation,
    params: Tree,
    gradients_of: Callable[[Tree, Tree], Tree] = lambda _, batch: batch,
    batch: Tree = None,
) -> Callable[[], None]:
    def step(carried: tuple[Tree, State], batch: Tree) -> Tree:
        params, state = carried
        updates, state = tx.update(gradients_of(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    carried = jax.tree.map(jnp.copy, (params, tx.init(params)))
    return _looping(step, carried, params if batch is None else batch)


def _copying(size: int) -> Callable[[], None]:
    """Reads so many bytes, and writes them to memory that is already there, as a step does."""
    return _looping(lambda _, source: source + 1, *(jnp.zeros(size // 4) for _ in range(2)))


def _table_step(library: Any, rows: int) -> Callable[[], None]:
    """Both passes for 1,024 bags of 8 ids, and the update."""
    ids = jnp.asarray(np.random.default_rng(0).integers(rows, size=(1024, 8)), jnp.int32)

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.sin(jk.embedding_bag(table, ids) if library is jk else table[ids].sum(1)).sum()

    tx = jk.rowwise_adagrad(0.01) if library is jk else optax.adagrad(0.01)
    return _stepping(tx, jnp.ones((rows, 64)), jax.grad(loss), ids)


def _medians(contenders: Any) -> list[float]:
    """They run in turn, so that a drift in the machine's speed reaches all alike."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + _ROUNDS):  # The first round compiles.
        for times, contender in zip(seconds, contenders, strict=True):
            start = time.perf_counter()
            contender()
            times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times[1:]) for times in seconds]
