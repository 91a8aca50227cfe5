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
from jaxopt_kernels._optimizer import calls, eager, initial, request
from jaxopt_kernels._optimizer.definition import Definition, Rows
from jaxopt_kernels._optimizer.revision import Revision
from jaxopt_kernels._optimizer.state import UnpackedState
from jaxopt_kernels._xla import guards, native

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Access:
    """How one update reaches its state.

    This class is for a state on the device. `_offload` has those for host memory and for files.
    """

    is_offloaded = False

    def __init__(self, state: State) -> None:
        # The state in its usual form, except that a `Blank` stands for each array that is in a
        # file.
        self.state = state

    def moved(self, call: calls.Call) -> Iterable[calls.Call]:
        """The calls that do the work of `call` on the state where that is kept."""
        return [call]

    def closed(self, state: State, shared: Sequence[jax.Array]) -> State:
        """The state that `update` returns to the user.

        `state` is the new value of `self.state`, and `shared` has the new values of the calls'
        `shared` arrays.
        """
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
    planned = calls.of(asked, rows, _guard_for(asked, access))
    return (part for call in planned for part in access.moved(call))


def results_of(asked: request.Request, access: Access, planned: Iterable[calls.Call]) -> Stepped:
    guard = _guard_for(asked, access)
    outcomes = [Revision(asked, call, guard).outcome for call in planned]
    outputs = {i: new for outcome in outcomes for i, new in outcome.leaves.items()}
    eager.check_weights(asked, outputs, access.is_offloaded)
    for index, leaf in asked.leaves.items():
        # An empty leaf is in no call, so its update is made here. A call also has no results for a
        # state that is in files. In both cases the leaf's old `state` is passed on.
        new = outputs.get(index) or Outputs(None, jnp.zeros_like(leaf.gradient), ())
        outputs[index] = new._replace(state=new.state or leaf.state)
    return outputs, [array for outcome in outcomes for array in outcome.shared]


@dataclasses.dataclass(frozen=True)
class Tier:
    """Where a state is kept. This class is the device's memory, and `_offload` has the others."""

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

# `jk.offload` cannot pass its tier as an argument through an `optax.chain`, so it sets this context
# around the chain. Unlike a Python context variable, it is part of the key under which JAX caches
# the trace of an inner `jit`.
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
    """Makes a transformation that runs in whichever tier `jk.offload` offers, or on the device.

    `init_in` and `update_in` take the tier, followed by the arguments of Optax's `init` and
    `update`.
    """

    def in_tier(function: Callable[..., Tree], /, *args: Tree, **extra_args: object) -> Tree:
        tier = (offered_tier.value or DEVICE).serving(definition)
        # The offer is withdrawn while the function runs. It is part of JAX's cache keys, so JAX
        # would otherwise compile each eager operation again for every tier.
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
