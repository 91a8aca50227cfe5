"""A table's gradient: a real dense array, noted with the rows that it is made of."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._tables.bag_operation import TableOperation, own_part
from jaxopt_kernels._xla import notes, shards
from jaxopt_kernels._xla.operation import Run
from jaxopt_kernels.reference.features import Feature, Gradient, Shape, entries, feature_rows

CAUSES_OF_DENSE_GRADIENTS = (
    "The usual causes: the table is also used outside a lookup, as by a tied output layer; "
    "`optax.clip_by_global_norm` or another Optax transformation comes first (use "
    "`jk.clip_by_global_norm`); the table is looked up in two calls, in an inner `jit` or `remat`, or by "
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


@dataclasses.dataclass(frozen=True, repr=False)
class Scatter(TableOperation):
    """Operands: a table's features, then the values of their bags. Result: the dense gradient.

    It has no kernel. It is an operation so that `value_and_grad` can find it in a jaxpr.
    """

    table: ArrayType

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [shards.as_table(operands[-1], self.table).update(dtype=self.table.dtype)]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        features, values = self.tree(operands)
        whole = Gradient(self.table.shape, values, entries(features)).whole()
        return [whole.astype(self.table.dtype)]

    def splits(self, *types: ArrayType) -> bool:
        columns = sum(shards.spec_of(self.table)[1:], ())
        is_alike = shards.spec_of(types[-1]) == ((), *shards.spec_of(self.table)[1:])
        fits = is_alike if columns else not shards.axes_of(types[-1])
        return fits and self.has_whole_features(types)

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        features, values = self.tree(operands)
        local = dataclasses.replace(self, table=shards.local_type(self.table))
        return run(*local.on(([own_part(feature, self.table) for feature in features], values)))


def table_gradient(
    features: Sequence[Feature],
    values: jax.Array,
    table: ArrayType,
    readers: tuple[jax.Array, ...] = (),
) -> jax.Array:
    (dense,) = Scatter.run("reference", shards.varied_alike((tuple(features), values)), table)
    return notes.attach(dense, notes.Sparse(tuple(features), values, readers))


def unrounded(gradient: jax.Array) -> jax.Array:
    """A sparse float16 gradient in float32, where the sum of an id's rows cannot overflow."""
    note = notes.read(gradient, notes.Sparse)
    if note is None or gradient.dtype != jnp.float16:
        return gradient
    table = jax.typeof(gradient).update(dtype=jnp.float32)
    return table_gradient(note.features, note.values, table, note.readers)


def each_alone(ids: jax.Array, table_rows: int) -> tuple[Feature]:
    """The ids, in order, as one feature with a bag for each."""
    return (Feature(table_rows, shards.replicated(ids).reshape(-1, 1)),)


def joined(parts: Sequence[notes.Sparse], row: Shape) -> tuple[tuple[Feature, ...], jax.Array]:
    """The features and values of the sum of a table's sparse gradients."""
    pairs = [(feature, part.values) for part in parts for feature in part.features]
    if all(part.values is parts[0].values for part in parts):
        return tuple(feature for feature, _ in pairs), parts[0].values
    firsts = itertools.accumulate((feature.count for feature, _ in pairs), initial=0)
    features = (
        dataclasses.replace(feature, first=first, step=1)
        for (feature, _), first in zip(pairs, firsts, strict=False)
    )
    return tuple(features), jnp.concatenate(
        [feature_rows(values, feature, row) for feature, values in pairs]
    )
