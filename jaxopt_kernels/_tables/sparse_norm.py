"""The size of sparse gradients, once the rows of each id are merged."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.global_norm import GlobalNorm, norm_scratch
from jaxopt_kernels._tables.bag_operation import TableOperation, numbers
from jaxopt_kernels._xla.operation import Lowering
from jaxopt_kernels.reference.features import Gradient
from jaxopt_kernels.reference.norm import global_norm

_SEGMENT = 128  # As kSegment in cpp/core/sparse.h.
_FLOAT16_OVERFLOW = 65520  # From here on, a number rounds to infinity.


def segment_scratch(gradients: Sequence[Gradient]) -> jax.ShapeDtypeStruct:
    sizes = ((g.entries.rows.size // _SEGMENT + 1) * math.prod(g.shape[1:]) for g in gradients)
    return jax.ShapeDtypeStruct((sum(sizes),), jnp.float32)


def record_of(gradient: Gradient) -> list[int]:
    """As cpp/ffi/sparse_operands.h describes it."""
    return [gradient.shape[0], math.prod(gradient.shape[1:]), gradient.entries.weights is not None]


class SparseNorm(TableOperation):
    """Operands: some `Gradient`s. Result: the norm of them all."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return GlobalNorm(self.backend).result_types(operands[0])

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [global_norm([gradient.merged()[1] for gradient in self.tree(operands)])]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        gradients = self.tree(operands)
        (norm,) = self.result_types(jax.typeof(operands[0]))
        types = [segment_scratch(gradients), norm, *norm_scratch(lowering)]
        records = numbers(map(record_of, gradients))
        return lowering.call("table_norm", types)(*operands, numbers=records)[1:2]


class Float16Overflow(TableOperation):
    """Operands: a bound on all their elements, then some pairs of a factor and a `Gradient`.

    Result: infinity if a merged row times its factor is too large for float16, and otherwise 0.
    """

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [operands[0]]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        bound, pairs = self.tree(operands)

        def largest() -> jax.Array:
            sizes = [jnp.abs(own.merged()[1]).max() * jnp.abs(factor) for factor, own in pairs]
            return jnp.stack(sizes).max().astype(bound.dtype)

        # The bound spares most steps the merging. It is rounded, and so gets a margin.
        size = jax.lax.cond(bound >= 0.99 * _FLOAT16_OVERFLOW, largest, lambda: bound)
        return [jnp.where(size >= _FLOAT16_OVERFLOW, jnp.inf, 0).astype(bound.dtype)]
