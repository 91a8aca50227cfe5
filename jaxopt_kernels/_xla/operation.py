"""An operation that has both a kernel and a reference, and the choice between them."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

Backend = Literal["auto", "native", "reference"]
BACKENDS = get_args(Backend)

KERNEL_DTYPES = frozenset(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))

ArrayType = Any  # What `jax.typeof` returns.


class NoKernelError(NotImplementedError):
    """`backend="native"` was asked for something that only the reference can do."""


def require_reference(backend: Backend, reason: str) -> None:
    """Called wherever the reference is about to stand in for a kernel."""
    if backend == "native":
        raise NoKernelError(
            f'backend="native" cannot be honoured: {reason}. '
            'With backend="auto" this runs on the jnp reference.'
        )


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a kernel call may know about the program around it."""

    platform: str
    # For each operand: False if it is known to belong to the caller, so that XLA would have to
    # copy it before a kernel could overwrite it.
    overwritable: tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """The static part of a computation on a flat list of arrays."""

    backend: Backend

    @abc.abstractmethod
    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]: ...

    @abc.abstractmethod
    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]: ...

    @abc.abstractmethod
    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def is_elementwise(self, batched: Sequence[bool]) -> bool:
        """Whether a batch of these operands is just the same operation on larger arrays.

        If so, the first operand stays as it is, and all others get a leading batch axis.
        """
        return False

    def pruned(self, used: Sequence[bool]) -> tuple[Self, list[bool], list[bool]]:
        """A cheaper operation that still gives the used results, and the operands and results
        that it keeps."""
        raise NotImplementedError
