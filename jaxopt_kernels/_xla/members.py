"""An operation under `vmap`, as one call that runs its kernel for each member of the batch."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Self

import jax

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Overwritable, Placing, Require
from jaxopt_kernels._xla.records import Record
from jaxopt_kernels._xla.surroundings import Surroundings

# Elements that keep a GPU busy for about as long as a launch takes.
_WORTH_A_LAUNCH = 2**20


@dataclasses.dataclass(frozen=True)
class Members(Operation):
    """Runs `inner` for each member of a batch. Operands and results gain a leading batch axis."""

    inner: Operation

    # These hooks do not depend on the arrays' shapes, so they are passed on to the inner operation.
    runs_on, check_devices, warn, ordered, successors, whole_steps = (
        property(operator.attrgetter(f"inner.{name}"))
        for name in ("runs_on", "check_devices", "warn", "ordered", "successors", "whole_steps")
    )
    # These hooks keep the defaults of `Operation`, because a member is never split between devices,
    # and JAX's transformations work on the batch as a whole.
    splitting_results, on_shards = Operation.splitting_results, Operation.on_shards
    needs_shards = False
    batched, jvp, transposed = Operation.batched, Operation.jvp, Operation.transposed

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        size, axes = operands[0].shape[0], (*operands[0].sharding.spec, None)[0]
        return [
            result_type.update(
                shape=(size, *result_type.shape),
                sharding=result_type.sharding.update(spec=jax.P(axes, *result_type.sharding.spec)),
            )
            for result_type in self.inner.result_types(*map(_member, operands))
        ]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return _mapped(self.inner.reference, operands)

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        inner_lowering = dataclasses.replace(
            lowering, member_axes=lowering.member_axes + 1, squeezed=False
        )
        return _mapped(functools.partial(self.inner.kernel, inner_lowering), operands)

    def record(self, types: Sequence[ArrayType], overwritable: Sequence[Overwritable]) -> Record:
        record, size = self.inner.record(list(map(_member, types)), overwritable), types[0].shape[0]
        leaves = (
            leaf._replace(shape=(size, *leaf.shape), state_bytes=size * leaf.state_bytes)
            for leaf in record.leaves
        )
        return record._replace(leaves=tuple(leaves))

    def loses_to_reference(
        self, platform: str, types: Sequence[ArrayType], around: Surroundings
    ) -> str | None:
        members = list(map(_member, types))
        if (
            platform == "cuda"
            and sum(math.prod(member.shape) for member in members) < _WORTH_A_LAUNCH
        ):
            return (
                "under `vmap`, a GPU's kernel is launched for each member, and these are too small "
                'for that; pass backend="reference"'
            )
        return self.inner.loses_to_reference(platform, members, around)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        """Splits the operands along the batch axis, in the way that the largest operand is split.

        Operands of the largest shape keep their whole spec. If that also splits a member, `splits`
        is false and the reference runs.
        """
        shape = max((array_type.shape for array_type in types), key=math.prod)
        (spec,) = placing.specs(
            [[i for i, array_type in enumerate(types) if array_type.shape == shape]]
        )
        return self, [
            placing.typed(array_type, spec if array_type.shape == shape else spec[:1])
            for array_type in types
        ]

    def splits(self, *types: ArrayType) -> bool:
        axes = shards.spec_of(types[0])[0]
        return all(
            shards.axes_of(array_type) == shards.spec_of(array_type)[0] == axes
            for array_type in types
        )

    def on_platform(self, platform: str) -> Operation:
        return dataclasses.replace(self, inner=self.inner.on_platform(platform))

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> Operation:
        inner = self.inner.scheduled(list(map(_member, types)), around, runs_kernel)
        return dataclasses.replace(self, inner=inner)

    def check(self, require: Require, *operands: jax.Array) -> None:
        jax.vmap(functools.partial(self.inner.check, require))(*operands)

    def pruned(
        self, used: Sequence[bool], operand_count: int
    ) -> tuple[Self, list[bool], list[bool]]:
        inner, operands, results = self.inner.pruned(used, operand_count)
        return dataclasses.replace(self, inner=inner), operands, results


# Every public hook of `Operation` that this class does not define is made abstract. So whoever adds
# a hook must decide what it means for a batch, and cannot inherit the default by accident.
Members.__abstractmethods__ = frozenset(
    name for name in vars(Operation).keys() - vars(Members).keys() if not name.startswith("_")
)


def _member(batch_type: ArrayType) -> ArrayType:
    sharding = batch_type.sharding.update(spec=jax.P(*tuple(batch_type.sharding.spec)[1:]))
    return batch_type.update(shape=batch_type.shape[1:], sharding=sharding)


def _mapped(
    function: Callable[..., Sequence[jax.Array]], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    return jax.vmap(lambda *arrays: list(function(*arrays)))(*operands)
