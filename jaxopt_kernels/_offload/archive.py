"""The file of a checkpoint: arrays end to end, and then their index. See docs/formats.md."""

import contextlib
import dataclasses
import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from jaxopt_kernels._offload.place import StoredArray

_MAGIC, _VERSION = b"\x89JKCHKPT", 1
_HEAD = struct.Struct("<8sQ")
_TAIL = struct.Struct("<QQ8s")  # The index's length and CRC-32, and the magic again.

Run = Any  # Some bytes of an array: a memoryview, or a NumPy array of uint8.
Index = Sequence[tuple[str, StoredArray]]


@dataclasses.dataclass
class _Progress:
    offset: int
    end: int
    crc: int = 0


class Archive:
    """Each array is written or read in order, a run at a time. Runs of several may alternate."""

    def __init__(self, file: BinaryIO, index: Index, crcs: Sequence[int] = ()) -> None:
        self.index, self._file, self._crcs = index, file, crcs
        starts = list(itertools.accumulate((a.nbytes for _, a in index), initial=_HEAD.size))
        self.progress = [_Progress(*bounds) for bounds in itertools.pairwise(starts)]
        self.end = starts[-1]

    def write(self, number: int, run: Run) -> None:
        self._file.seek(self.progress[number].offset)
        self._file.write(run)
        self._advance(number, run)

    def read(self, number: int, run: Run) -> None:
        """Raises at an array's last run if any of its bytes were wrong."""
        self._file.seek(self.progress[number].offset)
        self._file.readinto(run)  # type: ignore[attr-defined]
        own = self._advance(number, run)
        if own.offset == own.end and own.crc != self._crcs[number]:
            raise OSError(f"{self._file.name} is corrupted in the array {self.index[number][0]}.")

    def _advance(self, number: int, run: Run) -> _Progress:
        own = self.progress[number]
        own.offset += len(run)
        own.crc = zlib.crc32(run, own.crc)
        return own


@contextlib.contextmanager
def writing(path: str, index: Index) -> Iterator[Archive]:
    """What was at the path stays there until the new file is whole and on the disk."""
    partial = Path(f"{path}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            file.write(_HEAD.pack(_MAGIC, _VERSION))
            yield (archive := Archive(file, index))
            entries = [
                {"name": name, **array._asdict(), "crc32": own.crc}
                for (name, array), own in zip(index, archive.progress, strict=True)
            ]
            text = json.dumps(entries).encode()
            file.seek(archive.end)
            file.write(text + _TAIL.pack(len(text), zlib.crc32(text), _MAGIC))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(partial.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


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
            version == _VERSION, f"has format version {version}, and needs a newer jaxopt_kernels"
        )
        file.seek(size)
        length, crc, magic = _TAIL.unpack(file.read())
        check(magic == _MAGIC and length <= size, "is truncated")
        file.seek(size - length)
        check(zlib.crc32(text := file.read(length)) == crc, "has a corrupted index")
        entries = json.loads(text)
        index = [(e["name"], StoredArray(tuple(e["shape"]), e["dtype"])) for e in entries]
        archive = Archive(file, index, [entry["crc32"] for entry in entries])
        check(archive.end == size - length, "is corrupted: its size does not fit its index")
        yield archive
