"""Kept for pickled states, and for programs that add an optimizer without `extend`."""

from jaxopt_kernels._common.states import OffloadedState, PrecisionState
from jaxopt_kernels._optimizer.definition import Slot

__all__ = ["OffloadedState", "PrecisionState", "Slot"]
