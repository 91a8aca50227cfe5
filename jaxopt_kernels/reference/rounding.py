"""Rounding to 16 bits, and master weights: the twin of cpp/core/precision.h."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Rounding = Literal["nearest", "stochastic", "truncate"]

# Rounding adds 16 bits of noise below the last bit that is kept, and then truncates. Random noise
# rounds stochastically, and a constant 0 just truncates. The constant HALF rounds to nearest, with
# ties away from zero.
HALF = 0x8000

_GOLDEN = np.uint32(0x9E3779B1)
# An element has one hash. Each of these odd multipliers makes another stream of noise from it: for
# the parameter, and for the first three slots.
_STREAMS = (np.uint32(1), _GOLDEN, np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35))
_HIGH_HALF = np.uint32(0xFFFF0000)

bits_of = functools.partial(jax.lax.bitcast_convert_type, new_dtype=jnp.uint32)
from_bits = functools.partial(jax.lax.bitcast_convert_type, new_dtype=jnp.float32)


def is_16_bit(dtype: np.dtype) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def mix(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every bit reaches every other: MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold_in(key: ArrayLike, value: ArrayLike) -> jax.Array:
    return mix(jnp.asarray(key, jnp.uint32) + jnp.asarray(value).astype(jnp.uint32) * _GOLDEN)


def element_indices(
    shape: tuple[int, ...], whole: tuple[int, ...] | None = None, rows: jax.Array | None = None
) -> jax.Array:
    """Returns each element's flat index in its whole leaf, modulo 2^32.

    The elements are an array of `shape`, which lies at the start of each axis of a leaf of the
    shape `whole`. If `rows` is given, it has their indices along axis 0 instead.
    """
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(whole or shape):
        along = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        if axis == 0 and rows is not None:
            along = jnp.expand_dims(rows.astype(jnp.uint32), tuple(range(1, len(shape))))
        index = index * jnp.asarray(size, jnp.uint32) + along
    return index


def noise(key: jax.Array, salt: int, index: jax.Array, stream: int) -> jax.Array:
    """16 random bits for each element, which depend on nothing but these arguments."""
    hashes = fold_in(mix(key ^ np.uint32(salt)), index)
    return (hashes * _STREAMS[stream] if stream < len(_STREAMS) else fold_in(hashes, stream)) >> 16


def uniform(noise: ArrayLike) -> jax.Array:
    return jnp.asarray(noise, jnp.float32) * 2.0**-16


def to_grid(x: jax.Array, dtype: np.dtype, noise: ArrayLike) -> jax.Array:
    """Rounds x to one of its two neighbours in a 16-bit dtype, and returns that as float32."""
    noise, size = jnp.asarray(noise, jnp.uint32), jnp.abs(x)
    info = jnp.finfo(dtype)
    if dtype == jnp.bfloat16:
        rounded = from_bits((bits_of(size) + noise) & _HIGH_HALF)
    else:
        normal = from_bits((bits_of(size) + (noise >> 3)) & np.uint32(0xFFFFE000))
        whole = jnp.floor(size * 2.0**24)
        subnormal = (whole + (size * 2.0**24 - whole + uniform(noise) >= 1)) * 2.0**-24
        rounded = jnp.where(size < 2.0**-14, subnormal, normal)
    # Past the largest value, it overflows where rounding to nearest does.
    largest = float(info.max)
    beyond = jnp.where(size < (largest + 2.0**info.maxexp) / 2, largest, size * jnp.inf)
    return jnp.copysign(jnp.where(size <= largest, rounded, beyond), x)


def remainder_dtype(param_dtype: np.dtype, rounding: Rounding) -> np.dtype:
    """A bfloat16's remainder is its master's low 16 bits, signed unless it was truncated."""
    if param_dtype == jnp.float16:
        return np.dtype(np.float32)
    return np.dtype(np.uint16 if rounding == "truncate" else np.int16)


def join_master(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 weight. A remainder that cannot belong to the parameter is dropped."""
    p = param.astype(jnp.float32)
    if param.dtype == jnp.float16:
        fits = jnp.abs(remainder) <= jnp.maximum(jnp.abs(p) * 2.0**-10, 2.0**-24)
        return jnp.where(fits, p + remainder, p)
    master = from_bits(bits_of(p) + bits_of(remainder.astype(jnp.int32)))
    return jnp.where(jnp.isfinite(p) & (p != 0), master, p)


def remainder_of(master: jax.Array, rounded: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.float32:
        return jnp.where(jnp.isfinite(rounded), master - rounded, 0)
    # The difference has the same low 16 bits as the master itself. Taking them from the master
    # directly is miscompiled on a GPU: ptxas 13.0 turns the store into a conversion from float to
    # integer.
    low = (bits_of(master) - bits_of(rounded)).astype(jnp.uint16)
    return jax.lax.bitcast_convert_type(low, dtype)
