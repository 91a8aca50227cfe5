"""Looks up checked features together, and pools the rows of each bag."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._tables.bag_operation import LIMIT
from jaxopt_kernels._tables.bounds import BagBounds
from jaxopt_kernels._tables.checking import Asked
from jaxopt_kernels._tables.lookup import BagSums, Lookup, Read
from jaxopt_kernels._xla import collectives, primitive, shards
from jaxopt_kernels._xla.operation import BACKENDS, KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels.reference.bags import per_row
from jaxopt_kernels.reference.features import Feature, laid_out


class _Group(NamedTuple):
    indices: list[int]
    rows: jax.Array  # For each element of the batch: one feature's row, or several side by side.


def each(asked: Sequence[Asked], backend: Backend) -> list[jax.Array]:
    return _apart(asked, _groups(asked, backend))


def concatenated(asked: Sequence[Asked], backend: Backend) -> jax.Array:
    groups, shape = _groups(asked, backend), asked[0].shape
    if len(groups) == 1 and len(asked) > 1 and len({feature.table.dtype for feature in asked}) == 1:
        return groups[0].rows
    rows = zip(_apart(asked, groups), map(_width, asked), strict=True)
    return jnp.concatenate([part.reshape(*shape, width) for part, width in rows], axis=-1)


def _width(asked: Asked) -> int:
    return math.prod(asked.table.shape[1:])


def _apart(asked: Sequence[Asked], groups: list[_Group]) -> list[jax.Array]:
    results = {}
    for indices, rows in groups:
        widths = [_width(asked[i]) for i in indices]
        parts = jax.lax.split(rows, widths, rows.ndim - 1) if len(indices) > 1 else [rows]
        for index, part in zip(indices, parts, strict=True):
            table, shape = asked[index].table, asked[index].shape + asked[index].table.shape[1:]
            part = part if part.shape == shape else part.reshape(shape)
            results[index] = part if part.dtype == table.dtype else part.astype(table.dtype)
    return [results[index] for index in range(len(asked))]


def _groups(asked: Sequence[Asked], backend: Backend) -> list[_Group]:
    check.option("backend", backend, BACKENDS)
    features = _features(asked, backend)
    # Tables that have a kernel are summed in float32, and any others each in their own dtype.
    lookups: dict[str | None, dict[object, list[int]]] = collections.defaultdict(dict)
    for index, feature in enumerate(asked):
        dtype = None if feature.table.dtype in KERNEL_DTYPES else feature.table.dtype.name
        lookups[dtype].setdefault((feature.shape, feature.spec), []).append(index)
    groups = []
    for dtype, batches in lookups.items():
        if dtype:
            require_reference(backend, f"the table is {dtype}, which has no kernel")
        lookup = _lookup(
            [[(asked[i], features[i]) for i in members] for members in batches.values()]
        )
        results = iter(BagSums.run("reference" if dtype else backend, shards.varied_alike(lookup)))
        for indices in batches.values():
            rows = _pooled([asked[i] for i in indices], next(results), next(results))
            groups.append(_Group(indices, rows))
    return groups


def _features(asked: Sequence[Asked], backend: Backend) -> list[Feature]:
    """Makes a `Feature` of each request, with all of its ids gathered on every device."""
    arrays = [(request.ids, request.lengths, request.weights) for request in asked]
    arrays = collectives.gathered(arrays) if asked[1:] else jax.tree.map(shards.replicated, arrays)
    ragged = [(ids.size, lengths) for ids, lengths, _ in arrays if lengths is not None]
    bounds: Iterator[jax.Array] = iter(())
    if ragged:
        positions, all_lengths = zip(*ragged, strict=True)
        bounds = iter(primitive.run(BagBounds(backend, positions), *all_lengths))
    return [
        Feature(len(request.table), ids, weights=weights)
        if lengths is None
        else Feature(len(request.table), ids, next(bounds), next(bounds), weights)
        for request, (ids, lengths, weights) in zip(asked, arrays, strict=True)
    ]


def _lookup(batches: list[list[tuple[Asked, Feature]]]) -> Lookup:
    tables = {id(request.table): request.table for batch in batches for request, _ in batch}
    numbers = {key: number for number, key in enumerate(tables)}
    groups, positions = [], collections.Counter[int]()
    for batch in batches:
        features = laid_out(
            [feature for _, feature in batch], [_width(request) for request, _ in batch]
        )
        groups.append(
            [Read(f, numbers[id(a.table)]) for f, (a, _) in zip(features, batch, strict=True)]
        )
        for read in groups[-1]:
            positions[read.table] += read.feature.ids.size
    sizes = [
        *positions.values(),
        *(group[0].feature.count * group[0].feature.step for group in groups),
    ]
    if any(isinstance(size, int) and size > LIMIT for size in sizes):
        raise ValueError(f"These features have more than {LIMIT} ids in one table, or bags.")
    return Lookup(groups, list(tables.values()))


def _pooled(group: list[Asked], sums: jax.Array, members: jax.Array) -> jax.Array:
    """Turns a group's sums into its result, which is shaped and sharded like the batch.

    Means are divided here. If all tables have the same dtype, the result is cast to it.
    """
    first, widths = group[0], np.array(list(map(_width, group)))
    if any(means := [feature.is_mean for feature in group]):
        divisors = jnp.maximum(members, 1)
        divisors = divisors if all(means) else jnp.where(np.array(means)[:, None], divisors, 1)
        if (spans := widths // np.gcd.reduce(widths)).max() > 1:
            divisors = divisors[np.repeat(np.arange(len(group)), spans)]
        # For some shapes, but not all, XLA rewrites a division as a product with the reciprocal,
        # which can change the last bit. Always multiplying gives the same bits for every shape.
        factors = 1 / divisors.T.ravel().astype(sums.dtype)
        sums *= per_row(shards.resharded(factors, shards.spec_of(sums)[:1], sums), sums)
    if len({feature.table.dtype for feature in group}) == 1:
        sums = sums.astype(first.table.dtype)
    # The columns are split like the table's, unless `vmap` uses that mesh axis for its batch.
    row, columns = first.table.shape[1:], shards.spec_of(sums)[1:]
    if group[1:]:
        row, columns = (int(widths.sum()),), ((),)
    shape, axes, out_sharding = (*first.shape, *row), shards.spec_of(sums)[0], None
    # The sums are already split by bags. If the batch's first axis cannot be split over the same
    # mesh axes, they are replicated before the reshape.
    if axes:
        mesh = jax.typeof(sums).sharding.mesh
        kind = shards.split_as(jax.core.ShapedArray(shape, sums.dtype), (axes,), mesh)
        out_sharding = kind.sharding if shards.axes_of(kind) else None
        sums = sums if out_sharding else shards.replicated(sums)
    rows = jnp.reshape(sums[:0] if 0 in first.shape else sums, shape, out_sharding=out_sharding)
    return shards.resharded(rows, first.spec + columns, first.batch)
