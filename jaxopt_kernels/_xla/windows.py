"""Inside `shard_map`: gives each device the scales or packed codes of its columns of a leaf.

Such an array is narrower than its leaf, so it may not be split where the leaf is, and two devices
may need bits of the same 32-bit word. For example, if a leaf's 384 columns are split over two
devices, both need the scale of the block that covers columns 128 to 255.

Each row of the array is treated as a string of bits. A device's *window* is the few stretches of
that string (*fields*) that it needs, each placed in a separate word.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference import blocks

# An array that shares a collective with others is copied twice, to join them and to split them
# again. For an array of more words than this, the copies cost more than sharing saves.
_MOST_WORDS_COPIED = 2**18


def splits_blocks(leaf: ArrayType) -> bool:
    width = shards.shard_shape(leaf)[-1]
    return width != leaf.shape[-1] and width % blocks.BLOCK != 0


def is_placed_for(leaf: ArrayType, array: ArrayType) -> bool:
    """Whether codes or scales are split as `init` splits them for a leaf of this type."""
    if (mesh := shards.explicit_mesh([leaf, array])) is None:
        return True
    return shards.spec_of(array) == shards.spec_of(
        shards.split_as(array, shards.spec_of(leaf), mesh)
    )


def first_column(leaf: ArrayType) -> jax.Array:
    return jnp.uint32(shards.first_row(shards.spec_of(leaf)[-1], shards.shard_shape(leaf)[-1]))


@dataclasses.dataclass(frozen=True)
class Window:
    """Converts between the shards of a leaf's scales or packed codes, and the devices' windows.

    `leaf` and `array` are the types of the whole arrays, and not of their shards.
    """

    leaf: ArrayType
    array: ArrayType

    @classmethod
    def needed(cls, leaf: ArrayType, array: ArrayType) -> "Window | None":
        """Returns a window on the array, or None if its shards already line up with the leaf's."""
        whole_words = array.dtype in blocks.PACKED and shards.shard_shape(leaf)[-1] % 8 == 0
        return None if whole_words or array.shape == leaf.shape else cls(leaf, array)

    @property
    def is_on_scales(self) -> bool:
        return self.array.dtype not in blocks.PACKED

    @property
    def axes(self) -> shards.Axes:
        return shards.spec_of(self.leaf)[-1]

    @property
    def _devices(self) -> int:
        return self.leaf.shape[-1] // shards.shard_shape(self.leaf)[-1]

    @property
    def _split_axis(self) -> int | None:
        """The axis of the array that is split in the place of the leaf's columns, if any is."""
        spec = shards.spec_of(self.array)
        return next((axis for axis, axes in enumerate(spec) if self.axes[0] in axes), None)

    @property
    def _is_split_by_rows(self) -> bool:
        return self._split_axis not in (None, self.array.ndim - 1)

    @property
    def _has_scales_by_columns(self) -> bool:
        return self.is_on_scales and self._split_axis == self.array.ndim - 1

    @functools.cached_property
    def _fields(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first bit of each field in its row, and the field's length in bits.

        Both arrays have a row for each device, and a column for each word of that device's window.
        """
        width = self.leaf.shape[-1] // self._devices
        first = np.arange(self._devices, dtype=np.int64)[:, None] * width
        if self.is_on_scales:
            block = first // blocks.BLOCK + np.arange(blocks.Shard.blocks_in_row(width))
            return 32 * block, 32 * (block * blocks.BLOCK < first + width)
        head = np.minimum(width, blocks.BLOCK - first % blocks.BLOCK)
        column = 8 * np.arange(blocks.Shard.words_in_row(width))
        # The codes after the row's first block start a new word.
        in_head = column < head
        column = np.where(in_head, column, column - (-head % 8))
        return 4 * (first + column), 4 * np.clip(np.where(in_head, head, width) - column, 0, 8)

    def _cut(self, words: jax.Array, device: jax.Array | slice) -> jax.Array:
        """Cuts the windows of one device, or of a slice of the devices, out of whole rows."""
        starts, shifts = (jnp.uint32(x)[device] for x in np.divmod(self._fields[0], 32))
        low = jnp.take(words, starts, axis=-1, mode="clip")
        if self.is_on_scales:
            return low
        high = jnp.take(words, starts + 1, axis=-1, mode="clip")
        return (low >> shifts) | (high << (31 - shifts) << 1)  # A shift by 32 is not portable.

    def _joined(self, windows: jax.Array) -> jax.Array:
        """Puts whole rows together from the windows of all devices.

        If several devices hold a scale for the same block, the block gets the largest.
        """
        starts, lengths = (x.ravel() for x in self._fields)
        occupied, spilled = np.flatnonzero(lengths), np.flatnonzero(starts % 32 + lengths > 32)
        # A field lies in one word of the row, or spills over into the next. For each of those one
        # or two parts, list the word that it goes to, the field that it comes from, and its shifts.
        words = np.concatenate([starts[occupied] // 32, starts[spilled] // 32 + 1])
        fields = np.concatenate([occupied, spilled])
        left = np.concatenate([starts[occupied] % 32, 0 * spilled])
        right = np.concatenate([0 * occupied, 32 - starts[spilled] % 32])
        order = np.argsort(words, kind="stable")
        words = words[order]
        layers = np.arange(len(words)) - np.searchsorted(words, words)
        table = np.zeros((layers.max() + 1, 4, self.array.shape[-1]), np.uint32)
        columns = np.stack([fields, 2 ** lengths[fields] - 1, left, right], axis=1)
        table[layers, :, words] = columns[order]
        flat = jnp.moveaxis(windows, 0, -2).reshape(*windows.shape[1:-1], -1)
        parts = (
            (jnp.take(flat, np.int32(field), axis=-1, mode="clip") & mask) << up >> down
            for field, mask, up, down in table
        )
        # Scales are never negative, so comparing their bits as integers finds the largest.
        return functools.reduce(jnp.maximum if self.is_on_scales else jnp.bitwise_or, parts)

    def offer_of_shard(self, shard: jax.Array) -> jax.Array | None:
        """Returns what this device sends to each device, so that they can make their windows.

        Axis 0 is the receiver. It returns None if every device already holds all that it needs.
        """
        words = shard.view(jnp.uint32)
        if self._is_split_by_rows:
            return jnp.moveaxis(self._cut(words, slice(None)), -2, 0)
        return (
            None
            if self._split_axis is None
            else jnp.broadcast_to(words, (self._devices, *words.shape))
        )

    def window(self, shard: jax.Array, offers: jax.Array | None) -> jax.Array:
        words = shard.view(jnp.uint32)
        if offers is not None and (axis := self._split_axis) is not None:
            words = jax.lax.collapse(jnp.moveaxis(offers, 0, axis), axis, axis + 2)
        if not self._is_split_by_rows:
            words = self._cut(words, jax.lax.axis_index(self.axes))
        return words.view(self.array.dtype)

    def offer_of_window(self, window: jax.Array) -> jax.Array:
        """Returns what this device sends to each device, so that they can make their shards."""
        words, axis = window.view(jnp.uint32), self._split_axis
        # Each receiver gets only the scales of the blocks that it stores, which may be half as many
        # as a window has. So the window is first laid out as a whole row, with zeros elsewhere.
        if self._has_scales_by_columns:
            starts, lengths = (
                jnp.int32(x // 32)[jax.lax.axis_index(self.axes)] for x in self._fields
            )
            places = jnp.arange(self.array.shape[-1]) - starts[0]
            is_held = (places >= 0) & (places < lengths.sum())
            words = jnp.where(is_held, jnp.take(words, places, axis=-1, mode="clip"), 0)
        if axis is None or not (self._is_split_by_rows or self._has_scales_by_columns):
            return jnp.broadcast_to(words, (self._devices, *words.shape))
        shape = (*words.shape[:axis], self._devices, -1, *words.shape[axis + 1 :])
        return jnp.moveaxis(words.reshape(shape), axis, 0)

    def shard(self, offers: jax.Array) -> jax.Array:
        words = offers.max(0) if self._has_scales_by_columns else self._joined(offers)
        if (width := shards.shard_shape(self.array)[-1]) != words.shape[-1]:
            words = jax.lax.dynamic_slice_in_dim(
                words, shards.first_row(self.axes, width), width, -1
            )
        return words.view(self.array.dtype)


def _exchanged(
    windows: Sequence[Window], offers: Sequence[jax.Array | None]
) -> list[jax.Array | None]:
    """Exchanges the offers, and returns what each device has offered to this one.

    Small arrays that are exchanged over the same mesh axes share one collective.
    """
    received, groups = list(offers), collections.defaultdict[Hashable, dict[int, jax.Array]](dict)
    for i, x in enumerate(offers):
        if x is not None:
            groups[windows[i].axes, i if x.size > _MOST_WORDS_COPIED else None][i] = x
    for group in groups.values():
        sent = jnp.concatenate([x.reshape(len(x), -1) for x in group.values()], axis=1)
        arrived = jax.lax.all_to_all(sent, windows[min(group)].axes, 0, 0, tiled=True)
        parts = jax.lax.split(arrived, [math.prod(x.shape[1:]) for x in group.values()], axis=1)
        for (i, x), part in zip(group.items(), parts, strict=True):
            received[i] = part.reshape(x.shape)
    return received


def opened(windows: Sequence[Window], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """This device's windows, from its shards of the arrays."""
    offers = _exchanged(windows, list(map(Window.offer_of_shard, windows, arrays)))
    return list(map(Window.window, windows, arrays, offers))


def closed(windows: Sequence[Window], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """This device's shards, from its windows."""
    offers = _exchanged(windows, list(map(Window.offer_of_window, windows, arrays)))
    return [window.shard(x) for window, x in zip(windows, offers, strict=True) if x is not None]
