"""Follows each slot through every primitive of an `update`, to see what its rounding could do.

A slot counts as harmless only if every primitive between it and the update is known to be harmless.
So a primitive that is not listed here makes a slot keep more bits, and never fewer.
"""

import collections
import enum
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxopt_kernels._fusion.signs import Signs
from jaxopt_kernels._xla.graph import Node, Value
from jaxopt_kernels._xla.program import Crossing, Program
from jaxopt_kernels._xla.whole_steps import MOVES


class Hazard(enum.IntEnum):
    """What lies between a slot and the update. Each needs more bits than the one before."""

    NONE = 0  # Only sums, products and signs.
    DIVISOR = 1  # A division or root, which makes a huge step of a value rounded to zero.
    FEEDBACK = 2  # A slot is multiplied by a ratio of slots in each step, so a bias compounds.
    UNKNOWN = 3
    DIFFERENCE = 4  # A divisor that is the difference of two slots, as a centered variance is.
    DECOMPOSITION = 5


class Slot(NamedTuple):
    old: Value
    new: Value
    start: float | None  # Every element's first value, if they all have the same.


_SELECTS = MOVES.union(
    ["select_n", "pad", "rev", "gather", "dynamic_update_slice", "sort", "real", "conj"]
)
_SUMS = frozenset({"add", "add_any", "sub"})
_REDUCES = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
_HARMLESS = _SELECTS.union(
    _SUMS,
    _REDUCES,
    ["mul", "neg", "max", "min", "clamp", "abs", "square", "integer_pow", "sign"],
    ["dot_general", "conv_general_dilated", "cumsum"],
)
# A sum of at least this many squares counts as a norm, in which rounding errors average out.
_FEWEST_IN_A_NORM = 16
_DIVIDES = frozenset({"div", "sqrt", "rsqrt", "cbrt", "pow", "log"})
_DECOMPOSES = frozenset(
    {"eigh", "eig", "svd", "cholesky", "lu", "qr", "geqrf", "schur"}
    | {"triangular_solve", "custom_linear_solve"}
)


class _Path(enum.Flag):
    """What lies between a slot and an array that depends on it."""

    DIRECT = 0
    SUBTRACTED = enum.auto()  # A difference with another slot.
    SQUARED = enum.auto()
    AVERAGED = enum.auto()  # Its squares were summed with many others, or over many steps.


Paths = frozenset[tuple[int, _Path]]  # Pairs of a slot's number and a path from that slot.


def _may_stay_positive(slots: Mapping[int, Slot]) -> dict[Value, Value]:
    return {x.old: x.new for x in slots.values() if x.start is not None and x.start >= 0}


def non_negative(program: Program, slots: Mapping[int, Slot]) -> set[int]:
    """The slots that start at zero or above, and that no step can make negative."""
    proven = Signs(program, _may_stay_positive(slots)).proven
    return {i for i, slot in slots.items() if slot.old in proven}


def _cycles(program: Program, slots: Mapping[int, Slot]) -> list[tuple[Value, Value]]:
    """Pairs of a source and a target, for values that flow around a cycle.

    The new slots of one step are the old slots of the next. In the same way, the results of one
    round of a loop are the operands of the next.
    """
    cycles = [(slot.new, slot.old) for slot in slots.values()]
    for before, after, result in program.carries:
        # If a loop runs no rounds, its result is the value that it started with.
        cycles += [(after, before), (before, result)]
    return cycles


def averages(
    program: Program, slots: Mapping[int, Slot], params: Iterable[Value], results: Iterable[Value]
) -> set[int]:
    """The slots that are computed from the weights, and on which no other result depends.

    An example is a moving average of the weights, which is kept only for the user to read.
    """
    following, needed, cycles = set(params), set(results), _cycles(program, slots)
    for node in program.steps:
        following.update(() if following.isdisjoint(node.inputs) else node.outputs)
    size = -1
    while size != (size := len(needed)):
        for node in reversed(program.steps):
            needed.update(() if needed.isdisjoint(node.outputs) else node.inputs)
        needed.update(source for source, target in cycles if target in needed)
    return {i for i, slot in slots.items() if slot.new in following and slot.old not in needed}


