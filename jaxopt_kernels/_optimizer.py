"""Turns a rule into a `GradientTransformation` with Optax's state tree."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels import _arguments
from jaxopt_kernels._stepping import Leaf, Rows, step_leaves
from jaxopt_kernels._trees import Leaves, Tree
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.rules import Rule, Scalar

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Slot(NamedTuple):
    """A field of the state that has an array for each parameter."""

    field: str
    dtype: np.dtype | None = None  # None follows the parameter.
    initial_value: Scalar = 0.0
    per_row: bool = False  # One number for each row, not for each element.


class Decay(NamedTuple):
    rate: Any
    mask: Any


class Step(NamedTuple):
    """What changes from step to step. The rates may be vectors, with a value for each row."""

    learning_rate: Scalar
    weight_decay: Scalar
    number: jax.Array | None  # From 1, if the state has a count.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The state is Optax's: `(state_class(...), [the decay's state,] the rate's state)`."""

    name: str
    rule: Callable[[Step], Rule]
    state_class: Any
    slots: Sequence[Slot] = ()
    learning_rate: Any
    learning_rate_range: _arguments.Range = _arguments.FINITE
    decay: Decay | None = None
    reads_params: bool = False  # Whether the rule reads them even without decay.
    real_only: bool = False
    rows: Rows = Rows.DENSE
    # As the user gave them, since their dtypes take part in the dtype of Optax's updates.
    hyperparameters: Sequence[Any] = ()
    lr_ratio: Any
    backend: Backend

    def transformation(self) -> Transformation:
        _arguments.option("backend", self.backend, BACKENDS)
        if self.learning_rate is not None:
            _arguments.scalar_or_schedule(
                "learning_rate", self.learning_rate, self.learning_rate_range
            )
        if self.decay:
            _arguments.scalar_or_schedule("weight_decay", self.decay.rate, _arguments.NON_NEGATIVE)
        if not _is_function(self.lr_ratio):
            for ratio in jax.tree.leaves(self.lr_ratio):
                _checked_ratio(ratio)

        # Plain functions, as in Optax: Flax hashes and compares them.
        def init(params: Tree) -> Tree:
            return self._init(params)

        def update(updates: Tree, state: Tree, params: Tree = None, **extra_args: Any) -> Tree:
            return self._update(updates, state, params)

        return optax.GradientTransformationExtraArgs(init, update)

    def _init(self, params: Tree) -> Tree:
        leaves = Leaves(params, "params")
        for index, param in leaves.arrays().items():
            self._check_leaf(leaves, index, param)
        fields = {
            slot.field: jax.tree.map(functools.partial(_initial_state, slot), params)
            for slot in self.slots
        }
        if self._has_count:
            fields["count"] = jnp.zeros([], jnp.int32)
        state = [self.state_class(**fields)]
        if self.decay:
            if leaves.values:
                self._decayed(leaves, True)  # Our message for a bad mask comes before Optax's.
            state.append(optax.add_decayed_weights(*self.decay).init(params))
        schedule = self.learning_rate if callable(self.learning_rate) else None
        return (*state, optax.scale_by_learning_rate(schedule).init(params))

    def _update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        self._check_call(state, params)
        own, *schedule_states = state
        learning_rate = _value_at(self.learning_rate, schedule_states[-1], "learning_rate")
        weight_decay = _value_at(self.decay.rate, state[1], "weight_decay") if self.decay else 0.0
        count = optax.safe_increment(own.count) if self._has_count else None

        gradients = Leaves(updates, "gradients")
        slots = [
            gradients.matching(getattr(own, s.field), f"state's {s.field}") for s in self.slots
        ]
        leaves = self._leaves(gradients, params, slots, weight_decay)

        def make_rule(lr_ratio: Scalar, decayed: Scalar) -> Rule:
            # Without a learning rate, Optax neither scales nor negates.
            rate = (
                -1.0 if learning_rate is None else _arguments.scalar("learning_rate", learning_rate)
            )
            decay = _arguments.scalar("weight_decay", weight_decay)
            return self.rule(Step(rate * lr_ratio, decay * decayed, count))

        new_updates = list(gradients.values)
        stepped = step_leaves(list(leaves.values()), make_rule, self.rows, self.backend)
        for index, (update, new_state) in zip(leaves, stepped, strict=True):
            new_updates[index] = update
            for values, new in zip(slots, new_state, strict=True):
                values[index] = new

        fields = {
            s.field: gradients.unflatten(new) for s, new in zip(self.slots, slots, strict=True)
        }
        if self._has_count:
            fields["count"] = count
        advanced = jax.tree.map(optax.safe_increment, schedule_states)
        return gradients.unflatten(new_updates), (self.state_class(**fields), *advanced)

    def _leaves(
        self, gradients: Leaves, params: Tree, slots: list[list[Any]], weight_decay: Any
    ) -> dict[int, Leaf]:
        param_values = None if params is None else gradients.matching(params, "params")
        ratios = self._lr_ratios(gradients, params)
        has_decay = not (isinstance(weight_decay, int | float) and weight_decay == 0)
        decayed = self._decayed(gradients, has_decay)
        constants = list(self.hyperparameters)
        if self.learning_rate is not None and not callable(self.learning_rate):
            constants.append(self.learning_rate)

        leaves = {}
        for index, gradient in gradients.arrays().items():
            param = gradients.array(index, param_values[index], "params") if param_values else None
            state = tuple(
                gradients.array(index, values[index], f"state's {slot.field}", slot.per_row)
                for slot, values in zip(self.slots, slots, strict=True)
            )
            elementwise = [x for x, slot in zip(state, self.slots, strict=True) if not slot.per_row]
            self._check_leaf(gradients, index, gradient, param, *elementwise)
            needs_param = self.reads_params or decayed[index]
            promoted = [gradient, *constants, *self._optax_dtypes(gradient, param, state)]
            if needs_param:
                promoted += [param, weight_decay]
            leaves[index] = Leaf(
                name=functools.partial(gradients.name, index),
                gradient=gradient,
                param=param,
                state=state,
                update_dtype=jnp.result_type(*promoted),
                rule_needs_param=needs_param,
                lr_ratio=ratios[index],
                decayed=decayed[index],
            )
        return leaves

    def _optax_dtypes(
        self, gradient: jax.Array, param: jax.Array | None, state: Sequence[jax.Array]
    ) -> list[np.dtype]:
        """The dtypes that this leaf's state has in Optax."""
        like = (gradient if param is None else param).dtype
        return [
            like if slot.dtype is None and like == jnp.float16 else array.dtype
            for slot, array in zip(self.slots, state, strict=True)
            if not slot.per_row
        ]

    def _lr_ratios(self, gradients: Leaves, params: Tree) -> list[Scalar]:
        ratios = self.lr_ratio(params) if _is_function(self.lr_ratio) else self.lr_ratio
        ratios = jax.tree.map(_checked_ratio, ratios)
        return [1.0 if r is None else r for r in gradients.broadcast(ratios, "`lr_ratio`")]

    def _decayed(self, leaves: Leaves, has_decay: bool) -> list[bool]:
        if self.decay is None or self.decay.mask is None:
            return [has_decay] * len(leaves.values)
        mask = self.decay.mask
        if _is_function(mask):
            # As in Optax, an update shows it the gradients, whose tree is sure to be the right one.
            mask = mask(leaves.tree)
        flags = leaves.broadcast(mask, "`mask`")
        return [flag is not None and _arguments.flag("mask", flag) and has_decay for flag in flags]

    @property
    def _has_count(self) -> bool:
        return "count" in self.state_class._fields

    def _check_call(self, state: Tree, params: Tree) -> None:
        length = 3 if self.decay else 2
        if not (
            isinstance(state, tuple | list)
            and len(state) == length
            and isinstance(state[0], self.state_class)
        ):
            raise TypeError(
                f"`state` is not a state of {self.name}, which is a tuple of {length} that starts "
                f"with {self.state_class.__name__}. Pass what `init` or `update` returned."
            )
        if params is None and (self.decay or self.reads_params or _is_function(self.lr_ratio)):
            reason = "" if self.decay or self.reads_params else " for its `lr_ratio` function"
            raise ValueError(
                f"{self.name} needs `params`{reason}: call `update(gradients, state, params)`."
            )

    def _check_leaf(self, leaves: Leaves, index: int, first: jax.Array, *rest: Any) -> None:
        if self.rows in (Rows.TOUCHED, Rows.EVERY) and first.ndim == 0:
            raise ValueError(
                f"{self.name} steps the rows of tables, but {leaves.name(index)} is 0-d. "
                "Give it to a dense optimizer with `optax.partition`."
            )
        kinds = {x.dtype.kind == "c" for x in (first, *rest) if x is not None}
        if True in kinds and self.real_only:
            raise TypeError(f"{self.name} is not defined for the complex {leaves.name(index)}.")
        if len(kinds) > 1 and first.dtype.kind == "c":
            raise TypeError(
                f"The gradient of {leaves.name(index)} is complex, but its parameter or state is "
                "real, and would lose the imaginary part."
            )


