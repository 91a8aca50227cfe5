"""One optimizer step on dense leaves whose state is in host memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs, bytes_in, flat
from jaxopt_kernels._offload.offloaded_step import OffloadedStep, all_skipped
from jaxopt_kernels._xla import primitive
from jaxopt_kernels._xla.operation import LEAVES_PER_CALL, Lowering, Overwritable, Run
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference.blocks import BLOCK
from jaxopt_kernels.reference.rules import Scalar

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device

Arrays = Inputs[jax.Array]
Results = Outputs[jax.Array]
# Steps leaves whose arrays are all on the device.
StepLeaves = Callable[[Sequence[LeafPlan], Sequence[Arrays]], list[Results]]


def on_host(array: jax.Array) -> jax.Array:
    return array if jax.typeof(array).memory_space == HOST else jax.device_put(array, HOST)


@dataclasses.dataclass(frozen=True, repr=False)
class HostStep(OffloadedStep):
    """The state's arrays are in host memory, and visit the device a piece at a time.

    Small leaves go together. A large one goes in runs of rows, in a loop, so that neither the
    program nor the device's memory grows with it.
    """

    budget: int
    # XLA keeps the contents of a host array that is written in pieces only if it is an argument of
    # the program. It refuses one that comes from the device, and leaves one that `init` has just
    # filled uninitialised. So any other state is only read, and the pieces go to a new array.
    in_place: bool = dataclasses.field(default=False, kw_only=True)

    traits: ClassVar = {"state_in": "host"}

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> DenseStep:
        state = (i for places in self.inputs(range(1, len(types))) for i in places.state)
        return dataclasses.replace(self, in_place=all(map(around.is_unchanged_argument, state)))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if lowering.platform == "cpu":
            return super().kernel(lowering, *operands)  # A CPU works in host memory as it is.

        def run(step: DenseStep, *arrays: jax.Array) -> list[jax.Array]:
            own = Lowering(lowering.platform, (Overwritable.YES,) * len(arrays))
            return step.kernel(own, *arrays)

        return self._in_pieces(run, operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return self._in_pieces(DenseStep.reference, operands)

    @property
    def _piece_bytes(self) -> int:
        return self.budget // 2  # XLA may start on one piece before it has freed the last.

    def _in_pieces(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        scalars, *arrays = operands
        inputs = list(self.inputs(arrays))

        def step_leaves(leaves: Sequence[LeafPlan], own: Sequence[Arrays]) -> list[Results]:
            step = DenseStep(self.backend, self.rule, self.slots, tuple(leaves))
            fetched = [x._replace(state=primitive.moved(x.state, HOST, DEVICE)) for x in own]
            return [
                new._replace(state=primitive.moved(new.state, DEVICE, HOST))
                for new in step.outputs(run(step, scalars, *flat(fetched)))
            ]

        outputs: list[Results] = []
        # The first piece waits for every gradient, and each other for the piece before it.
        # XLA would otherwise fetch them all at once.
        inputs, last = jax.lax.optimization_barrier(inputs), slice(0)
        for part in self._parts(inputs):
            own, outputs[last] = jax.lax.optimization_barrier((inputs[part], outputs[last]))
            leaves, last = self.leaves[part], part
            if bytes_in(own[0].state) > self._piece_bytes:
                outputs.append(self._by_rows(step_leaves, leaves[0], own[0]))
            elif own[0].skip is None:
                outputs += step_leaves(leaves, own)
            else:
                branches = (functools.partial(f, leaves) for f in (_unchanged, step_leaves))
                outputs += jax.lax.cond(all_skipped(own), *branches, own)
        return flat(outputs)

    def _parts(self, inputs: Sequence[Arrays]) -> Iterator[slice]:
        start = total = 0
        for index, own in enumerate(inputs):
            total += bytes_in(own.state)
            if index > start and (total > self._piece_bytes or index - start == LEAVES_PER_CALL):
                yield slice(start, index)
                start, total = index, bytes_in(own.state)
        yield slice(start, len(inputs))

    def _by_rows(self, step_leaves: StepLeaves, leaf: LeafPlan, inputs: Arrays) -> Results:
        shape = inputs.gradient.shape
        # The leaf is viewed as rows of any width that does not split a block of scaled state.
        ragged = leaf.storage.scaled and shape[-1] % BLOCK
        width = shape[-1] if ragged else math.gcd(math.prod(shape), BLOCK)
        rows = math.prod(shape) // width
        (whole,) = _unchanged([leaf], [inputs])
        if whole.update is not None:
            # The loops overwrite this unless they are skipped. XLA would make plain zeros for all
            # leaves at the program's start.
            is_skipped = False if inputs.skip is None else inputs.skip
            start = inputs.gradient.astype(whole.update.dtype)
            whole = whole._replace(update=jnp.where(is_skipped, whole.update, start))
        as_rows = functools.partial(jax.tree.map, lambda x: x.reshape(rows, -1))
        gradient, param, results = as_rows((inputs.gradient, inputs.param, whole))
        state = results.state
        if not self.in_place:
            results = results._replace(state=tuple(map(jnp.zeros_like, state)))
        row_bytes = bytes_in(jax.tree.leaves((gradient, param, results))) // rows
        stride = self._piece_bytes // row_bytes
        if stride == 0 or rows >= 2**31:
            raise ValueError(
                f"`memory_budget` is {self.budget}, too small for a leaf of shape {shape}, which "
                f"can only be split into {rows} rows of {row_bytes} bytes."
            )

        def step_rows(offset: int, count: int, index: Scalar, old: Results) -> Results:
            start = offset + index * count
            cut = {"start_index": start, "axis": 0, "allow_negative_indices": False}
            own = Inputs(gradient, param if old.param is None else old.param, None, None, state)
            own = own._replace(state=old.state) if self.in_place else own
            own = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, slice_size=count, **cut), own
            )
            first = jnp.uint32(start) * jnp.uint32(width)
            key = None if inputs.key is None else inputs.key.at[1].add(first)
            (new,) = step_leaves([leaf], [own._replace(key=key, skip=inputs.skip)])
            return jax.tree.map(
                functools.partial(jax.lax.dynamic_update_slice_in_dim, **cut), old, new
            )

        # A skipped step goes round its loops no times. For a `cond`, XLA would copy the whole leaf.
        moves = 1 if inputs.skip is None or not self.in_place else jnp.where(inputs.skip, 0, 1)
        runs, rest = divmod(rows, stride)
        for offset, count, times in [(0, stride, runs)] + [(rows - rest, rest, 1)] * bool(rest):
            body = functools.partial(step_rows, offset, count)
            results = jax.lax.fori_loop(0, moves * times, body, results)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), results, whole)


def _unchanged(leaves: Sequence[LeafPlan], inputs: Sequence[Arrays]) -> list[Results]:
    return [
        Outputs(
            own.param if leaf.writes_param else None,
            None if leaf.update_dtype is None else jnp.zeros_like(own.gradient, leaf.update_dtype),
            own.state,
        )
        for leaf, own in zip(leaves, inputs, strict=True)
    ]
