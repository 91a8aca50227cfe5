"""Sorts the ids of a sparse gradient, and takes the norm of its merged rows."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.global_norm import GlobalNorm, norm_scratch
from jaxopt_kernels._tables.bag_operation import BagOperation
from jaxopt_kernels._xla import primitive, shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend, Lowering, Operation
from jaxopt_kernels.reference import bags
from jaxopt_kernels.reference.bags import Bags, SortedRows
from jaxopt_kernels.reference.norm import global_norm

_SEGMENT = 128  # As kSegment in cpp/core/sparse.h.


def segment_scratch(values: jax.Array, gradient: SortedRows) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        (gradient.rows.size // _SEGMENT + 1, *values.shape[1:]), jnp.float32
    )


class Sort(BagOperation):
    """Operands: the `Bags`. Results: the `SortedRows`."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        indices = operands[0].update(dtype=jnp.int32)
        return [indices, indices, *operands[3:]]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return present(bags.sort(Bags(*operands), self.table_rows))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if lowering.platform == "cuda":
            return self._on_cuda(lowering, Bags(*operands))
        return lowering.call("sort_rows", self.result_types(*map(jax.typeof, operands)))(
            *operands, weighted=self.weighted, table_rows=self.table_rows
        )

    def _on_cuda(self, lowering: Lowering, unsorted: Bags) -> list[jax.Array]:
        """XLA sorts. It has a fast radix sort for one key and one value, but not for two values."""
        *arrays, weights = unsorted
        types = self.result_types(*map(jax.typeof, arrays))
        rows, sources = lowering.call("bag_entries", types)(
            *arrays, weighted=False, table_rows=self.table_rows
        )
        if weights is None:
            return list(jax.lax.sort((rows, sources), is_stable=True))
        rows, order = jax.lax.sort((rows, jnp.arange(rows.size, dtype=jnp.int32)), is_stable=True)
        return [rows, sources[order], weights[order]]


def sort(unsorted: Bags, table_rows: int, backend: Backend) -> SortedRows:
    """Equal calls, as from a clip and an optimizer, are merged by XLA."""
    weights = unsorted.weights
    if weights is not None and weights.dtype not in KERNEL_DTYPES:
        backend = "reference"
    operation = Sort(backend, table_rows, weights is not None)
    return SortedRows(*primitive.run(operation, *shards.vary_alike(present(unsorted))))


@dataclasses.dataclass(frozen=True)
class SparseNorm(Operation):
    """Operands: the values, then the `SortedRows`. Result: the norm of the merged rows."""

    table_rows: int

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return GlobalNorm(self.backend).result_types(operands[0])

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        _, sums = bags.merge(operands[0], SortedRows(*operands[1:]), self.table_rows)
        return [global_norm([sums])]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        values, gradient = operands[0], SortedRows(*operands[1:])
        types = [
            segment_scratch(values, gradient),
            *self.result_types(jax.typeof(values)),
            *norm_scratch(lowering),
        ]
        return lowering.call("sparse_norm", types)(
            *operands, weighted=gradient.weights is not None, table_rows=self.table_rows
        )[1:2]


@dataclasses.dataclass(frozen=True)
class Float16Overflow(Operation):
    """Operands: a factor, the merged rows' norm, the values, then the `SortedRows`.

    Result: infinity if a merged row times the factor is too large for float16, and otherwise 0.
    """

    table_rows: int

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [operands[1]]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        factor, norm, values, *rows = operands

        def largest() -> jax.Array:
            _, sums = bags.merge(values, SortedRows(*rows), self.table_rows)
            return jnp.abs(sums).max().astype(norm.dtype)

        def overflows(size: jax.Array) -> jax.Array:
            return size * jnp.abs(factor) >= 65520  # From here on, it rounds to infinity.

        # No element is larger than the norm, which spares most steps the merging.
        size = jax.lax.cond(overflows(norm), largest, lambda: norm)
        return [jnp.where(overflows(size), jnp.inf, 0).astype(norm.dtype)]
