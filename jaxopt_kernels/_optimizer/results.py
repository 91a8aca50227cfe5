"""Stage 4 of an update: binds a call, and notes what is known of its results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jaxopt_kernels._dense.step import Outputs, flat
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.request import Leaf
from jaxopt_kernels._xla import guards, native, notes, primitive, shards
from jaxopt_kernels.reference.blocks import CODES


class Outcome(NamedTuple):
    leaves: dict[int, Outputs[jax.Array]]  # By the leaf's index.
    shared: Sequence[jax.Array]  # The new values of the call's `shared`.
    norms: Sequence[jax.Array]

    @property
    def state(self) -> list[jax.Array]:
        return [*(array for leaf in self.leaves.values() for array in leaf.state), *self.shared]


def noted(call: Call, leaves: Mapping[int, Leaf], guard: guards.Guard | None) -> Outcome:
    step = call.step
    if _can_measure(call):
        # Unless `jk.global_norm` takes them, the norms are dropped like any unused result.
        step = dataclasses.replace(step, measures=(True, True))  # type: ignore[call-arg]
    operands = *flat(call.inputs.values()), *call.extra, *call.shared
    arrays = primitive.run(step, call.scalars, *operands)
    outputs = dict(zip(call.inputs, step.outputs(arrays), strict=True))
    further = arrays[len(flat(outputs.values())) :]
    shared, norms = further[: len(call.shared)], further[len(call.shared) :]
    for place, (index, (new_param, update, state)) in enumerate(outputs.items()):
        leaf = leaves[index]
        assert update is not None
        for array, vector in zip((update, new_param), norms, strict=False):
            notes.attach(array, notes.Measured(vector, place))  # type: ignore[arg-type]
        if update.dtype != leaf.update_dtype:
            update = update.astype(leaf.update_dtype)
        if leaf.storage.scaled:  # The step may have split scales that the user keeps whole.
            pairs = zip(state, leaf.state, strict=False)
            state = tuple(
                x if old.dtype in CODES else shards.resharded(x, shards.spec_of(old))
                for x, old in pairs
            )
        if guard:
            # The kernel has already obeyed the skip flag. The notes tell the wrapper that it need
            # not select between the new and the old values of these arrays.
            for new, old in zip((update, *state), (None, *leaf.state), strict=False):
                guard.note(new, old)
            if not (leaf.state and step.ends_with_state):
                guard.stateless_results[leaf] = update if new_param is None else new_param
        outputs[index] = Outputs(new_param, update, state)
    for new, old in zip(shared, call.shared, strict=True) if guard else ():
        guard.note(new, old)  # type: ignore[union-attr]
    return Outcome(outputs, shared, norms)


def _can_measure(call: Call) -> bool:
    return (
        call.step.can_measure
        and native.takes_shortcuts(call.step.backend)
        and all(leaf.writes_param for leaf in call.step.leaves)
        and not any(shards.varying_axes(arrays.gradient) for arrays in call.inputs.values())
    )
