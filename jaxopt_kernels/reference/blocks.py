"""State stored as codes with a scale for each block: the twin of cpp/core/precision.h.

A block is up to BLOCK neighbours along the last axis, and its scale is their largest magnitude.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference.rounding import bits_of, from_bits, to_grid

BLOCK = 128

_LARGEST_SCALE = 2.0**126  # Its inverse is still a normal number.

_ONE = np.float32(1).view(np.uint32)


class _Grid(NamedTuple):
    """The values that integer codes can stand for.

    A code is made from the float32 number `1 + span * |x| / scale`: subtract the bits of 1.0 from
    its bits, and drop the lowest `shift` bits. So the values are evenly spaced within each
    doubling, as in the mu-law. Unlike a power or a logarithm, this needs only a shift, and rounds
    without bias.
    """

    shift: int
    span: float
    top: int  # The code of an element as large as its scale.
    sign: int = 0  # The bit of a negative element.


_INT8, _UINT8, _INT4, _UINT4 = map(np.dtype, ("int8", "uint8", "int32", "uint32"))
_GRIDS = {
    _INT8: _Grid(19, 247.0, 127, 128),
    _UINT8: _Grid(19, 63487.0, 255),
    _INT4: _Grid(22, 11.0, 7, 8),
    _UINT4: _Grid(23, 32767.0, 15),
}
_FLOAT16_TOP = 2.0**15
CODES = (np.dtype(np.float16), *_GRIDS)
# These dtypes pack eight 4-bit codes into a word, the first in the lowest bits. Each row starts a
# new word.
PACKED = (_INT4, _UINT4)
UNSIGNED = (_UINT8, _UINT4)
_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


def codes_dtype(state_dtype: np.dtype, unsigned: bool) -> np.dtype:
    pairs = {"int8": (_INT8, _UINT8), "int4": (_INT4, _UINT4)}
    return pairs[state_dtype.name][unsigned] if state_dtype.name in pairs else state_dtype


def codes_shape(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // 8)) if dtype in PACKED else shape


def has_each_element(array: jax.Array, leaf: jax.Array) -> bool:
    """Whether an array of a leaf's state has a value or a code for each of its elements."""
    return array.shape == leaf.shape or array.dtype in PACKED


def top(dtype: np.dtype) -> np.generic:
    """What an array of codes is filled with if every element is as large as its scale."""
    if dtype not in _GRIDS:
        return dtype.type(_FLOAT16_TOP)
    return dtype.type(_GRIDS[dtype].top * (0x11111111 if dtype in PACKED else 1))


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def stand_ins_for_last_axis(splits: Sequence[object]) -> list[int]:
    """Returns the axes that may be split instead of the last one, in order of preference.

    `splits` has an entry for each axis of a leaf, which is truthy if that axis is split. A shard's
    rows stay neighbours in the whole leaf only if no later axis is split. So the candidates are the
    unsplit axes after the last split one, and then that split axis itself.
    """
    last = max((axis for axis, split in enumerate(splits[:-1]) if split), default=-1)
    return [*range(last + 1, len(splits) - 1), *([last] if last >= 0 else [])]


def _spread(scales: jax.Array, width: int) -> jax.Array:
    repeated = jnp.broadcast_to(scales[..., None], (*scales.shape, min(BLOCK, width)))
    return repeated.reshape(*scales.shape[:-1], -1)[..., :width]


def _unpacked(words: jax.Array, width: int) -> jax.Array:
    return (words[..., None] >> _SHIFTS).reshape(*words.shape[:-1], -1)[..., :width] & 15


def _packed(codes: jax.Array) -> jax.Array:
    *outer, width = codes.shape
    padded = jnp.pad(codes, [(0, 0)] * len(outer) + [(0, -width % 8)])
    return (padded.reshape(*outer, -1, 8) << _SHIFTS).sum(-1, jnp.uint32)


def _values(codes: jax.Array, bits: jax.Array, scales: jax.Array) -> jax.Array:
    """Decodes each element, given its scale. Integer codes are read from their unpacked `bits`."""
    if codes.dtype == jnp.float16:
        return codes.astype(jnp.float32) / _FLOAT16_TOP * scales
    grid = _GRIDS[codes.dtype]
    sizes = (from_bits(((bits & grid.top) << grid.shift) + _ONE) - 1) * (1 / grid.span)
    return jnp.where(bits & grid.sign != 0, -sizes, sizes) * scales


def decode(codes: jax.Array, scales: jax.Array, width: int | None = None) -> jax.Array:
    """Returns the values that the codes stand for.

    For packed codes, pass the `width` of the leaf's last axis, since their shape does not give it.
    """
    width, bits = width or codes.shape[-1], codes.astype(jnp.uint32)
    bits = _unpacked(bits, width) if codes.dtype in PACKED else bits
    return _values(codes, bits, _spread(scales, width))


