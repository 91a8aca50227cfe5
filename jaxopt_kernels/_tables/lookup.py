"""Sums of bags of tables' rows, and their derivatives."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._tables import columns
from jaxopt_kernels._tables.bag_operation import (
    LIMIT,
    TableOperation,
    numbers,
    own_part,
    record_of,
)
from jaxopt_kernels._tables.sparse_gradient import joined, table_gradient
from jaxopt_kernels._xla import collectives, native, notes, pieces, primitive, shards
from jaxopt_kernels._xla.operation import (
    Batch,
    Derivative,
    Lowering,
    Operation,
    Placing,
    Run,
    Tangents,
)
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.dtypes import arithmetic_dtype
from jaxopt_kernels.reference.features import (
    Feature,
    feature_rows,
    joined_shape,
    laid_out,
    side_by_side,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Read:
    feature: Feature
    # An index into `Lookup.tables`.
    table: int = dataclasses.field(metadata={"static": True})


class Lookup(NamedTuple):
    groups: list[list[Read]]  # The sums of a group's features lie side by side.
    tables: list[Shaped]

    def reads(self) -> Iterator[tuple[int, Read]]:
        return ((number, read) for number, group in enumerate(self.groups) for read in group)

    def with_features(self, features: Sequence[Feature]) -> "Lookup":
        rest = iter(features)
        groups = [[Read(next(rest), read.table) for read in group] for group in self.groups]
        return Lookup(groups, self.tables)

    def on_a_shard(self, types: "Lookup") -> "Lookup":
        parts = [own_part(read.feature, types.tables[read.table]) for _, read in self.reads()]
        groups = self.with_features(parts).groups
        widths = [math.prod(table.shape[1:]) for table in self.tables]
        return self.with_features(
            [
                feature
                for group in groups
                for feature in laid_out(
                    [x.feature for x in group], [widths[x.table] for x in group]
                )
            ]
        )

    def tables_of(self, group: Sequence[Read]) -> list[Shaped]:
        return [self.tables[read.table] for read in group]


class BagSums(TableOperation):
    """Operands: a `Lookup`. Results: for each group, its sums and its counts of members.

    The counts have a row for each feature, with the number of ids in each of its bags.
    """

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        groups, tables = self.tree(operands)
        results = []
        for group in groups:
            feature, table = group[0].feature, tables[group[0].table]
            shape = joined_shape(feature.count, [tables[read.table].shape[1:] for read in group])
            mesh = shards.explicit_mesh(tables) or table.sharding.mesh
            whole = table.sharding.update(mesh=mesh, spec=jax.P())
            axes = columns.bag_axes([tables[read.table] for read in group], feature.count)
            sums = table.update(shape=shape, sharding=whole.update(spec=jax.P(axes or None)))
            sums = shards.as_rows(table, feature.count) if len(group) == 1 else sums
            results += [
                sums.update(dtype=arithmetic_dtype([table.dtype])),
                table.update(shape=(len(group), feature.count), dtype=jnp.int32, sharding=whole),
            ]
        return results

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        groups, tables = self.tree(operands)
        results = []
        for group in groups:
            per_feature = (bags.bag_sums(tables[read.table], read.feature.bags()) for read in group)
            sums, members = zip(*per_feature, strict=True)
            results += [side_by_side(sums), jnp.stack(members)]
        return results

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        groups, tables = self.tree(operands)
        arrays, records = [], []
        for group in groups:
            arrays += jax.tree.leaves([(tables[read.table], read) for read in group])
            records += [[len(group)], *(record_of(read.feature) for read in group)]
        types = self.result_types(*map(jax.typeof, operands))
        return lowering.call("feature_sums", types)(*arrays, numbers=numbers(records))

    def splits(self, *types: ArrayType) -> bool:
        groups, tables = self.tree(types)
        shared = (tables[read.table] for group in groups if len(group) > 1 for read in group)
        return all(map(columns.has_runs_of_columns, shared)) and self.has_whole_features(types)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        tables = self.tree(range(len(types))).tables
        specs = dict(zip(tables, placing.specs([[i] for i in tables]), strict=True))
        return self, [placing.typed(operand, specs.get(i, ())) for i, operand in enumerate(types)]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """The sums of a table that is split by rows are added up across the devices.

        If a table is split by columns, a feature that is alone in its group keeps that split. In a
        group of several, the devices exchange columns so that each ends with whole bags.
        """
        wholes = self.tree(types)
        lookup = self.tree(operands).on_a_shard(wholes)
        results = run(*self.on(lookup))
        tables = list(map(wholes.tables_of, lookup.groups))
        trades = [len(group) > 1 and any(map(columns.axes_of, group)) for group in tables]
        axes = [shards.spec_of(table)[0] for group in tables for table in group]
        if not (any(axes) or any(trades)):
            return results
        sums = [
            feature_rows(results[2 * number], read.feature, lookup.tables[read.table].shape[1:])
            for number, read in lookup.reads()
        ]
        to_sum = (() if trades[n] else x for (n, _), x in zip(lookup.reads(), axes, strict=True))
        all_sums = iter(collectives.summed(sums, list(to_sum)))
        members = iter(
            collectives.summed([row for counts in results[1::2] for row in counts], axes)
        )
        joined_results = []
        for group, is_traded in zip(tables, trades, strict=True):
            parts = [next(all_sums) for _ in group]
            joined_results.append(
                side_by_side(columns.whole_bags(parts, group) if is_traded else parts)
            )
            joined_results.append(jnp.stack([next(members) for _ in group]))
        return joined_results

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """Merges a batch of lookups in one table into one, so that it has one sparse gradient."""
        places = self.tree(range(len(batch.dims)))
        if any(batch.dims[i] is not None for i in places.tables):
            return None
        lookup = Lookup(
            jax.tree.map(batch.leading, places.groups), [batch.operands[i] for i in places.tables]
        )
        features = [read.feature for _, read in lookup.reads()]
        size, axes = features[0].ids.shape[0], shards.spec_of(features[0].ids)[0]
        if size == 0:
            return None
        lookup = lookup.with_features(list(map(_members_as_one, features)))
        results = list(
            map(shards.whole_rows, BagSums.run(self.backend, shards.varied_alike(lookup)))
        )
        stacked = []
        for sums, members in zip(results[::2], results[1::2], strict=True):
            stacked.append(sums.reshape(size, sums.shape[0] // size, *sums.shape[1:]))
            stacked.append(members.reshape(len(members), size, -1).swapaxes(0, 1))
        return [shards.resharded(x, (axes, *shards.spec_of(x)[1:])) for x in stacked]

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> Derivative:
        lookup, moving = self.tree(primals), self.tree(tangents)
        results = primitive.run(self, *primals)
        of_weights = [read.feature.weights for _, read in moving.reads()]
        needed = {read.table for _, read in moving.reads() if read.feature.weights is not None}
        for group in lookup.groups:
            if _goes_to_tables(lookup.tables_of(group)):
                needed |= {read.table for read in group}
        kept = [table if i in needed else None for i, table in enumerate(lookup.tables)]
        linear = _Linear(Lookup(lookup.groups, kept), results[::2], moving.tables, of_weights)
        rows = tuple(table.shape[1:] for table in lookup.tables)
        return results, [
            x for tangent in BagTangent.run("reference", linear, rows) for x in (tangent, None)
        ]


def _members_as_one(feature: Feature) -> Feature:
    """Merges a batch of features into one. Each array of `feature` has a leading batch axis."""
    feature = jax.tree.map(shards.replicated, feature)
    if feature.ends is None:
        return feature
    size, positions = feature.ids.shape
    shift = jnp.arange(size, dtype=jnp.int32)[:, None] * positions
    shifted = dataclasses.replace(feature, starts=feature.starts + shift, ends=feature.ends + shift)
    return jax.tree.map(jnp.ravel, shifted)


class _Linear(NamedTuple):
    # A table is None here unless `ToTables` needs it, or the weights of one of its features have a
    # tangent.
    lookup: Lookup
    sums: Sequence[Shaped]
    of_tables: list[Shaped]  # The tangents, with None for zero.
    of_weights: list[Shaped]


@dataclasses.dataclass(frozen=True, repr=False)
class BagTangent(TableOperation):
    """The derivative of `BagSums`, which is linear in the tangents. Operands: a `_Linear`."""

    # The shape of one row of each table.
    rows: tuple[tuple[int, ...], ...]

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return self.tree(operands).sums

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        lookup, sums, of_tables, of_weights = self.tree(operands)
        groups = collections.defaultdict(list)
        for (number, read), weights in zip(lookup.reads(), of_weights, strict=True):
            terms = []
            if of_tables[read.table] is not None:
                terms.append(bags.bag_sums(of_tables[read.table], read.feature.bags())[0])
            if weights is not None:
                moved = dataclasses.replace(read.feature, weights=weights)
                terms.append(bags.bag_sums(lookup.tables[read.table], moved.bags())[0])
            terms = terms or [
                jnp.zeros((read.feature.count, *self.rows[read.table]), sums[0].dtype)
            ]
            groups[number].append(sum(terms[1:], terms[0]))
        return list(map(side_by_side, groups.values()))

    def splits(self, *types: ArrayType) -> bool:
        return False

    def transposed(self, cotangents: Sequence[jax.Array], operands: Sequence[Shaped]) -> Tangents:
        (lookup, sums, of_tables, _), places = self.tree(operands), self.tree(range(len(operands)))
        parts, weighted = collections.defaultdict(list), {}
        of_weights = iter(places.of_weights)
        for group, values in zip(lookup.groups, cotangents, strict=True):
            for read, note in zip(group, _of_each(lookup, group, values), strict=True):
                parts[read.table].append(note)
                if (place := next(of_weights)) is not None:
                    alone = (
                        (read.feature, values) if len(group) == 1 else (*note.features, note.values)
                    )
                    weighted[place] = alone[0], lookup.tables[read.table], alone[1]
        results = dict(
            zip(
                weighted,
                weighted and WeightGradients.run("reference", [*weighted.values()]),
                strict=True,
            )
        )
        readers = (*sums, *results.values())
        for table, table_parts in parts.items():
            if (place := places.of_tables[table]) is not None:
                gradient = joined(table_parts, self.rows[table])
                results[place] = table_gradient(*gradient, of_tables[table].aval, readers)
        return [results.get(place) for place in range(len(operands))]


def _goes_to_tables(tables: Sequence[Shaped]) -> bool:
    """Whether a group's gradient must pass through `ToTables`, as a table may split columns."""
    return len(tables) > 1 and any(columns.may_be_split(jax.typeof(table)) for table in tables)


