"""Proposes how to split embedding tables over a mesh."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.rules import Scalar

# The fewest columns that a device may get. A narrower shard wastes most of each cache line that it
# reads.
_FEWEST_COLUMNS = 8


class _Layout(NamedTuple):
    row_axes: shards.Axes
    column_axes: shards.Axes
    # Into how many parts the rows and the columns are split, and how many devices have each shard.
    row_parts: int
    column_parts: int
    copies: int

    def elements_received(self, width: int, bags: Scalar, ids: Scalar) -> Scalar:
        """Estimates how many elements each device receives in a step with this layout.

        The gathering of the ids is not counted, since every layout needs it.
        """
        columns = width / self.column_parts
        trade = bags / (self.copies * self.row_parts) * columns * (1 - 1 / self.column_parts)
        partial_sums = bags / self.copies * columns * (1 - 1 / self.row_parts)
        gradients = bags * columns * (1 - 1 / (self.copies * self.row_parts))
        return 2 * trade + partial_sums + gradients + 2 * ids * (1 - 1 / self.column_parts)


def propose_shardings(
    tables: Tree, batches: Tree, mesh: jax.sharding.Mesh, *, replicate_below: int = 2**20
) -> Tree:
    """Proposes for each table the `NamedSharding` with which a sparse step sends the fewest bytes.

    Each axis of the mesh splits a table's columns or its rows, or replicates it. Columns are best
    as long as each device keeps at least eight, since their traffic does not grow with the devices.
    The batch is taken to be split over the whole mesh.

    Args:
        tables: A tree of arrays, or of their shapes from `jax.eval_shape`.
        batches: A prefix of the tables' tree that holds a pair `(bags, ids)` for each table. These
            count the bags and ids in one step, over all devices and all features that read the
            table. For a leaf with None here, such as a dense one, the result is None.
        mesh: The devices.
        replicate_below: A table of at least so many bytes is never replicated along any axis.

    >>> mesh = jax.sharding.AbstractMesh((4, 8), ("hosts", "cards"))
    >>> shapes = {"wide": (10**6, 256), "narrow": (10**6, 64), "tiny": (20, 2)}
    >>> tables = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    >>> for name, sharding in jk.propose_shardings(tables, (4096, 16384), mesh).items():
    ...     print(name, tuple(sharding.spec))
    narrow ('hosts', 'cards')
    tiny (None, None)
    wide (None, ('hosts', 'cards'))
    """
    least = check.scalar("replicate_below", replicate_below, check.LIMIT)
    leaves = Leaves(tables, "tables")
    counted = leaves.broadcast(jax.tree.map(_Batch.of, batches, is_leaf=_is_pair), "`batches`")
    proposals: list[jax.NamedSharding | None] = [None] * len(counted)
    for index, table in leaves.types():
        if counted[index] is None:
            continue
        if table.ndim == 0:
            raise ValueError(f"In the tables, {leaves.name(index)} has no rows.")
        is_small = math.prod(table.shape) * jnp.dtype(table.dtype).itemsize < least
        layouts = [x for x in _layouts(table.shape, mesh.shape) if is_small or x.copies == 1]
        if not layouts:
            raise ValueError(
                f"The mesh {dict(mesh.shape)} cannot split {leaves.name(index)}, whose shape is "
                f"{table.shape}. Give it `jk.padded_rows({table.shape[0]}, {mesh.size})` rows."
            )
        width, batch = math.prod(table.shape[1:]), counted[index]
        best = min(
            layouts, key=lambda x: (x.elements_received(width, batch.bags, batch.ids), x.copies)
        )
        spec = [axes or None for axes in (best.row_axes, best.column_axes)][: table.ndim]
        proposals[index] = jax.NamedSharding(mesh, jax.P(*spec))
    return leaves.unflatten(proposals)


def _is_pair(node: object) -> bool:
    return isinstance(node, tuple | list) and len(node) == 2 and jax.tree_util.all_leaves(node)


class _Batch:
    """A pair `(bags, ids)` in an object that JAX treats as one leaf, which a tuple is not."""

    def __init__(self, bags: int, ids: int) -> None:
        self.bags, self.ids = (check.scalar("batches", x, check.NON_NEGATIVE) for x in (bags, ids))

    @classmethod
    def of(cls, pair: Sequence[int]) -> "_Batch":
        if not _is_pair(pair):
            raise TypeError(f"`batches` must hold pairs `(bags, ids)`, but has {pair!r}.")
        return cls(*pair)


def _layouts(shape: Sequence[int], mesh: Mapping[str, int]) -> Iterator[_Layout]:
    """Yields every layout that fits a table of this shape.

    Each mesh axis splits the rows, splits the columns, or replicates the table. A layout fits if
    the rows and columns divide evenly, and a split of the columns leaves each device at least
    `_FEWEST_COLUMNS` elements of a row.
    """
    axes, columns = [axis for axis, size in mesh.items() if size > 1], (*shape, 1)[1]
    for roles in itertools.product(("rows", "columns", "copies"), repeat=len(axes)):
        chosen = [
            tuple(axis for axis, role in zip(axes, roles, strict=True) if role == wanted)
            for wanted in ("rows", "columns", "copies")
        ]
        sizes = [math.prod(mesh[axis] for axis in role_axes) for role_axes in chosen]
        is_wide = sizes[1] == 1 or math.prod(shape[1:]) >= _FEWEST_COLUMNS * sizes[1]
        if is_wide and shape[0] % sizes[0] == 0 and columns % sizes[1] == 0:
            yield _Layout(*chosen[:2], *sizes)  # type: ignore[arg-type]