def _initial_state(slot: Slot, param: Any) -> jax.Array:
    dtype = jnp.result_type(param, float) if slot.dtype is None else slot.dtype
    if slot.dtype is None and dtype == jnp.float16:
        dtype = np.dtype(jnp.float32)  # Squared gradients underflow in float16.
    if slot.per_row:
        # From the table itself, so that the result is sharded as its rows are.
        param = jnp.asarray(param)[(slice(None), *(slice(0, 0),) * (np.ndim(param) - 1))]
        param = param.sum(tuple(range(1, param.ndim)))
        dtype = real_dtype(arithmetic_dtype([param.dtype]))
    return jnp.full_like(param, slot.initial_value, dtype)


def _value_at(rate: Any, state: Tree, name: str) -> Any:
    counts = jax.tree.leaves(state)
    if not callable(rate):
        return rate
    if len(counts) != 1:
        raise ValueError(
            f"`{name}` is a schedule, but `state` has no count for it: "
            "it was made by an optimizer with a constant one."
        )
    return rate(counts[0])


def _checked_ratio(ratio: Any) -> Scalar:
    return _arguments.scalar("lr_ratio", ratio, _arguments.NON_NEGATIVE)


def _is_function(value: Any) -> bool:
    """An Equinox module of booleans is callable too, but it is a tree."""
    leaves = jax.tree.leaves(value)
    return callable(value) and bool(leaves) and all(map(callable, leaves))
