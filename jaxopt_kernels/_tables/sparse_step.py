"""One optimizer step on the rows of many tables."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense import kernels
from jaxopt_kernels._dense.step import Outputs, Step, flat
from jaxopt_kernels._tables import column_passes, columns
from jaxopt_kernels._tables.bag_operation import numbers
from jaxopt_kernels._tables.sparse_gradient import ALSO_BUILT_DENSE, DenseGradientWarning, Scatter
from jaxopt_kernels._tables.sparse_norm import record_of, segment_scratch
from jaxopt_kernels._tables.table_part import Part, Table
from jaxopt_kernels._xla import shards, windows
from jaxopt_kernels._xla.operation import Lowering, Operation, Placing, Run
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference import bags, blocks
from jaxopt_kernels.reference.bags import SortedRows

TABLES_PER_CALL = 256


@dataclasses.dataclass(frozen=True, repr=False)
class SparseStep(Step):
    """A step of tables' rows. A leaf's `gradient` holds the values that its entries refer to.

    After the operands of a `Step` come each table's `SortedRows`, then any arrays that the step
    must wait for. Unless it waits for all that read a table, XLA copies that table twice.
    """

    tables: tuple[Table, ...]
    every_row: bool
    runs_kernel: bool = dataclasses.field(default=False, kw_only=True)  # Known once it is lowered.

    traits: ClassVar = {"sparse": True}

    def _parts(self, operands: Sequence[Shaped]) -> tuple[list[Part], list[Shaped]]:
        rest = iter(operands[1:])
        inputs = list(self.inputs(rest))
        entries = [SortedRows(*itertools.islice(rest, 2 + table.weighted)) for table in self.tables]
        return list(map(Part, self.leaves, self.tables, inputs, entries)), list(rest)

    def update_type(self, index: int, gradient: ArrayType) -> ArrayType:
        return shards.as_table(gradient, self.tables[index].type)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        step, arrays = self.with_factors_in_scalars(operands)
        parts, _ = step._parts(arrays)
        scalars = {row: list(arrays[0][row]) for row in {leaf.row for leaf in step.leaves}}
        return [result for part in parts for result in self._stepped(part, scalars[part.leaf.row])]

    def _stepped(self, part: Part, scalars: list[jax.Array]) -> list[jax.Array]:
        leaf, table, inputs, *_ = part
        if self.every_row:
            whole = inputs._replace(gradient=part.gradient.whole())
            return flat([self.reference_leaf(leaf, scalars, whole)])
        rows, sums = part.gradient.merged()
        touched = jnp.any(sums * scalars[0] != 0, axis=tuple(range(1, sums.ndim)))
        rows = jnp.where(touched, rows, table.type.shape[0])
        param, state = jax.tree.map(lambda x: bags.take_rows(x, rows), (inputs.param, inputs.state))
        row_inputs = inputs._replace(gradient=sums, param=param, state=state)
        new = flat([self.reference_leaf(leaf, scalars, row_inputs, rows)])
        return [
            x.at[rows].set(y, mode="drop") for x, y in zip(flat([part.old()]), new, strict=True)
        ]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        step, arrays = self.with_factors_in_scalars(operands)
        parts, awaited = step._parts(arrays)
        call = functools.partial(step._calls, lowering, arrays[0], awaited)
        parts, finish = column_passes.prepared(self.rule, self.every_row, parts, call)
        return flat(map(finish, range(len(parts)), (outputs for outputs, _ in call(parts))))

    def _calls(
        self,
        lowering: Lowering,
        scalars: jax.Array,
        awaited: list[jax.Array],
        parts: Sequence[Part],
    ) -> list[tuple[Outputs[jax.Array], jax.Array | None]]:
        """Each part's outputs, and after a first pass its `WholeRows`."""
        results = []
        for start in range(0, len(parts), TABLES_PER_CALL):
            some = parts[start:][:TABLES_PER_CALL]
            arrays = iter(self._call(lowering, scalars, some, awaited))
            for part in some:
                (outputs,) = dataclasses.replace(self, leaves=(part.leaf,)).outputs(arrays)
                results.append((outputs, next(arrays) if part.is_first_pass else None))
        return results

    def _call(
        self,
        lowering: Lowering,
        scalars: jax.Array,
        parts: Sequence[Part],
        awaited: list[jax.Array],
    ) -> list[jax.Array]:
        arguments, written, records = [scalars], list[int](), []
        has_columns = any(part.table.wholes for part in parts)
        for part in parts:
            leaf, (values, param, key, skip, _, state) = part.leaf, part.inputs
            arguments += present((values, *part.entries))
            optional = [param, key, skip, *state, part.old().update, part.whole_rows]
            counter = itertools.count(len(arguments))
            param_at, _, _, *state_at, zeros_at, rows_at = (
                None if x is None else next(counter) for x in optional
            )
            written += present((param_at if leaf.writes_param else None, zeros_at, *state_at))
            written += present([rows_at if part.is_first_pass else None])
            arguments += present(optional)
            records.append([*record_of(part.gradient), leaf.row, leaf.flags, leaf.storage.salt])
            if has_columns:
                whole = (*part.table.wholes, part.table.type)[0]
                records[-1] += [
                    math.prod(whole.shape[1:]),
                    *[part.is_first_pass] * bool(part.table.wholes),
                ]
        scratch = segment_scratch([part.gradient for part in parts])
        types = [scratch, *(jax.typeof(arguments[place]) for place in written)]
        aliases = {place: 1 + index for index, place in enumerate(written)}
        return lowering.call("column_step" if has_columns else "table_step", types, aliases)(
            *arguments,
            *awaited,
            numbers=numbers(records),
            rule=kernels.names[self.rule],
            every_row=self.every_row,
        )[1:]

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> Operation:
        return dataclasses.replace(self, runs_kernel=runs_kernel)

    def _splits(self, part: Part) -> bool:
        """Whether this table can be stepped shard by shard.

        The gradient must be replicated, or split like the table. A split by columns also needs the
        kernel: for the reference, that is left to XLA.
        """
        table, (values, param, *_, state) = part.table.type, part.inputs
        (rows, *rest), (value_rows, *value_rest) = map(shards.spec_of, (table, values))
        shard = shards.shard_shape(table)
        if any(rest) and not (
            self.runs_kernel
            and columns.has_runs_of_columns(table)
            and values.shape[1:] == table.shape[1:]
            and (shard[-1] % 8 == 0 or not any(x.dtype in blocks.PACKED for x in state))
        ):
            return False
        return (
            all(
                shards.spec_of(x) == (rows,)
                if x.ndim < table.ndim
                else windows.is_placed_for(table, x)
                for x in present([param, *state])
            )
            and value_rows == shards.axes_of(part.entries.rows)
            and value_rows in ((), rows)
            and (value_rest == rest or not any(value_rest))
        )

    def splits(self, *types: ArrayType) -> bool:
        return all(map(self._splits, self._parts(types)[0]))

    def splitting_results(self, *types: ArrayType) -> Sequence[bool]:
        pairs = zip(self._parts(types)[0], self.outputs(itertools.count()), strict=True)
        return [self._splits(part) for part, results in pairs for _ in flat([results])]

    def placed(
        self, placing: Placing, *types: ArrayType
    ) -> tuple[Operation, list[ArrayType]] | None:
        parts, awaited = self._parts(range(len(types)))
        stored = [present([part.inputs.param, *part.inputs.state]) for part in parts]
        if not all(stored):
            return None
        specs = dict(zip(awaited, placing.specs([[i] for i in awaited]), strict=True))
        tables = []
        for part, places, spec in zip(parts, stored, placing.specs(stored), strict=True):
            specs |= dict.fromkeys(places, spec)
            if part.leaf.about.to_sparsity:  # A dense gradient, with an entry for each row.
                specs |= dict.fromkeys([part.inputs.gradient, *present(part.entries)], spec)
            elif types[part.inputs.gradient].shape[1:] == part.table.type.shape[1:]:
                specs[part.inputs.gradient] = ((), *spec[1:])
            tables.append(part.table._replace(type=placing.typed(part.table.type, spec)))
        step = dataclasses.replace(self, tables=tuple(tables))
        return step, [placing.typed(operand, specs.get(i, ())) for i, operand in enumerate(types)]

    def warn(self, around: Surroundings) -> None:
        for leaf, table, places in zip(
            self.leaves, self.tables, self.inputs(itertools.count(1)), strict=True
        ):
            if any(_builds(eqn, table) for eqn in around.other_readers(places.gradient)):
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
        tables, inputs, entries = [], [], []
        for (_, table, given, sorted_rows, *_), whole in zip(
            parts, self.inputs(types[1:]), strict=True
        ):
            shard = shards.local_type(table.type)
            if axes := shards.spec_of(table.type)[0]:
                first = shards.first_row(axes, shard.shape[0])
                sorted_rows = sorted_rows._replace(rows=sorted_rows.rows - first)
                if shards.spec_of(whole.gradient)[0]:
                    sorted_rows = sorted_rows._replace(sources=sorted_rows.sources - first)
            wholes = ()
            if shard.shape[1:] != table.type.shape[1:]:
                wholes, count = (table.type, *whole.state), shard.shape[1]
                if given.gradient.shape[1] != count:  # Every device has all the values.
                    start = shards.first_row(columns.axes_of(table.type), count)
                    values = jax.lax.dynamic_slice_in_dim(given.gradient, start, count, 1)
                    given = given._replace(gradient=values)
            tables.append(table._replace(type=shard, wholes=wholes))
            inputs.append(given)
            entries += present(sorted_rows)
        step = dataclasses.replace(step, tables=tuple(tables))
        return run(step, arrays[0], *flat(inputs), *entries, *awaited)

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


def _builds(eqn: JaxprEqn, table: Table) -> bool:
    """Whether `eqn`, which reads the gradient's values, builds this table's dense gradient.

    Several tables can share one array of values, so it may be building another table's.
    """
    if not isinstance(scatter := eqn.params.get("operation"), Scatter):
        return eqn.primitive.name == "scatter-add"
    (feature, *_), _ = scatter.tree(eqn.invars)
    return feature.step == 1 or feature.first == table.first
