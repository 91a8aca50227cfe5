"""Describes a directory of offloaded state and where each array lies in it. See cpp/offload."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._offload import threads
from jaxopt_kernels._offload.split import Split
from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.shards import Spec
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.storage import Storage

# As Dtype in cpp/core/leaf.h. The last two hold packed codes.
_DTYPES = ("float32", "bfloat16", "float16", "int16", "uint16", "int8", "uint8", "int32", "uint32")

# A stored leaf has seven positions for arrays: three slots, their scales, and a remainder. A
# parameter with more slots takes several stored leaves in a row.
_SLOTS, _REMAINDER, _POSITIONS = 3, 6, range(7)

ROOM_IN_A_BLOCK = 65536 - 64 - 7 * 64  # As kRoomInABlock in cpp/offload/layout.cc.
# The suffix of the folder that holds the devices' directories, as in "8-shards" for 8 devices.
SHARDS = "-shards"

Location = tuple[int, int]  # A stored leaf, and a position in it.
# Takes an array's location, and memory for the next run of its bytes.
Exchange = Callable[[Location, memoryview], object]


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def like(cls, array: Shaped) -> "StoredArray":
        return cls(tuple(array.shape), array.dtype.name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


class StoredLeaf(NamedTuple):
    """Describes one parameter in the files or, on a mesh, one device's shard of it."""

    size: int
    width: int  # As in cpp/offload/layout.h.
    spec: Spec
    # Whether a block of its scaled state spans devices. If so, its scales are not in the files.
    shares_blocks: bool


