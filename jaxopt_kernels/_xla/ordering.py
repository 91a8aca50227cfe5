"""Makes one computation wait for others, so that XLA need not copy what they still read."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import primitive
from jaxopt_kernels._xla.operation import Backend, Lowering, Operation, Placing

# One thread steps up to this many elements alone. It is kElements in cpp/cpu/chunks.h.
_SMALL_STEP = 2**17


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
    """Returns a copy of `value` that is made only after the `awaited` arrays are computed.

    Outside `jit` there is nothing to wait for, and `value` itself is returned.
    """
    staged = [x for x in awaited if primitive.is_staged(x) and jnp.issubdtype(x.dtype, jnp.number)]
    return primitive.run(CopyAfter(backend), value, *staged)[0] if staged else value


def filler_for_inner_loop(scalars: jax.Array, sizes: Sequence[Any], loops: int) -> list[jax.Array]:
    """Returns a dozen tiny operations for a small step to wait for, inside three loops or more.

    On a CPU, XLA hands operations to a second thread when more than eight are ready at once. It
    stops doing so once four of a program's loops and threads are waiting on each other. Optax's
    step has more than eight operations ready at once. So when it is deep inside loops it reaches
    the limit of four, and the rest of the program stays on one thread.

    Our step is a single operation, so it does not have that effect. Without the filler, XLA would
    go on handing the program's other tiny operations, such as a simulator's in reinforcement
    learning, to a thread that mostly spins.
    """
    is_small = all(isinstance(size, int) for size in sizes) and sum(sizes) <= _SMALL_STEP
    return [scalars + number for number in range(1, 13)] if is_small and loops >= 3 else []
