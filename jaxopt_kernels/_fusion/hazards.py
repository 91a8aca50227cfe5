"""Follows each slot through every primitive of an `update`, to see what its rounding could do.

A slot is harmless only if everything between it and the update is known to be. So a primitive that
is not listed here makes a slot keep more bits, and never fewer.
"""

import collections
import enum
import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla.graph import Node, Value
from jaxopt_kernels._xla.program import BODIES, Crossing, Program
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
    new: Value | None
    start: float | None  # Every element's first value, if they all have the same.


_SELECTS = MOVES.union(
    ["select_n", "pad", "rev", "gather", "dynamic_update_slice", "sort", "real", "conj"]
)
_SUMS = frozenset({"add", "add_any", "sub"})
_HARMLESS = _SELECTS | _SUMS | {"mul", "neg", "max", "min", "clamp", "abs", "square", "integer_pow"}
# Each element of the result takes many of the operand's, whose rounding errors average out.
_MIXES = frozenset(
    {"reduce_sum", "reduce_max", "reduce_min", "dot_general", "conv_general_dilated", "cumsum"}
)
_DIVIDES = frozenset({"div", "sqrt", "rsqrt", "cbrt", "pow", "log"})
_DECOMPOSES = frozenset(
    {"eigh", "eig", "svd", "cholesky", "lu", "qr", "geqrf", "schur"}
    | {"triangular_solve", "custom_linear_solve"}
)


class _Path(enum.Enum):
    """How an array depends on a slot."""

    ELEMENTWISE = enum.auto()
    SUBTRACTED = enum.auto()  # Elementwise, through a difference with another slot.
    SQUARED = enum.auto()
    MIXED = enum.auto()


Paths = frozenset[tuple[int, _Path]]  # With the slots' numbers.


def non_negative(program: Program, slots: Mapping[int, Slot]) -> set[int]:
    """The slots that start at zero or above, and that no step can make negative."""
    proven = {i for i, slot in slots.items() if slot.start is not None and slot.start >= 0}
    while True:  # Each round drops those that need one which has been dropped.
        signs = _signs(program, [slots[i].old for i in proven])
        kept = {i for i in proven if (new := slots[i].new) and _sign_of(new, signs) > 0}
        if kept == proven:
            return proven
        proven = kept


def _sign_of(value: Value, signs: Mapping[Value, int]) -> int:
    """1 if it cannot be negative, -1 if it cannot be positive, and 0 if that is not known."""
    if not jnp.issubdtype(dtype := getattr(value.type, "dtype", object), jnp.number):
        return int(dtype == jnp.bool)
    if value.constant is None or isinstance(value.constant, jax.core.Tracer):
        return signs.get(value, 0)
    return 1 if np.all(np.real(value.constant) >= 0) else -int(np.all(np.real(value.constant) <= 0))


def _signs(program: Program, assumed: Iterable[Value]) -> dict[Value, int]:
    signs = dict.fromkeys(assumed, 1)
    for node in program.nodes:
        if isinstance(node, Crossing) or node.name not in BODIES:
            sign = _result_sign(node, [_sign_of(value, signs) for value in node.inputs])
            for value in node.outputs:  # The result of a `cond` gets one from each branch.
                signs[value] = sign if signs.get(value, sign) == sign else 0
    return signs


def _result_sign(node: Node, signs: list[int]) -> int:
    def common(values: Collection[int]) -> int:
        return next(iter(values)) if len(set(values)) == 1 else 0

    name = node.name
    if isinstance(node, Crossing):
        return signs[0] if name == "cond" else 0  # A loop may change the sign of what it carries.
    if _is_even(node) or name in ("sqrt", "rsqrt", "exp", "exp2", "logistic"):
        return 1
    if name in ("mul", "div"):
        return signs[0] * signs[1]
    if name in ("neg", "sub"):
        return common([*signs[:-1], -signs[-1]])
    if name in ("max", "pow") and 1 in (signs if name == "max" else signs[:1]):
        return 1
    if name == "select_n":
        return common(signs[1:])
    keeps = {"add", "add_any", "max", "min", "clamp", "sign", "cbrt", "integer_pow", "real", "conj"}
    return common(signs) if name in keeps or name in MOVES or name.startswith("reduce_") else 0


