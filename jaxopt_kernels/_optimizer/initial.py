"""An optimizer's state before the first step. docs/formats.md describes it for users."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import boxes
from jaxopt_kernels._common.states import PrecisionState
from jaxopt_kernels._common.trees import Leaves, is_trainable
from jaxopt_kernels._common.types import Shaped, State, StateClass, Tree
from jaxopt_kernels._optimizer.definition import Definition, Slot
from jaxopt_kernels._optimizer.leaf_checks import check_leaf, decay_mask
from jaxopt_kernels._optimizer.options import Options
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference import blocks, rounding
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.rules import Scalar

# A leaf with fewer elements, or a shorter last axis, than these gets no scaled state. Scales would
# save little memory there, and such leaves are the most sensitive to a loss of precision.
_SMALLEST_SCALED_LEAF = 4096
_NARROWEST_SCALED_LEAF = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Blank:
    """Describes an array of the state without making it, since it may be meant for a file."""

    param: Shaped
    value: Scalar
    dtype: np.dtype
    # The array's shape, if that differs from the parameter's.
    own_shape: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.param) if self.own_shape is None else self.own_shape

    def array(self) -> jax.Array:
        if not is_trainable(self.param):
            return jnp.full(self.shape, self.value, self.dtype)
        if self.own_shape is None:
            return jnp.full_like(self.param, self.value, self.dtype)
        return shards.full_along(self.param, self.own_shape, self.value, self.dtype)


def filled(state: State, make: Callable[[Blank], object]) -> State:
    def fill(node: Tree) -> Tree:
        made = jax.tree.map(lambda x: make(x) if isinstance(x, Blank) else x, node)
        blanks = jax.tree.leaves(node) if boxes.is_box(node) else []
        if len(blanks) == 1 and getattr(blanks[0], "own_shape", None) is not None:
            return boxes.with_fitting_names(made, np.shape(blanks[0].param))
        return made

    return jax.tree.map(fill, state, is_leaf=boxes.is_box)


def checked_size(options: Options, state: State) -> State:
    """Returns the blank state, and warns if `state_dtype` makes it larger instead of smaller."""
    if not (options.scaled and isinstance(state[-1], PrecisionState)):
        return state
    slots, scales = (
        [x for x in jax.tree.leaves(tree) if isinstance(x, Blank) and is_trainable(x.param)]
        for tree in (state[:-1], state[-1].scales)
    )
    plain = dataclasses.replace(options, state_dtype=None, seed=None)
    kept = sum(math.prod(x.shape) * x.dtype.itemsize for x in slots + scales)
    usual = sum(
        np.size(x.param) * plain_dtype(plain, jnp.result_type(x.param)).itemsize
        if x.own_shape is None or x.dtype in blocks.PACKED
        else math.prod(x.shape) * x.dtype.itemsize
        for x in slots
    )
    # Float16 codes are expected to take a few percent more than bfloat16 state, because of their
    # scales. The margin keeps that from causing a warning.
    if isinstance(kept, int) and kept > max(1.05 * usual, usual + _SMALLEST_SCALED_LEAF):
        warnings.warn(
            f"With `state_dtype` set, the state takes {kept:,} bytes, and "
            f"without it {usual:,}. A leaf stays in float32 if it has under {_SMALLEST_SCALED_LEAF} "
            f"elements or a last axis under {_NARROWEST_SCALED_LEAF}, or if `jk.explain` says that "
            "`fuse` found fewer bits unsafe.",
            stacklevel=2,
        )
    return state


def entry(kind: StateClass, fields: dict[str, Tree]) -> State:
    """Makes one entry of the state's tuple, from those `fields` that the class `kind` has."""
    return kind(*(fields[name] for name in kind._fields))


