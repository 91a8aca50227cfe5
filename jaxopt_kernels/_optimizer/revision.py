"""Traces a step again, once the rest of the trace has shown what becomes of its updates.

A number that scales the updates, or parameters that `update` did not get, appear only after the
step. So when every update has been added to a parameter, the step is traced again with those, and
the arrays that the user holds are rebound to its results. The first step is then dead code.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._xla import guards, notes, rebinding
from jaxopt_kernels._xla.primitive import is_jit_tracer
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Scalar

Update = Callable[[Definition, Tree], tuple[Tree, State]]  # Takes the parameters too.


class _Sum(NamedTuple):
    update: jax.Array
    factor: Scalar
    param: jax.Array
    new_param: jax.Array


class Revision:
    def __init__(self, update: Update, definition: Definition, params: Tree, old: State) -> None:
        self._old = set(map(id, jax.tree.leaves(old)))
        self._update, self._params, self._scaled_later = update, params, set[str]()
        self._definition = dataclasses.replace(definition, scaled_later=self._scaled_later)
        self._guard, self._trace = guards.current(), get_opaque_trace_state()
        self._sums: dict[int, _Sum] = {}

    def first(self) -> tuple[Tree, State]:
        """The step as `update` was asked for it."""
        updates, self._state = self._update(self._definition, self._params)
        self._updates = Leaves(updates, "updates")
        self._given = (
            None if self._params is None else self._updates.matching(self._params, "params")
        )
        values = enumerate(self._updates.values)
        self._open = {i for i, own in values if own is not None and own.size != 0}
        for index in self._open:
            notes.attach(self._updates.values[index], notes.Revisable(self, index))
        return updates, self._state

    def scaled(self, index: int) -> None:
        if self._is_whole_step(index):
            self._scaled_later.add(self._updates.short_names[index])

    def _is_whole_step(self, index: int) -> bool:
        whole_steps = self._definition.options.whole_steps
        return (
            whole_steps
            and self._given is not None
            and is_16_bit(jnp.result_type(self._given[index]))
        )

    def added(
        self, note: notes.Revisable, update: jax.Array, param: jax.Array, new: jax.Array
    ) -> None:
        is_own = self._given is None or param is self._given[note.index]
        if note.index not in self._open or not is_own or param.dtype.kind in "iub":
            return
        self._sums.setdefault(note.index, _Sum(update, note.factor, param, new))
        if self._sums.keys() != self._open:
            return
        sums = self._sums
        held = [x for own in sums.values() for x in (own.update, own.new_param)]
        revised = self.revised({i: own.factor for i, own in sums.items()}, held)
        for index, own in sums.items() if revised else ():
            new_update = notes.cast_like(revised[index], own.update)
            if applied := notes.read(new_update, notes.Applied):
                rebinding.rebind([(own.update, new_update), (own.new_param, applied.new_param)])

    def revised(self, factors: Mapping[int, Scalar], held: list[jax.Array]) -> list[jax.Array]:
        """The new updates, by their leaves' indices, after rebinding the state; or none at all.

        `held` are the arrays that the caller means to replace.
        """
        leaves, self._open = self._open, set()
        scaled = {index: factor for index, factor in factors.items() if factor is not None}
        can_fold = self._definition.is_linear_in_rate if scaled else self._given is None
        params = self._given or [
            self._sums[i].param if i in self._sums else None
            for i in range(len(self._updates.values))
        ]
        state = [x for x in jax.tree.leaves(self._state) if isinstance(x, jax.core.Tracer)]
        # Counts, and the arrays of leaves without a gradient, do not come from the step.
        state = [x for x in state if id(x) not in self._old and (x.ndim or x.dtype != jnp.int32)]
        if not (
            can_fold
            and leaves == factors.keys()
            and self._trace == get_opaque_trace_state()
            and all(map(is_jit_tracer, [*held, *state, *(params[i] for i in leaves)]))
            and rebinding.works()
        ):
            return []
        # An update that something else reads keeps the first step alive, and the two would clash.
        firsts = [self._updates.values[i] for i in leaves if not self._is_whole_step(i)]
        if not rebinding.read_so_far(held[0]).isdisjoint(map(id, [*held, *state, *firsts])):
            return []
        with guards.resumed(self._guard):
            definition = dataclasses.replace(
                self._definition, later_factors=scaled, scaled_later=set()
            )
            updates, new_state = self._update(
                definition,
                self._updates.unflatten(params) if self._params is None else self._params,
            )
        wanted = set(map(id, state))
        pairs = zip(jax.tree.leaves(self._state), jax.tree.leaves(new_state), strict=True)
        rebinding.rebind((old, new) for old, new in pairs if id(old) in wanted and old is not new)
        return Leaves(updates, "updates").values


def settled(updates: Tree) -> Tree:
    """For a wrapper, whose inner updates are applied as they are: folds in any scaling of them now."""
    leaves, structure = jax.tree.flatten(updates)
    found: dict[Revision, dict[int, tuple[int, Scalar]]] = {}
    for place, update in enumerate(leaves):
        if (note := notes.read(update, notes.Revisable)) and isinstance(note.revision, Revision):
            found.setdefault(note.revision, {})[note.index] = place, note.factor
    for revision, own in found.items():
        if any(factor is not None for _, factor in own.values()):
            held = [leaves[place] for place, _ in own.values()]
            revised = revision.revised({i: factor for i, (_, factor) in own.items()}, held)
            for index, (place, _) in own.items() if revised else ():
                leaves[place] = notes.cast_like(revised[index], leaves[place])
    return jax.tree.unflatten(structure, leaves)
