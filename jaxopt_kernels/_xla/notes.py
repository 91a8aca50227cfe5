"""Notes on traced arrays, through which one transformation's work folds into the next.

A noted array is a real array with the right value. The note only offers a cheaper way to a
result, and leaves the array itself as dead code. Losing a note costs speed, and changes a result
only by the rounding of the array that the note would have skipped.

The note is an attribute of a subclass that is made for that one tracer, so it is freed with the
tracer. A dictionary from tracers to notes would leak, since a note refers to other tracers.
"""

import contextlib
import dataclasses
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._xla import rebinding
from jaxopt_kernels._xla.primitive import is_jit_tracer, is_staged
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.features import Feature
from jaxopt_kernels.reference.rules import Scalar

_ATTRIBUTE = "_jaxopt_kernels_"

ROUNDED_AWAY = (
    "The updates of `master_weights` or `rounding` are being scaled in a way that cannot be folded "
    "into the step. Each is a whole step between 16-bit values, and a fraction of one is rounded "
    "away. Make that optimizer the last transformation, and scale its learning rate instead."
)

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


class Revision(Protocol):
    """A step that can be traced again, once it is known what becomes of its updates."""

    def scaled(self, index: int) -> None: ...

    def added(
        self, note: "Revisable", update: jax.Array, param: jax.Array, new: jax.Array
    ) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Revisable:
    """The array is the update of a step's leaf, times `factor` if that is not None."""

    revision: Revision
    index: int
    factor: Scalar = None


@dataclasses.dataclass(frozen=True, eq=False)
class Measured:
    """The array's norm is `norms[place]`."""

    norms: jax.Array
    place: int


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """The array is zero, but that each bag's part of `values` is added at each of its ids."""

    features: tuple[Feature, ...]
    values: jax.Array
    # Results that are computed from the table. A step must wait for them before it overwrites it.
    readers: tuple[jax.Array, ...] = ()
    # So that a clip and an optimizer share one sort. It has only values of the note's own `trace`.
    sorts: dict[bool, SortedRows] = dataclasses.field(default_factory=dict)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


def read(array: object, kind: type[Note]) -> Note | None:
    return getattr(type(array), _ATTRIBUTE + kind.__name__, None)


def as_product(array: jax.Array) -> Product:
    return read(array, Product) or Product(array, 1.0)


def _subclass(array: jax.Array, members: dict[str, object]) -> jax.Array:
    # On concrete arrays a note would go stale, and on `grad` tracers it would leak.
    if is_staged(array):
        base = type(array)
        with contextlib.suppress(TypeError):  # A JAX that refuses this only loses the fusion.
            array.__class__ = type(base.__name__, (base,), {"__slots__": (), **members})
    return array


def attach(array: jax.Array, note: object) -> jax.Array:
    """Notes an array that nobody else holds yet, and returns it."""
    members = {_ATTRIBUTE + type(note).__name__: note}
    if isinstance(note, Applied | Revisable):
        # In `param + update`, Python asks the right operand first if its class is a subclass.
        members |= {"__radd__": _add, "__add__": _add}
    if isinstance(note, Revisable):
        members |= {"__mul__": _multiply, "__rmul__": _multiply, "__truediv__": _divide}
    return _subclass(array, members)


def cast_like(update: jax.Array, like: Shaped) -> jax.Array:
    """The update in another dtype, from which its parameter's new value is still known."""
    if update is like or update.dtype == like.dtype:
        return update
    cast = update.astype(like.dtype)
    return attach(cast, note) if (note := read(update, Applied)) else cast


def unread(update: jax.Array) -> jax.Array:
    """An update to compute a stand-in from, so that the update itself can still be revised."""
    may_be_revised = read(update, Revisable) and is_jit_tracer(update) and rebinding.works()
    return rebinding.twin(update) if may_be_revised else update


def times(update: jax.Array, factor: Scalar, product: jax.Array) -> jax.Array:
    """Notes that `product` is a step's update, if it is one, times a number."""
    if (note := read(update, Revisable)) is None:
        return product
    note.revision.scaled(note.index)
    total = factor if note.factor is None else note.factor * factor
    return attach(product, dataclasses.replace(note, factor=total))


def _is_number(value: object) -> bool:
    """Not a flag, by which `optax.MultiSteps` multiplies, nor another 0-d update."""
    is_array = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_array or np.ndim(value) != 0 or read(value, Revisable):  # type: ignore[arg-type]
        return False
    return jnp.issubdtype(dtype := jnp.result_type(value), jnp.floating) or dtype.kind in "iu"


def _multiply(update: jax.Array, other: ArrayLike) -> jax.Array:
    if not _is_number(other):
        return jnp.multiply(update, other)
    return times(update, other, jnp.multiply(unread(update), other))


def _divide(update: jax.Array, other: ArrayLike) -> jax.Array:
    if not _is_number(other):
        return jnp.true_divide(update, other)
    return times(update, jnp.true_divide(1, other), jnp.true_divide(unread(update), other))


def _add(update: jax.Array, other: jax.Array) -> jax.Array:
    applied, revisable = read(update, Applied), read(update, Revisable)
    known = applied.new_param if applied and other is applied.param else None
    if known is None and not (revisable and is_staged(other) and other.shape == update.shape):
        return jnp.add(update, other)

    def new_param() -> jax.Array:
        new = known
        if new is None:
            new = jnp.add(other, unread(update)).astype(other.dtype)
        if revisable:
            revisable.revision.added(revisable, update, other, new)
        return new

    if jnp.result_type(other, update) == other.dtype:
        return new_param()

    # The sum has a wider dtype than the parameter, and the kernel's result is that sum cast back.
    # So the answer waits for the `astype` that `optax.apply_updates` calls next.
    def astype(total: jax.Array, dtype: DTypeLike | None, *args: Any, **kwargs: Any) -> jax.Array:
        if not args and not kwargs and dtype is not None and jnp.dtype(dtype) == other.dtype:
            return new_param()
        return jnp.add(other, update).astype(dtype, *args, **kwargs)

    return _subclass(jnp.add(other, unread(update)), {"astype": astype})
