"""Exchanges many arrays in one collective, where XLA would make one for each."""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType, Tree
from jaxopt_kernels._xla import primitive, shards
from jaxopt_kernels._xla.operation import (
    Batch,
    Derivative,
    Lowering,
    Operation,
    Placing,
    Run,
    Tangents,
)


def together(
    collective: Callable[[jax.Array, shards.Axes], jax.Array],
    arrays: Sequence[jax.Array],
    axes: Sequence[shards.Axes],
) -> list[jax.Array]:
    """Applies a collective to each array, over the mesh axes that `axes` lists for that array.

    Arrays with the same dtype and the same mesh axes are concatenated, so that one collective
    serves them all. An array with no mesh axes stays as it is.
    """
    results, kinds = list(arrays), collections.defaultdict(list)
    for index, (array, mesh_axes) in enumerate(zip(arrays, axes, strict=True)):
        if mesh_axes:
            kinds[array.dtype, mesh_axes].append(index)
    for (_, mesh_axes), indices in kinds.items():
        joined = collective(jnp.concatenate([arrays[i].ravel() for i in indices]), mesh_axes)
        parts = jax.lax.split(joined, [arrays[i].size for i in indices], joined.ndim - 1)
        for index, part in zip(indices, parts, strict=True):
            results[index] = part.reshape(-1, *arrays[index].shape[1:])
    return results


# For use inside `shard_map`. It sums each array over the mesh axes that are listed for it.
summed = functools.partial(together, jax.lax.psum)


class _Gather(Operation):
    """Returns its operands, gathered so that every device holds the whole of each."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [
            array_type.update(sharding=array_type.sharding.update(spec=jax.P()))
            for array_type in operands
        ]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def splits(self, *types: ArrayType) -> bool:
        return all(
            shards.axes_of(array_type) == shards.spec_of(array_type)[0] for array_type in types
        )

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        return self, [
            placing.typed(array_type, (placing.batch_axes(i),))
            for i, array_type in enumerate(types)
        ]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        return together(jax.lax.all_gather, operands, list(map(shards.axes_of, types)))

    def batched(self, batch: Batch) -> Sequence[jax.Array]:
        return [shards.replicated(batch.leading(i)) for i in range(len(batch.dims))]

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> Derivative:
        return primitive.run(self, *primals), jax.tree.map(shards.replicated, list(tangents))


def gathered(tree: Tree) -> Tree:
    """Gathers a tree's arrays so that every device holds them whole. None may be 0-d or empty."""
    arrays, structure = jax.tree.flatten(tree)
    traced: dict[int, jax.Array] = {
        i: x for i, x in enumerate(arrays) if isinstance(x, jax.core.Tracer)
    }
    if traced:
        traced = dict(zip(traced, primitive.run(_Gather("auto"), *traced.values()), strict=True))
    results = [traced[i] if i in traced else shards.replicated(x) for i, x in enumerate(arrays)]
    return jax.tree.unflatten(structure, results)
