"""What a factory says about its optimizer: the rule, the state and the hyperparameters."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Prefix, Rate, StateClass
from jaxopt_kernels._optimizer.options import Options
from jaxopt_kernels.reference.rules import Muon, Rule, Scalar


class Slot(NamedTuple):
    """A field of the state that has an array for each parameter.

    Args:
        field: Its name in the state's class.
        dtype: Its dtype. By default that follows the parameter and the precision keywords.
        initial_value: Every element's value before the first step.
        squares: Whether it sums or averages squares. Such a slot is never negative and spans a
            wide range, so it gets unsigned codes, which never round a value to zero.
        per_row: Whether it has one number for each row. Only `rowwise_adagrad` does.

    >>> jk.extend.Slot("nu", squares=True).initial_value
    0.0
    """

    field: str
    dtype: np.dtype | None = None
    initial_value: Scalar = 0.0
    squares: bool = False
    per_row: bool = False


class StepInfo(NamedTuple):
    """What changes from step to step. An optimizer makes its rule's scalars from it.

    The rates are vectors where `lr_ratio` or a `mask` gives the leaves different ones, so compute
    on them element by element.

    Args:
        learning_rate: This step's, from a schedule or not, times the leaf's `lr_ratio`.
        weight_decay: This step's, and 0 for a leaf that the `mask` leaves out.
        number: The step's, counted from 1; or None if the state has no field `count`.
        resolution: The widest relative gap between two values that the leaf's slots can store: 1
            in 4 bits, 2^-4 in 8 bits, 2^-7 in bfloat16, 2^-10 in float16, and otherwise 0. A rule
            that subtracts one slot from another needs it.

    >>> jk.extend.StepInfo(0.1, 0.0, None).learning_rate
    0.1
    """

    learning_rate: Scalar
    weight_decay: Scalar
    number: jax.Array | None
    resolution: Scalar = 0.0


class Decay(NamedTuple):
    rate: Rate
    mask: Prefix


class Rows(enum.Enum):
    """Which rows of a leaf an optimizer steps."""

    DENSE = enum.auto()  # All, from the dense gradient.
    IF_SPARSE = enum.auto()  # The touched ones of a sparse gradient, and all of any other.
    TOUCHED = enum.auto()  # Those with a gradient other than zero.
    EVERY = enum.auto()  # All, from the sparse gradient.


# Compared by identity, since Optimistix hashes whatever `init` and `update` close over.
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Definition:
    """The state is that of Optax's chain, a tuple of:

    1. A `state_class`, which holds the slots and perhaps a `count`.
    2. With `decay`, the state of its schedule.
    3. The state of the learning rate's schedule.
    4. With `last_class`, one of those, which may hold slots too.
    5. A `PrecisionState`, if the options need one.
    """

    name: str
    rule: Callable[[StepInfo], Rule | Muon]
    state_class: StateClass
    last_class: StateClass | None = None
    slots: Sequence[Slot] = ()
    learning_rate: Rate
    learning_rate_range: check.Range = check.FINITE
    decay: Decay | None = None
    reads_params: bool = False  # Whether the rule reads them even without decay.
    real_only: bool = False
    # False if the "parameters" are a running average or total that this library keeps. The library
    # may reset those between steps, so they are not checked as weights are.
    steps_weights: bool = True
    rows: Rows = Rows.DENSE
    # They are kept as the user gave them, because their dtypes take part in the promotion that
    # decides the dtype of Optax's updates.
    hyperparameters: Sequence[Scalar] = ()
    # The argument that sets a slot's dtype, as error messages name it.
    dtype_argument: str = "a slot's `dtype`"
    options: Options
    # Whether scaling the rule's first scalar scales the update, and leaves the state as it is.
    is_linear_in_rate: bool = False

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            check.scalar_or_schedule("learning_rate", self.learning_rate, self.learning_rate_range)
        if self.decay:
            check.scalar_or_schedule("weight_decay", self.decay.rate, check.NON_NEGATIVE)
        if self.options.state_dtype is not None and any(s.dtype is not None for s in self.slots):
            raise ValueError(
                f"`state_dtype` and {self.dtype_argument} both set the state's dtype: give only one."
            )

    @property
    def is_sparse(self) -> bool:
        return self.rows in (Rows.TOUCHED, Rows.EVERY)

    @property
    def can_be_offloaded(self) -> bool:
        return not self.is_sparse and bool(self.slots or self.options.master_weights)

    @property
    def has_count(self) -> bool:
        return "count" in self.state_class._fields

    @property
    def scaled_fields(self) -> list[str]:
        return [slot.field for slot in self.slots if self.options.scaled and not slot.per_row]

    @property
    def has_precision_state(self) -> bool:
        needs_step = self.options.rounding == "stochastic" and not self.has_count
        return needs_step or self.options.master_weights or bool(self.scaled_fields)
