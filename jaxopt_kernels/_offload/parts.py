"""A checkpoint in parts, each of which has the shards of one process. See docs/formats.md.

The file at the path only lists the arrays and names the parts. It is replaced last, once all parts
are whole, so it never names parts of two saves.
"""

import collections
import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxopt_kernels._offload import archive, locks
from jaxopt_kernels._offload.archive import Archive, Entry, Index
from jaxopt_kernels._offload.place import StoredArray, bytes_of
from jaxopt_kernels._offload.processes import Processes

Box = tuple[range, ...]  # Some elements of an array: a range along each axis.
# The pieces that this process has, and a function that writes their bytes.
Contents = tuple[Index, Callable[[Archive], None]]

_LISTING = "listing"
# The bytes that are read at a time to verify a checksum: a quarter of the smallest memory budget.
_CHECKED_AT_ONCE = 2**17


def box_of(index: Sequence[slice] | None, shape: Sequence[int]) -> Box:
    return tuple(range(size)[part] for part, size in zip(index or (), shape, strict=True))


def piece(number: int, dtype: str, box: Box) -> Entry:
    """The index entry for the part `box` of the array with this number."""
    return Entry(
        str(number), StoredArray(tuple(map(len, box)), dtype), start=tuple(x.start for x in box)
    )


def _folder(path: str) -> Path:
    return Path(f"{path}.parts")


def save(path: str, processes: Processes, contents: Callable[[], tuple[Index, Contents]]) -> None:
    """Saves a checkpoint in parts. Every process must call this.

    `contents` returns the index of the whole arrays, and this process's pieces of them.
    """
    folder, save_name = _folder(path), processes.random_name()
    names = [f"{save_name}.{number}" for number in range(processes.count)]
    with contextlib.ExitStack() as stack:
        if processes.index == 0:
            stack.callback(remove_unused, path)
        with processes.together(f"make {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            # The lock keeps another save to the same path from deleting these parts.
            if processes.index == 0:
                stack.enter_context(locks.try_lock(str(folder / f"{save_name}.lock")))  # type: ignore[arg-type]
        with processes.together(f"write its part of {path}"):
            arrays, (pieces, write) = contents()
            with archive.writing(
                str(folder / names[processes.index]), pieces, archive.IN_PARTS
            ) as part:
                write(part)
        with processes.together(f"write {path}"):
            if processes.index == 0:
                _write_listing(path, arrays, names)


def _write_listing(path: str, arrays: Index, names: Sequence[str]) -> None:
    if missing := set(names) - set(os.listdir(_folder(path))):
        raise OSError(
            f"Process 0 cannot see {_folder(path) / min(missing)}. All processes must save to one "
            "path, on a file system that they share."
        )
    text = json.dumps({"arrays": [entry.as_json() for entry in arrays], "parts": names}).encode()
    with archive.writing(
        path, [Entry(_LISTING, StoredArray((len(text),), "uint8"))], archive.IN_PARTS
    ) as file:
        file.write(0, text)


def _listing(file: Archive, path: str) -> tuple[Index, list[str]]:
    if [entry.name for entry in file.index] != [_LISTING]:
        raise OSError(f"{path} is only a part of a checkpoint. Pass the path that it was saved to.")
    file.read(0, text := bytearray(file.index[0].array.nbytes))
    listing = json.loads(text)
    return list(map(Entry.of_json, listing["arrays"])), listing["parts"]


def remove_unused(path: str) -> None:
    """Deletes the parts of earlier and of failed saves, but not of one that is going on."""
    if not (folder := _folder(path)).is_dir():
        return
    for save_name in {name.partition(".")[0] for name in os.listdir(folder)}:
        is_ours = len(save_name) == 16 and not save_name.strip("0123456789abcdef")
        if is_ours and (lock := locks.try_lock(str(folder / f"{save_name}.lock"))):
            with lock:
                unused = "lock" if save_name in _saves_named_by(path) else "*"
                for file in folder.glob(f"{save_name}.{unused}"):
                    file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _saves_named_by(path: str) -> set[str]:
    with contextlib.suppress(FileNotFoundError), archive.reading(path) as file:
        names = _listing(file, path)[1] if file.version == archive.IN_PARTS else ()
        return {name.partition(".")[0] for name in names}
    return set()


class Source:
    """Reads any box of any array, from a checkpoint of either version."""

    def __init__(self, file: Archive, path: str, stack: contextlib.ExitStack) -> None:
        self._path, self._checked = path, set[tuple[Archive, int]]()
        self._pieces = collections.defaultdict[int, list[tuple[Archive, int, Box]]](list)
        if file.version == archive.WHOLE:
            self.index = file.index
            for number, entry in enumerate(file.index):
                self._pieces[number].append((file, number, tuple(map(range, entry.array.shape))))
            return
        self.index, names = _listing(file, path)
        for name in names:
            part = stack.enter_context(archive.reading(str(_folder(path) / name)))
            for place, entry in enumerate(part.index):
                bounds = zip(entry.start or (), entry.array.shape, strict=True)
                box = tuple(range(start, start + size) for start, size in bounds)
                self._pieces[int(entry.name)].append((part, place, box))

    def read(self, number: int, box: Box) -> np.ndarray:
        array, filled = np.empty(tuple(map(len, box)), self.index[number].array.dtype), 0
        for file, place, held in self._pieces[number]:
            shared = tuple(
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(box, held, strict=True)
            )
            # The piece is exactly the wanted box, so one read both fetches it and verifies its
            # checksum.
            if box == held and (file, place) not in self._checked:
                file.read(place, bytes_of(array))
                self._checked.add((file, place))
                return array
            if all(shared):
                self._check(file, place)
                array[_within(shared, box)] = file.mapped(place)[_within(shared, held)]
                filled += math.prod(map(len, shared))
        if filled != array.size:
            raise OSError(f"{self._path} lacks some of the array {self.index[number].name}.")
        return array

    def _check(self, file: Archive, place: int) -> None:
        """Verifies a piece's checksum once, which reads all of it even if a part is wanted."""
        if (file, place) not in self._checked:
            size, memory = file.index[place].array.nbytes, memoryview(bytearray(_CHECKED_AT_ONCE))
            for start in range(0, size, len(memory)):
                file.read(place, memory[: size - start])
            self._checked.add((file, place))

    def reader(self, number: int, box: Box, most_bytes: int) -> Callable[[memoryview], None]:
        """A function that fills memory with the box's next bytes, in C order."""
        most = most_bytes // np.dtype(self.index[number].array.dtype).itemsize
        chunks = (bytes_of(self.read(number, part)) for part in _divided(box, most))
        rest = np.empty(0, np.uint8)

        def fill(memory: memoryview) -> None:
            nonlocal rest
            room = np.frombuffer(memory, np.uint8)
            while len(room):
                rest = rest if len(rest) else next(chunks)
                count = min(len(room), len(rest))
                room[:count] = rest[:count]
                room, rest = room[count:], rest[count:]
            rest = rest if len(rest) else np.empty(0, np.uint8)  # Frees the chunk.

        return fill


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )


def _divided(box: Box, most: int) -> Iterator[Box]:
    """Divides the box into boxes of at most `most` elements, in C order."""
    if not box:
        yield box
        return
    first, inner = box[0], box[1:]
    rows = max(most // math.prod(map(len, inner)), 1)
    for start, rest in itertools.product(range(0, len(first), rows), _divided(inner, most)):
        yield first[start : start + rows], *rest
