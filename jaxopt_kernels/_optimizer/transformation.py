"""An optimizer's `init` and `update`. `Tier.update` is the whole way from a gradient to a kernel."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import jax
import optax

from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._optimizer import calls, initial, planning, request, results
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.revision import Revision
from jaxopt_kernels._xla.primitive import is_staged

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


@dataclasses.dataclass(frozen=True)
class Tier:
    """Where a state is kept. This is the device's own memory, and `_offload` has the others."""

    def serving(self, definition: Definition) -> "Tier":
        """The tier for one optimizer inside a `jk.offload`."""
        return self if definition.can_be_offloaded else DEVICE

    def init(self, definition: Definition, params: Tree) -> State:
        return initial.filled(initial.blank_state(definition, params), initial.Blank.array)

    def update(
        self, definition: Definition, gradients: Tree, state: State, params: Tree
    ) -> tuple[Tree, State]:
        asked = request.checked(definition, gradients, state, params)
        plan = planning.plan(asked, definition.rows)
        outputs = calls.run(calls.of(asked, plan))
        return results.noted(asked, outputs)


DEVICE = Tier()

# `jk.offload` cannot pass its tier through an `optax.chain`, so it sets this around the chain.
# Unlike a context variable, it is part of the key under which JAX caches an inner `jit`'s trace.
offered_tier = jax.make_user_context(None)


class Optimizer(Definition):
    def transformation(self) -> Transformation:
        # Plain functions, as in Optax: Flax hashes and compares them.
        def init(params: Tree) -> State:
            with taking_tier(self) as tier:
                return tier.init(self, params)

        def update(
            updates: Tree, state: State, params: Tree = None, **extra_args: object
        ) -> tuple[Tree, State]:
            with taking_tier(self) as tier:

                def step(definition: Definition, params: Tree) -> tuple[Tree, State]:
                    return tier.update(definition, updates, state, params)

                if not any(map(is_staged, jax.tree.leaves(updates))):
                    return step(self, params)
                return Revision(step, self, params, state).first()

        return optax.GradientTransformationExtraArgs(init, update)


@contextlib.contextmanager
def taking_tier(definition: Definition) -> Iterator[Tier]:
    """Withdraws the offer meanwhile, or JAX would compile eager operations for every tier."""
    tier = (offered_tier.value or DEVICE).serving(definition)
    with offered_tier(None):
        yield tier
