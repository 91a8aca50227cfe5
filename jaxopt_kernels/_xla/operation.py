"""An operation that has both a kernel and a reference, and the choice between them."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._xla import native, shards
from jaxopt_kernels._xla.records import Record
from jaxopt_kernels._xla.surroundings import Surroundings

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
    # Such an argument inside a loop or branch. XLA copies it on the way in, and the kernel may
    # overwrite that copy.
    ITS_COPY = 1
    PERHAPS = 2  # Any other argument of an inner function, loop or branch.
    YES = 3

    @property
    def is_undonated(self) -> bool:
        return self in (Overwritable.NO, Overwritable.ITS_COPY)


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a kernel call may know about the program around it."""

    platform: str
    overwritable: tuple[Overwritable, ...]  # For each operand.
    squeezed: bool = False  # Whether the operands have lost a leading axis of 1, as under `pmap`.
    # How many nested `Members` operations, each of which is a `vmap`, are around the call.
    member_axes: int = 0

    def call(
        self, handler: str, types: Sequence[Shaped], aliases: dict[int, int] | None = None
    ) -> Callable[..., list[jax.Array]]:
        """Returns a function that makes the custom call of a handler, with results of these types.

        A call that steps arrays passes `aliases`, even if it is empty. It maps the index of each
        operand that is overwritten to the index of the result that takes its memory.
        """
        aliased = aliases or {}
        # XLA copies an array that is reshaped for a call. So if the operands have lost a leading
        # axis of 1, those that are overwritten get it back, and the two reshapes cancel.
        lead = (1,) if self.squeezed and aliases is not None else ()
        shapes = [jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype) for x in types]

        def run(*operands: jax.Array, **attributes: Any) -> list[jax.Array]:
            written = {i: operands[i].reshape(*lead, *operands[i].shape) for i in aliased}
            if self.platform != "cpu":
                # XLA's GPU compiler may merge a call's equal operands, such as Adam's two moments
                # while both are zeros, and then gives their results one buffer. It cannot see
                # that they are equal once they have passed a barrier.
                written = jax.lax.optimization_barrier(written)
            if self.member_axes:
                # See cpp/ffi/each_member.h.
                attributes |= {"~axes": self.member_axes, "~handler": handler}
            name = "each_member" if self.member_axes else handler
            call = native.call(
                name, shapes, input_output_aliases=aliased, vmap_method="broadcast_all"
            )
            results = call(*(written.get(i, x) for i, x in enumerate(operands)), **attributes)
            return [x.reshape(x.shape[len(lead) :]) for x in results]

        return run


class Placing(Protocol):
    """Guesses how operands are split over an Auto mesh. A wrong guess costs only a reshard."""

    def specs(self, candidates: Sequence[Sequence[int]]) -> list[shards.Spec]:
        """Returns a spec for each leaf, given the indices of that leaf's operands.

        It is the spec of the first of those operands whose split is known, or else a guess from the
        shape of the first one.
        """

    def likely_specs(self, shapes: Sequence[tuple[int, ...]]) -> list[shards.Spec]:
        """Guesses the specs of parameters of these shapes, which are not among the operands."""

    def batch_axes(self, operand: int) -> shards.Axes:
        """Returns the mesh axes that split the first axis of the operand with this index.

        If the operand's split is not known, they are taken from any argument of the program whose
        first axis has the same size and is split. For example, 512 ids that are computed inside the
        step are assumed to be split like an argument that holds 512 labels.
        """

    def typed(self, array_type: ArrayType, spec: shards.Spec = ()) -> ArrayType:
        """Returns the type that the array would have on an Explicit mesh, split as `spec` says."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """The operands under `vmap`."""

    operands: Sequence[jax.Array]
    dims: Sequence[int | None]  # Each one's batch axis, if it has one.
    # Takes an operand's index, and returns that operand with its batch axis moved to the front. An
    # operand without a batch axis is broadcast along a new one.
    leading: Callable[[int], jax.Array]


class WholeStep(NamedTuple):
    """A leaf whose update is the difference of two 16-bit values. See whole_steps.py."""

    name: str
    # Identifies the call. An operation and its revisions have the same value here.
    call: object
    has_master: bool
    factors: int  # How many later scalings are folded into it.
    # The indices of the leaf's gradient and parameter among the operands, and of its update and new
    # parameter among the results. The last two are None if the operation does not yield them.
    gradient: int
    param: int
    update: int | None
    new_param: int | None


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

    def runs_on(self, platform: str) -> bool:
        """False where XLA's fusion of the reference takes the kernel's place by design."""
        return True

    def on_platform(self, platform: str) -> "Operation":
        """The same operation, fitted to the platform for which it is being lowered."""
        return self

    def check_devices(self, count: int) -> None:
        """Raises an error if the operation cannot be part of a program on `count` devices."""
        return

    @property
    def needs_shards(self) -> bool:
        """Whether even its reference should run on shards, since XLA would partition it badly.

        XLA may gather a whole leaf for its scaled state, for example.
        """
        return False

    def splits(self, *types: ArrayType) -> bool:
        """Whether `on_shards` serves these operands. If not, XLA partitions the reference."""
        return not any(map(shards.axes_of, types))

    def splitting_results(self, *types: ArrayType) -> Sequence[bool]:
        """For each result, whether the part of the operation that makes it can run on shards.

        This matters when the operation does not split as a whole. The parts that do split then
        still run on shards, and only the rest is left to XLA.
        """
        return ()

    def placed(
        self, placing: Placing, *types: ArrayType
    ) -> tuple["Operation", Sequence[ArrayType]] | None:
        """For an Auto mesh, returns the operation to run on shards and its operands' split types.

        Returning None leaves it to XLA to partition the reference. By default no operand is split,
        so every device does the whole operation.
        """
        return self, list(map(placing.typed, types))

    def loses_to_reference(
        self, platform: str, types: Sequence[ArrayType], around: Surroundings
    ) -> str | None:
        """Says why the reference is faster than the kernel in this program, and how to fix that.

        It returns None unless XLA's fusion of the reference is expected to win.
        """
        return None

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> "Operation":
        """The same operation, with the order of its parts fitted to the program around it."""
        return self

    def ordered(
        self, platform: str, around: Surroundings, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Returns the operands, changed so that the kernel runs late enough to work in place.

        The kernel must wait for every other reader of the arrays that it overwrites. Otherwise XLA
        copies those arrays.
        """
        return operands

    def successors(self) -> Iterable[tuple[int, int]]:
        """Returns a pair (operand index, result index) for each array that is stepped in place.

        The result is the operand's new value, and should take its memory.
        """
        return ()

    def warn(self, around: Surroundings) -> None:
        """Warns of any problem that can be seen only by looking at the whole program."""
        return

    @property
    def whole_steps(self) -> Sequence[WholeStep]:
        return ()

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Inside `shard_map`: this device's part of the results, from its part of the operands."""
        return run(self, *operands)

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """The results with a leading batch axis, or None to run it for each member."""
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
        """Returns a cheaper operation that still gives the results that are flagged in `used`.

        With it come two lists of flags, which say which operands it still takes and which results
        it still gives.
        """
        return self, [True] * operand_count, [True] * len(used)
