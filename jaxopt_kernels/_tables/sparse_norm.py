"""The size of sparse gradients, once the rows of each id are merged."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.global_norm import GlobalNorm, across_shards, norm_scratch
from jaxopt_kernels._tables.bag_operation import TableOperation, numbers
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Placing, Run
from jaxopt_kernels.reference.features import Gradient
from jaxopt_kernels.reference.norm import global_norm

_SEGMENT = 128  # As kSegment in cpp/core/sparse.h.
_FLOAT16_OVERFLOW = 65520  # From here on, a number rounds to infinity.


def segment_scratch(gradients: Sequence[Gradient]) -> jax.ShapeDtypeStruct:
    sizes = ((g.entries.rows.size // _SEGMENT + 1) * math.prod(g.shape[1:]) for g in gradients)
    return jax.ShapeDtypeStruct((sum(sizes),), jnp.float32)


def record_of(gradient: Gradient) -> list[int]:
    """The numbers that describe a gradient to a kernel. See cpp/ffi/sparse_operands.h."""
    return [gradient.shape[0], math.prod(gradient.shape[1:]), gradient.entries.weights is not None]


class SparseNorm(TableOperation):
    """Operands: some `Gradient`s. Result: the norm of them all."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return GlobalNorm(self.backend).result_types(operands[0])

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [global_norm([gradient.merged()[1] for gradient in self.tree(operands)])]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        gradients = self.tree(operands)
        (norm,) = self.result_types(jax.typeof(operands[0]))
        types = [segment_scratch(gradients), norm, *norm_scratch(lowering)]
        records = numbers(map(record_of, gradients))
        return lowering.call("table_norm", types)(*operands, numbers=records)[1:2]

    def splits(self, *types: ArrayType) -> bool:
        def fits(gradient: Gradient) -> bool:
            rows, _, *later = shards.padded(
                shards.spec_of(gradient.values), len(gradient.shape) + 2
            )
            is_alike = gradient.values.shape[1:] == gradient.shape[1:]
            arrays = [*jax.tree.leaves(gradient.entries), *[gradient.values] * (not is_alike)]
            return not any((rows, *later, *map(shards.axes_of, arrays)))

        return all(map(fits, self.tree(types)))

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        """The values' columns stay split as their table's are, since its step needs them so."""
        gradients, specs = self.tree(range(len(types))), {}
        given = placing.specs([[x.values] for x in gradients])
        of_tables = placing.likely_specs([x.shape for x in gradients])
        for gradient, *found in zip(gradients, given, of_tables, strict=True):
            if types[gradient.values].shape[1:] == gradient.shape[1:]:
                axes = (shards.padded(spec, 2)[1] for spec in found)
                specs[gradient.values] = (), next(filter(None, axes), ())
        return self, [placing.typed(operand, specs.get(i, ())) for i, operand in enumerate(types)]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        axes = [shards.axes_of(gradient.values) for gradient in self.tree(types)]
        local = [
            dataclasses.replace(x, shape=(x.shape[0], *x.values.shape[1:])) if is_split else x
            for x, is_split in zip(self.tree(operands), axes, strict=True)
        ]
        order = shards.explicit_mesh(types).axis_names
        return [across_shards(lambda some: run(*self.on(some))[0], local, axes, order)]


class Float16Overflow(TableOperation):
    """Operands: a bound on all their elements, then some pairs of a factor and a `Gradient`.

    Result: infinity if a merged row times its factor is too large for float16, and otherwise 0.
    """

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [operands[0]]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        bound, pairs = self.tree(operands)

        def largest() -> jax.Array:
            sizes = [
                jnp.abs(gradient.merged()[1]).max() * jnp.abs(factor) for factor, gradient in pairs
            ]
            return jnp.stack(sizes).max().astype(bound.dtype)

        # Merging the rows is costly, so it is skipped if the bound rules out an overflow, as it
        # does in most steps. The bound is itself rounded, hence the margin of 1%.
        size = jax.lax.cond(bound >= 0.99 * _FLOAT16_OVERFLOW, largest, lambda: bound)
        return [jnp.where(size >= _FLOAT16_OVERFLOW, jnp.inf, 0).astype(bound.dtype)]
