"""What this process knows of the states on disk, so that a function needs only the state.

An `OffloadedState` does not say where its files are, nor the shapes of the arrays in them.
"""

from typing import NamedTuple

from jaxopt_kernels._common.trees import is_masked, leaf_name, leaves_with_path
from jaxopt_kernels._common.types import State
from jaxopt_kernels._offload.place import Location, Place, StoredArray

# A place's id does not depend on the leaves' names, so two models can share one.
Key = tuple[int, tuple[str, ...]]


class Listing(NamedTuple):
    place: Place
    # The names of the leaves of the resident state (the part that JAX holds): its counts and masked
    # nodes.
    names: tuple[str, ...]
    # For each name: the type and location of the array on disk that the leaf stands for, or None if
    # it stands for none. An empty array has no location.
    entries: tuple[tuple[StoredArray, Location | None] | None, ...]

    @property
    def key(self) -> Key:
        return self.place.id, self.names


listings: dict[Key, Listing] = {}


def names_in(resident: State) -> tuple[str, ...]:
    return tuple(leaf_name(path) for path, _ in leaves_with_path(resident, is_masked))
