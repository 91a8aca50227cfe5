"""One optimizer step on dense leaves whose state is in files."""

import dataclasses
import os
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import LeafPlan, flat
from jaxopt_kernels._offload.offloaded_step import OffloadedStep
from jaxopt_kernels._offload.place import Location, Place, locations_of
from jaxopt_kernels._xla.operation import Lowering, NoKernelError


@dataclasses.dataclass(frozen=True, repr=False)
class DiskStep(OffloadedStep):
    """A `Step` without the state's arrays. Its last operand and result are the old and new handle."""

    place: Place
    writes: bool = True

    traits: ClassVar = {"state_in": "disk"}

    def state_count(self, leaf: LeafPlan) -> int:
        return 0

    def state_bytes(self, leaf: LeafPlan, state: Sequence[ArrayType]) -> int:
        return sum(self.place.arrays[own].nbytes for own in self._locations(leaf))

    def _locations(self, leaf: LeafPlan) -> list[Location]:
        return locations_of(leaf.stored, self.slots, leaf.storage)

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [*super().result_types(*operands), operands[-1]]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        """One call for all leaves, so that the files change in one pass, or not at all."""
        scratch = jax.ShapeDtypeStruct((self.place.piece_bytes,), jnp.uint8)
        return self.call(
            "offloaded_step",
            operands,
            lowering.overwritable,
            [scratch] if lowering.platform == "cuda" else [],
            directory=np.frombuffer(os.fsencode(self.place.directory), np.uint8),
            layout=np.array(self.place.layout, np.int64),
            stored=np.array([leaf.stored for leaf in self.leaves], np.int32),
            budget=np.int64(self.place.budget),
            place=np.uint64(self.place.id),
            writes=self.writes,
        )

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.backend != "reference":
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

        def write(
            old: np.ndarray, new: dict[Location, np.ndarray], skip: bool | None
        ) -> np.ndarray:
            return old if skip else self.place.write_arrays(old, new)

        if self.writes:
            handle_type = jax.ShapeDtypeStruct(handle.shape, handle.dtype)
            handle = jax.pure_callback(write, handle_type, handle, stored, inputs[0].skip)
        return [*flat(own._replace(state=()) for own in outputs), handle]

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        """If the new handle is unused it writes nothing, or it would replace a state that is used."""
        step, operands, results = super().pruned(used, operand_count, all_alive=used[-1])
        return dataclasses.replace(step, writes=used[-1]), operands, [*results, True]
