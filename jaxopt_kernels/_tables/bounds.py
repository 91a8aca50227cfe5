"""Where ragged bags start and end, from their lengths."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._tables.bag_operation import LENGTHS_PAST_IDS, NEGATIVE_LENGTH, numbers
from jaxopt_kernels._xla import primitive
from jaxopt_kernels._xla.operation import Batch, Lowering, Operation, Require
from jaxopt_kernels.reference.bags import bag_ends


@dataclasses.dataclass(frozen=True)
class BagBounds(Operation):
    """Operands: each feature's int32 lengths, along the last axis. Results: its starts and ends."""

    # The number of ids that each feature has.
    positions: tuple[int, ...]

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return [lengths for lengths in operands for _ in range(2)]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        results = []
        for ends in map(bag_ends, operands, self.positions):
            results += [jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1), ends]
        return results

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if lowering.platform == "cuda" and len(operands) == 1:
            # XLA's scan uses the whole GPU, where the kernel has one block for each feature.
            return self.reference(*operands)
        types = self.result_types(*map(jax.typeof, operands))
        return lowering.call("feature_bounds", types)(*operands, numbers=numbers([self.positions]))

    def batched(self, batch: Batch) -> Sequence[jax.Array]:
        return primitive.run(self, *map(batch.leading, range(len(batch.dims))))

    def check(self, require: Require, *operands: jax.Array) -> None:
        for lengths, positions in zip(operands, self.positions, strict=True):
            require(lengths.min() >= 0, NEGATIVE_LENGTH, lengths.min())
            # `bag_ends` stops at its limit, so one more shows whether the true limit is passed.
            fits = bag_ends(lengths, positions + 1).max() <= positions
            total = lengths.sum(-1, dtype=jnp.uint32).max()
            require(fits, LENGTHS_PAST_IDS, total, jnp.asarray(positions))
