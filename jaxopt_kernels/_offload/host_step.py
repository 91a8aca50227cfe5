"""One optimizer step on dense leaves whose state is in host memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense import shared_blocks
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs, bytes_in, flat
from jaxopt_kernels._offload.offloaded_step import OffloadedStep, all_skipped
from jaxopt_kernels._offload.row_view import RowView
from jaxopt_kernels._xla import primitive
from jaxopt_kernels._xla.operation import LEAVES_PER_CALL, Lowering, Overwritable, Run
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference.rules import Scalar

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device

# To exchange scales, a device holds the old and the new ones of each block that it may touch,
# twice.
_COPIES_OF_SCALES = 16

Arrays = Inputs[jax.Array]
Results = Outputs[jax.Array]
Leaf = TypeVar("Leaf", Arrays, Results)
Space = primitive.MemorySpace
# Steps leaves whose arrays are all on the device.
StepLeaves = Callable[[Sequence[LeafPlan], Sequence[Arrays]], list[Results]]


def on_host(array: jax.Array) -> jax.Array:
    return array if jax.typeof(array).memory_space == HOST else jax.device_put(array, HOST)


@dataclasses.dataclass(frozen=True, repr=False)
class HostStep(OffloadedStep):
    """A step whose state is in host memory, and is moved to the device one piece at a time.

    Several small leaves make one piece. A large leaf is stepped a few rows at a time in a loop, so
    that neither the program's size nor its use of device memory grows with the leaf.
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
        return dataclasses.replace(self, in_place=all(around.origin(i).is_unchanged for i in state))

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        if lowering.platform == "cpu":
            return super().kernel(lowering, *operands)  # A CPU works in host memory as it is.

        def run(step: DenseStep, *arrays: jax.Array) -> list[jax.Array]:
            piece_lowering = Lowering(lowering.platform, (Overwritable.YES,) * len(arrays))
            return step.kernel(piece_lowering, *arrays)

        return self._in_pieces(run, operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return self._in_pieces(DenseStep.reference, operands)

    @property
    def _piece_bytes(self) -> int:
        return self.budget // 2  # XLA may start on one piece before it has freed the last.

    def _in_pieces(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        scalars, *arrays = operands

        def step_leaves(leaves: Sequence[LeafPlan], given: Sequence[Arrays]) -> list[Results]:
            opened = tuple(leaf._replace(is_opened=True) for leaf in leaves)
            step = DenseStep(self.backend, self.rule, self.slots, opened)
            fetched = [
                _moved(x, _in_host(leaf), HOST, DEVICE)
                for leaf, x in zip(leaves, given, strict=True)
            ]
            outputs = zip(leaves, step.outputs(run(step, scalars, *flat(fetched))), strict=True)
            return [
                _moved(_written(leaf, new), _in_host(leaf), DEVICE, HOST) for leaf, new in outputs
            ]

        # The first piece waits for every gradient, and each other for the piece before it.
        # XLA would otherwise fetch them all at once.
        inputs = dict(enumerate(jax.lax.optimization_barrier(list(self.inputs(arrays)))))
        outputs, last = dict[int, Results](), list[int]()
        # Where shards share blocks, the devices exchange their scales, for which those must be on
        # the device. They are a small part of the state, and stay there for both passes.
        sizes = {i: bytes_in(_with_windows(self.leaves[i], x.state)) for i, x in inputs.items()}
        for group in _runs(sizes, self._piece_bytes // _COPIES_OF_SCALES, len(sizes)):
            given, done = jax.lax.optimization_barrier(
                ({i: inputs[i] for i in group}, {i: outputs[i] for i in last})
            )
            leaves = {i: self.leaves[i] for i in group}
            given = {i: _moved(x, leaves[i].windows, HOST, DEVICE) for i, x in given.items()}
            new = shared_blocks.stepped(functools.partial(self._pass, step_leaves), leaves, given)
            outputs |= done | {
                i: _moved(x, leaves[i].windows, DEVICE, HOST) for i, x in new.items()
            }
            last = group
        return flat(outputs[i] for i in sorted(outputs))

    def _pass(
        self, step_leaves: StepLeaves, plans: Mapping[int, LeafPlan], inputs: Mapping[int, Arrays]
    ) -> dict[int, Results]:
        outputs, last = dict[int, Results](), list[int]()
        sizes = {i: bytes_in(inputs[i].state) for i in plans}
        for part in _runs(sizes, self._piece_bytes, LEAVES_PER_CALL):
            given, done = jax.lax.optimization_barrier(
                ([inputs[i] for i in part], {i: outputs[i] for i in last})
            )
            leaves, last = [plans[i] for i in part], part
            if sizes[part[0]] > self._piece_bytes:
                new = [self._by_rows(step_leaves, leaves[0], given[0])]
            elif given[0].skip is None:
                new = step_leaves(leaves, given)
            else:
                branches = (functools.partial(f, leaves) for f in (_unchanged, step_leaves))
                new = jax.lax.cond(all_skipped(given), *branches, given)
            outputs |= done | dict(zip(part, new, strict=True))
        return {
            i: new._replace(state=_filled(new.state, inputs[i].state)) for i, new in outputs.items()
        }

    def _by_rows(self, step_leaves: StepLeaves, leaf: LeafPlan, inputs: Arrays) -> Results:
        shape = inputs.gradient.shape
        view, (whole,) = RowView.of(leaf, shape), _unchanged([leaf], [inputs])
        if whole.update is not None:
            # The loops overwrite this unless they are skipped. XLA would make plain zeros for all
            # leaves at the program's start.
            is_skipped = False if inputs.skip is None else inputs.skip
            start = inputs.gradient.astype(whole.update.dtype)
            whole = whole._replace(update=jnp.where(is_skipped, whole.update, start))
        as_rows = functools.partial(jax.tree.map, lambda x: x.reshape(view.rows, -1))
        gradient, param, state, results = as_rows(
            (inputs.gradient, inputs.param, inputs.state, whole)
        )
        if not self.in_place:
            results = results._replace(state=jax.tree.map(jnp.zeros_like, results.state))
        arrays = gradient, param, state, results.param, results.update
        row_bytes = bytes_in(jax.tree.leaves(arrays)) // view.rows
        stride = min(self._piece_bytes // row_bytes, view.evenly_spaced)
        if stride == 0 or view.rows >= 2**31:
            raise ValueError(
                f"`memory_budget` is {self.budget}, too small for a leaf of shape {shape}, which "
                f"can only be split into {view.rows} rows of {row_bytes} bytes."
            )

        def step_rows(offset: int, count: int, times: int, index: Scalar, old: Results) -> Results:
            """Steps `count` rows, as iteration `index` of a loop.

            In each run of evenly spaced rows, the loop steps `times` such pieces, starting at row
            `offset` of the run.
            """
            start = index // times * view.evenly_spaced + offset + index % times * count
            cut = {"start_index": start, "axis": 0, "allow_negative_indices": False}
            sources = _filled(old.state, state) if self.in_place else state
            values, weights, slots = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, slice_size=count, **cut),
                (gradient, param if old.param is None else old.param, sources),
            )
            key = None if inputs.key is None else inputs.key.at[1].add(view.place_of(start))
            plan = leaf._replace(whole_shape=(count, view.whole_width))
            (new,) = step_leaves(
                [plan], [inputs._replace(gradient=values, param=weights, key=key, state=slots)]
            )
            return jax.tree.map(
                functools.partial(jax.lax.dynamic_update_slice_in_dim, **cut), old, new
            )

        # A skipped step runs its loops for zero iterations. With a `cond` instead, XLA would copy
        # the whole leaf.
        moves = 1 if inputs.skip is None or not self.in_place else jnp.where(inputs.skip, 0, 1)
        runs, (pieces, rest) = view.rows // view.evenly_spaced, divmod(view.evenly_spaced, stride)
        for loop in [(0, stride, pieces)] + [(pieces * stride, rest, 1)] * bool(rest):
            body = functools.partial(step_rows, *loop)
            results = jax.lax.fori_loop(0, moves * runs * loop[-1], body, results)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), results, whole)