def _of_each(lookup: Lookup, group: Sequence[Read], values: jax.Array) -> list[notes.Sparse]:
    """Each feature's sparse gradient, from the gradient of the group's sums."""
    features, tables = [read.feature for read in group], lookup.tables_of(group)
    if len(group) == 1:
        return [_uncopied((features[0],), values)]
    if any(table is None for table in tables) or not _goes_to_tables(tables):
        return [notes.Sparse((feature,), values) for feature in features]
    parts = columns.ToTables.run(
        "reference", shards.varied_alike((values, tables)), features[0].count
    )
    alone = (dataclasses.replace(feature, first=0, step=1) for feature in features)
    return [notes.Sparse((feature,), part) for feature, part in zip(alone, parts, strict=True)]


def _uncopied(features: tuple[Feature], values: jax.Array) -> notes.Sparse:
    """The sparse gradient of one feature, without a copy of `values` where that is possible.

    If the user concatenated this feature's sums with others, `values` is a slice of a wider
    gradient. The result then refers to the wider array, so that XLA need not make the slice.
    """
    is_plain_matrix = (
        values.ndim == 2 and values.size > 0 and jax.typeof(values).sharding.mesh.empty
    )
    if is_plain_matrix and native.takes_shortcuts("auto"):
        (whole, column), width = pieces.whole_of(values), values.shape[1]
        is_aligned = column % width == 0 and whole.shape[1] % width == 0
        if whole is not values and is_aligned and whole.size // width <= LIMIT:
            moved = dataclasses.replace(
                features[0], first=column // width, step=whole.shape[1] // width
            )
            return notes.Sparse((moved,), whole.reshape(-1, width))
    return notes.Sparse(features, values)


