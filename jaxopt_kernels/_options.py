"""Kept for programs that add an optimizer without `jaxopt_kernels.extend`."""

from jaxopt_kernels._optimizer.options import Options

__all__ = ["Options"]
