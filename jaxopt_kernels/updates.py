"""Adds updates to parameters."""

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Tree


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds the updates to the parameters, keeping the parameters' dtypes, as `optax.apply_updates`.

    Unlike Optax's, it leaves a parameter whose update is None as it is, and refuses an update of
    another shape instead of broadcasting it. Both reach the in-place kernel.

    Args:
        params: The parameters.
        updates: A tree of the same structure, from a transformation's `update`.

    >>> print(jk.apply_updates({"w": jnp.ones(2), "id": 7}, {"w": jnp.full(2, 0.5), "id": None}))
    {'id': 7, 'w': Array([1.5, 1.5], dtype=float32)}
    """
    leaves = Leaves(updates, "updates")
    results = leaves.matching(params, "params")
    for index, (param, update) in enumerate(zip(results, leaves.values, strict=True)):
        if param is None or update is None:
            continue
        leaves.check_shape(index, param, "params")
        array = param if isinstance(param, jax.Array) else jnp.asarray(param)
        results[index] = (array + update).astype(array.dtype)
    return leaves.unflatten(results)
