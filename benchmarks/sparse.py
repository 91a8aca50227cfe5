"""Embedding tables: the backward pass and the update together, and the forward pass."""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import peers
from benchmarks.timing import OURS, Contender, Elapsed, Result, race

ROWS, WIDTH, BAGS, SLOTS = 2_000_000, 64, 4096, 20
RATE = 0.01


class Workload:
    """Several batches in rotation, so that no contender finds its rows in the cache."""

    def __init__(self, zipf: bool, rows: int = ROWS, bags: int = BAGS) -> None:
        rng = np.random.default_rng(0)
        shape = (8, bags, SLOTS)
        # The multiplier scatters the frequent ids over the table.
        ids = rng.zipf(1.1, shape) % rows * 7919 % rows if zipf else rng.integers(rows, size=shape)
        self.rows = rows
        self.batches = ids.astype(np.int32)
        self.upstream = rng.normal(size=(bags, WIDTH)).astype(np.float32)

    def table(self, dtype: Any = jnp.float32) -> jax.Array:
        row = jax.random.normal(jax.random.key(0), (WIDTH,), dtype)
        return jnp.tile(row, (self.rows, 1))

    def _ids(self) -> Iterator[jax.Array]:
        return cycle([jnp.asarray(ids) for ids in self.batches])

    def _after_forward(
        self, bag: Callable[..., Any], update: Callable[..., Any], carry: Any
    ) -> Contender:
        """Times `update(carry, pullback, ids, upstream)`, but not the forward pass before it."""
        forward = jax.jit(lambda table, ids: jax.vjp(lambda table: bag(table, ids), table))
        backward, batches = jax.jit(update, donate_argnums=0), self._ids()
        upstream = jnp.asarray(self.upstream, carry[0].dtype)

        def run() -> Elapsed:
            nonlocal carry
            ids = next(batches)
            _, pullback = jax.block_until_ready(forward(carry[0], ids))
            start = time.perf_counter()
            carry = jax.block_until_ready(backward(carry, pullback, ids, upstream))
            return Elapsed(time.perf_counter() - start)

        return run

    def stepping(
        self,
        tx: optax.GradientTransformation,
        bag: Callable[..., Any] = jk.embedding_bag,
        dtype: Any = jnp.float32,
    ) -> Contender:
        def update(carry: Any, pullback: Any, ids: jax.Array, upstream: jax.Array) -> Any:
            table, state = carry
            updates, state = tx.update(*pullback(upstream), state, table)
            return optax.apply_updates(table, updates), state

        table = self.table(dtype)
        return self._after_forward(bag, update, (table, tx.init(table)))

    def forward(self) -> Contender:
        bag, table, batches = jax.jit(jk.embedding_bag), self.table(), self._ids()
        return lambda: bag(table, next(batches)).block_until_ready()

    def in_jnp(self) -> Contender:
        def update(carry: Any, pullback: Any, ids: jax.Array, upstream: jax.Array) -> Any:
            table, sums = carry
            rows, places = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=self.rows)
            g = jax.ops.segment_sum(jnp.repeat(upstream, SLOTS, 0), places.ravel(), ids.size)
            sums = sums.at[rows].add((g * g).mean(1), mode="drop")
            rates = RATE / (jnp.sqrt(sums.at[rows].get(mode="clip")) + 1e-8)
            return table.at[rows].add(-rates[:, None] * g, mode="drop"), sums

        return self._after_forward(plain_bag, update, (self.table(), jnp.zeros(self.rows)))


def plain_bag(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].sum(1)


def tables(rounds: int) -> Iterator[Result]:
    rowwise = jk.rowwise_adagrad(RATE, backend="native")
    kinds_of_ids = ("uniform", False), ("Zipf", True)
    # FBGEMM goes first. In turn with the contenders below, its step can take several times as long.
    for name, zipf in kinds_of_ids:
        work = Workload(zipf)
        forward, backward = peers.fbgemm(ROWS, work.batches, work.upstream)
        yield race(f"Forward, {name}", {OURS: work.forward()} | forward, rounds)
        ours = {OURS: work.stepping(rowwise)}
        yield race(f"Row-wise Adagrad, {name}", ours | backward, rounds)
        del forward, backward
    for name, zipf in kinds_of_ids:
        work = Workload(zipf)
        data = (ROWS, work.batches, work.upstream)
        ours = {OURS: work.stepping(rowwise)}
        others = {"jnp": work.in_jnp(), "Optax": work.stepping(optax.adagrad(RATE), plain_bag)}
        yield race(f"Row-wise Adagrad against JAX, {name}", ours | others, rounds)
        del others
        adam = {OURS: work.stepping(jk.sparse_adam(RATE, backend="native"))}
        yield race(f"Sparse Adam, {name}", adam | peers.torch_sparse_adam(*data), rounds)
        del adam
        larger = {
            "10x rows": Workload(zipf, rows=10 * ROWS).stepping(rowwise),
            "10x ids": Workload(zipf, bags=10 * BAGS).stepping(rowwise),
        }
        yield race(f"Scaling, {name}", ours | larger, rounds)
        del larger
    few, many = (Workload(False, bags=bags) for bags in (BAGS, 10 * BAGS))
    few.batches[:], many.batches[:] = 7, 7
    yield race(
        "Scaling, equal ids",
        {OURS: few.stepping(rowwise), "10x ids": many.stepping(rowwise)},
        rounds,
    )
