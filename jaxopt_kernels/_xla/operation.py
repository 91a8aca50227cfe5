"""An operation that has both a kernel and a reference, and the choice between them."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.records import Record

Backend = Literal["auto", "native", "reference"]
BACKENDS = get_args(Backend)

KERNEL_DTYPES = frozenset(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))

# XLA's compile time grows steeply with the aliased operands of one call.
LEAVES_PER_CALL = 64

# Takes an operation and its operands, and runs it on this device's arrays.
Run = Callable[..., Sequence[jax.Array]]
Require = Callable[..., None]  # `checkify.check`: takes a condition, a message and its values.
Tangents = Sequence[jax.Array | None]  # None is zero.
Derivative = tuple[Sequence[jax.Array], Tangents]


class NoKernelError(NotImplementedError):
    """`backend="native"` was asked for something that only the reference can do.

    >>> tx, params = jk.sgd(0.1, backend="native"), jnp.ones(2, jnp.complex64)
    >>> tx.update(params, tx.init(params))  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    NoKernelError: backend="native" cannot be honoured: the only leaf is complex64
    """


def require_reference(backend: Backend, reason: str) -> None:
    """Called wherever the reference is about to stand in for a kernel."""
    if backend == "native":
        raise NoKernelError(
            f'backend="native" cannot be honoured: {reason}. '
            'With backend="auto" this runs on the jnp reference.'
        )


class Overwritable(enum.IntEnum):
    """Whether a kernel can overwrite an operand, or XLA would first have to copy it."""

    NO = 0  # An argument of the program that is not donated.
    PERHAPS = 1  # An argument of an inner function, loop or branch.
    YES = 2


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a kernel call may know about the program around it."""

    platform: str
    overwritable: tuple[Overwritable, ...]  # For each operand.


@dataclasses.dataclass(frozen=True)
class Batch:
    """The operands under `vmap`."""

    operands: Sequence[jax.Array]
    dims: Sequence[int | None]  # Each one's batch axis, if it has one.
    leading: Callable[[int], jax.Array]  # An operand, moved or broadcast to a leading batch axis.


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A computation on a flat list of arrays, without the arrays. JAX hashes and compares it."""

    backend: Backend

    @abc.abstractmethod
    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]: ...

    @abc.abstractmethod
    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        """Needed unless the operation's backend is always "reference"."""
        raise NotImplementedError

    def record(self, types: Sequence[ArrayType], overwritable: Sequence[Overwritable]) -> Record:
        """What `explain` reports. The lowering fills in the platform and any obstacle."""
        return Record(type(self).__name__, None, None)

    def check_devices(self, count: int) -> None:
        """Raises unless it can be part of a program on so many devices."""
        return

    def splits(self, *types: ArrayType) -> bool:
        """Whether `on_shards` serves these operands. If not, XLA partitions the reference."""
        return not any(map(shards.axes_of, types))

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Inside `shard_map`: this device's part of the results, from its part of the operands."""
        return run(self, *operands)

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """The results with a leading batch axis, or None to map over the batch."""
        return None

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> Derivative | None:
        """The results and their tangents; or None to differentiate the reference."""
        return None

    def transposed(self, cotangents: Sequence[jax.Array], operands: Sequence[Shaped]) -> Tangents:
        """The operands' cotangents. Only a linear operation that a `jvp` runs needs this."""
        raise NotImplementedError

    def check(self, require: Require, *operands: jax.Array) -> None:
        """Makes the checks of the operands' values. It runs only under `checkify`."""
        return

    def pruned(
        self, used: Sequence[bool], operand_count: int
    ) -> tuple[Self, list[bool], list[bool]]:
        """A cheaper operation that gives the used results, and the operands and results it keeps."""
        return self, [True] * operand_count, [True] * len(used)
