"""What the operations on bags of ids share."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import ArrayType, Operation
from jaxopt_kernels.reference.bags import Bags, bag_of_each, rows_of

T = TypeVar("T")

ID_PAST_TABLE = "The id {} is past the end of a table of {} rows."
NEGATIVE_LENGTH = "A bag has the negative length {}."
LENGTHS_PAST_IDS = "The bag lengths add up to {}, but there are only {} ids."


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


@dataclasses.dataclass(frozen=True)
class BagOperation(Operation):
    """Its first operands are `Bags`."""

    table_rows: int
    weighted: bool

    def split(self, operands: Sequence[Any]) -> tuple[Bags, Sequence[Any]]:
        count = 3 + self.weighted
        return Bags(*operands[:count]), operands[count:]

    def splits(self, *types: ArrayType) -> bool:
        return not any(map(shards.axes_of, present(self.split(types)[0])))

    def own_part(self, table: ArrayType, bags: Bags) -> tuple[Self, list[jax.Array]]:
        """Inside `shard_map`: this, and the bags, for one shard. Other shards' ids are padding."""
        count = shards.shard_shape(table)[0]
        if count != self.table_rows:
            rows = rows_of(bags.ids, self.table_rows) - shards.first_row(
                shards.spec_of(table)[0], count
            )
            bags = bags._replace(ids=jnp.where(rows < count, rows, -1))
        return dataclasses.replace(self, table_rows=count), present(bags)

    def check(self, *operands: jax.Array) -> None:
        bags, _ = self.split(operands)
        largest = jnp.where(bag_of_each(bags)[1], bags.ids, 0).max()
        checkify.check(
            largest < self.table_rows, ID_PAST_TABLE, largest, jnp.asarray(self.table_rows)
        )
