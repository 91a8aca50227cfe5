"""Takes an optimizer's state apart into each leaf's arrays, and puts the new one together."""

import zlib
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.states import OffloadedState, PrecisionState
from jaxopt_kernels._common.trees import Leaves, is_masked, leaf_name
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank, can_be_scaled, entry
from jaxopt_kernels._optimizer.options import Options
from jaxopt_kernels.reference import blocks, rounding
from jaxopt_kernels.reference.storage import Storage, Stored

_OTHER_PRECISION = (
    "`state` was made with other precision keywords, or for parameters of another dtype. "
    "Convert it with `jk.convert_state(state, tx.init(params))`."
)


def check_entries(definition: Definition, state: State) -> None:
    if isinstance(state, OffloadedState):
        raise TypeError(
            f"`state` is in files, but this {definition.name} is not inside a jk.offload with "
            "their directory. Convert it with jk.save_offloaded and jk.restore_offloaded."
        )
    entries = list(state) if isinstance(state, tuple | list) else []
    has_precision_state = bool(entries) and isinstance(entries[-1], PrecisionState)
    length = 2 + bool(definition.decay) + bool(definition.last_class)
    if (
        len(entries) != length + has_precision_state
        or not isinstance(entries[0], definition.state_class)
        or not isinstance(entries[length - 1], definition.last_class or object)
    ):
        raise TypeError(
            f"`state` is not a state of {definition.name}, which is a tuple that starts with "
            f"{definition.state_class.__name__}. Pass what this optimizer's `init` or `update` "
            "returned."
        )
    if has_precision_state != definition.has_precision_state:
        raise ValueError(_OTHER_PRECISION)


def field_of(state: State, name: str) -> Tree:
    """The field, from the first entry of an optimizer's state that has it."""
    return next(getattr(part, name) for part in state if name in part._fields)


class UnpackedState:
    """A state's counts, already advanced, and a list for each field, in the order of `leaves`."""

    def __init__(self, definition: Definition, leaves: Leaves, state: State) -> None:
        self._definition, self._leaves, self._old = definition, leaves, state
        self.schedules = state[1 : 2 + bool(definition.decay)]
        self._slots = {
            slot.field: leaves.matching(field_of(state, slot.field), f"state's {slot.field}")
            for slot in definition.slots
        }
        self._scales: dict[str, list[Shaped]] = {}
        self._remainders: list[Shaped] | None = None
        self.count = optax.safe_increment(state[0].count) if definition.has_count else None
        self.noise_steps: tuple[Shaped, Shaped] = getattr(state[0], "count", None), self.count
        if definition.has_precision_state:
            self._unpack_precision(state[-1])

    def _unpack_precision(self, precision: PrecisionState) -> None:
        leaves, fields = self._leaves, self._definition.scaled_fields
        wants_masters = self._definition.options.master_weights
        # If the remainders are a `MaskedNode`, the state has no master weights. The exception is a
        # tree that is one bare array, where the `MaskedNode` may only mean that this leaf needs no
        # remainder.
        has_masters = not is_masked(precision.remainders)
        is_bare = not leaves.values or leaves.tree is leaves.values[0]
        if sorted(precision.scales) != sorted(fields) or (
            has_masters != wants_masters and (has_masters or not is_bare)
        ):
            raise ValueError(_OTHER_PRECISION)
        self._scales = {f: leaves.matching(precision.scales[f], "state's scales") for f in fields}
        if wants_masters:
            self._remainders = leaves.matching(precision.remainders, "state's remainders")
        # Optax's counts stop at the largest int32. This one wraps, so that the noise stays new.
        self.noise_steps = precision.step, jnp.add(precision.step, 1)

    def of_leaf(self, index: int, param: Shaped | None) -> tuple[Storage, tuple[Shaped, ...]]:
        """How the leaf is stored, and its checked arrays in the order that `Storage` describes."""
        options, shape = self._definition.options, np.shape(self._leaves.values[index])
        scaled = any(not is_masked(column[index]) for column in self._scales.values())
        if not scaled and self._has_codes(index, param):
            raise ValueError(
                f"The state of {self._leaves.name(index)} holds the codes of a `state_dtype`, "
                "without their scales. Restore the checkpoint into the state of the optimizer that "
                "saved it, and convert that with `jk.convert_state(state, tx.init(params))`."
            )
        arrays = []
        for slot, column in zip(self._definition.slots, self._slots.values(), strict=True):
            wanted, dtypes = shape[:1] if slot.per_row else shape, blocks.CODES if scaled else None
            if scaled:
                dtype = getattr(column[index], "dtype", np.dtype(object))
                wanted = blocks.codes_shape(shape, dtype)
            arrays.append(_checked(self._leaves, index, column[index], slot.field, wanted, dtypes))
        scales = [column[index] if scaled else None for column in self._scales.values()]
        remainder = self._remainders[index] if self._remainders else None
        stored = with_precision(
            options, self._leaves, index, Stored(param, arrays, scales, remainder)
        )
        return storage_of(options, stored, leaf_name(self._leaves.paths[index])), stored.state

    def _has_codes(self, index: int, param: Shaped | None) -> bool:
        """Whether the leaf's slots hold codes, to judge by their dtypes.

        Restoring a checkpoint into another optimizer's state may keep the codes and drop their
        scales. The codes must not then be taken for plain values.
        """
        like = self._leaves.values[index] if param is None else param
        dtypes = {str(getattr(column[index], "dtype", None)) for column in self._slots.values()}
        if not dtypes or not dtypes <= set(map(str, blocks.CODES)):
            return False
        # Optax's own state is float16 if the parameter is, or if the user asked for it.
        is_plain = jnp.result_type(like) == jnp.float16 or all(
            s.dtype is not None for s in self._definition.slots
        )
        return can_be_scaled(self._definition, like) and not (is_plain and dtypes == {"float16"})

    def packed(self, stepped: Mapping[int, tuple[Storage, Sequence[Shaped]]]) -> State:
        """The new state, in which the leaves that took a step have their new arrays."""
        definition, unflatten = self._definition, self._leaves.unflatten
        slots = {field: list(column) for field, column in self._slots.items()}
        scales = {field: list(column) for field, column in self._scales.items()}
        remainders = list(self._remainders or ())
        for index, (storage, arrays) in stepped.items():
            columns = [*slots.values(), *scales.values()] if storage.scaled else [*slots.values()]
            for column, array in zip(columns + [remainders] * storage.master, arrays, strict=True):
                column[index] = array

        fields = {f: unflatten(column, field_of(self._old, f)) for f, column in slots.items()}
        fields["count"] = self.count
        state = [entry(definition.state_class, fields)]
        state += jax.tree.map(optax.safe_increment, self.schedules)
        if definition.last_class:
            state.append(entry(definition.last_class, fields))
        if definition.has_precision_state:
            masters = optax.MaskedNode() if self._remainders is None else unflatten(remainders)
            trees = {f: unflatten(column, self._old[-1].scales[f]) for f, column in scales.items()}
            state.append(PrecisionState(self.noise_steps[1], masters, trees))
        return tuple(state)


