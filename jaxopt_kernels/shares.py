"""A clip that bounds the global norm without waiting for every gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves, dereferenced, is_trainable
from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._optimizer.multiplying import multiplied
from jaxopt_kernels._optimizer.norm import AxisName, leaf_norms
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.norm import global_norm
from jaxopt_kernels.reference.rules import Scalar

# A leaf's share is at least this fraction of its part of the latest step's squared norm. With only
# a slow average, a leaf whose gradient has just stopped being zero, as happens to a LoRA matrix,
# would be clipped too hard for many steps.
_LEAST_OF_LATEST = 0.5
# Lowers the limits slightly, so that rounding in float32 cannot take the norm past the bound.
_MARGIN = 1 - 2.0**-20


class SharesState(NamedTuple):
    """The state of `clip_by_shares`.

    >>> state = jk.clip_by_shares(1.0).init({"a": jnp.ones(3), "b": jnp.ones(1)})
    >>> isinstance(state, jk.SharesState), state.shares.tolist()
    (True, [0.75, 0.25])
    """

    shares: jax.Array  # One for each leaf, in the tree's order. They add up to 1.
    # The global norm of the last step's gradients, before they were clipped.
    norm: jax.Array


SharesState.__module__ = "jaxopt_kernels"  # As for the classes in _common/states.py.


def clip_by_shares(
    max_norm: Scalar, decay: Scalar = 0.9, *, axis_name: AxisName = None, backend: Backend = "auto"
) -> optax.GradientTransformation:
    """Keeps the gradients' global norm within `max_norm`, by giving each leaf a share of that::

        g *= min(1, max_norm * sqrt(share) / norm(g))
        latest = norm(g)^2 / sum of all leaves' norm(g)^2      (before the clip)
        share = max(decay * share + (1 - decay) * latest, latest / 2), scaled to add up to 1

    While the shares are steady, the result is that of `clip_by_global_norm`, in a spike too. But no
    leaf waits for another, so a step can free each gradient during the backward pass. One of this
    package's optimizers, next in the chain, does the multiplication in its own pass.

    The shares start in proportion to the leaves' sizes. Gradients that are all zero, or not all
    finite, leave them as they are. The state's `norm` is the step's global norm before the clip.

    Args:
        max_norm: The largest global norm of the result.
        decay: How much of the old shares each step keeps.
        axis_name: Inside `shard_map`, the axes to sum over, as for `clip_by_global_norm`.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tx, gradients = jk.clip_by_shares(2.0), [jnp.array([30.0, 0, 40]), jnp.array([0.5])]
    >>> updates, state = tx.update(gradients, tx.init(gradients))
    >>> print(*updates, state.norm.round(), state.shares)
    [1.039 0.    1.386] [0.5] 50.0 [0.775 0.225]
    """
    limit = check.scalar("max_norm", max_norm, check.LIMIT)
    kept = check.scalar("decay", decay, check.BELOW_ONE)
    check.option("backend", backend, BACKENDS)

    def init(params: Tree) -> SharesState:
        leaves = Leaves(dereferenced(params), "params").values
        sizes = np.array([np.size(x) if x is not None and is_trainable(x) else 0 for x in leaves])
        # Unlike a converted NumPy array, a computed one has the current mesh in its type.
        shares = jnp.zeros(len(sizes), jnp.float32) + np.float32(sizes / max(sizes.sum(), 1))
        return SharesState(shares, norm=0 * shares.sum())

    def update(updates: Tree, state: SharesState, params: Tree = None) -> tuple[Tree, SharesState]:
        check.state(state, SharesState, "clip_by_shares")
        gradients, shares = Leaves(updates, "gradients"), jnp.asarray(state.shares)
        if shares.shape != (len(gradients.values),):
            raise ValueError(
                f"The state of clip_by_shares has shares for {shares.size} leaves, but the gradients "
                f"have {len(gradients.values)}. Give each leaf a gradient, or a None of its own."
            )
        if not (norms := leaf_norms(gradients, backend, axis_name)):
            return updates, state._replace(norm=jnp.zeros((), jnp.float32))
        # The inner `where` keeps the root's infinite slope at zero out of the derivative.
        roots = jnp.where(shares > 0, jnp.sqrt(jnp.where(shares > 0, shares, 1.0)), 0.0)
        limits = jnp.unstack(limit * _MARGIN * roots)
        factors = {index: _factor(norm, limits[index]) for index, norm in norms.items()}
        zero = jnp.zeros_like(next(iter(norms.values())))
        every_norm = shards.stacked([norms.get(index, zero) for index in range(len(shares))])
        clipped = multiplied(gradients, lambda index: factors.get(index, 1.0))
        return clipped, _advanced(shares, every_norm, kept)

    return optax.GradientTransformation(init, update)


@jax.jit(inline=True)
def _factor(norm: jax.Array, limit: jax.Array) -> jax.Array:
    """The factor that clips a leaf with this norm to `limit`.

    An infinite `max_norm` times a share of zero gives a limit of NaN, which must not clip.
    """
    # XLA would otherwise compute all leaves' factors in one loop, since their limits are one array.
    norm, limit = jax.lax.optimization_barrier((norm, limit))
    is_above = norm > limit
    # The inner `where` keeps a norm of zero out of the derivative.
    return jnp.where(is_above, limit / jnp.where(is_above, norm, 1.0), 1.0)


def _advanced(shares: jax.Array, norms: jax.Array, decay: Scalar) -> SharesState:
    total = global_norm([norms])
    is_usable = jnp.isfinite(total) & (total > 0)
    # Relative to the largest, since the squares of the norms themselves could overflow or vanish.
    # XLA multiplies by the largest one's reciprocal, which is flushed to zero if that one is huge.
    norms *= jnp.where(norms.max() > 2.0**64, 2.0**-64, 1.0)
    squares = jnp.square(jnp.where(is_usable, norms / jnp.where(is_usable, norms.max(), 1), 1))
    latest = squares / squares.sum()
    new = jnp.maximum(decay * shares + (1 - decay) * latest, _LEAST_OF_LATEST * latest)
    new = jnp.where(is_usable, new / new.sum(), shares)
    return SharesState(new.astype(shares.dtype), total.astype(jnp.float32))
