"""Shows a tree that holds offloaded states as it would be with nothing offloaded.

Every function that reads or makes a state, outside a step, goes through this.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.states import OffloadedState
from jaxopt_kernels._common.trees import is_masked, present
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._offload import catalog, directories
from jaxopt_kernels._offload.host_step import DEVICE, HOST
from jaxopt_kernels._offload.place import Location, id_of
from jaxopt_kernels._offload.split import split_in
from jaxopt_kernels._xla.shards import Spec


@dataclasses.dataclass(frozen=True, eq=False)
class Filed:
    """Stands in for an array that is on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype
    files: "Files"
    location: Location | None  # None if the array is empty.


class Shard(NamedTuple):
    """The handle of one device's files, or of the only files if the state is not on a mesh."""

    handle: np.ndarray
    device: Any


Write = Callable[["Files", State], Sequence[np.ndarray]]  # Gives each shard's new handle.


class Files:
    """One `OffloadedState`. Its `tree` is the optimizer's state, with a `Filed` for each array."""

    def __init__(self, state: OffloadedState, what: str) -> None:
        self._state, (self.handle,) = state, jax.tree.leaves(state.handle)
        if isinstance(self.handle, jax.core.Tracer):
            raise TypeError(
                f"`{what}` has a state on disk, which only a step can read under `jit`. Call this "
                "function outside `jit`."
            )
        is_real = not isinstance(self.handle, jax.ShapeDtypeStruct)
        self._split = split_in(state.handle)
        self.shards = self._shards() if is_real else []
        key = (id_of(self.shards[0].handle), catalog.names_in(state.resident)) if is_real else None
        if key not in catalog.listings:
            raise ValueError(
                f"`{what}` has an offloaded state that this process has not opened. Call `tx.init` "
                "first, outside `jax.eval_shape`, with the same directory."
            )
        self.place, _, entries = catalog.listings[key]
        directories.join(self.place)
        nodes, structure = jax.tree.flatten(state.resident, is_masked)
        self.tree = jax.tree.unflatten(
            structure,
            [
                Filed(entry[0].shape, jnp.dtype(entry[0].dtype), self, entry[1]) if entry else node
                for node, entry in zip(nodes, entries, strict=True)
            ],
        )

    def _shards(self) -> list[Shard]:
        """The shards whose devices belong to this process."""
        if self._split is None:
            return [Shard(np.asarray(self.handle), None)]
        rows = jax.device_put(self.handle, self._sharding((self._split.names,)))
        return [Shard(np.asarray(x.data), x.device) for x in rows.addressable_shards]

    def _sharding(self, spec: Spec) -> jax.NamedSharding:
        if not isinstance(sharding := getattr(self.handle, "sharding", None), jax.NamedSharding):
            raise ValueError("The handle of a state on disk has been taken off its mesh.")
        return jax.NamedSharding(sharding.mesh, jax.P(*(axes or None for axes in spec)))

    def sharding_of(self, array: Filed) -> jax.NamedSharding | None:
        if self._split is None or array.location is None:
            return None
        return self._sharding(self.place.leaves[array.location[0]].spec)

    def read(self, wanted: Sequence[Filed]) -> list[jax.Array]:
        """Reads the arrays from the files into the devices' memory."""
        parts = collections.defaultdict(list)
        for handle, device in self.shards:
            read = self.place.read_arrays(handle, present(x.location for x in wanted))
            for array in wanted:
                parts[array].append(jax.device_put(read.pop(array.location), device))  # type: ignore[arg-type]
        return [
            jax.make_array_from_single_device_arrays(x.shape, sharding, parts[x])
            if (sharding := self.sharding_of(x))
            else parts[x][0]
            for x in wanted
        ]

    def write(self, arrays: Mapping[Filed, Shaped]) -> list[np.ndarray]:
        """Writes a state, and returns each shard's new handle.

        An array that is missing from `arrays` gets its initial value.
        """
        by_device = collections.defaultdict[object, dict[Location, Shaped]](dict)
        for filed, array in arrays.items():
            assert filed.location
            if sharding := self.sharding_of(filed):
                for part in jax.device_put(array, sharding).addressable_shards:
                    by_device[part.device][filed.location] = part.data
            else:
                by_device[None][filed.location] = array
        return [
            self.place.write_arrays(handle, by_device[device]) for handle, device in self.shards
        ]

    def closed(self, tree: State, handles: Sequence[np.ndarray]) -> OffloadedState:
        """A state with the counts of `tree`, whose arrays have been written under these handles."""
        handle: Shaped = handles[0]
        if self._split:
            rows = [
                jax.device_put(x, shard.device)
                for x, shard in zip(handles, self.shards, strict=True)
            ]
            sharding = self._sharding((self._split.names,))
            handle = jax.make_array_from_single_device_arrays(self.handle.shape, sharding, rows)
        return OffloadedState(
            jax.tree.map(lambda old: placed(handle, old), self._state.handle),
            jax.tree.map(
                lambda old, new: optax.MaskedNode() if isinstance(old, Filed) else new,
                self.tree,
                tree,
            ),
        )


