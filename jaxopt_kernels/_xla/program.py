"""The whole program that is being lowered, indexed once for all the operations in it."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxopt_kernels._xla import jaxprs
from jaxopt_kernels._xla.graph import Graph, Node, Value, is_number

T = TypeVar("T")

# Where loops and branches keep their bodies. A `while`'s condition gives only a flag.
BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}

_programs: weakref.WeakKeyDictionary[Jaxpr, "Program"] = weakref.WeakKeyDictionary()


class Crossing(Node):
    """Takes one value into or out of the loop or branch that is its `eqn`."""


class Program(Graph):
    """A graph of the whole program, with the node that makes each value and those that read it.

    Every call is inlined. The bodies of a loop or branch are listed too, and are followed by a node
    for the loop or branch itself. A node is referred to by its index in `nodes`.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.makers: dict[Value, int] = {}
        self.readers: dict[Value, list[int]] = collections.defaultdict(list)
        # Maps each result variable of our operations to the indices of the nodes that make it.
        # There are two nodes if the operation is in a function that is called twice.
        self.places: dict[Var, list[int]] = {}
        # For each node, the innermost equation around it that is not a plain call.
        self.scopes: list[JaxprEqn | None] = []
        self.loops_around: list[int] = []  # For each node, how many loops it is inside.
        # For each value that a loop carries: its value before an iteration, after that iteration,
        # and after the whole loop.
        self.carries: list[tuple[Value, Value, Value]] = []
        self._scope: JaxprEqn | None = None
        self._loops = 0
        self._findings: dict[object, Any] = {}
        super().__init__(jaxpr)
        self.arguments = {value: i - len(self.inputs) for i, value in enumerate(self.inputs)}

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Program":
        if jaxpr not in _programs:
            _programs[jaxpr] = cls(jaxpr)
        return _programs[jaxpr]

    def once(self, analysis: Callable[[Self], T]) -> T:
        if analysis not in self._findings:
            self._findings[analysis] = analysis(self)
        return self._findings[analysis]

    @functools.cached_property
    def steps(self) -> list[Node]:
        """The nodes, without those that stand for a whole loop or branch.

        Such a node makes every result seem to depend on every operand. The nodes of its bodies and
        its `Crossing`s show the true dependencies.
        """
        return [x for x in self.nodes if isinstance(x, Crossing) or x.name not in BODIES]

    def maker(self, value: Value) -> Node | None:
        return self.nodes[self.makers[value]] if value in self.makers else None

    def needs(self, later: Iterable[int], earlier: int) -> bool:
        """Whether any of the `later` nodes depends, directly or not, on the node `earlier`."""
        waiting, seen = list(later), set[int]()
        while waiting and earlier not in seen:
            inputs = self.nodes[waiting.pop()].inputs
            found = {i for value in inputs if (i := self.makers.get(value, -1)) >= earlier} - seen
            waiting += found
            seen |= found
        return earlier in seen

    def _constant(self, atom: Var | Literal, constant: Any) -> Value:
        """Makes a new value for each use of a literal, so that none has thousands of readers."""
        return Value(atom.aval, constant, is_number(atom))

    def _applied(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, outer = eqn.primitive.name, self._scope
        if name == "optimization_barrier":
            return operands
        self._scope = outer if name in jaxprs.PLAIN_CALLS else eqn
        if body := jaxprs.body_of(eqn, jaxprs.CALLS):
            results = self._inlined(body, operands)
        else:
            results = [Value(var.aval) for var in eqn.outvars]
            bodies = eqn.params[BODIES[name]] if name in BODIES else ()
            is_loop = name in ("scan", "while")
            self._loops += is_loop
            for inner in bodies if isinstance(bodies, tuple) else [bodies]:
                self._enter(eqn, jaxprs.live(inner), operands, results)
            self._loops -= is_loop
        self._scope = outer
        if not body:
            for var in eqn.outvars if "operation" in eqn.params else ():
                self.places.setdefault(var, []).append(len(self.nodes))
            self._add(Node(eqn, operands, results))
        return results

    def _enter(
        self, eqn: JaxprEqn, body: jaxprs.Body, operands: list[Value], results: list[Value]
    ) -> None:
        inputs = [Value(var.aval) for var in body.jaxpr.invars]
        # Operands are paired with the body's inputs from the end, since a loop or branch may first
        # have operands that its body does not take, such as the index of the branch.
        entering = list(zip(operands[::-1], inputs[::-1], strict=False))
        for outer, inner in entering:
            self._add(Crossing(eqn, [outer], [inner]))
        leaving = list(zip(results, self._inlined(body, inputs), strict=True))
        for outer, inner in leaving:
            self._add(Crossing(eqn, [inner], [outer]))
        if eqn.primitive.name != "cond":
            # This finds the carried values. The arrays that a scan slices or stacks have one axis
            # fewer inside the body, so they are dropped by their rank. Of the rest, the carried
            # values come last, and so first in these reversed lists.
            ins, outs = (
                [(a, b) for a, b in pairs if _rank(a) == _rank(b)]
                for pairs in (entering, leaving[::-1])
            )
            pairs = zip(ins, outs, strict=False)
            self.carries += [(before, after, result) for (_, before), (result, after) in pairs]

    def _add(self, node: Node) -> None:
        for value in dict.fromkeys(node.inputs):
            self.readers[value].append(len(self.nodes))
        self.makers.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)
        self.scopes.append(self._scope)
        self.loops_around.append(self._loops)


def _rank(value: Value) -> int:
    return getattr(value.type, "ndim", 0)
