"""Inside `shard_map`: sends each matrix of a round whole to its owner, and the results back.

Devices along the *piece axes* have different pieces of a matrix, and trade them all to all. Devices
along the *copy axes* have the same data, so each picks out its own work, and only results travel.

Each device packs its pieces into a table. The table has a row for each device along the piece axes,
and a run of columns for each along the copy axes, so each cell is for one owner.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._muon.matrices import Kind
from jaxopt_kernels._muon.rounds import Hand
from jaxopt_kernels._xla import shards

Stacks = dict[Kind, jax.Array]
Work = Callable[[jax.Array, np.dtype], jax.Array]  # Takes whole matrices, and the products' dtype.


def _size(hand: Hand) -> int:
    return sum(kind.piece_size * count for kind, count in hand.items())


def _padded(parts: Sequence[jax.Array], size: int, like: jax.Array) -> jax.Array:
    """Joins parts on the last axis, and pads to `size` with zeros. The other axes are `like`'s."""
    missing = size - sum(part.shape[-1] for part in parts)
    zeros = [jnp.zeros_like(like, shape=(*like.shape[:-1], missing))] if missing else []
    return jnp.concatenate([*parts, *zeros], -1)


def _split(array: jax.Array, sizes: Sequence[int], axis: int) -> Sequence[jax.Array]:
    """Splits off parts of these sizes along the axis, and drops whatever follows them."""
    return jax.lax.split(array, [*sizes, array.shape[axis] - sum(sizes)], axis)[:-1]


class Exchange:
    def __init__(
        self,
        mesh: Mapping[str, int],
        piece_axes: shards.Axes,
        copy_axes: shards.Axes,
        hands: Sequence[Hand],
    ) -> None:
        """`hands` says which matrices each owner gets, in the order of the cells, row by row."""
        self._mesh, self._piece_axes, self._copy_axes = mesh, piece_axes, copy_axes
        self._hands, self._copies = hands, math.prod(mesh[axis] for axis in copy_axes)
        self._pieces = len(hands) // self._copies
        widths = [max(map(_size, hands[i :: self._copies])) for i in range(self._copies)]
        self._widest = max(widths)
        # An all-gather needs all cells padded to one width. A sum needs no padding, but moves each
        # element twice. So gather unless the padding would add more than half.
        self._gathers = self._widest * self._copies <= 1.5 * sum(widths)
        self._widths = [self._widest] * self._copies if self._gathers else widths
        self._starts = [0, *itertools.accumulate(self._widths)][:-1]

    def run(self, work: Work, stacks: Stacks) -> Stacks:
        """Takes this device's pieces of the matrices, and returns its pieces of the results."""
        # In most rounds, every owner gets the same number of matrices of a single kind. The stack
        # is then already laid out as the table, and needs no packing.
        (kind, stack), *others = stacks.items()
        is_plain = not others and all(hand == self._hands[0] for hand in self._hands)
        table = cells = stack.reshape(self._pieces, -1) if is_plain else self._packed(stacks)
        if self._copy_axes:
            start = jnp.array(self._starts)[jax.lax.axis_index(self._copy_axes)]
            cells = jax.lax.dynamic_slice_in_dim(table, start, self._widest, 1)
        cells = self._traded(self._worked_on(work, self._traded(cells)))
        if self._copy_axes and self._gathers:
            cells = jax.lax.all_gather(cells, self._copy_axes, axis=1, tiled=True)
        elif self._copy_axes:
            cells = jax.lax.dynamic_update_slice_in_dim(jnp.zeros_like(table), cells, start, 1)
            cells = jax.lax.psum(cells, self._copy_axes)
        return {kind: cells.reshape(stack.shape)} if is_plain else self._unpacked(cells)

    def _traded(self, cells: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(cells, self._piece_axes, 0, 0) if self._piece_axes else cells

    def _rows(self) -> Iterator[Sequence[Hand]]:
        """Yields the hands of each row of the table, up to the last row that has a matrix.

        The empty rows after that are left out, since a mesh may be very large.
        """
        busy = max(owner for owner, hand in enumerate(self._hands) if hand)
        return (self._hands[i : i + self._copies] for i in range(0, busy + 1, self._copies))

    def _packed(self, stacks: Stacks) -> jax.Array:
        parts = {}
        for kind, stack in stacks.items():
            sizes = [hand[kind] * kind.piece_size for hand in self._hands if kind in hand]
            parts[kind] = iter(jax.lax.split(stack.ravel(), sizes))
        like = stack.ravel()
        # Every device slices out the width of the widest cell, so the table must extend that far
        # past the start of its last cell.
        width, rows = self._starts[-1] + self._widest, []
        for hands in self._rows():
            cells = [
                _padded([next(parts[kind]) for kind in hand], size, like)
                for hand, size in zip(hands, self._widths, strict=True)
                if size
            ]
            rows.append(_padded(cells, width, like))
        return _padded(rows, self._pieces * width, like).reshape(self._pieces, width)

    def _unpacked(self, table: jax.Array) -> Stacks:
        parts = collections.defaultdict(list)
        for row, hands in enumerate(self._rows()):
            for hand, start in zip(hands, self._starts, strict=True):
                for kind, count in hand.items():
                    end = start + count * kind.piece_size
                    parts[kind].append(table[row, start:end].reshape(-1, kind.rows, kind.columns))
                    start = end
        return {kind: jnp.concatenate(stacks) for kind, stacks in parts.items()}

    def _worked_on(self, work: Work, cells: jax.Array) -> jax.Array:
        """Runs `work` on the matrices that this device owns.

        `cells` has one row from each device along the piece axes.
        """

        def of_hand(hand: Hand, cells: jax.Array) -> jax.Array:
            sizes = [count * kind.piece_size for kind, count in hand.items()]
            pairs = zip(hand, _split(cells, sizes, 1), strict=True)
            return _padded([self._of_pieces(work, *pair) for pair in pairs], self._widest, cells)

        distinct = list({tuple(hand.items()): hand for hand in self._hands}.values())
        if len(distinct) == 1:
            return of_hand(distinct[0], cells)
        branches = jnp.array([distinct.index(hand) for hand in self._hands])
        branch = branches[jax.lax.axis_index(self._piece_axes + self._copy_axes)]
        return jax.lax.switch(branch, [functools.partial(of_hand, x) for x in distinct], cells)

    def _of_pieces(self, work: Work, kind: Kind, cells: jax.Array) -> jax.Array:
        """Joins the pieces into whole matrices, runs `work`, and cuts the results into pieces.

        If several axes of a leaf make one side of a matrix, joining permutes its rows or columns.
        That is harmless: the iteration's result is permuted the same way, and cutting undoes it.
        """
        sizes = [self._mesh[axis] for axis in self._piece_axes]
        row_axes, column_axes = (
            list(map(self._piece_axes.index, axes)) for axes in (kind.row_axes, kind.column_axes)
        )
        count = len(sizes)
        order = [count, *row_axes, count + 1, *column_axes, count + 2]
        pieces = cells.reshape(*sizes, -1, kind.rows, kind.columns).transpose(order)
        results = work(pieces.reshape(-1, *kind.whole_shape(self._mesh)), kind.dtype)
        return results.reshape(pieces.shape).transpose(np.argsort(order)).reshape(cells.shape)
