"""Evaluates a gradient's jaxpr, and finds the results that are zero except in a few rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._tables.sparse_gradient import Scatter, each_alone
from jaxopt_kernels._xla import jaxprs, notes, shards
from jaxopt_kernels.reference.bags import rows_of


class Value(NamedTuple):
    array: Shaped
    # The sparse gradients whose sum is the array, or None if it is not known to be such a sum. An
    # empty tuple means that the array is all zeros.
    parts: tuple[notes.Sparse, ...] | None = None


def evaluate(body: jaxprs.Body, inputs: Sequence[Value] = ()) -> list[Value]:
    return jaxprs.walk(body, inputs, lambda _, constant: Value(constant), _applied)


def _applied(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    arrays, body = [x.array for x in operands], jaxprs.body_of(eqn)
    with jaxprs.context_of(eqn):
        if body is None or not (_scatters(body.jaxpr) or any(x.parts for x in operands)):
            return [Value(array, _parts_of(eqn, operands)) for array in jaxprs.bind(eqn, arrays)]
        pairs = zip(jaxprs.operands_to_inline(eqn, arrays), operands, strict=True)
        return evaluate(body, [Value(array, x.parts) for array, x in pairs])


def _scatters(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name in ("scatter-add", "dynamic_update_slice")
        or isinstance(eqn.params.get("operation"), Scatter)
        or ((body := jaxprs.body_of(eqn)) is not None and _scatters(body.jaxpr))
        for eqn in jaxpr.eqns
    )


def _parts_of(eqn: JaxprEqn, operands: list[Value]) -> tuple[notes.Sparse, ...] | None:
    if isinstance(operation := eqn.params.get("operation"), Scatter):
        return (notes.Sparse(*operation.tree(jnp.asarray(x.array) for x in operands)),)
    match eqn.primitive.name, operands:
        case "broadcast_in_dim", [Value(fill)] if isinstance(eqn.invars[0], Literal):
            return () if jnp.ndim(fill) == 0 and fill == 0 else None
        case "convert_element_type", [Value(array, tuple(parts))]:
            return parts if _keeps_rows(array, parts, eqn.params["new_dtype"]) else None
        case "reshard", [Value(_, tuple(parts))]:
            return tuple(_resharded(part, eqn.outvars[0].aval) for part in parts)
        case "sharding_constraint", [
            Value(_, tuple(parts))
        ]:  # As Flax adds for a table's axis names.
            return parts
        case "add_any", [Value(_, tuple(first)), Value(_, tuple(second))]:
            return first + second
        case "scatter-add", [Value(table, tuple(earlier)), Value(indices), Value(updates)]:
            rows = _scattered_rows(eqn, table, jnp.asarray(indices), jnp.asarray(updates))
            return None if rows is None else (*earlier, rows)
        case "dynamic_update_slice", [Value(table, ()), Value(row), Value(index), *_]:
            # The gradient of `table[i]`, for one traced i.
            if table.size != 0 and row.shape == (1, *table.shape[1:]):
                return (_rows(table, jnp.reshape(index, 1), row, clips=True),)
    return None


def _resharded(part: notes.Sparse, table: ArrayType) -> notes.Sparse:
    """Moves the rows to their table's mesh, whose axis types Flax changes around its own lookup."""
    whole = table.sharding.update(spec=jax.P())
    is_alike = part.values.shape[1:] == table.shape[1:]
    values = jax.reshard(part.values, shards.as_rows(table, 1).sharding if is_alike else whole)
    return notes.Sparse(jax.reshard(part.features, whole), values)


def _keeps_rows(array: Shaped, parts: Sequence[notes.Sparse], dtype: np.dtype) -> bool:
    """Whether the rows still describe a cast of their sum.

    One cast to a narrower dtype only rounds the gradient on its way to a narrow table. A cast back
    shows that the program wants that rounding, which the rows have not had.
    """
    is_exact = all(part.values.dtype.itemsize <= array.dtype.itemsize for part in parts)
    return is_exact and all(jnp.issubdtype(x, jnp.floating) for x in (array.dtype, dtype))


def _scattered_rows(
    eqn: JaxprEqn, table: jax.Array, indices: jax.Array, updates: jax.Array
) -> notes.Sparse | None:
    """The rows that a scatter adds, as a sparse gradient, or None if it does not add whole rows.

    The gradients of `jnp.take` and `table[ids]` index axis 0 alone. That of `table[i]` under `vmap`
    has a window of one row, and a start for each axis.
    """
    batch, numbers = indices.ndim - 1, eqn.params["dimension_numbers"]
    window, axes = tuple(range(batch, updates.ndim)), tuple(range(table.ndim))
    clips = eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
    forms = [(jax.lax.ScatterDimensionNumbers(window, (0,), (0,)), table.shape[1:])]
    # A window as wide as the table can start only at 0 along the other axes, if starts are clipped.
    for started in ((0,), axes) if clips else ((0,),):
        forms.append((jax.lax.ScatterDimensionNumbers(window, (), started), (1, *table.shape[1:])))
    if (numbers, updates.shape[batch:]) not in forms or updates.size == 0 or table.size == 0:
        return None
    updates = updates.reshape(*updates.shape[:batch], *table.shape[1:])
    return _rows(table, shards.replicated(indices)[..., 0], updates, clips)


def _rows(table: jax.Array, ids: jax.Array, updates: jax.Array, clips: bool) -> notes.Sparse:
    updates = shards.resharded(updates, ((),) * ids.ndim + shards.spec_of(table)[1:])
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    # JAX silently drops an index that is out of range. Here it becomes padding, which is dropped
    # silently too.
    rows = rows_of(jnp.clip(ids, 0, len(table) - 1) if clips else ids, len(table))
    values = updates.reshape(ids.size, *table.shape[1:])
    return notes.Sparse(each_alone(jnp.where(rows < len(table), rows, -1), len(table)), values)
