"""Stage 1 of an update: checks the arguments, and gathers what belongs to each leaf."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves, is_function
from jaxopt_kernels._common.types import Rate, Shaped, State, Tree
from jaxopt_kernels._optimizer.definition import Definition, StepInfo
from jaxopt_kernels._optimizer.leaf_checks import check_leaf, decay_mask
from jaxopt_kernels._optimizer.state import UnpackedState, check_entries
from jaxopt_kernels._xla.operation import Backend
from jaxopt_kernels._xla.records import About
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.storage import Storage
from jaxopt_kernels.reference.tape import Tape


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    gradient: jax.Array
    param: jax.Array | None
    state: tuple[Shaped, ...]  # Arrays, or a `Blank` for each that is in a file.
    storage: Storage
    update_dtype: np.dtype
    rule_reads_param: bool
    backend: Backend
    lr_ratio: Scalar = 1.0
    decayed: bool = False
    # `fuse` has no rule. It sets these instead: the leaf's tape, the tape's numbers, and the facts
    # that `explain` reports.
    tape: Tape | None = None
    numbers: Sequence[Scalar] = ()
    about: About = dataclasses.field(default_factory=About)

    @property
    def is_whole_step(self) -> bool:
        return self.param is not None and self.storage.whole_step(self.param.dtype)


class Request(NamedTuple):
    definition: Definition
    gradients: Leaves
    leaves: dict[int, Leaf]  # By its index among the gradients, for each that is not None.
    # The count from which noise is derived, before and after this step.
    noise_steps: tuple[Scalar, Scalar]
    # The values before each leaf's `lr_ratio` and decay mask are applied. None for `fuse`, whose
    # tapes do not need them.
    info: StepInfo | None = None


def check_call(definition: Definition, state: State, params: Tree) -> None:
    """Makes the checks of an `update` call that do not depend on any single leaf."""
    check_entries(definition, state)
    reasons = {
        "": definition.decay or definition.reads_params,
        " for its `lr_ratio` function": is_function(definition.options.lr_ratio),
        " for `master_weights` and `rounding`": definition.options.whole_steps,
    }
    for reason, applies in reasons.items():
        if applies and params is None:
            raise ValueError(
                f"{definition.name} needs `params`{reason}: call `update(gradients, state, params)`."
            )


def checked(
    definition: Definition, gradients: Leaves, unpacked: UnpackedState, params: Tree
) -> Request:
    rate = _value_at(definition.learning_rate, unpacked.schedules[-1], "learning_rate")
    decay = 0.0
    if definition.decay:
        decay = _value_at(definition.decay.rate, unpacked.schedules[0], "weight_decay")
    leaves = dict(_leaves(definition, gradients, unpacked, params, decay))
    info = StepInfo(
        # Without a learning rate, Optax neither scales nor negates.
        -1.0 if rate is None else check.scalar("learning_rate", rate),
        check.scalar("weight_decay", decay),
        unpacked.count,
    )
    return Request(definition, gradients, leaves, unpacked.noise_steps, info)


def _value_at(rate: Rate, schedule_state: State, name: str) -> Scalar:
    if not callable(rate):
        return rate
    if len(counts := jax.tree.leaves(schedule_state)) != 1:
        raise ValueError(
            f"`{name}` is a schedule, but `state` has no count for it: "
            "it was made by an optimizer with a constant one."
        )
    return rate(counts[0])


def _leaves(
    definition: Definition, gradients: Leaves, state: UnpackedState, params: Tree, decay: Scalar
) -> Iterator[tuple[int, Leaf]]:
    param_values = None if params is None else gradients.matching(params, "params")
    ratios = definition.options.lr_ratio
    ratios = jax.tree.map(check.ratio, ratios(params) if is_function(ratios) else ratios)
    ratios = gradients.broadcast(ratios, "`lr_ratio`")
    has_decay = not (isinstance(decay, int | float) and decay == 0)
    mask = decay_mask(definition, gradients)

    for index, gradient in gradients.arrays().items():
        param = gradients.array(index, param_values[index], "params") if param_values else None
        storage, arrays = state.of_leaf(index, param)
        slots = [x for x, slot in zip(arrays, definition.slots, strict=False) if not slot.per_row]
        check_leaf(definition, gradients, index, gradient, param, *slots)
        decayed = has_decay and mask[index]
        needs_param = definition.reads_params or decayed
        operands = _optax_operands(definition, gradient, param, slots)
        leaf = Leaf(
            *(gradient, param, arrays, storage),
            update_dtype=jnp.result_type(*operands, *[param, decay] * needs_param),
            rule_reads_param=needs_param,
            backend=definition.options.backend,
            lr_ratio=1.0 if ratios[index] is None else ratios[index],
            decayed=decayed,
        )
        yield index, leaf


def _optax_operands(
    definition: Definition, gradient: jax.Array, param: jax.Array | None, slots: Sequence[Shaped]
) -> list[Shaped]:
    """The values and dtypes from which Optax computes the update, apart from weight decay.

    Promoting them gives the dtype of Optax's update, which ours must match.
    """
    operands, options = [gradient, *definition.hyperparameters], definition.options
    if definition.learning_rate is not None and not callable(definition.learning_rate):
        operands.append(definition.learning_rate)
    if options.whole_steps:
        # A whole step is the difference of two 16-bit values, which can need float32 to be exact.
        operands.append(jnp.float32)
    # With float16 parameters or a `state_dtype`, we store a slot in another dtype than Optax does.
    # Optax's slot has the parameter's dtype, so that is the one to promote.
    like = (gradient if param is None else param).dtype
    differs = like == jnp.float16 or options.state_dtype is not None
    for slot, array in zip(definition.slots, slots, strict=False):
        operands.append(like if slot.dtype is None and differs else array.dtype)
    return operands
