"""Zeroes arrays in place if a flag is set, and otherwise does not touch them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla.operation import LEAVES_PER_CALL, Lowering, Operation, Placing


class ClearIf(Operation):
    """Operands: the flag, then the arrays. Results: the arrays."""

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands[1:]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [jnp.where(operands[0], 0, array) for array in operands[1:]]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        results = []
        for start in range(1, len(operands), LEAVES_PER_CALL):
            arrays = operands[start : start + LEAVES_PER_CALL]
            aliases = {1 + index: index for index in range(len(arrays))}
            call = lowering.call("clear_if", list(map(jax.typeof, arrays)), aliases)
            results += call(operands[0], *arrays)
        return results

    def splits(self, *types: ArrayType) -> bool:
        return True

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        return self, list(
            map(placing.typed, types, placing.specs([[i] for i in range(len(types))]))
        )
