"""The plan and the arrays of one table within a sparse step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.features import Gradient


class Table(NamedTuple):
    type: ArrayType
    weighted: bool
    # The row of the gradient's values that belongs to the table's first bag.
    first: int
    # On a device that has only some columns: the types of the whole table, and of its state's
    # arrays.
    wholes: tuple[ArrayType, ...] = ()


class Part(NamedTuple):
    leaf: LeafPlan
    table: Table
    inputs: Inputs[Shaped]
    entries: SortedRows
    # Only for a table that is split by columns: its `WholeRows`, and whether this is the first
    # pass, which computes them.
    whole_rows: jax.Array | None = None
    is_first_pass: bool = False

    @property
    def gradient(self) -> Gradient:
        return Gradient(self.table.type.shape, self.inputs.gradient, self.entries)

    def old(self) -> Outputs[jax.Array]:
        """What the outputs are in the rows that take no step."""
        leaf, (values, param, *_, state) = self.leaf, self.inputs
        zeros = None
        if leaf.update_dtype is not None:
            zeros = jnp.zeros_like(values, leaf.update_dtype, self.table.type.shape)
        return Outputs(param if leaf.writes_param else None, zeros, state)
