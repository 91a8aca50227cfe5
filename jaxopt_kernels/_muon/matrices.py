"""Views a leaf, or a device's shard of it, as a stack of matrices that are wider than tall."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._muon.forms import Scaling
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.rules import Scalar


class Kind(NamedTuple):
    """Matrices that can share a stack. A device has one *piece* of each, perhaps the whole."""

    # `rows` and `columns` are the shape of one piece.
    rows: int
    columns: int
    row_axes: shards.Axes  # The mesh axes that split the rows.
    column_axes: shards.Axes
    # The dtype of the factors in the matrix products.
    dtype: np.dtype

    @property
    def piece_size(self) -> int:
        return self.rows * self.columns

    def whole_shape(self, mesh: Mapping[str, int]) -> tuple[int, int]:
        row_parts, column_parts = (
            math.prod(mesh[axis] for axis in axes) for axes in (self.row_axes, self.column_axes)
        )
        return self.rows * row_parts, self.columns * column_parts


class Stack(NamedTuple):
    """The matrices, or pieces of them, that one device has of one leaf."""

    kind: Kind
    count: int  # type: ignore[assignment]
    stack_axes: shards.Axes  # The mesh axes along which devices have different matrices.

    @property
    def piece_axes(self) -> shards.Axes:
        """The mesh axes along which devices have different pieces of the same matrices."""
        return tuple(sorted(self.kind.row_axes + self.kind.column_axes))

    def copy_axes(self, mesh: Mapping[str, int]) -> shards.Axes:
        """The mesh axes along which devices have the same data."""
        return tuple(axis for axis in mesh if axis not in self.stack_axes + self.piece_axes)

    def owners(self, mesh: Mapping[str, int]) -> int:
        """The number of devices among which these matrices can be shared out."""
        return math.prod(size for axis, size in mesh.items() if axis not in self.stack_axes)

    def elements(self, mesh: Mapping[str, int]) -> int:
        return self.count * math.prod(self.kind.whole_shape(mesh))


class Matrices(NamedTuple):
    """Says which axes of a leaf form the sides of its matrices. The other axes are batch axes."""

    short_side: tuple[int, ...]
    long_side: tuple[int, ...]
    inputs: int  # The sizes of a matrix's two sides, as its layer uses them.
    outputs: int
    # The dtype of the factors in the matrix products.
    dtype: np.dtype
    spec: shards.Spec = ()  # How the leaf is split, if the step runs on its shards.

    def _order(self, rank: int) -> tuple[int, ...]:
        sides = (*self.short_side, *self.long_side)
        return (*(axis for axis in range(rank) if axis not in sides), *sides)

    def mesh_axes(self, axes: Sequence[int]) -> shards.Axes:
        return tuple(sorted(name for axis in axes if self.spec for name in self.spec[axis]))

    def kind(self, shape: Sequence[int]) -> Kind:
        sides = self.short_side, self.long_side
        rows, columns = (math.prod(shape[axis] for axis in side) for side in sides)
        return Kind(rows, columns, *map(self.mesh_axes, sides), self.dtype)  # type: ignore[call-arg, arg-type]

    def scale(self, scaling: Scaling) -> Scalar:
        """The factor by which a matrix's update is multiplied to account for its shape."""
        if scaling == "rms":
            return jnp.sqrt(jnp.maximum(self.inputs, self.outputs))
        return 1.0 if scaling == "none" else jnp.sqrt(jnp.maximum(1, self.outputs / self.inputs))

    def stack(self, shape: Sequence[int]) -> Stack:
        others = self._order(len(shape))[: -len(self.short_side + self.long_side) or None]
        return Stack(self.kind(shape), math.prod(shape[i] for i in others), self.mesh_axes(others))

    def stacked(self, leaf: jax.Array) -> jax.Array:
        kind = self.kind(leaf.shape)
        return leaf.transpose(self._order(leaf.ndim)).reshape(-1, kind.rows, kind.columns)

    def unstacked(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self._order(len(shape))
        return stack.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
