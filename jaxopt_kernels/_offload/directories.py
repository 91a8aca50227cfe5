"""Makes sure that only one run at a time uses a directory of offloaded state."""

import contextlib
import dataclasses
import errno
import gc
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._offload import locks
from jaxopt_kernels._offload.place import SHARDS, Place

FILES = ("state-0.jkstate", "state-1.jkstate")  # As in cpp/offload/store.cc.
_LOCK = "lock.jkstate"

Owner = Callable[[], object]  # A weak reference to the `jk.offload` that reserved a directory.


@dataclasses.dataclass
class _Run:
    lock: BinaryIO
    fingerprint: int | None = None
    owner: Owner = lambda: None


_runs: dict[str, _Run] = {}
_changing = threading.RLock()  # A signal's handler may save a checkpoint while this is held.


def _lock(directory: str) -> _Run:
    """Locks the directory until the process ends, unless it has that lock already."""
    path = os.path.join(directory, _LOCK)
    # The directory may have been renamed, or its files deleted, since this process locked it.
    for name, run in list(_runs.items()):
        if locks.is_at(run.lock, path):
            return run if name == directory else _started(directory, _runs.pop(name).lock)
    if (lock := locks.try_lock(path)) is None:
        raise OSError(f"{directory} is in use by a run in another process.")
    return _started(directory, lock)


def _started(directory: str, lock: BinaryIO) -> _Run:
    if before := _runs.get(directory):
        before.lock.close()
    _runs[directory] = dataclasses.replace(before, lock=lock) if before else _Run(lock)
    return _runs[directory]


def reserve(place: Place, owner: Owner) -> None:
    """Locks the directory and reserves disk space, without harming a state that is there."""
    directory = Path(place.directory)
    with _changing:
        directory.mkdir(parents=True, exist_ok=True)
        missing = [name for name in FILES if not (directory / name).exists()]
        if (
            not missing
            and (run := _runs.get(place.directory))
            and run.owner() not in (None, owner())
        ):
            # The other `jk.offload` may be unreachable, and alive only through a reference cycle.
            gc.collect()
            if run.owner() is not None:
                raise OSError(
                    f"{directory} is in use by another jk.offload in this process. Give each its "
                    "own directory, or end the other's run with jk.remove_offloaded."
                )
        run = _lock(place.directory)
        needed, free = len(missing) * place.nbytes, shutil.disk_usage(directory).free
        if needed > free:
            problem = f"The offloaded state needs {needed:,} bytes, but only {free:,} are free"
            raise OSError(errno.ENOSPC, problem, place.directory)
        place.store.reserve()
        run.fingerprint, run.owner = place.fingerprint, owner


def join(place: Place) -> None:
    """Locks the directory for a step or a checkpoint, if no `init` in this process has done so."""
    with _changing:
        # A state on a mesh always comes from an `init`, which has locked this process's shards. The
        # other shards may belong to other processes, so nothing more is locked here.
        if place.split:
            runs = [x for name, x in _runs.items() if name.startswith(place.start_of_shards)]
        else:
            if place.directory not in _runs and Path(place.directory, _LOCK).exists():
                _lock(place.directory)
            runs = present([_runs.get(place.directory)])
    if any(run.fingerprint not in (None, place.fingerprint) for run in runs):
        raise ValueError(
            f"The state in {place.directory} was made for another optimizer, or for parameters of "
            "other shapes or dtypes. If the gradients' dtypes differ from the parameters', or a "
            "gradient is None, pass `params` to `update`."
        )


def remove(directory: str) -> None:
    """Processes of one run may share a directory, and each then removes only its own shards."""
    folders = [
        x for x in Path(directory).glob(f"*{SHARDS}") if x.name.removesuffix(SHARDS).isdigit()
    ]
    with _changing:
        for folder in folders:
            found = [str(path.parent) for path in folder.glob(f"*/{_LOCK}")]
            for shard in [name for name in found if name in _runs] or found:
                _remove_files(shard)
                _remove_if_empty(shard)
            _remove_if_empty(folder)
        if not folders or Path(directory, _LOCK).exists():
            _remove_files(directory)


def _remove_files(directory: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        run = _lock(directory)
        for name in (*FILES, *(f"{name}.partial" for name in FILES), _LOCK):
            Path(directory, name).unlink(missing_ok=True)
        run.lock.close()
        del _runs[directory]


def _remove_if_empty(directory: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(directory)
