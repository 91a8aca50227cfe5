"""Makes one computation wait for others, so that XLA need not copy what they still read."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import primitive
from jaxopt_kernels._xla.operation import Backend, Lowering, Operation, Placing


class CopyAfter(Operation):
    """Gives its first operand, which should be small, once all the others are computed."""

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands[:1]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands[:1]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        return lowering.call("copy_after", [jax.typeof(operands[0])])(*operands)

    def splits(self, *types: ArrayType) -> bool:
        return True

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        awaited = placing.specs([[i] for i in range(1, len(types))])
        return self, list(map(placing.typed, types, [(), *awaited]))


def copy_after(value: jax.Array, awaited: Sequence[jax.Array], backend: Backend) -> jax.Array:
    """`value`, once `awaited` is computed. Outside `jit` there is nothing to wait for."""
    staged = [x for x in awaited if primitive.is_staged(x) and jnp.issubdtype(x.dtype, jnp.number)]
    return primitive.run(CopyAfter(backend), value, *staged)[0] if staged else value
