"""One optimizer step on dense leaves whose state is in files."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Tree
from jaxopt_kernels._dense import shared_blocks
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs, T, flat, of_elements, row_of
from jaxopt_kernels._offload.offloaded_step import OffloadedStep, all_skipped
from jaxopt_kernels._offload.place import Location, Place, locations_of, stored_leaves_for
from jaxopt_kernels._xla.operation import Lowering, NoKernelError, Operation, Overwritable, Placing
from jaxopt_kernels._xla.shards import Spec

# This is more than a dense step takes, since the disk sits idle between two calls.
_LEAVES_PER_CALL = 128


Plans = Mapping[int, LeafPlan]
Arrays = Mapping[int, Inputs[jax.Array]]
Results = dict[int, Outputs[jax.Array]]
# Runs one pass over the files. It takes the old handle, and returns the results and the new handle.
Pass = Callable[["DiskStep", jax.Array, Arrays, jax.Array], tuple[Results, jax.Array]]

_NOT_ON_SHARDS = (
    "The state on disk is split over a mesh, but this step cannot run on its shards. Pass the "
    "parameters and the state as arguments on that mesh, and do not set JAXOPT_KERNELS_PLAIN."
)


@dataclasses.dataclass(frozen=True, repr=False)
class DiskStep(OffloadedStep):
    """A `Step` without the state's arrays. Its last operand and result are the old and new handle.

    Before the handle come the scales of every stored leaf that shares blocks with other devices.
    """

    place: Place
    writes: bool = True
    # True for the step that runs a single pass. It takes the scales as part of each leaf's state,
    # and not as operands before the handle.
    is_one_pass: bool = dataclasses.field(default=False, kw_only=True)

    traits: ClassVar = {"state_in": "disk"}

    def check_devices(self, count: int) -> None:
        if count != (expected := self.place.split.count if self.place.split else 1):
            raise ValueError(
                f"The state on disk was made for {expected} device{'s' * (expected > 1)}, but this "
                f"step runs on {count}. Call `init` on parameters that are split as the state should "
                "be; on an Auto mesh, outside `jit`. To move a state, use jk.save_offloaded."
            )

    def runs_on(self, platform: str) -> bool:
        return super().runs_on(platform) and stored_leaves_for(self.slots) == 1

    def state_count(self, leaf: LeafPlan) -> int:
        return self.slots * (self.is_one_pass and self.place.leaves[leaf.stored].shares_blocks)

    def state_bytes(self, leaf: LeafPlan, state: Sequence[ArrayType]) -> int:
        arrays = present(map(self.place.arrays.get, self._locations(leaf)))
        spec, sizes = (
            self.place.leaves[leaf.stored].spec,
            dict(getattr(self.place.split, "axes", ())),
        )
        return sum(x.nbytes for x in arrays) * math.prod(sizes[x] for axes in spec for x in axes)

    def _locations(self, leaf: LeafPlan) -> list[Location]:
        return locations_of(leaf.stored, self.slots, leaf.storage)

    def _scales_in(self, operands: Sequence[T]) -> dict[int, tuple[T, ...]]:
        """Picks out the scales that precede the handle, keyed by the number of the stored leaf."""
        firsts = range(0, len(self.place.leaves), stored_leaves_for(self.slots))
        sharing = [i for i in firsts if self.place.leaves[i].shares_blocks and not self.is_one_pass]
        rest = iter(operands[-1 - self.slots * len(sharing) :])
        return {i: tuple(itertools.islice(rest, self.slots)) for i in sharing}

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        scales = itertools.chain(*self._scales_in(operands).values())
        return [*super().result_types(*operands), *scales, operands[-1]]

    def splitting_results(self, *types: ArrayType) -> Sequence[bool]:
        return ()

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        assert self.place.split
        places = range(len(types))
        specs: dict[int, Spec] = {places[-1]: (self.place.split.names,)}
        for leaf, operands in zip(self.leaves, self.inputs(places[1:]), strict=True):
            specs |= dict.fromkeys(of_elements(operands), self.place.leaves[leaf.stored].spec)
        for stored, scales in self._scales_in(places).items():
            specs |= dict.fromkeys(scales, self.place.leaves[stored].spec)
        return self, [placing.typed(array, specs.get(i, ())) for i, array in enumerate(types)]

    def with_windows(self, types: Sequence[ArrayType]) -> Self:
        scales = self._scales_in(types)
        leaves = (
            shared_blocks.planned(leaf, arrays._replace(state=scales.get(leaf.stored, ())))
            for leaf, arrays in zip(self.leaves, self.inputs(types[1:]), strict=True)
        )
        return dataclasses.replace(self, leaves=tuple(leaves))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        scales = self._scales_in(lowering.overwritable)
        by_stored = {
            leaf.stored: free._replace(state=(Overwritable.YES,) * len(scales.get(leaf.stored, ())))
            for leaf, free in zip(self.leaves, self.inputs(lowering.overwritable[1:]), strict=True)
        }
        return self._in_passes(functools.partial(_streamed, lowering, by_stored), operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.place.split and len(operands[-1]) != 1:
            raise ValueError(_NOT_ON_SHARDS)
        if self.backend != "reference" and not self.has_tapes:
            raise NoKernelError(
                "jk.offload with a directory needs the CPU or CUDA kernels, and cannot be "
                'exported. With backend="reference" it runs without them, but a step then holds '
                "the whole state in memory."
            )
        return self._in_passes(_through_memory, operands)

    def _in_passes(self, run: Pass, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Steps in one pass over the files, or in two if a block of scaled state spans devices."""
        scalars, *arrays, handle = operands
        scales, handles = self._scales_in(operands), []
        inputs = {
            i: given._replace(state=scales.get(leaf.stored, ()))
            for i, (leaf, given) in enumerate(zip(self.leaves, self.inputs(arrays), strict=True))
        }

        def call(leaves: Plans, given: Arrays) -> Results:
            writes = self.writes and not any(leaf.finds_scales for leaf in leaves.values())
            plans = tuple(leaves.values())
            step = dataclasses.replace(self, leaves=plans, writes=writes, is_one_pass=True)
            outputs, new_handle = run(step, scalars, {i: given[i] for i in leaves}, handle)
            handles.append(new_handle)
            return outputs

        outputs = shared_blocks.stepped(call, dict(enumerate(self.leaves)), inputs)
        scales |= {self.leaves[i].stored: new.state for i, new in outputs.items() if new.state}
        results = flat(new._replace(state=()) for new in outputs.values())
        return [*results, *itertools.chain(*scales.values()), handles[-1]]

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        """Drops unused results. If the new handle is unused, the step writes no file.

        Otherwise it could overwrite a state that the program still uses.
        """
        count = 1 + self.slots * len(self._scales_in(used))
        step, operands, results = super().pruned(used[:-count], operand_count, any(used[-count:]))
        return dataclasses.replace(step, writes=used[-1]), operands, [*results, *[True] * count]


