"""All that belongs to one table in a step."""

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
    first: int  # The row of the values at which its first bag's begin.
    # On a device that has only some columns: the types of the whole table, and of its state's arrays.
    wholes: tuple[ArrayType, ...] = ()


class Part(NamedTuple):
    leaf: LeafPlan
    table: Table
    inputs: Inputs[Shaped]
    entries: SortedRows
    # Of a table's columns: its `WholeRows`, and whether this is the pass that finds those.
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
