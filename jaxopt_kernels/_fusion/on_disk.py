"""The state of `fuse` in files, which hold its slots as if they were an ordinary optimizer's."""

import collections
import dataclasses

import jax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import OffloadedState
from jaxopt_kernels._common.trees import Leaves, is_masked, is_placeholder
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._fusion import layout
from jaxopt_kernels._fusion.formats import Recipe
from jaxopt_kernels._fusion.slots import slots_of
from jaxopt_kernels._offload import catalog, disk, split
from jaxopt_kernels._offload.survey import Survey
from jaxopt_kernels._optimizer.definition import Slot
from jaxopt_kernels._optimizer.initial import Blank, checked_size
from jaxopt_kernels.reference import blocks

_UNEVEN = (
    "On disk, every leaf of `fuse` must have the same slots, which start at one constant and have one "
    "`state_dtype`. Offload to host memory, or give each part of a partition its own jk.offload."
)


class OnDisk:
    def __init__(self, tier: disk.Disk, recipe: Recipe, params: Tree, state: State = None) -> None:
        """`state` is None when this is made for `init`."""
        if params is None:
            raise ValueError(
                "On disk, `fuse` needs `params`: call `update(gradients, state, params)`."
            )
        self._tier, self._recipe, self._tree = tier, recipe, params
        self.blank, leaves = layout.blank_state(recipe, params), Leaves(params, "params")
        inner, precision = self.blank if recipe.is_precise else (self.blank, None)
        arrays, slots = jax.tree.leaves(inner), slots_of(self.blank, leaves)
        self._params = {leaves.short_names[i]: leaves.values[i] for i in slots}

        options = recipe.definition.options
        if all(arrays[slot.place].dtype == "float32" for found in slots.values() for slot in found):
            # Every slot is float32, so the files must be too. The keywords may ask for fewer bits,
            # where those would not be safe for this transformation.
            options = dataclasses.replace(
                options, state_dtype="float32" if precision else None, seed=None
            )

        def described(name: str, place: int, field: str) -> Slot:
            scales = precision and precision.scales.get(field, {}).get(name)
            dtype, is_unsigned = arrays[place].dtype, arrays[place].dtype in blocks.UNSIGNED
            return Slot(
                "", None if precision else dtype, (scales or arrays[place]).value, is_unsigned
            )

        by_size = sorted(slots, key=lambda index: -leaves.values[index].size)
        example = [
            described(leaves.short_names[i], *slot) for i in by_size[:1] for slot in slots[i]
        ]
        fields = [f"slot{i}" for i in range(len(example))]
        self._definition = dataclasses.replace(
            recipe.definition,
            options=options,
            state_class=collections.namedtuple("FusedSlots", fields),
            slots=[slot._replace(field=x) for slot, x in zip(example, fields, strict=True)],
        )
        self._mesh, spread = None, split.split_in(getattr(state, "handle", None))
        if state is None:
            spread, self._mesh = split.of(Leaves(self._params, "params"))
        self._plain = tier.survey(self._definition, self._params, spread)
        in_files, locations, place = self._plain

        # Pairs each `Blank` of the state of `fuse` with the `Blank` that stands for it in the state
        # of the ordinary optimizer, which describes the files.
        pairs = []
        for index, leaf_slots in slots.items():
            name = leaves.short_names[index]
            if len(leaf_slots) != len(example):
                raise ValueError(_UNEVEN)
            for (position, field), slot, column in zip(
                leaf_slots, self._definition.slots, in_files[0], strict=True
            ):
                pairs.append((arrays[position], column[name]))
                if precision and name in precision.scales.get(field, ()):
                    pairs.append(
                        (
                            precision.scales[field][name],
                            in_files[-1].scales.get(slot.field, {}).get(name),
                        )
                    )
        if precision and recipe.definition.options.master_weights:
            remainders = leaves.matching(precision.remainders, "state's remainders")
            theirs = in_files[-1].remainders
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
        self._survey = Survey(
            self.blank, {a: locations[b] for a, b in pairs if b in locations}, place
        )
        catalog.listings.setdefault(self._survey.listing.key, self._survey.listing)

    def init(self) -> OffloadedState:
        checked_size(self._definition.options, self._plain.blank)
        starts_run = not is_placeholder(self._tree)
        return OffloadedState(
            self._tier.first_handle(self._plain, self._mesh, starts_run),
            layout.first_state(self._recipe, self._tree, self.blank, self._survey.resident),
        )

    def access(self, state: OffloadedState) -> disk.DiskAccess:
        check.state(state, OffloadedState, "jk.offload with a directory")
        return disk.DiskAccess(state, self._survey)
