"""Gives the matrices to Muon and the other leaves to AdamW, in the state that Optax has for that."""

import dataclasses

import numpy as np
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves, is_function, is_placeholder
from jaxopt_kernels._common.types import Prefix, Shaped, State, Tree
from jaxopt_kernels._muon import axes
from jaxopt_kernels._muon.optimizer import MatrixOptimizer
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.transformation import Tier


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    muon: MatrixOptimizer
    adam: Definition
    dimension_numbers: Prefix

    def init(self, tier: Tier, params: Tree) -> State:
        tier, leaves = tier.for_muon(parts=2), Leaves(params, "params")
        found = self._axes(leaves)
        first, *rest = self.muon.init(tier, _part(leaves, leaves.values, found, True))
        adam = tier.init(self.adam, _part(leaves, leaves.values, found, False))
        return _joined(first, rest, adam)

    def update(
        self, tier: Tier, gradients: Tree, state: State, params: Tree, /, **_: object
    ) -> tuple[Tree, State]:
        check.state(state, optax.PartitionState, "muon")
        if sorted(state.inner_states) != ["adam", "muon"]:
            raise TypeError("`state` is not a state of muon, whose parts are 'adam' and 'muon'.")
        if params is None:
            raise ValueError("muon needs `params`: call `update(gradients, state, params)`.")
        tier, leaves = tier.for_muon(parts=2), Leaves(gradients, "gradients")
        found, weights = self._axes(leaves), leaves.matching(params, "params")
        muon, adam = self._with_ratios_of(params)
        first, _, *rest = state.inner_states["muon"].inner_state
        pairs = zip(leaves.values, found, strict=True)
        of_muon, (first, *rest) = muon.update(
            tier,
            [entry for gradient, entry in pairs if entry or gradient is None],
            *(_part(leaves, leaves.values, found, True), (first, *rest)),
            _part(leaves, weights, found, True),
        )
        of_adam, adam_state = tier.update(
            adam,
            *(_part(leaves, leaves.values, found, False), state.inner_states["adam"].inner_state),
            _part(leaves, weights, found, False),
        )
        both = (leaves.matching(updates, "updates") for updates in (of_muon, of_adam))
        updates = [x if entry else y for entry, x, y in zip(found, *both, strict=True)]
        return leaves.unflatten(updates), _joined(first, rest, adam_state)

    def _axes(self, leaves: Leaves) -> list[axes.Axes | None]:
        """None for each leaf that is Adam's."""
        if self.dimension_numbers is None:
            return [axes.Axes() if np.ndim(x) == 2 else None for x in leaves.values]
        return axes.of_leaves(leaves, self.dimension_numbers, "muon_weight_dimension_numbers")

    def _with_ratios_of(self, params: Tree) -> tuple[MatrixOptimizer, Definition]:
        """A function for `lr_ratio` is shown all the parameters, and not each part's."""
        if not is_function(ratios := self.adam.options.lr_ratio):
            return self.muon, self.adam
        options = dataclasses.replace(self.adam.options, lr_ratio=ratios(params))
        muon, adam = (
            dataclasses.replace(x, options=options) for x in (self.muon.definition, self.adam)
        )
        return dataclasses.replace(self.muon, definition=muon), adam


def _part(leaves: Leaves, values: list[Shaped], found: list[axes.Axes | None], muon: bool) -> Tree:
    """The tree with a `MaskedNode` for each leaf of the other part. Both keep a leaf that is None."""
    if is_placeholder(leaves.tree):
        return leaves.tree
    return leaves.unflatten(
        [
            value if leaf is None or (entry is not None) == muon else optax.MaskedNode()
            for leaf, value, entry in zip(leaves.values, values, found, strict=True)
        ]
    )


def _joined(first: State, rest: list[State], adam: State) -> State:
    """Optax's chain has a link that scales by shape after the first, with an empty state."""
    muon = first, optax.EmptyState(), *rest
    return optax.PartitionState({"muon": optax.MaskedState(muon), "adam": optax.MaskedState(adam)})