def _is_even(node: Node) -> bool:
    """Whether it gives the same for x and -x."""
    is_square = node.name == "mul" and node.inputs[0] is node.inputs[1]
    is_even_power = node.name == "integer_pow" and node.eqn.params["y"] % 2 == 0
    return is_square or is_even_power or node.name in ("abs", "square")


def found_in(
    program: Program, slots: Mapping[int, Slot], unsigned: Iterable[int]
) -> dict[int, Hazard]:
    """Each slot's worst hazard, in this step or through other slots in any later one."""
    hazards = dict.fromkeys(slots, Hazard.NONE)
    signs = _signs(program, [slots[i].old for i in unsigned])
    paths: dict[Value, Paths] = collections.defaultdict(frozenset)
    paths |= {slot.old: frozenset([(i, _Path.ELEMENTWISE)]) for i, slot in slots.items()}
    # A step's new slots are the next one's old, as a loop's results are its next round's operands.
    cycles = [(slot.new, slot.old) for slot in slots.values() if slot.new]
    loops = collections.defaultdict(list)
    for node in program.nodes:
        if isinstance(node, Crossing) and node.name != "cond":
            loops[id(node.eqn), node.outputs[0].type].append(node.outputs[0])
    cycles += [(a, b) for alike in loops.values() for a in alike for b in alike]
    size = -1
    while size != (size := sum(map(len, paths.values()))):
        for node in program.nodes:
            if (isinstance(node, Crossing) or node.name not in BODIES) and any(
                paths.get(value) for value in node.inputs
            ):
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


def _fed_back(
    program: Program, slots: Mapping[int, Slot], paths: Mapping[Value, Paths]
) -> Iterator[int]:
    """The slots whose quotient becomes part of one of them, as Adadelta's two averages do."""
    for place, node in enumerate(program.nodes):
        if node.name != "div" or isinstance(node, Crossing):
            continue
        above, below = ({i for i, p in paths[x] if p is not _Path.MIXED} for x in node.inputs)
        makers = [program.makers[new] for i in above if (new := slots[i].new) in program.makers]
        if below and makers and program.needs(makers, place):
            yield from above | below


def _can_carry(value: Value) -> bool:
    """A flag cannot, nor a number that is taken from a whole leaf, as a norm is."""
    is_real = jnp.issubdtype(getattr(value.type, "dtype", object), jnp.inexact)
    return is_real and not value.is_single


def _hazards_of(node: Node, paths: Mapping[Value, Paths]) -> Iterator[tuple[int, Hazard]]:
    name = node.name
    divides = name in _DIVIDES or (name == "integer_pow" and node.eqn.params["y"] < 0)
    is_harmless = (
        isinstance(node, Crossing) or name in _HARMLESS or name in _MIXES or name == "sign"
    )
    for value in node.inputs[1:] if name == "div" else node.inputs:
        for slot, path in paths[value]:
            if name in _DECOMPOSES:
                yield slot, Hazard.DECOMPOSITION
            elif path is _Path.MIXED:
                continue
            elif divides:
                yield slot, Hazard.DIFFERENCE if path is _Path.SUBTRACTED else Hazard.DIVISOR
            elif not is_harmless and any(map(_can_carry, node.outputs)):
                yield slot, Hazard.UNKNOWN


def _paths_after(node: Node, paths: Mapping[Value, Paths], signs: Mapping[Value, int]) -> Paths:
    before = functools.reduce(operator.or_, (paths[value] for value in node.inputs))
    if node.name == "sign":
        return frozenset()
    if node.name in _MIXES or node.name in _DECOMPOSES:
        return frozenset((slot, _Path.MIXED) for slot, _ in before)
    if _is_even(node):  # Rounding only adds to the square of a difference.
        return frozenset((i, p if p is _Path.MIXED else _Path.SQUARED) for i, p in before)
    if isinstance(node, Crossing) or node.name not in (*_SUMS, "max"):
        return before
    left, right = ({i for i, p in paths[x] if p is not _Path.MIXED} for x in node.inputs)
    if not (left and right and len(left | right) > 1):
        return before
    if node.name == "sub" or -1 in (_sign_of(x, signs) for x in node.inputs):
        return before | {(slot, _Path.SUBTRACTED) for slot in left | right}
    # A square that joins another slot, as a gradient's joins a second moment, is averaged over steps.
    joins = any(path is _Path.ELEMENTWISE for _, path in before)
    return frozenset((i, _Path.MIXED if joins and p is _Path.SQUARED else p) for i, p in before)