class WeightGradients(TableOperation):
    """Computes the gradients of features' weights.

    Operands: for each feature, the feature, its table, and the gradient of its group's sums.
    """

    needs_shards = True

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [feature.weights for feature, _, _ in self.tree(operands)]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [
            bags.weight_gradients(
                table, feature.bags(), feature_rows(values, feature, table.shape[1:])
            ).reshape(feature.weights.shape)
            for feature, table, values in self.tree(operands)
        ]

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        places, specs = self.tree(range(len(types))), {}
        found = placing.specs([[table] for _, table, _ in places])
        for (_, table, values), spec in zip(places, found, strict=True):
            specs[table] = spec
            if types[values].shape[1:] == types[table].shape[1:]:
                specs[values] = ((), *spec[1:])
        return self, [placing.typed(operand, specs.get(i, ())) for i, operand in enumerate(types)]

    def splits(self, *types: ArrayType) -> bool:
        return self.has_whole_features(types) and all(
            shards.axes_of(values) == sum(shards.spec_of(table)[1:], ())
            for _, table, values in self.tree(types)
        )

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        tables = [table for _, table, _ in self.tree(types)]
        pairs = zip(self.tree(operands), tables, strict=True)
        parts = [(own_part(feature, whole), *others) for (feature, *others), whole in pairs]
        return collectives.summed(run(*self.on(parts)), list(map(shards.axes_of, tables)))
