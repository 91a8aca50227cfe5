"""Notes on traced arrays, through which one transformation's work folds into the next.

A noted array is a real array with the right value. The note only offers a cheaper way to a
result, and leaves the array itself as dead code, so losing a note costs speed alone.

The note lives on a subclass made for that one tracer. A map from tracers to notes would keep
the notes of a trace that raised alive for ever, since a note refers to other tracers.
"""

import contextlib
import dataclasses
import warnings
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxopt_kernels._xla.primitive import is_jit_tracer
from jaxopt_kernels.reference.bags import Bags

_ATTRIBUTE = "_jaxopt_kernels_"

Note = TypeVar("Note")


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled:
    """The array is `values * factor`."""

    values: jax.Array
    factor: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Applied:
    """The array is an update: added to `param` it gives `new_param`."""

    param: jax.Array
    new_param: jax.Array
    whole_step: bool = False  # The update is right only if it is added just as it is.


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """The array is zero, but that each bag's row of `values` is added at each of its ids."""

    bags: Bags
    values: jax.Array
    readers: tuple[jax.Array, ...] = ()  # Results that read the table, before it may be changed.


def read(array: object, kind: type[Note]) -> Note | None:
    return getattr(type(array), _ATTRIBUTE + kind.__name__, None)


def as_scaled(array: jax.Array) -> Scaled:
    return read(array, Scaled) or Scaled(array, 1.0)


def _subclass(array: jax.Array, members: dict[str, Any]) -> jax.Array:
    # On concrete arrays a note would go stale, and on `vmap` and `grad` tracers it would leak.
    if is_jit_tracer(array):
        base = type(array)
        with contextlib.suppress(TypeError):  # A JAX that refuses this only loses the fusion.
            array.__class__ = type(base.__name__, (base,), {"__slots__": (), **members})
    return array


def attach(array: jax.Array, note: object) -> jax.Array:
    """Notes an array that nobody else holds yet, and returns it. `Applied` must come last."""
    members = {_ATTRIBUTE + type(note).__name__: note}
    if isinstance(note, Applied):
        # In `param + update`, Python asks the right operand first if its class is a subclass.
        members |= {"__radd__": _add, "__add__": _add}
        if note.whole_step:
            members |= {
                name: _warning_of_scaling(name) for name in ("__mul__", "__rmul__", "__truediv__")
            }
    return _subclass(array, members)


def warn_if_whole_step(update: jax.Array) -> None:
    """Called by whatever is about to change an update."""
    if (note := read(update, Applied)) and note.whole_step:
        warnings.warn(
            "The updates of `master_weights` or `rounding` are being scaled. Each is a whole step "
            "between 16-bit values, and a fraction of one is rounded away. Make that optimizer the "
            "last transformation, and scale its learning rate instead.",
            stacklevel=3,
        )


def _warning_of_scaling(name: str) -> Any:
    def scaled(update: jax.Array, other: Any) -> Any:
        # A square, as in a norm, and a flag, as in `optax.MultiSteps`, change no step.
        if jnp.ndim(other) == 0 and other is not update and jnp.result_type(other) != jnp.bool:
            warn_if_whole_step(update)
        return getattr(type(update).__base__, name)(update, other)

    return scaled


def _add(update: jax.Array, other: Any) -> Any:
    note = read(update, Applied)
    if note is None or other is not note.param:
        plain: Any = type(update).__base__
        return plain.__add__(update, other)
    if jnp.result_type(other, update) == other.dtype:
        return note.new_param

    # The sum is wider than the parameter, so the kernel has its value only once cast back.
    def astype(total: jax.Array, dtype: Any, *args: Any, **kwargs: Any) -> jax.Array:
        if not args and not kwargs and dtype is not None and jnp.dtype(dtype) == other.dtype:
            return note.new_param
        return jnp.add(other, update).astype(dtype, *args, **kwargs)

    return _subclass(jnp.add(other, update), {"astype": astype})
