"""Turns expressions into tapes, and tapes into the text that a kernel reads."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._dense.expressions import Expression, Expressions, Number, Term
from jaxopt_kernels._xla import graph
from jaxopt_kernels._xla.graph import Graph, Known, Value
from jaxopt_kernels.reference import tape
from jaxopt_kernels.reference.rules import RuleClass, Scalar
from jaxopt_kernels.reference.tape import FIRST_NUMBER, FIRST_RESULT, Tape

_NO_FACTOR = 255  # As kOne in cpp/core/tape.h.


class Recording(NamedTuple):
    tape: Tape
    numbers: tuple[Number, ...]

    @property
    def needs(self) -> list[Value]:
        return [number.source for number in self.numbers if isinstance(number.source, Value)]


def recorded(results: Sequence[Term], first_number: int = 0) -> Recording | None:
    """Records a tape that computes the results, or returns None if it is too large for a kernel.

    The tape's numbers start at index `first_number` of the scalars. Those before it are reserved
    for something else, such as the fields of a rule.
    """
    numbers: dict[Number, int] = {}
    instructions: dict[tuple[str, tuple[int, ...]], int] = {}

    @functools.cache
    def place_of(term: Term) -> int:
        if isinstance(term, Number):
            return numbers.setdefault(term, FIRST_NUMBER + first_number + len(numbers))
        if term.operation == "input":
            return term.inputs.bit_length() - 1
        instruction = term.operation, tuple(map(place_of, term.operands))
        return instructions.setdefault(instruction, FIRST_RESULT + len(instructions))

    places = tuple(map(place_of, results))
    if (
        first_number + len(numbers) > tape.MOST_NUMBERS
        or len(instructions) > tape.MOST_INSTRUCTIONS
    ):
        return None
    return Recording(Tape(tuple(instructions), places), tuple(numbers))


def scalar_of(number: Number, known: Known) -> Scalar:
    """A Python float, or a 0-d float32."""
    if not isinstance(number.source, Value):
        return number.source
    return jnp.reshape(graph.value_of(number.source, known), ()).astype(jnp.float32)


@functools.cache
def as_text(source: Tape, slots: int, numbers: int) -> str:
    """The tape as the text that cpp/ffi/tapes.h reads.

    In that form every operand can have a scalar factor, so a product with a number is folded into
    the instruction that uses it. For example, `b * m + g` becomes a single addition.
    """
    emitted: list[int] = []

    def with_factor(value: int) -> tuple[int, int]:
        name, operands = (
            source.instructions[value - FIRST_RESULT] if value >= FIRST_RESULT else ("", ())
        )
        for other, factor in (operands, operands[::-1]) if name == "mul" else ():
            if FIRST_NUMBER <= factor < FIRST_RESULT:
                return place_of(other), factor
        return place_of(value), _NO_FACTOR

    @functools.cache
    def place_of(value: int) -> int:
        if value < FIRST_RESULT:
            return value
        name, (x, *rest) = source.instructions[value - FIRST_RESULT]
        first = with_factor(x)
        second = with_factor(rest[0]) if rest else first
        condition = place_of(rest[1]) if len(rest) == 2 else first[0]
        emitted.extend((list(tape.OPERATIONS).index(name), *first, *second, condition))
        return FIRST_RESULT + len(emitted) // 6 - 1

    results = list(map(place_of, source.results))
    return ",".join(map(str, (slots, numbers, len(results), *results, *emitted)))


class RuleTape(NamedTuple):
    """A jnp rule recorded as a tape, with the graph that computes the tape's numbers.

    The graph derives those numbers from the rule's scalars: `1 - b1` from `b1`, for example.
    """

    recording: Recording
    graph: Graph

    def numbers(self, scalars: jax.Array) -> jax.Array:
        known = dict(zip(self.graph.inputs, scalars, strict=False))
        graph.run(self.graph.leading_to(self.recording.needs), known)
        return jnp.array(
            [scalar_of(number, known) for number in self.recording.numbers], jnp.float32
        )


@functools.lru_cache(maxsize=64)
def of_rule(rule: RuleClass, slots: int) -> RuleTape | str:
    """The rule's tape, or why it has none."""
    if slots > tape.MOST_SLOTS:
        return f"has over {tape.MOST_SLOTS} slots"
    count = len(rule._fields)
    scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * count
    arrays = [jax.ShapeDtypeStruct((101,), jnp.float32)] * (2 + slots)
    rule_graph = Graph(
        jax.make_jaxpr(lambda first, *rest: rule(*first).step(*rest))(scalars, *arrays)
    )
    found = Expressions(
        rule_graph, {value: (0, place) for place, value in enumerate(rule_graph.inputs[count:])}
    )
    if missing := [value for value in rule_graph.outputs if value not in found.terms]:
        return f"uses `{found.obstacles.get(missing[0], 'an array of its own')}`"
    recording = recorded([found.terms[value] for value in rule_graph.outputs], count)
    if recording is None:
        return "is too long"
    needed = {value for node in rule_graph.leading_to(recording.needs) for value in node.inputs}
    if any(isinstance(found.terms.get(value), Expression) for value in needed):
        return "is not elementwise"
    return RuleTape(recording, rule_graph)