class Opened:
    """Opens a tree. In `self.tree`, each `OffloadedState` is replaced by the state it holds."""

    def __init__(self, tree: Tree, what: str) -> None:
        self._folded = jax.tree.map(
            lambda x: Files(x, what) if is_offloaded(x) else x, tree, is_leaf=is_offloaded
        )
        self.files = [x for x in jax.tree.leaves(self._folded) if isinstance(x, Files)]
        self.tree = jax.tree.map(lambda x: x.tree if isinstance(x, Files) else x, self._folded)

    def closed(self, tree: Tree, write: Write) -> Tree:
        """Takes a tree like `self.tree`, and puts the same parts of it on disk.

        `write` writes one such part to its files.
        """
        return jax.tree.map(
            lambda old, new: old.closed(new, write(old, new)) if isinstance(old, Files) else new,
            self._folded,
            tree,
        )


def write_whole(files: Files, tree: State) -> list[np.ndarray]:
    """A `write` for `Opened.closed`, which passes all the new state's arrays through memory."""
    return files.write(_by_filed(files, loaded(tree)))


def write_first(files: Files, tree: State) -> list[np.ndarray]:
    """A `write` for a state fresh from `init`.

    An array that is still a `Filed` has not been replaced, so it gets its constant initial value.
    """
    arrays = _by_filed(files, tree)
    return files.write({filed: x for filed, x in arrays.items() if not isinstance(x, Filed)})


def _by_filed(files: Files, tree: State) -> dict[Filed, Shaped]:
    pairs = zip(jax.tree.leaves(files.tree), jax.tree.leaves(tree), strict=True)
    return {old: new for old, new in pairs if _is_stored(old)}


def loaded(tree: Tree) -> Tree:
    """An opened tree, or a part of one, with all its arrays in the device's memory."""
    wanted = collections.defaultdict(list)
    for leaf in filter(_is_stored, jax.tree.leaves(tree)):
        wanted[leaf.files].append(leaf)
    read = {
        x: y
        for files, leaves in wanted.items()
        for x, y in zip(leaves, files.read(leaves), strict=True)
    }

    def load(leaf: Shaped) -> Shaped:
        if _is_stored(leaf):
            return read[leaf]
        if isinstance(leaf, Filed):
            return jnp.zeros(leaf.shape, leaf.dtype)
        return jax.device_put(leaf, DEVICE) if is_on_host(leaf) else leaf

    return jax.tree.map(load, tree)


def placed(array: Shaped, like: Shaped) -> Shaped:
    """Puts the array on the devices that `like` is on. If `like` is NumPy's, it is not moved."""
    if isinstance(like, np.ndarray | np.generic):
        return array
    committed = getattr(like, "committed", True)
    return jax.device_put(array, getattr(like, "sharding", None) if committed else None)


def is_offloaded(node: object) -> bool:
    return isinstance(node, OffloadedState)


def is_on_host(leaf: object) -> bool:
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return is_array and jax.typeof(leaf).memory_space == HOST


def _is_stored(leaf: object) -> bool:
    return isinstance(leaf, Filed) and leaf.location is not None
