"""Makes a tracer that a user already holds stand for another computation of its value.

This reaches into JAX's tracers. If a version of JAX lays them out otherwise, `works` is false.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import jax

# A tracer's variable, and the equation that makes it, which the tracer keeps alive.
_SLOTS = ("val", "parent")

# For each trace: how many of its equations have been looked at, and the ids of their operands.
_seen: weakref.WeakKeyDictionary[object, tuple[int, set[int]]] = weakref.WeakKeyDictionary()


def twin(tracer: Any) -> jax.Array:
    """Returns a second tracer of the same value, without any notes.

    An equation that takes the twin does not count as reading `tracer` in `read_so_far`.
    """
    plain = next(kind for kind in type(tracer).__mro__ if kind.__module__.startswith("jax."))
    other: Any = object.__new__(plain)
    for name in {name for kind in plain.__mro__ for name in getattr(kind, "__slots__", ())}:
        if not name.startswith("__") and hasattr(tracer, name):
            setattr(other, name, getattr(tracer, name))
    return other


def read_so_far(tracer: Any) -> set[int]:
    """Returns the ids of all tracers that are operands of an equation in this tracer's trace."""
    entries = tracer._trace.frame.tracing_eqns
    count, ids = _seen.get(tracer._trace, (0, set()))
    eqns = (entry() if callable(entry) else entry for entry in entries[count:])
    ids.update(id(operand) for eqn in eqns for operand in getattr(eqn, "in_tracers", ()))
    _seen[tracer._trace] = len(entries), ids
    return ids


def rebind(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Makes the first tracer of each pair stand for the value of the second, with its notes.

    No equation may have read the first tracer yet.
    """
    for old, new in pairs:
        for name in _SLOTS:
            setattr(old, name, getattr(new, name))
        old.__class__ = type(new)


@functools.cache
def works() -> bool:
    def probe(x: jax.Array) -> jax.Array:
        old = jax.lax.sin(x)
        kept = jax.lax.exp(twin(old))
        if (id(x) in read_so_far(x), id(old) in read_so_far(x)) != (True, False):
            raise AttributeError
        rebind([(old, jax.lax.cos(x))])
        return jax.lax.sub(old, kept)

    try:
        eqns = jax.make_jaxpr(probe)(1.0).eqns
    except (AttributeError, TypeError, StopIteration):
        return False
    made_by = {eqn.outvars[0]: eqn.primitive.name for eqn in eqns}
    makers = [made_by.get(var) for eqn in eqns[1:] for var in eqn.invars]
    return makers == ["sin", None, "cos", "exp"]
