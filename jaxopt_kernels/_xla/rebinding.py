"""Makes a tracer that a user already holds stand for another computation of its value.

This reaches into JAX's tracers. If a version of JAX lays them out otherwise, `works` is false.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax

_SLOTS = ("val", "parent")  # The variable, and the equation that it keeps alive.


def twin(tracer: Any) -> jax.Array:
    """A tracer of the same value without notes. What reads it does not count as reading `tracer`."""
    kind = next(own for own in type(tracer).__mro__ if own.__module__.startswith("jax."))
    other: Any = object.__new__(kind)
    for name in {name for own in kind.__mro__ for name in getattr(own, "__slots__", ())}:
        if not name.startswith("__") and hasattr(tracer, name):
            setattr(other, name, getattr(tracer, name))
    return other


def read_so_far(tracer: Any) -> set[int]:
    """The ids of the tracers that any equation in this one's trace takes."""
    eqns = (own() if callable(own) else own for own in tracer._trace.frame.tracing_eqns)
    return {id(operand) for eqn in eqns for operand in getattr(eqn, "in_tracers", ())}


def rebind(pairs: Iterable[tuple[Any, Any]]) -> None:
    """The first of each pair becomes the second, with its notes. Nothing may have read the first."""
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
    return [made_by.get(var) for eqn in eqns[1:] for var in eqn.invars] == [
        "sin",
        None,
        "cos",
        "exp",
    ]
