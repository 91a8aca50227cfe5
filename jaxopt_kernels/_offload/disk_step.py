"""One optimizer step on dense leaves whose state is in files."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import LeafPlan, flat
from jaxopt_kernels._offload.offloaded_step import OffloadedStep, all_skipped
from jaxopt_kernels._offload.place import Location, Place, locations_of, stored_leaves_for
from jaxopt_kernels._xla.operation import Lowering, NoKernelError, Overwritable

# More than a dense step's, since the disk's queue runs empty between two calls.
_LEAVES_PER_CALL = 128


@dataclasses.dataclass(frozen=True, repr=False)
class DiskStep(OffloadedStep):
    """A `Step` without the state's arrays. Its last operand and result are the old and new handle."""

    place: Place
    writes: bool = True

    traits: ClassVar = {"state_in": "disk"}

    def runs_on(self, platform: str) -> bool:
        return super().runs_on(platform) and stored_leaves_for(self.slots) == 1

    def state_count(self, leaf: LeafPlan) -> int:
        return 0

    def state_bytes(self, leaf: LeafPlan, state: Sequence[ArrayType]) -> int:
        return sum(self.place.arrays[own].nbytes for own in self._locations(leaf))

    def _locations(self, leaf: LeafPlan) -> list[Location]:
        return locations_of(leaf.stored, self.slots, leaf.storage)

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [*super().result_types(*operands), operands[-1]]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        """The calls write one file between them, and only the last makes it valid."""
        scalars, *arrays, handle = operands
        inputs = list(self.inputs(arrays))
        overwritable = list(self.inputs(lowering.overwritable[1:]))
        if len(inputs) > _LEAVES_PER_CALL:
            scalars = self.after(lowering, scalars, [own.gradient for own in inputs])
        skip = all_skipped(inputs)
        scratch = [jax.ShapeDtypeStruct((self.place.piece_bytes,), jnp.uint8)]
        starts = range(0, len(inputs), _LEAVES_PER_CALL)
        bounds = [0, *(self.leaves[i].stored for i in starts[1:]), self.place.leaf_count]
        results = []
        for start, (first_leaf, end_leaf) in zip(starts, itertools.pairwise(bounds), strict=True):
            part = slice(start, start + _LEAVES_PER_CALL)
            *own, handle = dataclasses.replace(self, leaves=self.leaves[part]).call(
                lowering,
                "offloaded_step",
                [scalars, *flat(inputs[part]), skip, handle],
                [Overwritable.NO, *flat(overwritable[part])],
                scratch if lowering.platform == "cuda" else [],
                directory=np.frombuffer(os.fsencode(self.place.directory), np.uint8),
                layout=np.array(self.place.layout, np.int64),
                stored=np.array([leaf.stored for leaf in self.leaves[part]], np.int32),
                first_leaf=np.uint64(first_leaf),
                end_leaf=np.uint64(end_leaf),
                budget=np.int64(self.place.budget),
                place=np.uint64(self.place.id),
                writes=self.writes,
            )
            results += own
        return [*results, handle]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.backend != "reference" and not self.has_tapes:
            raise NoKernelError(
                "jk.offload with a directory needs the CPU or CUDA kernels, and cannot be "
                'exported. With backend="reference" it runs without them, but a step then holds '
                "the whole state in memory."
            )
        scalars, *arrays, handle = operands
        inputs = list(self.inputs(arrays))
        types = {own: jax.ShapeDtypeStruct(*array) for own, array in self.place.arrays.items()}
        stored = jax.pure_callback(self.place.read_arrays, types, handle)
        locations = list(map(self._locations, self.leaves))
        inputs = [
            own._replace(state=tuple(stored[location] for location in wanted))
            for own, wanted in zip(inputs, locations, strict=True)
        ]
        in_memory = DenseStep(self.backend, self.rule, self.slots, self.leaves)
        outputs = list(in_memory.outputs(in_memory.reference(scalars, *flat(inputs))))
        for own, wanted in zip(outputs, locations, strict=True):
            stored.update(zip(wanted, own.state, strict=True))

        def write(old: np.ndarray, new: dict[Location, np.ndarray], skip: bool) -> np.ndarray:
            return old if skip else self.place.write_arrays(old, new)

        if self.writes:
            handle_type = jax.ShapeDtypeStruct(handle.shape, handle.dtype)
            handle = jax.pure_callback(write, handle_type, handle, stored, all_skipped(inputs))
        return [*flat(own._replace(state=()) for own in outputs), handle]

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        """If the new handle is unused it writes nothing, or it would replace a state that is used."""
        step, operands, results = super().pruned(used[:-1], operand_count, all_alive=used[-1])
        return dataclasses.replace(step, writes=used[-1]), operands, [*results, True]
