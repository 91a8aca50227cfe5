"""Stage 3 of an update: turns the plan into operations and their operands."""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs, Step, flat
from jaxopt_kernels._optimizer import planning
from jaxopt_kernels._optimizer.definition import Rows
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.planning import Plan, Route
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._tables.sorted_rows import sort
from jaxopt_kernels._tables.sparse_step import SparseStep
from jaxopt_kernels._tables.table_part import Table
from jaxopt_kernels._xla import guards, shards
from jaxopt_kernels.reference.bags import SortedRows
from jaxopt_kernels.reference.rounding import fold_in
from jaxopt_kernels.reference.rules import Scalar


class Call(NamedTuple):
    step: Step
    scalars: jax.Array
    inputs: dict[int, Inputs[Shaped]]  # By the leaf's index, in the order of the step's leaves.
    extra: Sequence[jax.Array] = ()  # Further operands, which the kind of step defines.
    shared: Sequence[jax.Array] = ()  # State that belongs to no one leaf, such as a file's handle.


def of(request: Request, rows: Rows, guard: guards.Guard | None) -> Iterator[Call]:
    """Plans the request's leaves, and yields their calls."""
    for part in _varying_alike(request):
        yield from _of_plan(part, planning.plan(part, rows, guard))


def _varying_alike(request: Request) -> list[Request]:
    """Inside `shard_map`, parts the leaves of `fuse` by the mesh axes along which they vary.

    A leaf's numbers, such as its norm, vary as the leaf does. In one matrix with those of a split
    leaf, a replicated leaf's numbers would count as varying too, and so would its results.
    """
    if request.info is not None:
        return [request]
    parts = collections.defaultdict[Hashable, dict[int, Leaf]](dict)
    for index, leaf in request.leaves.items():
        values = jax.tree.leaves((leaf.gradient, leaf.param, leaf.state, leaf.numbers))
        parts[frozenset().union(*map(shards.varying_axes, values))][index] = leaf
    return [request._replace(leaves=leaves) for leaves in parts.values()]


def _of_plan(request: Request, plan: Plan) -> Iterator[Call]:
    """Yields one call for all the tables and one for all the dense leaves.

    Leaves that differ in their backend, the dtype of their scalars or their number of slots cannot
    share a call, so there may be more.
    """
    operands, groups = _Operands(request, plan), collections.defaultdict(list)
    for route in plan.routes:
        slots = route.leaf.storage.slot_count(len(route.leaf.state))
        groups[route.by_rows, route.backend, route.dtype, slots].append(route)
    for (by_rows, backend, dtype, slots), routes in groups.items():
        if by_rows:
            yield _of_tables(request, plan, routes, operands)
            continue
        scalars = plan.scalars.matrix(dtype)
        inputs = {r.index: operands.of(r, _sharded_alike(r), scalars) for r in routes}
        leaves = tuple(route.plan for route in routes)
        yield Call(DenseStep(backend, plan.scalars.rule, slots, leaves), scalars, inputs)


Arrays = tuple[jax.Array, jax.Array | None, tuple[Shaped, ...]]  # Gradient, parameter and state.


def _sharded_alike(route: Route) -> Arrays:
    arrays = route.values, route.leaf.param, route.leaf.state
    if (spec := route.common_spec) is None:
        return arrays
    like = next(
        x for x in jax.tree.leaves(arrays) if not isinstance(x, Blank) and shards.axes_of(x)
    )
    return jax.tree.map(
        lambda x: x if isinstance(x, Blank) else shards.resharded(x, spec, like), arrays
    )


def _of_tables(request: Request, plan: Plan, routes: list[Route], operands: "_Operands") -> Call:
    backend, scalars = routes[0].backend, plan.scalars.matrix(routes[0].dtype)
    sparse = present(route.sparse for route in routes)
    sorted_rows = iter(sort(sparse, backend))
    inputs, tables, entries = {}, [], []
    for route in routes:
        leaf, note = route.leaf, route.sparse
        rows = next(sorted_rows) if note else _each_row(leaf.gradient)
        arrays = note.values if note else route.values, leaf.param, leaf.state
        inputs[route.index] = operands.of(route, arrays, scalars, rows.rows)
        first = note.features[0].first if note else 0
        tables.append(Table(jax.typeof(leaf.gradient), rows.weights is not None, first))
        entries += present(rows)
    step = SparseStep(
        *(backend, plan.scalars.rule, len(request.definition.slots)),
        leaves=tuple(route.plan for route in routes),
        tables=tuple(tables),
        every_row=request.definition.rows is Rows.EVERY,
    )
    readers = {id(array): array for note in sparse for array in note.readers}
    return Call(step, scalars, inputs, [*entries, *readers.values()])


def _each_row(gradient: jax.Array) -> SortedRows:
    rows = jnp.arange(len(gradient), dtype=jnp.int32)
    rows = shards.resharded(rows, shards.spec_of(gradient), gradient)
    return SortedRows(rows, rows)


class _Operands:
    """Completes each leaf's `Inputs` with what they share: the skip flag and the noise key."""

    def __init__(self, request: Request, plan: Plan) -> None:
        self._guard, self._gradients = plan.guard, request.gradients
        self._seed, self._step = request.definition.options.seed, request.noise_steps[1]
        self._keys: dict[tuple[Hashable, ...], jax.Array] = {}

    def of(self, route: Route, arrays: Arrays, *others: jax.Array) -> Inputs[Shaped]:
        """The inputs of one leaf.

        `others` are the call's other operands. Inside `shard_map` they may vary along some mesh
        axes, and the inputs are made to vary along those too.
        """
        gradient, param, state = arrays
        skip = self._guard.skip_of(self._gradients.keys[route.index]) if self._guard else None
        factor = None if route.factor is None else route.factor.astype(route.dtype)
        param = param if route.plan.reads_param else None
        inputs = Inputs(gradient, param, None, skip, factor, state)
        if route.plan.storage.noisy:
            axes = shards.varying_axes_of([*flat([inputs]), *others])
            inputs = inputs._replace(key=self._key_along(tuple(axes)))
        return shards.varied_alike(inputs, *others)

    def _key_along(self, axes: tuple[Hashable, ...]) -> jax.Array:
        if axes not in self._keys:
            key = noise_key(self._seed, self._step, axes)
            self._keys[axes] = jnp.stack([key, jnp.zeros_like(key)])
        return self._keys[axes]


def noise_key(seed: Scalar, step: Scalar, axes: Sequence[Hashable]) -> jax.Array:
    """The key of one step's noise.

    Inside `shard_map`, each shard numbers its elements from 0, so with one key all shards would get
    the same noise. The shard's position along `axes` is therefore folded into the key.
    """
    key = fold_in(fold_in(1, 0 if seed is None else seed), step)
    return functools.reduce(fold_in, map(jax.lax.axis_index, axes), key)