def finite_only(slots: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the slots, with an element zeroed in all of them if it is not finite in any one.

    A block's scale cannot serve both an infinite or NaN value and its neighbours. Zeroing the
    element in that slot alone could leave a huge first moment to be divided by a second moment of
    zero.
    """
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, slots), jnp.array(True))
    return [jnp.where(finite, slot, 0) for slot in slots]


def _largest(x: jax.Array) -> jax.Array:
    *outer, blocks = scales_shape(x.shape)
    padding = [(0, 0)] * len(outer) + [(0, blocks * BLOCK - x.shape[-1])]
    # The bits of non-negative floats, read as integers, are in the same order as their values.
    sizes = jnp.pad(bits_of(jnp.abs(x)), padding).reshape(*outer, blocks, BLOCK)
    return jnp.minimum(from_bits(sizes.max(-1)), _LARGEST_SCALE)


def _inverse(scales: jax.Array) -> jax.Array:
    return jnp.where(scales > 0, 1 / scales, 0)


def _codes(
    x: jax.Array, inverse: jax.Array, dtype: np.dtype, noise: jax.typing.ArrayLike
) -> jax.Array:
    """Returns a code for each element, not yet packed. `inverse` is 1 over the element's scale."""
    share = jnp.abs(x) * inverse
    share = jnp.where(share < 1, share, 1)
    # Only zero may get the code 0: a second moment rounded to zero would make the step huge.
    if dtype == jnp.float16:
        code = jnp.maximum(to_grid(share * _FLOAT16_TOP, dtype, noise), (x != 0) * 2.0**-24)
        return jnp.where(x < 0, -code, code)
    grid = _GRIDS[dtype]
    point = bits_of(share * grid.span + 1) - _ONE
    code = (point + (jnp.asarray(noise, jnp.uint32) << grid.shift - 16)) >> grid.shift
    return jnp.where(x < 0, code | grid.sign, code) if grid.sign else jnp.maximum(code, x != 0)


def encode(
    x: jax.Array, dtype: np.dtype, noise: jax.typing.ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. With random noise, what they decode to is x on average."""
    scales = _largest(x)
    codes = _codes(x, _spread(_inverse(scales), x.shape[-1]), dtype, noise)
    return (_packed(codes) if dtype in PACKED else codes).astype(dtype), scales


class Coder:
    """Reads and writes a slot's codes and scales."""

    def decode(self, codes: jax.Array, scales: jax.Array, like: jax.Array) -> jax.Array:
        return decode(codes, scales, like.shape[-1])

    def encode(
        self, x: jax.Array, codes: jax.Array, scales: jax.Array, noise: jax.Array
    ) -> Sequence[jax.Array]:
        """New codes and scales, of the same types as the old."""
        return encode(x, codes.dtype, noise)


def _moved(x: jax.Array, places: jax.Array, width: int) -> jax.Array:
    """Shifts x right by `places` columns, at most a block, and returns the first `width` columns.

    A negative `places` shifts it left. Zeros fill the columns that x does not cover.
    """
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(BLOCK, BLOCK + max(0, width - x.shape[-1]))])
    return jax.lax.dynamic_slice_in_dim(padded, BLOCK - places, width, -1)


class Shard(Coder):
    """A coder for one device's columns of a leaf, which may start and end inside a block.

    Each row of `scales` has two halves: the old scale of each block that the row may touch, and
    then the new scales of those blocks. `encode` only ever raises a new scale. So the largest
    magnitude in another device's part of a shared block can be put there beforehand, and both
    devices then arrive at the same scale.

    In packed codes, each part of a block starts a new word.
    """

    def __init__(self, first_column: jax.Array) -> None:
        self._shift = (first_column % BLOCK).astype(jnp.int32)

    @staticmethod
    def blocks_in_row(width: int) -> int:
        return -(-(width + BLOCK - 1) // BLOCK)

    @staticmethod
    def words_in_row(width: int) -> int:
        return width // 8 + 2 * (width % 8 != 0)

    def _spread(self, scales: jax.Array, width: int) -> jax.Array:
        repeated = _spread(scales, scales.shape[-1] * BLOCK)
        return jax.lax.dynamic_slice_in_dim(repeated, self._shift, width, -1)

    def _after_head(self, bits: jax.Array, places: jax.Array, width: int) -> jax.Array:
        """Shifts the codes that follow a row's *head* by `places`, and leaves the head where it is.

        The head is the row's part of its first block. It may end inside a word, whereas the next
        block must start a new word.
        """
        is_head = jnp.arange(width) < BLOCK - self._shift
        return jnp.where(is_head, _moved(bits, 0 * places, width), _moved(bits, places, width))

    def decode(self, codes: jax.Array, scales: jax.Array, like: jax.Array) -> jax.Array:
        width, bits = like.shape[-1], codes.astype(jnp.uint32)
        if codes.dtype in PACKED:
            bits = _unpacked(bits, 8 * codes.shape[-1])
            bits = self._after_head(bits, -(self._shift % 8), width) if width % 8 else bits
        return _values(codes, bits, self._spread(jnp.split(scales, 2, -1)[0], width))

    def encode(
        self, x: jax.Array, codes: jax.Array, scales: jax.Array, noise: jax.Array
    ) -> Sequence[jax.Array]:
        (old, new), width = jnp.split(scales, 2, -1), x.shape[-1]
        new = jnp.maximum(new, _largest(_moved(x, self._shift, new.shape[-1] * BLOCK)))
        new_codes = _codes(x, self._spread(_inverse(new), width), codes.dtype, noise)
        if codes.dtype in PACKED:
            spaced = self._after_head(new_codes, self._shift % 8, 8 * codes.shape[-1])
            new_codes = _packed(spaced if width % 8 else new_codes)
        return new_codes.astype(codes.dtype), jnp.concatenate([old, new], -1)
