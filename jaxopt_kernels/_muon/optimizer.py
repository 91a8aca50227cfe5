"""Muon's `init` and `update`, with or without the part that gives the other leaves to AdamW.

Both parts' leaves are stepped by one operation. With one for each, XLA would run the whole backward
pass for AdamW's biases first, and so keep every matrix's gradient alive.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonState

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import ends_in_precision
from jaxopt_kernels._common.trees import Leaves, is_function, is_placeholder
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._muon import coefficients
from jaxopt_kernels._muon.axes import Axes, sides_of
from jaxopt_kernels._muon.forms import Scaling, Settings
from jaxopt_kernels._muon.matrices import Matrices
from jaxopt_kernels._muon.step import MuonStep
from jaxopt_kernels._offload.disk import Disk
from jaxopt_kernels._optimizer import initial
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._optimizer.transformation import (
    PendingUpdate,
    Tier,
    calls_for,
    results_of,
)
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.dtypes import arithmetic_dtype
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Scalar

Choice = Sequence[Axes | None]  # For each leaf: the axes of its matrices, or None if it is Adam's.


class Momentum(NamedTuple):
    """The part of `MuonState` that a step changes."""

    count: jax.Array  # type: ignore[assignment]
    mu: Tree


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Muon:
    """Muon's `init` and `update`, on a list of states with one for each definition.

    The first state begins with Optax's `MuonState`, where its definition names `Momentum`.
    """

    definitions: tuple[Definition, ...]  # For the matrices, and then perhaps for the rest.
    coefficients: coefficients.Coefficients
    steps: Scalar
    nesterov: bool
    adaptive: bool
    preconditioning: str
    ns_dtype: np.dtype | None
    scaling: Scaling

    def init(self, tier: Tier, params: Leaves, choice: Choice) -> list[State]:
        _check_tier(tier)
        parts = _parts(params, choice, optax.MaskedNode())
        blanks = list(map(initial.blank_state, self.definitions, parts))
        if ends_in_precision(blanks[0]):
            scales = {str(i): blank[-1].scales for i, blank in enumerate(blanks)}
            together = [blank[:-1] for blank in blanks], blanks[0][-1]._replace(scales=scales)
            initial.checked_size(self.definitions[0].options, together)
        (momentum, *rest), *others = (initial.filled(blank, tier.made) for blank in blanks)
        table = coefficients.for_state(self.coefficients, self.steps)
        return [(MuonState(*momentum, table), *rest), *others]

    def update(
        self, tier: Tier, gradients: Leaves, choice: Choice, states: Sequence[State], params: Tree
    ) -> tuple[Tree, list[State]]:
        _check_tier(tier)
        (first, *rest), *others = states
        check.state(first, MuonState, self.definitions[0].name)
        coefficients.check_shape(first.ns_coeffs, "The state's `ns_coeffs`")
        coefficients.warn_if_replaced(self.coefficients, self.steps, np.shape(first.ns_coeffs))
        # Each part sees None for the other part's gradients, and skips those leaves. So a leaf has
        # the same index in both parts.
        parts = [
            PendingUpdate(tier, definition, part, state, params)
            for definition, part, state in zip(
                self._with_mask_of(next(_parts(gradients, choice, optax.MaskedNode()))),
                _parts(gradients, choice, None),
                [(Momentum(*first[:2]), *rest), *others],
                strict=False,
            )
        ]
        leaves = {i: leaf for part in parts for i, leaf in part.request.leaves.items()}
        request = parts[0].request._replace(gradients=gradients, leaves=leaves)
        of_matrices = list(calls_for(parts[0].request, parts[0].access))
        of_others = [call for part in parts[1:] for call in calls_for(part.request, part.access)]
        table = jnp.asarray(first.ns_coeffs)
        calls = [self._completed(call, request, choice, table) for call in of_matrices]
        results = results_of(request, parts[0].access, _joined(calls, of_others))
        (updates, (momentum, *rest)), *finished = (part.finished(*results) for part in parts)
        return updates, [(MuonState(*momentum, first.ns_coeffs), *rest), *(x for _, x in finished)]

    def _with_mask_of(self, matrices: Tree) -> tuple[Definition, ...]:
        """Calls a decay mask that is a function. As in Optax, it sees Adam's leaves masked."""
        first, *others = self.definitions
        if first.decay and is_function(first.decay.mask):
            mask = first.decay.mask(matrices)
            first = dataclasses.replace(first, decay=first.decay._replace(mask=mask))
        return first, *others

    def _completed(self, call: Call, request: Request, choice: Choice, table: jax.Array) -> Call:
        """Turns a call that was planned as an ordinary dense step into a call of `MuonStep`."""
        plain, steps = call.step, len(table) if table.ndim == 2 else self.steps
        assert isinstance(plain, DenseStep)
        is_known = isinstance(steps, int)
        settings = Settings(
            *(
                self.nesterov,
                self.adaptive,
                self.scaling,
                steps if is_known else None,
                self.preconditioning,
            ),
            has_margin=coefficients.have_margin(self.coefficients) and table.ndim == 1,
            precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        )
        matrices = tuple(
            (plan.about.name, self._matrices(request.gradients, i, request.leaves[i], choice[i]))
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
        assert axes is not None
        sides = sides_of(axes, len(shape), gradients.name(index))
        inputs, outputs = sizes = [math.prod(shape[axis] for axis in side) for side in sides]
        if len(shape) == 2:  # Optax takes the given axes only for the scale.
            sides, sizes = ((0,), (1,)), list(shape)
        short, long = sides if sizes[0] <= sizes[1] else reversed(sides)
        dtype = self._dtype_of_products(leaf, gradients.name(index))
        return Matrices(short, long, inputs, outputs, dtype)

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


def _check_tier(tier: Tier) -> None:
    if isinstance(tier, Disk):
        raise ValueError(
            "Muon's state cannot be kept on disk, since its step needs each matrix whole. Leave out "
            '`directory` to keep it in host memory, or shrink it with `state_dtype="int8"`.'
        )


def _parts(leaves: Leaves, choice: Choice, absent: object) -> Iterator[Tree]:
    """Yields the tree of the matrices, then the tree of the other leaves.

    Each has `absent` in place of the other's leaves. A leaf that is None stays None in both.
    """
    for of_matrices in (True, False):
        values = (
            value if value is None or (axes is not None) == of_matrices else absent
            for value, axes in zip(leaves.values, choice, strict=True)
        )
        yield leaves.tree if is_placeholder(leaves.tree) else leaves.unflatten(list(values))


def _joined(of_matrices: Sequence[Call], of_others: Sequence[Call]) -> list[Call]:
    """Merges each of Adam's calls into Muon's call with the same backend and dtype, if any."""
    calls, alone = {(call.step.backend, call.scalars.dtype): call for call in of_matrices}, []
    for other in of_others:
        if (call := calls.get(key := (other.step.backend, other.scalars.dtype))) is None:
            alone.append(other)
            continue
        rows, columns = call.scalars.shape
        leaves = (
            leaf._replace(
                row=rows + leaf.row, slots=other.step.slots, about=leaf.about._replace(rule="adam")
            )
            for leaf in other.step.leaves
        )
        padded = jnp.pad(call.scalars, ((0, 0), (0, other.scalars.shape[1] - columns)))
        calls[key] = call._replace(
            step=dataclasses.replace(call.step, leaves=(*call.step.leaves, *leaves)),
            scalars=jnp.vstack([padded, other.scalars]),
            inputs=call.inputs | other.inputs,
        )
    return [*calls.values(), *alone]
