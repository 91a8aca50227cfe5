"""One optimizer step on the rows of many tables."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense import kernels
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs, Step, flat
from jaxopt_kernels._tables.bag_operation import numbers
from jaxopt_kernels._tables.sparse_gradient import ALSO_BUILT_DENSE, DenseGradientWarning, Scatter
from jaxopt_kernels._tables.sparse_norm import record_of, segment_scratch
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Placing, Run
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.features import Gradient

TABLES_PER_CALL = 256


class Table(NamedTuple):
    type: ArrayType
    weighted: bool
    first: int  # The row of the values at which its first bag's begin.


class _Part(NamedTuple):
    """All that belongs to one table."""

    leaf: LeafPlan
    table: Table
    inputs: Inputs[Shaped]
    entries: SortedRows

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


@dataclasses.dataclass(frozen=True, repr=False)
class SparseStep(Step):
    """Each leaf's `gradient` is the values of its sorted rows.

    After the operands of a `Step` come each table's `SortedRows`, then any arrays that the step must
    wait for. Unless it waits for all that read a table, XLA copies that table twice.
    """

    tables: tuple[Table, ...]
    every_row: bool

    traits: ClassVar = {"sparse": True}

    def _parts(self, operands: Sequence[Shaped]) -> tuple[list[_Part], list[Shaped]]:
        rest = iter(operands[1:])
        inputs = list(self.inputs(rest))
        entries = [SortedRows(*itertools.islice(rest, 2 + own.weighted)) for own in self.tables]
        return list(map(_Part, self.leaves, self.tables, inputs, entries)), list(rest)

    def update_type(self, index: int, gradient: ArrayType) -> ArrayType:
        return shards.as_table(gradient, self.tables[index].type)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        parts, _ = self._parts(operands)
        scalars = {row: list(operands[0][row]) for row in {leaf.row for leaf in self.leaves}}
        return [own for part in parts for own in self._stepped(part, scalars[part.leaf.row])]

    def _stepped(self, part: _Part, scalars: list[jax.Array]) -> list[jax.Array]:
        leaf, table, inputs, _ = part
        if self.every_row:
            whole = inputs._replace(gradient=part.gradient.whole())
            return flat([self.reference_leaf(leaf, scalars, whole)])
        rows, sums = part.gradient.merged()
        touched = jnp.any(sums * scalars[0] != 0, axis=tuple(range(1, sums.ndim)))
        rows = jnp.where(touched, rows, table.type.shape[0])
        param, state = jax.tree.map(lambda x: bags.take_rows(x, rows), (inputs.param, inputs.state))
        own = inputs._replace(gradient=sums, param=param, state=state)
        new = flat([self.reference_leaf(leaf, scalars, own, rows)])
        return [
            x.at[rows].set(y, mode="drop") for x, y in zip(flat([part.old()]), new, strict=True)
        ]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        parts, awaited = self._parts(operands)
        return [
            result
            for start in range(0, len(parts), TABLES_PER_CALL)
            for result in self._call(
                lowering, operands[0], parts[start:][:TABLES_PER_CALL], awaited
            )
        ]

    def _call(
        self, lowering: Lowering, scalars: jax.Array, parts: list[_Part], awaited: list[jax.Array]
    ) -> list[jax.Array]:
        arguments, written = [scalars], list[int]()
        for part in parts:
            values, param, key, skip, state = part.inputs
            arguments += present((values, *part.entries))
            own = [param, key, skip, *state, part.old().update]
            counter = itertools.count(len(arguments))
            param_at, _, _, *state_at, zeros_at = (
                None if x is None else next(counter) for x in own
            )
            written += present((param_at if part.leaf.writes_param else None, zeros_at, *state_at))
            arguments += present(own)
        scratch = segment_scratch([part.gradient for part in parts])
        types = [scratch, *(jax.typeof(arguments[place]) for place in written)]
        aliases = {place: 1 + index for index, place in enumerate(written)}
        return lowering.call("table_step", types, aliases)(
            *arguments,
            *awaited,
            numbers=numbers(
                [*record_of(own.gradient), own.leaf.row, own.leaf.flags, own.leaf.storage.salt]
                for own in parts
            ),
            rule=kernels.names[self.rule],
            every_row=self.every_row,
        )[1:]

    def splits(self, *types: ArrayType) -> bool:
        return all(map(_splits, self._parts(types)[0]))

    def splitting_results(self, *types: ArrayType) -> Sequence[bool]:
        pairs = zip(self._parts(types)[0], self.outputs(itertools.count()), strict=True)
        return [_splits(part) for part, results in pairs for _ in flat([results])]

    def placed(
        self, placing: Placing, *types: ArrayType
    ) -> tuple[Operation, list[ArrayType]] | None:
        parts, awaited = self._parts(range(len(types)))
        stored = [present([part.inputs.param, *part.inputs.state]) for part in parts]
        if not all(stored):
            return None
        specs = dict(zip(awaited, placing.specs([[i] for i in awaited]), strict=True))
        tables = []
        for part, own, spec in zip(parts, stored, placing.specs(stored), strict=True):
            specs |= dict.fromkeys(own, spec)
            if part.leaf.about.to_sparsity:  # A dense gradient, with an entry for each row.
                specs |= dict.fromkeys([part.inputs.gradient, *present(part.entries)], spec)
            tables.append(part.table._replace(type=placing.typed(part.table.type, spec)))
        step = dataclasses.replace(self, tables=tuple(tables))
        return step, [placing.typed(own, specs.get(i, ())) for i, own in enumerate(types)]

    def warn(self, around: Surroundings) -> None:
        for leaf, table, own in zip(
            self.leaves, self.tables, self.inputs(itertools.count(1)), strict=True
        ):
            if any(_builds(eqn, table) for eqn in around.other_readers(own.gradient)):
                problem = f"For {leaf.about.name or 'the table'}, {ALSO_BUILT_DENSE}."
                warnings.warn(problem, DenseGradientWarning, stacklevel=2)

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Shifts the rows, so that those of other shards fall outside this shard's table.

        Their entries are kept, so that each row is summed in the same order as on one device.
        """
        step, arrays = self.as_shards([table.type for table in self.tables], operands)
        parts, awaited = step._parts(arrays)
        tables, entries = [], []
        for (_, table, _, own), whole in zip(parts, self.inputs(types[1:]), strict=True):
            shard = shards.local_type(table.type)
            if axes := shards.spec_of(table.type)[0]:
                first = shards.first_row(axes, shard.shape[0])
                own = own._replace(rows=own.rows - first)
                if shards.axes_of(whole.gradient):
                    own = own._replace(sources=own.sources - first)
            tables.append(table._replace(type=shard))
            entries += present(own)
        step = dataclasses.replace(step, tables=tuple(tables))
        return run(step, arrays[0], *flat(part.inputs for part in parts), *entries, *awaited)

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        step, operands, results = super().pruned(used, operand_count, all_alive)
        tables = []
        for part in self._parts(range(operand_count))[0]:
            is_alive = operands[part.inputs.gradient]
            tables += [part.table] * is_alive
            for place in present(part.entries):
                operands[place] = is_alive
        return dataclasses.replace(step, tables=tuple(tables)), operands, results


def _splits(part: _Part) -> bool:
    """If the table is split by rows, and the gradient is replicated or split in the same way."""
    values, param, *_, state = part.inputs
    axes = shards.spec_of(part.table.type)[0]
    stored = present([part.table.type, param, *state])
    return (
        all(shards.spec_of(x)[0] == shards.axes_of(x) == axes for x in stored)
        and shards.axes_of(values) == shards.spec_of(values)[0] == shards.axes_of(part.entries.rows)
        and shards.axes_of(values) in ((), axes)
    )


def _builds(eqn: JaxprEqn, table: Table) -> bool:
    """Whether a reader of the values makes this table's dense gradient, and not a neighbour's."""
    if not isinstance(scatter := eqn.params.get("operation"), Scatter):
        return eqn.primitive.name == "scatter-add"
    (feature, *_), _ = scatter.tree(eqn.invars)
    return feature.step == 1 or feature.first == table.first
