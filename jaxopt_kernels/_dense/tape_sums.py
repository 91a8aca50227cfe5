"""Runs each leaf's tape, and sums each of the tape's results over the whole leaf.

The leaf is read once, and the elementwise results are never stored.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense import shared_blocks
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.global_norm import summed_once
from jaxopt_kernels._dense.step import Step, flat, row_of
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Lowering, Operation, Overwritable, Placing, Run
from jaxopt_kernels._xla.records import Record
from jaxopt_kernels.reference.storage import Stored
from jaxopt_kernels.reference.tape import MOST_RESULTS


@dataclasses.dataclass(frozen=True)
class TapeSums(Operation):
    """Operands: those of `step`, which writes nothing. Results: each sum of each leaf."""

    step: DenseStep

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        mesh = shards.explicit_mesh(operands) or operands[0].sharding.mesh
        sum_type = operands[1].update(
            shape=(), dtype=jnp.float32, sharding=jax.NamedSharding(mesh, jax.P())
        )
        return [sum_type] * sum(self._counts)

    @property
    def _counts(self) -> list[int]:
        return [len(leaf.tape.results) for leaf in self.step.leaves if leaf.tape]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        sums, (step, (scalars, *arrays)) = [], self.step.with_factors_in_scalars(operands)
        for leaf, inputs in zip(step.leaves, step.inputs(arrays), strict=True):
            assert leaf.tape
            factor, *numbers = row_of(scalars, leaf.row)
            g = inputs.gradient.astype(jnp.float32) * factor
            values = Stored.of(leaf.storage, inputs.param, inputs.state).values(
                g, leaf.coder(inputs.key)
            )
            sums += [x.sum() for x in leaf.tape.run(numbers, g, *values)]
        return sums

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        matrix = jax.ShapeDtypeStruct((len(self._counts), MOST_RESULTS), jnp.float32)
        step, arrays = self.step.with_factors_in_scalars(operands)
        (sums,) = lowering.call("tape_sums", [matrix])(
            *arrays, **step.attributes(arrays[0]), cuts=np.zeros(0, np.int64)
        )
        return [sums[row, i] for row, count in enumerate(self._counts) for i in range(count)]

    def runs_on(self, platform: str) -> bool:
        return platform == "cpu"

    def record(self, types: Sequence[ArrayType], overwritable: Sequence[Overwritable]) -> Record:
        return Record("sums", None, None)

    def splits(self, *types: ArrayType) -> bool:
        return self.step.splits(*types)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Self, list[ArrayType]]:
        return self, self.step.placed(placing, *types)[1]

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        leaves = zip(self.step.inputs(types[1:]), self._counts, strict=True)
        wholes = [arrays.gradient for arrays, count in leaves for _ in range(count)]
        step = self.step.with_windows(types)
        inputs = shared_blocks.inputs_of(
            dict(enumerate(step.leaves)), dict(enumerate(step.inputs(operands[1:])))
        )
        sums = jnp.stack(run(TapeSums(self.backend, step), operands[0], *flat(inputs.values())))
        return list(summed_once(sums, wholes, shards.explicit_mesh(types).axis_names))

    @property
    def needs_shards(self) -> bool:
        return self.step.needs_shards


def of(step: Step) -> TapeSums:
    """The operation that sums the results of the step's tapes. It takes the step's operands."""
    leaves = tuple(leaf.only_reading() for leaf in step.leaves)
    return TapeSums(step.backend, DenseStep(step.backend, step.rule, step.slots, leaves))
