"""Keeps an optimizer's state in host memory or on disk."""

import dataclasses
import os
import weakref

import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._offload import directories
from jaxopt_kernels._offload.disk import Disk
from jaxopt_kernels._offload.host import Host
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.transformation import Tier, offered_tier

_BUDGETS = check.Range("at least 524288 bytes (512 KiB), and under 2^62", 2**19, 2**62 - 1)


def offload(
    tx: optax.GradientTransformation,
    directory: str | os.PathLike[str] | None = None,
    *,
    memory_budget: int = 2**28,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` to keep its dense optimizer's state off the device, with bit-identical results.

    On a mesh, each device moves only its own shard of the state. The state is split like the
    parameters that `init` gets. With a directory on an Auto mesh, call `init` outside `jit`, since
    only there can it see how they are split.

    Args:
        tx: One of this package's dense optimizers, or a chain or wrapper in which just one of them
            has a state.
        directory: Without one, the state is the usual tree, in `pinned_host` memory. With one it is
            in two files there for each device, and JAX sees an `OffloadedState`, which
            `save_offloaded` checkpoints.
        memory_budget: The most memory, in bytes on each device, that a step uses to stream the
            state.

    >>> tx, params = jk.offload(jk.adam(0.1), "scratch"), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -0.5]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [0.9 1.1]
    """
    inner = optax.with_extra_args_support(check.transformation("tx", tx))
    budget = int(check.scalar("memory_budget", memory_budget, _BUDGETS))
    wrapper = _Offload(
        inner, None if directory is None else check.path("directory", directory), budget
    )
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


def remove_offloaded(directory: str | os.PathLike[str]) -> None:
    """Deletes the files that `offload` made in a directory, and ends this process's run there.

    It leaves any other file, and the directory itself.

    Args:
        directory: As given to `offload`. One that another process is using is refused.

    >>> state = jk.offload(jk.adam(0.1), "scratch").init(jnp.ones(2))
    >>> jk.remove_offloaded("scratch")
    >>> import os; os.listdir("scratch")
    []
    """
    directories.remove(check.path("directory", directory))


class _Offload:
    def __init__(
        self, inner: optax.GradientTransformationExtraArgs, directory: str | None, budget: int
    ) -> None:
        self._inner = inner
        self._tier = (
            Host(budget) if directory is None else Disk(directory, budget, weakref.ref(self))
        )

    def init(self, params: Tree) -> State:
        with offered_tier(census := _Census(self._tier)):
            state = self._inner.init(params)
        if not census.has_dense:
            raise TypeError(
                "`tx` holds none of this package's dense optimizers, whose state alone can be "
                "offloaded. Use `jk.adamw` for `optax.adamw`, and so on."
            )
        return state

    def update(
        self, updates: Tree, state: State, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, State]:
        with offered_tier(self._tier):
            return self._inner.update(updates, state, params, **extra_args)


@dataclasses.dataclass(eq=False)
class _Census:
    """Offers a tier during one `init`, and checks that at most one optimizer takes it.

    Instances never compare equal. So JAX's cache misses on a jitted `init` inside, and traces it
    again, which lets each census see the optimizers in it.
    """

    tier: Tier
    has_dense: bool = False
    is_taken: bool = False

    def serving(self, definition: Definition) -> Tier:
        if definition.can_be_offloaded and self.is_taken:
            raise ValueError(
                "`tx` holds several dense optimizers that have a state. Put a jk.offload around "
                "each, with its own directory if any."
            )
        self.has_dense |= not definition.is_sparse
        self.is_taken |= definition.can_be_offloaded
        return self.tier.serving(definition)
