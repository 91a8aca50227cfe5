"""Makes one computation wait for others, so that XLA need not copy what they still read."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import ArrayType, Lowering, Operation


@dataclasses.dataclass(frozen=True)
class CopyAfter(Operation):
    """Gives its first operand, which should be small, once all the others are computed."""

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands[:1]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands[:1]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        return native.call("copy_after", [jax.typeof(operands[0])])(*operands)
