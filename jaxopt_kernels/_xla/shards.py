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

# It must equal kMaxCuts in cpp/core/leaf.h.
MAX_CUTS = 3


def explicit_mesh(types: Iterable[ArrayType]) -> Mesh:
    """Returns the first mesh among these types that has Explicit axes, or None."""
    meshes = (array_type.sharding.mesh for array_type in types)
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
    array_type = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return padded(array_type.sharding.spec, array_type.ndim)


def axes_of(array: Shaped) -> Axes:
    return sum(spec_of(array), ())


def shard_shape(array_type: ArrayType) -> tuple[int, ...]:
    counts = (_count(array_type.sharding.mesh, axes) for axes in spec_of(array_type))
    return tuple(size // count for size, count in zip(array_type.shape, counts, strict=True))


def _fitted(sharding: jax.NamedSharding, spec: Spec, shape: Sequence[int]) -> jax.NamedSharding:
    """Returns a sharding that splits each axis of `shape` as `spec` says, where that is possible.

    A mesh axis that already splits an earlier axis is not used again. An axis is left whole if the
    number of its devices does not divide its size.

    Packed codes and scales are narrower than their leaf, so their last axis may not divide even
    though the leaf's does. An earlier axis is then split instead, where one can be, so that each
    device still holds only its share.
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


def split_as(array_type: ArrayType, spec: Spec, mesh: Mesh) -> ArrayType:
    """The type on an Explicit mesh, split as `spec` says as far as it can be."""
    return array_type.update(
        sharding=_fitted(jax.NamedSharding(mesh, jax.P()), spec, array_type.shape)
    )


def local_type(array_type: ArrayType) -> ArrayType:
    return jax.core.ShapedArray(shard_shape(array_type), array_type.dtype)


def as_table(rows: ArrayType, table: ArrayType) -> ArrayType:
    """Returns the type of `rows` with the table's shape, and the table's sharding if Explicit."""
    sharding = (table if explicit_mesh([table]) else rows).sharding
    return rows.update(shape=table.shape, sharding=sharding)


def as_rows(table: ArrayType, count: int) -> ArrayType:
    """Returns the type of `count` rows of a table. It is split like the table, but for axis 0."""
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
    """Reshards the array so that axis 0 is not split. The other axes stay split as they are."""
    return resharded(array, ((), *spec_of(array)[1:]))


def full_along(
    like: Shaped, shape: tuple[int, ...], value: Scalar, dtype: jax.typing.DTypeLike, skip: int = 0
) -> jax.Array:
    """Returns a new array filled with `value`, which is split like `like` on any kind of mesh.

    Its first `skip` axes are not split.
    """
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
    """Inside `shard_map`: the flat index of this shard's first element in the whole, mod 2^32."""
    place = jnp.uint32(0)
    for axes, size, shard_size in zip(spec_of(whole), whole.shape, shard_shape(whole), strict=True):
        start = jnp.astype(first_row(axes, 1), jnp.uint32) * np.uint32(shard_size % 2**32)
        place = place * np.uint32(size % 2**32) + start
    return place


def cuts(shape: Sequence[int], whole: Sequence[int]) -> list[tuple[int, int]]:
    """Describes how a shard of this shape lies in its whole leaf, as `Cut`s (cpp/core/leaf.h).

    There is a pair for each split axis after axis 0, the innermost first. It says after how many of
    the shard's elements there is a gap, and how many elements of the leaf the gap skips. For
    example, a (4, 2) shard of a (4, 8) leaf gives [(2, 6)].
    """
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
    """Marks the tree's arrays as varying along the same axes of an enclosing `shard_map`.

    Those are all the axes along which any of them, or any of `others`, varies. No value changes.
    """
    axes = frozenset().union(*map(varying_axes, (*jax.tree.leaves(tree), *others)))

    def varied(array: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(varied, tree) if axes else tree


def stacked(values: Sequence[jax.typing.ArrayLike], axis: int = 0) -> jax.Array:
    """As `jnp.stack`, for values of which a `vmap` may batch only some.

    JAX's own raises for those if the batch is split over an Explicit mesh.
    """
    return jnp.concatenate([jnp.expand_dims(value, axis) for value in values], axis)
