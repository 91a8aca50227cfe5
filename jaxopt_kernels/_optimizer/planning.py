"""Stage 2 of an update: decides for each leaf what runs it, and what that reads and writes."""

import collections
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._dense.dense_step import obstacle_to_splitting
from jaxopt_kernels._dense.step import LeafPlan
from jaxopt_kernels._optimizer.definition import Rows
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._optimizer.scalars import Scalars
from jaxopt_kernels._tables.sparse_gradient import CAUSES_OF_DENSE_GRADIENTS, DenseGradientWarning
from jaxopt_kernels._xla import guards, native, notes, primitive, shards, windows
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels._xla.records import About
from jaxopt_kernels.reference.blocks import has_each_element
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.tape import Tape


class Route(NamedTuple):
    """How one leaf is stepped."""

    index: int  # type: ignore[assignment]
    leaf: Leaf
    values: jax.Array  # The gradient, without any factor that the kernel applies itself.
    factor: jax.Array | None  # That factor, if it is not in the scalars.
    sparse: notes.Sparse | None  # The rows of which `values` consists, if it is known to be sparse.
    by_rows: bool
    common_spec: shards.Spec | None  # The sharding to bring its arrays to, if they differ.
    backend: Backend
    dtype: np.dtype  # Of its scalars.
    plan: LeafPlan


class Plan(NamedTuple):
    scalars: Scalars
    # An empty leaf has no route, because one among a call's operands would make XLA copy the
    # others.
    routes: list[Route]
    guard: guards.Guard | None


def plan(request: Request, rows: Rows, guard: guards.Guard | None) -> Plan:
    definition = request.definition
    products = [notes.as_product(leaf.gradient, leaf.backend) for leaf in request.leaves.values()]
    apart = _factors_of_one_leaf([product.factor for product in products])
    scalars = Scalars(
        request, [x.factor if y is None else 1.0 for x, y in zip(products, apart, strict=True)]
    )
    shared = About(to_kernel=scalars.no_kernel, to_precision=_obstacle_to_precision(request))
    routes = [
        _route(request, index, product.values, factor, row, tape, rows, shared, guard)
        for index, product, factor, row, tape in zip(
            request.leaves, products, apart, scalars.rows, scalars.tapes, strict=True
        )
        if request.leaves[index].gradient.size != 0
    ]
    dense = [route.index for route in routes if route.plan.about.to_sparsity]
    if names := ", ".join(map(request.gradients.name, dense)):
        problem = (
            f"the gradient of {names} is dense, so every row is read. {CAUSES_OF_DENSE_GRADIENTS}"
        )
        require_reference(definition.options.backend, problem)
        if native.takes_shortcuts(definition.options.backend):
            message = f"The result is the same, but {problem}."
            warnings.warn(message, DenseGradientWarning, stacklevel=2)
    return Plan(scalars, routes, guard)


def _factors_of_one_leaf(factors: Sequence[Scalar]) -> list[jax.Array | None]:
    """For each leaf: its factor if that must stay out of the matrix of scalars, or else None.

    A traced factor that belongs to one leaf alone, as with `clip_by_shares`, may be known only once
    that leaf's gradient is. In the matrix, it would make every other leaf wait for that gradient.
    """
    uses = collections.Counter(map(id, factors))
    return [x if primitive.is_staged(x) and uses[id(x)] == 1 < len(uses) else None for x in factors]


def _route(
    request: Request,
    index: int,
    values: jax.Array,
    factor: jax.Array | None,
    row: int,
    tape: Tape | None,
    rows: Rows,
    shared: About,
    guard: guards.Guard | None,
) -> Route:
    """Plans the step of one leaf. `shared` holds the obstacles that apply to all leaves alike."""
    leaf, no_kernel = request.leaves[index], shared.to_kernel
    sparse = notes.read(values, notes.Sparse) if native.takes_shortcuts(leaf.backend) else None
    common_spec = _common_spec(leaf)
    floats = [x for x in leaf.state if x.dtype.kind not in "iu"]
    arrays = present((leaf.gradient, sparse.values if sparse else None, leaf.param, *floats))
    dtypes = {x.dtype for x in arrays}

    backend, to_kernel = leaf.backend, None
    obstacle = _obstacle(leaf, dtypes, common_spec)
    if backend != "reference" and (no_kernel or obstacle):
        require_reference(backend, no_kernel or f"{request.gradients.name(index)} {obstacle}")
        backend, to_kernel = "reference", no_kernel or f"the leaf {obstacle}"
    to_sparsity = None
    if request.definition.is_sparse and sparse is None:
        to_sparsity = f"every row is read; mend whichever applies. {CAUSES_OF_DENSE_GRADIENTS}"

    # A hyperparameter's dtype can make Optax's update wider than the dtype that the step computes
    # in. The step then writes the update in the narrower dtype, and results.py widens it
    # afterwards.
    widest = arithmetic_dtype(dtypes)
    plan = LeafPlan(
        row=row,
        storage=leaf.storage,
        rule_needs_param=leaf.rule_reads_param or leaf.is_whole_step,
        writes_param=primitive.is_staged(leaf.param),
        update_dtype=leaf.update_dtype if leaf.update_dtype.itemsize <= widest.itemsize else widest,
        guarded=guard is not None,
        has_factor=factor is not None,
        is_whole_step=leaf.is_whole_step,
        about=leaf.about._replace(
            wrappers=guard.wrappers if guard else (),
            name=request.gradients.short_names[index],
            to_kernel=to_kernel,
            to_fusion=_obstacle_to_one_pass(leaf),
            to_sparsity=to_sparsity,
            to_precision=shared.to_precision,
        ),
        tape=tape,
    )
    by_rows = sparse is not None if rows is Rows.IF_SPARSE else rows is not Rows.DENSE
    return Route(
        index, leaf, values, factor, sparse, by_rows, common_spec, backend, real_dtype(widest), plan
    )


