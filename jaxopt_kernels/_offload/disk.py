"""The tier that keeps a state in files. JAX holds only a *handle*, a small array that names it."""

import dataclasses
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import OffloadedState
from jaxopt_kernels._common.trees import Leaves, is_placeholder
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._offload import catalog, directories, orbax_guard, split, survey
from jaxopt_kernels._offload.disk_step import DiskStep
from jaxopt_kernels._offload.split import Handles, Split, split_in
from jaxopt_kernels._offload.survey import Survey
from jaxopt_kernels._optimizer import initial, request
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.state import field_of
from jaxopt_kernels._optimizer.transformation import Access, Tier
from jaxopt_kernels._xla import shards


@dataclasses.dataclass(frozen=True)
class Disk(Tier):
    directory: str
    budget: int
    # The `jk.offload` that made this tier. Once it is collected, the directory is free again. The
    # tier itself cannot serve as the owner, since JAX's caches keep tiers alive.
    owner: weakref.ref[object] = dataclasses.field(compare=False)

    def init(self, definition: Definition, params: Tree) -> OffloadedState:
        spread, mesh = split.of(Leaves(params, "params"))
        found = self.survey(definition, params, spread)
        initial.checked_size(definition.options, found.blank)
        # An `init` on a placeholder does not reserve the directory, which belongs to the run with
        # the real parameters.
        handle = self.first_handle(found, mesh, starts_run=not is_placeholder(params))
        return OffloadedState(handle, initial.filled(found.blank, found.resident))

    def survey(self, definition: Definition, params: Tree, spread: Split | None) -> Survey:
        orbax_guard.install()
        return survey.of(definition, params, spread, self.directory, self.budget)

    def first_handle(self, found: Survey, mesh: shards.Mesh, starts_run: bool) -> Tree:
        place, listing = found.place, found.listing
        words = place.first_handle({at: blank.value for blank, at in found.locations.items()})
        _warn_of_whole_leaves_on_the_devices(found)

        def start_run(handle: np.ndarray) -> np.ndarray:
            if starts_run:
                directories.reserve(place.named_by(handle), self.owner)
                catalog.listings[listing.key] = listing
            return handle

        def started(handle: jax.Array) -> jax.Array:
            if not (starts_run and isinstance(handle, jax.core.Tracer)):
                return start_run(handle)  # type: ignore[arg-type, return-value]
            # A callback reserves the directory only when the program runs. Doing so while tracing
            # would be wrong, since `jax.eval_shape` traces `init` too.
            return jax.pure_callback(
                start_run, jax.ShapeDtypeStruct(handle.shape, jnp.uint32), handle
            )

        if (spread := place.split) is None:
            return started(jax.device_put(words))
        if isinstance(mesh, jax.sharding.Mesh) and not isinstance(jnp.zeros(()), jax.core.Tracer):
            rows = np.array([[*np.asarray(words), i] for i in range(spread.count)], np.uint32)
            sharding = jax.NamedSharding(mesh, jax.P(spread.names))
            made = jax.make_array_from_callback(rows.shape, sharding, lambda i: start_run(rows[i]))
            return Handles(made, spread)

        def on_each_device(words: jax.Array) -> jax.Array:
            return started(jnp.append(words, jnp.uint32(jax.lax.axis_index(spread.names)))[None])

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            mapped = jax.shard_map(
                on_each_device, out_specs=jax.P(spread.names), in_specs=jax.P(), check_vma=False
            )
            return Handles(mapped(jnp.asarray(words)), spread)

    def access(self, definition: Definition, gradients: Tree, state: State, params: Tree) -> Access:
        check.state(state, OffloadedState, "jk.offload with a directory")
        request.check_call(definition, state.resident, params)
        like = _params_of_init(definition, gradients, state, params)
        return DiskAccess(state, self.survey(definition, like, split_in(state.handle)))


def _warn_of_whole_leaves_on_the_devices(found: Survey) -> None:
    blanks = (x for x in jax.tree.leaves(found.blank) if isinstance(x, Blank))
    if kept := [x for x in blanks if found.is_on_device(x) and x not in found.locations]:
        warnings.warn(
            f"{sum(math.prod(x.shape) * x.dtype.itemsize for x in kept):,} bytes of the state stay "
            f"on the devices, such as those of a leaf of shape {kept[0].param.shape}. Its shards end "
            "inside a word of 4-bit codes, or inside a block of very long rows. Split it along "
            "another axis, or into multiples of 128 columns.",
            stacklevel=2,
        )