def _runs(sizes: Mapping[int, int], most_bytes: int, most_leaves: int) -> Iterator[list[int]]:
    """Groups consecutive leaves within both limits. A leaf over `most_bytes` is a group alone."""
    run, total = list[int](), 0
    for index, size in sizes.items():
        if run and (total + size > most_bytes or len(run) == most_leaves):
            yield run
            run, total = [], 0
        run.append(index)
        total += size
    yield run


def _with_windows(leaf: LeafPlan, state: Sequence[jax.Array]) -> Iterator[jax.Array]:
    return itertools.compress(state, leaf.windows)


def _in_host(leaf: LeafPlan) -> Iterable[bool]:
    """For each array of the state: whether it is still in host memory during a pass."""
    return [window is None for window in leaf.windows] or itertools.repeat(True)


def _moved(arrays: Leaf, wanted: Iterable[object], source: Space, target: Space) -> Leaf:
    """Moves the state's arrays whose entry in `wanted` is true from `source` to `target`."""
    flags = itertools.chain(wanted, itertools.repeat(False))
    state = (
        primitive.moved([x], source, target)[0] if is_wanted and x is not None else x
        for x, is_wanted in zip(arrays.state, flags, strict=False)
    )
    return arrays._replace(state=tuple(state))


def _written(leaf: LeafPlan, new: Results) -> Results:
    """Replaces the arrays of the state that this pass does not write with None.

    A pass that only finds scales leaves every array in host memory as it is.
    """
    if not leaf.finds_scales:
        return new
    state = (x if window else None for x, window in zip(new.state, leaf.windows, strict=True))
    return new._replace(state=tuple(state))  # type: ignore[arg-type]


def _filled(new: Sequence[jax.Array | None], old: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(y if x is None else x for x, y in zip(new, old, strict=True))


def _unchanged(leaves: Sequence[LeafPlan], inputs: Sequence[Arrays]) -> list[Results]:
    def of_leaf(leaf: LeafPlan, arrays: Arrays) -> Results:
        dtype = leaf.update_dtype
        update = None if dtype is None else jnp.zeros_like(arrays.gradient, dtype)
        return _written(
            leaf, Outputs(arrays.param if leaf.writes_param else None, update, arrays.state)
        )

    return list(map(of_leaf, leaves, inputs))
