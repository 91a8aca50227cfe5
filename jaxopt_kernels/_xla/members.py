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
    """Every operand and result has a leading axis more than those of `inner`."""

    inner: Operation

    # These need nothing of the arrays' shapes, so the inner operation answers.
    runs_on, check_devices, warn, ordered, successors, whole_steps = (
        property(operator.attrgetter(f"inner.{name}"))
        for name in ("runs_on", "check_devices", "warn", "ordered", "successors", "whole_steps")
    )
    # A device has whole members, and JAX's transformations work on the batch as a whole.
    splitting_results, on_shards = Operation.splitting_results, Operation.on_shards
    needs_shards = False
    batched, jvp, transposed = Operation.batched, Operation.jvp, Operation.transposed

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        size, axes = operands[0].shape[0], (*operands[0].sharding.spec, None)[0]
        return [
            own.update(
                shape=(size, *own.shape),
                sharding=own.sharding.update(spec=jax.P(axes, *own.sharding.spec)),
            )
            for own in self.inner.result_types(*map(_member, operands))
        ]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return _mapped(self.inner.reference, operands)

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        own = dataclasses.replace(lowering, member_axes=lowering.member_axes + 1, squeezed=False)
        return _mapped(functools.partial(self.inner.kernel, own), operands)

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
        if platform == "cuda" and sum(math.prod(own.shape) for own in members) < _WORTH_A_LAUNCH:
            return (
                "under `vmap`, a GPU's kernel is launched for each member, and these are too small "
                'for that; pass backend="reference"'
            )
        return self.inner.loses_to_reference(platform, members, around)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        """Whole members go to each device, as those of the largest operand are split."""
        shape = max((own.shape for own in types), key=math.prod)
        (spec,) = placing.specs([[i for i, own in enumerate(types) if own.shape == shape]])
        return self, [placing.typed(own, spec if own.shape == shape else spec[:1]) for own in types]

    def splits(self, *types: ArrayType) -> bool:
        axes = shards.spec_of(types[0])[0]
        return all(shards.axes_of(own) == shards.spec_of(own)[0] == axes for own in types)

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


# A hook that is added to `Operation` is abstract here until someone decides what it means for a batch.
Members.__abstractmethods__ = frozenset(
    name for name in vars(Operation).keys() - vars(Members).keys() if not name.startswith("_")
)


def _member(own: ArrayType) -> ArrayType:
    sharding = own.sharding.update(spec=jax.P(*tuple(own.sharding.spec)[1:]))
    return own.update(shape=own.shape[1:], sharding=sharding)


def _mapped(
    function: Callable[..., Sequence[jax.Array]], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    return jax.vmap(lambda *own: list(function(*own)))(*operands)
