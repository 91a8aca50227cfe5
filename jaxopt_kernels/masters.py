"""Reads and sets the float32 weights of `master_weights=True`."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.states import (
    FusedState,
    OffloadedState,
    PrecisionState,
    ends_in_precision,
)
from jaxopt_kernels._common.trees import Leaves, by_path, is_masked
from jaxopt_kernels._common.types import KeyPath, Shaped, State, Tree
from jaxopt_kernels._offload import opened
from jaxopt_kernels._offload.host_step import on_host
from jaxopt_kernels.reference import rounding


def master_params(state: State, params: Tree) -> Tree:
    """Returns the float32 weights behind the 16-bit parameters of `master_weights=True`.

    A 16-bit leaf with no master is only widened, and any other leaf is returned as it is.

    Args:
        state: The state of the optimizer, or of a whole chain or partition, offloaded or not. A
            state on disk can be read only outside `jit`.
        params: The parameters that belong to this state.

    >>> tx, params = jk.sgd(2.0**-10, master_weights=True), jnp.ones(1, jnp.bfloat16)
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> print(params, jk.master_params(state, params))
    [1] [0.999]
    """
    remainders: dict[str, Shaped] = {}
    for node in jax.tree.leaves(state, _is_whole):
        holder = opened.Opened(node, "state").tree[-1] if _has_some_in_files(node, params) else node
        remainders |= by_path(opened.loaded(_remainders_of(holder)))
    _check_fit(remainders, params)

    def master(path: KeyPath, param: Shaped) -> Shaped:
        if (remainder := remainders.get(jax.tree_util.keystr(path))) is not None:
            return rounding.join_master(jnp.asarray(param), jnp.asarray(remainder))
        return jnp.astype(param, jnp.float32) if _is_16_bit(param) else param

    return jax.tree.map_with_path(master, params)


def set_master_params(state: State, params: Tree, masters: Tree) -> tuple[Tree, State]:
    """Sets the float32 master weights during a run, and returns the new parameters and state.

    The rest of the state is kept as it is. So any other copy of the weights in it goes stale: an
    average, or the `z` of a schedule-free optimizer, which then pulls the weights back to the old
    ones. To begin a run from a checkpoint, use `start_from`. A leaf with no master is rounded to
    its parameter's dtype.

    Args:
        state: The state of an optimizer with `master_weights=True`, or of a chain or partition with
            one, offloaded or not. A state on disk is loaded into memory whole, and can be set only
            outside `jit`.
        params: The parameters that belong to this state. Only their dtypes and shardings are kept.
        masters: The new weights, in a tree like `params`.

    >>> tx, params = jk.sgd(0.1, master_weights=True), jnp.zeros(1, jnp.bfloat16)
    >>> params, state = jk.set_master_params(tx.init(params), params, jnp.array([0.999]))
    >>> print(params, jk.master_params(state, params))
    [1] [0.999]
    """
    new, state, has_masters = with_masters(state, params, masters, opened.write_whole)
    if not has_masters and any(map(_is_16_bit, jax.tree.leaves(params))):
        raise ValueError(
            "`state` has no master weights, so the parameters would lose their low bits. Make the "
            "optimizer with `master_weights=True`."
        )
    return new, state


def with_masters(
    state: State, params: Tree, masters: Tree, write: opened.Write
) -> tuple[Tree, State, bool]:
    """Returns the new parameters, the new state, and whether the state has master weights.

    For a state on disk, `write` is called to store that state with its new remainders.
    """
    leaves = Leaves(params, "params")
    given = leaves.matching(masters, "masters")
    new, exact = list(leaves.values), {}
    for index, param in enumerate(leaves.values):
        if hasattr(param, "dtype") and jnp.issubdtype(param.dtype, jnp.inexact):
            master = kept_like(leaves.array(index, given[index], "masters"), param)
            exact[jax.tree_util.keystr(leaves.paths[index])] = index, master
            new[index] = jnp.array(master, param.dtype)
    found = []

    def replaced(path: KeyPath, old: Shaped) -> Shaped:
        index, master = exact[jax.tree_util.keystr(path)]
        new[index], remainder = _split(master, new[index].dtype, old.dtype)
        found.append(index)
        return remainder if isinstance(old, opened.Filed) else kept_like(remainder, old)

    def with_new(remainders: Tree) -> Tree:
        _check_fit(by_path(remainders), params)
        return jax.tree.map_with_path(replaced, remainders)

    def changed(node: State) -> State:
        if not _has_some_in_files(node, params):
            return _with_remainders(node, with_new)
        files = opened.Opened(node, "state")
        return files.closed(jax.tree.map(changed, files.tree, is_leaf=_is_whole), write)

    state = jax.tree.map(changed, state, is_leaf=_is_whole)
    return leaves.unflatten(new), state, bool(found)


@jax.jit(static_argnums=(1, 2))
def _split(master: jax.Array, dtype: np.dtype, remainder: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Splits a master into a 16-bit weight and a remainder, as a step does.

    An unsigned remainder means `rounding="truncate"`.
    """
    master = master.astype(jnp.float32)
    rounded = rounding.to_grid(master, dtype, 0 if remainder == jnp.uint16 else rounding.HALF)
    return rounded.astype(dtype), rounding.remainder_of(master, rounded, remainder)


def kept_like(array: jax.Array, like: Shaped) -> jax.Array:
    """Puts the array on the same devices as `like`, and in the same kind of memory."""
    if opened.is_on_host(like):
        return on_host(array)
    is_traced = isinstance(array, jax.core.Tracer) or isinstance(like, jax.core.Tracer)
    return array if is_traced else opened.placed(array, like)


def _is_16_bit(leaf: object) -> bool:
    return rounding.is_16_bit(getattr(leaf, "dtype", np.dtype(object)))


def _check_fit(remainders: Mapping[str, Shaped], params: Tree) -> None:
    by_name = by_path(params)
    for name, remainder in remainders.items():
        param: Shaped = by_name.get(name)
        if not _is_16_bit(param):
            raise ValueError(
                f"The state has a master for leaf {name}, but `params` has no such 16-bit leaf."
            )
        is_float16 = remainder.dtype == jnp.float32
        if (remainder.shape, is_float16) != (
            np.shape(param),
            jnp.result_type(param) == jnp.float16,
        ):
            raise ValueError(
                f"The state's remainder for leaf {name} belongs to another shape or dtype."
            )


def _is_precision_mapping(node: State) -> bool:
    """`nnx.state`, and a restore without a target, turn a named tuple into a mapping."""
    return isinstance(node, Mapping) and {"step", "remainders"} <= set(node)


def _is_whole(node: State) -> bool:
    return isinstance(node, PrecisionState | OffloadedState) or _is_precision_mapping(node)


def _remainders_of(node: State) -> Tree:
    if isinstance(node, PrecisionState):
        return node.remainders
    return node["remainders"] if _is_precision_mapping(node) else None


def _with_remainders(node: State, change: Callable[[Tree], Tree]) -> State:
    if isinstance(node, PrecisionState):
        return node._replace(remainders=change(node.remainders))
    if _is_precision_mapping(node):
        return type(node)({**node, "remainders": change(node["remainders"])})
    return node


def _has_some_in_files(node: State, params: Tree) -> bool:
    """Whether `node` is a state on disk that may hold remainders, and so is worth opening."""
    # On disk, the remainder of one bare array looks like no remainders at all: both are masked.
    return (
        isinstance(node, OffloadedState)
        and (ends_in_precision(node.resident) or isinstance(node.resident, FusedState))
        and (jax.tree_util.all_leaves([params]) or not is_masked(node.resident[-1].remainders))
    )
