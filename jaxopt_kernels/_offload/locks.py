"""Locks on files, which end when the file is closed or the process dies."""

import atexit
import fcntl
import os
import weakref
from typing import BinaryIO

_held: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def try_lock(path: str) -> BinaryIO | None:
    """Makes or opens the file, and locks it. Returns None if someone else has the lock.

    This is `flock`. A lock of `lockf` is dropped when the process closes any other handle on the
    file, as copying its directory does.
    """
    while True:
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise OSError(error.errno, error.strerror, path) from None
        if is_at(file, path):
            _held.add(file)
            return file
        file.close()  # Its last holder renamed or deleted it, between our opening and locking.


def is_at(file: BinaryIO, path: str) -> bool:
    try:
        return not file.closed and os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _close_all() -> None:
    """A forked worker, as of a data loader, may outlive the run, and must not keep its locks."""
    for file in _held:
        file.close()


os.register_at_fork(after_in_child=_close_all)
atexit.register(_close_all)  # Or Python warns of unclosed files.
