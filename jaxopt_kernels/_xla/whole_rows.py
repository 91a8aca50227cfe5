"""Inside `shard_map`: works on whole rows of a leaf whose shards are columns.

A block of scaled state is 128 neighbours in a row, so a shard that is 192 wide shares a block with
the next device. The devices therefore trade their columns of some rows for whole rows, work on
those, and trade back. They take a few rows at a time, so that this needs little memory.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.blocks import BLOCK
from jaxopt_kernels.reference.rules import Scalar

# A round takes this share of a shard, within bounds: each costs some collectives and a launch.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 16, 2**16, 2**22

# Takes the place of the first row's first element in the whole leaf, and each array's rows. Returns
# new rows for some of the arrays, by their indices, and anything that is to be summed.
Work = Callable[[jax.Array, list[jax.Array]], tuple[Mapping[int, jax.Array], Scalar]]


def splits_blocks(leaf: ArrayType) -> bool:
    width = shards.shard_shape(leaf)[-1]
    return width != leaf.shape[-1] and width % BLOCK != 0


def is_placed_for(leaf: ArrayType, array: ArrayType) -> bool:
    """Whether codes or scales are split as `init` splits them for a leaf of this type."""
    if (mesh := shards.explicit_mesh([leaf, array])) is None:
        return True
    return shards.spec_of(array) == shards.spec_of(
        shards.split_as(array, shards.spec_of(leaf), mesh)
    )


def worked_on(
    types: Sequence[ArrayType],
    arrays: Sequence[jax.Array],
    work: Work,
    total: Scalar = 0.0,
    skip: jax.Array | None = None,
) -> tuple[list[jax.Array], Scalar]:
    """The new shards, and this device's sum. The first array is like the leaf, and `types` are whole."""
    rows = _Rows(types)

    def one_round(first: int, count: int, times: int, index: jax.Array, carry: tuple) -> tuple:
        (views, total), (outer, number) = carry, jnp.divmod(index, times)
        place = _Place(outer, first + number * count, count)
        taken = [rows.taken(view, i, place) for i, view in enumerate(views)]
        new, more = work(rows.first_element(place), taken)
        views = [rows.put(x, i, place, new[i]) if i in new else x for i, x in enumerate(views)]
        return views, total + jnp.where(rows.is_real(place), more, 0)

    carry = [rows.viewed(array, i) for i, array in enumerate(arrays)], jnp.asarray(total)
    for first, count, times in rows.rounds():
        body, rounds = functools.partial(one_round, first, count, times), rows.outer * times
        end = rounds if skip is None else jnp.where(skip, 0, rounds)
        carry = jax.lax.fori_loop(0, end, body, carry)
    return [view.reshape(x.shape) for view, x in zip(carry[0], arrays, strict=True)], carry[1]


class _Place:
    """Each device's `count` rows from its `first` on, in one of the leaf's runs of rows."""

    def __init__(self, outer: jax.Array, first: jax.Array, count: int) -> None:
        self.outer, self.first, self.count = outer, first, count


