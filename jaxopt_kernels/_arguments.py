"""Kept for programs that add an optimizer without `jaxopt_kernels.extend`."""

from jaxopt_kernels._common.arguments import *  # noqa: F403
