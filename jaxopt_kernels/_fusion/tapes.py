"""Hands leaves that have tapes to the stages of an ordinary optimizer's update."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common.states import PrecisionState
from jaxopt_kernels._common.types import Shaped, State, StateClass, Tree
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import flat
from jaxopt_kernels._dense.tape_sums import TapeSums
from jaxopt_kernels._optimizer import calls, planning, request
from jaxopt_kernels._optimizer.definition import Definition, Rows, Slot
from jaxopt_kernels._xla import primitive
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.storage import Stored
from jaxopt_kernels.reference.tape import Tape

Tapes = Mapping[str, tuple[Tape, Sequence[Scalar]]]


@functools.cache
def _slots_class(count: int) -> StateClass:
    return collections.namedtuple("FusedSlots", [f"slot{i}" for i in range(count)])


def with_slots(template: Definition, slots: Sequence[Slot]) -> Definition:
    kind = _slots_class(len(slots))
    named = [slot._replace(field=field) for slot, field in zip(slots, kind._fields, strict=True)]
    return dataclasses.replace(template, state_class=kind, slots=named)


class Group:
    """Leaves with equally many slots, by their names, as the arguments of one optimizer."""

    def __init__(
        self,
        template: Definition,
        gradients: Mapping[str, jax.Array],
        leaves: Mapping[str, Stored],
        step: Shaped,
    ) -> None:
        self.gradients, self._leaves = dict(gradients), leaves
        first = next(iter(leaves.values()))
        self.params = (
            None if first.param is None else {name: own.param for name, own in leaves.items()}
        )
        options = copy.copy(template.options)
        is_scaled = any(x is not None for own in leaves.values() for x in own.scales)
        options.state_dtype = jnp.dtype("int8") if is_scaled else None  # Each array tells its own.
        slots = [Slot("", None if is_scaled else own.dtype) for own in first.slots]
        self.definition = with_slots(dataclasses.replace(template, options=options), slots)
        self.state = self._state(step)

    def _state(self, step: Shaped) -> State:
        def column(kind: str, slot: int | None = None) -> Tree:
            arrays = {name: getattr(own, kind) for name, own in self._leaves.items()}
            picked = {name: own if slot is None else own[slot] for name, own in arrays.items()}
            return {
                name: optax.MaskedNode() if own is None else own for name, own in picked.items()
            }

        definition, fields = self.definition, self.definition.state_class._fields
        state = (
            definition.state_class(*(column("slots", i) for i in range(len(fields)))),
            optax.EmptyState(),
        )
        if not definition.has_precision_state:
            return state
        remainders = (
            column("remainder") if definition.options.master_weights else optax.MaskedNode()
        )
        scales = {
            field: column("scales", fields.index(field)) for field in definition.scaled_fields
        }
        return *state, PrecisionState(step, remainders, scales)

    def running(self, tapes: Tapes, definition: Definition | None = None) -> Definition:
        reads_params = any(tape.reads_param for tape, _ in tapes.values())
        return dataclasses.replace(
            definition or self.definition, tapes=tapes, reads_params=reads_params
        )

    def sums(self, tapes: Tapes) -> dict[str, list[jax.Array]]:
        asked = request.checked(self.running(tapes), self.gradients, self.state, self.params)
        found = {}
        for call in calls.of(asked, planning.plan(asked, Rows.DENSE)):
            old = call.step
            leaves = tuple(
                leaf._replace(
                    writes_param=False, update_dtype=None, rule_needs_param=leaf.reads_param
                )
                for leaf in old.leaves
            )
            operation = TapeSums(old.backend, DenseStep(old.backend, old.rule, old.slots, leaves))
            sums = iter(primitive.run(operation, call.scalars, *flat(call.inputs.values())))
            for name in (leaf.about.name for leaf in leaves):
                found[name] = [next(sums) for _ in tapes[name][0].results]
        return found

    def stored(self, state: State) -> dict[str, Stored]:
        """Each leaf's arrays in a state like `self.state`."""
        precision, fields = state[-1], state[0]._fields
        return {
            name: old._replace(
                slots=[column[name] for column in state[0]],
                scales=[
                    None if own is None else precision.scales[field][name]
                    for own, field in zip(old.scales, fields, strict=True)
                ],
                remainder=None if old.remainder is None else precision.remainders[name],
            )
            for name, old in self._leaves.items()
        }
