"""Inside `shard_map`: a dense step in which two devices have parts of one block of scaled state."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.step import Inputs, Outputs, Step, as_rows, flat, of_elements
from jaxopt_kernels._xla import whole_rows
from jaxopt_kernels._xla.operation import Run


def leaves_of(step: Step, types: Sequence[ArrayType]) -> list[int]:
    """The leaves whose shards split a block of their state."""
    pairs = enumerate(zip(step.leaves, step.inputs(types[1:]), strict=True))
    return [i for i, (x, y) in pairs if x.storage.scaled and whole_rows.splits_blocks(y.gradient)]


def stepped(
    run: Run, types: Sequence[ArrayType], step: Step, *operands: jax.Array
) -> list[jax.Array]:
    """The other leaves take one call as usual, and these go one at a time."""
    sharing, inputs = leaves_of(step, types), list(step.inputs(operands[1:]))
    wholes, outputs = list(step.inputs(types[1:])), dict[int, Outputs[jax.Array]]()
    if others := [i for i in range(len(step.leaves)) if i not in sharing]:
        part, places = step.part(others, len(operands))
        on_shards, arrays = part.as_shards(
            [wholes[i].gradient for i in others], [operands[i] for i in places]
        )
        results = part.outputs(run(on_shards, *arrays, places=places))
        outputs.update(zip(others, results, strict=True))
    gradients = {x.about.name: y.gradient for x, y in zip(step.leaves, inputs, strict=True)}
    last: dict[int, Outputs[jax.Array]] = {}
    for i in sorted(sharing, key=lambda i: step.leaves[i].turn):
        # A leaf waits for the one before it, and until the backward pass has read its weight.
        awaited = [gradients.get(name) for name in step.leaves[i].awaits]
        leaf, _, last = jax.lax.optimization_barrier((inputs[i], awaited, last))
        outputs |= last
        part, _ = step.part([i], len(operands))
        last = {i: _by_whole_rows(run, part, wholes[i], operands[0], leaf)}
    outputs |= last
    return flat(outputs[i] for i in sorted(outputs))


def _by_whole_rows(
    run: Run, step: Step, types: Inputs[ArrayType], scalars: jax.Array, inputs: Inputs[jax.Array]
) -> Outputs[jax.Array]:
    """Of a step of one leaf."""
    (leaf,), arrays, wholes = step.leaves, of_elements(inputs), of_elements(types)
    step = dataclasses.replace(step, leaves=(leaf._replace(turn=0, awaits=()),))
    state = tuple(range(len(arrays) - len(inputs.state), len(arrays)))
    written = Outputs(1 if leaf.writes_param else None, None, state)
    if leaf.update_dtype is not None:
        written = written._replace(update=len(arrays))
        arrays.append(jnp.zeros_like(inputs.gradient, leaf.update_dtype))
        wholes.append(types.gradient)

    def work(first: jax.Array, rows: list[jax.Array]) -> tuple[dict[int, jax.Array], float]:
        operands = [scalars, *flat([as_rows(inputs, first, rows)])]
        results = run(step, *operands, places=[None] * len(operands))
        return dict(zip(flat([written]), results, strict=True)), 0.0

    arrays, _ = whole_rows.worked_on(wholes, arrays, work, skip=inputs.skip)
    return jax.tree.map(arrays.__getitem__, written)
