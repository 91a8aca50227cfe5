"""Finds the values of a graph that are elementwise functions of one leaf's arrays, and their sums."""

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
    """The same for every element: a constant, or a value that XLA computes."""

    source: float | Value
    is_negative_zero: bool = False  # Python takes -0.0 for 0.0, but a division does not.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Expression:
    operation: str  # One of a tape's, or "input".
    operands: tuple["Term", ...]
    leaf: int | None  # None if it takes only numbers.
    inputs: int  # A bit for each that it needs: the leaf's gradient, parameter and slots.
    depth: int = 0


Term = Expression | Number
_ZERO, _ONE = Number(0.0), Number(1.0)


def _of(operation: str, *operands: Term) -> Expression:
    inner = [own for own in operands if isinstance(own, Expression)]
    return Expression(
        operation,
        operands,
        next((own.leaf for own in inner if own.leaf is not None), None),
        functools.reduce(operator.or_, (own.inputs for own in inner), 0),
        1 + max((own.depth for own in inner), default=0),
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
# The parameters that are read below, or that cannot change a value. Any other must be None.
_KNOWN_PARAMETERS = frozenset(
    {"shape", "new_sizes", "new_dtype", "weak_type", "sharding", "out_sharding"}
    | {"y", "axes", "dimension_numbers", "preferred_element_type"}
)
_COMPARES_OR_ADDS = ("add", "add_any", "sub", "lt", "le", "eq", "ne", "gt", "ge")


class Expressions:
    def __init__(
        self, graph: Graph, inputs: Mapping[Value, tuple[int, int]], exact: bool = True
    ) -> None:
        """`inputs` gives the leaf of each array, and which of that leaf's inputs it is.

        Unless it is `exact`, rounding and derivatives are ignored, as they may be for a sign.
        """
        self.terms: dict[Value, Term] = {
            value: Expression("input", (), leaf, 1 << place)
            for value, (leaf, place) in inputs.items()
            if _fits(value) and math.prod(value.type.shape) > 1
        }
        # Each is its term, rounded to 16 bits. A tape can round only as it stores a result.
        self.rounded: dict[Value, Term] = {}
        self.sums: dict[Value, Expression] = {}  # Each is the sum of its expression's elements.
        self.obstacles: dict[Value, str] = {}  # For another array, the first primitive in its way.
        self._exact = exact
        self._addends: dict[Value, frozenset[Value]] = {}  # Of each 16-bit sum.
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
        """As `(p + y) - p` does in 16 bits. A tape computes in float32, and would find none."""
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
        if name == "broadcast_dimensions":  # In any other order, it transposes.
            return list(value) == sorted(value)
        if name == "precision":  # Not an algorithm that rounds its operands.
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
    """Whether it cannot be negative, provided that the inputs of these bits are not."""

    @functools.cache
    def holds(own: Term) -> bool:
        if isinstance(own, Number):
            return isinstance(own.source, float) and own.source >= 0
        match own.operation, own.operands:
            case "input", _:
                return bool(own.inputs & inputs)
            case "mul", (x, y) if x is y:
                return True
            case "max", operands:
                return any(map(holds, operands))
            case "add" | "mul" | "div" | "min" | "select" | "sign", operands:
                return all(map(holds, operands[:2]))
        return own.operation != "sub"

    return holds(term)


def without_condition(term: Expression) -> tuple[Value, Term, Term] | None:
    """A scalar by which it selects whole arrays, and what it is if that is false and if true."""

    @functools.cache
    def condition_in(own: Term) -> Number | None:
        if isinstance(own, Number):
            return None
        if own.operation == "select" and isinstance(last := own.operands[2], Number):
            return last
        return next(filter(None, map(condition_in, own.operands)), None)

    @functools.cache
    def given(own: Term, truth: bool) -> Term:
        if isinstance(own, Number) or own.operation == "input":
            return own
        if own.operation == "select" and own.operands[2] == condition:
            return given(own.operands[not truth], truth)
        return _of(own.operation, *(given(x, truth) for x in own.operands))

    condition = condition_in(term)
    if condition is None or not isinstance(condition.source, Value):
        return None
    return condition.source, given(term, False), given(term, True)
