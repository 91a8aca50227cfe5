"""Which values of an `update` cannot be negative, or cannot be positive."""

from collections.abc import Collection, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla.graph import Node, Value
from jaxopt_kernels._xla.program import Crossing, Program
from jaxopt_kernels._xla.whole_steps import MOVES

_KEEP_SIGNS = MOVES.union(
    ["add", "add_any", "max", "min", "clamp", "sign", "cbrt", "integer_pow", "real", "conj"],
    ["reduce_sum", "reduce_max", "reduce_min", "cumsum"],
)


class Signs:
    """Finds the sign of each value in a program, assuming that the old slots are not negative.

    `slots` maps each slot's old value to its new one. `proven` has the old values of the slots that
    then stay non-negative, so that the assumption holds for the next step too.

    With `usual_scalars`, a single number of unknown sign counts as positive, as a hyperparameter
    usually is. The signs are then only likely, and `proven` is no proof.
    """

    def __init__(
        self, program: Program, slots: Mapping[Value, Value], usual_scalars: bool = False
    ) -> None:
        self._usual_scalars = usual_scalars
        # The values carried by a loop whose sign is unknown. Such a value keeps its first sign only
        # if every round preserves that sign.
        self._changing: set[Value] = set()
        self.proven = set(slots)
        while True:  # Each round drops the assumptions that rely on one which has been dropped.
            self._follow(program.steps)
            kept = {old for old in self.proven if self.of(slots[old]) > 0}
            changing = {
                value
                for before, after, result in program.carries
                if self.of(before) != self.of(after)
                for value in (before, result)
            }
            if kept == self.proven and changing <= self._changing:
                break
            self.proven, self._changing = kept, self._changing | changing

    def of(self, value: Value) -> int:
        """1 if it cannot be negative, -1 if it cannot be positive, and 0 if that is not known."""
        if not jnp.issubdtype(dtype := getattr(value.type, "dtype", object), jnp.number):
            return int(dtype == jnp.bool)
        if value.constant is None or isinstance(value.constant, jax.core.Tracer):
            return self._signs.get(value, 0) or int(self._usual_scalars and value.is_single)
        constant = np.asarray(value.constant).real
        return 1 if np.all(constant >= 0) else -int(np.all(constant <= 0))

    def is_even(self, node: Node) -> bool:
        """Whether it gives the same for x and -x, as `0.1 * x * x` does."""
        if node.name == "mul":
            return self._multiple(node.inputs[0])[0] is self._multiple(node.inputs[1])[0]
        is_even_power = node.name == "integer_pow" and node.eqn.params["y"] % 2 == 0
        return is_even_power or node.name in ("abs", "square")

    def _multiple(self, value: Value) -> tuple[Value, int]:
        """The array that `value` is a scalar multiple of, and the sign of that scalar."""
        return self._multiples.get(value, (value, 1))

    def _follow(self, nodes: Iterable[Node]) -> None:
        self._signs = dict.fromkeys(self.proven, 1)
        self._multiples: dict[Value, tuple[Value, int]] = {}
        for node in nodes:
            sign = self._result(node)
            # The result of a `cond` gets a sign from each branch, and they must agree.
            for value in node.outputs:
                agrees = self._signs.get(value, sign) == sign and value not in self._changing
                self._signs[value] = sign if agrees else 0
            arrays = [value for value in node.inputs if not value.is_single]
            if node.name in ("mul", "neg") and len(arrays) == 1:
                base, sign = self._multiple(arrays[0])
                factor = next((self.of(x) for x in node.inputs if x.is_single), -1)
                self._multiples[node.outputs[0]] = base, sign * factor

    def _result(self, node: Node) -> int:
        name, signs = node.name, list(map(self.of, node.inputs))
        if isinstance(node, Crossing):
            return signs[0]
        if name == "mul" and self.is_even(node):
            return self._multiple(node.inputs[0])[1] * self._multiple(node.inputs[1])[1]
        if self.is_even(node) or name in ("sqrt", "rsqrt", "exp", "exp2", "logistic"):
            return 1
        if name in ("mul", "div", "dot_general"):
            return signs[0] * signs[1]
        if name in ("neg", "sub"):
            return _common([*signs[:-1], -signs[-1]])
        if name in ("max", "pow") and 1 in (signs if name == "max" else signs[:1]):
            return 1
        if name == "select_n":
            return _common(signs[1:])
        return _common(signs) if name in _KEEP_SIGNS else 0


def _common(signs: Collection[int]) -> int:
    return next(iter(signs)) if len(set(signs)) == 1 else 0
