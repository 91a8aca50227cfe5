"""The base class and helpers of the operations that take bags of ids."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType, Shaped, Tree
from jaxopt_kernels._xla import primitive, shards
from jaxopt_kernels._xla.operation import Backend, Operation, Require
from jaxopt_kernels.reference.bags import bag_of_each, rows_of
from jaxopt_kernels.reference.features import Feature

ID_PAST_TABLE = "The id {} is past the end of a table of {} rows."
NEGATIVE_LENGTH = "A bag has the negative length {}."
LENGTHS_PAST_IDS = "The bag lengths add up to {}, but there are only {} ids."

# Rows and positions are int32 in the kernels, and one value is kept for padding.
LIMIT = 2**31 - 2


@dataclasses.dataclass(frozen=True, repr=False)
class TableOperation(Operation):
    """An operation whose operands are the leaves of a tree, which may hold `Feature`s."""

    structure: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.backend})"

    @classmethod
    def run(cls, backend: Backend, tree: Tree, *fields: Any) -> Sequence[jax.Array]:
        operands, structure = jax.tree.flatten(tree)
        return primitive.run(cls(backend, structure, *fields), *operands)

    def tree(self, operands: Iterable[Shaped]) -> Tree:
        return self.structure.unflatten(operands)

    def on(self, tree: Tree) -> tuple[Self, *tuple[jax.Array, ...]]:
        """Returns this operation with the structure of `tree`, followed by the tree's leaves."""
        operands, structure = jax.tree.flatten(tree)
        return dataclasses.replace(self, structure=structure), *operands

    def features(self, operands: Iterable[Shaped]) -> list[Feature]:
        nodes = jax.tree.leaves(self.tree(operands), lambda node: isinstance(node, Feature))
        return [node for node in nodes if isinstance(node, Feature)]

    def has_whole_features(self, types: Sequence[ArrayType]) -> bool:
        return not any(map(shards.axes_of, jax.tree.leaves(self.features(types))))

    def check(self, require: Require, *operands: jax.Array) -> None:
        for feature in self.features(operands):
            bags, rows = feature.bags(), feature.table_rows
            largest = jnp.where(bag_of_each(bags)[1], bags.ids, 0).max()
            require(largest < rows, ID_PAST_TABLE, largest, jnp.asarray(rows))


def own_part(feature: Feature, table: ArrayType) -> Feature:
    """Renumbers a feature's ids for this device's shard of the table, inside `shard_map`.

    The ids of rows that other devices hold become padding.
    """
    count = shards.shard_shape(table)[0]
    if count == feature.table_rows:
        return feature
    first = shards.first_row(shards.spec_of(table)[0], count)
    rows = rows_of(feature.ids, feature.table_rows) - first
    return dataclasses.replace(feature, table_rows=count, ids=jnp.where(rows < count, rows, -1))


def record_of(feature: Feature) -> list[int]:
    """The numbers that describe a feature to a kernel. See cpp/ffi/sparse_operands.h."""
    return [feature.ends is not None, feature.weights is not None, feature.first, feature.step]


def numbers(records: Iterable[Iterable[int]]) -> np.ndarray:
    return np.array([number for record in records for number in record], np.int64)
