"""State stored as codes with a scale for each block: the twin of cpp/core/precision.h.

A block is up to BLOCK neighbours along the last axis, and its scale is their largest magnitude.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference.rounding import bits_of, from_bits, to_grid

BLOCK = 128

_LARGEST_SCALE = 2.0**126  # Its inverse is still a normal number.

# The code of an element as large as its scale.
TOP = {np.dtype(np.float16): 2.0**15, np.dtype(np.int8): 127, np.dtype(np.uint8): 255}

# A byte is bits 19 and up of the float32 `1 + span * |x| / scale`, so each doubling has 16 even
# steps, as in the mu-law. An int8's top bit is its sign. Unlike a power or a logarithm, this takes
# only a shift, and rounds without bias.
_SHIFT = 19
_SPAN = {np.dtype(np.int8): 247.0, np.dtype(np.uint8): 63487.0}
_ONE = np.float32(1).view(np.uint32)


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def _spread(scales: jax.Array, width: int) -> jax.Array:
    repeated = jnp.broadcast_to(scales[..., None], (*scales.shape, min(BLOCK, width)))
    return repeated.reshape(*scales.shape[:-1], -1)[..., :width]


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    if codes.dtype == jnp.float16:
        shares = codes.astype(jnp.float32) / TOP[codes.dtype]
    else:
        point = from_bits(((codes & TOP[codes.dtype]).astype(jnp.uint32) << _SHIFT) + _ONE)
        sizes = (point - 1) * (1 / _SPAN[codes.dtype])
        shares = jnp.where(codes < 0, -sizes, sizes)
    return shares * _spread(scales, codes.shape[-1])


def finite_only(slots: Sequence[jax.Array]) -> list[jax.Array]:
    """The slots, with zero in all of them for an element that is not finite in any.

    One scale cannot serve such a value and its neighbours. Zeroing that slot alone could leave a
    huge first moment over a second moment of zero.
    """
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, slots), jnp.array(True))
    return [jnp.where(finite, slot, 0) for slot in slots]


def encode(
    x: jax.Array, dtype: np.dtype, noise: jax.typing.ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. With random noise, what they decode to is x on average."""
    *outer, blocks = scales_shape(x.shape)
    padding = [(0, 0)] * len(outer) + [(0, blocks * BLOCK - x.shape[-1])]
    # Magnitudes order as their bits do.
    sizes = jnp.pad(bits_of(jnp.abs(x)), padding).reshape(*outer, blocks, BLOCK)
    scales = jnp.minimum(from_bits(sizes.max(-1)), _LARGEST_SCALE)

    inverse = _spread(jnp.where(scales > 0, 1 / scales, 0), x.shape[-1])
    share = jnp.abs(x) * inverse
    share = jnp.where(share < 1, share, 1)
    # Only zero may get the code 0: a second moment rounded to zero would make the step huge.
    if dtype == jnp.float16:
        code = jnp.maximum(to_grid(share * TOP[dtype], dtype, noise), (x != 0) * 2.0**-24)
        return jnp.where(x < 0, -code, code).astype(dtype), scales
    point = bits_of(share * _SPAN[dtype] + 1) - _ONE
    code = ((point + (jnp.asarray(noise, jnp.uint32) << _SHIFT - 16)) >> _SHIFT).astype(dtype)
    if dtype == jnp.int8:
        return jnp.where(x < 0, code | np.int8(-128), code), scales
    return jnp.maximum(code, x != 0), scales