def stored_leaves_for(slots: int) -> int:
    """How many stored leaves one parameter takes."""
    return max(-(-slots // _SLOTS), 1)


def locations_of(first: int, slots: int, storage: Storage) -> list[Location]:
    """The locations of a parameter's state arrays, in order. Its stored leaves start at `first`."""
    fields = [(first + slot // _SLOTS, slot % _SLOTS) for slot in range(slots)]
    scales = [(leaf, _SLOTS + position) for leaf, position in fields if storage.scaled]
    return fields + scales + [(first, _REMAINDER)] * storage.master


@dataclasses.dataclass(frozen=True)
class Place:
    directory: str
    budget: int
    state_class: str
    fields: tuple[str, ...]
    contents: tuple[tuple[Location, StoredArray], ...]
    leaves: tuple[StoredLeaf, ...]
    # If this is set, the state is on a mesh, and the other fields describe each device's files.
    split: Split | None = None

    @property
    def start_of_shards(self) -> str:
        """The path that gives a device's directory when the device's number is appended."""
        assert self.split
        return os.path.join(self.directory, f"{self.split.count}{SHARDS}", "")

    def of_shard(self, number: int) -> "Place":
        return dataclasses.replace(self, directory=f"{self.start_of_shards}{number}")

    def named_by(self, handle: ArrayLike) -> "Place":
        """The place that holds the files of `handle`, which is one device's handle."""
        return self.of_shard(int(np.ravel(handle)[-1])) if self.split else self

    @functools.cached_property
    def arrays(self) -> dict[Location, StoredArray]:
        return dict(self.contents)

    @property
    def leaf_count(self) -> int:
        return len({leaf for leaf, _ in self.arrays})

    @functools.cached_property
    def _positions(self) -> list[list[StoredArray | None]]:
        return [[self.arrays.get((i, at)) for at in _POSITIONS] for i in range(self.leaf_count)]

    @functools.cached_property
    def _kinds(self) -> list[tuple[object, ...]]:
        """For each stored leaf, its slots' numbers and dtypes, which decide its initial values."""
        span = stored_leaves_for(len(self.fields))
        return [
            (number % span, *(array and array.dtype for array in leaf))
            for number, leaf in enumerate(self._positions)
        ]

    @functools.cached_property
    def fingerprint(self) -> int:
        arrays = (
            f"{a.dtype}{list(a.shape)}" if a else "-" for leaf in self._positions for a in leaf
        )
        split = [repr((self.split.axes, *map(tuple, self.leaves)))] if self.split else []
        return _digest(*map(str.encode, (self.state_class, *self.fields, *arrays, *split)))

    @functools.cached_property
    def id(self) -> int:
        return _digest(os.fsencode(self.directory), str(self.fingerprint).encode())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def piece_bytes(self) -> int:
        """As `buffer_bytes` in cpp/offload/pool.h."""
        return min(max(self.budget // 8 // 2**16, 1), 256) * 2**16

    @functools.cached_property
    def layout(self) -> list[int]:
        """The numbers from which cpp/offload/layout.h makes its `Layout`."""
        kinds, numbers = list(dict.fromkeys(self._kinds)), [self.fingerprint]
        for arrays, kind, leaf in zip(self._positions, self._kinds, self.leaves, strict=True):
            width = -leaf.width if leaf.shares_blocks else leaf.width
            numbers += [leaf.size, width, kinds.index(kind)]
            numbers += [_DTYPES.index(array.dtype) if array else -1 for array in arrays]
        return numbers

    @property
    def store(self) -> Any:
        return native.cpu.Store(os.fsencode(self.directory), self.layout, self.budget)

    def first_handle(self, initial_values: Mapping[Location, Scalar]) -> ArrayLike:
        """The handle of the state before the first step, which is in no file.

        A handle's words are the place's id, the token of a write or 0, and for each kind of leaf
        the bits of its initial values.
        """
        examples = {kind: leaf for leaf, kind in enumerate(self._kinds)}
        values = [
            (
                initial_values.get((leaf, at), 0) if array else 0,
                jnp.dtype(array.dtype if array else "uint32"),
            )
            for leaf in examples.values()
            for at, array in enumerate(self._positions[leaf])
        ]
        # With jnp, an eager `init` would compile a dozen tiny programs.
        xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x, _ in values) else np
        words = [xp.full(4 // dtype.itemsize, x, dtype).view("uint32") for x, dtype in values]
        return xp.concatenate([np.array([self.id, 0], np.uint64).view("uint32"), *words])

    def read(self, handle: ArrayLike, take: Exchange) -> None:
        self._transfer(handle, False, take)

    def write(self, handle: ArrayLike, give: Exchange) -> np.ndarray:
        """Writes a new state and returns its handle. The state of the old `handle` stays intact."""
        return np.array(self._transfer(handle, True, give), np.uint32).reshape(np.shape(handle))

    def _transfer(self, handle: ArrayLike, writes: bool, exchange: Exchange) -> list[int]:
        words, store = np.ravel(handle).tolist(), self.named_by(handle).store

        def transfer(check_wanted: Callable[[], None]) -> list[int]:
            def exchange_if_wanted(leaf: int, position: int, run: memoryview) -> None:
                check_wanted()
                exchange((leaf, position), run)

            return store.transfer(words, writes, exchange_if_wanted)

        return threads.beside_signals(transfer)

    def read_arrays(
        self, handle: ArrayLike, wanted: Collection[Location] | None = None
    ) -> dict[Location, np.ndarray]:
        arrays = {location: np.empty(*self.arrays[location]) for location in wanted or self.arrays}
        next_run = _runs_of(arrays)
        self.read(handle, lambda at, run: at in arrays and native.cpu.copy(next_run(at, run), run))
        return arrays

    def write_arrays(self, handle: ArrayLike, arrays: Mapping[Location, ArrayLike]) -> np.ndarray:
        """Writes a state. A missing array gets the initial value that the handle records."""
        next_run, kinds = _runs_of(arrays), list(dict.fromkeys(self._kinds))
        words = np.ravel(handle)[4:][: len(kinds) * len(_POSITIONS)].reshape(len(kinds), -1, 1)

        def give(location: Location, run: memoryview) -> None:
            if location in arrays:
                native.cpu.copy(run, next_run(location, run))
            else:
                word = words[kinds.index(self._kinds[location[0]]), location[1]]
                np.frombuffer(run, np.uint8)[:] = np.resize(word.view(np.uint8), len(run))

        return self.write(handle, give)


def _digest(*parts: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"\0".join(parts)).digest()[:8], "little") >> 1


def id_of(handle: ArrayLike) -> int:
    return int(np.ravel(handle)[:2].view(np.uint64)[0])


def bytes_of(array: ArrayLike) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _runs_of(arrays: Mapping[Location, ArrayLike]) -> Callable[[Location, memoryview], np.ndarray]:
    """Returns a function that gives an array's next bytes, as many as fit in a given buffer."""
    rests = {location: bytes_of(array) for location, array in arrays.items()}

    def next_run(location: Location, memory: memoryview) -> np.ndarray:
        run, rests[location] = np.split(rests[location], [len(memory)])
        return run

    return next_run
