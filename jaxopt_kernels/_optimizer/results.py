"""Stage 4 of an update: notes the results, and puts them into the trees that `update` returns."""

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._dense.step import Outputs
from jaxopt_kernels._optimizer.calls import Results
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._xla import guards, notes


def noted(request: Request, results: Results) -> tuple[Tree, State]:
    updates, stepped = list(request.gradients.values), {}
    for leaf in request.leaves:
        # An empty leaf was in no call.
        own = results.get(leaf.index) or Outputs(None, jnp.zeros_like(leaf.gradient), leaf.state)
        updates[leaf.index] = _noted_update(leaf, own, request.guard)
        stepped[leaf.index] = leaf.storage, own.state
    return request.gradients.unflatten(updates), request.state.packed(stepped)


def _noted_update(leaf: Leaf, outputs: Outputs[Shaped], guard: guards.Guard | None) -> jax.Array:
    new_param, update, state = outputs
    assert update is not None
    if update.dtype != leaf.update_dtype:
        update = update.astype(leaf.update_dtype)
    if guard:
        # The kernel obeyed the guard, so the wrapper need not select among these.
        for new, old in zip((update, *state), (None, *leaf.state), strict=True):
            guard.note(new, old)
        if not state:
            guard.stateless_results.append(update if new_param is None else new_param)
    if leaf.param is not None and new_param is not None:
        notes.attach(update, notes.Applied(leaf.param, new_param))
    return update
