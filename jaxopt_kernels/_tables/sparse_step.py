"""One optimizer step on the rows of a table."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense import kernels
from jaxopt_kernels._dense.step import Inputs, Outputs, Step, flat
from jaxopt_kernels._tables.sorted_rows import segment_scratch
from jaxopt_kernels._tables.sparse_gradient import ALSO_BUILT_DENSE, DenseGradientWarning, Scatter
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Placing, Run
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.bags import SortedRows


@dataclasses.dataclass(frozen=True, repr=False)
class SparseStep(Step):
    """A step on one leaf, whose `gradient` is the values of its sorted rows.

    After the operands of a `Step` come the `SortedRows`, then any arrays that the step must wait
    for. Unless it waits for all that read the table, XLA copies the table twice.
    """

    table: ArrayType
    weighted: bool
    every_row: bool

    traits: ClassVar = {"sparse": True}

    @property
    def table_rows(self) -> int:
        return self.table.shape[0]

    def _parts(
        self, operands: Sequence[Shaped]
    ) -> tuple[Inputs[Shaped], SortedRows, Sequence[Shaped]]:
        (inputs,) = self.inputs(operands[1:])
        rest = operands[1 + len(flat([inputs])) :]
        count = 2 + self.weighted
        return inputs, SortedRows(*rest[:count]), rest[count:]

    def update_type(self, gradient: ArrayType) -> ArrayType:
        return shards.as_table(gradient, self.table)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        (values, param, key, skip, state), gradient, _ = self._parts(operands)
        (leaf,) = self.leaves
        scalars = list(operands[0][leaf.row])
        if self.every_row:
            whole = bags.scatter(values, gradient, self.table_rows)
            return flat(
                [self.reference_leaf(leaf, scalars, Inputs(whole, param, key, skip, state))]
            )

        rows, sums = bags.merge(values, gradient, self.table_rows)
        touched = jnp.any(sums * scalars[0] != 0, axis=tuple(range(1, sums.ndim)))
        rows = jnp.where(touched, rows, self.table_rows)
        own_param, own_state = jax.tree.map(lambda x: bags.take_rows(x, rows), (param, state))
        new = self.reference_leaf(
            leaf, scalars, Inputs(sums, own_param, key, skip, own_state), rows
        )
        old = Outputs(param if leaf.writes_param else None, self._zero_update(values), state)
        return [
            whole.at[rows].set(own, mode="drop")
            for whole, own in zip(flat([old]), flat([new]), strict=True)
        ]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        (values, param, key, skip, state), gradient, awaited = self._parts(operands)
        (leaf,) = self.leaves
        zeros = self._zero_update(values)
        arguments = present((operands[0], values, *gradient, param, key, skip, *state, zeros))
        written = flat([Outputs(param if leaf.writes_param else None, zeros, state)])
        places = {id(x): i for i, x in enumerate(arguments)}
        _, *results = lowering.call(
            "sparse_step",
            [segment_scratch(values, gradient), *self.result_types(*map(jax.typeof, operands))],
            {places[id(x)]: 1 + i for i, x in enumerate(written)},
        )(
            *arguments,
            *awaited,
            weighted=self.weighted,
            table_rows=self.table_rows,
            rule=kernels.names[self.rule],
            row=np.int32(leaf.row),
            flags=np.int32(leaf.flags),
            salt=np.uint32(leaf.storage.salt),
            every_row=self.every_row,
        )
        return results

    def splits(self, *types: ArrayType) -> bool:
        """If the table is split by rows, and the gradient is replicated or split in the same way."""
        (values, param, *_, state), gradient, _ = self._parts(types)
        axes = shards.spec_of(self.table)[0]
        stored = present([self.table, param, *state])
        return (
            all(shards.spec_of(x)[0] == shards.axes_of(x) == axes for x in stored)
            and shards.axes_of(values) == shards.spec_of(values)[0] == shards.axes_of(gradient.rows)
            and shards.axes_of(values) in ((), axes)
        )

    def placed(
        self, placing: Placing, *types: ArrayType
    ) -> tuple[Operation, list[ArrayType]] | None:
        (values, param, *_, state), gradient, awaited = self._parts(range(len(types)))
        stored = present([param, *state])
        if not stored:
            return None
        (spec,) = placing.specs([stored])
        specs = dict.fromkeys(stored, spec)
        if self.leaves[0].about.to_sparsity:  # A dense gradient, with an entry for each row.
            specs |= dict.fromkeys([values, *present(gradient)], spec)
        specs.update(zip(awaited, placing.specs([[i] for i in awaited]), strict=True))
        step = dataclasses.replace(self, table=placing.typed(self.table, spec))
        return step, [placing.typed(own, specs.get(i, ())) for i, own in enumerate(types)]

    def warn(self, around: Surroundings) -> None:
        super().warn(around)
        if any(
            eqn.primitive.name == "scatter-add" or isinstance(eqn.params.get("operation"), Scatter)
            for eqn in around.other_readers(1)
        ):
            subject = self.leaves[0].about.name or "the table"
            warnings.warn(f"For {subject}, {ALSO_BUILT_DENSE}.", DenseGradientWarning, stacklevel=2)

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Shifts the rows, so that those of other shards fall outside this shard's table.

        Their entries are kept, so that each row is summed in the same order as on one device.
        """
        step, arrays = self.as_shards([self.table], operands)
        inputs, gradient, awaited = step._parts(arrays)
        shard = shards.local_type(self.table)
        first = shards.first_row(shards.spec_of(self.table)[0], shard.shape[0])
        gradient = gradient._replace(rows=gradient.rows - first)
        if shards.axes_of(types[1]):
            gradient = gradient._replace(sources=gradient.sources - first)
        step = dataclasses.replace(step, table=shard)
        return run(step, arrays[0], *flat([inputs]), *present(gradient), *awaited)

    def _zero_update(self, values: jax.Array) -> jax.Array | None:
        dtype = self.leaves[0].update_dtype
        return (
            None
            if dtype is None
            else jnp.zeros_like(values, dtype, (self.table_rows, *values.shape[1:]))
        )
