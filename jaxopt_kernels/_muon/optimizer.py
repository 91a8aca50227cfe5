"""Muon on the matrices alone: its `init` and `update`, with the state that Optax has for them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.contrib import MuonState

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._muon import coefficients
from jaxopt_kernels._muon.axes import Axes, sides_of
from jaxopt_kernels._muon.forms import Settings
from jaxopt_kernels._muon.matrices import Matrices
from jaxopt_kernels._muon.step import MuonStep
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._optimizer.transformation import Tier
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.dtypes import arithmetic_dtype
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Scalar

# A factor for a matrix's update, from the sizes of its input and its output.
ScaleOf = Callable[[int, int], float]


class Momentum(NamedTuple):
    """The part of `MuonState` that a step changes."""

    count: jax.Array  # type: ignore[assignment]
    mu: Tree


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MatrixOptimizer:
    """Its state is that of the `definition`, but starts with a `MuonState` for the `Momentum`."""

    definition: Definition
    coefficients: coefficients.Coefficients
    steps: Scalar
    nesterov: bool
    adaptive: bool
    preconditioning: str
    ns_dtype: np.dtype | None
    scale_of: ScaleOf

    def init(self, tier: Tier, params: Tree) -> State:
        momentum, *rest = tier.init(self.definition, params)
        return MuonState(*momentum, coefficients.for_state(self.coefficients, self.steps)), *rest

    def update(
        self, tier: Tier, axes: Sequence[Axes | None], gradients: Tree, state: State, params: Tree
    ) -> tuple[Tree, State]:
        """`axes` has an entry for each leaf of the gradients."""
        first, *rest = state
        check.state(first, MuonState, self.definition.name)
        coefficients.check_shape(first.ns_coeffs, "The state's `ns_coeffs`")
        completed = functools.partial(self._completed, axes, jnp.asarray(first.ns_coeffs))
        updates, (momentum, *rest) = tier.update(
            self.definition, gradients, (Momentum(*first[:2]), *rest), params, completed
        )
        return updates, (MuonState(*momentum, first.ns_coeffs), *rest)

    def _completed(
        self, axes: Sequence[Axes | None], table: jax.Array, request: Request, call: Call
    ) -> Call:
        """The call of Muon's own step, from the one that an elementwise rule would have."""
        plain, steps = call.step, len(table) if table.ndim == 2 else self.steps
        assert isinstance(plain, DenseStep)
        is_known = isinstance(steps, int)
        settings = Settings(
            *(self.nesterov, self.adaptive, steps if is_known else None, self.preconditioning),
            has_margin=coefficients.have_margin(self.coefficients) and table.ndim == 1,
            precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        )
        matrices = tuple(
            (plan.about.name, self._matrices(request.gradients, i, request.leaves[i], axes[i]))
            for i, plan in zip(call.inputs, plain.leaves, strict=True)
        )
        template = dataclasses.replace(plain, leaves=())
        step = MuonStep(
            *(plain.backend, plain.rule, plain.slots, plain.leaves, template, settings, matrices)
        )
        extra = [shards.replicated(table), *([] if is_known else [jnp.asarray(steps)])]
        inputs = {i: shards.varied_alike(arrays, *extra) for i, arrays in call.inputs.items()}
        return call._replace(step=step, inputs=inputs, extra=extra)

    def _matrices(self, gradients: Leaves, index: int, leaf: Leaf, axes: Axes | None) -> Matrices:
        shape = leaf.gradient.shape
        sides = sides_of(axes, len(shape), gradients.name(index))
        sizes = [math.prod(shape[axis] for axis in side) for side in sides]
        scale = self.scale_of(*sizes)
        if len(shape) == 2:  # Optax takes the given axes only for the scale.
            sides, sizes = ((0,), (1,)), list(shape)
        short, long = sides if sizes[0] <= sizes[1] else reversed(sides)
        return Matrices(short, long, scale, self._dtype_of_products(leaf, gradients.name(index)))

    def _dtype_of_products(self, leaf: Leaf, name: str) -> np.dtype:
        arrays = jax.tree.leaves((leaf.gradient, leaf.param, leaf.state))
        widest = arithmetic_dtype(x.dtype for x in arrays)
        if widest.kind == "c" and (self.ns_dtype is not None or self.preconditioning == "schatten"):
            raise TypeError(
                f'`ns_dtype` and preconditioning="schatten" are not defined for the complex {name}.'
            )
        if self.ns_dtype is not None:
            return self.ns_dtype
        # Optax multiplies in 16 bits if both the gradient and `mu` have them.
        dtype = leaf.gradient.dtype
        is_narrow = is_16_bit(dtype) and leaf.state[0].dtype == dtype and not leaf.storage.scaled
        return dtype if is_narrow else widest
