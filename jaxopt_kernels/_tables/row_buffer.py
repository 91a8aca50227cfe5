"""Accumulates a table's sparse gradients by appending their rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.states import AccumulatedRows
from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._tables.sparse_gradient import (
    CAUSES_OF_DENSE_GRADIENTS,
    each_alone,
    table_gradient,
)
from jaxopt_kernels._xla import notes, shards
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, widened
from jaxopt_kernels.reference.features import Gradient, entries


def empty(table: jax.Array, capacity: int, dtype: np.dtype) -> AccumulatedRows:
    return AccumulatedRows(
        shards.full_along(table, (capacity,), -1, jnp.int32, skip=1),
        shards.full_along(table, (capacity, *table.shape[1:]), 0, dtype, skip=1),
    )


def appended(
    buffer: AccumulatedRows,
    gradient: jax.Array,
    name: str,
    part: jax.Array,
    parts: int,
    skip: jax.Array,
) -> AccumulatedRows:
    """Writes the gradient's rows into the buffer, unless `skip` is set.

    The buffer is divided into `parts` equal sections, one for each micro-step. The rows go into
    section number `part`.
    """
    room = len(buffer.ids) // parts
    product = notes.as_product(gradient)
    note = notes.read(product.values, notes.Sparse)
    count = sum(feature.ids.size for feature in note.features) if note else len(gradient)
    if count > room:
        problem = (
            f"`sparse_rows` is {len(buffer.ids)} for {name}, but {parts} micro-steps of {count} "
            f"rows each need {parts * count}"
        )
        dense = f", since its gradient is dense. {CAUSES_OF_DENSE_GRADIENTS}"
        raise ValueError(f"{problem}{'' if note else dense}.")

    if note:
        terms, (ids, sources, weights) = Gradient(
            gradient.shape, note.values, entries(note.features)
        ).terms()
        ids = jnp.where(ids < len(gradient), ids, -1)
        values = bags.weighted(terms[sources], weights)
    else:
        ids, values = jnp.arange(count, dtype=jnp.int32), widened(shards.whole_rows(product.values))

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        before = jax.lax.dynamic_slice_in_dim(old, part * room, count)
        new = jnp.where(skip, before, new.astype(old.dtype))
        return jax.lax.dynamic_update_slice_in_dim(old, new, part * room, 0)

    return AccumulatedRows(
        written(buffer.ids, ids), written(buffer.values, values * product.factor)
    )


def merged(
    buffer: AccumulatedRows, like: jax.Array, dtype: np.dtype, factor: float, idle: jax.Array
) -> jax.Array:
    """The gradient of all micro-steps in the buffer, in `dtype`.

    While `idle` is set the optimizer does not step, so all ids become padding and none is sorted.
    """
    note = notes.read(notes.as_product(like).values, notes.Sparse)
    rows = each_alone(jnp.where(idle, -1, buffer.ids), len(like))
    table = jax.typeof(like).update(dtype=arithmetic_dtype([dtype]))
    total = table_gradient(rows, buffer.values, table, note.readers if note else ())
    return notes.attach((total * factor).astype(dtype), notes.Product(total, factor))


def as_buffer(total: Tree) -> Tree:
    """`nnx.Optimizer` turns a named tuple inside a variable into a mapping of its fields."""
    is_buffer = isinstance(total, Mapping) and set(total) == set(AccumulatedRows._fields)
    return AccumulatedRows(**total) if is_buffer else total
