"""Sorts the ids of sparse gradients."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._tables.bag_operation import (
    LIMIT,
    TableOperation,
    numbers,
    record_of,
)
from jaxopt_kernels._xla import notes, shards
from jaxopt_kernels._xla.operation import Backend, Lowering
from jaxopt_kernels.reference import features as reference
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.features import Feature

# All the features that read one table.
Table = Sequence[Feature]


def _positions(table: Table) -> int:
    return sum(feature.ids.size for feature in table)


def _weights(table: Table) -> Shaped:
    return next((feature.weights for feature in table if feature.weights is not None), None)


def _grouped(tables: Iterable[Table], results: Iterable[Shaped]) -> Iterator[SortedRows]:
    rest = iter(results)
    for table in tables:
        yield SortedRows(*itertools.islice(rest, 2 if _weights(table) is None else 3))


class Sort(TableOperation):
    """Operands: each table's features. Results: each table's `SortedRows`."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [
            array_type for table in self.tree(operands) for array_type in _sorted_types([table])
        ]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(list(map(reference.sort, self.tree(operands))))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        tables = self.tree(operands)
        if lowering.platform == "cuda":
            return [array for some in _joinable(tables) for array in _sorted_by_xla(lowering, some)]
        types = self.result_types(*map(jax.typeof, operands))
        return lowering.call("table_sort", types)(*operands, numbers=_records(tables))

    def pruned(
        self, used: Sequence[bool], operand_count: int
    ) -> tuple[Self, list[bool], list[bool]]:
        tables = self.tree(range(operand_count))
        results = list(_grouped(tables, used))
        alive = list(map(any, results))

        def each_leaf(trees: Sequence[object]) -> list[bool]:
            return jax.tree.leaves(jax.tree.broadcast(alive, list(trees)))

        operation = self.on(list(itertools.compress(tables, alive)))[0]
        return operation, each_leaf(tables), each_leaf(results)


def _sorted_types(tables: Sequence[Table]) -> list[ArrayType]:
    """The types of the `SortedRows` that hold the entries of all these tables together."""
    features = [feature for table in tables for feature in table]
    ids, weights = features[0].ids, _weights(features)
    ids = jax.typeof(ids) if isinstance(ids, jax.Array) else ids
    flat_type = ids.update(
        shape=(_positions(features),), sharding=ids.sharding.update(spec=jax.P())
    )
    dtypes = [jnp.int32, jnp.int32] + ([] if weights is None else [weights.dtype])
    return [flat_type.update(dtype=jnp.dtype(dtype)) for dtype in dtypes]


def _records(tables: Sequence[Table]) -> object:
    return numbers(
        record
        for table in tables
        for record in ([table[0].table_rows, len(table)], *map(record_of, table))
    )


def _joinable(tables: Sequence[Table]) -> Iterator[list[Table]]:
    """Groups consecutive tables so that a group's rows and entries can be numbered in int32."""
    some, rows, entries = list[Table](), 0, 0
    for table in tables:
        if some and max(rows + table[0].table_rows, entries + _positions(table)) > LIMIT:
            yield some
            some, rows, entries = [], 0, 0
        some.append(table)
        rows, entries = rows + table[0].table_rows + 1, entries + _positions(table)
    yield some


def _sorted_by_xla(lowering: Lowering, tables: Sequence[Table]) -> list[jax.Array]:
    """Joins the tables' ids, sorts them with one XLA sort, and splits them by table again.

    XLA has a fast radix sort for a key with one value, but not with two. So with weights, the value
    is a permutation, which `table_split` then applies.
    """
    rows, sources, *weights = lowering.call("table_join", _sorted_types(tables))(
        *jax.tree.leaves(tables), numbers=_records(tables)
    )
    if weights:
        rows, order = jax.lax.sort((rows, jnp.arange(rows.size, dtype=jnp.int32)), is_stable=True)
        joined = [rows, sources, *weights, order]
    else:
        joined = list(jax.lax.sort((rows, sources), is_stable=True))
        if len(tables) == 1:
            return joined
    types = [array_type for table in tables for array_type in _sorted_types([table])]
    records = (
        [table[0].table_rows, _positions(table), _weights(table) is not None] for table in tables
    )
    return lowering.call("table_split", types)(*joined, numbers=numbers(records))


def sort(gradients: Sequence[notes.Sparse], backend: Backend) -> list[SortedRows]:
    """Sorts the gradients' ids together, and reuses any sort that a note already holds."""
    is_reference, trace = backend == "reference", get_opaque_trace_state()
    found = {note: note.sorts[is_reference] for note in gradients if is_reference in note.sorts}
    kinds: dict[Backend, list[notes.Sparse]] = {}
    for note in (note for note in gradients if note not in found):
        weights = _weights(note.features)
        has_kernel = weights is None or weights.dtype == jnp.float32
        kinds.setdefault(backend if has_kernel else "reference", []).append(note)
    for kind, unsorted in kinds.items():
        tables = [shards.varied_alike(note.features) for note in unsorted]
        for note, rows in zip(unsorted, _grouped(tables, Sort.run(kind, tables)), strict=True):
            found[note] = rows
            if note.trace == trace:
                note.sorts[is_reference] = rows
    return [found[note] for note in gradients]