def _whole_arrays(leaf: Leaf) -> list[jax.Array]:
    return [
        x
        for x in present((leaf.gradient, leaf.param, *leaf.state))
        if has_each_element(x, leaf.gradient) and not isinstance(x, Blank)
    ]


def _common_spec(leaf: Leaf) -> shards.Spec | None:
    """The spec to which the leaf's arrays must be resharded, or None if they are sharded alike.

    An axis is split if any of the arrays splits it. Where the arrays disagree, the state's spec
    wins, so that the state stays where it is.
    """
    arrays = [
        x for x in present((leaf.gradient, leaf.param, *leaf.state)) if not isinstance(x, Blank)
    ]
    like = jax.typeof(leaf.gradient)
    if not any(map(shards.axes_of, arrays)):
        return None
    misplaced = [x for x in arrays if not windows.is_placed_for(like, jax.typeof(x))]
    if not misplaced:
        return None
    # Packed codes may be split by rows alone, because their words do not divide as the columns do.
    # If they lie where `init` would put them for this gradient, they say nothing new about the
    # leaf's sharding, and are left out.
    whole = [
        x for x in _whole_arrays(leaf) if x.shape == like.shape or any(x is y for y in misplaced)
    ]
    specs = [shards.spec_of(x) for x in reversed(whole)]
    common = list(specs[0])
    for spec in specs[1:]:
        for axis, names in enumerate(spec):
            if not common[axis] and set(names).isdisjoint(sum(common, ())):
                common[axis] = names
    return tuple(common)


def _obstacle(leaf: Leaf, dtypes: set[np.dtype], common_spec: shards.Spec | None) -> str | None:
    """Why no platform can run a kernel on the leaf, and what to do about it; or None."""
    if others := dtypes - KERNEL_DTYPES:
        return f"is {others.pop()}, which has no kernel; use float32, bfloat16 or float16"
    gradient_type = jax.typeof(leaf.gradient)
    if common_spec is not None:
        mesh = shards.explicit_mesh(
            jax.typeof(x)
            for x in jax.tree.leaves((leaf.gradient, leaf.param, leaf.state))
            if not isinstance(x, Blank)
        )
        gradient_type = shards.split_as(gradient_type, common_spec, mesh)
    return obstacle_to_splitting(gradient_type, leaf.storage)


def _obstacle_to_precision(request: Request) -> str | None:
    options, leaves = request.definition.options, request.leaves.values()
    params = present(leaf.param for leaf in leaves)
    slots = [array for leaf in leaves for array in leaf.state if not leaf.storage.scaled]
    for keyword, is_given, arrays in (
        ("master_weights", options.master_weights, params),
        ("rounding", options.rounding != "nearest", params + slots),
    ):
        if is_given and not any(is_16_bit(array.dtype) for array in arrays):
            return (
                f"`{keyword}` does nothing, since the optimizer gets no 16-bit parameter; drop the "
                "keyword, or whatever widens the parameters first, as `optax.flatten` does"
            )
    return None


def _obstacle_to_one_pass(leaf: Leaf) -> str | None:
    if leaf.param is None:
        return (
            "`update` got no `params`, and the sums with its updates did not show them; pass them"
        )
    if primitive.is_staged(leaf.param):
        return None
    return (
        "the step is not jitted, or the parameters are constants of the step or are under `grad`, so "
        "the updates are added in a second pass; jit the step, and pass the parameters as arguments"
    )
