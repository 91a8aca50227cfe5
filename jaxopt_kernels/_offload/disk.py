"""The tier that keeps a state in files, and gives JAX a handle in its stead."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import OffloadedState
from jaxopt_kernels._common.trees import Leaves, is_masked, is_placeholder, is_trainable
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._offload import catalog, directories
from jaxopt_kernels._offload.disk_step import DiskStep
from jaxopt_kernels._offload.offloaded_step import check_one_device
from jaxopt_kernels._offload.place import (
    Location,
    Place,
    StoredArray,
    locations_of,
    stored_leaves_for,
)
from jaxopt_kernels._optimizer import initial, request
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.state import UnpackedState, field_of
from jaxopt_kernels._optimizer.transformation import Access, Tier
from jaxopt_kernels._xla.operation import KERNEL_DTYPES


@dataclasses.dataclass(frozen=True)
class Disk(Tier):
    directory: str
    budget: int
    # The `jk.offload`, whose directory is free again once it is gone. JAX's caches keep tiers alive.
    owner: weakref.ref[object] = dataclasses.field(compare=False)

    def init(self, definition: Definition, params: Tree) -> OffloadedState:
        check_one_device(params)
        blank, locations, listing = self.survey(definition, params)
        values = {location: array.value for array, location in locations.items()}
        handle = jax.device_put(listing.place.first_handle(values))

        def start_run(handle: jax.Array) -> jax.Array:
            directories.reserve(listing.place, self.owner)
            catalog.listings[listing.key] = listing
            return handle

        if is_placeholder(params):
            pass  # The directory belongs to the real parameters' run.
        elif isinstance(handle, jax.core.Tracer):
            # Only when the program runs, since `jax.eval_shape` traces `init` too.
            handle_type = jax.ShapeDtypeStruct(handle.shape, jnp.uint32)
            handle = jax.pure_callback(start_run, handle_type, handle)
        else:
            start_run(handle)
        return OffloadedState(handle, resident_of(initial.checked_size(definition.options, blank)))

    def access(self, definition: Definition, gradients: Tree, state: State, params: Tree) -> Access:
        check.state(state, OffloadedState, "jk.offload with a directory")
        request.check_call(definition, state.resident, params)
        like = _params_of_init(definition, gradients, state, params)
        return DiskAccess(state, *self.survey(definition, like))

    def survey(
        self, definition: Definition, params: Tree
    ) -> tuple[State, dict[Blank, Location], catalog.Listing]:
        """The first state, where in the files its arrays lie, and the catalog's entry for it."""
        blank, leaves = initial.blank_state(definition, params), Leaves(params, "params")
        unpacked, slots = UnpackedState(definition, leaves, blank), len(definition.slots)
        locations: dict[Blank, Location] = {}
        shapes: list[tuple[int, ...]] = []
        for index, param in leaves.types():
            storage, arrays = unpacked.of_leaf(index, param)
            for array in filter(is_trainable, (param, *arrays)):
                _check_dtype(leaves, index, array)
            if arrays and param.size:
                locations.update(
                    zip(arrays, locations_of(len(shapes), slots, storage), strict=True)
                )
                shapes += [param.shape] * stored_leaves_for(slots)
        place = Place(
            self.directory,
            self.budget,
            definition.state_class.__name__,
            tuple(slot.field for slot in definition.slots),
            tuple((location, StoredArray.like(array)) for array, location in locations.items()),
            tuple(shapes),
        )
        return blank, locations, listing_of(place, blank, locations)


def listing_of(place: Place, blank: State, locations: dict[Blank, Location]) -> catalog.Listing:
    entries = tuple(
        (StoredArray.like(x), locations.get(x)) if isinstance(x, Blank) else None
        for x in jax.tree.leaves(blank, is_masked)
    )
    return catalog.Listing(place, catalog.names_in(blank), entries)


def resident_of(state: State) -> State:
    return initial.filled(state, lambda _: optax.MaskedNode())


class DiskAccess(Access):
    is_offloaded = True

    def __init__(
        self,
        state: OffloadedState,
        blank: State,
        locations: dict[Blank, Location],
        listing: catalog.Listing,
    ) -> None:
        counts = jax.tree.leaves(state.resident)
        if len(counts) != len(jax.tree.leaves(resident_of(blank))):
            raise ValueError("`state` was made by an optimizer with other schedules.")
        self.state = jax.tree.map(lambda x: x if isinstance(x, Blank) else counts.pop(0), blank)
        self._old, self._locations, self._place = state, locations, listing.place
        directories.join(listing.place)
        # A process may step a stored handle without any `init`, and then save a checkpoint.
        catalog.listings.setdefault(listing.key, listing)

    def moved(self, call: Call) -> Iterator[Call]:
        """A call for the leaves that have no state, and one for those whose state is in the files."""
        common = call.step.backend, call.step.rule, call.step.slots
        plans = dict(zip(call.inputs, call.step.leaves, strict=True))
        if stateless := {i: arrays for i, arrays in call.inputs.items() if not arrays.state}:
            yield Call(
                DenseStep(*common, tuple(plans[i] for i in stateless)), call.scalars, stateless
            )
        if stored := {i: arrays for i, arrays in call.inputs.items() if arrays.state}:
            leaves = (
                plans[i]._replace(stored=self._locations[x.state[0]][0]) for i, x in stored.items()
            )
            step = DiskStep(*common, tuple(leaves), self._place)
            inputs = {i: arrays._replace(state=()) for i, arrays in stored.items()}
            yield Call(step, call.scalars, inputs, shared=[jnp.asarray(self._old.handle)])

    def closed(self, state: State, shared: Sequence[jax.Array]) -> OffloadedState:
        (handle,) = shared or [self._old.handle]
        counts = [x for x in jax.tree.leaves(state) if not isinstance(x, Blank)]
        return OffloadedState(
            handle, jax.tree.unflatten(jax.tree.structure(self._old.resident), counts)
        )


def _params_of_init(
    definition: Definition, updates: Tree, state: OffloadedState, params: Tree
) -> Tree:
    """A tree like the one that `init` got, with None in the same places.

    The state does not hold its arrays' shapes and dtypes, so they are derived from this again.
    Without `params`, the gradients stand in.
    """
    gradients = Leaves(updates, "gradients")
    for index, gradient in gradients.arrays().items():
        _check_dtype(gradients, index, gradient)
    field = definition.slots[0].field if definition.slots else "remainders"
    likes = gradients.values if params is None else gradients.matching(params, "params")
    pairs = zip(likes, gradients.matching(field_of(state.resident, field), "state"), strict=True)
    return gradients.unflatten([None if mark is None else like for like, mark in pairs])


def _check_dtype(leaves: Leaves, index: int, array: Shaped) -> None:
    if array.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"jk.offload with a directory takes float32, bfloat16 and float16, but "
            f"{leaves.name(index)} has {array.dtype}. Keep it in memory with `optax.partition`."
        )
