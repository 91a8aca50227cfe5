"""The norm of many leaves together, in one read of each."""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Placing, Run
from jaxopt_kernels.reference import norm
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype

Leaf = TypeVar("Leaf")


def norm_scratch(lowering: Lowering) -> list[jax.ShapeDtypeStruct]:
    """On CUDA, room for the kNormPartials float64 sums of cuda/kernels.h."""
    return [jax.ShapeDtypeStruct((1024 * 8,), "uint8")] if lowering.platform == "cuda" else []


def across_shards(
    norm_of: Callable[[list[Leaf]], jax.Array],
    leaves: Sequence[Leaf],
    axes: Sequence[Collection[Hashable]],
    order: Sequence[Hashable],
) -> jax.Array:
    """Inside `shard_map`: the norm of all the leaves over all devices, with a single `psum`.

    `axes` has, for each leaf, the mesh axes over which it is split. `norm_of` gives the norm of
    some leaves on this device.
    """
    groups = collections.defaultdict(list)
    for leaf, leaf_axes in zip(leaves, axes, strict=True):
        groups[frozenset(leaf_axes)].append(leaf)
    used = tuple(axis for axis in order if any(axis in group_axes for group_axes in groups))
    if not used:
        return norm_of(list(leaves))
    norms = []
    for group_axes, group in groups.items():
        # Along the other axes these leaves are replicated, and only the first replica counts.
        replica = sum(jax.lax.axis_index(axis) for axis in used if axis not in group_axes)
        norms.append(jnp.where(replica == 0, norm_of(group), 0))
    return norm.root(*jax.lax.psum(norm.sums_of_squares(norms), used))


def summed_once(sums: jax.Array, wholes: Sequence[ArrayType], order: Sequence[str]) -> jax.Array:
    """Inside `shard_map`: adds up the shards' sums to give the sum over each whole leaf.

    The last axis of `sums` has an entry for each leaf in `wholes`. Along a mesh axis over which a
    leaf is replicated, only the first replica counts.
    """
    axes = list(map(shards.axes_of, wholes))
    used = tuple(axis for axis in order if any(axis in leaf_axes for leaf_axes in axes))
    if not used:
        return sums
    replica = sum(
        jax.lax.axis_index(a) * jnp.array([a not in leaf_axes for leaf_axes in axes]) for a in used
    )
    return jax.lax.psum(jnp.where(replica == 0, sums, 0), used)


class GlobalNorm(Operation):
    """Operands: the leaves, perhaps after a flag. Result: their norm, or 0 if the flag is set."""

    is_norm = True  # See `Surroundings.summaries`.

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        dtype = real_dtype(arithmetic_dtype(leaf.dtype for leaf in operands))
        mesh = shards.explicit_mesh(operands) or operands[0].sharding.mesh
        sharding = operands[0].sharding.update(mesh=mesh, spec=jax.P())
        return [operands[0].update(shape=(), dtype=dtype, sharding=sharding)]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if operands[0].dtype == jnp.bool:
            return [jnp.where(operands[0], 0, norm.global_norm(operands[1:]))]
        return [norm.global_norm(operands)]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        types = self.result_types(*map(jax.typeof, operands)) + norm_scratch(lowering)
        return lowering.call("global_norm", types)(*operands)[:1]

    def splits(self, *types: ArrayType) -> bool:
        return True

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        return self, list(
            map(placing.typed, types, placing.specs([[i] for i in range(len(types))]))
        )

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        flags = int(operands[0].dtype == jnp.bool)
        return [
            across_shards(
                lambda leaves: run(self, *operands[:flags], *leaves)[0],
                operands[flags:],
                list(map(shards.axes_of, types[flags:])),
                shards.explicit_mesh(types).axis_names,
            )
        ]