def found_in(program: Program, slots: Mapping[int, Slot]) -> dict[int, Hazard]:
    """Each slot's worst hazard, in this step or through other slots in any later one."""
    hazards, cycles = dict.fromkeys(slots, Hazard.NONE), _cycles(program, slots)
    signs = Signs(program, _may_stay_positive(slots), usual_scalars=True)
    paths: dict[Value, Paths] = collections.defaultdict(frozenset)
    paths |= {slot.old: frozenset([(i, _Path.DIRECT)]) for i, slot in slots.items()}
    size = -1
    while size != (size := sum(map(len, paths.values()))):
        for node in program.steps:
            if any(paths.get(value) for value in node.inputs):
                for slot, hazard in _hazards_of(node, paths):
                    hazards[slot] = max(hazards[slot], hazard)
                after = _paths_after(node, paths, signs)
                for value in filter(_can_carry, node.outputs):
                    paths[value] |= after
        for source, target in cycles:
            paths[target] |= paths[source]
    for slot in _fed_back(program, slots, paths):
        hazards[slot] = max(hazards[slot], Hazard.FEEDBACK)
    return hazards


def _felt(paths: Paths) -> set[int]:
    """The slots whose rounding errors have not been averaged out along these paths."""
    return {slot for slot, path in paths if path is not _Path.AVERAGED}


def _fed_back(
    program: Program, slots: Mapping[int, Slot], paths: Mapping[Value, Paths]
) -> Iterator[int]:
    """Yields the slots of each quotient that flows back into a slot in its numerator.

    Adadelta's two averages are an example: their ratio scales the update, which enters one of them.
    """
    for place, node in enumerate(program.nodes):
        if node.name != "div" or isinstance(node, Crossing):
            continue
        above, below = (_felt(paths[x]) for x in node.inputs)
        makers = [program.makers[new] for i in above if (new := slots[i].new) in program.makers]
        if below and makers and program.needs(makers, place):
            yield from above | below


def _can_carry(value: Value) -> bool:
    """Whether a slot's rounding error is followed through this value.

    It is not followed through a flag or an integer, nor through a single number that is computed
    from a whole leaf, such as a norm.
    """
    is_real = jnp.issubdtype(getattr(value.type, "dtype", object), jnp.inexact)
    return is_real and not value.is_single


def _hazards_of(node: Node, paths: Mapping[Value, Paths]) -> Iterator[tuple[int, Hazard]]:
    name = node.name
    divides = name in _DIVIDES or (name == "integer_pow" and node.eqn.params["y"] < 0)
    is_harmless = isinstance(node, Crossing) or name in _HARMLESS
    for value in node.inputs[1:] if name == "div" else node.inputs:
        for slot, path in paths[value]:
            if name in _DECOMPOSES:
                yield slot, Hazard.DECOMPOSITION
            elif path is _Path.AVERAGED:
                continue
            elif divides:
                yield slot, Hazard.DIFFERENCE if _Path.SUBTRACTED in path else Hazard.DIVISOR
            elif not is_harmless and any(map(_can_carry, node.outputs)):
                yield slot, Hazard.UNKNOWN


def _paths_after(node: Node, paths: Mapping[Value, Paths], signs: Signs) -> Paths:
    before = functools.reduce(operator.or_, (paths[value] for value in node.inputs))

    def through(step: _Path) -> Paths:
        return frozenset((i, p if p is _Path.AVERAGED else p | step) for i, p in before)

    averaged = frozenset((i, _Path.AVERAGED if _Path.SQUARED in p else p) for i, p in before)
    if node.name == "sign":
        return frozenset()
    if node.name in _DECOMPOSES:
        return frozenset((slot, _Path.AVERAGED) for slot, _ in before)
    if node.name in _REDUCES:
        count = math.prod(node.inputs[0].type.shape[axis] for axis in node.eqn.params["axes"])
        return averaged if isinstance(count, int) and count >= _FEWEST_IN_A_NORM else before
    if signs.is_even(node):
        return through(_Path.SQUARED)
    if node.name not in (*_SUMS, "max") or len(_felt(before)) < 2:
        return before
    left, right = map(signs.of, node.inputs)
    if node.name != "max" and left * right != (-1 if node.name == "sub" else 1):
        return through(_Path.SUBTRACTED)
    # A square that is combined with another slot is averaged over many steps, as a squared gradient
    # is when it is added to a second moment.
    return averaged if any(path is _Path.DIRECT for _, path in before) else before
