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
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval as pe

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


Known = MutableMapping[Value, jax.Array]


class Graph:
    """Inner `jit`s are inlined, and scalar work that is repeated for each leaf is done once."""

    def __init__(self, closed: Any, understood: Container[str] | None = None) -> None:
        """A `jit` stays whole if it takes an array from a primitive that is not `understood`.

        Nothing could be learned from its inside, and XLA then compiles it as it would have.
        """
        self._understood, self._opaque = understood, set[Value]()
        jaxpr, consts = jaxprs.opened(closed)
        jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        self.nodes: list[Node] = []
        self._seen: dict[Hashable, list[Value]] = {}
        self.inputs = [Value(var.aval) for var in jaxpr.invars]
        self.outputs = self._inline(jaxpr, consts, self.inputs)

    def _inline(self, jaxpr: Jaxpr, consts: Sequence[Any], inputs: list[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {
            var: Value(var.aval, own) for var, own in zip(jaxpr.constvars, consts, strict=True)
        }

        def read(atom: Var | Literal) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            key = np.asarray(atom.val).tobytes(), atom.aval
            return self._seen.setdefault(key, [Value(atom.aval, atom.val, True)])[0]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if eqn.primitive.name == "jit" and self._opaque.isdisjoint(operands):
                results = self._inline(*jaxprs.opened(eqn.params["jaxpr"]), operands)
            else:
                results = self._added(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _added(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        results = [Value(var.aval) for var in eqn.outvars]
        if not eqn.effects and all(own.is_single for own in (*operands, *results)):
            key = (eqn.primitive, *eqn.params.items(), *operands)
            if (earlier := self._seen.setdefault(key, results)) is not results:
                return earlier
        is_understood = self._understood is None or eqn.primitive.name in self._understood
        if not (is_understood and self._opaque.isdisjoint(operands)):
            self._opaque.update(own for own in results if not own.is_single)
        self.nodes.append(Node(eqn, operands, results))
        return results

    def leading_to(self, wanted: Iterable[Value], given: Iterable[Value] = ()) -> Iterator[Node]:
        """The nodes that the wanted values need, if those `given` come from elsewhere."""
        needed, skipped, found = set(wanted), set(given), []
        for node in reversed(self.nodes):
            if node.eqn.effects or any(x in needed and x not in skipped for x in node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return reversed(found)


def value_of(value: Value, known: Known) -> Any:
    return known[value] if value.constant is None else value.constant


def run(nodes: Iterable[Node], known: Known) -> None:
    for node in nodes:
        with jaxprs.context_of(node.eqn):
            inputs = [value_of(own, known) for own in node.inputs]
            results = node.instead(*inputs) if node.instead else jaxprs.bind(node.eqn, inputs)
        known.update(zip(node.outputs, results, strict=True))
