"""The norm of many leaves together, in one read of each."""

import dataclasses

import jax

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import ArrayType, Lowering, Operation
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.norm import global_norm


def norm_scratch(lowering: Lowering) -> list[jax.ShapeDtypeStruct]:
    """On CUDA, room for the kNormPartials float64 sums of cuda/kernels.h."""
    return [jax.ShapeDtypeStruct((1024 * 8,), "uint8")] if lowering.platform == "cuda" else []


@dataclasses.dataclass(frozen=True)
class GlobalNorm(Operation):
    """Operands: the leaves. Result: their norm."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        dtype = real_dtype(arithmetic_dtype(leaf.dtype for leaf in operands))
        first = operands[0]
        return [first.update(shape=(), dtype=dtype, sharding=first.sharding.update(spec=jax.P()))]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [global_norm(operands)]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        types = self.result_types(*map(jax.typeof, operands)) + norm_scratch(lowering)
        return native.call("global_norm", types)(*operands)[:1]
