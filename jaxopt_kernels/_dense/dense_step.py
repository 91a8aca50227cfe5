"""One optimizer step on many dense leaves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense import kernels
from jaxopt_kernels._dense.step import Inputs, Step, flat
from jaxopt_kernels._xla import native, primitive, shards
from jaxopt_kernels._xla.operation import (
    LEAVES_PER_CALL,
    Batch,
    Lowering,
    Overwritable,
    Run,
)
from jaxopt_kernels._xla.ordering import CopyAfter
from jaxopt_kernels.reference.blocks import BLOCK
from jaxopt_kernels.reference.storage import Storage


def obstacle_to_splitting(leaf: ArrayType, storage: Storage) -> str | None:
    if not storage.noisy or not shards.axes_of(leaf):
        return None
    shape = shards.shard_shape(leaf)
    if storage.scaled and shape[-1] != leaf.shape[-1] and shape[-1] % BLOCK:
        return (
            f"has shards {shape[-1]} wide, which split the state's blocks of {BLOCK}; shard it "
            "along another axis"
        )
    if len(shards.cuts(shape, leaf.shape)) > shards.MAX_CUTS:
        return (
            f"takes noise, and is split along more than {shards.MAX_CUTS} axes after its first; "
            "shard it along fewer"
        )
    return None


class DenseStep(Step):
    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        scalars, *arrays = operands
        rows = {row: list(scalars[row]) for row in {leaf.row for leaf in self.leaves}}
        return flat(
            self.reference_leaf(leaf, rows[leaf.row], inputs)
            for leaf, inputs in zip(self.leaves, self.inputs(arrays), strict=True)
        )

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        scalars, *arrays = operands
        inputs = list(self.inputs(arrays))
        overwritable = list(self.inputs(lowering.overwritable[1:]))
        if len(self.leaves) > LEAVES_PER_CALL:
            scalars = self.after_gradients(lowering, scalars, inputs)
        results = []
        for start in range(0, len(self.leaves), LEAVES_PER_CALL):
            part = slice(start, start + LEAVES_PER_CALL)
            step = dataclasses.replace(self, leaves=self.leaves[part])
            results += step.call(
                "dense_step",
                [scalars, *flat(inputs[part])],
                [Overwritable.NO, *flat(overwritable[part])],
                cuts=step._cuts([own.gradient.shape for own in inputs[part]]),
            )
        return results

    def after_gradients(
        self, lowering: Lowering, scalars: jax.Array, inputs: Sequence[Inputs[jax.Array]]
    ) -> jax.Array:
        """The scalars for a step of several calls, which make each call wait for every gradient.

        XLA would otherwise copy the weights that the rest of the backward pass still reads.
        """
        awaited = [leaf.gradient for leaf in inputs]
        if lowering.platform == "cpu":
            # XLA runs a program that it rates at under 1,000 operations on the caller's thread, and
            # rates a custom call at none. This filler sends the step to another thread, so that
            # JAX's bookkeeping for so many leaves overlaps with the kernels.
            awaited.append(jnp.arange(1024, dtype=jnp.float32) * 2)
        return CopyAfter(self.backend).kernel(lowering, scalars, *awaited)[0]

    def call(
        self,
        handler: str,
        operands: Sequence[jax.Array],
        overwritable: Sequence[Overwritable],
        scratch: Sequence[Shaped] = (),
        **attributes: Any,
    ) -> list[jax.Array]:
        """The custom call, with each result in the memory of its operand where that is safe."""
        types = self.result_types(*map(jax.typeof, operands))
        aliases = {}
        for reads, writes in zip(
            self.inputs(range(1, len(operands))), self.outputs(range(len(types))), strict=True
        ):
            for source, result in zip(
                (reads.param, reads.gradient, *reads.state),
                (writes.param, writes.update, *writes.state),
                strict=True,
            ):
                if (
                    source is None
                    or result is None
                    or operands[source].dtype != types[result].dtype
                ):
                    continue
                if source == reads.gradient:
                    # The update may take the gradient's memory, but not if XLA might copy it first.
                    if overwritable[source] is Overwritable.YES:
                        aliases[source] = result
                # A skipped kernel writes nothing, so it needs the old values in its results.
                elif overwritable[source] or reads.skip is not None:
                    aliases[source] = result
        inputs = list(self.inputs(operands[1:]))
        results = native.call(handler, [*types, *scratch], input_output_aliases=aliases)(
            *operands,
            rule=f"{kernels.names[self.rule]}/{self.slots}",
            rows=np.array([leaf.row for leaf in self.leaves], np.int32),
            flags=np.array([leaf.flags for leaf in self.leaves], np.int32),
            salts=np.array([leaf.storage.salt for leaf in self.leaves], np.uint32),
            **attributes,
        )
        leaves = flat(
            new
            if own.skip is None or new.update is None
            else new._replace(update=jnp.where(own.skip, 0, new.update))
            for own, new in zip(inputs, self.outputs(results), strict=True)
        )
        return [*leaves, *results[len(leaves) : len(types)]]

    def _cuts(self, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
        matrix = np.zeros((len(shapes), shards.MAX_CUTS, 2), np.int64)
        for row, leaf, shape in zip(matrix, self.leaves, shapes, strict=True):
            if leaf.whole_shape and (cuts := shards.cuts(shape, leaf.whole_shape)):
                row[: len(cuts)] = cuts
        return matrix.ravel() if matrix.any() else np.zeros(0, np.int64)

    def splits(self, *types: ArrayType) -> bool:
        return all(
            not obstacle_to_splitting(own.gradient, leaf.storage)
            and len({shards.spec_of(x) for x in flat([own._replace(key=None, skip=None)])}) == 1
            for leaf, own in zip(self.leaves, self.inputs(types[1:]), strict=True)
        )

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        step, arrays = self.as_shards([own.gradient for own in self.inputs(types[1:])], operands)
        return run(step, *arrays)

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """With the same scalars for all members, and no noise or guard, a batch is just larger leaves."""
        if batch.dims[0] is not None or any(
            leaf.storage.noisy or leaf.guarded for leaf in self.leaves
        ):
            return None
        return primitive.run(
            self, batch.operands[0], *map(batch.leading, range(1, len(batch.dims)))
        )
