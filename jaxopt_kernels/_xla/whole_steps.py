"""Follows each whole 16-bit step through a program, and warns unless it is added unchanged.

With master weights or a `rounding`, an update is the distance from one 16-bit value to the next. If
a later transformation scales it by 0.1, say, the change is rounded away when it is added to the
weight, and the weight never moves.
"""

import collections
import enum
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxopt_kernels._xla.graph import Node, Value
from jaxopt_kernels._xla.operation import WholeStep
from jaxopt_kernels._xla.program import BODIES, Crossing, Program
from jaxopt_kernels._xla.records import listed

_WHY = "With `master_weights` or `rounding`, an update is a whole step between two 16-bit values."
# Each message gives the cause and then the fix, with a semicolon between them.
_CHANGED = (
    "the updates are changed or replaced, in a way that cannot be folded into the step, so "
    "the change is rounded away; make this optimizer the last transformation and scale its learning "
    "rate, or put the whole chain inside `jk.fuse`"
)
_UNSEEN = (
    "the updates leave the jitted function before they are added, and any change to them out there "
    "is rounded away unseen; call `apply_updates` in the same function, which is faster too"
)
_WIDENED = (
    "the updates are float32 and are added without a cast, as by `eqx.apply_updates`, so the weights "
    "turn float32; use `jk.apply_updates`, or add them to the very `params` that `update` got, with "
    "no `jit` in between"
)
_TWO_FACTORS = (
    "the updates are added with two different factors, as in a trial step, but the state can follow "
    "only one; call `update` once for each"
)
DIFFERENTIATED = (
    "the step is differentiated, but its rounding has no derivative; differentiate an optimizer "
    "without those keywords, or put `jax.lax.stop_gradient` on this one's inputs"
)
REPLACED = (
    "the weights are not those that the last updates gave, and outside `jit` a change to the updates "
    "is rounded away; unless you replaced the weights on purpose, make this optimizer the last "
    "transformation, and add its updates with `jk.apply_updates`"
)

# Each element of the result is an element of an operand, or a cast of one.
MOVES = frozenset(
    {"copy", "pvary", "sharding_constraint", "layout_constraint", "reshard", "device_put", "name"}
    | {"reshape", "squeeze", "broadcast_in_dim", "transpose", "all_gather", "stop_gradient"}
    | {"slice", "dynamic_slice", "split", "concatenate", "stack", "convert_element_type"}
)
# A program may use these to keep its new weights in a range, which does not count as a change.
_BOUNDS = ("max", "min", "clamp")


