"""Outside `jit`, notices at the next step that whole 16-bit steps were not added as they were."""

import warnings
import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxopt_kernels._dense.step import Outputs
from jaxopt_kernels._optimizer.request import Request
from jaxopt_kernels._xla import whole_steps

# By the id of a state's count, while that lives: a checksum of each weight that goes with it.
_expected: dict[int, dict[str, jax.Array]] = {}


def check_weights(request: Request, outputs: Mapping[int, Outputs[jax.Array]]) -> None:
    old, new = request.noise_steps
    traced = (isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((new, outputs)))
    if not request.definition.options.whole_steps or any(traced):
        return
    before, after, replaced = _expected.get(id(old), {}), {}, []
    for index, leaf in request.leaves.items():
        name = request.gradients.short_names[index]
        if name in before and before[name] != _checksum(leaf.param, leaf.param):
            replaced.append(name)
        if leaf.is_whole_step and index in outputs:
            after[name] = _checksum(leaf.param + outputs[index].update, leaf.param)  # type: ignore[operator]
    _expected[id(new)] = after
    weakref.finalize(new, _expected.pop, id(new), None)
    if replaced:
        warnings.warn(whole_steps.message(whole_steps.REPLACED, replaced), stacklevel=2)


@jax.jit
def _checksum(weights: jax.Array, like: jax.Array) -> jax.Array:
    """It differs for another dtype too."""
    bits = jax.lax.bitcast_convert_type(weights.astype(like.dtype), f"uint{8 * like.itemsize}")
    return bits.sum(dtype=jnp.uint32) + like.itemsize
