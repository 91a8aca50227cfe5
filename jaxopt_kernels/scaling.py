"""The global norm, and transformations that multiply by a number, which a kernel then applies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._optimizer.multiplying import multiplied
from jaxopt_kernels._optimizer.norm import AxisName
from jaxopt_kernels._optimizer.norm import global_norm as norm_of
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.rules import Scalar


def global_norm(tree: Tree, *, axis_name: AxisName = None, backend: Backend = "auto") -> jax.Array:
    """Computes the Euclidean norm of all leaves, as `optax.tree.norm`, but in float32 or wider.

    Under `jit` it costs next to nothing beside a step. For the gradients it shares the read of a
    `jk.clip_by_global_norm`, and takes a table's rows without making the dense gradient. For the
    updates and the new parameters of a dense step, a CPU's kernel sums the squares in its own pass.

    Args:
        tree: Any tree of arrays. None is left out.
        axis_name: Inside `shard_map`, the axes to sum over, as for `clip_by_global_norm`.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> print(jk.global_norm({"w": jnp.array([3.0]), "b": jnp.array(4, jnp.bfloat16)}))
    5.0
    """
    check.option("backend", backend, BACKENDS)
    return norm_of(Leaves(_as_floats(tree), "tree"), backend, axis_name)


def _as_floats(tree: Tree) -> Tree:
    """Converts integer leaves to floats, since Optax accepts integers here too."""
    return jax.tree.map(lambda x: x * 1.0 if jnp.result_type(x).kind in "iu" else x, tree)


def clip_by_global_norm(
    max_norm: Scalar, *, axis_name: AxisName = None, backend: Backend = "auto"
) -> optax.GradientTransformation:
    """Shrinks the gradients so that their norm is at most `max_norm`, as Optax's does::

        g *= min(1, max_norm / sqrt(sum of all g^2))

    The norm takes one read of the gradients, and their squares cannot overflow. One of this
    package's optimizers, next in the chain, does the multiplication in its own pass.

    Args:
        max_norm: The largest norm that passes unchanged.
        axis_name: Inside `shard_map`, the axes to sum over. A leaf that is replicated along one of
            them counts once, if its type says that it is replicated. Under `pmap`, `vmap` or
            `check_vma=False`, types do not say so, and it counts once for each device. By default
            the norm is that of the local shards.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tx = jk.clip_by_global_norm(1.0)
    >>> updates, _ = tx.update(jnp.array([300, 400], jnp.float16), tx.init(None))
    >>> print(updates)
    [0.6 0.8]
    """
    limit = check.scalar("max_norm", max_norm, check.LIMIT)
    check.option("backend", backend, BACKENDS)

    def update(updates: Tree, state: State, params: Tree = None) -> tuple[Tree, State]:
        gradients = Leaves(updates, "gradients")
        norm = norm_of(gradients, backend, axis_name)
        within = norm <= limit
        # The inner `where` keeps a norm of zero out of the derivative.
        factor = jnp.where(within, 1.0, limit / jnp.where(within, 1.0, norm))
        return multiplied(gradients, lambda _: factor), state

    return optax.GradientTransformation(optax.identity().init, update)


def scale(step_size: Scalar) -> optax.GradientTransformation:
    """Multiplies the gradients by `step_size`, as `optax.scale` does.

    float16 becomes float32, so that undoing a loss scale cannot underflow. One of this package's
    optimizers, next in the chain, does the multiplication in its own pass.

    Args:
        step_size: One number, traced or not.

    >>> tx = jk.scale(2.0**-20)
    >>> updates, _ = tx.update(jnp.array([2.0**-10], jnp.float16), tx.init(None))
    >>> updates.dtype, bool(updates[0] == 2.0**-30)
    (dtype('float32'), True)
    """
    factor = check.scalar("step_size", step_size)

    def dtype_of(gradient: jax.Array) -> np.dtype:
        dtype = jnp.result_type(gradient, step_size)
        return np.dtype(jnp.float32) if dtype == jnp.float16 else dtype

    def update(updates: Tree, state: State, params: Tree = None) -> tuple[Tree, State]:
        return multiplied(
            Leaves(_as_floats(updates), "gradients"), lambda _: factor, dtype_of
        ), state

    return optax.GradientTransformation(optax.identity().init, update)
