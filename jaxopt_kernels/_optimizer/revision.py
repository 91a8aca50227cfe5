"""Lets `param + update` answer from the kernel, even if the update is scaled on the way.

A call yields each leaf's update and its new parameter. The update is noted with its call, so that
`param + update` can return that new parameter and leave the update as dead code.

A number that scales the updates, or parameters that `update` did not get, appear only after the
call. So when all of its updates have been added, the call is *revised*: it is bound once more with
those, and the arrays that it made are rebound to the new results. The first call is then dead code.
None of the user's Python runs again, and none of the user's containers is looked at again.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import Shaped, Tree
from jaxopt_kernels._optimizer import results
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.changed_calls import Factor, Factors, changed, key_of
from jaxopt_kernels._optimizer.request import Request
from jaxopt_kernels._xla import guards, native, notes, rebinding
from jaxopt_kernels._xla.primitive import is_jit_tracer, is_staged
from jaxopt_kernels.reference.rules import Scalar


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """The note that marks an array as the update of leaf `index` of a call, times `factors`."""

    revision: "Revision"
    index: int
    factors: Factors = ()


class _Sum(NamedTuple):
    update: jax.Array
    factors: Factors
    param: jax.Array | None
    new_param: jax.Array | None


class Revision:
    """Runs a call, and revises it if the rest of the trace gives a reason to."""

    def __init__(self, request: Request, call: Call, guard: guards.Guard | None) -> None:
        self._call, self._leaves = call, {i: request.leaves[i] for i in call.inputs}
        self._guard, self._trace = guard, get_opaque_trace_state()
        self._is_linear = request.definition.is_linear_in_rate
        self.outcome = results.noted(call, self._leaves, self._guard)
        # Both hold a sum `param + update` for each leaf. `_known` has the sum that the call
        # computes as it is bound now. `_wanted` has the latest sum that the program has asked for,
        # which may need a revision.
        self._known: dict[int, _Sum] = {}
        self._wanted: dict[int, _Sum] = {}
        self.is_open = True
        # The norms and updates that come from the call as it was first bound. If anything reads one
        # of these, that call stays alive, and a revision would add a second call beside it.
        self._firsts = list(self.outcome.norms)
        for index, (new_param, update, _) in self.outcome.leaves.items():
            assert update is not None
            self._known[index] = _Sum(update, (), self._leaves[index].param, new_param)
            if self.is_whole_step(index) or native.takes_shortcuts(call.step.backend):
                self.note(update, index, ())

    def is_whole_step(self, index: int) -> bool:
        return self._leaves[index].is_whole_step

    def note(self, update: jax.Array, index: int, factors: Factors) -> jax.Array:
        # A scaled whole step is correct only if its call is revised. So it is left out of
        # `_firsts`, and is revised even if that means running two calls.
        if self.is_open and not self.is_whole_step(index):
            self._firsts.append(update)
        return notes.attach(update, Update(self, index, factors), **_OPERATORS)

    def takes(self, note: Update, other: object) -> bool:
        """Whether the call could compute the sum of the noted update and `other`."""
        known = self._known[note.index]
        if known.param is not None:
            return other is known.param and is_staged(other)
        is_alike = is_staged(other) and other.shape == known.update.shape
        return is_alike and jnp.issubdtype(other.dtype, jnp.inexact)  # type: ignore[attr-defined]

    def added(self, note: Update, update: jax.Array, param: jax.Array) -> jax.Array:
        """`(param + update).astype(param.dtype)`."""
        known = self._known[note.index]
        if known.new_param is not None and key_of(known.factors) == key_of(note.factors):
            new = known.new_param
        else:
            new = jnp.add(param, _unread(update)).astype(param.dtype)
        if self.is_open and self._trace == get_opaque_trace_state():
            self._wanted[note.index] = _Sum(update, note.factors, param, new)
            if len(self._wanted) == len(self._known):
                # Every leaf now has a sum, and the new state is made to match these sums. So no
                # later sum may revise the call again.
                self.is_open = False
                self.revise(self._wanted)
        return new

    def revise(self, sums: Mapping[int, _Sum]) -> None:
        """Binds the call again to give these sums, if that is proven to change no value."""
        ends = (x.update if x.new_param is None else x.new_param for x in sums.values())
        olds = [*self.outcome.state, *ends]
        factors = {i: x.factors for i, x in sums.items()}
        params = {i: x.param for i, x in sums.items() if self._leaves[i].param is None}
        is_scaled = any(key_of(x) != key_of(self._known[i].factors) for i, x in factors.items())
        if not (
            (is_scaled or present(params.values()))
            and (self._is_linear or not any(factors.values()))
            and sums.keys() == self._known.keys()
            and self._trace == get_opaque_trace_state()
            and all(map(is_jit_tracer, [*olds, *(x.update for x in sums.values())]))
            and rebinding.works()
        ):
            return
        read = rebinding.read_so_far(next(iter(sums.values())).update)
        is_needed = any(map(self.is_whole_step, sums))
        if not read.isdisjoint(map(id, olds if is_needed else [*olds, *self._firsts])):
            return
        if not (call := changed(self._call, factors, params)):
            return
        new = results.noted(call, self._leaves, self._guard)
        known, pairs = {}, list(zip(self.outcome.state, new.state, strict=True))
        for index, old in sums.items():
            new_param, update, _ = new.leaves[index]
            param = None if new_param is None else params.get(index, self._leaves[index].param)
            if old.new_param is not None and new_param is not None:
                pairs.append((old.new_param, new_param))
                new_param = old.new_param
            if id(old.update) not in read:
                update = _cast(update, old.update)
                pairs.append((old.update, self.note(update, index, old.factors)))
            known[index] = _Sum(old.update, old.factors, param, new_param)
        if all(_strong_type(old) == _strong_type(new) for old, new in pairs):
            rebinding.rebind(pairs)
            self._known, self._wanted, self._firsts = known, {}, [*self._firsts, *new.norms]


def _strong_type(array: jax.Array) -> object:
    return jax.typeof(array).update(weak_type=False)


def settle(updates: Tree) -> None:
    """Revises the calls behind these updates now, to fold in any factors that have scaled them.

    This is for a wrapper whose inner updates are applied with no further scaling, so there is no
    need to wait until they are added to the parameters.
    """
    found: dict[Revision, dict[int, _Sum]] = {}
    for update in jax.tree.leaves(updates):
        if (note := notes.read(update, Update)) and note.revision.is_open:
            sums = found.setdefault(note.revision, {})
            sums[note.index] = _Sum(update, note.factors, None, None)
    for revision, sums in found.items():
        revision.revise(sums)


def _cast(update: Shaped, like: Shaped) -> jax.Array:
    return update if update.dtype == like.dtype else update.astype(like.dtype)


def cast_like(update: jax.Array, like: Shaped) -> jax.Array:
    """Casts the update to the dtype of `like`, keeping the note that gives the new parameter."""
    if update is like or update.dtype == like.dtype:
        return update
    return scaled(update, None, lambda unread: unread.astype(like.dtype))


def _unread(update: jax.Array) -> jax.Array:
    """The update, as a tracer that can be used without counting as a read of the update.

    A revision cannot rebind an array that has been read. Provisional results, such as a scaled
    update or a sum that a revision may replace, are therefore computed from this twin.
    """
    may_be_revised = notes.read(update, Update) and is_jit_tracer(update) and rebinding.works()
    return rebinding.twin(update) if may_be_revised else update


def scaled(
    update: jax.Array, factor: Factor | None, product_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Returns `product_of(update)`, where `product_of` applies the factor.

    If `update` is noted as the update of a call, the product gets that note too, with the factor
    added to it.
    """
    product = product_of(_unread(update))
    if (note := notes.read(update, Update)) is None:
        return product
    return note.revision.note(product, note.index, (*note.factors, *present([factor])))


