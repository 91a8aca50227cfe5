"""A rule as data: the twin of cpp/core/tape.h."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference.rules import Scalar

MOST_SLOTS, MOST_NUMBERS, MOST_INSTRUCTIONS, MOST_RESULTS = 5, 64, 96, 8
# A tape refers to its values by index. First come the gradient (0), the parameter (1) and the
# slots. The scalar numbers start at FIRST_NUMBER, and the instructions' results at FIRST_RESULT.
FIRST_NUMBER = 2 + MOST_SLOTS
FIRST_RESULT = FIRST_NUMBER + MOST_NUMBERS

# A truth value is 0 or 1.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "eq": jnp.equal,
    "select": lambda x, y, condition: jnp.where(condition != 0, x, y),
    "abs": jnp.abs,
    "sign": jnp.sign,
    "sqrt": jnp.sqrt,
}


class Tape(NamedTuple):
    # Each instruction is the name of an operation, and the indices of the values that it takes.
    instructions: tuple[tuple[str, tuple[int, ...]], ...]
    # The indices of the update and the new slots. In a tape that only takes sums, they are the
    # indices of the values to sum.
    results: tuple[int, ...]

    @property
    def reads_param(self) -> bool:
        return 1 in self.results or any(1 in operands for _, operands in self.instructions)

    def times(self, number: int) -> "Tape | None":
        """Returns a tape whose first result is multiplied by the scalar with the index `number`.

        It returns None if a tape has no room for that scalar, or for one more instruction.
        """
        if number >= MOST_NUMBERS or len(self.instructions) >= MOST_INSTRUCTIONS:
            return None
        product = "mul", (self.results[0], FIRST_NUMBER + number)
        place = FIRST_RESULT + len(self.instructions)
        return Tape((*self.instructions, product), (place, *self.results[1:]))

    def run(self, numbers: Sequence[Scalar], *inputs: jax.Array) -> tuple[jax.Array, ...]:
        like = inputs[0]
        values = dict(enumerate(inputs)) | dict(enumerate(numbers, FIRST_NUMBER))
        for place, (name, operands) in enumerate(self.instructions, FIRST_RESULT):
            values[place] = OPERATIONS[name](*(values[i] for i in operands)).astype(like.dtype)
        return tuple(
            jnp.broadcast_to(values[i], like.shape).astype(like.dtype) for i in self.results
        )


class Taped(NamedTuple):
    """The rule of leaves that each have a tape. It has no scalars but the tapes' numbers."""
