"""Decides, from the graph of an `update`, which leaves run on tapes and what XLA must compute."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense import taping
from jaxopt_kernels._dense.expressions import (
    Expression,
    Expressions,
    Number,
    Term,
    without_condition,
)
from jaxopt_kernels._dense.taping import Recording
from jaxopt_kernels._xla.graph import Graph, Node, Value
from jaxopt_kernels.reference import tape


class LeafValues(NamedTuple):
    inputs: Sequence[Value | None]  # The gradient, the parameter and the slots.
    outputs: Sequence[Value]  # The update and the new slots.
    # For each output: the dtype to which storing it rounds it anyway, if there is one.
    stored_as: Sequence[np.dtype | None]


@dataclasses.dataclass
class Stage:
    """A stage before the step: XLA runs the `nodes`, then one call takes the leaves' `sums`."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    sums: dict[int, tuple[Recording, list[Value]]] = dataclasses.field(default_factory=dict)


class Analysis(NamedTuple):
    steps: dict[int, Recording]
    obstacles: dict[int, str]  # For each leaf that is not in `steps`: why it stays in XLA.
    stages: list[Stage]


def analysed(
    graph: Graph, leaves: Mapping[int, LeafValues], refused: Mapping[int, str]
) -> Analysis:
    """`refused` are leaves that cannot have a tape, whatever their arithmetic."""
    inputs = {
        value: (index, place)
        for index, leaf in leaves.items()
        for place, value in enumerate(leaf.inputs)
        if value is not None and index not in refused
    }
    found = Expressions(graph, inputs)
    steps, obstacles = {}, dict(refused)
    for index in leaves.keys() - refused.keys():
        recorded = _recorded(index, leaves[index], found)
        if isinstance(recorded, str):
            obstacles[index] = recorded
        else:
            steps[index] = recorded
    steps = dict(sorted(steps.items()))

    summands = _hoist_conditions(
        graph, {x: summand for x, summand in found.sums.items() if summand.leaf in steps}
    )

    # A value's level is the first stage in which it is available. A sum is taken at the end of the
    # stage that computes the scalars on which its elements depend, so it is available one stage
    # later.
    levels: dict[Value, int] = collections.defaultdict(int)
    stages, stage_of, last_effect = [Stage()], {}, 0
    for node in graph.nodes:
        level = max((levels[operand] for operand in node.inputs), default=0)
        if node.eqn.effects:  # Prints, callbacks and writes to a `Ref` keep their order.
            level = last_effect = max(level, last_effect)
        stage_of[id(node)] = level
        if node.outputs and (value := node.outputs[0]) in summands:
            index, term = summands[value]
            if alone := taping.recorded([term]):
                first = max((levels[needed] for needed in alone.needs), default=0)
                stages += [Stage() for _ in range(first + 2 - len(stages))]
                values = [*stages[first].sums.get(index, (None, []))[1], value]
                recording = taping.recorded([summands[total][1] for total in values])
                if recording and len(values) <= tape.MOST_RESULTS:
                    stages[first].sums[index], level = (recording, values), first + 1
        levels.update(dict.fromkeys(node.outputs, level))

    _wait_for_sums(graph, steps, stages)
    kept = collections.Counter(graph.outputs)
    kept.subtract(value for index in steps for value in leaves[index].outputs)
    sums = [leaf_sums for stage in stages for leaf_sums in stage.sums.values()]
    needs = [value for taped in (*steps.values(), *(x for x, _ in sums)) for value in taped.needs]
    needs += [value for value, count in kept.items() if count > 0]
    for node in graph.leading_to(needs, (value for _, values in sums for value in values)):
        stages[stage_of[id(node)]].nodes.append(node)
    return Analysis(steps, obstacles, stages)


def _wait_for_sums(graph: Graph, steps: dict[int, Recording], stages: Sequence[Stage]) -> None:
    """Makes each leaf's step wait for its sums, even if the step does not need their values.

    A sum that only goes into the new state is added to the step's numbers, where the tape ignores
    it. Without that order, XLA would copy the arrays that the sum reads and the step overwrites.
    """
    needs = {value for step in steps.values() for value in step.needs}
    sums = [value for stage in stages for _, values in stage.sums.values() for value in values]
    needs |= {value for node in graph.leading_to(needs, sums) for value in node.inputs}
    for stage in stages:
        for index, (_, values) in stage.sums.items():
            step = steps[index]
            if needs.isdisjoint(values) and len(step.numbers) < tape.MOST_NUMBERS:
                steps[index] = step._replace(numbers=(*step.numbers, Number(values[0])))


def _hoist_conditions(
    graph: Graph, sums: Mapping[Value, Expression]
) -> dict[Value, tuple[int, Term]]:
    """Returns each sum's leaf and summand, after moving scalar conditions out of the sums.

    In the graph, `sum(where(c, x, y))` becomes `where(c, sum(x), sum(y))`. Optax's `safe_norm`
    computes `c` from an earlier sum, so leaving `c` inside would cost another read of the leaf.
    """
    summands: dict[Value, tuple[int, Term]] = {}
    nodes = []
    for node in graph.nodes:
        term = sums.get(node.outputs[0]) if node.outputs else None
        if term is None or term.leaf is None:
            nodes.append(node)
        elif split := without_condition(term):
            # Each part starts as a copy of the original node. If a part gets no tape, XLA computes
            # the original sum in its place. That equals the part whenever the condition chooses it.
            parts = [Value(node.outputs[0].type) for _ in split[1:]]
            summands |= {
                part: (term.leaf, branch) for part, branch in zip(parts, split[1:], strict=True)
            }
            nodes += [node._replace(outputs=[part]) for part in parts]
            nodes.append(node._replace(inputs=[split[0], *parts], instead=_chosen))
        else:
            summands[node.outputs[0]] = term.leaf, term
            nodes.append(node)
    graph.nodes = nodes
    return summands


def _chosen(condition: jax.Array, if_false: jax.Array, if_true: jax.Array) -> list[jax.Array]:
    return [jnp.where(jnp.reshape(condition, ()), if_true, if_false)]


def _recorded(index: int, leaf: LeafValues, found: Expressions) -> Recording | str:
    if len(leaf.inputs) > 2 + tape.MOST_SLOTS:
        return f"it has over {tape.MOST_SLOTS} slots"
    results: list[Term] = []
    for value, dtype in zip(leaf.outputs, leaf.stored_as, strict=True):
        term = found.terms.get(value)
        if term is None and dtype is not None and value.type.dtype == dtype:
            term = found.rounded.get(value)
        if term is None and value in found.obstacles:
            return f"its step needs `{found.obstacles[value]}` of a whole array"
        if term is None or getattr(term, "leaf", None) not in (index, None):
            return "its step needs an array that is not its own"
        results.append(term)
    return taping.recorded(results) or "its step is too long for a tape"
