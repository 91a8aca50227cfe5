"""Stage 3 of an update: turns the plan into operations and their operands, and runs them."""

import collections
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs, Outputs, Step, flat
from jaxopt_kernels._optimizer.definition import Rows
from jaxopt_kernels._optimizer.planning import Plan, Route
from jaxopt_kernels._optimizer.request import Request
from jaxopt_kernels._tables.sorted_rows import sort
from jaxopt_kernels._tables.sparse_step import SparseStep, Table
from jaxopt_kernels._xla import notes, primitive, shards
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.rounding import fold_in

Results = dict[int, Outputs[Shaped]]  # By the leaf's index.


class Call(NamedTuple):
    step: Step
    scalars: jax.Array
    inputs: dict[int, Inputs[Shaped]]  # By the leaf's index, in the order of the step's leaves.
    extra: Sequence[jax.Array] = ()  # Further operands, which the kind of step defines.

    def run(self) -> tuple[Results, Sequence[jax.Array]]:
        """Each leaf's outputs, and any further results."""
        arrays = primitive.run(self.step, self.scalars, *flat(self.inputs.values()), *self.extra)
        outputs = list(self.step.outputs(arrays))
        further = arrays[len(flat(outputs)) :]
        if isinstance(self.step, DenseStep) and any(self.step.measures):
            for place, own in enumerate(outputs):
                for array, norms in zip((own.update, own.param), further, strict=True):
                    notes.attach(array, notes.Measured(norms, place))  # type: ignore[arg-type]
        return dict(zip(self.inputs, outputs, strict=True)), further


def run(calls: Iterable[Call]) -> Results:
    return {index: outputs for call in calls for index, outputs in call.run()[0].items()}


def of(request: Request, plan: Plan) -> Iterator[Call]:
    """For each back end and dtype of scalars: one call for all tables, and one for all dense leaves."""
    operands, slots = _Operands(request), len(request.definition.slots)
    groups = collections.defaultdict(list)
    for route in plan.routes:
        groups[route.by_rows, route.backend, route.dtype].append(route)
    for (by_rows, backend, dtype), routes in groups.items():
        if by_rows:
            yield _of_tables(request, plan, routes, operands)
            continue
        scalars = plan.scalars.matrix(dtype)
        inputs = {r.leaf.index: operands.of(r, _sharded_alike(r), scalars) for r in routes}
        # Unless `jk.global_norm` takes them, the norms are dropped like any unused result.
        can_measure = all(
            r.plan.writes_param and not shards.varying_axes(inputs[r.leaf.index].gradient)
            for r in routes
        )
        dense = DenseStep(
            *(backend, plan.scalars.rule, slots, tuple(route.plan for route in routes)),
            measures=(can_measure, can_measure),
            scaled_later=request.definition.scaled_later,
        )
        yield Call(dense, scalars, inputs)


Arrays = tuple[jax.Array, jax.Array | None, tuple[Shaped, ...]]  # Gradient, parameter and state.


def _sharded_alike(route: Route) -> Arrays:
    arrays = route.values, route.leaf.param, route.leaf.state
    if (spec := route.common_spec) is None:
        return arrays
    like = next(x for x in jax.tree.leaves(arrays) if shards.axes_of(x))
    return jax.tree.map(lambda x: shards.resharded(x, spec, like), arrays)


def _of_tables(request: Request, plan: Plan, routes: list[Route], operands: "_Operands") -> Call:
    backend, scalars = routes[0].backend, plan.scalars.matrix(routes[0].dtype)
    sparse = present(route.sparse for route in routes)
    sorted_rows = iter(sort(sparse, backend))
    inputs, tables, entries = {}, [], []
    for route in routes:
        leaf, note = route.leaf, route.sparse
        rows = next(sorted_rows) if note else _each_row(leaf.gradient)
        arrays = note.values if note else route.values, leaf.param, leaf.state
        inputs[leaf.index] = operands.of(route, arrays, scalars, rows.rows)
        first = note.features[0].first if note else 0
        tables.append(Table(jax.typeof(leaf.gradient), rows.weights is not None, first))
        entries += present(rows)
    step = SparseStep(
        *(backend, plan.scalars.rule, len(request.definition.slots)),
        leaves=tuple(route.plan for route in routes),
        tables=tuple(tables),
        every_row=request.definition.rows is Rows.EVERY,
        scaled_later=request.definition.scaled_later,
    )
    readers = {id(array): array for note in sparse for array in note.readers}
    return Call(step, scalars, inputs, [*entries, *readers.values()])


def _each_row(gradient: jax.Array) -> SortedRows:
    rows = jnp.arange(len(gradient), dtype=jnp.int32)
    rows = shards.resharded(rows, shards.spec_of(gradient), gradient)
    return SortedRows(rows, rows)


class _Operands:
    """Adds what a step's leaves share to each one's arrays: the guard's flag and the noise's key."""

    def __init__(self, request: Request) -> None:
        self._guard = request.guard
        self._seed, self._step = request.definition.options.seed, request.state.noise_step
        self._keys: dict[tuple[Hashable, ...], jax.Array] = {}

    def of(self, route: Route, arrays: Arrays, *others: jax.Array) -> Inputs[Shaped]:
        """`others` are the call's other operands, which may vary across a `shard_map` too."""
        gradient, param, state = arrays
        skip = self._guard.skip_of(route.plan.about.name) if self._guard else None
        inputs = Inputs(gradient, param if route.plan.reads_param else None, None, skip, state)
        if route.plan.storage.noisy:
            axes = shards.varying_axes_of([*flat([inputs]), *others])
            inputs = inputs._replace(key=self._key_along(tuple(axes)))
        leaves, structure = jax.tree.flatten(inputs)
        return jax.tree.unflatten(structure, shards.vary_alike(leaves, *others))

    def _key_along(self, axes: tuple[Hashable, ...]) -> jax.Array:
        """Inside `shard_map` each shard counts its elements from 0, so it needs its own key."""
        if axes not in self._keys:
            key = fold_in(fold_in(1, 0 if self._seed is None else self._seed), self._step)
            key = functools.reduce(fold_in, map(jax.lax.axis_index, axes), key)
            self._keys[axes] = jnp.stack([key, jnp.zeros_like(key)])
        return self._keys[axes]
