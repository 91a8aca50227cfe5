"""What the program around an operation does with its operands.

JAX tells a lowering rule nothing of that, so this reads it from the frames of JAX's own lowering. If
a version of JAX hides them, every answer is "unknown", which costs only speed.
tests/xla/test_habits.py and test_auto_meshes.py would notice.
"""

import collections
import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxopt_kernels._xla import jaxprs
from jaxopt_kernels._xla.turns import Flow

Atom = Var | Literal
_CALLS = ("jit", "closed_call", "remat2", "shard_map")
_SAME_VALUE = ("copy", "pvary", "sharding_constraint", "reshard")
_SAME_PLACE = ("select_n", "convert_element_type", "add", "jit")


class Origin(NamedTuple):
    """Where an operand comes from."""

    argument: int | None = None  # Which of the program's arguments, counted back from -1.
    is_argument: bool = True  # Or else it is computed from that, or carried by a loop or branch.
    squeezed: bool = False  # Whether it has lost a leading axis of 1, as under `pmap`.
    sharding: Any = None  # What a constraint on the way asks for.


class _Level:
    """A jaxpr that is being lowered, and the equation that it has reached."""

    def __init__(self, jaxpr: Jaxpr, eqn: JaxprEqn) -> None:
        self.jaxpr, self.eqn = jaxpr, eqn

    @functools.cached_property
    def makers(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

    @functools.cached_property
    def readers(self) -> dict[Var, list[JaxprEqn]]:
        found = collections.defaultdict(list)
        for eqn in self.jaxpr.eqns:
            for var in dict.fromkeys(_variables(eqn.invars)):
                found[var].append(eqn)
        return found

    @functools.cached_property
    def places(self) -> dict[Var, int]:
        """From the end, since a loop or branch has operands of its own before its body's."""
        return {var: i - len(self.jaxpr.invars) for i, var in enumerate(self.jaxpr.invars)}


class Surroundings:
    def __init__(self, operation: object) -> None:
        self._levels: list[_Level] = []  # The innermost first.
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            own = frame.f_locals if frame.f_code.co_name == "jaxpr_subcomp" else {}
            if "jaxpr" in own and isinstance(own.get("eqn"), JaxprEqn):
                self._levels.append(_Level(own["jaxpr"], own["eqn"]))
        if self._levels and self._levels[0].eqn.params.get("operation") is not operation:
            self._levels = []

    def origin(self, operand: int) -> Origin:
        if not self._levels:
            return Origin()
        return self._origin(0, self._levels[0].eqn.invars[operand], Origin())

    def _origin(self, depth: int, var: Atom, found: Origin, patience: int = 3) -> Origin:
        level = self._levels[depth]
        if isinstance(var, Literal):
            return found
        if var in level.places:
            place = level.places[var]
            if depth + 1 == len(self._levels):
                return found._replace(argument=place)
            outer = self._levels[depth + 1].eqn
            if -place > len(outer.invars):
                return found
            if outer.primitive.name not in _CALLS:
                found = found._replace(is_argument=False)
            return self._origin(depth + 1, outer.invars[place], found, patience)
        if (eqn := level.makers.get(var)) is None:
            return found
        name, shape = eqn.primitive.name, _shape(var)
        if name == "sharding_constraint" and found.sharding is None:
            found = found._replace(sharding=eqn.params["sharding"])
        if name in ("squeeze", "reshape") and _shape(eqn.invars[0]) == (1, *shape):
            found = found._replace(squeezed=found.is_argument)
        elif name in _SAME_PLACE and patience and shape in map(_shape, eqn.invars):
            source = next(own for own in eqn.invars[::-1] if _shape(own) == shape)
            return self._origin(depth, source, found._replace(is_argument=False), patience - 1)
        elif name not in _SAME_VALUE:
            return found
        return self._origin(depth, eqn.invars[0], found, patience)

    @functools.cached_property
    def _after(self) -> set[int]:
        """The ids of the equations that need a result of the operation."""
        level = self._levels[0]
        known, found = set(level.eqn.outvars), set()
        for eqn in level.jaxpr.eqns:
            if not known.isdisjoint(_variables(eqn.invars)):
                known.update(eqn.outvars)
                found.add(id(eqn))
        return found

    def _leading_to(self, wanted: Iterable[Atom], eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        needed, found = set(_variables(wanted)), []
        for eqn in reversed(eqns):
            if not needed.isdisjoint(eqn.outvars):
                needed.update(_variables(eqn.invars))
                found.append(eqn)
        return found[::-1]

    def read_later(self, operands: Iterable[int]) -> list[int]:
        """Those whose old value is needed together with a result, so that both must exist."""
        if not self._levels:
            return []
        level = self._levels[0]
        later = (eqn for eqn in level.jaxpr.eqns if id(eqn) in self._after)
        read = {var for eqn in later for var in _variables(eqn.invars)}
        return [i for i in operands if read.intersection(_variables([level.eqn.invars[i]]))]

    def summaries(self, operands: Iterable[int], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The scalars, such as norms, that the program computes from these operands on the side.

        They are computed again from `arrays`, which are all the operands. XLA merges the two, so
        whatever waits for these waits for the program's.
        """
        if not self._levels:
            return []
        jaxpr, own = self._levels[0].jaxpr, self._levels[0].eqn
        before = {id(eqn) for eqn in self._leading_to(own.invars, jaxpr.eqns)}
        values = {v: x for v, x in zip(own.invars, arrays, strict=True) if isinstance(v, Var)}
        known, derived = set(values), set(_variables(own.invars[i] for i in operands))
        usable, wanted = [], []
        for eqn in jaxpr.eqns:
            inputs = _variables(eqn.invars)
            is_known = known.issuperset(inputs) and values.keys().isdisjoint(eqn.outvars)
            if eqn is own or eqn.effects or not is_known:
                continue
            known.update(eqn.outvars)
            usable.append(eqn)
            if not derived.isdisjoint(inputs):
                derived.update(var for var in eqn.outvars if _shape(var))
                wanted += [var for var in eqn.outvars if not (_shape(var) or id(eqn) in before)]
        for eqn in self._leading_to(wanted, usable):
            with jaxprs.context_of(eqn):
                read = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
                values.update(zip(eqn.outvars, jaxprs.bind(eqn, read), strict=True))
        return [values[var] for var in wanted]

    def flow(self) -> Flow | None:
        """Of the outermost function, or of the loop or branch that the operation is in."""
        if not self._levels:
            return None
        calls = itertools.takewhile(lambda own: own.eqn.primitive.name in _CALLS, self._levels[1:])
        return Flow([self._levels[0], *calls][-1].jaxpr, self._levels[0].eqn)

    def other_readers(self, operand: int) -> list[JaxprEqn]:
        """The other equations that take an operand, or the arrays that it is put together from."""
        if not self._levels:
            return []
        level = self._levels[0]
        sources = _variables([level.eqn.invars[operand]])
        for var in sources:
            if (eqn := level.makers.get(var)) and eqn.primitive.name in ("reshape", "concatenate"):
                sources += _variables(eqn.invars)
        return [eqn for var in sources for eqn in level.readers[var] if eqn is not level.eqn]


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
