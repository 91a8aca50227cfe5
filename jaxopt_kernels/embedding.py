"""Lookups in embedding tables, whose gradients the sparse optimizers take as rows.

A table's rows are its axis 0. A negative id is padding: it reads zeros and gets no gradient. An id
past the table is an error if it is concrete. In a compiled step it is skipped like padding; the
CPU kernels say so once on standard error, and `checkify` turns it into an error.
"""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Integers
from jaxopt_kernels._tables import checking
from jaxopt_kernels._tables import pooling as pooled
from jaxopt_kernels._tables.sparse_gradient import each_alone, table_gradient
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend
from jaxopt_kernels.reference.dtypes import arithmetic_dtype

Pooling = Literal["sum", "mean"]
Name = TypeVar("Name", bound=Hashable)


def embedding_lookup(table: jax.Array, ids: Integers, *, backend: Backend = "auto") -> jax.Array:
    """Looks up the row of each id, giving an array of shape `ids.shape + table.shape[1:]`.

    Args:
        table: The embeddings, with a row for each id along axis 0.
        ids: Integers. A negative one is padding, and reads zeros.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> print(jk.embedding_lookup(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, -1])))
    [[3. 4.]
     [0. 0.]]
    """
    return embedding_bag(table, checking.integers("ids", ids)[..., None], backend=backend)


def embedding_bag(
    table: jax.Array,
    ids: Integers,
    lengths: Integers = None,
    *,
    weights: ArrayLike | None = None,
    pooling: Pooling = "sum",
    backend: Backend = "auto",
) -> jax.Array:
    """Computes the sum or mean of the rows in each bag of ids, accumulated in float32.

    Args:
        table: The embeddings, with a row for each id along axis 0.
        ids: With `lengths`, the ids of all bags end to end. Without, an array of shape
            `[..., slots]`, padded with negative ids.
        lengths: The number of ids in each bag. Any ids after the last bag are ignored.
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
    return pooled.each([checking.feature(table, ids, lengths, weights, pooling)], backend)[0]


def embedding_bags(
    tables: Mapping[Any, jax.Array],
    ids: Mapping[Name, Integers],
    lengths: Mapping[Name, Integers] | None = None,
    *,
    weights: Mapping[Name, ArrayLike | None] | None = None,
    pooling: Pooling | Mapping[Name, Pooling] = "sum",
    table_of: Mapping[Name, Any] | None = None,
    concatenate: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Runs `embedding_bag` for many features in one call, with bit-identical results.

    Features may share a table, whose gradient stays sparse under `jax.grad`.

    Args:
        tables: The tables by name, of any sizes, widths and dtypes.
        ids: The ids of each feature, by its name, in a form that `embedding_bag` takes.
        lengths: The bag lengths, by name, of the features whose bags are ragged.
        weights: The weights, by name, of the features that have weights.
        pooling: "sum" or "mean"; or one of those by feature, with "sum" for any that is missing.
        table_of: Maps a feature's name to its table's name. By default a feature reads the table
            with the same name.
        concatenate: Whether to give one array of all features side by side, in the order of their
            sorted names. Otherwise the result is a dictionary of them.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tables = {"item": jnp.array([[1.0], [2.0]]), "user": jnp.array([[10.0, 20.0]])}
    >>> ids = {"item": jnp.array([[1]]), "seen": jnp.array([[0, 1]]), "user": jnp.array([[0]])}
    >>> print(jk.embedding_bags(tables, ids, table_of={"seen": "item"}, concatenate=True))
    [[ 2.  3. 10. 20.]]
    """
    if not checking.by_name("ids", ids):
        raise ValueError("`ids` has no features.")
    checking.by_name("tables", tables)
    if not isinstance(pooling, Mapping):
        pooling = dict.fromkeys(ids, pooling)
    given = {"lengths": lengths, "weights": weights, "pooling": pooling, "table_of": table_of}
    by_argument = {
        key: checking.by_name(key, {} if x is None else x, ids) for key, x in given.items()
    }
    names, asked = sorted(ids), []  # type: ignore[type-var]
    for name in names:
        if (table := by_argument["table_of"].get(name, name)) not in tables:
            raise ValueError(
                f"The feature {name!r} reads the table {table!r}, which is not in `tables`. Name "
                "its table in `table_of`."
            )
        arrays = (
            tables[table],
            ids[name],
            by_argument["lengths"].get(name),
            by_argument["weights"].get(name),
        )
        try:
            asked.append(checking.feature(*arrays, by_argument["pooling"].get(name, "sum")))
        except (TypeError, ValueError) as error:
            error.args = (f"In the feature {name!r}: {error}",)
            raise
        if concatenate and asked[-1].shape != asked[0].shape:
            raise ValueError(
                f"To be concatenated, all features need the same bags, but {names[0]!r} has the "
                f"shape {asked[0].shape}, and {name!r} has {asked[-1].shape}."
            )
    if concatenate:
        return pooled.concatenated(asked, backend)
    return dict(zip(names, pooled.each(asked, backend), strict=True))


def sparse_gradient(table: jax.Array, ids: Integers, values: ArrayLike) -> jax.Array:
    """Builds a gradient for `table` that is zero except for `values`, added at the rows `ids`.

    The result is a real array of the table's shape and dtype. Under `jit`, a sparse optimizer takes
    the rows instead, and the array is never made.

    Args:
        table: The table, of which only the shape, dtype and sharding are read.
        ids: Integers of any shape. They may repeat, and a negative one is padding.
        values: A row for each id.

    >>> print(jk.sparse_gradient(jnp.ones(3), jnp.array([2, 0, 2]), jnp.array([1.0, 2.0, 3.0])))
    [2. 0. 4.]
    """
    table, ids, values = (
        checking.checked_table(table),
        checking.integers("ids", ids),
        jnp.asarray(values),
    )
    if values.shape != (shape := (*ids.shape, *table.shape[1:])):
        raise ValueError(
            f"`values` must have the shape {shape}, a row for each id, but has {values.shape}."
        )
    if jnp.iscomplexobj(values) and not jnp.iscomplexobj(table):
        raise TypeError("`values` is complex, but `table` is real.")
    if values.dtype not in KERNEL_DTYPES:
        values = values.astype(arithmetic_dtype([table.dtype]))
    flat = checking.checked_ids(shards.replicated(ids).ravel(), table)
    values = shards.resharded(values, ((),) * ids.ndim + shards.spec_of(table)[1:], table)
    rows = (flat.size, *table.shape[1:])
    values = values.reshape(rows) if ids.size != 0 else jnp.zeros(rows, values.dtype)
    return table_gradient(each_alone(flat, len(table)), values, jax.typeof(table))


def padded_rows(rows: int, devices: int) -> int:
    """Rounds a number of rows up so that it divides evenly among the devices.

    Give the table that many rows. The extra rows, which no id names, are never read or stepped.

    Args:
        rows: The rows that the table needs.
        devices: The number of devices that share the table. For a checkpoint to fit several meshes,
            pass a multiple of all their sizes.

    >>> jk.padded_rows(671, 8)
    672
    """
    return -(-check.count("rows", rows) // check.count("devices", devices)) * devices
