"""What the program around an operation does with its operands and results.

JAX tells a lowering rule nothing of that, so this module reads it from the stack frames of JAX's
lowering. If a version of JAX hides them, every answer is "unknown". docs/architecture.md says what
that costs.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxopt_kernels._xla import graph, jaxprs
from jaxopt_kernels._xla.graph import Node, Value
from jaxopt_kernels._xla.program import Crossing, Program

_SAME_VALUE = ("copy", "pvary", "sharding_constraint", "reshard")
_SAME_PLACE = ("select_n", "convert_element_type", "add")
_MOST_CHANGES = 4  # How many of those `Surroundings.origin` looks through.

_needed: weakref.WeakKeyDictionary[Jaxpr, set[Var]] = weakref.WeakKeyDictionary()


class Origin(NamedTuple):
    """Where an operand comes from."""

    argument: int | None = None  # Which of the program's arguments, counted back from -1.
    # False if the operand is only computed from that argument, or is passed into a loop or branch.
    is_argument: bool = True
    is_unchanged: bool = False  # Whether it is surely that argument, perhaps carried by a loop.
    squeezed: bool = False  # Whether it has lost a leading axis of 1, as under `pmap`.
    sharding: Any = None  # What a constraint on the way asks for.


class Surroundings:
    def __init__(self, operation: object) -> None:
        self._jaxprs: list[Jaxpr] = []  # Those that are being lowered, the outermost first.
        eqns, frame = [], inspect.currentframe()
        while frame := frame and frame.f_back:
            names = frame.f_locals if frame.f_code.co_name == "jaxpr_subcomp" else {}
            if "jaxpr" in names and isinstance(names.get("eqn"), JaxprEqn):
                self._jaxprs.insert(0, names["jaxpr"])
                eqns.append(names["eqn"])
        self._eqn = eqns[0] if eqns and eqns[0].params.get("operation") is operation else None
        self.program: Program | None = None
        self.operands: list[Value] = []

    def used_results(self) -> list[bool] | None:
        """For each of the operation's results, whether live code reads it; or None if unknown.

        The dead-code rule is not enough, because JAX before 0.12 leaves dead code in the body of a
        `while_loop`.
        """
        if self._eqn is None:
            return None
        if (jaxpr := self._jaxprs[-1]) not in _needed:
            live = jaxprs.live(jaxpr).jaxpr
            atoms = (*live.outvars, *(atom for eqn in live.eqns for atom in eqn.invars))
            _needed[jaxpr] = {atom for atom in atoms if isinstance(atom, Var)}
        return [var in _needed[jaxpr] for var in self._eqn.outvars]

    def locate(self, kept: Sequence[bool]) -> None:
        """Finds the operation in the outermost jaxpr whose index has it.

        This sets `program` and `operands`. `kept` flags the operands that are left after pruning.
        """
        if (eqn := self._eqn) is None:
            return
        for jaxpr in self._jaxprs:
            program = Program.of(jaxpr)
            if places := sorted({i for var in eqn.outvars for i in program.places.get(var, ())}):
                self.program, self._place, node = program, places[0], program.nodes[places[0]]
                # JAX lowers a function once for all its calls, which may pass it other arrays.
                self._is_outermost, self._is_shared = jaxpr is self._jaxprs[0], len(places) > 1
                values = dict(zip(map(id, node.eqn.invars), node.inputs, strict=True))
                atoms = itertools.compress(eqn.invars, kept)
                self.operands = [values.get(id(atom)) or Value(atom.aval) for atom in atoms]
                return

    @property
    def loops(self) -> int:
        """How many loops the operation is inside."""
        return self.program.loops_around[self._place] if self.program else 0

    def stepped_arguments(self) -> dict[int, int]:
        """Maps each argument of the program that we step in place to the result that it becomes.

        Both are indices that count back from the end, so -1 is the last argument or result.
        """
        return self.program.once(_stepped_arguments) if self.program and self._is_outermost else {}

    def origin(self, operand: int) -> Origin:
        """Guesses where an operand comes from, by following it back through the program.

        It looks through a few selects, casts and additions. At each, it follows the last input
        that has the result's shape.
        """
        if not self.program:
            return Origin()
        value, found = self.operands[operand], Origin(is_argument=not self._is_shared)
        changes = 0
        while node := self.program.maker(value):
            shapes, shape = list(map(_shape, node.eqn.invars)), _shape(node.eqn.outvars[0])
            value = node.inputs[0] if node.inputs else value
            if node.name == "sharding_constraint" and found.sharding is None:
                found = found._replace(sharding=node.eqn.params["sharding"])
            if isinstance(node, Crossing):
                found = found._replace(is_argument=False)
            elif node.name in ("squeeze", "reshape") and shapes[0] == (1, *shape):
                found = found._replace(squeezed=found.is_argument)
            elif node.name in _SAME_PLACE and changes < _MOST_CHANGES and shape in shapes:
                value = node.inputs[::-1][shapes[::-1].index(shape)]
                found, changes = found._replace(is_argument=False), changes + 1
            elif node.name not in _SAME_VALUE:
                return found
        argument = self.program.arguments.get(value) if self._is_outermost else None
        is_unchanged = argument is not None and not changes and not self._is_shared
        return found._replace(argument=argument, is_unchanged=is_unchanged)

    def read_later(self, operands: Iterable[int]) -> list[int]:
        """Returns those of the operands whose old value is still read after the operation.

        Some reader of such an operand also depends on the operation's results, so the old and the
        new value must exist at the same time.
        """
        if not (program := self.program):
            return []
        return [
            i for i in operands if program.needs(program.readers[self.operands[i]], self._place)
        ]

    def summaries(self, operands: Iterable[int], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the scalars, such as logged norms, that the program computes from these operands.

        A step must wait for such a scalar before it overwrites the operand. But the program's own
        equations for it may not be lowered yet. So they are written out a second time here,
        starting from `arrays`, which are all of the operation's operands. Only plain arithmetic is
        repeated in this way. XLA merges the two copies, so whatever waits for the returned scalars
        also waits for the program's.
        """
        if not (program := self.program):
            return []
        known = dict(zip(self.operands, arrays, strict=True))

        @functools.cache
        def recipe(place: int | None, depth: int = 0) -> frozenset[int] | None:
            """The nodes that compute node `place` from the operands; None unless all are plain."""
            if (
                place is None
                or depth > 16
                or program.scopes[place] is not program.scopes[self._place]
            ):
                return None
            node, places = program.nodes[place], frozenset([place])
            if not _is_plain(node):
                return None
            for value in (x for x in node.inputs if x not in known and not x.is_literal):
                if (more := recipe(program.makers.get(value), depth + 1)) is None:
                    return None
                places |= more
            return places

        waiting, seen, wanted = [self.operands[i] for i in operands], set[int](), []
        while waiting:
            for place in program.readers[waiting.pop()]:
                if place not in seen and recipe(place):
                    seen.add(place)
                    if _shape(program.nodes[place].eqn.outvars[0]):
                        waiting += program.nodes[place].outputs
                    elif not program.needs([self._place], place):
                        wanted.append(place)
        needed = {place for last in wanted for place in recipe(last) or ()}
        graph.run((program.nodes[place] for place in sorted(needed)), known)
        return [known[program.nodes[place].outputs[0]] for place in sorted(wanted)]

    def other_readers(self, operand: int) -> list[JaxprEqn]:
        """The other equations that read an operand, or what it is reshaped or concatenated from."""
        if not (program := self.program):
            return []
        sources = [self.operands[operand]]
        for value in sources:
            if (node := program.maker(value)) and node.name in ("reshape", "concatenate"):
                sources += node.inputs
        places = (place for value in sources for place in program.readers[value])
        return [program.nodes[place].eqn for place in places if place != self._place]


def _stepped_arguments(program: Program) -> dict[int, int]:
    # Which argument's memory each value should be in. An argument that the program also returns as
    # it is needs that memory for itself.
    returned = set(program.outputs)
    held = {value: place for value, place in program.arguments.items() if value not in returned}
    for node in program.nodes:
        operation = node.eqn.params.get("operation") if node.name == "jaxopt_kernels" else None
        for old, new in operation.successors() if operation else ():
            if node.inputs[old] in held:
                held[node.outputs[new]] = held[node.inputs[old]]
    results = enumerate(program.outputs, -len(program.outputs))
    return {held[x]: place for place, x in results if x in held}


def _is_plain(node: Node) -> bool:
    return node.name in jaxprs.PURE or getattr(node.eqn.params.get("operation"), "is_norm", False)


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
