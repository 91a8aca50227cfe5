"""Which arrays of any transformation's state belong to which parameter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.states import FusedState
from jaxopt_kernels._common.trees import Leaves, is_trainable, leaves_with_path, owner_of
from jaxopt_kernels._common.types import Shaped, State
from jaxopt_kernels.reference import blocks

# A suffix for the key of a slot's scales, used if its codes are of another kind than in format 1.
# It makes an old checkpoint fail to load: Orbax would silently cast the old codes to the new dtype,
# but it refuses a tree with different keys.
CHANGED_CODES = "_v2"


class SlotAt(NamedTuple):
    place: int  # Its index among the leaves of the transformation's state.
    # Its path in that state without the parameter's path, such as "mu". If it has scales, this is
    # their key.
    field: str


def slots_of(state: State, leaves: Leaves) -> dict[int, list[SlotAt]]:
    """Finds the slots of each leaf, by the leaf's index.

    A slot is an array of the state whose path names the leaf, and which has the leaf's shape. It
    holds either floating-point values or codes with scales.
    """
    inner, scales = (
        (state.inner, state.precision.scales) if isinstance(state, FusedState) else (state, {})
    )
    indices = {
        key: index
        for index, (key, value) in enumerate(zip(leaves.keys, leaves.values, strict=True))
        if value is not None and is_trainable(value)
    }
    slots: dict[int, list[SlotAt]] = {index: [] for index in indices.values()}
    for place, (path, array) in enumerate(leaves_with_path(inner)):
        field, key = owner_of(path, indices)
        if key is None or not getattr(array, "shape", None):
            continue  # Beside a 0-d parameter, a slot cannot be told from a hyperparameter.
        index = indices[key]
        if leaves.short_names[index] in scales.get(field + CHANGED_CODES, ()):
            field += CHANGED_CODES
        has_scales = leaves.short_names[index] in scales.get(field, ())
        shape = blocks.codes_shape(np.shape(leaves.values[index]), array.dtype)
        if (has_scales or jnp.issubdtype(array.dtype, jnp.floating)) and array.shape == shape:
            slots[index].append(SlotAt(place, field))
    return slots


def is_narrow_or_float32(array: Shaped) -> bool:
    """Whether precision keywords apply to it."""
    dtype = jnp.result_type(array) if is_trainable(array) else np.dtype(object)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4


def in_float32(array: Shaped) -> Shaped:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=jnp.float32) if is_narrow_or_float32(array) else array
    return jnp.astype(array, jnp.float32) if is_narrow_or_float32(array) else array
