"""Shows a tree that holds offloaded states as it would be with nothing offloaded.

Every function that reads or makes a state, outside a step, goes through this.
"""

import collections
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.states import OffloadedState
from jaxopt_kernels._common.trees import is_masked
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._offload import catalog, directories
from jaxopt_kernels._offload.host_step import DEVICE, HOST
from jaxopt_kernels._offload.place import Location, id_of


@dataclasses.dataclass(frozen=True, eq=False)
class Filed:
    """Stands in for an array that is on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype
    files: "Files"
    location: Location | None  # None if the array is empty.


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
        key = (id_of(self.handle), catalog.names_in(state.resident)) if is_real else None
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

    def closed(self, tree: State, handle: np.ndarray) -> OffloadedState:
        """A state with the counts of `tree`, whose arrays have been written under `handle`."""
        return OffloadedState(
            jax.tree.map(lambda old: placed(handle, old), self._state.handle),
            jax.tree.map(
                lambda old, new: optax.MaskedNode() if isinstance(old, Filed) else new,
                self.tree,
                tree,
            ),
        )


class Opened:
    """A tree, in whose `tree` each `OffloadedState` has given way to the state that it stands for."""

    def __init__(self, tree: Tree, what: str) -> None:
        self._folded = jax.tree.map(
            lambda x: Files(x, what) if is_offloaded(x) else x, tree, is_leaf=is_offloaded
        )
        self.files = [x for x in jax.tree.leaves(self._folded) if isinstance(x, Files)]
        self.tree = jax.tree.map(lambda x: x.tree if isinstance(x, Files) else x, self._folded)

    def closed(self, tree: Tree, write: Callable[[Files, State], np.ndarray]) -> Tree:
        """Takes a tree like `self.tree`, and puts the same parts of it on disk.

        `write` writes one such part to its files, and returns the new handle.
        """
        return jax.tree.map(
            lambda old, new: old.closed(new, write(old, new)) if isinstance(old, Files) else new,
            self._folded,
            tree,
        )


def write_whole(files: Files, tree: State) -> np.ndarray:
    """A `write` for `Opened.closed`, which passes all the new state's arrays through memory."""
    return files.place.write_arrays(files.handle, _by_location(files, loaded(tree)))


def write_first(files: Files, tree: State) -> np.ndarray:
    """A `write` for a state fresh from `init`, where each array that is still `Filed` is constant."""
    arrays = _by_location(files, tree)
    given = {location: x for location, x in arrays.items() if not isinstance(x, Filed)}
    return files.place.write_arrays(files.handle, given)


def _by_location(files: Files, tree: State) -> dict[Location, Shaped]:
    pairs = zip(jax.tree.leaves(files.tree), jax.tree.leaves(tree), strict=True)
    return {old.location: new for old, new in pairs if _is_stored(old)}


def loaded(tree: Tree) -> Tree:
    """An opened tree, or a part of one, with all its arrays in the device's memory."""
    wanted = collections.defaultdict(list)
    for leaf in filter(_is_stored, jax.tree.leaves(tree)):
        wanted[leaf.files].append(leaf.location)
    read = {files: files.place.read_arrays(files.handle, own) for files, own in wanted.items()}

    def load(leaf: Shaped) -> Shaped:
        if _is_stored(leaf):
            return jnp.asarray(read[leaf.files].pop(leaf.location))
        if isinstance(leaf, Filed):
            return jnp.zeros(leaf.shape, leaf.dtype)
        return jax.device_put(leaf, DEVICE) if is_on_host(leaf) else leaf

    return jax.tree.map(load, tree)


def placed(array: Shaped, like: Shaped) -> Shaped:
    """The array, kept where `like` is."""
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
