"""The file of a checkpoint: arrays end to end, and then their index. See docs/formats.md."""

import contextlib
import dataclasses
import errno
import fcntl
import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._offload import locks
from jaxopt_kernels._offload.place import StoredArray

_MAGIC = b"\x89JKCHKPT"
# The versions of the format. parts.py describes `IN_PARTS`.
WHOLE, IN_PARTS = 1, 2
_HEAD = struct.Struct("<8sQ")
_TAIL = struct.Struct("<QQ8s")  # The index's length and CRC-32, and the magic again.

Run = Any  # Some bytes of an array: a memoryview, or a NumPy array of uint8.


class Entry(NamedTuple):
    name: str
    array: StoredArray
    type: str | None = None  # What the leaf was, if it was not an array of numbers.
    # For a piece of a larger array: the index in that array at which the piece starts.
    start: tuple[int, ...] | None = None

    def as_json(self) -> dict[str, Any]:
        optional = {"type": self.type, "start": self.start}
        given = {key: value for key, value in optional.items() if value is not None}
        return {"name": self.name, **self.array._asdict(), **given}

    @classmethod
    def of_json(cls, fields: dict[str, Any]) -> "Entry":
        array = StoredArray(tuple(fields["shape"]), fields["dtype"])
        start = tuple(fields["start"]) if "start" in fields else None
        return cls(fields["name"], array, fields.get("type"), start)


Index = Sequence[Entry]


@dataclasses.dataclass
class _Progress:
    offset: int
    end: int
    crc: int = 0


class Archive:
    """An open checkpoint file, which tracks the position and the checksum of each array.

    An array is written or read from start to end, in *runs* of consecutive bytes. The runs of
    different arrays may be interleaved.
    """

    def __init__(
        self, file: BinaryIO, index: Index, version: int, crcs: Sequence[int] = ()
    ) -> None:
        self.index, self._file, self.version, self._crcs = index, file, version, crcs
        starts = list(
            itertools.accumulate((entry.array.nbytes for entry in index), initial=_HEAD.size)
        )
        self.progress = [_Progress(*bounds) for bounds in itertools.pairwise(starts)]
        self.end = starts[-1]

    def write(self, number: int, run: Run) -> None:
        self._file.seek(self.progress[number].offset)
        self._file.write(run)
        self._advance(number, run)

    def read(self, number: int, run: Run) -> None:
        """Reads the array's next bytes into `run`. After the last, raises if the CRC is wrong."""
        self._file.seek(self.progress[number].offset)
        self._file.readinto(run)  # type: ignore[attr-defined]
        progress = self._advance(number, run)
        if progress.offset == progress.end and progress.crc != self._crcs[number]:
            raise OSError(f"{self._file.name} is corrupted in the array {self.index[number].name}.")

    def mapped(self, number: int) -> np.ndarray:
        """Maps the array into memory. Bytes are read only when used, and the CRC is not checked."""
        array, end = self.index[number].array, self.progress[number].end
        data = np.memmap(self._file, np.uint8, "r", end - array.nbytes, (array.nbytes,))
        return data.view(jnp.dtype(array.dtype)).reshape(array.shape)

    def _advance(self, number: int, run: Run) -> _Progress:
        progress = self.progress[number]
        progress.offset += len(run)
        progress.crc = zlib.crc32(run, progress.crc)
        return progress


@contextlib.contextmanager
def writing(path: str, index: Index, version: int = WHOLE) -> Iterator[Archive]:
    """Opens a new archive, which replaces the file at `path` only once it is whole and flushed."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    partial, lock = _claim_partial(path)
    with lock:
        try:
            with open(partial, "wb") as file:
                file.write(_HEAD.pack(_MAGIC, version))
                yield (archive := Archive(file, index, version))
                entries = [
                    entry.as_json() | {"crc32": progress.crc}
                    for entry, progress in zip(index, archive.progress, strict=True)
                ]
                text = json.dumps(entries).encode()
                file.seek(archive.end)
                file.write(text + _TAIL.pack(len(text), zlib.crc32(text), _MAGIC))
                file.flush()
                _flush_to_disk(file.fileno())
            os.replace(partial, path)
        except OSError as error:
            if error.errno is not None and error.filename is None:
                error.filename = path
            raise
        finally:
            if locks.is_at(lock, partial):  # Once it is renamed, the name may be another writer's.
                os.unlink(partial)
    folder = os.open(Path(path).parent, os.O_RDONLY)
    try:
        _flush_to_disk(folder)
    finally:
        os.close(folder)


def _claim_partial(path: str) -> tuple[str, BinaryIO]:
    """Returns the name and the lock of a temporary file that no other writer is using.

    A file left by a killed writer is no longer locked, so it is used again.
    """
    names = (f"{path}{f'.{number}' if number else ''}.partial" for number in itertools.count())
    return next((name, lock) for name in names if (lock := locks.try_lock(name)))


def _flush_to_disk(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, `fsync` leaves the bytes in the drive's cache.
        with contextlib.suppress(OSError):  # A network drive has only `fsync`.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot flush.
            raise


@contextlib.contextmanager
def reading(path: str) -> Iterator[Archive]:
    def check(condition: bool, problem: str) -> None:
        if not condition:
            raise OSError(f"{path} {problem}.")

    with open(path, "rb") as file:
        magic, version = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
        check(magic == _MAGIC, "is not a checkpoint of jk.save_offloaded")
        size = file.seek(0, os.SEEK_END) - _TAIL.size
        check(size >= _HEAD.size, "is truncated")
        check(
            version in (WHOLE, IN_PARTS),
            f"has format version {version}, and needs a newer jaxopt_kernels",
        )
        file.seek(size)
        length, crc, magic = _TAIL.unpack(file.read())
        check(magic == _MAGIC and length <= size, "is truncated")
        file.seek(size - length)
        check(zlib.crc32(text := file.read(length)) == crc, "has a corrupted index")
        entries = json.loads(text)
        index = list(map(Entry.of_json, entries))
        archive = Archive(file, index, version, [entry["crc32"] for entry in entries])
        check(archive.end == size - length, "is corrupted: its size does not fit its index")
        yield archive
