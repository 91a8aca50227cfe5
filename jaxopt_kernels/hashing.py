"""Maps 64-bit ids to a table's rows. A trained table depends on this: see docs/formats.md."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Integers

# SplitMix64, by Steele, Lea and Flood: an increment, then shifts and factors in turn.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31

Words = tuple[Any, Any]  # The low and the high uint32 of some numbers, in NumPy or in JAX.


def hash_ids(ids: Integers, rows: int) -> Any:
    """Hashes 64-bit ids to int32 row numbers, in a NumPy or a JAX array to match `ids`.

    Only -1, or all 64 bits set, is padding, and stays -1. Any other negative number is an id, as
    half of all signed hashes are.

    Args:
        ids: 64-bit integers. Without `jax_enable_x64`, `jit` cuts those to 32 bits, so hash them
            beforehand, or pass `ids[..., None].view(np.uint32)`: an array of uint32 is taken as
            pairs along its last axis, with the low half first.
        rows: The table's number of rows. Changing it changes the row that an id maps to.

    >>> import numpy as np
    >>> ids = np.array([7, 7 + 2**32, -1])
    >>> print(jk.hash_ids(ids, 1000))
    [389 155  -1]
    >>> print(jax.jit(lambda pairs: jk.hash_ids(pairs, 1000))(ids[..., None].view(np.uint32)))
    [389 155  -1]
    """
    rows = check.count("rows", rows)
    ids = ids if isinstance(ids, jax.Array | np.ndarray | np.generic) else _from_python(ids)
    low, high = _words(ids)
    with np.errstate(over="ignore"):  # NumPy warns when a 0-d product wraps.
        hashed = _mixed((low, high))
        # The row is `hash * rows >> 64`. That spreads the ids evenly for any number of rows, and
        # needs no division.
        _, carried = _product(hashed[0], rows)
        _, row = _sum(_product(hashed[1], rows), (carried, np.uint32(0)))
    where = jnp.where if isinstance(ids, jax.Array) else np.where
    return where(~(low & high) == 0, np.int32(-1), row.astype(np.int32))


def _from_python(ids: object) -> np.ndarray:
    """Converts Python integers to uint64, one by one.

    NumPy alone would make floats of a list that has both small numbers and ones past 2^63.
    """
    numbers = np.asarray(ids, object)
    if not all(isinstance(x, int | np.integer) and -(2**63) <= x < 2**64 for x in numbers.flat):
        raise TypeError("`ids` must be integers of at most 64 bits.")
    return np.array([int(x) % 2**64 for x in numbers.flat], np.uint64).reshape(numbers.shape)


def _words(ids: Integers) -> Words:
    if ids.size != 0 and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"`ids` must be integers of at most 64 bits, but is {ids.dtype}.")
    if ids.dtype == np.uint32 and ids.shape[-1:] == (2,):
        return ids[..., 0], ids[..., 1]
    if ids.dtype == np.uint32 or (isinstance(ids, jax.Array) and ids.dtype.itemsize < 8):
        raise TypeError(
            f"`ids` must be 64-bit integers or pairs of uint32, but is {ids.dtype} of the shape "
            f"{ids.shape}. JAX may have cut them to 32 bits. Hash them in NumPy, or pass "
            "`ids[..., None].view(np.uint32)` of 64-bit NumPy ids."
        )
    wide = ids.astype(np.uint64)
    return wide.astype(np.uint32), (wide >> 32).astype(np.uint32)


def _halves(number: int) -> Words:
    return np.uint32(number % 2**32), np.uint32(number >> 32)


def _sum(a: Words, b: Words) -> Words:
    low = a[0] + b[0]
    return low, a[1] + b[1] + (low < a[0]).astype(np.uint32)


def _product(word: Any, factor: int) -> Words:
    """Multiplies two 32-bit numbers into all 64 bits, from products of their 16-bit halves."""
    (a, b), (c, d) = (word & 0xFFFF, word >> 16), map(np.uint32, (factor & 0xFFFF, factor >> 16))
    middle = b * c + (a * c >> 16)
    return word * np.uint32(factor), b * d + (middle >> 16) + ((middle & 0xFFFF) + a * d >> 16)


def _folded(number: Words, shift: int) -> Words:
    """`number ^ number >> shift`."""
    low, high = number
    return low ^ (low >> shift | high << 32 - shift), high ^ high >> shift


def _mixed(number: Words) -> Words:
    number = _sum(number, _halves(_INCREMENT))
    for shift, factor in _ROUNDS:
        (low, high), (factor_low, factor_high) = _folded(number, shift), _halves(factor)
        new_low, carried = _product(low, int(factor_low))
        number = new_low, carried + low * factor_high + high * factor_low
    return _folded(number, _LAST_SHIFT)