class _Rows:
    """Sees a shard as `outer` runs of rows that are neighbours in the whole leaf too.

    An array is split by columns as the leaf is. If its width does not divide, it is split by rows
    instead, or else not at all: see `_fitted` in shards.py.
    """

    def __init__(self, types: Sequence[ArrayType]) -> None:
        self._leaf, spec = types[0], shards.spec_of(types[0])
        self._axes, shape = spec[-1], shards.shard_shape(self._leaf)
        self._devices = self._leaf.shape[-1] // shape[-1]
        specs = list(map(shards.spec_of, types))
        self._by_columns = [bool(x[-1]) for x in specs]
        moved = [next((i for i in range(len(spec) - 1) if x[i] != spec[i]), None) for x in specs]
        self._by_rows = [axis is not None for axis in moved]
        axis = max((i for i in range(len(spec) - 1) if spec[i] or i in moved), default=0)
        self._outer_shape, self._width = shape[:axis], shape[-1]
        self.outer, self._rows = math.prod(shape[:axis]), math.prod(shape[axis:-1])
        # If any array is split by rows, each device works on those that it has of it. Otherwise a
        # round takes rows that lie together, and so their number need not divide.
        self._parts = self._devices if any(self._by_rows) else 1

    def rounds(self) -> list[tuple[int, int, int]]:
        """Each kind of round: its first row and rows on each device, and how often it comes."""
        elements = np.clip(
            _SHARE * self.outer * self._rows * self._width, _FEWEST_ELEMENTS, _MOST_ELEMENTS
        )
        each, spare = divmod(self._rows, self._devices)
        most = max(1, min(each, int(elements) // self._leaf.shape[-1]))
        count = next((n for n in range(most, most // 2, -1) if each % n == 0), most)
        times, rest = divmod(each, count)
        kinds = (0, count, times), (each - rest, rest, int(rest > 0)), (each, 0, int(spare > 0))
        return [kind for kind in kinds if kind[2]]

    def viewed(self, array: jax.Array, index: int) -> jax.Array:
        return array.reshape(
            self.outer, 1 if self._by_rows[index] else self._parts, -1, array.shape[-1]
        )

    def _window(self, view: jax.Array, place: _Place) -> tuple[list[Scalar], list[int]]:
        """A `count` of 0 stands for the spare rows, which are fewer than the devices."""
        spread = self._devices if self._parts == 1 else 1
        count = place.count * spread or self._rows % self._devices
        return [place.outer, 0, place.first * spread, 0], [1, view.shape[1], count, view.shape[3]]

    def taken(self, view: jax.Array, index: int, place: _Place) -> jax.Array:
        window = jax.lax.dynamic_slice(
            view, *self._window(view, place), allow_negative_indices=False
        )
        window = window.reshape(-1, view.shape[-1])
        if self._by_rows[index]:
            return window
        window = jnp.pad(window, [(0, -len(window) % self._devices), (0, 0)])
        if self._by_columns[index]:
            return self._exchanged(jax.lax.all_to_all, window, split_axis=0, concat_axis=1)
        return window.reshape(self._devices, -1, view.shape[-1])[jax.lax.axis_index(self._axes)]

    def put(self, view: jax.Array, index: int, place: _Place, rows: jax.Array) -> jax.Array:
        if self._by_columns[index]:
            rows = self._exchanged(jax.lax.all_to_all, rows, split_axis=1, concat_axis=0)
        elif not self._by_rows[index]:
            rows = self._exchanged(jax.lax.all_gather, rows)
        starts, sizes = self._window(view, place)
        window = rows[: sizes[1] * sizes[2]].reshape(sizes)
        return jax.lax.dynamic_update_slice(view, window, starts, allow_negative_indices=False)

    def _exchanged(
        self, collective: Callable[..., jax.Array], rows: jax.Array, **axes: int
    ) -> jax.Array:
        """As integers, since XLA would widen bfloat16 to send it between CPUs."""
        bits = collective(rows.view(f"uint{8 * rows.itemsize}"), self._axes, tiled=True, **axes)
        return bits.view(rows.dtype)

    def is_real(self, place: _Place) -> Scalar:
        """False if this device's row is only padding."""
        return place.count > 0 or jax.lax.axis_index(self._axes) < self._rows % self._devices

    def first_element(self, place: _Place) -> jax.Array:
        """Modulo 2^32, as the noise counts."""
        device, leaf = jax.lax.axis_index(self._axes), self._leaf
        if self._parts == 1:
            row = place.first * self._devices + device * max(place.count, 1)
        else:
            row = device * (self._rows // self._devices) + place.first
        rows_only = shards.split_as(leaf, shards.spec_of(leaf)[:-1], leaf.sharding.mesh)
        element = shards.first_element(rows_only) + _times(row, leaf.shape[-1])
        for axis, index in enumerate(jnp.unravel_index(place.outer, self._outer_shape)):
            element += _times(index, math.prod(leaf.shape[axis + 1 :]))
        return element


def _times(index: jax.Array, stride: int) -> jax.Array:
    return index.astype(jnp.uint32) * np.uint32(stride % 2**32)
