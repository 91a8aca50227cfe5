"""Kept for pickled states."""

from jaxopt_kernels._common.states import AccumulatedRows

__all__ = ["AccumulatedRows"]
