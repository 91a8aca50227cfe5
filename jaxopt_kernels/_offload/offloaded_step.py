"""The base class of the steps whose state is in host memory or in files."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs
from jaxopt_kernels._xla.operation import Batch, Tangents
from jaxopt_kernels._xla.surroundings import Surroundings


def all_skipped(inputs: Sequence[Inputs[jax.Array]]) -> jax.Array:
    """Whether every leaf's skip flag is set, so that the state need not be moved at all."""
    return jnp.array([False if arrays.skip is None else arrays.skip for arrays in inputs]).all()


class OffloadedStep(DenseStep):
    @property
    def can_measure(self) -> bool:
        return False

    @property
    def needs_shards(self) -> bool:
        return True  # Each device must reach only its own part of the state.

    def loses_to_reference(
        self, platform: str, types: Sequence[ArrayType], around: Surroundings
    ) -> None:
        return None

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> DenseStep:
        return self

    def ordered(
        self, platform: str, around: Surroundings, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        return operands

    def batched(self, batch: Batch) -> NoReturn:
        raise NotImplementedError("A step of jk.offload cannot be batched with `vmap`.")

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> NoReturn:
        raise NotImplementedError("A step of jk.offload cannot be differentiated.")
