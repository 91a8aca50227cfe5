"""Follows each whole 16-bit step through a program, and speaks up unless it is added as it is.

With master weights or a `rounding`, an update is the distance from one 16-bit value to the next. A
tenth of that, added to the weight, is rounded away: the weight would never move.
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
# Each reads "cause; mend".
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
_BOUNDS = ("max", "min", "clamp")  # By which a program keeps its new weights in a range.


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
    place: int  # Of its node.
    gradient: Value
    param: Value


Held = dict[Value, set[tuple[_Leaf, _Form]]]


def message(problem: str, names: Sequence[str]) -> str:
    return f"For {listed(names)}, {problem}. {_WHY}"


def checked(program: Program) -> dict[str, str]:
    """Raises or warns of each problem, and returns them by their leaves' names."""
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
    versions = collections.defaultdict(list)  # A call, and then its revisions.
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
        # A factor that comes from the steps, as a clip's does, has measured their rounding.
        elif _Form.CHANGED_WEIGHT in outside or any(
            program.needs([last.place], x.place) for x in stale
        ):
            found[last.step.name] = _CHANGED
        # Version by version, since a trial step's weights may be cast back where the real one's are not.
        elif any(leaving[leaf] & _RIGHT_SUMS == {_Form.WIDE_SUM} for leaf in leaves):
            found[last.step.name] = _WIDENED
        # A new weight that stays inside the program may be only for an average. And a master moves
        # even if nothing is added at all.
        elif _Form.NEW_WEIGHT not in outside and (
            outside or (last.step.has_master and not is_added)
        ):
            found[last.step.name] = _UNSEEN if outside == {_Form.SAME} else _CHANGED
    return found


def _followed(program: Program) -> tuple[dict[_Leaf, set[_Form]], dict[_Leaf, set[_Form]]]:
    """The forms that each step takes, and those that reach a result, a loop's end or the next step."""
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
    """What becomes of a form in a node that reads it."""
    others = [x for x in node.inputs if x is not value]
    dtypes = [getattr(x.type, "dtype", None) for x in node.outputs]
    is_narrow = dtypes == [leaf.param.type.dtype]
    if form is _Form.WIDE_SUM and is_narrow:
        yield node.outputs[0], _Form.NEW_WEIGHT
    elif _keeps_values(program, node, form, others, held):
        if form is _Form.OLD_WEIGHT and node.name == "add" and not is_narrow:
            form = _Form.OTHER_SUM  # Even an update of zeros can widen the weight.
        is_paired = len(node.inputs) == len(node.outputs)  # As in a `device_put` of several.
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
    """What a sum or difference with another array is, if it has the weight in it."""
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
    if node.name in ("mul", "add") and others:  # By a flag, as `optax.MultiSteps` does, or by 1.
        return _is_neutral(program, others[0], int(node.name == "mul"))
    if node.name == "select_n" and form is _Form.SAME:  # Any other choice than zero is a change.
        return all(x in held or _is_neutral(program, x, 0) for x in others[1:])
    is_bounded = node.name in _BOUNDS and form not in (_Form.SAME, _Form.CHANGED)
    return isinstance(node, Crossing) or node.name in MOVES or node.name == "select_n" or is_bounded


def _is_neutral(program: Program, value: Value, number: int) -> bool:
    """Whether it is surely that number everywhere, or in the case of 1, a flag."""
    if value.is_literal or (number and value.type.dtype == jnp.bool):
        return value.type.dtype == jnp.bool or value.constant == number
    node = program.maker(value)
    # A loop's carry is its first value only in the first round.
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
