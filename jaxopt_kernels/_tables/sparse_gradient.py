"""A table's gradient: a real dense array, noted with the rows that it is made of."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._tables.bag_operation import BagOperation
from jaxopt_kernels._xla import notes, primitive, shards
from jaxopt_kernels._xla.operation import Run
from jaxopt_kernels.reference import bags as reference
from jaxopt_kernels.reference.bags import Bags
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype

CAUSES_OF_DENSE_GRADIENTS = (
    "The usual causes: the table is also used outside a lookup, as by a tied output layer; "
    "`optax.clip_by_global_norm` or another Optax transformation comes first (use "
    "`jk.clip_by_global_norm`); the table is looked up twice, in an inner `jit` or `remat`, or by "
    "`nn.Embed` (use `jk.value_and_grad`); `MultiSteps` has no `sparse_rows` for it; or the gradient "
    "and the update are not in one jitted function"
)
ALSO_BUILT_DENSE = (
    "the optimizer takes the gradient's rows, but the step also builds the dense gradient for another "
    "reader; if that is a norm, use `jk.global_norm`, which takes the rows too"
)


class DenseGradientWarning(UserWarning):
    """A sparse optimizer got a dense gradient. The result is the same, but the step is slow.

    >>> import warnings
    >>> tx, table = jk.sparse_adagrad(0.1), jnp.ones((4, 2))
    >>> with warnings.catch_warnings(action="error", category=jk.DenseGradientWarning):
    ...     tx.update(table, tx.init(table), table)  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    DenseGradientWarning: The result is the same, but the gradient of the only leaf is dense
    """


@dataclasses.dataclass(frozen=True)
class Scatter(BagOperation):
    """Operands: the `Bags`, then a row of values for each bag. Result: the dense gradient.

    It has no kernel. It is an operation so that `value_and_grad` can find it in a jaxpr.
    """

    table: ArrayType

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [shards.as_table(operands[-1], self.table).update(dtype=self.table.dtype)]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        bags, (values,) = self.split(operands)
        entries = reference.entries(bags, self.table_rows)
        return [reference.scatter(values, entries, self.table_rows).astype(self.table.dtype)]

    def splits(self, *types: ArrayType) -> bool:
        rows = shards.as_rows(self.table, 1)
        return super().splits(*types) and shards.spec_of(types[-1]) == shards.spec_of(rows)

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        bags, (values,) = self.split(operands)
        operation, own = self.own_part(self.table, bags)
        return run(operation, *own, values)


def table_gradient(
    bags: Bags, values: jax.Array, table: ArrayType, readers: tuple[jax.Array, ...] = ()
) -> jax.Array:
    operation = Scatter("reference", table.shape[0], bags.weights is not None, table)
    (dense,) = primitive.run(operation, *shards.vary_alike([*present(bags), values]))
    return notes.attach(dense, notes.Sparse(bags, values, readers))


def unrounded(gradient: jax.Array) -> jax.Array:
    """A sparse float16 gradient in float32, where the sum of an id's rows cannot overflow."""
    note = notes.read(gradient, notes.Sparse)
    if note is None or gradient.dtype != jnp.float16:
        return gradient
    table = jax.typeof(gradient).update(dtype=jnp.float32)
    return table_gradient(note.bags, note.values, table, note.readers)


def even_bags(ids: jax.Array, slots: int, weights: jax.Array | None = None) -> Bags:
    """The ids, in order, as bags of `slots` each."""
    ids = shards.replicated(ids)
    starts = jnp.arange(ids.size // slots, dtype=jnp.int32) * slots
    return Bags(ids.ravel(), starts, starts + slots, None if weights is None else weights.ravel())


def joined(parts: Sequence[notes.Sparse], table_rows: int) -> tuple[Bags, jax.Array]:
    """The bags and values of the sum of several sparse gradients."""
    if len(parts) == 1:
        return parts[0].bags, parts[0].values
    values = jnp.concatenate([part.values for part in parts])
    same_ids = len({part.bags.ids.dtype for part in parts}) == 1
    weighted = any(part.bags.weights is not None for part in parts)
    shift, shifted = 0, []
    for ids, starts, ends, weights in (part.bags for part in parts):
        if not same_ids:
            rows = reference.rows_of(ids, table_rows)
            ids = jnp.where(rows < table_rows, rows, -1)
        if weighted and weights is None:
            weights = jnp.ones(ids.shape, real_dtype(arithmetic_dtype([values.dtype])))
        shifted.append(Bags(ids, starts + shift, ends + shift, weights))
        shift += ids.size
    return jax.tree.map(lambda *columns: jnp.concatenate(columns), *shifted), values
