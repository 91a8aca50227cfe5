"""A jaxpr as one flat list of operations, any of which can be run or left out."""

import dataclasses
import math
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
)
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import jaxprs


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    type: ArrayType
    constant: Any = None  # A literal, or an array that the function closed over.
    is_literal: bool = False

    @property
    def is_single(self) -> bool:
        return math.prod(getattr(self.type, "shape", (0,))) == 1


class Node(NamedTuple):
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    instead: Callable[..., list[jax.Array]] | None = None  # What runs in the equation's place.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


Known = MutableMapping[Value, jax.Array]


class Graph:
    """A jaxpr as a flat list of nodes.

    Plain calls, such as an inner `jit`, are inlined. Identical operations on scalars, which an
    optimizer often repeats for each leaf, become one node.
    """

    def __init__(self, closed: Any, understood: Container[str] | None = None) -> None:
        """Flattens the jaxpr `closed`. `understood` names the primitives the caller can analyse.

        A call is not inlined if it takes an array that is computed by any other primitive, directly
        or not. The caller could learn nothing from the inside of that call, and leaving it whole
        lets XLA compile it just as it would have without us.
        """
        self._understood, self._opaque = understood, set[Value]()
        self.nodes: list[Node] = []
        self._seen: dict[Hashable, list[Value]] = {}
        body = jaxprs.live(closed)
        self.inputs = [Value(var.aval) for var in body.jaxpr.invars]
        self.outputs = self._inlined(body, self.inputs)

    def _inlined(self, body: jaxprs.Body, inputs: Sequence[Value]) -> list[Value]:
        return jaxprs.walk(body, inputs, self._constant, self._applied)

    def _constant(self, atom: Var | Literal, constant: Any) -> Value:
        value = Value(atom.aval, constant, is_number(atom))
        if not value.is_literal:
            return value
        return self._seen.setdefault((np.asarray(constant).tobytes(), atom.aval), [value])[0]

    def _applied(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, is_clear = eqn.primitive.name, self._opaque.isdisjoint(operands)
        if (body := jaxprs.body_of(eqn)) and is_clear and not _tells_xla_something(eqn):
            return self._inlined(body, operands)
        results = [Value(var.aval) for var in eqn.outvars]
        if name in jaxprs.PURE and all(value.is_single for value in (*operands, *results)):
            key = (eqn.primitive, *eqn.params.items(), *operands)
            if (earlier := self._seen.setdefault(key, results)) is not results:
                return earlier
        if not (is_clear and (self._understood is None or name in self._understood)):
            self._opaque.update(value for value in results if not value.is_single)
        self.nodes.append(Node(eqn, operands, results))
        return results

    def leading_to(self, wanted: Iterable[Value], given: Iterable[Value] = ()) -> Iterator[Node]:
        """Yields, in order, the nodes that have effects or are needed for the `wanted` values.

        The values in `given` come from elsewhere, so no node is needed to compute them.
        """
        needed, skipped, found = set(wanted), set(given), []
        for node in reversed(self.nodes):
            if node.eqn.effects or any(x in needed and x not in skipped for x in node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return reversed(found)


def is_number(atom: Var | Literal) -> bool:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0


def _tells_xla_something(call: JaxprEqn) -> bool:
    """Whether inlining the call would lose a `jit`'s shardings or the barrier of a `remat`."""
    shardings = (*call.params.get("in_shardings", ()), *call.params.get("out_shardings", ()))
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return is_placed or call.params.get("differentiated", False)


def value_of(value: Value, known: Known) -> Any:
    return known[value] if value.constant is None else value.constant


def run(nodes: Iterable[Node], known: Known) -> None:
    for node in nodes:
        with jaxprs.context_of(node.eqn):
            inputs = [value_of(value, known) for value in node.inputs]
            results = node.instead(*inputs) if node.instead else jaxprs.bind(node.eqn, inputs)
        known.update(zip(node.outputs, results, strict=True))