def _streamed(
    lowering: Lowering,
    overwritable: Mapping[int, Inputs[Overwritable]],
    step: DiskStep,
    scalars: jax.Array,
    arrays: Arrays,
    handle: jax.Array,
) -> tuple[Results, jax.Array]:
    """Runs one pass with the kernels, as one custom call for each `_LEAVES_PER_CALL` leaves.

    Together the calls write one file, and only the last call marks it as valid.
    """
    inputs, place = list(arrays.values()), step.place
    if len(inputs) > _LEAVES_PER_CALL:
        scalars = step.after(lowering, scalars, [x.gradient for x in inputs])
    skip, starts = all_skipped(inputs), range(0, len(inputs), _LEAVES_PER_CALL)
    scratch = [jax.ShapeDtypeStruct((place.piece_bytes,), jnp.uint8)]
    bounds = [0, *(step.leaves[i].stored for i in starts[1:]), place.leaf_count]
    # A pass that only finds scales can skip the stored leaves before its first and after its last.
    if step.leaves[0].finds_scales:
        bounds[0], bounds[-1] = step.leaves[0].stored, step.leaves[-1].stored + 1
    directory = place.start_of_shards if place.split else place.directory
    results = []
    for start, (first_leaf, end_leaf) in zip(starts, itertools.pairwise(bounds), strict=True):
        part = dataclasses.replace(step, leaves=step.leaves[start : start + _LEAVES_PER_CALL])
        given = inputs[start : start + _LEAVES_PER_CALL]
        cuts = {"cuts": part.cuts([x.gradient.shape for x in given])} if place.split else {}
        *new, handle = part.call(
            lowering,
            "offloaded_step",
            [scalars, *flat(given), skip, handle],
            [Overwritable.NO, *flat(overwritable[leaf.stored] for leaf in part.leaves)],
            scratch if lowering.platform == "cuda" else [],
            directory=np.frombuffer(os.fsencode(directory), np.uint8),
            layout=np.array(place.layout, np.int64),
            stored=np.array([leaf.stored for leaf in part.leaves], np.int32),
            first_leaf=np.uint64(first_leaf),
            end_leaf=np.uint64(end_leaf),
            budget=np.int64(place.budget),
            place=np.uint64(place.id),
            writes=step.writes,
            **cuts,
        )
        results += new
    return dict(zip(arrays, step.outputs(results), strict=True)), handle


def _through_memory(
    step: DiskStep, scalars: jax.Array, arrays: Arrays, handle: jax.Array
) -> tuple[Results, jax.Array]:
    place, outputs = step.place, {}
    types = {at: jax.ShapeDtypeStruct(*array) for at, array in place.arrays.items()}
    stored = _in_python(place.read_arrays, types, handle)
    for leaf, (index, given) in zip(step.leaves, arrays.items(), strict=True):
        locations, scales = locations_of(leaf.stored, step.slots, leaf.storage), iter(given.state)
        state = tuple(stored[at] if at in stored else next(scales) for at in locations)
        new = step.reference_leaf(leaf, row_of(scalars, leaf.row), given._replace(state=state))
        pairs = list(zip(locations, new.state, strict=True))
        outputs[index] = new._replace(state=tuple(x for at, x in pairs if at not in stored))
        stored |= {at: x for at, x in pairs if at in stored}

    def write(old: np.ndarray, new: dict[Location, np.ndarray], skip: bool) -> np.ndarray:
        return old if skip else place.write_arrays(old, new)

    if step.writes:
        handle_type = jax.ShapeDtypeStruct(handle.shape, handle.dtype)
        handle = _in_python(write, handle_type, handle, stored, all_skipped([*arrays.values()]))
    return outputs, handle


def _in_python(function: Callable[..., Tree], result_types: Tree, *arrays: Tree) -> Tree:
    """Calls `function` like `jax.pure_callback`, but without its deadlock on a CPU.

    `jax.pure_callback` copies a large operand on one of the threads that run the devices. If every
    device calls it at once, all of those threads are waiting, and none is left to make the copy.
    """

    def on_buffers(_: object, results: Tree, *operands: Tree) -> None:
        values = function(*jax.tree.map(np.asarray, operands))
        jax.tree.map(lambda result, value: np.copyto(np.asarray(result), value), results, values)

    return jax.lax.platform_dependent(
        *arrays,
        cpu=buffer_callback(on_buffers, result_types),
        default=functools.partial(jax.pure_callback, function, result_types),
    )