class _Form(enum.Enum):
    """What an array has to do with a whole step."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    OLD_WEIGHT = enum.auto()
    OTHER_SUM = enum.auto()  # The weight plus something that is not made from the step.
    WIDE_SUM = enum.auto()  # The weight plus the step, not yet cast back to 16 bits.
    NEW_WEIGHT = enum.auto()
    CHANGED_WEIGHT = enum.auto()  # The weight plus something else that is made from the step.


_RIGHT_SUMS = {_Form.WIDE_SUM, _Form.NEW_WEIGHT}


class _Leaf(NamedTuple):
    step: WholeStep
    # The index of the step's node in the program.
    place: int
    gradient: Value
    param: Value


Held = dict[Value, set[tuple[_Leaf, _Form]]]


def message(problem: str, names: Sequence[str]) -> str:
    return f"For {listed(names)}, {problem}. {_WHY}"


def checked(program: Program) -> dict[str, str]:
    """Raises or warns of each problem, and returns a dictionary from leaf names to problems."""
    # A program of one operation is a step outside `jit`: see _optimizer/eager.py.
    problems = program.once(_problems) if len(program.nodes) > 1 else {}
    for problem in dict.fromkeys(problems.values()):
        text = message(problem, [name for name, found in problems.items() if found == problem])
        if problem == _TWO_FACTORS:
            raise ValueError(text)
        warnings.warn(text, stacklevel=2)
    return problems


def _problems(program: Program) -> dict[str, str]:
    forms, leaving = _followed(program)
    # For each leaf of a call: its step as it was first bound, and then each revision of that step.
    versions = collections.defaultdict(list)
    for leaf in forms:
        versions[leaf.step.call, leaf.gradient, leaf.param].append(leaf)
    found = {}
    for leaves in versions.values():
        last = leaves[-1]
        stale = [leaf for leaf in leaves if leaf.step.factors < last.step.factors]
        outside = set().union(*(leaving[leaf] for leaf in leaves)) - {_Form.OLD_WEIGHT}
        is_added = any(forms[leaf] & _RIGHT_SUMS for leaf in leaves)
        if last.step.has_master and any(
            forms[leaf] & _RIGHT_SUMS or _Form.CHANGED_WEIGHT in leaving[leaf] for leaf in stale
        ):
            found[last.step.name] = _TWO_FACTORS
        # The second test finds a factor that is computed from the first version's updates, as a
        # clip's factor is. Those updates are already rounded, so the factor has measured the
        # rounding.
        elif _Form.CHANGED_WEIGHT in outside or any(
            program.needs([last.place], x.place) for x in stale
        ):
            found[last.step.name] = _CHANGED
        # Each version is checked separately, since a trial step's weights may be cast back to 16
        # bits while the real step's weights are not.
        elif any(leaving[leaf] & _RIGHT_SUMS == {_Form.WIDE_SUM} for leaf in leaves):
            found[last.step.name] = _WIDENED
        # The step counts as applied only if the new weight leaves the program, because one that
        # stays inside may only feed an average. With a master weight it is also a problem if the
        # update is never added, since the master moves all the same.
        elif _Form.NEW_WEIGHT not in outside and (
            outside or (last.step.has_master and not is_added)
        ):
            found[last.step.name] = _UNSEEN if outside == {_Form.SAME} else _CHANGED
    return found


def _followed(program: Program) -> tuple[dict[_Leaf, set[_Form]], dict[_Leaf, set[_Form]]]:
    """Follows every whole step forward through the program, and returns two sets of forms for it.

    The first dictionary has all the forms that each step takes. The second has only the forms that
    reach a result of the program, a result of a loop, or the parameter of a step.
    """
    held: Held = collections.defaultdict(set)
    forms: dict[_Leaf, set[_Form]] = {}
    leaving: dict[_Leaf, set[_Form]] = collections.defaultdict(set)
    exits, outputs = list(program.outputs), set(program.outputs)
    for place, node in enumerate(program.nodes):
        if isinstance(node, Crossing) or node.name not in BODIES:
            for value in (value for value in node.inputs if value in held):
                for leaf, form in held[value]:
                    for result, new in _next_forms(program, node, value, leaf, form, held):
                        held[result].add((leaf, new))
        elif node.name != "cond":
            exits += node.outputs
        for step in getattr(node.eqn.params.get("operation"), "whole_steps", ()):
            leaf = _Leaf(step, place, node.inputs[step.gradient], node.inputs[step.param])
            forms[leaf] = set()
            exits.append(leaf.param)
            for source in _sources(program, leaf.param):
                held[source].add((leaf, _Form.OLD_WEIGHT))
            for result, form in ((step.update, _Form.SAME), (step.new_param, _Form.NEW_WEIGHT)):
                # A new weight may be written only so that its norm can be taken.
                made = None if result is None else node.outputs[result]
                if made and (program.readers.get(made) or made in outputs):
                    held[made].add((leaf, form))
    for found, values in ((forms, list(held)), (leaving, exits)):
        for leaf, form in (pair for value in values for pair in held.get(value, ())):
            found[leaf].add(form)
    return forms, leaving


def _next_forms(
    program: Program, node: Node, value: Value, leaf: _Leaf, form: _Form, held: Held
) -> Iterator[tuple[Value, _Form]]:
    """Yields the node's results that derive from `value`, which has `form`, with their forms."""
    others = [x for x in node.inputs if x is not value]
    dtypes = [getattr(x.type, "dtype", None) for x in node.outputs]
    is_narrow = dtypes == [leaf.param.type.dtype]
    if form is _Form.WIDE_SUM and is_narrow:
        yield node.outputs[0], _Form.NEW_WEIGHT
    elif _keeps_values(program, node, form, others, held):
        if form is _Form.OLD_WEIGHT and node.name == "add" and not is_narrow:
            form = _Form.OTHER_SUM  # Even an update of zeros can widen the weight.
        # Some nodes map each input to the output at its index, as a `device_put` of several arrays
        # does.
        is_paired = len(node.inputs) == len(node.outputs)
        results = [node.outputs[node.inputs.index(value)]] if is_paired else node.outputs
        yield from ((result, form) for result in results)
    elif (
        node.name in ("add", "sub")
        and others
        and (new := _sum(program, node, leaf, form, others[0], held))
    ):
        yield node.outputs[0], _Form.NEW_WEIGHT if new is _Form.WIDE_SUM and is_narrow else new
    elif form in (_Form.SAME, _Form.CHANGED, _Form.CHANGED_WEIGHT):
        for result, dtype in zip(node.outputs, dtypes, strict=True):
            # A norm or a comparison is no update any more.
            is_summary = value.type.shape and not getattr(result.type, "shape", ())
            if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and not is_summary:
                yield result, _Form.CHANGED


