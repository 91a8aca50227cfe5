"""Many features' bags, whose sums lie side by side in one array, as their gradients do.

Features with equally many bags share such an array. Its rows are as wide as the greatest common
divisor of their tables' widths, so the sum of one bag fills one or more whole rows.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.bags import Bags, SortedRows
from jaxopt_kernels.reference.dtypes import widened

Shape = tuple[int, ...]
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feature:
    """Bags of one table's ids.

    If `starts` and `ends` are None, the bags have equal lengths and lie along the last axis of
    `ids`. For example, ids of shape (32, 5) are 32 bags of 5 ids.
    """

    table_rows: int = dataclasses.field(metadata=_STATIC)
    ids: Any
    starts: Any = None
    ends: Any = None
    weights: Any = None
    # In the array that the features share, bag b's sum begins at the row `first + b * step`.
    first: int = dataclasses.field(default=0, metadata=_STATIC)
    step: int = dataclasses.field(default=1, metadata=_STATIC)

    @property
    def count(self) -> int:
        return math.prod(self.ids.shape[:-1] if self.ends is None else self.ends.shape)

    def bags(self) -> Bags:
        if self.ends is not None:
            return Bags(self.ids, self.starts, self.ends, self.weights)
        starts = jnp.arange(self.count, dtype=jnp.int32) * self.ids.shape[-1]
        weights = None if self.weights is None else self.weights.ravel()
        return Bags(self.ids.ravel(), starts, starts + self.ids.shape[-1], weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gradient:
    """The sparse gradient of a table of this `shape`.

    Each entry adds one term to a row of the table. The entry's source is the row of `values` at
    which that term begins. A term spans several rows if `values` is narrower than the table.
    """

    shape: Shape = dataclasses.field(metadata=_STATIC)
    values: Any
    entries: SortedRows

    def whole(self) -> jax.Array:
        """Returns the dense gradient, in float32 or wider. The entries need not be sorted."""
        return bags.scatter(*self.terms(), self.shape[0])

    def merged(self) -> tuple[jax.Array, jax.Array]:
        return bags.merge(*self.terms(), self.shape[0])

    def terms(self) -> tuple[jax.Array, SortedRows]:
        """The same gradient, with values whose rows are like the table's."""
        if self.values.shape[1:] == self.shape[1:]:
            return self.values, self.entries
        sources = self.entries.sources
        in_order = self.entries._replace(sources=jnp.arange(sources.size, dtype=jnp.int32))
        return _rows_from(self.values, sources, self.shape[1:]), in_order


def _rows_from(values: jax.Array, firsts: jax.Array, row: Shape) -> jax.Array:
    span = math.prod(row) // math.prod(values.shape[1:])
    return values[firsts[:, None] + jnp.arange(span, dtype=jnp.int32)].reshape(-1, *row)


def laid_out(features: Sequence[Feature], widths: Sequence[int]) -> list[Feature]:
    unit = math.gcd(*widths)
    *firsts, step = itertools.accumulate((width // unit for width in widths), initial=0)
    return [
        dataclasses.replace(feature, first=first, step=step)
        for feature, first in zip(features, firsts, strict=True)
    ]


def joined_shape(count: int, rows: Sequence[Shape]) -> Shape:
    """Returns the shape of the array that features with `count` bags and these row shapes share.

    A single feature's array keeps the shape of its table's rows, so that it can keep their
    sharding.
    """
    if len(rows) == 1:
        return count, *rows[0]
    widths = list(map(math.prod, rows))
    unit = math.gcd(*widths)
    return count * (sum(widths) // unit), unit


def side_by_side(arrays: Sequence[jax.Array]) -> jax.Array:
    """Joins the features' arrays, which each have a row for each bag, into their shared array."""
    count = arrays[0].shape[0]
    if len(arrays) == 1:
        return arrays[0]
    joined = jnp.concatenate([array.reshape(count, -1) for array in arrays], axis=1)
    return joined.reshape(joined_shape(count, [array.shape[1:] for array in arrays]))


def feature_rows(joined: jax.Array, feature: Feature, row: Shape) -> jax.Array:
    """Returns one feature's part of the shared array, with a row of shape `row` for each bag."""
    if joined.shape == (feature.count, *row):
        return joined
    unit = math.prod(joined.shape[1:])
    # Here the features are not interleaved: this feature's rows follow those of the others.
    if joined.shape[0] != feature.count * feature.step:
        return joined[feature.first :][: feature.count]
    columns = joined.reshape(feature.count, -1)[:, feature.first * unit :]
    return columns[:, : math.prod(row)].reshape(feature.count, *row)


def entries(features: Sequence[Feature]) -> SortedRows:
    """An entry for each position of features that share a table, not yet sorted."""
    weights = next((feature.weights for feature in features if feature.weights is not None), None)
    parts = []
    for feature in features:
        rows, bag, feature_weights = bags.entries(feature.bags(), feature.table_rows)
        if weights is not None and feature_weights is None:
            feature_weights = jnp.ones(rows.shape, widened(weights).dtype)
        parts.append(SortedRows(rows, feature.first + bag * feature.step, feature_weights))
    return jax.tree.map(lambda *columns: jnp.concatenate(columns), *parts)


def sort(features: Sequence[Feature]) -> SortedRows:
    return SortedRows(*jax.lax.sort(jax.tree.leaves(entries(features)), is_stable=True))
