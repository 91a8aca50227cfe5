"""The ordinary steps within Muon's: one before the orthogonalisation, one after it, and Adam's."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs, T, flat
from jaxopt_kernels._xla.operation import Lowering, Overwritable
from jaxopt_kernels.reference import rules
from jaxopt_kernels.reference.dtypes import arithmetic_dtype

Arrays = Mapping[int, Inputs[jax.Array]]  # By each leaf's place in the step.
Results = dict[int, Outputs[jax.Array]]
# Takes the scalars, the leaves' inputs and the terms from `mu`. Gives what the weights move along.
DirectionsOf = Callable[[jax.Array, Arrays, Mapping[int, jax.Array]], Mapping[int, jax.Array]]


def _of_momentum(leaf: LeafPlan, inputs: Inputs[T]) -> Inputs[T]:
    return inputs._replace(
        param=None, state=inputs.state[: len(inputs.state) - leaf.storage.master]
    )


def _of_weights(leaf: LeafPlan, inputs: Inputs[T]) -> Inputs[T]:
    """The momentum's key serves here too, since weights and slots use different noise streams."""
    key = inputs.key if leaf.storage.rounding == "stochastic" else None
    master = inputs.state[len(inputs.state) - leaf.storage.master :]
    return inputs._replace(key=key, factor=None, state=master)


class Elementwise:
    def __init__(self, plain: DenseStep, lowering: Lowering | None) -> None:
        """`plain` is a step with Muon's leaves, whose class suits where the state is kept."""
        self._plain, self._lowering = plain, lowering
        self._overwritable = list(plain.inputs(lowering.overwritable[1:])) if lowering else []

    def adam(self, scalars: jax.Array, inputs: Arrays) -> tuple[Results, Sequence[jax.Array]]:
        """Steps Adam's leaves. Returns their outputs, and any vectors of measured norms."""
        leaves = {i: self._plain.leaves[i] for i in inputs}
        step = dataclasses.replace(self._plain, rule=rules.Adam, slots=2)
        return self._run(step, leaves, scalars, inputs, lambda _, operands: operands)

    def around(
        self, directions_of: DirectionsOf, scalars: jax.Array, inputs: Arrays
    ) -> tuple[Results, Sequence[jax.Array]]:
        """Steps matrices: the momentum, `directions_of`, then the weights. Returns as `adam`."""
        factor, rule = rules.Muon.of(scalars.T)
        momentum = jnp.stack([factor * rule.one_minus_beta, *rule.momentum], 1)
        outputs = self._momentum(momentum, inputs)
        terms = {i: new.update for i, new in outputs.items() if new.update is not None}
        if not terms:
            return outputs, ()
        moved = {i: inputs[i] for i in terms}
        directions = directions_of(scalars, moved, terms)
        weights = jnp.stack([jnp.ones_like(factor), *rule.weights], 1)
        stepped, norms = self._weights(weights, moved, directions)
        for i, new in stepped.items():
            outputs[i] = new._replace(state=outputs[i].state + new.state)
        return outputs, norms

    def _momentum(self, scalars: jax.Array, inputs: Arrays) -> Results:
        """Advances `mu`. Each leaf's `update` is the term that `mu` adds to its matrices.

        The update is None if the program uses nothing of that leaf but the new `mu`.
        """
        leaves = {}
        for i, arrays in inputs.items():
            leaf = self._plain.leaves[i]
            results = leaf.writes_param, leaf.update_dtype is not None, leaf.storage.master
            dtype = arithmetic_dtype(x.dtype for x in (scalars, *flat([arrays])))
            leaves[i] = leaf._replace(
                storage=leaf.storage._replace(master=False),
                rule_needs_param=False,
                writes_param=False,
                update_dtype=dtype if any((*results, *self._plain.measures)) else None,
                windows=leaf.windows[:2],
            )
        step = dataclasses.replace(self._plain, rule=rules.Momentum, measures=(False, False))
        operands = {i: _of_momentum(self._plain.leaves[i], x) for i, x in inputs.items()}
        # The kernel must not overwrite the gradient, since Nesterov's term still needs it.
        return self._run(step, leaves, scalars, operands, _of_momentum, Overwritable.NO)[0]

    def _weights(
        self, scalars: jax.Array, inputs: Arrays, directions: Mapping[int, jax.Array]
    ) -> tuple[Results, Sequence[jax.Array]]:
        plain = self._plain
        leaves = {
            i: leaf._replace(
                storage=leaf.storage._replace(scaled=False), has_factor=False, windows=()
            )
            for i, leaf in ((i, plain.leaves[i]) for i in inputs)
        }
        step = dataclasses.replace(plain, rule=rules.Average, slots=0)
        if not any(leaf.storage.master for leaf in leaves.values()):  # There is no state to reach.
            step = DenseStep(plain.backend, rules.Average, 0, (), measures=plain.measures)
        arrays = {
            i: _of_weights(plain.leaves[i], x._replace(gradient=directions[i]))
            for i, x in inputs.items()
        }
        return self._run(step, leaves, scalars, arrays, _of_weights, Overwritable.YES)

    def _run(
        self,
        step: DenseStep,
        leaves: Mapping[int, LeafPlan],
        scalars: jax.Array,
        inputs: Arrays,
        chosen: Callable[[LeafPlan, Inputs[Overwritable]], Inputs[Overwritable]],
        gradient: Overwritable | None = None,
    ) -> tuple[Results, Sequence[jax.Array]]:
        """Runs `step` on these leaves, as a kernel or as the reference.

        `chosen` picks this step's operands from all of a leaf's, in order to look up which may be
        overwritten. If `gradient` is given, it says instead whether the gradient may be.
        """
        # Muon's rounds already order the leaves, so the inner step needs no turns.
        plans = tuple(leaf._replace(turn=0, awaits=(), slots=None) for leaf in leaves.values())
        step, operands = dataclasses.replace(step, leaves=plans), flat(inputs.values())
        if self._lowering is None:
            results = step.reference(scalars, *operands)
        else:
            given = (chosen(self._plain.leaves[i], self._overwritable[i]) for i in leaves)
            overwritable = flat(
                x if gradient is None else x._replace(gradient=gradient) for x in given
            )
            lowering = dataclasses.replace(
                self._lowering, overwritable=(Overwritable.NO, *overwritable)
            )
            results = step.kernel(lowering, scalars, *operands)
        norms = results[len(results) - sum(step.measures) :]
        return dict(zip(leaves, step.outputs(results), strict=True)), norms
