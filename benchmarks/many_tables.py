"""A recommender's many tables: the forward pass, the backward pass and row-wise Adagrad together."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import peers
from benchmarks.timing import OURS, Contender, Result, back_to_back, race

BAGS, WIDTH, MOST_ROWS = 2048, 32, 1_000_000
# Of MLPerf's DLRM-DCNv2 on Criteo's logs: each table's rows, and the ids in each of its bags.
MLPERF_ROWS = [40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3_067_956]
MLPERF_ROWS += [
    405_282,
    10,
    2209,
    11938,
    155,
    4,
    976,
    14,
    *[40_000_000] * 3,
    590_152,
    12973,
    108,
    36,
]
MLPERF_SLOTS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
LARGE = np.minimum(MLPERF_ROWS, MOST_ROWS).tolist()
SMALL = np.geomspace(100, 50_000, 200).astype(int).tolist()
CASES = {
    "26 tables, one id": (LARGE, [1] * 26),
    "26 tables, 1 to 100 ids": (LARGE, MLPERF_SLOTS),
    "200 tables, one id": (SMALL, [1] * 200),
    "200 tables, 1 to 5 ids": (SMALL, [1, 2, 3, 4, 5] * 40),
}
TX = jk.rowwise_adagrad(0.01, backend="native")

Arrays = dict[int, jax.Array]


def together(tables: Arrays, ids: Arrays) -> jax.Array:
    return jk.embedding_bags(tables, ids, concatenate=True)


def separately(tables: Arrays, ids: Arrays) -> jax.Array:
    return jnp.concatenate([jk.embedding_bag(tables[i], ids[i]) for i in ids], axis=1)


def stacked(table: jax.Array, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jk.embedding_bag(table, *batch).reshape(BAGS, -1)


def step_of(lookup: Callable[..., jax.Array]) -> Any:
    """As with FBGEMM, the bags are a result, and their gradient comes from outside."""

    def step(tables: Any, state: Any, ids: Any, upstream: jax.Array) -> Any:
        bags, pullback = jax.vjp(lambda tables: lookup(tables, ids), tables)
        updates, state = TX.update(*pullback(upstream), state, tables)
        return (optax.apply_updates(tables, updates), state), bags

    return jax.jit(step, donate_argnums=(0, 1))


class Workload:
    """Eight batches of Zipf ids in rotation, so that no contender finds its rows in the cache."""

    def __init__(self, rows: Sequence[int], slots: Sequence[int]) -> None:
        rng = np.random.default_rng(0)
        self.rows, self.slots = rows, slots
        self.batches = [
            [
                (rng.zipf(1.1, (BAGS, bag_size)) % size * 7919 % size).astype(np.int32)
                for size, bag_size in zip(rows, slots, strict=True)
            ]
            for _ in range(8)
        ]
        self.upstream = rng.normal(size=(BAGS, len(rows) * WIDTH)).astype(np.float32)

    def _stepping(self, lookup: Callable[..., jax.Array], tables: Any, batches: Any) -> Contender:
        step, carry = step_of(lookup), (tables, TX.init(tables))
        rest, upstream = cycle(jax.device_put(batches)), jnp.asarray(self.upstream)

        def start() -> Any:
            nonlocal carry
            carry, bags = step(*carry, next(rest), upstream)
            return carry, bags

        return back_to_back(start, jax.block_until_ready)

    def by_name(self, lookup: Callable[..., jax.Array]) -> Contender:
        tables = {i: jnp.asarray(np.ones((rows, WIDTH), "f")) for i, rows in enumerate(self.rows)}
        return self._stepping(lookup, tables, [dict(enumerate(batch)) for batch in self.batches])

    def by_hand(self) -> Contender:
        """One table for all. The ids are shifted and joined beforehand, which is not timed."""
        firsts, lengths = np.cumsum([0, *self.rows[:-1]]), np.tile(self.slots, BAGS)
        batches = [
            (np.hstack(list(map(np.add, batch, firsts))).ravel(), lengths) for batch in self.batches
        ]
        return self._stepping(stacked, jnp.ones((sum(self.rows), WIDTH)), batches)

    def compile(self, lookup: Callable[..., jax.Array]) -> None:
        jax.clear_caches()
        tables = {i: jax.ShapeDtypeStruct((rows, WIDTH), "f") for i, rows in enumerate(self.rows)}
        state, ids = jax.eval_shape(TX.init, tables), dict(enumerate(self.batches[0]))
        step_of(lookup).lower(tables, state, ids, self.upstream).compile()


def steps(rounds: int) -> Iterator[Result]:
    for case, sizes in CASES.items():
        work = Workload(*sizes)
        contenders = {
            OURS: work.by_name(together),
            "separate bags": work.by_name(separately),
            "stacked by hand": work.by_hand(),
        }
        contenders |= peers.fbgemm_tables(work.rows, work.batches, work.upstream)
        yield race(case, contenders, rounds)
        del contenders
    compiling = {
        OURS: functools.partial(work.compile, together),
        "separate bags": functools.partial(work.compile, separately),
    }
    yield race("Compiling 200 tables", compiling, min(rounds, 3), warmups=0)
