"""Keeps a directory of offloaded state to one run at a time."""

import contextlib
import dataclasses
import errno
import fcntl
import gc
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from jaxopt_kernels._offload.place import Place

FILES = ("state-0.jkstate", "state-1.jkstate")  # As in cpp/offload/store.cc.
_LOCK = "lock.jkstate"

Owner = Callable[[], object]  # A weak reference to the `jk.offload` that reserved a directory.


@dataclasses.dataclass
class _Run:
    lock: int
    fingerprint: int | None = None
    owner: Owner = lambda: None


_runs: dict[str, _Run] = {}
_changing = threading.Lock()


def _lock(directory: str) -> _Run:
    """Locks the directory until the process ends. It opens the file anew, in case it was deleted."""
    if before := _runs.pop(directory, None):
        os.close(before.lock)
    path = os.path.join(directory, _LOCK)
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        # Unlike `flock`, this is not inherited by a data loader's workers, which may outlive us.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(file)
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise OSError(f"{directory} is in use by a run in another process.") from None
        raise OSError(error.errno, error.strerror, path) from None
    _runs[directory] = dataclasses.replace(before, lock=file) if before else _Run(file)
    return _runs[directory]


def reserve(place: Place, owner: Owner) -> None:
    """Locks the directory and makes room. Any state that is there stays whole."""
    directory = Path(place.directory)
    with _changing:
        directory.mkdir(parents=True, exist_ok=True)
        missing = [name for name in FILES if not (directory / name).exists()]
        if (
            not missing
            and (run := _runs.get(place.directory))
            and run.owner() not in (None, owner())
        ):
            gc.collect()  # The other may be garbage that a reference cycle has kept.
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
        if place.directory not in _runs and Path(place.directory, _LOCK).exists():
            _lock(place.directory)
        run = _runs.get(place.directory)
    if run and run.fingerprint not in (None, place.fingerprint):
        raise ValueError(
            f"The state in {place.directory} was made for another optimizer, or for parameters of "
            "other shapes or dtypes. If the gradients' dtypes differ from the parameters', or a "
            "gradient is None, pass `params` to `update`."
        )


def remove(directory: str) -> None:
    with _changing, contextlib.suppress(FileNotFoundError):
        run = _lock(directory)
        for name in (*FILES, *(f"{name}.partial" for name in FILES), _LOCK):
            Path(directory, name).unlink(missing_ok=True)
        os.close(run.lock)
        del _runs[directory]
