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
    """What `explain` reports about a leaf: its name, and the obstacles to a faster step.

    Each `to_` field says what keeps the leaf from something: from a kernel, from a step in one
    pass, from a sparse step, from a precision mode, or from a tape. Its text gives the cause and
    then the fix, with a semicolon between them.
    """

    name: str = ""
    to_kernel: str | None = None
    to_fusion: str | None = None
    to_sparsity: str | None = None
    to_precision: str | None = None
    # Only for `fuse`.
    to_tape: str | None = None
    passes: int = 1
    # The leaf's rule, if that is not the rule after which its record is named.
    rule: str | None = None
    # Only for `fuse`: each slot's field, its storage format, and the reason for that format.
    slots: tuple[tuple[str, str, str], ...] = ()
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
    # What goes wrong with the leaf's whole steps, as "cause; fix".
    rounding: str | None = None


class Record(NamedTuple):
    name: str
    # The platform whose kernels the operation runs, or None if it runs the reference.
    platform: str | None
    obstacle: str | None
    leaves: tuple[LeafRecord, ...] = ()
    sparse: bool = False
    state_in: str = "device"
    # If the reference runs because the kernel would have been slower, this says why.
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
