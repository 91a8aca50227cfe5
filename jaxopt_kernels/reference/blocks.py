"""State stored as codes with a scale for each block: the twin of cpp/core/precision.h.

A block is up to BLOCK neighbours along the last axis, and its scale is their largest magnitude.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference.rounding import bits_of, from_bits, to_grid, uniform

BLOCK = 128

_LARGEST_SCALE = 2.0**126  # Its inverse is still a normal number.

# The code of an element as large as its scale. A code c stands for scale * (c / top)^power.
TOP = {np.dtype(np.float16): 2.0**15, np.dtype(np.int8): 127.0, np.dtype(np.uint8): 255.0}
_POWER = {np.dtype(np.float16): 1, np.dtype(np.int8): 2, np.dtype(np.uint8): 4}


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def _spread(scales: jax.Array, width: int) -> jax.Array:
    repeated = jnp.broadcast_to(scales[..., None], (*scales.shape, min(BLOCK, width)))
    return repeated.reshape(*scales.shape[:-1], -1)[..., :width]


def _raised(code: jax.Array, dtype: np.dtype) -> jax.Array:
    return jax.lax.integer_pow(code, _POWER[dtype])


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    code = codes.astype(jnp.float32)
    unit = 1 / TOP[codes.dtype] ** _POWER[codes.dtype]
    return (
        jnp.copysign(_raised(jnp.abs(code), codes.dtype), code)
        * unit
        * _spread(scales, codes.shape[-1])
    )


def encode(x: jax.Array, dtype: np.dtype, noise: Any) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. With random noise, what they decode to is x on average."""
    *outer, blocks = scales_shape(x.shape)
    padding = [(0, 0)] * len(outer) + [(0, blocks * BLOCK - x.shape[-1])]
    # By their bits, among which a NaN is the largest.
    sizes = jnp.pad(bits_of(jnp.abs(x)), padding).reshape(*outer, blocks, BLOCK)
    scales = jnp.minimum(from_bits(sizes.max(-1)), _LARGEST_SCALE)

    inverse = _spread(jnp.where(scales > 0, 1 / scales, 0), x.shape[-1])
    share = jnp.abs(x) * inverse
    target = jnp.where(share < 1, share, jnp.where(share >= 1, 1, 0)) * TOP[dtype] ** _POWER[dtype]
    if dtype == jnp.float16:
        code, least = to_grid(target, dtype, noise), 2.0**-24
    else:
        below = jnp.floor(jnp.sqrt(target if dtype == jnp.int8 else jnp.sqrt(target)))
        low, high = _raised(below, dtype), _raised(below + 1, dtype)
        code, least = (
            below + (target - low > uniform(noise) * (high - low)),
            float(dtype == jnp.uint8),
        )
    # A second moment that became zero under a first that did not would blow up the step.
    code = jnp.where(x != 0, jnp.maximum(code, least), code)
    return (code if dtype == jnp.uint8 else jnp.copysign(code, x)).astype(dtype), scales
