"""Checks the arguments of a lookup."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Integers, Shaped
from jaxopt_kernels._tables.bag_operation import (
    ID_PAST_TABLE,
    LENGTHS_PAST_IDS,
    LIMIT,
    NEGATIVE_LENGTH,
)
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype


class Asked(NamedTuple):
    """One feature of a lookup, with its arguments checked.

    The kernels need at least one id and one bag, so an empty feature is padded. `shape` is still
    the true shape of the batch, and may contain a zero.
    """

    table: jax.Array
    ids: jax.Array
    lengths: jax.Array | None
    weights: jax.Array | None
    is_mean: bool
    # The results are sharded like this array.
    batch: Shaped
    # The results have one row for each element of this shape.
    shape: tuple[int, ...]

    @property
    def spec(self) -> shards.Spec:
        return shards.spec_of(self.batch)[: len(self.shape)]


def feature(
    table: ArrayLike, ids: Integers, lengths: Integers, weights: ArrayLike | None, pooling: str
) -> Asked:
    is_mean = check.option("pooling", pooling, ("sum", "mean")) == "mean"
    table, ids = checked_table(table), integers("ids", ids)
    weights = None if weights is None else _weights(weights, ids, table)
    if lengths is None:
        if ids.ndim == 0:
            raise ValueError(
                "Without `lengths`, `ids` must have the shape [..., slots], but is 0-d."
            )
        batch, shape = ids, ids.shape[:-1]
        if ids.size != 0:
            return Asked(table, checked_ids(ids, table), None, weights, is_mean, batch, shape)
        lengths = np.zeros(shape, np.int32).ravel()
    else:
        lengths = integers("lengths", lengths)
        if ids.ndim != 1 or lengths.ndim != 1:
            raise ValueError(
                f"`ids` and `lengths` must both be flat, but have shapes {ids.shape} and {lengths.shape}."
            )
        batch, shape = lengths, lengths.shape
    lengths, used = _lengths(lengths, ids.size)
    weights = None if ids.size == 0 else weights
    return Asked(table, checked_ids(ids, table, used), lengths, weights, is_mean, batch, shape)


def by_name(name: str, values: Any, features: Container[Any] | None = None) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"`{name}` must be a dictionary, but is of type {type(values).__name__}.")
    if unknown := [key for key in values if features is not None and key not in features]:
        raise ValueError(f"`{name}` has {unknown[0]!r}, but `ids` has no such feature.")
    return values


def _lengths(lengths: Integers, positions: int) -> tuple[jax.Array, int]:
    """Returns the lengths as int32, and the number of ids that are known to be in a bag.

    That number is 0 if the lengths are traced, since their values cannot be read.
    """
    if lengths.size == 0:
        return jnp.zeros(1, jnp.int32), 0
    if not _is_concrete(lengths):
        if lengths.dtype != jnp.int32:
            least = None if lengths.dtype.kind == "u" else -LIMIT
            lengths = jnp.clip(lengths, least, LIMIT).astype(jnp.int32)
        return lengths, 0
    lengths = np.asarray(lengths)
    if lengths.min() < 0:
        raise ValueError(NEGATIVE_LENGTH.format(lengths.min()))
    if (total := int(lengths.sum(dtype=np.float64))) > positions:
        raise ValueError(LENGTHS_PAST_IDS.format(total, positions))
    return jnp.asarray(lengths.astype(np.int32)), total


def checked_table(table: ArrayLike) -> jax.Array:
    table = table if isinstance(table, jax.Array) else jnp.asarray(table)
    if not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(f"`table` must be floating-point, but is {table.dtype}.")
    if table.ndim == 0 or table.size == 0 or len(table) > LIMIT:
        raise ValueError(
            f"`table` must have from 1 to {LIMIT} rows, none of them empty, but has the shape {table.shape}."
        )
    return table


def integers(name: str, values: Integers) -> Integers:
    """Keeps a NumPy array as it is, since JAX might cut it to 32 bits before it is checked."""
    if not isinstance(values, jax.Array):
        values = (
            jnp.asarray(values)
            if any(map(_is_traced, jax.tree.leaves(values)))
            else np.asarray(values)
        )
    if values.size != 0 and not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be integers, but is {values.dtype}.")
    if isinstance(values.size, int) and values.size > LIMIT:
        raise ValueError(f"`{name}` has {values.size} elements, but the limit is {LIMIT}.")
    return values.astype(np.int32) if values.size == 0 or values.dtype.itemsize < 4 else values


def checked_ids(ids: Integers, table: jax.Array, used: int | None = None) -> jax.Array:
    """Refuses concrete ids past the table. Pads an empty batch to the one id that kernels need."""
    if ids.size == 0:
        return jnp.full(1, -1, jnp.int32)
    if _is_concrete(ids):
        if (largest := np.asarray(ids).ravel()[:used].max(initial=0)) >= len(table):
            raise ValueError(ID_PAST_TABLE.format(largest, len(table)))
        if isinstance(ids, np.ndarray):
            ids = np.clip(ids, None if ids.dtype.kind == "u" else -1, LIMIT).astype(np.int32)
    return ids if isinstance(ids, jax.Array) else jnp.asarray(ids)


def _weights(weights: ArrayLike, ids: Integers, table: jax.Array) -> jax.Array:
    weights = jnp.asarray(weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"`weights` must have the shape of `ids`, {ids.shape}, but has {weights.shape}."
        )
    if jnp.iscomplexobj(weights):
        raise TypeError(f"`weights` must be real, but is {weights.dtype}.")
    return weights.astype(real_dtype(arithmetic_dtype([table.dtype])))


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_concrete(array: Shaped) -> bool:
    return not _is_traced(array) and getattr(array, "is_fully_addressable", True)