def _is_number(value: object) -> bool:
    """Whether the value is a scalar that can be a factor of an update.

    A boolean, such as the flag by which `optax.MultiSteps` multiplies, does not count. Nor does the
    update of a 0-d leaf.
    """
    is_array = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_array or np.ndim(value) != 0 or notes.read(value, Update):  # type: ignore[arg-type]
        return False
    return jnp.issubdtype(dtype := jnp.result_type(value), jnp.floating) or dtype.kind in "iu"


def _scale(update: jax.Array, other: Scalar, divides: bool = False) -> jax.Array:
    operation = jnp.true_divide if divides else jnp.multiply
    if not _is_number(other):
        return operation(update, other)
    number = other if isinstance(other, jax.core.Tracer) else float(other)
    return scaled(update, Factor(number, divides), lambda unread: operation(unread, other))


def _add(update: jax.Array, other: ArrayLike) -> jax.Array:
    note = notes.read(update, Update)
    if note is None or not note.revision.takes(note, other):
        return jnp.add(update, other)
    assert isinstance(other, jax.Array)
    # Adding a whole step gives a value that fits in 16 bits, so the sum loses nothing by having the
    # parameter's dtype, even if the update's is wider.
    if jnp.result_type(other, update) == other.dtype or note.revision.is_whole_step(note.index):
        return note.revision.added(note, update, other)

    # The sum has a wider dtype than the parameter, but the kernel gives that sum cast back to the
    # parameter's dtype. So return the ordinary sum for now, and answer with the kernel's result
    # from the `astype` that `optax.apply_updates` calls on it next.
    def astype(total: jax.Array, dtype: DTypeLike | None, *args: Any, **kwargs: Any) -> jax.Array:
        if not args and not kwargs and dtype is not None and jnp.dtype(dtype) == other.dtype:
            return note.revision.added(note, update, other)
        return jnp.add(other, update).astype(dtype, *args, **kwargs)

    return notes.attach(jnp.add(other, _unread(update)), None, astype=astype)


_OPERATORS: dict[str, Callable[..., jax.Array]] = {
    "__add__": _add,
    "__radd__": _add,
    "__mul__": _scale,
    "__rmul__": _scale,
    "__truediv__": lambda update, other: _scale(update, other, divides=True),
}
