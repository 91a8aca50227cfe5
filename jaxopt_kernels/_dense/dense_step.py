"""One optimizer step on many dense leaves."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense import kernels, shared_blocks
from jaxopt_kernels._dense.global_norm import summed_once
from jaxopt_kernels._dense.step import (
    Inputs,
    LeafPlan,
    Outputs,
    Step,
    flat,
    of_elements,
    row_of,
    spec_of_leaf,
)
from jaxopt_kernels._dense.taping import as_text
from jaxopt_kernels._xla import native, shards, turns, windows
from jaxopt_kernels._xla.operation import (
    LEAVES_PER_CALL,
    Lowering,
    Operation,
    Overwritable,
    Placing,
    Run,
)
from jaxopt_kernels._xla.ordering import CopyAfter, copy_after, filler_for_inner_loop
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference.norm import global_norm
from jaxopt_kernels.reference.rules import Lion
from jaxopt_kernels.reference.storage import Storage

# The cases in which XLA's fusion of the reference is faster than a kernel. Each message gives the
# cause, then a semicolon, then what the user can do about it.
NOT_ADDED = (
    "the updates are not added, as they are, to the `params` that `update` got, so they are applied "
    "in a second pass; make this optimizer the last transformation"
)
OLD_VALUES_READ = (
    "the old parameters or state are needed beside the new, so nothing can be overwritten; outside "
    "the loss, read only the new ones"
)
MEASURED_ON_A_GPU = (
    "a GPU's kernel cannot take the norm of the updates or new parameters in its own pass; log "
    "those from a second step function, on the steps that need them"
)


def obstacle_to_splitting(leaf: ArrayType, storage: Storage) -> str | None:
    if not storage.noisy or not shards.axes_of(leaf):
        return None
    if len(shards.cuts(shards.shard_shape(leaf), leaf.shape)) > shards.MAX_CUTS:
        return (
            f"takes noise, and is split along more than {shards.MAX_CUTS} axes after its first; "
            "shard it along fewer"
        )
    return None


@dataclasses.dataclass(frozen=True, repr=False)
class DenseStep(Step):
    """A step of whole leaves.

    Its results are those of any `Step`, followed by the vectors of norms that `measures` asks for.
    """

    # Whether it gives the norm of each leaf's update, and of each leaf's new parameter.
    measures: tuple[bool, bool] = dataclasses.field(default=(False, False), kw_only=True)

    @property
    def can_measure(self) -> bool:
        return True

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        sharding = operands[0].sharding.update(spec=jax.P())
        if mesh := shards.explicit_mesh(operands):
            sharding = sharding.update(mesh=mesh)
        norms = operands[0].update(shape=(len(self.leaves),), sharding=sharding)
        return super().result_types(*operands) + [norms] * sum(self.measures)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if any(self.measures):
            return self._measured_afterwards(DenseStep.reference, operands)
        scalars, *arrays = operands
        rows = {row: row_of(scalars, row) for row in {leaf.row for leaf in self.leaves}}
        inputs, outputs = dict(enumerate(self.inputs(arrays))), dict[int, Outputs[jax.Array]]()
        last: list[int] = []

        def call(
            leaves: Mapping[int, LeafPlan], call_inputs: Mapping[int, Inputs[jax.Array]]
        ) -> dict[int, Outputs[jax.Array]]:
            return {
                i: self.reference_leaf(x, rows[x.row], call_inputs[i]) for i, x in leaves.items()
            }

        for part, awaited in self._calls():
            if any(leaf.turn for leaf in self.leaves):
                ready, done = jax.lax.optimization_barrier(
                    ({i: inputs[i] for i in (*part, *awaited)}, {i: outputs[i] for i in last})
                )
                inputs, outputs = inputs | ready, outputs | done
            outputs |= shared_blocks.stepped(call, {i: self.leaves[i] for i in part}, inputs)
            last = part
        return flat(outputs[i] for i in sorted(outputs))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if any(self.measures) and (
            lowering.platform != "cpu" or any(x.windows for x in self.leaves)
        ):
            return self._measured_afterwards(
                lambda step, *step_operands: step.kernel(lowering, *step_operands), operands
            )
        scalars, *arrays = operands
        inputs = dict(enumerate(self.inputs(arrays)))
        overwritable = list(self.inputs(lowering.overwritable[1:]))
        outputs, norms, more = dict[int, Outputs[jax.Array]](), [], dict[str, Any]()
        last: list[int] = []
        if any(self.measures):
            more["measures"] = np.array(self.measures, np.int32)

        def call(
            leaves: Mapping[int, LeafPlan], call_inputs: Mapping[int, Inputs[jax.Array]]
        ) -> dict[int, Outputs[jax.Array]]:
            step = dataclasses.replace(self, leaves=tuple(leaves.values()))
            results = step.call(
                lowering,
                "measured_step" if any(self.measures) else "dense_step",
                [scalars, *flat(call_inputs[i] for i in leaves)],
                [Overwritable.NO, *flat(overwritable[i] for i in leaves)],
                cuts=step.cuts([call_inputs[i].gradient.shape for i in leaves]),
                **more,
            )
            norms.append(results[len(results) - sum(self.measures) :])
            return dict(zip(leaves, step.outputs(results), strict=True))

        for part, awaited in self._calls():
            if awaited:
                # This call must wait for some arrays, which are listed in the order in which XLA
                # should make them. First comes a result of the previous call. Without that, XLA may
                # make all the gradients before it runs any call.
                before = flat(list(outputs.values())[-1:])[:1]
                # The call also waits for the new state of the previous call's leaves that share
                # blocks between devices. Otherwise the arrays that the devices exchange for those
                # blocks would pile up in memory.
                before += [x for i in last if self.leaves[i].windows for x in outputs[i].state]
                # XLA merges matrix products that share an operand, so several gradients can be
                # slices of one array. If it also fuses such a slice into our call, it makes all
                # such gradients before any step. The barrier prevents that fusion.
                gradients = jax.lax.optimization_barrier([inputs[i].gradient for i in awaited])
                for i, gradient in zip(awaited, gradients, strict=True):
                    inputs[i] = inputs[i]._replace(gradient=gradient)
                scalars = self.after(lowering, operands[0], [*before, *gradients])
                # Some leaves need work before the call: fetching the windows on their shared
                # blocks, or taking the norm that gives their factor. That work must wait too, so
                # the inputs of these leaves pass through one barrier with the delayed scalars.
                if late := {
                    i: inputs[i]
                    for i in part
                    if self.leaves[i].windows or self.leaves[i].has_factor
                }:
                    scalars, late = jax.lax.optimization_barrier((scalars, late))
                    inputs |= late
            outputs |= shared_blocks.stepped(call, {i: self.leaves[i] for i in part}, inputs)
            last = part
        places = np.argsort(list(outputs))
        return flat(outputs[i] for i in sorted(outputs)) + [
            jnp.concatenate(parts)[places] for parts in zip(*norms, strict=True)
        ]

    def _calls(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the indices of each call's leaves, and of the leaves whose gradients it waits for.

        A turn with many leaves takes several calls. Only the first of them lists any gradients, and
        a step that is a single call lists none.
        """
        places = {leaf.about.name: i for i, leaf in enumerate(self.leaves)}
        numbers = sorted({leaf.turn for leaf in self.leaves})
        for number in numbers:
            in_turn = [i for i, leaf in enumerate(self.leaves) if leaf.turn == number]
            others = (
                places[name] for i in in_turn for name in self.leaves[i].awaits if name in places
            )
            awaited = sorted({i for i in others if self.leaves[i].turn > number}) + in_turn
            must_wait = len(numbers) > 1 or len(in_turn) > LEAVES_PER_CALL
            for start in range(0, len(in_turn), LEAVES_PER_CALL):
                yield in_turn[start : start + LEAVES_PER_CALL], awaited * (must_wait and start == 0)

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> Operation:
        # XLA finds a good order for the reference by itself, so that needs no turns. The exception
        # is scaled state, where the reference takes several fusions for each leaf.
        if not (runs_kernel or (self.needs_shards and native.takes_shortcuts(self.backend))):
            return self
        sizes = [arrays.gradient.size for arrays in self.inputs(types[1:])]
        if not (around.program and all(isinstance(size, int) for size in sizes)):
            return self
        values = list(self.inputs(around.operands[1:]))
        operands = [
            turns.Operands(arrays.gradient, arrays.param if leaf.writes_param else None, size)
            for leaf, arrays, size in zip(self.leaves, values, sizes, strict=True)
        ]
        shared = [around.operands[0], *present(arrays.skip for arrays in values)]
        found = turns.planned(around.program, operands, shared)
        if not found:
            return self
        leaves = (
            leaf._replace(
                turn=turn.number, awaits=tuple(self.leaves[i].about.name for i in turn.awaits)
            )
            for leaf, turn in zip(self.leaves, found, strict=True)
        )
        return dataclasses.replace(self, leaves=tuple(leaves))

    def _measured_afterwards(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs a step that writes whatever is to be measured, and leaves the norms to XLA."""

        def writing_update(leaf: LeafPlan, arrays: Inputs[jax.Array]) -> LeafPlan:
            """Makes the leaf write its update, in the dtype in which cpp/cpu/measure.h takes it."""
            dtypes = {x.dtype for x in present((arrays.gradient, arrays.param))}
            is_narrow = dtypes == {np.dtype(jnp.bfloat16)} and leaf.storage == Storage()
            dtype = arrays.gradient.dtype if is_narrow else operands[0].dtype
            return leaf._replace(update_dtype=dtype) if leaf.update_dtype is None else leaf

        leaves = map(writing_update, self.leaves, self.inputs(operands[1:]))
        step = dataclasses.replace(
            self, leaves=tuple(leaves) if self.measures[0] else self.leaves, measures=(False, False)
        )
        outputs = list(step.outputs(run(step, *operands)))
        columns = [output.update for output in outputs], [output.param for output in outputs]
        return flat(
            output._replace(update=None) if leaf.update_dtype is None else output
            for leaf, output in zip(self.leaves, outputs, strict=True)
        ) + [
            jnp.stack([global_norm([x]) for x in present(column)]).astype(operands[0].dtype)
            for column in itertools.compress(columns, self.measures)
        ]

    def _overwritten(self, count: int) -> list[int]:
        """The indices of the operands that the kernel may overwrite, out of `count` operands."""
        return [
            index
            for leaf, indices in zip(self.leaves, self.inputs(range(1, count)), strict=True)
            for index in present((indices.param if leaf.writes_param else None, *indices.state))
        ]

    def ordered(
        self, platform: str, around: Surroundings, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Makes the step wait for summaries of the arrays that it overwrites.

        If a program logs the norm of an old parameter, for example, XLA copies that parameter
        unless the step is ordered after the norm.
        """
        summaries = around.summaries(self._overwritten(len(operands)), operands)
        if platform == "cpu":
            sizes = [arrays.gradient.size for arrays in self.inputs(operands[1:])]
            summaries += filler_for_inner_loop(operands[0], sizes, around.loops)
        return copy_after(operands[0], summaries, self.backend), *operands[1:]

    def loses_to_reference(
        self, platform: str, types: Sequence[ArrayType], around: Surroundings
    ) -> str | None:
        if any(leaf.storage != Storage() for leaf in self.leaves):
            return None
        # On a CPU, XLA is several times slower than a kernel at 16 bits, and at Lion's sign.
        is_wide = all(operand.dtype.itemsize != 2 for operand in types)
        if platform == "cpu" and (not is_wide or self.rule is Lion):
            return None
        half = sum(arrays.gradient.size for arrays in self.inputs(types[1:])) / 2
        if not isinstance(half, float):  # An exported shape is symbolic.
            return None
        if sum(types[i].size for i in around.read_later(self._overwritten(len(types)))) > half:
            return OLD_VALUES_READ
        pairs = zip(self.leaves, self.inputs(types[1:]), strict=True)
        unapplied = [arrays for leaf, arrays in pairs if leaf.is_changed_later]
        if sum(arrays.gradient.size for arrays in unapplied) > half:
            return NOT_ADDED
        return MEASURED_ON_A_GPU if platform != "cpu" and any(self.measures) else None

    def after(self, lowering: Lowering, scalars: jax.Array, awaited: list[jax.Array]) -> jax.Array:
        """Returns a copy of the scalars that is ready only once the `awaited` arrays are.

        In a step of several calls, a call takes this copy in order to wait for those arrays. XLA
        would otherwise copy the weights that the rest of the backward pass still reads.
        """
        if lowering.platform == "cpu":
            # XLA runs a program that it rates at under 1,000 operations on the caller's thread, and
            # rates a custom call at none. This filler sends the step to another thread, so that
            # JAX's bookkeeping for so many leaves overlaps with the kernels.
            filler = jnp.arange(1024, dtype=jnp.float32) * 2
            # The order is reversed because a CPU's scheduler starts with the last operand.
            awaited = [
                filler,
                *reversed(awaited),
            ]
        return CopyAfter(self.backend).kernel(lowering, scalars, *awaited)[0]

    def call(
        self,
        lowering: Lowering,
        handler: str,
        operands: Sequence[jax.Array],
        overwritable: Sequence[Overwritable],
        scratch: Sequence[Shaped] = (),
        **attributes: Any,
    ) -> list[jax.Array]:
        """The custom call, with each result in the memory of its operand where that is safe."""
        if any(leaf.has_factor for leaf in self.leaves):
            step, operands = self.with_factors_in_scalars(operands)
            rest = flat(x._replace(factor=None) for x in self.inputs(overwritable[1:]))
            overwritable = [Overwritable.NO, *rest]
            return step.call(lowering, handler, operands, overwritable, scratch, **attributes)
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
        results = lowering.call(handler, [*types, *scratch], aliases)(
            *operands,
            **self.attributes(operands[0]),
            **attributes,
        )
        leaves = flat(
            new
            if old.skip is None or new.update is None
            else new._replace(update=jnp.where(old.skip, 0, new.update))
            for old, new in zip(inputs, self.outputs(results), strict=True)
        )
        return [*leaves, *results[len(leaves) : len(types)]]

    def attributes(self, scalars: jax.Array) -> dict[str, Any]:
        """The attributes that `decode_dense` in cpp/ffi/operands.h reads, except for `cuts`."""
        tapes = [as_text(x.tape, self.slots, scalars.shape[1] - 1) for x in self.leaves if x.tape]
        return {
            "rule": f"tape/{';'.join(tapes)}"
            if tapes
            else f"{kernels.names[self.rule]}/{self.slots}",
            "rows": np.array([leaf.row for leaf in self.leaves], np.int32),
            "flags": np.array([leaf.flags for leaf in self.leaves], np.int32),
            "salts": np.array([leaf.storage.salt for leaf in self.leaves], np.uint32),
        }

    @property
    def has_tapes(self) -> bool:
        return any(leaf.tape for leaf in self.leaves)

    def runs_on(self, platform: str) -> bool:
        return platform == "cpu" or not self.has_tapes

    def cuts(self, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
        matrix = np.zeros((len(shapes), shards.MAX_CUTS, 2), np.int64)
        for row, leaf, shape in zip(matrix, self.leaves, shapes, strict=True):
            if leaf.whole_shape and (cuts := shards.cuts(shape, leaf.whole_shape)):
                row[: len(cuts)] = cuts
        return matrix.ravel() if matrix.any() else np.zeros(0, np.int64)

    def splits(self, *types: ArrayType) -> bool:
        return all(self._splitting_leaves(types))

    def splitting_results(self, *types: ArrayType) -> Sequence[bool]:
        results = self.outputs(range(len(self.result_types(*types))))
        pairs = zip(results, self._splitting_leaves(types), strict=True)
        return (
            ()
            if any(self.measures)
            else [splits for indices, splits in pairs for _ in flat([indices])]
        )

    def _splitting_leaves(self, types: Sequence[ArrayType]) -> list[bool]:
        return [
            not obstacle_to_splitting(arrays.gradient, leaf.storage)
            and all(windows.is_placed_for(arrays.gradient, x) for x in of_elements(arrays))
            for leaf, arrays in zip(self.leaves, self.inputs(types[1:]), strict=True)
        ]

    @property
    def needs_shards(self) -> bool:
        return any(leaf.storage.scaled for leaf in self.leaves)

    def placed(self, placing: Placing, *types: ArrayType) -> tuple[Operation, list[ArrayType]]:
        leaves = [
            present((*x.state, x.param, x.gradient)) for x in self.inputs(range(1, len(types)))
        ]
        pairs = zip(leaves, spec_of_leaf(placing, types, leaves), strict=True)
        specs = {i: spec for operands, spec in pairs for i in operands}
        return self, [placing.typed(array, specs.get(i, ())) for i, array in enumerate(types)]

    def with_windows(self, types: Sequence[ArrayType]) -> Self:
        leaves = map(shared_blocks.planned, self.leaves, self.inputs(types[1:]))
        return dataclasses.replace(self, leaves=tuple(leaves))

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        wholes = [arrays.gradient for arrays in self.inputs(types[1:])]
        step, arrays = self.with_windows(types).as_shards(wholes, operands)
        results = list(run(step, *arrays))
        count = len(results) - sum(self.measures)
        if any(self.measures) and any(map(shards.axes_of, wholes)):
            squares = jnp.stack(results[count:]) ** 2
            order = shards.explicit_mesh(types).axis_names
            results[count:] = jnp.sqrt(summed_once(squares, wholes, order))
        return results

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        count = len(used) - sum(self.measures)
        rest = iter(used[count:])
        of_updates, of_params = (is_measured and next(rest) for is_measured in self.measures)
        leaves = flat(
            wanted._replace(param=True) if of_params else wanted
            for wanted in self.outputs(used[:count])
        )
        step, operands, results = super().pruned(
            leaves, operand_count, all_alive or of_updates or of_params
        )
        step = dataclasses.replace(step, measures=(of_updates, of_params))
        return step, operands, [*results, *used[count:]]
