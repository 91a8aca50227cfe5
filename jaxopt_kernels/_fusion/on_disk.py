"""The state of `fuse` in files. They hold its slots as those of one ordinary optimizer."""

from collections.abc import Mapping

import jax
import optax

from jaxopt_kernels._common.states import FusedState, OffloadedState
from jaxopt_kernels._common.trees import Leaves, is_masked
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._fusion import layout
from jaxopt_kernels._fusion.slots import slots_of
from jaxopt_kernels._fusion.tapes import Group, Tapes, with_slots
from jaxopt_kernels._offload import catalog, disk
from jaxopt_kernels._optimizer.definition import Slot
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels.reference import blocks
from jaxopt_kernels.reference.storage import Stored

_UNEVEN = (
    "On disk, every leaf of `fuse` must have the same slots, which start at one constant and have one "
    "`state_dtype`. Offload to host memory, or give each part of a partition its own jk.offload."
)


class OnDisk:
    def __init__(self, tier: disk.Disk, recipe: layout.Recipe, params: Tree) -> None:
        if params is None:
            raise ValueError(
                "On disk, `fuse` needs `params`: call `update(gradients, state, params)`."
            )
        self._tier, self._recipe, self._tree = tier, recipe, params
        self.blank, leaves = layout.blank_state(recipe, params), Leaves(params, "params")
        inner, precision = self.blank if recipe.is_precise else (self.blank, None)
        arrays, slots = jax.tree.leaves(inner), slots_of(self.blank, leaves)
        self._params = {leaves.short_names[i]: leaves.values[i] for i in slots}

        def described(name: str, place: int, field: str) -> Slot:
            scales = precision and precision.scales.get(field, {}).get(name)
            dtype = None if recipe.is_precise else arrays[place].dtype
            return Slot(
                "", dtype, (scales or arrays[place]).value, arrays[place].dtype in blocks.UNSIGNED
            )

        largest = max(slots, key=lambda index: leaves.values[index].size)
        example = [described(leaves.short_names[largest], *own) for own in slots[largest]]
        self._definition = with_slots(recipe.definition, example)
        self._own, locations, listing = tier.survey(self._definition, self._params)

        # Each of our blanks, and the one in the files that stands for it.
        pairs = []
        for index, own in slots.items():
            name = leaves.short_names[index]
            if len(own) != len(example):
                raise ValueError(_UNEVEN)
            for (place, field), slot, column in zip(
                own, self._definition.slots, self._own[0], strict=True
            ):
                pairs.append((arrays[place], column[name]))
                if precision and name in precision.scales.get(field, ()):
                    pairs.append(
                        (
                            precision.scales[field][name],
                            self._own[-1].scales.get(slot.field, {}).get(name),
                        )
                    )
        if precision and recipe.definition.options.master_weights:
            remainders = leaves.matching(precision.remainders, "state's remainders")
            theirs = self._own[-1].remainders
            pairs += [
                (remainders[i], theirs[leaves.short_names[i]])
                for i in slots
                if not is_masked(remainders[i])
            ]
        if not all(
            isinstance(b, Blank)
            and a.value is not None
            and (a.dtype, a.value) == (b.dtype, b.value)
            for a, b in pairs
        ):
            raise ValueError(_UNEVEN)
        ours = disk.listing_of(
            listing.place, self.blank, {a: locations[b] for a, b in pairs if b in locations}
        )
        catalog.listings.setdefault(ours.key, ours)

    def init(self) -> OffloadedState:
        handle = self._tier.init(self._definition, self._params).handle
        return OffloadedState(
            handle,
            layout.first_state(self._recipe, self._tree, self.blank, lambda _: optax.MaskedNode()),
        )

    def opened(self, state: OffloadedState) -> State:
        """The state with a `Blank` for each array in the files. `step` then advances `handle`."""
        self.handle, resident = state
        self._step = resident.precision.step if isinstance(resident, FusedState) else None
        return disk.with_counts(self.blank, resident)

    def step(self, group: Group, tapes: Tapes) -> tuple[Tree, Mapping[str, Stored]]:
        resident = disk.resident_of(self._own)
        if self._definition.has_precision_state:
            resident = *resident[:-1], resident[-1]._replace(step=self._step)
        definition = group.running(tapes, self._definition)
        state = OffloadedState(self.handle, resident)
        updates, (self.handle, _) = self._tier.update(
            definition, group.gradients, state, group.params
        )
        return updates, group.stored(group.state)
