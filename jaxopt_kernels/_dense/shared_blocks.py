"""Inside `shard_map`: steps leaves of which two devices have parts of one block of scaled state.

A block is 128 neighbours in a row, so a shard that is 192 wide shares one with the next device. The
block's new scale is the largest magnitude on either. So a first pass finds each device's, the devices
exchange those, and a second pass steps. Only scales travel, and 4-bit codes if a word is shared too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.step import Inputs, LeafPlan, Outputs
from jaxopt_kernels._xla import windows
from jaxopt_kernels._xla.windows import Window

Key = TypeVar("Key")
States = dict[Key, list[jax.Array]]
Windows = Mapping[Key, Sequence[Window | None]]  # For each array of each state.
# Runs one call of a kernel or the reference, on the leaves that it is given.
Call = Callable[
    [Mapping[int, LeafPlan], Mapping[int, Inputs[jax.Array]]], dict[int, Outputs[jax.Array]]
]


def planned(leaf: LeafPlan, types: Inputs[ArrayType]) -> LeafPlan:
    """For a step on shards, from the types of the whole arrays."""
    if not (leaf.storage.scaled and windows.splits_blocks(types.gradient)):
        return leaf
    return leaf._replace(windows=tuple(Window.needed(types.gradient, x) for x in types.state))


def _changed(
    change: Callable[[list[Window], list[jax.Array]], Sequence[jax.Array]],
    by_key: Windows[Key],
    states: States[Key],
    only_scales: bool = False,
) -> States[Key]:
    """Changes all the arrays that have a window at once, so that they share their collectives."""
    found = {
        (key, i): window
        for key, own in by_key.items()
        for i, window in enumerate(own)
        if window and (window.is_on_scales or not only_scales)
    }
    arrays = change(list(found.values()), [states[key][i] for key, i in found])
    new = dict(zip(found, arrays, strict=True))
    return {key: [new.get((key, i), x) for i, x in enumerate(own)] for key, own in states.items()}


def _new_half(scales: jax.Array) -> jax.Array:
    return jnp.split(scales, 2, axis=-1)[1]


def opened(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """The states as `blocks.Shard` has them, with zeros for the new scales."""

    def change(own: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(own, windows.opened(own, arrays), strict=True)
        return [
            jnp.concatenate([x, jnp.zeros_like(x)], -1) if w.is_on_scales else x for w, x in pairs
        ]

    return _changed(change, by_key, states)


def agreed(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """With the largest that any device has found, as each block's new scale."""

    def change(own: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        new = windows.opened(own, windows.closed(own, list(map(_new_half, arrays))))
        return [x.at[..., y.shape[-1] :].set(y) for x, y in zip(arrays, new, strict=True)]

    return _changed(change, by_key, states, only_scales=True)


def closed(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """The new states as they are stored."""

    def change(own: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(own, arrays, strict=True)
        return windows.closed(own, [_new_half(x) if w.is_on_scales else x for w, x in pairs])

    return _changed(change, by_key, states)


def _windows_of(leaves: Mapping[int, LeafPlan]) -> Windows[int]:
    return {i: leaf.windows for i, leaf in leaves.items() if leaf.windows and not leaf.is_opened}


def _with_states(
    inputs: Mapping[int, Inputs[jax.Array]], states: States[int]
) -> dict[int, Inputs[jax.Array]]:
    return {i: x._replace(state=tuple(states.get(i, x.state))) for i, x in inputs.items()}


def inputs_of(
    leaves: Mapping[int, LeafPlan], inputs: Mapping[int, Inputs[jax.Array]]
) -> dict[int, Inputs[jax.Array]]:
    """As a kernel takes them: with windows for the state, and the first column in the key."""
    by_leaf = _windows_of(leaves)
    states = opened(by_leaf, {i: list(inputs[i].state) for i in by_leaf})
    own = _with_states({i: inputs[i] for i in leaves}, states)
    for i, found in by_leaf.items():
        column = windows.first_column(next(filter(None, found)).leaf)
        own[i] = own[i]._replace(key=jnp.append(jnp.asarray(own[i].key), column))
    return own


def stepped(
    call: Call, leaves: Mapping[int, LeafPlan], inputs: Mapping[int, Inputs[jax.Array]]
) -> dict[int, Outputs[jax.Array]]:
    """One call, if no leaf shares blocks."""
    if not (by_leaf := _windows_of(leaves)):
        return call(leaves, inputs)
    # Without waiting for the gradients, XLA would make the windows of all leaves at the start.
    inputs = {**inputs, **jax.lax.optimization_barrier({i: inputs[i] for i in by_leaf})}
    own = inputs_of(leaves, inputs)
    found = call({i: leaves[i].only_reading()._replace(finds_scales=True) for i in by_leaf}, own)
    states = agreed(by_leaf, {i: list(found[i].state) for i in by_leaf})
    outputs = call(leaves, _with_states(own, states))
    for i, state in closed(by_leaf, {i: list(outputs[i].state) for i in by_leaf}).items():
        if (skip := inputs[i].skip) is not None:  # A skipped step has found no scales.
            arrays = zip(by_leaf[i], inputs[i].state, state, strict=True)
            state = [jnp.where(skip, old, new) if window else new for window, old, new in arrays]
        outputs[i] = outputs[i]._replace(state=tuple(state))
    return outputs
