"""One optimizer step on the rows of a table."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import ArrayType, Lowering
from jaxopt_kernels._xla.sorted_rows import segment_scratch
from jaxopt_kernels._xla.step import Inputs, Outputs, Step, flat
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.bags import SortedRows


@dataclasses.dataclass(frozen=True, repr=False)
class SparseStep(Step):
    """A step on one leaf, whose `gradient` is the values of its sorted rows.

    After the operands of a `Step` come the `SortedRows`, then any arrays that the step must wait
    for. Unless it waits for all that read the table, XLA copies the table twice.
    """

    table_rows: int
    weighted: bool
    every_row: bool

    def _parts(
        self, operands: Sequence[jax.Array]
    ) -> tuple[Inputs[jax.Array], SortedRows, Sequence[jax.Array]]:
        (inputs,) = self.inputs(operands[1:])
        rest = operands[1 + len(flat([inputs])) :]
        count = 2 + self.weighted
        return inputs, SortedRows(*rest[:count]), rest[count:]

    def update_type(self, gradient: ArrayType) -> ArrayType:
        return gradient.update(shape=(self.table_rows, *gradient.shape[1:]))

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        (values, param, key, state), gradient, _ = self._parts(operands)
        (leaf,) = self.leaves
        scalars = list(operands[0][leaf.row])
        if self.every_row:
            whole = bags.scatter(values, gradient, self.table_rows)
            return flat([self.reference_leaf(leaf, scalars, Inputs(whole, param, key, state))])

        rows, sums = bags.merge(values, gradient, self.table_rows)
        touched = jnp.any(sums * scalars[0] != 0, axis=tuple(range(1, sums.ndim)))
        rows = jnp.where(touched, rows, self.table_rows)
        own_param, own_state = jax.tree.map(lambda x: bags.take_rows(x, rows), (param, state))
        new = self.reference_leaf(leaf, scalars, Inputs(sums, own_param, key, own_state), rows)
        old = Outputs(param if leaf.writes_param else None, self._zero_update(values), state)
        return [
            whole.at[rows].set(own, mode="drop")
            for whole, own in zip(flat([old]), flat([new]), strict=True)
        ]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        (values, param, key, state), gradient, awaited = self._parts(operands)
        (leaf,) = self.leaves
        zeros = self._zero_update(values)
        arguments = [
            x for x in (operands[0], values, *gradient, param, key, *state, zeros) if x is not None
        ]
        written = flat([Outputs(param if leaf.writes_param else None, zeros, state)])
        places = {id(x): i for i, x in enumerate(arguments)}
        _, *results = native.call(
            "sparse_step",
            [segment_scratch(values, gradient), *self.result_types(*map(jax.typeof, operands))],
            input_output_aliases={places[id(x)]: 1 + i for i, x in enumerate(written)},
        )(
            *arguments,
            *awaited,
            weighted=self.weighted,
            table_rows=self.table_rows,
            rule=self.rule_name,
            row=np.int32(leaf.row),
            flags=np.int32(leaf.flags),
            salt=np.uint32(leaf.storage.salt),
            every_row=self.every_row,
        )
        return results

    def _zero_update(self, values: jax.Array) -> jax.Array | None:
        dtype = self.leaves[0].update_dtype
        return (
            None
            if dtype is None
            else jnp.zeros_like(values, dtype, (self.table_rows, *values.shape[1:]))
        )
