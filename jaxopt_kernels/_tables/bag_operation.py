"""What the operations on bags of ids share."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Operation, Require
from jaxopt_kernels.reference.bags import Bags, bag_of_each, rows_of

ID_PAST_TABLE = "The id {} is past the end of a table of {} rows."
NEGATIVE_LENGTH = "A bag has the negative length {}."
LENGTHS_PAST_IDS = "The bag lengths add up to {}, but there are only {} ids."


@dataclasses.dataclass(frozen=True)
class BagOperation(Operation):
    """Its first operands are `Bags`."""

    table_rows: int
    weighted: bool

    def split(self, operands: Sequence[Shaped]) -> tuple[Bags, Sequence[Shaped]]:
        count = 3 + self.weighted
        return Bags(*operands[:count]), operands[count:]

    def splits(self, *types: ArrayType) -> bool:
        return not any(map(shards.axes_of, present(self.split(types)[0])))

    def own_part(self, table: ArrayType, bags: Bags) -> tuple[Self, list[jax.Array]]:
        """Inside `shard_map`: the operation and bags for one shard. Other shards' ids become padding."""
        count = shards.shard_shape(table)[0]
        if count != self.table_rows:
            rows = rows_of(bags.ids, self.table_rows) - shards.first_row(
                shards.spec_of(table)[0], count
            )
            bags = bags._replace(ids=jnp.where(rows < count, rows, -1))
        return dataclasses.replace(self, table_rows=count), present(bags)

    def check(self, require: Require, *operands: jax.Array) -> None:
        bags, _ = self.split(operands)
        largest = jnp.where(bag_of_each(bags)[1], bags.ids, 0).max()
        require(largest < self.table_rows, ID_PAST_TABLE, largest, jnp.asarray(self.table_rows))
