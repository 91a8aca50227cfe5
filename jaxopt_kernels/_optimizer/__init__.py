"""From an optimizer's `Definition` to its `init` and `update`. Start at transformation.py."""

from jaxopt_kernels._optimizer.transformation import Optimizer

__all__ = ["Optimizer"]
