"""Notes on traced arrays, through which one transformation's work folds into the next.

A noted array is a real array with the right value. The note only offers a cheaper way to a
result, and leaves the array itself as dead code. Losing a note costs speed, and changes a result
only by the rounding of the array that the note would have skipped.

The note is an attribute of a subclass that is made for that one tracer, so it is freed with the
tracer. A dictionary from tracers to notes would leak, since a note refers to other tracers.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.primitive import is_staged
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.features import Feature
from jaxopt_kernels.reference.rules import Scalar

_ATTRIBUTE = "_jaxopt_kernels_"

Note = TypeVar("Note")


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """The array is `values * factor`."""

    values: jax.Array
    factor: Scalar


@dataclasses.dataclass(frozen=True, eq=False)
class Measured:
    """The array's norm is `norms[place]`."""

    norms: jax.Array
    place: int


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """The array is the gradient of a table, and is zero except in the rows that were looked up.

    For each bag of the features, the bag's part of `values` is added to the row of each of its ids.
    """

    features: tuple[Feature, ...]
    values: jax.Array
    # Results that are computed from the table. A step must wait for them before it overwrites the
    # table.
    readers: tuple[jax.Array, ...] = ()
    # A cache of the sorted ids, so that a clip and an optimizer share one sort. It holds only
    # values that belong to the trace in which the note was made, which is `trace`.
    sorts: dict[bool, SortedRows] = dataclasses.field(default_factory=dict)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


def read(array: object, kind: type[Note]) -> Note | None:
    return getattr(type(array), _ATTRIBUTE + kind.__name__, None)


def as_product(array: jax.Array, backend: str = "native") -> Product:
    return (native.takes_shortcuts(backend) and read(array, Product)) or Product(array, 1.0)


def attach(array: jax.Array, note: object, **methods: Callable[..., Any]) -> jax.Array:
    """Attaches a note to an array, overrides the given `methods` on it, and returns the array.

    The array is changed in place, so nobody else may hold it yet.
    """
    # On concrete arrays a note would go stale, and on `grad` tracers it would leak.
    if is_staged(array):
        base = type(array)
        members = {"__slots__": (), _ATTRIBUTE + type(note).__name__: note, **methods}
        if not hasattr(base, _ATTRIBUTE):
            members = {_ATTRIBUTE: True, "__add__": _add} | members
        with contextlib.suppress(TypeError):  # A JAX that refuses this only loses the fusion.
            array.__class__ = type(base.__name__, (base,), members)
    return array


def _add(array: jax.Array, other: jax.Array) -> jax.Array:
    """The `__add__` of a noted array. It lets a noted right operand answer the addition.

    In `param + update`, the update's `__radd__` must run, so that it can answer from its note.
    Python tries it first only if the update's class is a subclass of the parameter's, which holds
    when the parameter has JAX's own class. But a parameter that comes from an earlier step in the
    same trace has a class of ours, so it has to hand over to the update here.
    """
    return other.__radd__(array) if hasattr(type(other), _ATTRIBUTE) else jnp.add(array, other)
