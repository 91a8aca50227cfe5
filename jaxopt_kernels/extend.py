"""Your own optimizer from a few lines of jnp, with the precision modes, sharding and offload.

docs/extending.md walks through one.
"""

from collections.abc import Callable, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Prefix, Rate, StateClass
from jaxopt_kernels._dense import kernels
from jaxopt_kernels._optimizer import elementwise
from jaxopt_kernels._optimizer.definition import Decay, Slot, StepInfo
from jaxopt_kernels._optimizer.options import Keywords, Options, takes_options
from jaxopt_kernels._optimizer.transformation import Optimizer, Transformation
from jaxopt_kernels.reference.rules import Rule, RuleClass

__all__ = ["Slot", "StepInfo", "optimizer", "register_kernel", "takes_options"]


@takes_options
def optimizer(
    rule: Callable[[StepInfo], Rule],
    state_class: StateClass,
    learning_rate: Rate,
    *,
    slots: Sequence[Slot] | None = None,
    weight_decay: Rate | None = None,
    mask: Prefix = None,
    **options: Unpack[Keywords],
) -> Transformation:
    """Builds an optimizer that steps each element with your rule.

    A rule is a named tuple of scalars with a method `step(g, p, *slots)`, which returns the update
    and then the new slots. It must be elementwise, and is refused with the reason if it is not. It
    runs as jnp, unless `register_kernel` has given its class a kernel.

    Args:
        rule: Makes the rule for one step from a `StepInfo`.
        state_class: A named tuple's class, with a field for each slot. A field `count` counts the
            steps. `optax.EmptyState` has no slots.
        learning_rate: A number or a schedule. The rule must multiply by it, and supply the minus
            sign.
        slots: A `Slot` for each field, in the order in which `step` takes them. By default they
            are in the order of the fields, and start at zero.
        weight_decay: A number or a schedule. The rule applies it.
        mask: Which leaves decay, as in `adamw`.
        **options: The keywords of every optimizer.

    >>> from typing import NamedTuple
    >>> class SignSgd(NamedTuple):
    ...     learning_rate: float
    ...     def step(self, g, p):
    ...         return (-self.learning_rate * jnp.sign(g),)
    >>> tx = jk.extend.optimizer(lambda step: SignSgd(step.learning_rate), optax.EmptyState, 0.25)
    >>> print(tx.update(jnp.array([3.0, -0.5]), tx.init(jnp.ones(2)))[0])
    [-0.25  0.25]
    """
    slots = _checked_slots(state_class, slots)
    rule_class = _class_made_by(rule, "count" in state_class._fields)
    if mask is not None and weight_decay is None:
        raise ValueError("`mask` does nothing without a `weight_decay`.")
    return Optimizer(
        name=rule_class.__name__,
        rule=rule,
        state_class=state_class,
        slots=slots,
        learning_rate=learning_rate,
        decay=None if weight_decay is None else Decay(weight_decay, mask),
        reads_params=elementwise.check(rule_class, len(slots)),
        options=Options(**options),
    ).transformation()


def register_kernel(rule_class: RuleClass, name: str) -> None:
    """Registers a native kernel for the rules of exactly this class, not of its subclasses.

    The kernel takes the rule's scalars and slots in order. Only their numbers can be checked, so
    test `backend="native"` against `backend="reference"`. Call this before a step is traced.

    Args:
        rule_class: The rule's class.
        name: The `kName` of the matching C++ rule among the `DenseRules` of cpp/core/rules.h.

    >>> from typing import NamedTuple
    >>> class Descent(NamedTuple):
    ...     rate: float
    ...     def step(self, g, p):
    ...         return (-self.rate * g,)
    >>> jk.extend.register_kernel(Descent, "sgd")
    >>> rule = lambda step: Descent(step.learning_rate)
    >>> tx = jk.extend.optimizer(rule, optax.EmptyState, 0.5, backend="native")
    >>> print(tx.update(jnp.ones(1), tx.init(jnp.ones(1)))[0])
    [-0.5]
    """
    _check_rule_class(rule_class, "`rule_class` must be the class of")
    kernels.register(rule_class, name)


def _is_named_tuple_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields")


def _check_rule_class(value: RuleClass, demand: str) -> None:
    if not (_is_named_tuple_class(value) and hasattr(value, "step")):
        raise TypeError(f"{demand} a named tuple with a method `step`, not {value!r}.")


def _class_made_by(rule: Callable[[StepInfo], Rule], has_count: bool) -> RuleClass:
    if isinstance(rule, type) or not callable(rule):
        raise TypeError(
            "`rule` must be a function that makes the rule for a step, such as "
            f"`lambda step: MyRule(step.learning_rate)`, but is {rule!r}."
        )
    classes = []

    def make(rate: jax.Array, number: jax.Array) -> None:
        made = rule(StepInfo(rate, rate, number if has_count else None, rate))
        _check_rule_class(type(made), "`rule` must return")
        for name, value in zip(made._fields, made, strict=True):
            # A flag is a scalar too, and a limit may be infinite.
            check.scalar(name, value * 1.0 if _is_flag(value) else value, check.NOT_NAN)
        classes.append(type(made))

    jax.eval_shape(make, jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32))
    return classes[0]


def _is_flag(value: object) -> bool:
    return getattr(value, "dtype", None) == jnp.bool


def _checked_slots(state_class: StateClass, slots: Sequence[Slot] | None) -> list[Slot]:
    if not _is_named_tuple_class(state_class):
        raise TypeError(f"`state_class` must be a named tuple's class, but is {state_class!r}.")
    fields = [name for name in state_class._fields if name != "count"]
    slots = list(map(Slot, fields) if slots is None else slots)
    if not all(isinstance(slot, Slot) and not slot.per_row for slot in slots):
        raise TypeError(
            f"`slots` must be a list of `Slot`, none of them `per_row`, but is {slots}."
        )
    if sorted(given := [slot.field for slot in slots]) != sorted(fields):
        raise ValueError(
            f"`slots` must name each of the fields {fields} of {state_class.__name__} once, but "
            f"names {given}."
        )
    return [
        slot._replace(
            dtype=check.optional_dtype("dtype", slot.dtype),
            initial_value=check.scalar(
                "initial_value",
                slot.initial_value,
                check.NON_NEGATIVE if slot.squares else check.FINITE,
            ),
        )
        for slot in slots
    ]
