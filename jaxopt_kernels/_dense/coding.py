"""Decodes and encodes a slot that XLA steps, without gathering a leaf that is split by columns."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense import shared_blocks
from jaxopt_kernels._dense.step import spec_of_leaf
from jaxopt_kernels._xla import primitive, shards, windows
from jaxopt_kernels._xla.operation import Operation, Placing, Run
from jaxopt_kernels.reference import blocks


@dataclasses.dataclass(frozen=True)
class _Coding(Operation):
    """Encodes or decodes one slot of scaled state.

    The operands are an array shaped like the leaf, the slot's codes and its scales. Encoding takes
    the values from that first array, and takes noise as a fourth operand.
    """

    encodes: bool

    needs_shards = True

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands[1:3] if self.encodes else [operands[0].update(dtype=jnp.dtype("float32"))]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        values, codes, scales, *noise = operands
        if self.encodes:
            return blocks.encode(values, codes.dtype, *noise)
        return [blocks.decode(codes, scales, values.shape[-1])]

    def splits(self, *types: ArrayType) -> bool:
        return all(windows.is_placed_for(types[0], array) for array in types)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        (spec,) = spec_of_leaf(placing, types, [[1, 0]])
        return self, [placing.typed(array, spec) for array in types]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        if not windows.splits_blocks(types[0]):
            return run(self, *operands)
        (values, codes, scales, *noise), shard = (
            operands,
            blocks.Shard(windows.first_column(types[0])),
        )
        needed_windows = {0: [windows.Window.needed(types[0], array) for array in types[1:3]]}
        codes, scales = shared_blocks.opened(needed_windows, {0: [codes, scales]})[0]
        if not self.encodes:
            return [shard.decode(codes, scales, values)]
        found = shard.encode(values, codes, scales, *noise)[1]
        scales = shared_blocks.agreed(needed_windows, {0: [codes, found]})[0][1]
        return shared_blocks.closed(
            needed_windows, {0: list(shard.encode(values, codes, scales, *noise))}
        )[0]


class OnShards(blocks.Coder):
    def decode(self, codes: jax.Array, scales: jax.Array, like: jax.Array) -> jax.Array:
        operands = shards.varied_alike([like, codes, scales])
        return primitive.run(_Coding("reference", False), *operands)[0]

    def encode(
        self, x: jax.Array, codes: jax.Array, scales: jax.Array, noise: jax.Array
    ) -> Sequence[jax.Array]:
        noise = shards.resharded(noise, shards.spec_of(x), x)
        operands = shards.varied_alike([x, codes, scales, noise])
        return primitive.run(_Coding("reference", True), *operands)