class DiskAccess(Access):
    is_offloaded = True

    def __init__(self, state: OffloadedState, found: Survey) -> None:
        self._old, self._found, place = state, found, found.place
        kept = [
            x
            for x in jax.tree.leaves(found.blank)
            if not isinstance(x, Blank) or found.is_on_device(x)
        ]
        if len(kept) != len(given := jax.tree.leaves(state.resident)):
            raise ValueError("`state` was made by an optimizer with other schedules.")
        # The scales of blocks that devices share stay on the devices, but the optimizer sees a
        # `Blank` for them, as for the arrays on disk. They reach the step as operands next to the
        # handle.
        pairs = list(zip(kept, given, strict=True))
        self._scales = {x: y for x, y in pairs if isinstance(x, Blank) and x in found.locations}
        self._scales = dict(sorted(self._scales.items(), key=lambda x: found.locations[x[0]]))
        arrays = iter(y for x, y in pairs if not (isinstance(x, Blank) and x in self._scales))
        self.state = jax.tree.map(lambda x: x if self._is_hidden(x) else next(arrays), found.blank)
        directories.join(place)
        # A process may step a stored handle without any `init`, and then save a checkpoint.
        catalog.listings.setdefault(found.listing.key, found.listing)

    def _is_hidden(self, leaf: object) -> bool:
        return isinstance(leaf, Blank) and (
            leaf in self._scales or not self._found.is_on_device(leaf)
        )

    def moved(self, call: Call) -> Iterator[Call]:
        """Yields one call for the leaves whose state is on disk, and one for any other leaves."""
        common, place = (call.step.backend, call.step.rule, call.step.slots), self._found.place
        plans = dict(zip(call.inputs, call.step.leaves, strict=True))
        stored = {
            i: self._found.locations[x.state[0]][0]
            for i, x in call.inputs.items()
            if x.state and isinstance(x.state[0], Blank)
        }
        if others := {i: arrays for i, arrays in call.inputs.items() if i not in stored}:
            yield Call(DenseStep(*common, tuple(plans[i] for i in others)), call.scalars, others)
        if not stored:
            return
        handle, inputs = self._handle(), {}
        for i, number in stored.items():
            # On an Explicit mesh, a leaf is stepped where its state is.
            gradient, param = jax.tree.map(
                lambda x, spec=place.leaves[number].spec: shards.resharded(x, spec, handle),
                call.inputs[i][:2],
            )
            inputs[i] = call.inputs[i]._replace(gradient=gradient, param=param, state=())
        leaves = tuple(plans[i]._replace(stored=number) for i, number in stored.items())
        scales = (
            shards.resharded(x, place.leaves[self._found.locations[blank][0]].spec, handle)
            for blank, x in self._scales.items()
        )
        yield Call(DiskStep(*common, leaves, place), call.scalars, inputs, shared=[*scales, handle])

    def _handle(self) -> jax.Array:
        if (spread := self._found.place.split) is None:
            return jnp.asarray(self._old.handle)
        rows = jnp.asarray(self._old.handle.rows)
        mesh = jax.typeof(rows).sharding.mesh
        if mesh.manual_axes or (not mesh.empty and tuple(mesh.shape.items()) != spread.axes):
            raise ValueError(
                f"The state on disk was made for the mesh {dict(spread.axes)}, but this step is on "
                "another, or inside `shard_map`. Move it with jk.save_offloaded and "
                "jk.restore_offloaded."
            )
        return shards.resharded(rows, (spread.names,))

    def closed(self, state: State, shared: Sequence[jax.Array]) -> OffloadedState:
        new = dict(zip(self._scales, shared, strict=False)) if shared else self._scales
        arrays = [
            new[x] if isinstance(x, Blank) else x
            for x in jax.tree.leaves(state)
            if not isinstance(x, Blank) or x in new
        ]
        resident = jax.tree.unflatten(jax.tree.structure(self._old.resident), arrays)
        if not shared:
            return OffloadedState(self._old.handle, resident)
        spread = self._found.place.split
        return OffloadedState(Handles(shared[-1], spread) if spread else shared[-1], resident)


def _params_of_init(
    definition: Definition, updates: Tree, state: OffloadedState, params: Tree
) -> Tree:
    """A tree like the one that `init` got, with None in the same places.

    The state does not hold its arrays' shapes and dtypes, so they are derived from this again.
    Without `params`, the gradients stand in.
    """
    gradients = Leaves(updates, "gradients")
    for index, gradient in gradients.arrays().items():
        survey.check_dtype(gradients, index, gradient)
    field = definition.slots[0].field if definition.slots else "remainders"
    likes = gradients.values if params is None else gradients.matching(params, "params")
    pairs = zip(likes, gradients.matching(field_of(state.resident, field), "state"), strict=True)
    return gradients.unflatten([None if mark is None else like for like, mark in pairs])
