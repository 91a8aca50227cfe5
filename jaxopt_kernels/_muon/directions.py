"""From the momentum of a round's leaves to the directions in which their weights move."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense.step import LeafPlan, row_of
from jaxopt_kernels._muon import forms, rounds
from jaxopt_kernels._muon.elementwise import Arrays
from jaxopt_kernels._muon.exchange import Exchange, Stacks
from jaxopt_kernels._muon.matrices import Kind, Matrices, Stack
from jaxopt_kernels.reference import rules

ByLeaf = Mapping[int, jax.Array]
Members = Mapping[int, Stack]  # The leaves whose matrices share a stack.

_FEWEST_LEAVES_TO_SHARE_A_LOOP = 16


@dataclasses.dataclass(frozen=True)
class Directions:
    settings: forms.Settings
    leaves: Sequence[LeafPlan]
    matrices: Mapping[int, Matrices]
    mesh: Mapping[str, int]  # The axes' sizes, or nothing on one device.
    coefficients: jax.Array
    traced_steps: jax.Array | None = None

    def of(self, scalars: jax.Array, inputs: Arrays, terms: ByLeaf) -> ByLeaf:
        """Computes each leaf's direction. `terms` has the part of its matrices that `mu` gives."""
        kinds = collections.defaultdict[Kind, dict[int, Stack]](dict)
        for i, term in terms.items():
            stack = self.matrices[i].stack(term.shape)
            kinds[stack.kind][i] = stack
        compute = functools.partial(self._stacks, scalars, inputs, terms, list(kinds.values()))
        if skips := [x.skip for x in inputs.values() if x.skip is not None]:
            # The branches give stacks, since XLA would copy equal zeros for each leaf.
            def zeros() -> list[jax.Array]:
                stacks = ([self.matrices[i].stacked(terms[i]) for i in x] for x in kinds.values())
                return [jnp.zeros_like(jnp.concatenate(x)) for x in stacks]

            results = jax.lax.cond(jnp.stack(skips).all(), zeros, compute)
        else:
            results = compute()
        return {
            i: self.matrices[i].unstacked(part, terms[i].shape)
            for result, members in zip(results, kinds.values(), strict=True)
            for i, part in self._by_leaf(result, members).items()
        }

    def _by_leaf(self, stack: jax.Array, members: Members) -> ByLeaf:
        counts = [x.count for x in members.values()]
        if self.settings.platform != "cpu" or len(counts) < _FEWEST_LEAVES_TO_SHARE_A_LOOP:
            return dict(zip(members, jax.lax.split(stack, counts), strict=True))
        # XLA compiles a separate loop for each slice, unless the slices differ only in their
        # operands. It would build a scalar start index into the loop's code. A start in a vector
        # behind a barrier stays an operand, so the slices can share one loop.
        starts = itertools.accumulate(counts[:-1], initial=0)
        hidden = jax.lax.optimization_barrier([np.array([x, -1], np.int32) for x in starts])
        return {
            i: jax.lax.dynamic_slice_in_dim(stack, start[0], count, allow_negative_indices=False)
            for i, start, count in zip(members, hidden, counts, strict=True)
        }

    def _stacks(
        self, scalars: jax.Array, inputs: Arrays, terms: ByLeaf, kinds: Sequence[Members]
    ) -> list[jax.Array]:
        rows = {row: row_of(scalars, row) for row in {self.leaves[i].row for i in terms}}

        def matrices_of(i: int) -> jax.Array:
            (factor, rule), total = rules.Muon.of(rows[self.leaves[i].row]), terms[i]
            if self.settings.nesterov:
                gradient, more = inputs[i].gradient.astype(total.dtype), inputs[i].factor
                total += rule.gradient_weight * (
                    (factor if more is None else factor * more) * gradient
                )
            return self.matrices[i].stacked(total)

        # All leaves have the same `eps` and `scale`, and all of a round the same mesh axes.
        (_, rule), firsts = rules.Muon.of(rows[min(rows)]), [x[min(x)] for x in kinds]
        given = [jnp.concatenate(list(map(matrices_of, members))) for members in kinds]
        by_kind = dict(zip((first.kind for first in firsts), given, strict=True))
        found = self._orthogonalized(by_kind, firsts[0], rule.eps)
        results = [found[first.kind] for first in firsts]
        scale_of = functools.cache(lambda view: rule.scale * view.scale(self.settings.scaling))
        scales = {i: scale_of(self.matrices[i]) for i in terms}
        if self.settings.adaptive:
            duals = {
                i: part.sum()
                for x, y, members in zip(given, results, kinds, strict=True)
                for i, part in self._by_leaf((x.conj() * y).sum((1, 2)), members).items()
            }
            duals = jax.lax.psum(duals, firsts[0].piece_axes + firsts[0].stack_axes)
            scales = {i: scale * duals[i] for i, scale in scales.items()}
        return [
            result
            * jnp.concatenate([jnp.full((x.count, 1, 1), scales[i]) for i, x in members.items()])
            for result, members in zip(results, kinds, strict=True)
        ]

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
