"""Handles a gradient of None in `MultiSteps`.

A *window* is the run of calls whose gradients are accumulated for one step. A None counts as zero
once the window has a gradient for that leaf. If the window has none, the leaf takes no step, as for
any None.

Under `jit`, which of the two holds is known only when the step runs. So the inner optimizer gets
zeros, and its step of that leaf is undone if the window turns out to be empty.
"""

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.states import AccumulatedRows, OffloadedState
from jaxopt_kernels._common.trees import Leaves, is_trainable, leaves_with_path, owner_of
from jaxopt_kernels._common.types import Key, Shaped, State, Tree
from jaxopt_kernels._tables.row_buffer import as_buffer
from jaxopt_kernels._tables.sparse_gradient import each_alone, table_gradient
from jaxopt_kernels._xla import guards

Absent = dict[Key, jax.Array]  # By a leaf's key: whether its window has no gradient.


def with_a_none_for_each_leaf(updates: Tree, totals: Tree) -> Leaves:
    """The gradients, with a None that stands for a whole subtree expanded to one for each leaf."""

    def is_buffer(node: Tree) -> bool:
        return isinstance(as_buffer(node), AccumulatedRows)

    gradients = Leaves(updates, "gradients")
    pairs = zip(gradients.values, gradients.matching(totals, "state's acc_grads"), strict=True)
    values = [
        jax.tree.map(lambda _: None, old, is_leaf=is_buffer) if g is None else g for g, old in pairs
    ]
    return Leaves(gradients.unflatten(values), "gradients")


def with_zeros(gradients: Leaves, totals: list[Shaped], params: Tree) -> tuple[Leaves, Absent]:
    """The gradients, with zeros for each None whose window may not be empty."""
    values, absent, outer = list(gradients.values), {}, guards.current()
    likes = totals if params is None else gradients.matching(params, "params")
    for index, (total, like) in enumerate(zip(totals, likes, strict=True)):
        key = gradients.keys[index]
        if outer and key in outer.absent:
            # This leaf's zeros come from an outer `MultiSteps`, which leaves it to this one to undo
            # the step.
            absent[key] = outer.absent.pop(key) & _is_empty(total)
        elif (
            values[index] is None and total is not None and like is not None and is_trainable(like)
        ):
            empty = _is_empty(total)
            if isinstance(empty, jax.core.Tracer):
                absent[key] = empty
            elif empty:
                continue
            values[index] = _zeros(like, total, gradients.name(index))
    return Leaves(gradients.unflatten(values), "gradients"), absent


def _is_empty(total: Shaped) -> jax.Array:
    return jnp.all(total.ids < 0 if isinstance(total, AccumulatedRows) else total == 0)


def _zeros(like: Shaped, total: Shaped, name: str) -> jax.Array:
    if not isinstance(total, AccumulatedRows):
        return jnp.zeros_like(like)
    if like is total:
        raise ValueError(f"The gradient of {name} is None, so its `sparse_rows` need `params`.")
    return table_gradient(
        each_alone(jnp.full(1, -1), len(like)), total.values[:1], jax.typeof(like)
    )


def undone(absent: Absent, gradients: Leaves, new: Tree, old: State | None) -> Tree:
    """Undoes the step of each leaf whose window was empty.

    `new` is either the new state, where such a leaf gets its arrays from `old` back, or the
    updates. For the updates `old` is None, and such a leaf gets zeros.
    """
    if not absent:
        return new
    _check_files_obeyed(new, absent)
    keys = set(gradients.keys)
    arrays, structure = jax.tree.flatten(new)
    olds = [None] * len(arrays) if old is None else jax.tree.leaves(old)
    for index, (path, array) in enumerate(leaves_with_path(new)):
        _, key = owner_of(path, keys)
        if key in absent and (jnp.ndim(array) > 0 or is_trainable(array)):  # Not a count.
            arrays[index] = guards.selected(absent[key], array, olds[index])
    return jax.tree.unflatten(structure, arrays)


def _check_files_obeyed(state: State, absent: Absent) -> None:
    """Raises if a state in files was stepped without the guard.

    One leaf's step cannot be undone in the files, so the kernel itself must have skipped it.
    """
    for node in jax.tree.leaves(state, lambda node: isinstance(node, OffloadedState)):
        handles = jax.tree.leaves(node.handle) if isinstance(node, OffloadedState) else []
        if not all(map(guards.is_guarded, handles)):
            raise ValueError(
                f"The gradient of {'/'.join(next(iter(absent)))} is None, in a MultiSteps whose "
                "optimizer has its state on disk and is inside an inner `jit`. Remove that `jit`, or "
                "pass zeros."
            )
