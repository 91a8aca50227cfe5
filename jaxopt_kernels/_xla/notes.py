"""Notes on traced arrays, through which one transformation's work folds into the next.

A noted array is a real array with the right value. The note only offers a cheaper way to a
result, and leaves the array itself as dead code. Losing a note costs speed, and changes a result
only by the rounding of the array that the note would have skipped.

The note is an attribute of a subclass that is made for that one tracer, so it is freed with the
tracer. A dictionary from tracers to notes would leak, since a note refers to other tracers.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._xla.primitive import is_jit_tracer
from jaxopt_kernels.reference.bags import Bags
from jaxopt_kernels.reference.rules import Scalar

_ATTRIBUTE = "_jaxopt_kernels_"

Note = TypeVar("Note")


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """The array is `values * factor`."""

    values: jax.Array
    factor: Scalar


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
    # Results that are computed from the table. A step must wait for them before it overwrites it.
    readers: tuple[jax.Array, ...] = ()


def read(array: object, kind: type[Note]) -> Note | None:
    return getattr(type(array), _ATTRIBUTE + kind.__name__, None)


def as_product(array: jax.Array) -> Product:
    return read(array, Product) or Product(array, 1.0)


def _subclass(array: jax.Array, members: dict[str, object]) -> jax.Array:
    # On concrete arrays a note would go stale, and on `vmap` and `grad` tracers it would leak.
    if is_jit_tracer(array):
        base = type(array)
        with contextlib.suppress(TypeError):  # A JAX that refuses this only loses the fusion.
            array.__class__ = type(base.__name__, (base,), {"__slots__": (), **members})
    return array


def attach(array: jax.Array, note: object) -> jax.Array:
    """Notes an array that nobody else holds yet, and returns it.

    Attach `Applied` last: the operators that it adds take their class's base for the plain tracer.
    """
    members = {_ATTRIBUTE + type(note).__name__: note}
    if isinstance(note, Applied):
        # In `param + update`, Python asks the right operand first if its class is a subclass.
        members |= {"__radd__": _add, "__add__": _add}
        if note.whole_step:
            members |= {
                name: _warning_of_scaling(name) for name in ("__mul__", "__rmul__", "__truediv__")
            }
    return _subclass(array, members)


def cast_like(update: jax.Array, like: Shaped) -> jax.Array:
    """The update in another dtype, from which its parameter's new value is still known."""
    if update is like or update.dtype == like.dtype:
        return update
    cast = update.astype(like.dtype)
    return attach(cast, note) if (note := read(update, Applied)) else cast


def warn_if_whole_step(update: jax.Array) -> None:
    """Called by whatever is about to change an update."""
    if (note := read(update, Applied)) and note.whole_step:
        warnings.warn(
            "The updates of `master_weights` or `rounding` are being scaled. Each is a whole step "
            "between 16-bit values, and a fraction of one is rounded away. Make that optimizer the "
            "last transformation, and scale its learning rate instead.",
            stacklevel=3,
        )


def _warning_of_scaling(name: str) -> Callable[..., jax.Array]:
    def operator(update: jax.Array, other: ArrayLike) -> jax.Array:
        # Squaring an update for a norm is harmless, and so is `optax.MultiSteps`' product with a flag.
        if jnp.ndim(other) == 0 and other is not update and jnp.result_type(other) != jnp.bool:
            warn_if_whole_step(update)
        return getattr(type(update).__base__, name)(update, other)

    return operator


def _add(update: jax.Array, other: jax.Array) -> jax.Array:
    note = read(update, Applied)
    if note is None or other is not note.param:
        plain: Any = type(update).__base__
        return plain.__add__(update, other)
    if jnp.result_type(other, update) == other.dtype:
        return note.new_param

    # The sum has a wider dtype than the parameter, and the kernel's result is that sum cast back.
    # So the answer waits for the `astype` that `optax.apply_updates` calls next.
    def astype(total: jax.Array, dtype: DTypeLike | None, *args: Any, **kwargs: Any) -> jax.Array:
        if not args and not kwargs and dtype is not None and jnp.dtype(dtype) == other.dtype:
            return note.new_param
        return jnp.add(other, update).astype(dtype, *args, **kwargs)

    return _subclass(jnp.add(other, update), {"astype": astype})
