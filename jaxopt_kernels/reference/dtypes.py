"""The dtypes in which the maths is done."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np


def arithmetic_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    """float32 for dtypes of 32 bits or fewer; else the 64-bit or complex type that holds all."""
    return np.result_type(np.float32, *(dtype for dtype in dtypes if dtype.itemsize > 4))


def real_dtype(dtype: np.dtype) -> np.dtype:
    return jnp.finfo(dtype).dtype


def widened(x: jax.Array) -> jax.Array:
    return x.astype(arithmetic_dtype([x.dtype]))
