"""Finds the values of a graph that are elementwise in one leaf's arrays, and their sums."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxopt_kernels._xla.graph import Graph, Node, Value
from jaxopt_kernels._xla.operation import KERNEL_DTYPES
from jaxopt_kernels.reference.tape import MOST_INSTRUCTIONS


class Number(NamedTuple):
    """A term that is the same for every element: a constant, or a scalar that XLA computes."""

    source: float | Value
    # Python's -0.0 equals 0.0, but dividing by them gives different results. This field keeps the
    # two apart when numbers are compared or hashed.
    is_negative_zero: bool = False


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Expression:
    operation: str  # The name of one of a tape's operations, or "input".
    operands: tuple["Term", ...]
    leaf: int | None  # The index of its leaf, or None if it depends only on numbers.
    # A bit mask of the leaf's arrays that it depends on: bit 0 is the gradient, bit 1 is the
    # parameter, and the higher bits are the slots.
    inputs: int
    depth: int = 0


Term = Expression | Number
_ZERO, _ONE = Number(0.0), Number(1.0)


def _of(operation: str, *operands: Term) -> Expression:
    inner = [operand for operand in operands if isinstance(operand, Expression)]
    return Expression(
        operation,
        operands,
        next((operand.leaf for operand in inner if operand.leaf is not None), None),
        functools.reduce(operator.or_, (operand.inputs for operand in inner), 0),
        1 + max((operand.depth for operand in inner), default=0),
    )


def _power(x: Term, exponent: int) -> Term:
    if exponent < 0:
        return _of("div", _ONE, _power(x, -exponent))
    if exponent < 2:
        return x if exponent else _ONE
    half = _power(x, exponent // 2)
    return _of("mul", _of("mul", half, half), x) if exponent % 2 else _of("mul", half, half)


_SAME = ("convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim")
_PRIMITIVES: dict[str, Callable[..., Term]] = {
    name: functools.partial(_of, name)
    for name in ("add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "abs", "sign", "sqrt")
} | {
    "add_any": functools.partial(_of, "add"),
    "neg": lambda x: _of("mul", x, Number(-1.0)),
    "square": lambda x: _of("mul", x, x),
    "rsqrt": lambda x: _of("div", _ONE, _of("sqrt", x)),
    "gt": lambda x, y: _of("lt", y, x),
    "ge": lambda x, y: _of("le", y, x),
    "ne": lambda x, y: _of("eq", _of("eq", x, y), _ZERO),
    "and": functools.partial(_of, "min"),
    "or": functools.partial(_of, "max"),
    "not": lambda x: _of("eq", x, _ZERO),
    "is_finite": lambda x: _of("lt", _of("abs", x), Number(math.inf)),
    "clamp": lambda low, x, high: _of("min", _of("max", x, low), high),
}
ELEMENTWISE = frozenset({*_SAME, *_PRIMITIVES, "select_n", "integer_pow"})
# The parameters of primitives that this module reads, or that cannot change a value. A primitive
# with any other parameter is taken only if that is None or `_has_plain_parameters` allows it.
_KNOWN_PARAMETERS = frozenset(
    {"shape", "new_sizes", "new_dtype", "weak_type", "sharding", "out_sharding"}
    | {"y", "axes", "dimension_numbers", "preferred_element_type"}
)
_COMPARES_OR_ADDS = ("add", "add_any", "sub", "lt", "le", "eq", "ne", "gt", "ge")


class Expressions:
    def __init__(
        self, graph: Graph, inputs: Mapping[Value, tuple[int, int]], exact: bool = True
    ) -> None:
        """Finds a term for each value of the graph that has one.

        `inputs` maps each array to the index of its leaf and its place among that leaf's inputs. If
        `exact` is false, casts to 16 bits and `stop_gradient` are ignored. That is good enough for
        a caller that only asks about a value's sign.
        """
        self.terms: dict[Value, Term] = {
            value: Expression("input", (), leaf, 1 << place)
            for value, (leaf, place) in inputs.items()
            if _fits(value) and math.prod(value.type.shape) > 1
        }
        # The values that equal their term rounded to 16 bits. They are kept apart from `terms`
        # because a tape can round only when it stores a result.
        self.rounded: dict[Value, Term] = {}
        self.sums: dict[Value, Expression] = {}  # Each is the sum of its expression's elements.
        # For each array that has no term: the first primitive on the way to it that a tape cannot
        # compute.
        self.obstacles: dict[Value, str] = {}
        self._exact = exact
        # For each sum of 16-bit arrays: the arrays that were added up to make it.
        self._addends: dict[Value, frozenset[Value]] = {}
        for node in graph.nodes:
            self._read(node)

    def _read(self, node: Node) -> None:
        terms = list(map(self._term, node.inputs))
        known = [term for term in terms if term is not None]
        leaves = {term.leaf for term in known if isinstance(term, Expression)} - {None}
        fits = len(node.outputs) == 1 and _fits(node.outputs[0]) and _has_plain_parameters(node)
        if fits and len(known) == len(terms) and len(leaves) < 2:
            (result,) = node.outputs
            if result.is_single:
                if leaves and (summand := _summand(node, known)):
                    self.sums[result] = summand
                return
            is_ignored = node.name == "stop_gradient" and not self._exact
            term = known[0] if is_ignored else _elementwise(node, known)
            if term and getattr(term, "depth", 0) <= MOST_INSTRUCTIONS:
                if self._exact and _narrows(node):
                    self.rounded[result] = term
                elif not (self._exact and self._measures_rounding(node)):
                    self.terms[result] = term
                    return
        earlier = (self.obstacles[value] for value in node.inputs if value in self.obstacles)
        name = next(earlier, node.name)
        self.obstacles.update((value, name) for value in node.outputs if not value.is_single)

    def _term(self, value: Value) -> Term | None:
        if not (value.is_single and _fits(value)):
            return self.terms.get(value)
        if not value.is_literal:
            return Number(value)
        return Number(number := float(value.constant), str(number) == "-0.0")

    def _measures_rounding(self, node: Node) -> bool:
        """Whether the node recovers a rounding error, as `(p + y) - p` does in 16 bits.

        A tape computes in float32, so it would not see that error, and would give another result.
        """
        arrays = [x for x in node.inputs if not x.is_single and x.type.dtype.itemsize == 2]
        if node.name not in (*_COMPARES_OR_ADDS, "neg") or not arrays:
            return False
        addends = [self._addends.get(x, frozenset([x])) for x in arrays]
        self._addends[node.outputs[0]] = frozenset().union(*addends)
        is_compound = any(x in self._addends for x in arrays)
        return is_compound and len(addends) == 2 and not addends[0].isdisjoint(addends[1])


def _fits(value: Value) -> bool:
    dtype = getattr(value.type, "dtype", None)
    return dtype in KERNEL_DTYPES or dtype == jnp.bool


def _has_plain_parameters(node: Node) -> bool:
    def is_plain(name: str, value: Any) -> bool:
        if value is None or name in _KNOWN_PARAMETERS:
            return True
        # Dimensions that are out of order make the broadcast a transposition too.
        if name == "broadcast_dimensions":
            return list(value) == sorted(value)
        # A tuple holds plain precisions. Anything else is an algorithm, which may round the
        # operands.
        if name == "precision":
            return isinstance(value, tuple)
        return (node.name, name) == ("squeeze", "dimensions")

    return all(is_plain(*parameter) for parameter in node.eqn.params.items())


def _narrows(node: Node) -> bool:
    old, new = node.inputs[0].type.dtype, node.outputs[0].type.dtype
    return node.name == "convert_element_type" and new.itemsize == 2 and old not in (new, jnp.bool)


def _elementwise(node: Node, terms: list[Term]) -> Term | None:
    name, result = node.name, node.outputs[0].type
    shapes = [value.type.shape for value in node.inputs if not value.is_single]
    if name in _SAME and len(terms) == 1:
        if any(math.prod(shape) != math.prod(result.shape) for shape in shapes):
            return None
        is_test = result.dtype == jnp.bool and node.inputs[0].type.dtype != jnp.bool
        return _PRIMITIVES["ne"](terms[0], _ZERO) if is_test else terms[0]
    if any(shape != result.shape for shape in shapes):
        return None
    if name == "select_n" and len(terms) == 3:
        return _of("select", terms[2], terms[1], terms[0])
    if name == "integer_pow":
        return _power(terms[0], node.eqn.params["y"])
    return _PRIMITIVES[name](*terms) if name in _PRIMITIVES else None


def _summand(node: Node, terms: list[Term]) -> Expression | None:
    name = node.name
    if name == "reduce_sum" and isinstance(terms[0], Expression):
        return terms[0]
    if name == "dot_general" and node.inputs[0].type.shape == node.inputs[1].type.shape:
        (left, right), _ = node.eqn.params["dimension_numbers"]
        return _of("mul", *terms) if tuple(left) == tuple(right) else None
    return None


def is_non_negative(term: Term, inputs: int) -> bool:
    """Whether the term cannot be negative, if the inputs in the bit mask `inputs` cannot."""

    @functools.cache
    def holds(subterm: Term) -> bool:
        if isinstance(subterm, Number):
            return isinstance(subterm.source, float) and subterm.source >= 0
        match subterm.operation, subterm.operands:
            case "input", _:
                return bool(subterm.inputs & inputs)
            case "mul", (x, y) if x is y:
                return True
            case "max", operands:
                return any(map(holds, operands))
            case "add" | "mul" | "div" | "min" | "select" | "sign", operands:
                return all(map(holds, operands[:2]))
        return subterm.operation != "sub"

    return holds(term)


def without_condition(term: Expression) -> tuple[Value, Term, Term] | None:
    """Splits a term that uses a scalar condition to select between whole arrays.

    Returns the condition, the term if it is false, and the term if it is true. For example, `2 *
    where(c, x, y)` gives `(c, 2 * y, 2 * x)`. Returns None if it finds no such condition.
    """

    @functools.cache
    def condition_in(subterm: Term) -> Number | None:
        if isinstance(subterm, Number):
            return None
        if subterm.operation == "select" and isinstance(last := subterm.operands[2], Number):
            return last
        return next(filter(None, map(condition_in, subterm.operands)), None)

    @functools.cache
    def given(subterm: Term, truth: bool) -> Term:
        if isinstance(subterm, Number) or subterm.operation == "input":
            return subterm
        if subterm.operation == "select" and subterm.operands[2] == condition:
            return given(subterm.operands[not truth], truth)
        return _of(subterm.operation, *(given(x, truth) for x in subterm.operands))

    condition = condition_in(term)
    if condition is None or not isinstance(condition.source, Value):
        return None
    return condition.source, given(term, False), given(term, True)
