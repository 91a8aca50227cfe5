"""Outside `jit`, warns if whole 16-bit steps were not added to the weights unchanged.

There is no program to read outside `jit`. So each step remembers a checksum of `param + update`,
and the next step compares that with the weights that it is given.
"""

import collections
import warnings
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp

from jaxopt_kernels._dense.step import Outputs
from jaxopt_kernels._optimizer.request import Request
from jaxopt_kernels._xla import whole_steps

_MOST_REMEMBERED = 2**14
# The checksums that a leaf's weights may have. The outer key is the leaf's name and the step's
# number. The inner key is the leaf's shape and a checksum of its first slot, which tell different
# runs apart. States are recognised by their values and not by the identity of their arrays, because
# a wrapper such as `MultiSteps` copies its inner state.
_expected: collections.OrderedDict[Hashable, dict[Hashable, set[int]]] = collections.OrderedDict()


def check_weights(
    request: Request, outputs: Mapping[int, Outputs[jax.Array]], is_offloaded: bool
) -> None:
    traced = (
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((request.noise_steps, outputs))
    )
    definition = request.definition
    if not (definition.options.whole_steps and definition.steps_weights) or any(traced):
        return
    replaced, (old_step, new_step) = [], map(int, request.noise_steps)
    for index, name in enumerate(request.gradients.short_names):
        # This leaf took no step, so its next weights are unknown. Forget any checksum that another
        # run left under the same name and step, which would be mistaken for this run's.
        if index not in outputs:
            _expected.pop((name, new_step), None)
            continue
        leaf, (_, update, state) = request.leaves[index], outputs[index]
        if leaf.param is None or leaf.param.itemsize > 4:
            continue
        slots = 0 if is_offloaded else min(1, leaf.storage.slot_count(len(state)))
        before, after = (
            (leaf.param.shape, *(int(_checksum(x, x)) for x in arrays[:slots]))
            for arrays in (leaf.state, state)
        )
        known = _expected.get((name, old_step), {}).get(before)
        if known and int(_checksum(leaf.param, leaf.param)) not in known:
            replaced.append(name)
        if leaf.is_whole_step and update is not None:
            known = _expected.setdefault((name, new_step), {}).setdefault(after, set())
            known.add(int(_checksum(leaf.param + update, leaf.param)))
    while len(_expected) > _MOST_REMEMBERED:
        _expected.popitem(last=False)
    if replaced:
        warnings.warn(whole_steps.message(whole_steps.REPLACED, replaced), stacklevel=2)


@jax.jit
def _checksum(array: jax.Array, like: jax.Array) -> jax.Array:
    """A checksum of `array` after a cast to the dtype of `like`. It depends on that dtype too."""
    bits = jax.lax.bitcast_convert_type(array.astype(like.dtype), f"uint{8 * like.itemsize}")
    return bits.sum(dtype=jnp.uint32) + like.itemsize
