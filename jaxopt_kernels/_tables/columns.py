"""Converts between sums of bags that are split by columns and sums that are split by bags.

A device that has some columns of a table looks them up for the whole batch. One all-to-all then
gives it whole bags of its own part of the batch, so what it receives does not grow with the
devices.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._tables.bag_operation import TableOperation
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Operation, Placing, Run


def axes_of(table: ArrayType) -> shards.Axes:
    """The mesh axes that split a table's columns, which are its second axis."""
    return shards.padded(shards.spec_of(table), 2)[1]


def has_runs_of_columns(table: ArrayType) -> bool:
    """Whether a device's part of each row is one run of it."""
    return not any(shards.spec_of(table)[2:])


def may_be_split(table: ArrayType) -> bool:
    """Whether the table may be split by columns. On an Auto mesh, tracing cannot rule it out."""
    mesh = table.sharding.mesh
    return bool(axes_of(table)) or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def bag_axes(tables: Sequence[ArrayType], count: int) -> shards.Axes:
    """The mesh axes that split `count` bags, when each bag has these tables' sums side by side."""
    if len(tables) < 2 or not any(map(axes_of, tables)):
        return ()
    mesh = shards.explicit_mesh(tables)
    axes = mesh.explicit_axes
    return axes if count % math.prod(mesh.shape[axis] for axis in axes) == 0 else ()


@dataclasses.dataclass(frozen=True)
class _Trade:
    """The exchange, inside `shard_map`, for all features whose tables are split the same way.

    Their sums are concatenated and travel as one array.
    """

    mesh: shards.Mesh
    row_axes: shards.Axes
    column_axes: shards.Axes
    bag_axes: shards.Axes  # Either all of the mesh's, or none.

    def _size(self, axes: shards.Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def _other_axes(self) -> shards.Axes:
        return tuple(x for x in self.bag_axes if x not in self.row_axes + self.column_axes)

    @property
    def _order(self) -> list[int]:
        """The transposition from the mesh's order of axes to: other, row, then column axes."""
        axes = self._other_axes + self.row_axes + self.column_axes
        return [*map(self.bag_axes.index, axes), len(axes), len(axes) + 1]

    def to_bags(self, sums: jax.Array) -> jax.Array:
        """From [every bag, these columns] to [each device's columns, these bags, its columns]."""
        if not self.bag_axes:
            sums = jax.lax.psum(sums, self.row_axes)
            return jax.lax.all_gather(sums, self.column_axes) if self.column_axes else sums[None]
        sizes = [self.mesh.shape[axis] for axis in self.bag_axes]
        sums = sums.reshape(*sizes, -1, sums.shape[-1]).transpose(self._order)
        sums = sums.reshape(
            -1, self._size(self.row_axes), self._size(self.column_axes), *sums.shape[-2:]
        )
        sums = sums[shards.first_row(self._other_axes, 1)]
        sums = jax.lax.psum_scatter(sums, self.row_axes) if self.row_axes else sums[0]
        return jax.lax.all_to_all(sums, self.column_axes, 0, 0) if self.column_axes else sums

    def to_columns(self, values: jax.Array) -> jax.Array:
        """The reverse of `to_bags`, for the gradient of the sums."""
        if not self.bag_axes:
            return values[shards.first_row(self.column_axes, 1)]
        if self.column_axes:
            values = jax.lax.all_to_all(values, self.column_axes, 0, 0)
        if sharers := self._other_axes + self.row_axes:
            values = jax.lax.all_gather(values, sharers)
        sizes = [self.mesh.shape[axis] for axis in sharers + self.column_axes]
        values = values.reshape(*sizes, *values.shape[-2:]).transpose(np.argsort(self._order))
        return values.reshape(-1, values.shape[-1])


def _trades(tables: Sequence[ArrayType], count: int) -> Iterator[tuple[_Trade, list[int]]]:
    """Yields a `_Trade` for each way that tables are split, with the indices of its features."""
    mesh, axes, found = (
        shards.explicit_mesh(tables),
        bag_axes(tables, count),
        collections.defaultdict(list),
    )
    for index, table in enumerate(tables):
        found[shards.spec_of(table)[0], axes_of(table)].append(index)
    return ((_Trade(mesh, *split, axes), indices) for split, indices in found.items())


def _local_widths(tables: Sequence[ArrayType], indices: Sequence[int]) -> list[int]:
    return [math.prod(shards.shard_shape(tables[i])[1:]) for i in indices]


def whole_bags(sums: Sequence[jax.Array], tables: Sequence[ArrayType]) -> list[jax.Array]:
    """Turns each feature's partial sums of all bags into the whole sums of this device's bags.

    This runs inside `shard_map`.
    """
    count, results = len(sums[0]), {}
    for trade, indices in _trades(tables, count):
        traded = trade.to_bags(jnp.concatenate([sums[i].reshape(count, -1) for i in indices], 1))
        parts = jax.lax.split(traded, _local_widths(tables, indices), 2)
        for index, part in zip(indices, parts, strict=True):
            results[index] = part.swapaxes(0, 1).reshape(part.shape[1], -1)
    return [results[index] for index in range(len(sums))]


@dataclasses.dataclass(frozen=True, repr=False)
class ToTables(TableOperation):
    """Operands: the gradient of features' sums that lie side by side, and each feature's table.

    Results: each feature's part of it, with its columns split as its table's are. Only the tables'
    shapes and shardings are read.
    """

    # The number of bags.
    count: int

    needs_shards = True

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        values, tables = self.tree(operands)
        return [shards.as_rows(table, self.count).update(dtype=values.dtype) for table in tables]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        values, tables = self.tree(operands)
        pairs = zip(_apart(values, tables), tables, strict=True)
        return [part.reshape(self.count, *table.shape[1:]) for part, table in pairs]

    def splits(self, *types: ArrayType) -> bool:
        values, tables = self.tree(types)
        is_as_sums = shards.spec_of(values) == (bag_axes(tables, self.count), ())
        return is_as_sums and all(map(has_runs_of_columns, tables))

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        tables = list(
            map(placing.typed, types[1:], placing.specs([[i] for i in range(1, len(types))]))
        )
        return self, [placing.typed(types[0], (bag_axes(tables, self.count),)), *tables]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        tables, results = self.tree(types)[1], {}
        parts = _apart(operands[0], tables)
        for trade, indices in _trades(tables, self.count):
            widths = _local_widths(tables, indices)
            pieces = (
                parts[i].reshape(len(parts[i]), -1, x) for i, x in zip(indices, widths, strict=True)
            )
            traded = trade.to_columns(jnp.concatenate([x.swapaxes(0, 1) for x in pieces], 2))
            for index, part in zip(indices, jax.lax.split(traded, widths, 1), strict=True):
                results[index] = part.reshape(self.count, *shards.shard_shape(tables[index])[1:])
        return [results[index] for index in range(len(tables))]


def _apart(values: jax.Array, tables: Sequence[ArrayType]) -> Sequence[jax.Array]:
    widths = [math.prod(table.shape[1:]) for table in tables]
    return jax.lax.split(values.reshape(-1, sum(widths)), widths, 1)
