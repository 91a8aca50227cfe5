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
REPLACED = (
    "the weights are not those that the last updates gave, and outside `jit` a change to the updates "
    "is rounded away; unless you replaced the weights on purpose, make this optimizer the last "
    "transformation, and add its updates with `jk.apply_updates`"
)

# Each element of the result is an element of an operand, or a cast of one.
_MOVES = frozenset(
    {"copy", "pvary", "sharding_constraint", "layout_constraint", "reshard", "device_put", "name"}
    | {"reshape", "squeeze", "broadcast_in_dim", "transpose", "all_gather", "stop_gradient"}
    | {"slice", "dynamic_slice", "split", "concatenate", "stack", "convert_element_type"}
)
_BOUNDS = ("max", "min", "clamp")  # By which a program keeps its new weights in a range.


class _Form(enum.Enum):
    """What an array is of a whole step."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    WIDE_SUM = enum.auto()  # The weight plus the step, not yet cast back to 16 bits.
    NEW_WEIGHT = enum.auto()
    CHANGED_WEIGHT = enum.auto()  # The weight plus something else that is made from the step.


class _Leaf(NamedTuple):
    step: WholeStep
    gradient: Value
    param: Value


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
    # A step and its revision have the same gradient and weight.
    versions = collections.defaultdict(list)
    forms, leaving = _followed(program)
    for leaf in forms:
        versions[leaf.gradient, leaf.param].append(leaf)
    found = {}
    for leaves in versions.values():
        step = max((leaf.step for leaf in leaves), key=lambda step: step.factors)
        sums = {
            (leaf.step.factors, form is _Form.CHANGED_WEIGHT)
            for leaf in leaves
            for form in forms[leaf] - {_Form.SAME, _Form.CHANGED}
        }
        outside = set().union(*(leaving[leaf] for leaf in leaves))
        if step.has_master and any(factors < step.factors for factors, _ in sums):
            problem = _TWO_FACTORS
        elif any(is_changed for _, is_changed in sums):
            problem = _CHANGED
        elif _Form.NEW_WEIGHT in outside:  # One that stays inside may be only for an average.
            continue
        elif _Form.WIDE_SUM in outside:
            problem = _WIDENED
        elif outside or (step.has_master and not sums):  # A master moves even if nothing is added.
            problem = _UNSEEN if outside == {_Form.SAME} else _CHANGED
        else:
            continue
        found[step.name] = problem
    return found


def _followed(program: Program) -> tuple[dict[_Leaf, set[_Form]], dict[_Leaf, set[_Form]]]:
    """The forms that each step takes, and those in which it leaves the program, a loop, or for the next step."""
    held: dict[Value, set[tuple[_Leaf, _Form]]] = collections.defaultdict(set)
    forms: dict[_Leaf, set[_Form]] = {}
    leaving: dict[_Leaf, set[_Form]] = collections.defaultdict(set)
    exits = list(program.outputs)
    for node in program.nodes:
        if isinstance(node, Crossing) or node.name not in BODIES:
            for value in (value for value in node.inputs if value in held):
                for leaf, form in held[value]:
                    for result, new in _next_forms(program, node, value, leaf, form, held):
                        held[result].add((leaf, new))
        elif node.name != "cond":
            exits += node.outputs
        operation = node.eqn.params.get("operation")
        for step in getattr(operation, "whole_steps", ()):
            leaf = _Leaf(step, node.inputs[step.gradient], node.inputs[step.param])
            forms[leaf] = set()
            exits.append(leaf.param)
            for place, form in ((step.update, _Form.SAME), (step.new_param, _Form.NEW_WEIGHT)):
                if place is not None:
                    held[node.outputs[place]].add((leaf, form))
    for found, values in ((forms, list(held)), (leaving, exits)):
        for leaf, form in (pair for value in values for pair in held.get(value, ())):
            found[leaf].add(form)
    return forms, leaving


def _next_forms(
    program: Program,
    node: Node,
    value: Value,
    leaf: _Leaf,
    form: _Form,
    held: dict[Value, set[tuple[_Leaf, _Form]]],
) -> Iterator[tuple[Value, _Form]]:
    """What becomes of a form in a node that reads it."""
    others = [x for x in node.inputs if x is not value]
    dtypes = [getattr(x.type, "dtype", None) for x in node.outputs]
    if form is _Form.WIDE_SUM and dtypes == [leaf.param.type.dtype]:
        yield node.outputs[0], _Form.NEW_WEIGHT
    elif form is _Form.CHANGED_WEIGHT:
        return
    elif _keeps_values(program, node, others) or (
        form is _Form.NEW_WEIGHT and node.name in _BOUNDS
    ):
        is_paired = len(node.inputs) == len(node.outputs)  # As in a `device_put` of several.
        results = [node.outputs[node.inputs.index(value)]] if is_paired else node.outputs
        yield from ((result, form) for result in results)
    elif form in (_Form.SAME, _Form.CHANGED):
        if node.name in ("add", "sub") and others:
            sources = _sources(program, others[0])
            is_old = not sources.isdisjoint(_sources(program, leaf.param))
            is_new = any(
                other.param is leaf.param and state not in (_Form.SAME, _Form.CHANGED)
                for source in sources
                for other, state in held.get(source, ())
            )
            if is_old and form is _Form.SAME and node.name == "add":
                is_wide = dtypes != [leaf.param.type.dtype]
                yield node.outputs[0], _Form.WIDE_SUM if is_wide else _Form.NEW_WEIGHT
                return
            if is_old or is_new:
                yield node.outputs[0], _Form.CHANGED_WEIGHT
                return
        for result, dtype in zip(node.outputs, dtypes, strict=True):
            # A norm or a comparison is no update any more.
            is_summary = value.type.shape and not getattr(result.type, "shape", ())
            if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and not is_summary:
                yield result, _Form.CHANGED


def _keeps_values(program: Program, node: Node, others: list[Value]) -> bool:
    if node.name == "mul" and others:  # By 1, or by a flag, as `optax.MultiSteps` does.
        return any(
            x.type.dtype == jnp.bool or (x.is_literal and x.constant == 1)
            for x in _sources(program, others[0])
        )
    return isinstance(node, Crossing) or node.name in _MOVES or node.name == "select_n"


def _sources(program: Program, value: Value) -> set[Value]:
    """The value, and those from which it is only moved or cast."""
    found = [value]
    for source in found:
        node = program.maker(source)
        if node and (isinstance(node, Crossing) or node.name in _MOVES):
            is_paired = len(node.inputs) == len(node.outputs)
            found += [node.inputs[node.outputs.index(source)]] if is_paired else node.inputs
    return set(found)
