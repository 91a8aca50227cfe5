"""Decodes and encodes one slot that XLA steps, without gathering a leaf that is split by columns."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.step import spec_of_leaf
from jaxopt_kernels._xla import primitive, shards, whole_rows
from jaxopt_kernels._xla.operation import Operation, Placing, Run
from jaxopt_kernels.reference import blocks


@dataclasses.dataclass(frozen=True)
class _Coding(Operation):
    """Operands: an array like the leaf, its codes and its scales; and to encode that array, noise."""

    encodes: bool

    has_blocks = True

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands[1:3] if self.encodes else [operands[0].update(dtype=jnp.dtype("float32"))]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        values, codes, scales, *noise = operands
        if self.encodes:
            return blocks.encode(values, codes.dtype, *noise)
        return [blocks.decode(codes, scales, values.shape[-1])]

    def splits(self, *types: ArrayType) -> bool:
        return all(whole_rows.is_placed_for(types[0], array) for array in types)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        (spec,) = spec_of_leaf(placing, types, [[1, 0]])
        return self, [placing.typed(array, spec) for array in types]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        if not whole_rows.splits_blocks(types[0]):
            return run(self, *operands)
        changed = (1, 2) if self.encodes else (0,)

        def work(_: jax.Array, rows: list[jax.Array]) -> tuple[dict[int, jax.Array], float]:
            return dict(zip(changed, self.reference(*rows), strict=True)), 0.0

        first = operands[0] if self.encodes else jnp.zeros_like(operands[0], jnp.float32)
        arrays, _ = whole_rows.worked_on(types, [first, *operands[1:]], work)
        return [arrays[index] for index in changed]


def decoded(codes: jax.Array, scales: jax.Array, like: jax.Array) -> jax.Array:
    return primitive.run(_Coding("reference", False), *shards.varied_alike([like, codes, scales]))[
        0
    ]


def encoded(
    values: jax.Array, codes: jax.Array, scales: jax.Array, noise: jax.Array
) -> Sequence[jax.Array]:
    """New codes and scales, of the same types as the old."""
    noise = shards.resharded(noise, shards.spec_of(values), values)
    operands = shards.varied_alike([values, codes, scales, noise])
    return primitive.run(_Coding("reference", True), *operands)
