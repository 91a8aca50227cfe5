"""An optimizer's `init` and `update`. `stepped` is the whole way from a request to a kernel."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common import boxes
from jaxopt_kernels._common.trees import Leaves, dereferenced
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._dense.step import Outputs
from jaxopt_kernels._optimizer import calls, eager, initial, planning, request
from jaxopt_kernels._optimizer.definition import Definition, Rows
from jaxopt_kernels._optimizer.revision import Revision
from jaxopt_kernels._optimizer.state import UnpackedState
from jaxopt_kernels._xla import guards, native

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Access:
    """How one update reaches its state. This is a state on the device: `_offload` has the others."""

    is_offloaded = False

    def __init__(self, state: State) -> None:
        self.state = state  # As an optimizer's own, but with a `Blank` for each array in a file.

    def moved(self, call: calls.Call) -> Iterable[calls.Call]:
        """The calls that do this one's work where the state is."""
        return [call]

    def closed(self, state: State, shared: Sequence[jax.Array]) -> State:
        """What `update` returns for a new `self.state`, and for the calls' new `shared` arrays."""
        return state


Stepped: TypeAlias = tuple[dict[int, Outputs[Shaped]], list[jax.Array]]


def stepped(asked: request.Request, access: Access) -> Stepped:
    """Each leaf's outputs, and the arrays for `access.closed`."""
    return results_of(asked, access, calls_for(asked, access))


def _guard_for(asked: request.Request, access: Access) -> guards.Guard | None:
    options = asked.definition.options
    obeys = access.is_offloaded or options.whole_steps or native.takes_shortcuts(options.backend)
    return guards.current() if obeys else None


def calls_for(asked: request.Request, access: Access) -> Iterable[calls.Call]:
    rows = Rows.DENSE if access.is_offloaded else asked.definition.rows
    plan = planning.plan(asked, rows, _guard_for(asked, access))
    return (part for call in calls.of(asked, plan) for part in access.moved(call))


def results_of(asked: request.Request, access: Access, planned: Iterable[calls.Call]) -> Stepped:
    guard = _guard_for(asked, access)
    outcomes = [Revision(asked, call, guard).outcome for call in planned]
    outputs = {i: new for outcome in outcomes for i, new in outcome.leaves.items()}
    eager.check_weights(asked, outputs, access.is_offloaded)
    for index, leaf in asked.leaves.items():
        # An empty leaf was in no call, and a state in files is no result of one.
        new = outputs.get(index) or Outputs(None, jnp.zeros_like(leaf.gradient), ())
        outputs[index] = new._replace(state=new.state or leaf.state)
    return outputs, [array for outcome in outcomes for array in outcome.shared]


@dataclasses.dataclass(frozen=True)
class Tier:
    """Where a state is kept. This is the device's own memory, and `_offload` has the others."""

    def serving(self, definition: Definition) -> "Tier":
        """The tier for one optimizer inside a `jk.offload`."""
        return self if definition.can_be_offloaded else DEVICE

    def init(self, definition: Definition, params: Tree) -> State:
        blank = initial.checked_size(definition.options, initial.blank_state(definition, params))
        return initial.filled(blank, self.made)

    def made(self, blank: initial.Blank) -> jax.Array:
        return blank.array()

    def access(self, definition: Definition, gradients: Tree, state: State, params: Tree) -> Access:
        return Access(state)

    def update(
        self, definition: Definition, gradients: Tree, state: State, params: Tree
    ) -> tuple[Tree, State]:
        update = PendingUpdate(self, definition, gradients, state, params)
        return update.finished(*stepped(update.request, update.access))


class PendingUpdate:
    """One optimizer's update, from when its arguments are checked until its leaves are stepped."""

    def __init__(
        self, tier: Tier, definition: Definition, gradients: Tree, state: State, params: Tree
    ) -> None:
        self.access = tier.access(definition, gradients, state, params)
        request.check_call(definition, self.access.state, params)
        leaves = Leaves(gradients, "gradients")
        self._unpacked = UnpackedState(definition, leaves, self.access.state)
        self.request = request.checked(definition, leaves, self._unpacked, params)

    def finished(
        self, outputs: Mapping[int, Outputs[Shaped]], shared: Sequence[jax.Array]
    ) -> tuple[Tree, State]:
        """`outputs` may also have leaves that another optimizer has stepped in the same calls."""
        gradients, leaves = self.request.gradients, self.request.leaves
        updates = [
            outputs[i].update if i in outputs else None for i in range(len(gradients.values))
        ]
        new = self._unpacked.packed({i: (x.storage, outputs[i].state) for i, x in leaves.items()})
        return gradients.unflatten(updates), self.access.closed(new, shared)


DEVICE = Tier()

# `jk.offload` cannot pass its tier through an `optax.chain`, so it sets this around the chain.
# Unlike a context variable, it is part of the key under which JAX caches an inner `jit`'s trace.
offered_tier = jax.make_user_context(None)


class Optimizer(Definition):
    def transformation(self) -> Transformation:
        return in_offered_tier(
            self,
            lambda tier, params: tier.init(self, params),
            lambda tier, /, *arguments, **_: tier.update(self, *arguments),
        )


def in_offered_tier(
    definition: Definition,
    init_in: Callable[[Tier, Tree], State],
    update_in: Callable[..., tuple[Tree, State]],
) -> Transformation:
    """Both functions take the tier first, and then the arguments of Optax's."""

    def in_tier(function: Callable[..., Tree], /, *args: Tree, **extra_args: object) -> Tree:
        tier = (offered_tier.value or DEVICE).serving(definition)
        # The offer is withdrawn meanwhile, or JAX would compile eager operations for every tier.
        with offered_tier(None):
            return function(tier, *args, **extra_args)

    # Plain functions, as in Optax: Flax hashes and compares them.
    def init(params: Tree) -> State:
        state = in_tier(init_in, arrays := dereferenced(params))
        return state if arrays is params else boxes.without_empty_ones(state)

    def update(
        updates: Tree, state: State, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, State]:
        return in_tier(update_in, updates, state, dereferenced(params), **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)
