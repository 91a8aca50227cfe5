"""Lookups in embedding tables, whose gradients the sparse optimizers take as rows.

A table's rows are its axis 0. A negative id is padding: it reads zeros and gets no gradient. An id
past the table is an error if it is concrete. In a compiled step it is skipped like padding; the
CPU kernels say so once on standard error, and `checkify` turns it into an error.
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import Integers, Shaped
from jaxopt_kernels._tables.bag_operation import (
    ID_PAST_TABLE,
    LENGTHS_PAST_IDS,
    NEGATIVE_LENGTH,
)
from jaxopt_kernels._tables.lookup import BagEnds, BagSums
from jaxopt_kernels._tables.sparse_gradient import even_bags, table_gradient
from jaxopt_kernels._xla import primitive, shards
from jaxopt_kernels._xla.operation import BACKENDS, KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels.reference.bags import Bags, per_row
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype

# Rows and positions are int32 in the kernels, and one value is kept for padding.
_LIMIT = 2**31 - 2


def embedding_lookup(table: jax.Array, ids: Integers, *, backend: Backend = "auto") -> jax.Array:
    """The rows for ids of any shape, as an array of shape `ids.shape + table.shape[1:]`.

    Args:
        table: The embeddings, with a row for each id along axis 0.
        ids: Integers. A negative one is padding, and reads zeros.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> print(jk.embedding_lookup(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, -1])))
    [[3. 4.]
     [0. 0.]]
    """
    table, ids = _table(table), _integers("ids", ids)
    flat = _checked_ids(shards.replicated(ids).ravel(), table)
    sums, _ = _sums(table, even_bags(flat, 1), backend)
    return _as_batch(sums[: ids.size], table, ids, ids.ndim)


def embedding_bag(
    table: jax.Array,
    ids: Integers,
    lengths: Integers = None,
    *,
    weights: ArrayLike | None = None,
    pooling: Literal["sum", "mean"] = "sum",
    backend: Backend = "auto",
) -> jax.Array:
    """The sum or mean of the rows in each bag, accumulated in float32.

    Args:
        table: The embeddings, with a row for each id along axis 0.
        ids: With `lengths`, the ids of all bags end to end. Without, an array of shape
            `[..., slots]`, padded with negative ids.
        lengths: The number of ids in each bag. They may leave ids over at the end.
        weights: Multiplies each id's row. It has the shape of `ids`, and can be differentiated.
        pooling: "sum" or "mean". A mean is over the ids that are not padding, and is zero for an
            empty bag.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> print(jk.embedding_bag(table, jnp.array([0, 1, 2]), jnp.array([2, 0, 1])).ravel())
    [3. 0. 4.]
    >>> print(jk.embedding_bag(table, jnp.array([[0, 1], [2, -1]]), pooling="mean").ravel())
    [1.5 4. ]
    """
    check.option("pooling", pooling, ("sum", "mean"))
    table, ids = _table(table), _integers("ids", ids)
    batch, ids = ids, shards.replicated(ids)
    if weights is not None:
        weights = shards.replicated(_weights(weights, ids, table))
    if lengths is None:
        if ids.ndim == 0:
            raise ValueError(
                "Without `lengths`, `ids` must have the shape [..., slots], but is 0-d."
            )
        shape = ids.shape[:-1]
        if ids.size == 0:
            bags = _ragged(table, ids.ravel(), np.zeros(shape, np.int32).ravel(), weights, backend)
        else:
            bags = even_bags(_checked_ids(ids, table), ids.shape[-1], weights)
    else:
        lengths = _integers("lengths", lengths)
        if ids.ndim != 1 or lengths.ndim != 1:
            raise ValueError(
                f"`ids` and `lengths` must both be flat, but have shapes {ids.shape} and {lengths.shape}."
            )
        batch, shape = lengths, lengths.shape
        bags = _ragged(table, ids, shards.replicated(lengths), weights, backend)

    sums, members = _sums(table, bags, backend)
    if pooling == "mean":
        sums /= per_row(jnp.maximum(members, 1), sums).astype(sums.dtype)
    count = int(np.prod(shape)) if 0 in shape else len(sums)
    return _as_batch(sums[:count], table, batch, len(shape))


def sparse_gradient(table: jax.Array, ids: Integers, values: ArrayLike) -> jax.Array:
    """The gradient of `table` that is zero but for `values`, added at the rows `ids`.

    The result is a real array of the table's shape and dtype. Under `jit`, a sparse optimizer takes
    the rows instead, and the array is never made.

    Args:
        table: The table, of which only the shape, dtype and sharding are read.
        ids: Integers of any shape. They may repeat, and a negative one is padding.
        values: A row for each id.

    >>> print(jk.sparse_gradient(jnp.ones(3), jnp.array([2, 0, 2]), jnp.array([1.0, 2.0, 3.0])))
    [2. 0. 4.]
    """
    table, ids, values = _table(table), _integers("ids", ids), jnp.asarray(values)
    if values.shape != (shape := (*ids.shape, *table.shape[1:])):
        raise ValueError(
            f"`values` must have the shape {shape}, a row for each id, but has {values.shape}."
        )
    if jnp.iscomplexobj(values) and not jnp.iscomplexobj(table):
        raise TypeError("`values` is complex, but `table` is real.")
    if values.dtype not in KERNEL_DTYPES:
        values = values.astype(arithmetic_dtype([table.dtype]))
    flat = _checked_ids(shards.replicated(ids).ravel(), table)
    values = shards.resharded(values, ((),) * ids.ndim + shards.spec_of(table)[1:], table)
    rows = (flat.size, *table.shape[1:])
    values = values.reshape(rows) if ids.size != 0 else jnp.zeros(rows, values.dtype)
    return table_gradient(even_bags(flat, 1), values, jax.typeof(table))


def padded_rows(rows: int, devices: int) -> int:
    """The fewest rows, and at least `rows`, that divide evenly among the devices.

    Give a table this many. The rows that no id names are never read or stepped.

    Args:
        rows: The rows that the table needs.
        devices: How many share it. For a checkpoint to fit several meshes, pass a multiple of all
            their sizes.

    >>> jk.padded_rows(671, 8)
    672
    """
    return -(-check.count("rows", rows) // check.count("devices", devices)) * devices


def _as_batch(rows: jax.Array, table: jax.Array, ids: Integers, rank: int) -> jax.Array:
    """The rows, shaped and sharded as the first `rank` axes of the ids are."""
    rows = rows.astype(table.dtype).reshape(*ids.shape[:rank], *table.shape[1:])
    return shards.resharded(rows, shards.spec_of(ids)[:rank] + shards.spec_of(table)[1:], ids)


def _sums(table: jax.Array, bags: Bags, backend: Backend) -> tuple[jax.Array, jax.Array]:
    check.option("backend", backend, BACKENDS)
    if table.dtype not in KERNEL_DTYPES:
        require_reference(backend, f"the table is {table.dtype}, which has no kernel")
        backend = "reference"
    operation = BagSums(backend, len(table), bags.weights is not None)
    sums, members = primitive.run(operation, *shards.vary_alike([*present(bags), table]))
    return sums, members


def _ragged(
    table: jax.Array, ids: Integers, lengths: Integers, weights: jax.Array | None, backend: Backend
) -> Bags:
    if _is_concrete(lengths):
        lengths = np.asarray(lengths)
        if lengths.size and lengths.min() < 0:
            raise ValueError(NEGATIVE_LENGTH.format(lengths.min()))
        if (total := int(lengths.sum(dtype=np.float64))) > ids.size:
            raise ValueError(LENGTHS_PAST_IDS.format(total, ids.size))
        lengths, used = lengths.astype(np.int32), total
    else:
        if lengths.dtype != jnp.int32:
            lengths = jnp.clip(
                lengths, None if lengths.dtype.kind == "u" else -_LIMIT, _LIMIT
            ).astype(jnp.int32)
        used = 0  # With traced lengths, no id is known to be in a bag, so none is checked.
    if lengths.size == 0:
        lengths = np.zeros(1, np.int32)
    (ends,) = primitive.run(BagEnds(backend, ids.size), jnp.asarray(lengths))
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    if weights is not None and ids.size == 0:
        weights = None
    return Bags(_checked_ids(ids, table, used), starts, ends, weights)


def _table(table: ArrayLike) -> jax.Array:
    table = table if isinstance(table, jax.Array) else jnp.asarray(table)
    if not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(f"`table` must be floating-point, but is {table.dtype}.")
    if table.ndim == 0 or table.size == 0 or len(table) > _LIMIT:
        raise ValueError(
            f"`table` must have from 1 to {_LIMIT} rows, none of them empty, but has the shape {table.shape}."
        )
    return table


def _integers(name: str, values: Integers) -> Integers:
    """Keeps a NumPy array as it is, since JAX might cut it to 32 bits before it is checked."""
    if not isinstance(values, jax.Array):
        values = (
            jnp.asarray(values)
            if any(map(_is_traced, jax.tree.leaves(values)))
            else np.asarray(values)
        )
    if values.size != 0 and not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be integers, but is {values.dtype}.")
    if isinstance(values.size, int) and values.size > _LIMIT:
        raise ValueError(f"`{name}` has {values.size} elements, but the limit is {_LIMIT}.")
    return values.astype(np.int32) if values.size == 0 or values.dtype.itemsize < 4 else values


def _checked_ids(ids: Integers, table: jax.Array, used: int | None = None) -> jax.Array:
    """Refuses concrete ids past the table. An empty batch gets one id of padding, for the kernels."""
    if ids.size == 0:
        return jnp.full(1, -1, jnp.int32)
    if _is_concrete(ids):
        if (largest := np.asarray(ids).ravel()[:used].max(initial=0)) >= len(table):
            raise ValueError(ID_PAST_TABLE.format(largest, len(table)))
        if isinstance(ids, np.ndarray):
            ids = np.clip(ids, None if ids.dtype.kind == "u" else -1, _LIMIT).astype(np.int32)
    return jnp.asarray(ids)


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
