"""Reads and sets what an Explicit mesh or a `shard_map` makes part of an array's type."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType, Shaped, Tree
from jaxopt_kernels.reference.blocks import stand_ins_for_last_axis
from jaxopt_kernels.reference.rules import Scalar

Mesh = Any  # Concrete or abstract.
Axes = tuple[str, ...]
Spec = tuple[Axes, ...]  # The mesh axes over which each of an array's axes is split.

MAX_CUTS = 3  # As kMaxCuts in cpp/core/leaf.h.


def explicit_mesh(types: Iterable[ArrayType]) -> Mesh:
    """The mesh of any of these that has Explicit axes, or None."""
    meshes = (own.sharding.mesh for own in types)
    return next((m for m in meshes if m.explicit_axes), None)


def device_count(array: Shaped) -> int:
    """How many devices hold the array. A tracer counts as on one, unless its type names a mesh."""
    traced = isinstance(array, jax.core.Tracer)
    sharding = (jax.typeof(array) if traced else array).sharding
    return max(sharding.num_devices, 1) if sharding else 1


def _count(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def padded(spec: Spec | jax.P, rank: int) -> Spec:
    entries = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec]
    return (*entries, *[()] * rank)[:rank]


def spec_of(array: Shaped) -> Spec:
    """How an array, or an array's type, is split."""
    if isinstance(array, np.ndarray):
        return ((),) * array.ndim
    own = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return padded(own.sharding.spec, own.ndim)


def axes_of(array: Shaped) -> Axes:
    return sum(spec_of(array), ())


def shard_shape(own: ArrayType) -> tuple[int, ...]:
    counts = (_count(own.sharding.mesh, axes) for axes in spec_of(own))
    return tuple(size // count for size, count in zip(own.shape, counts, strict=True))


def _fitted(sharding: jax.NamedSharding, spec: Spec, shape: Sequence[int]) -> jax.NamedSharding:
    """Splits each axis as `spec` says, unless its size does not divide or a mesh axis is taken.

    Packed codes and scales are narrower than their leaf. If their last axis does not divide, an
    earlier one is split in its place where it can be, so that each device still has only its share.
    """
    entries: list[Axes] = []
    for axes, size in zip(padded(spec, len(shape)), shape, strict=True):
        free = tuple(axis for axis in axes if axis not in sum(entries, ()))
        entries.append(free if size % _count(sharding.mesh, free) == 0 else ())
    if entries and free and not entries[-1]:
        for axis in stand_ins_for_last_axis(entries):
            if shape[axis] % _count(sharding.mesh, entries[axis] + free) == 0:
                entries[axis] += free
                break
    return sharding.update(spec=jax.P(*(axes or None for axes in entries)))


def split_as(own: ArrayType, spec: Spec, mesh: Mesh) -> ArrayType:
    """The type on an Explicit mesh, split as `spec` says as far as it can be."""
    return own.update(sharding=_fitted(jax.NamedSharding(mesh, jax.P()), spec, own.shape))


def local_type(own: ArrayType) -> ArrayType:
    return jax.core.ShapedArray(shard_shape(own), own.dtype)


def as_table(rows: ArrayType, table: ArrayType) -> ArrayType:
    """The type of some rows, with the shape of their table, and its sharding if that is Explicit."""
    sharding = (table if explicit_mesh([table]) else rows).sharding
    return rows.update(shape=table.shape, sharding=sharding)


def as_rows(table: ArrayType, count: int) -> ArrayType:
    """The type of some of a table's rows, all on every device."""
    shape = (count, *table.shape[1:])
    return table.update(
        shape=shape, sharding=_fitted(table.sharding, ((), *spec_of(table)[1:]), shape)
    )


def resharded(array: Shaped, spec: Spec, like: Shaped = None) -> jax.Array:
    """The array split as `spec` says, as far as it can be, on its own mesh or that of `like`."""
    arrays = [x for x in (array, like) if isinstance(x, jax.Array)]
    mesh = explicit_mesh(map(jax.typeof, arrays))
    if mesh is None or spec_of(array) == padded(spec, array.ndim):
        return array
    if not isinstance(array, jax.core.Tracer):
        concrete = (getattr(x, "sharding", None) for x in arrays)
        mesh = next((s.mesh for s in concrete if isinstance(s, jax.NamedSharding)), mesh)
    return jax.reshard(array, _fitted(jax.NamedSharding(mesh, jax.P()), spec, array.shape))


def replicated(array: Shaped) -> jax.Array:
    return resharded(array, ())


def whole_rows(array: Shaped) -> jax.Array:
    """With all of axis 0 on every device."""
    return resharded(array, ((), *spec_of(array)[1:]))


def full_along(
    like: Shaped, shape: tuple[int, ...], value: Scalar, dtype: jax.typing.DTypeLike, skip: int = 0
) -> jax.Array:
    """A new array, split along its axes from `skip` on as `like` is, on any kind of mesh."""
    placed = (
        isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer) and like.committed
    )
    sharding = like.sharding if placed else jax.typeof(like).sharding
    if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty:
        spec = (*[()] * skip, *padded(sharding.spec, np.ndim(like))[skip:])
        sharding = _fitted(sharding, spec, shape)
    elif not placed:
        sharding = None
    return jax.lax.full_like(like, value, dtype, shape, sharding)


def first_row(axes: Axes, shard_rows: int) -> jax.Array | int:
    """Inside `shard_map`: where this shard starts along an axis that is split over `axes`."""
    return jax.lax.axis_index(axes) * shard_rows if axes else 0


def first_element(whole: ArrayType) -> jax.Array:
    """Inside `shard_map`: the place of this shard's first element in the whole, modulo 2^32."""
    place = jnp.uint32(0)
    for axes, size, own in zip(spec_of(whole), whole.shape, shard_shape(whole), strict=True):
        start = jnp.astype(first_row(axes, 1), jnp.uint32) * np.uint32(own % 2**32)
        place = place * np.uint32(size % 2**32) + start
    return place


def cuts(shape: Sequence[int], whole: Sequence[int]) -> list[tuple[int, int]]:
    """The `Cut`s of cpp/core/leaf.h, for a shard of this shape."""
    return [
        (math.prod(shape[axis:]), (whole[axis] - shape[axis]) * math.prod(whole[axis + 1 :]))
        for axis in reversed(range(1, len(shape)))
        if shape[axis] != whole[axis]
    ]


def varying_axes(value: jax.Array) -> frozenset[Hashable]:
    """The axes of an enclosing `shard_map` along which the value differs."""
    return (
        jax.typeof(value).manual_axis_type.varying if isinstance(value, jax.Array) else frozenset()
    )


def varying_axes_of(values: Sequence[jax.Array]) -> list[Hashable]:
    """The axes along which any of the values differs, in the mesh's order."""
    axes = frozenset().union(*map(varying_axes, values))
    return [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes]


def varied_alike(tree: Tree, *others: jax.Array) -> Tree:
    """Types the arrays as differing along every axis along which they, or the others, do."""
    axes = frozenset().union(*map(varying_axes, (*jax.tree.leaves(tree), *others)))

    def varied(array: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(varied, tree) if axes else tree