def _sum(
    program: Program, node: Node, leaf: _Leaf, form: _Form, other: Value, held: Held
) -> _Form | None:
    """Returns the form of the sum or difference of an array of this `form` and `other`.

    A step, changed or not, gives the sum a form only if `other` is the weight or made from it. The
    old weight gives it one only if `other` has no form for that weight, since otherwise the sum is
    classified from the side of `other`. In all other cases the result is None.
    """
    pairs = (pair for source in _sources(program, other) for pair in held.get(source, ()))
    forms = {found for owner, found in pairs if owner.param is leaf.param}
    if form is _Form.OLD_WEIGHT:
        return None if forms else _Form.OTHER_SUM
    if form is _Form.SAME and _Form.OLD_WEIGHT in forms and node.name == "add":
        return _Form.WIDE_SUM
    is_weight = bool(forms - {_Form.SAME, _Form.CHANGED})
    return _Form.CHANGED_WEIGHT if is_weight and form in (_Form.SAME, _Form.CHANGED) else None


def _keeps_values(
    program: Program, node: Node, form: _Form, others: list[Value], held: Held
) -> bool:
    # Adding 0 or multiplying by 1 changes nothing. Multiplying by a flag, as `optax.MultiSteps`
    # does, either keeps the step or drops it whole.
    if node.name in ("mul", "add") and others:
        return _is_neutral(program, others[0], int(node.name == "mul"))
    # A select keeps a step only if each other choice is zero or is itself being followed.
    if node.name == "select_n" and form is _Form.SAME:
        return all(x in held or _is_neutral(program, x, 0) for x in others[1:])
    is_bounded = node.name in _BOUNDS and form not in (_Form.SAME, _Form.CHANGED)
    return isinstance(node, Crossing) or node.name in MOVES or node.name == "select_n" or is_bounded


def _is_neutral(program: Program, value: Value, number: int) -> bool:
    """Whether every element of the value is surely `number`. A boolean flag also counts as 1."""
    if value.is_literal or (number and value.type.dtype == jnp.bool):
        return value.type.dtype == jnp.bool or value.constant == number
    node = program.maker(value)
    # A value is followed across the edge of a branch, but not of a loop: a loop's carry equals its
    # initial value only in the first iteration.
    is_moved = node and (node.name == "cond" if isinstance(node, Crossing) else node.name in MOVES)
    return bool(node and is_moved and all(_is_neutral(program, x, number) for x in node.inputs))


def _sources(program: Program, value: Value) -> set[Value]:
    """The value, and those from which it is only moved or cast."""
    found = [value]
    for source in found:
        node = program.maker(source)
        if node and (isinstance(node, Crossing) or node.name in MOVES):
            is_paired = len(node.inputs) == len(node.outputs)
            found += [node.inputs[node.outputs.index(source)]] if is_paired else node.inputs
    return set(found)
