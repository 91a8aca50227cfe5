"""Steps a list of leaves with one rule: groups them, runs each group, and notes the updates."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla import notes, primitive
from jaxopt_kernels._xla.dense_step import DenseStep, Inputs, LeafPlan, flat
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype
from jaxopt_kernels.reference.rules import Rule, Scalar

# Makes the rule from the leaves' learning-rate ratios and whether each is decayed (1 or 0).
RuleFactory = Callable[[Scalar, Scalar], Rule]


@dataclasses.dataclass
class Leaf:
    name: Callable[[], str]
    gradient: jax.Array
    param: jax.Array | None
    state: tuple[jax.Array, ...]
    update_dtype: np.dtype
    rule_needs_param: bool
    lr_ratio: Scalar
    decayed: bool

    @property
    def dtypes(self) -> set[np.dtype]:
        return {x.dtype for x in (self.gradient, self.param, *self.state) if x is not None}


Stepped = tuple[jax.Array, tuple[jax.Array, ...]]


def step_leaves(leaves: Sequence[Leaf], make_rule: RuleFactory, backend: Backend) -> list[Stepped]:
    """Each leaf's update and new state."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[_backend_of(leaf, backend), real_dtype(arithmetic_dtype(leaf.dtypes))].append(index)
    stepped: dict[int, Stepped] = {}
    for (group_backend, dtype), indices in groups.items():
        results = _step_group([leaves[i] for i in indices], make_rule, group_backend, dtype)
        stepped.update(zip(indices, results, strict=True))
    return [stepped[index] for index in range(len(leaves))]


def _backend_of(leaf: Leaf, backend: Backend) -> Backend:
    if leaf.gradient.size == 0:
        return "reference"  # There is nothing to do, and in a call it would cause copies.
    if others := leaf.dtypes - KERNEL_DTYPES:
        require_reference(backend, f"{leaf.name()} is {others.pop()}, which has no kernel")
        return "reference"
    return backend


def _step_group(
    leaves: list[Leaf], make_rule: RuleFactory, backend: Backend, dtype: np.dtype
) -> list[Stepped]:
    rows = _Rows()
    plans, inputs = [], []
    for leaf in leaves:
        scaled = notes.read(leaf.gradient, notes.Scaled)
        gradient, factor = (scaled.values, scaled.factor) if scaled else (leaf.gradient, 1.0)
        # A hyperparameter can make Optax's update wider than the arithmetic.
        fits = leaf.update_dtype.itemsize <= arithmetic_dtype(leaf.dtypes).itemsize
        plan = LeafPlan(
            row=rows.index(factor, leaf.lr_ratio, float(leaf.decayed)),
            rule_needs_param=leaf.rule_needs_param,
            writes_param=primitive.is_jit_tracer(leaf.param),
            update_dtype=leaf.update_dtype if fits else arithmetic_dtype(leaf.dtypes),
        )
        plans.append(plan)
        inputs.append(Inputs(gradient, leaf.param if plan.reads_param else None, leaf.state))

    factors, lr_ratios, decayed = rows.columns()
    rule = make_rule(lr_ratios, decayed)
    table = _table((factors, *rule), len(rows), dtype)
    step = DenseStep(backend, type(rule), len(leaves[0].state), tuple(plans))
    operands = [x for leaf in inputs for x in primitive.vary_alike(flat([leaf]), table)]
    results = step.outputs(primitive.run(step, table, *operands))

    stepped = []
    for leaf, (new_param, update, state) in zip(leaves, results, strict=True):
        assert update is not None
        if update.dtype != leaf.update_dtype:
            update = update.astype(leaf.update_dtype)
        if leaf.param is not None and new_param is not None:
            notes.attach(update, notes.Applied(leaf.param, new_param))
        stepped.append((update, state))
    return stepped


class _Rows:
    """The distinct tuples of per-leaf scalars. Most steps have one or two."""

    def __init__(self) -> None:
        self._indices: dict[Hashable, int] = {}
        self._rows: list[tuple[Scalar, ...]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def index(self, *row: Scalar) -> int:
        key = tuple(x if isinstance(x, float) else (id(x),) for x in row)
        if key not in self._indices:
            self._indices[key] = len(self._rows)
            self._rows.append(row)
        return self._indices[key]

    def columns(self) -> list[Any]:
        """Each column, as a vector or as the one scalar that all rows share."""
        return [self._column(values) for values in zip(*self._rows, strict=True)]

    @staticmethod
    def _column(values: tuple[Scalar, ...]) -> Any:
        if all(isinstance(x, float) for x in values):
            return values[0] if len(set(values)) == 1 else np.array(values)
        return values[0] if all(x is values[0] for x in values) else jnp.stack(values)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _table(columns: tuple[Any, ...], rows: int, dtype: np.dtype) -> jax.Array:
    return jnp.stack([jnp.broadcast_to(jnp.astype(x, dtype), (rows,)) for x in columns], axis=1)
