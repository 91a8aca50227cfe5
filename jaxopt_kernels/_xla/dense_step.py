"""One optimizer step on many dense leaves."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla import native, primitive
from jaxopt_kernels._xla.operation import Batch, Lowering
from jaxopt_kernels._xla.ordering import CopyAfter
from jaxopt_kernels._xla.step import Step, flat

# XLA's compile time grows steeply with the aliased operands of one call.
LEAVES_PER_CALL = 64


@dataclasses.dataclass(frozen=True, repr=False)
class DenseStep(Step):
    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        table, *arrays = operands
        rows = {row: list(table[row]) for row in {leaf.row for leaf in self.leaves}}
        return flat(
            self.reference_leaf(leaf, rows[leaf.row], inputs)
            for leaf, inputs in zip(self.leaves, self.inputs(arrays), strict=True)
        )

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        table, *arrays = operands
        inputs = list(self.inputs(arrays))
        overwritable = list(self.inputs(lowering.overwritable[1:]))
        if len(self.leaves) > LEAVES_PER_CALL:
            # Unless every call waits for every gradient, XLA copies the weights that the rest of
            # the backward pass still reads.
            awaited = [leaf.gradient for leaf in inputs]
            if lowering.platform == "cpu":
                # XLA takes a custom call to be free, and runs a program of under 1,000 operations
                # on the caller's thread. Past that, JAX's work on so many leaves overlaps ours.
                awaited.append(jnp.arange(1024, dtype=jnp.float32) * 2)
            (table,) = CopyAfter(self.backend).kernel(lowering, table, *awaited)
        results = []
        for start in range(0, len(self.leaves), LEAVES_PER_CALL):
            part = slice(start, start + LEAVES_PER_CALL)
            step = dataclasses.replace(self, leaves=self.leaves[part])
            results += step._call([table, *flat(inputs[part])], [False, *flat(overwritable[part])])
        return results

    def _call(self, operands: list[jax.Array], overwritable: list[bool]) -> list[jax.Array]:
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
                if source is None or result is None or not overwritable[source]:
                    continue
                if operands[source].dtype == types[result].dtype:
                    aliases[source] = result
        return native.call("dense_step", types, input_output_aliases=aliases)(
            *operands,
            rule=self.rule_name,
            rows=np.array([leaf.row for leaf in self.leaves], np.int32),
            flags=np.array([leaf.flags for leaf in self.leaves], np.int32),
            salts=np.array([leaf.storage.salt for leaf in self.leaves], np.uint32),
        )

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        """With one table of scalars for all, and no noise, a batch is just larger leaves."""
        if batch.dims[0] is not None or any(leaf.storage.noisy for leaf in self.leaves):
            return None
        return primitive.run(
            self, batch.operands[0], *map(batch.leading, range(1, len(batch.dims)))
        )
