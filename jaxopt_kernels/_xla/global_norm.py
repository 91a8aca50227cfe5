"""The norm of many leaves together, in one read of each."""

import dataclasses

import jax

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import ArrayType, Lowering, Operation
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.norm import global_norm

# As kNormPartials in cuda/kernels.h, in float64.
_CUDA_SCRATCH_BYTES = 1024 * 8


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
        types = self.result_types(*map(jax.typeof, operands))
        if lowering.platform == "cuda":
            types.append(jax.ShapeDtypeStruct((_CUDA_SCRATCH_BYTES,), "uint8"))
        return native.call("global_norm", types)(*operands)[:1]
