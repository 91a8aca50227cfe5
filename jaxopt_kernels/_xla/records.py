"""What each operation became in a program, for `explain`.

JAX caches lowered programs, so watching a lowering would miss most. Each operation is instead
lowered under a name, which stays in the program and leads to its record here.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxopt_kernels._common.types import Shaped


class About(NamedTuple):
    """A leaf's name, and what keeps it from a kernel, one pass, a sparse step or a precision mode.

    Each obstacle reads "cause; mend".
    """

    name: str = ""
    to_kernel: str | None = None
    to_fusion: str | None = None
    to_sparsity: str | None = None
    to_precision: str | None = None
    to_tape: str | None = None  # Of `fuse`.
    passes: int = 1
    rule: str | None = None  # If it is not the one after which its record is named.
    slots: tuple[tuple[str, str, str], ...] = ()  # Of `fuse`: each one's field, format and reason.
    wrappers: tuple[str, ...] = ()  # The names of our wrappers that can call off its step.


class Kept(NamedTuple):
    """An array that lasts from step to step."""

    size: int
    dtype: str

    @classmethod
    def of(cls, array: Shaped) -> "Kept":
        return cls(array.size, array.dtype.name)


class LeafRecord(NamedTuple):
    about: About
    shape: tuple[int, ...]
    state_bytes: int
    writes_param: bool = False
    writes_update: bool = False
    undonated: tuple[str, ...] = ()  # Any of "parameters" and "state".
    param: Kept | None = None
    state: tuple[Kept, ...] = ()
    rounding: str | None = None  # What goes wrong with its whole steps, as "cause; mend".


class Record(NamedTuple):
    name: str
    platform: str | None  # Whose kernels it runs, or None for the reference.
    obstacle: str | None
    leaves: tuple[LeafRecord, ...] = ()
    sparse: bool = False
    state_in: str = "device"
    # Why the kernel would have been slower, if the reference runs for that.
    slower: str | None = None


_records: dict[str, Record] = {}
watchers: list[Callable[[Record], None]] = []  # Each is shown every record as it is made.


def naming(record: Record) -> Any:
    """Names what is lowered inside it after the record. A context manager, or a decorator."""
    tag = "jk_" + hashlib.sha256(repr(record).encode()).hexdigest()[:12]
    _records[tag] = record
    for watcher in list(watchers):
        watcher(record)
    return jax.named_scope(tag)


def found_in(text: str) -> list[Record]:
    tags = dict.fromkeys(re.findall(r"jk_[0-9a-f]{12}", text))
    return [_records[tag] for tag in tags if tag in _records]


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(name or "the only leaf" for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
