"""Skips the steps whose gradients are not finite."""

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._optimizer import revision
from jaxopt_kernels._optimizer.norm import AxisName, all_finite
from jaxopt_kernels._xla import guards
from jaxopt_kernels._xla.operation import BACKENDS, Backend


def apply_if_finite(
    inner: optax.GradientTransformation,
    max_consecutive_errors: int,
    *,
    axis_name: AxisName = None,
    backend: Backend = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` only on gradients without inf or NaN, as `optax.apply_if_finite` does.

    A skipped step gives updates of zero and leaves the state of `inner` as it is. The check is one
    read of the gradients, which a `jk.clip_by_global_norm` inside shares, and this package's
    optimizers skip without copying anything.

    Args:
        inner: The transformation to protect.
        max_consecutive_errors: After this many skipped steps in a row, it gives up and takes the
            next step even if that is not finite.
        axis_name: Inside `shard_map`, the axes over which all must agree. By default each shard
            decides for itself.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tx, params = jk.apply_if_finite(jk.sgd(0.5), 3), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([jnp.inf, 1.0]), tx.init(params), params)
    >>> print(updates, state.total_notfinite)
    [0. 0.] 1
    """
    inner = optax.with_extra_args_support(check.transformation("inner", inner))
    check.scalar("max_consecutive_errors", max_consecutive_errors, check.LIMIT)
    check.option("backend", backend, BACKENDS)

    def init(params: Tree) -> optax.ApplyIfFiniteState:
        return optax.ApplyIfFiniteState(
            notfinite_count=jnp.zeros([], jnp.int32),
            last_finite=jnp.array(True),
            total_notfinite=jnp.zeros([], jnp.int32),
            inner_state=inner.init(params),
        )

    def update(
        updates: Tree, state: optax.ApplyIfFiniteState, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, optax.ApplyIfFiniteState]:
        check.state(state, optax.ApplyIfFiniteState, "apply_if_finite")
        floats = jax.tree.map(
            lambda g: g if jnp.issubdtype(jnp.result_type(g), jnp.inexact) else None, updates
        )
        finite = all_finite(Leaves(floats, "gradients"), backend, axis_name)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(
            finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        with guards.guarding(
            "apply_if_finite", ~finite & (in_a_row <= max_consecutive_errors)
        ) as guard:
            updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
            revision.settle(updates)
        inner_state = guard.state(inner_state, state.inner_state)
        return guard.updates(updates), optax.ApplyIfFiniteState(
            in_a_row, finite, total, inner_state
        )

    return optax.GradientTransformationExtraArgs(init, update)
