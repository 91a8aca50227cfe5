"""Lets a wrapper call off the step of the transformation inside it, without copying anything.

`where(skip, old, new)` would copy every buffer. So the wrapper offers its flag to the kernels that
are traced inside it, and uses `where` only on the results that none of them has noted as guarded.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxopt_kernels._common.types import Key, State, Tree
from jaxopt_kernels._xla import notes
from jaxopt_kernels._xla.primitive import is_staged

_DEVICE = jax.memory.Space.Device


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    skip: jax.Array  # True if this wrapper, or any around it, calls off the step.
    # True on the micro-steps in which a MultiSteps only accumulates, so that no norm is needed.
    idle: jax.Array | None
    outer: "Guard | None"
    trace: object  # The trace in which `skip` is a value.
    # A wrapper that must wait for a kernel normally waits for the kernel's new state. Some steps
    # have no state, and some do more work after writing it. Such a step leaves a result here, for
    # the wrapper to wait for instead.
    stateless_results: dict[object, jax.Array]
    # Maps a leaf's key to a flag, which is true if the leaf's gradient is only zeros that stand for
    # None. See _optimizer/windows.py.
    absent: dict[Key, jax.Array]
    wrappers: tuple[str, ...]  # The names of this wrapper and those around it, for `explain`.

    def skip_of(self, key: Key) -> jax.Array:
        return self.skip | self.absent[key] if key in self.absent else self.skip

    def note(self, new: jax.Array, old: jax.Array | None) -> jax.Array:
        """Notes that on a skipped step `new` equals `old`, or is zero if `old` is None."""
        return new if new is old else notes.attach(new, _Guarded(self, old))

    def updates(self, updates: Tree) -> Tree:
        """The updates, or zeros on a skipped step."""
        return jax.tree.map(lambda update: self._selected(update, None), updates)

    def state(self, new: State, old: State) -> State:
        """The new state, or the old one on a skipped step."""
        return jax.tree.map(self._selected, new, old)

    def _selected(self, new: jax.Array, old: jax.Array | None) -> jax.Array:
        note = notes.read(new, _Guarded)
        if new is old or (note and note.old is old and note.guard._is_within(self)):
            return new
        return self.note(selected(self.skip, new, old), old)

    def _is_within(self, other: "Guard") -> bool:
        return self is other or (self.outer is not None and self.outer._is_within(other))


def selected(skip: jax.Array, new: jax.Array, old: jax.Array | None) -> jax.Array:
    """Returns `old` if `skip` is true, and otherwise `new`. An `old` of None stands for zeros."""
    kept = jnp.zeros_like(new) if old is None else old
    if (space := jax.typeof(new).memory_space) != _DEVICE:
        return jax.device_put(selected(skip, *jax.device_put((new, kept), _DEVICE)), space)
    chosen = jnp.where(skip, kept, new)
    # An Optax state can get a wider dtype in a step, and a skipped step must not change it.
    dtype = jax.typeof(kept).dtype
    return chosen if chosen.dtype == dtype else chosen.astype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _Guarded:
    guard: Guard
    old: jax.Array | None


def is_guarded(array: jax.Array) -> bool:
    return notes.read(array, _Guarded) is not None


_INNERMOST: contextvars.ContextVar[Guard | None] = contextvars.ContextVar("guard", default=None)


def current() -> Guard | None:
    """Returns the innermost guard, but only if its wrapper set it in the current trace.

    Code inside an inner `jit`, `remat` or `scan` gets None, and the wrapper then uses `where` on
    that code's results. So a trace that JAX caches never depends on a guard, and guards need not be
    part of the cache's key.
    """
    guard = _INNERMOST.get()
    offered = guard and is_staged(guard.skip) and guard.trace == get_opaque_trace_state()
    return guard if offered else None


@contextlib.contextmanager
def resumed(guard: Guard | None) -> Iterator[None]:
    token = _INNERMOST.set(guard)
    try:
        yield
    finally:
        _INNERMOST.reset(token)


@contextlib.contextmanager
def guarding(
    wrapper: str, skip: jax.Array, *, idle: bool = False, absent: dict[Key, jax.Array] | None = None
) -> Iterator[Guard]:
    outer = current()
    skip = skip | outer.skip if outer else skip
    guard = Guard(
        skip,
        skip if idle else outer.idle if outer else None,
        outer,
        get_opaque_trace_state(),
        outer.stateless_results if outer else {},
        absent if absent is not None else outer.absent if outer else {},
        (*(outer.wrappers if outer else ()), wrapper),
    )
    with resumed(guard):
        yield guard
