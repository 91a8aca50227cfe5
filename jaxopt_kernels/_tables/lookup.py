"""Sums of bags of a table's rows, and their derivatives."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._tables.bag_operation import (
    LENGTHS_PAST_IDS,
    NEGATIVE_LENGTH,
    BagOperation,
)
from jaxopt_kernels._tables.sparse_gradient import table_gradient
from jaxopt_kernels._xla import primitive, shards
from jaxopt_kernels._xla.operation import (
    Batch,
    Derivative,
    Lowering,
    Operation,
    Placing,
    Require,
    Run,
    Tangents,
)
from jaxopt_kernels.reference import bags as reference
from jaxopt_kernels.reference.bags import Bags
from jaxopt_kernels.reference.dtypes import arithmetic_dtype


@dataclasses.dataclass(frozen=True)
class BagEnds(Operation):
    """Operand: int32 lengths, along the last axis. Result: where each bag ends."""

    positions: int

    def result_types(self, *operands: ArrayType) -> Sequence[ArrayType]:
        return operands

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return [reference.bag_ends(operands[0], self.positions)]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if lowering.platform == "cuda":
            return self.reference(*operands)  # XLA's own scan.
        return lowering.call("bag_ends", [jax.typeof(operands[0])])(
            *operands, positions=self.positions
        )

    def batched(self, batch: Batch) -> Sequence[jax.Array]:
        return primitive.run(self, batch.leading(0))

    def check(self, require: Require, *operands: jax.Array) -> None:
        (lengths,) = operands
        require(lengths.min() >= 0, NEGATIVE_LENGTH, lengths.min())
        # `bag_ends` stops at its limit, so a limit of one more shows whether the true one is passed.
        fits = reference.bag_ends(lengths, self.positions + 1).max() <= self.positions
        total = lengths.sum(-1, dtype=jnp.uint32).max()
        require(fits, LENGTHS_PAST_IDS, total, jnp.asarray(self.positions))


class BagSums(BagOperation):
    """Operands: the `Bags`, then the table. Results: each bag's sum, and its number of members."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        bags, (table,) = self.split(operands)
        sums = shards.as_rows(table, bags.ends.shape[0])
        return [sums.update(dtype=arithmetic_dtype([table.dtype])), bags.ends]

    def reference(self, *operands: jax.Array) -> Sequence[jax.Array]:
        bags, (table,) = self.split(operands)
        return reference.bag_sums(table, bags)

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        types = self.result_types(*map(jax.typeof, operands))
        return lowering.call("bag_sums", types)(
            operands[-1], *operands[:-1], weighted=self.weighted
        )

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        (spec,) = placing.specs([[len(types) - 1]])
        return self, [*map(placing.typed, types[:-1]), placing.typed(types[-1], spec)]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        bags, (table,) = self.split(operands)
        operation, own = self.own_part(types[-1], bags)
        return [jax.lax.psum(x, shards.spec_of(types[-1])[0]) for x in run(operation, *own, table)]

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """Many lookups in one table are one lookup, and so have one sparse gradient."""
        if batch.dims[-1] is not None:
            return None
        columns = list(map(batch.leading, range(len(batch.dims) - 1)))
        ids, starts, ends, weights = Bags(*map(shards.replicated, columns))
        shift = jnp.arange(len(ids), dtype=jnp.int32)[:, None] * ids.shape[1]
        joined = [x.ravel() for x in present((ids, starts + shift, ends + shift, weights))]
        if ids.size == 0:
            return None
        results = primitive.run(self, *shards.vary_alike([*joined, batch.operands[-1]]))
        axes = shards.spec_of(columns[0])[0]
        stacked = [x.reshape(*ends.shape, *x.shape[1:]) for x in results]
        return [shards.resharded(x, (axes, *shards.spec_of(x)[1:])) for x in stacked]

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> Derivative:
        bags, (table,) = self.split(primals)
        moving, (table_tangent,) = self.split(tangents)
        sums, members = primitive.run(self, *primals)
        linear = BagTangent(
            "reference",
            self.table_rows,
            self.weighted,
            table_tangent is not None,
            moving.weights is not None,
        )
        kept_table = table if linear.of_weights else None
        operands = present((*bags, sums, kept_table, table_tangent, moving.weights))
        return (sums, members), (*primitive.run(linear, *operands), None)


@dataclasses.dataclass(frozen=True)
class BagTangent(BagOperation):
    """The derivative of `BagSums`, which is linear in the tangents of the table and the weights.

    Operands: the `Bags`, the sums, the table if the weights move, then each tangent there is.
    """

    of_table: bool
    of_weights: bool

    def _parts(self, operands: Sequence[Shaped]) -> tuple[Bags, Shaped, Shaped, Shaped, Shaped]:
        bags, others = self.split(operands)
        rest = iter(others)
        there = (True, self.of_weights, self.of_table, self.of_weights)
        sums, table, table_tangent, weight_tangent = (next(rest) if x else None for x in there)
        return bags, sums, table, table_tangent, weight_tangent

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [self._parts(operands)[1]]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        bags, _, table, table_tangent, weight_tangent = self._parts(operands)
        terms = []
        if self.of_table:
            terms.append(reference.bag_sums(table_tangent, bags)[0])
        if self.of_weights:
            terms.append(reference.bag_sums(table, bags._replace(weights=weight_tangent))[0])
        return [sum(terms[1:], terms[0])]

    def splits(self, *types: ArrayType) -> bool:
        return False

    def transposed(self, cotangents: Sequence[jax.Array], operands: Sequence[Shaped]) -> Tangents:
        bags, sums, table, table_tangent, _ = self._parts(operands)
        (values,) = cotangents
        results: list[jax.Array] = []
        readers = [sums]
        if self.of_weights:
            operation = WeightGradients("reference", self.table_rows, True)
            results += primitive.run(operation, *present(bags), values, table)
            readers += results
        if self.of_table:
            results.insert(0, table_gradient(bags, values, table_tangent.aval, tuple(readers)))
        return [None] * (len(operands) - len(results)) + results


class WeightGradients(BagOperation):
    """Operands: the `Bags`, the gradient of each, and the table. Result: that of the weights."""

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return [self.split(operands)[0].weights]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        bags, (values, table) = self.split(operands)
        return [reference.weight_gradients(table, bags, values)]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        bags, others = self.split(operands)
        operation, own = self.own_part(types[-1], bags)
        return [jax.lax.psum(run(operation, *own, *others)[0], shards.axes_of(types[-1]))]
