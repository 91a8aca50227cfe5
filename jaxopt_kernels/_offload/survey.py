"""Decides where in the files each array of an optimizer's state lies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax

from jaxopt_kernels._common.trees import Leaves, is_masked, is_trainable
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._offload import catalog
from jaxopt_kernels._offload.place import (
    ROOM_IN_A_BLOCK,
    Location,
    Place,
    StoredArray,
    StoredLeaf,
    locations_of,
    stored_leaves_for,
)
from jaxopt_kernels._offload.split import Split
from jaxopt_kernels._optimizer import initial
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.state import UnpackedState
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES
from jaxopt_kernels.reference import blocks
from jaxopt_kernels.reference.storage import Storage


class Survey(NamedTuple):
    """Where each array of a state is kept.

    On a mesh, the scales of a leaf whose shards end inside a block stay on the devices, which must
    exchange parts of them. Such scales have an entry in `locations`, but are not among
    `place.arrays`. If the leaf's codes cannot be streamed either, all of its arrays stay on the
    devices, and none has a location.
    """

    blank: State  # The first state.
    locations: dict[Blank, Location]
    place: Place

    def is_on_device(self, blank: Blank) -> bool:
        is_filed = self.locations.get(blank) in self.place.arrays
        return bool(self.place.split) and not is_filed and 0 not in blank.shape

    def resident(self, blank: Blank) -> Shaped:
        """What stands for an array of the first state in an `OffloadedState`."""
        return blank.array() if self.is_on_device(blank) else optax.MaskedNode()

    @property
    def listing(self) -> catalog.Listing:
        entries = tuple(
            (StoredArray.like(x), self.locations.get(x))
            if isinstance(x, Blank) and not self.is_on_device(x)
            else None
            for x in jax.tree.leaves(self.blank, is_masked)
        )
        return catalog.Listing(self.place, catalog.names_in(self.blank), entries)


def of(
    definition: Definition, params: Tree, split: Split | None, directory: str, budget: int
) -> Survey:
    blank, leaves = initial.blank_state(definition, params), Leaves(params, "params")
    unpacked, slots = UnpackedState(definition, leaves, blank), len(definition.slots)
    locations: dict[Blank, Location] = {}
    contents: list[tuple[Location, StoredArray]] = []
    stored: list[StoredLeaf] = []
    mesh = split or Split((), ())
    for index, param in leaves.types():
        storage, arrays = unpacked.of_leaf(index, param)
        for array in filter(is_trainable, (param, *arrays)):
            check_dtype(leaves, index, array)
        if not (arrays and param.size):
            continue
        spec = mesh.spec_of(leaves.short_names[index], param.ndim)
        leaf = _stored_leaf(param.shape, mesh.shard_shape(param.shape, spec), spec, storage)
        found = list(zip(arrays, locations_of(len(stored), slots, storage), strict=True))
        filed = found[:slots] + found[2 * slots :] if leaf.shares_blocks else found
        if leaf.shares_blocks and not _has_rows_of_its_own(leaf.width, [x for x, _ in filed]):
            continue
        locations.update(found)
        for array, location in filed:
            shape = mesh.shard_shape(array.shape, spec)
            contents.append((location, StoredArray(shape, array.dtype.name)))
        stored += [leaf] * stored_leaves_for(slots)
    fields = tuple(slot.field for slot in definition.slots)
    kind = definition.state_class.__name__
    place = Place(directory, budget, kind, fields, tuple(contents), tuple(stored), split)
    return Survey(blank, locations, place)


def _stored_leaf(
    whole: Sequence[int], shape: Sequence[int], spec: shards.Spec, storage: Storage
) -> StoredLeaf:
    size = math.prod(shape)
    if storage.scaled:
        shares_blocks = shape[-1] != whole[-1] and shape[-1] % blocks.BLOCK != 0
        return StoredLeaf(size, shape[-1], spec, shares_blocks)
    cuts = shards.cuts(shape, whole) if storage.noisy else ()
    return StoredLeaf(size, cuts[0][0] if cuts else size, spec, False)


def _has_rows_of_its_own(width: int, arrays: Sequence[Blank]) -> bool:
    """Whether no word of packed codes spans two shards, and each row fits a block of the file."""
    if width % 8 and any(array.dtype in blocks.PACKED for array in arrays):
        return False
    sizes = (0.5 if array.dtype in blocks.PACKED else array.dtype.itemsize for array in arrays)
    return width * sum(sizes) <= ROOM_IN_A_BLOCK


def check_dtype(leaves: Leaves, index: int, array: Shaped) -> None:
    if array.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"jk.offload with a directory takes float32, bfloat16 and float16, but "
            f"{leaves.name(index)} has {array.dtype}. Keep it in memory with `optax.partition`."
        )
