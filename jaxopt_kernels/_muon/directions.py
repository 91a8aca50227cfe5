"""From the momentum of a round's leaves to the directions in which their weights move."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense.step import Inputs, LeafPlan, row_of
from jaxopt_kernels._muon import forms, rounds
from jaxopt_kernels._muon.exchange import Exchange, Stacks
from jaxopt_kernels._muon.matrices import Kind, Matrices, Stack
from jaxopt_kernels.reference import rules

ByLeaf = Mapping[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Directions:
    settings: forms.Settings
    leaves: Sequence[LeafPlan]
    matrices: Mapping[int, Matrices]
    mesh: Mapping[str, int]  # The axes' sizes, or nothing on one device.
    coefficients: jax.Array
    traced_steps: jax.Array | None = None

    def of(
        self, scalars: jax.Array, inputs: Mapping[int, Inputs[jax.Array]], terms: ByLeaf
    ) -> ByLeaf:
        """`terms` has the part of each matrix that comes from `mu`."""
        compute = functools.partial(self._of, scalars, {i: x.gradient for i, x in inputs.items()})
        skips = [x.skip for x in inputs.values() if x.skip is not None]
        if not skips:
            return compute(terms)
        zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        return jax.lax.cond(jnp.stack(skips).all(), zeros, compute, terms)

    def _of(self, scalars: jax.Array, gradients: ByLeaf, terms: ByLeaf) -> ByLeaf:
        rows = {row: row_of(scalars, row) for row in {self.leaves[i].row for i in terms}}
        sums, kinds = dict(terms), collections.defaultdict(list)
        for i, term in terms.items():
            factor, rule = rules.Muon.of(rows[self.leaves[i].row])
            if self.settings.nesterov:
                sums[i] = term + rule.gradient_weight * (factor * gradients[i].astype(term.dtype))
            stack = self.matrices[i].stack(term.shape)
            kinds[stack.kind].append((i, stack.count))
        stacks = {
            kind: jnp.concatenate([self.matrices[i].stacked(sums[i]) for i, _ in members])
            for kind, members in kinds.items()
        }
        # All leaves have the same `eps` and `scale`, and all of a round the same mesh axes.
        results, directions = self._orthogonalized(stacks, stack, rule.eps), {}
        for kind, members in kinds.items():
            parts = jax.lax.split(results[kind], [count for _, count in members])
            for (i, _), part in zip(members, parts, strict=True):
                directions[i] = self.matrices[i].unstacked(part, sums[i].shape)
        scales = {i: rule.scale * self.matrices[i].scale for i in terms}
        if self.settings.adaptive:
            duals = jnp.stack([(sums[i].conj() * directions[i]).sum() for i in terms])
            duals = jax.lax.psum(duals, stack.piece_axes + stack.stack_axes)
            scales = {i: scales[i] * dual for i, dual in zip(terms, duals, strict=True)}
        return {i: scales[i] * directions[i] for i in terms}

    def _orthogonalized(self, stacks: Stacks, like: Stack, eps: jax.Array) -> Stacks:
        def work(matrices: jax.Array, dtype: np.dtype) -> jax.Array:
            arrays = matrices, self.coefficients, eps, self.traced_steps
            return forms.orthogonalized(self.settings, dtype, *arrays)

        def cost(kind: Kind) -> int:
            return forms.cost(*kind.whole_shape(self.mesh))

        if (owners := like.owners(self.mesh)) == 1:
            return {kind: work(stack, kind.dtype) for kind, stack in stacks.items()}
        hands = rounds.dealt({kind: len(stack) for kind, stack in stacks.items()}, owners, cost)
        exchange = Exchange(self.mesh, like.piece_axes, like.copy_axes(self.mesh), hands)
        return exchange.run(work, stacks)