def blank_state(definition: Definition, params: Tree) -> State:
    """The first state, with real counts, and a `Blank` for each array of a parameter."""
    leaves = Leaves(params, "params")
    for index, param in leaves.types():
        if is_trainable(param):
            check_leaf(definition, leaves, index, param)

    def for_each_param(blank: Callable[..., object], *slot: Slot) -> Tree:
        return jax.tree.map(functools.partial(blank, definition, *slot), params)

    fields = {slot.field: for_each_param(_slot, slot) for slot in definition.slots}
    if definition.has_count:
        fields["count"] = jnp.zeros([], jnp.int32)
    state = [entry(definition.state_class, fields)]
    if definition.decay:
        if leaves.values:
            # This only checks the mask, so that a bad one raises our error before it raises
            # Optax's.
            decay_mask(definition, leaves)
        state.append(optax.add_decayed_weights(*definition.decay).init(params))
    schedule = definition.learning_rate if callable(definition.learning_rate) else None
    state.append(optax.scale_by_learning_rate(schedule).init(params))
    if definition.last_class:
        state.append(entry(definition.last_class, fields))
    if definition.has_precision_state:
        has_masters = definition.options.master_weights
        remainders = for_each_param(remainder) if has_masters else optax.MaskedNode()
        scaled = [slot for slot in definition.slots if slot.field in definition.scaled_fields]
        scales = {slot.field: for_each_param(_scales, slot) for slot in scaled}
        state.append(PrecisionState(jnp.zeros([], jnp.int32), remainders, scales))
    return tuple(state)


def _slot(definition: Definition, slot: Slot, param: Shaped) -> Blank:
    param_dtype = jnp.result_type(param, float) if is_trainable(param) else np.dtype(np.float32)
    options = definition.options
    if slot.per_row:
        dtype = real_dtype(arithmetic_dtype([param_dtype]))
        return Blank(param, slot.initial_value, dtype, np.shape(param)[:1])
    if _is_scaled(definition, param):
        return first_codes(
            param, slot.initial_value, blocks.codes_dtype(options.state_dtype, slot.squares)
        )
    dtype = plain_dtype(options, param_dtype) if slot.dtype is None else slot.dtype
    return Blank(param, slot.initial_value, dtype)


def first_codes(param: Shaped, value: Scalar, dtype: np.dtype) -> Blank:
    """The codes of a slot in which every element starts at `value`.

    The scales hold that value, so every code is the largest one, which means "equal to the scale".
    If the value is zero, the codes are zero too.
    """
    code = None if value is None else (value != 0) * blocks.top(dtype)
    return Blank(
        param,
        code,
        dtype,
        blocks.codes_shape(param.shape, dtype) if dtype in blocks.PACKED else None,
    )


def plain_dtype(options: Options, param_dtype: np.dtype) -> np.dtype:
    """The dtype of a slot that has no scales."""
    if param_dtype.itemsize > 4:
        return param_dtype
    if options.state_dtype == jnp.bfloat16:
        return options.state_dtype
    # Squared gradients underflow in float16.
    wide = options.state_dtype is not None or options.master_weights or param_dtype == jnp.float16
    return np.dtype(np.float32) if wide else param_dtype


def _scales(definition: Definition, slot: Slot, param: Shaped) -> Blank | optax.MaskedNode:
    if not _is_scaled(definition, param):
        return optax.MaskedNode()
    return first_scales(param, slot.initial_value)


def first_scales(param: Shaped, value: Scalar) -> Blank:
    return Blank(param, value, np.dtype(np.float32), blocks.scales_shape(param.shape))


def remainder(definition: Definition, param: Shaped) -> Blank | optax.MaskedNode:
    if not is_trainable(param) or not rounding.is_16_bit(dtype := jnp.result_type(param)):
        return optax.MaskedNode()
    return Blank(param, 0, rounding.remainder_dtype(dtype, definition.options.rounding))


def _is_scaled(definition: Definition, param: Shaped) -> bool:
    return bool(definition.scaled_fields) and can_be_scaled(definition, param)


def can_be_scaled(definition: Definition, param: Shaped) -> bool:
    return (
        is_worth_scales(param)
        # A sparse kernel finds a row's blocks only in a 2-D table.
        and (np.ndim(param) == 2 or not definition.is_sparse)
    )


def is_worth_scales(param: Shaped) -> bool:
    return (
        is_trainable(param)
        and jnp.result_type(param).itemsize <= 4
        and np.size(param) >= _SMALLEST_SCALED_LEAF
        and np.shape(param)[-1] >= _NARROWEST_SCALED_LEAF
    )
