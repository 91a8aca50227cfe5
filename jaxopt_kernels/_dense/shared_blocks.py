"""Inside `shard_map`: steps leaves in which a block of scaled state lies across two devices.

A block is 128 neighbouring elements in a row, so a shard that is 192 wide shares one block with the
next device. The block's new scale is the largest magnitude on either device. So a first pass finds
each device's largest magnitudes, the devices exchange those, and a second pass takes the step.

Only scales travel between devices, and also 4-bit codes if two devices share a word of them. A
*window* is the part of such an array that one device needs (see _xla/windows.py).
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
# For each state, the window of each of its arrays, or None for an array that needs no window.
Windows = Mapping[Key, Sequence[Window | None]]
# Runs one call of a kernel or the reference, on the leaves that it is given.
Call = Callable[
    [Mapping[int, LeafPlan], Mapping[int, Inputs[jax.Array]]], dict[int, Outputs[jax.Array]]
]


def planned(leaf: LeafPlan, types: Inputs[ArrayType]) -> LeafPlan:
    """Adds windows to the leaf's plan if its shards share blocks.

    `types` are the types of the whole arrays, not of the shards.
    """
    if not (leaf.storage.scaled and windows.splits_blocks(types.gradient)):
        return leaf
    return leaf._replace(windows=tuple(Window.needed(types.gradient, x) for x in types.state))


def _changed(
    change: Callable[[list[Window], list[jax.Array]], Sequence[jax.Array]],
    by_key: Windows[Key],
    states: States[Key],
    only_scales: bool = False,
) -> States[Key]:
    """Applies `change` to the arrays that have a window, and keeps the other arrays.

    They all go through one call of `change`, so that they can share their collectives.
    """
    found = {
        (key, i): window
        for key, state_windows in by_key.items()
        for i, window in enumerate(state_windows)
        if window and (window.is_on_scales or not only_scales)
    }
    arrays = change(list(found.values()), [states[key][i] for key, i in found])
    new = dict(zip(found, arrays, strict=True))
    return {
        key: [new.get((key, i), x) for i, x in enumerate(state)] for key, state in states.items()
    }


def _new_half(scales: jax.Array) -> jax.Array:
    return jnp.split(scales, 2, axis=-1)[1]


def opened(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """Fetches each device's windows, giving the states in the form that `blocks.Shard` takes.

    Each array of scales doubles in width. Its first half holds the old scales, and its second half
    holds the new ones, which start as zeros.
    """

    def change(array_windows: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(array_windows, windows.opened(array_windows, arrays), strict=True)
        return [
            jnp.concatenate([x, jnp.zeros_like(x)], -1) if w.is_on_scales else x for w, x in pairs
        ]

    return _changed(change, by_key, states)


def agreed(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """Sets each block's new scale to the largest that any device has found for that block."""

    def change(array_windows: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        new = windows.opened(
            array_windows, windows.closed(array_windows, list(map(_new_half, arrays)))
        )
        return [x.at[..., y.shape[-1] :].set(y) for x, y in zip(arrays, new, strict=True)]

    return _changed(change, by_key, states, only_scales=True)


def closed(by_key: Windows[Key], states: States[Key]) -> States[Key]:
    """Turns the windows of the new states back into the stored form, with only the new scales."""

    def change(array_windows: list[Window], arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(array_windows, arrays, strict=True)
        return windows.closed(
            array_windows, [_new_half(x) if w.is_on_scales else x for w, x in pairs]
        )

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
    """The leaves' inputs in the form that a kernel takes.

    For a leaf that shares blocks, the state is replaced by this device's windows on it, and the
    index of the shard's first column is appended to the key.
    """
    by_leaf = _windows_of(leaves)
    states = opened(by_leaf, {i: list(inputs[i].state) for i in by_leaf})
    opened_inputs = _with_states({i: inputs[i] for i in leaves}, states)
    for i, found in by_leaf.items():
        column = windows.first_column(next(filter(None, found)).leaf)
        opened_inputs[i] = opened_inputs[i]._replace(
            key=jnp.append(jnp.asarray(opened_inputs[i].key), column)
        )
    return opened_inputs


def stepped(
    call: Call, leaves: Mapping[int, LeafPlan], inputs: Mapping[int, Inputs[jax.Array]]
) -> dict[int, Outputs[jax.Array]]:
    """Steps the leaves with `call`: in two passes if any shares blocks, and otherwise in one."""
    if not (by_leaf := _windows_of(leaves)):
        return call(leaves, inputs)
    # The barrier makes each leaf's state wait for the gradients. Otherwise XLA would fetch the
    # windows of all leaves at the start of the program.
    inputs = {**inputs, **jax.lax.optimization_barrier({i: inputs[i] for i in by_leaf})}
    opened_inputs = inputs_of(leaves, inputs)
    found = call(
        {i: leaves[i].only_reading()._replace(finds_scales=True) for i in by_leaf}, opened_inputs
    )
    states = agreed(by_leaf, {i: list(found[i].state) for i in by_leaf})
    outputs = call(leaves, _with_states(opened_inputs, states))
    for i, state in closed(by_leaf, {i: list(outputs[i].state) for i in by_leaf}).items():
        # A skipped step finds no new scales, so the arrays with a window keep their old values.
        if (skip := inputs[i].skip) is not None:
            arrays = zip(by_leaf[i], inputs[i].state, state, strict=True)
            state = [jnp.where(skip, old, new) if window else new for window, old, new in arrays]
        outputs[i] = outputs[i]._replace(state=tuple(state))
    return outputs