def with_precision(options: Options, leaves: Leaves, index: int, stored: Stored) -> Stored:
    """Checks a leaf's scales and remainder, and leaves out a remainder that has no use."""
    param, shape, remainder = stored.param, np.shape(leaves.values[index]), None
    scales = [
        x
        if x is None
        else _checked(leaves, index, x, "scales", blocks.scales_shape(shape), [jnp.float32])
        for x in stored.scales
    ]
    if options.master_weights and param is not None and rounding.is_16_bit(param.dtype):
        dtype = rounding.remainder_dtype(param.dtype, options.rounding)
        remainder = _checked(leaves, index, stored.remainder, "remainders", shape, [dtype])
    return stored._replace(scales=scales, remainder=remainder)


def salt_of(name: str) -> int:
    """The salt of a leaf's noise. It comes from the name, so the other leaves do not affect it."""
    return zlib.crc32(name.encode())


def storage_of(options: Options, stored: Stored, name: str) -> Storage:
    salt = salt_of(name) if options.noisy else 0
    is_scaled = any(scales is not None for scales in stored.scales)
    return Storage(options.rounding, stored.remainder is not None, is_scaled, salt)


def _checked(
    leaves: Leaves,
    index: int,
    value: Shaped,
    field: str,
    shape: tuple[int, ...],
    dtypes: Collection[object] | None,
) -> Shaped:
    """Checks the shape and dtype of an array of the state.

    If `dtypes` is None, any floating-point dtype will do.
    """
    what = f"state's {field}"
    if not isinstance(value, Blank):
        if dtypes is None:
            return leaves.array(index, value, what, shape)
        if getattr(value, "dtype", object) not in dtypes:
            raise ValueError(
                f"In the {what}, {leaves.name(index)} does not fit. {_OTHER_PRECISION}"
            )
        value = jnp.asarray(value)
    leaves.check_shape(index, value, what, shape)
    return value
