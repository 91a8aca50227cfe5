"""Begins a run in low precision from float32 weights."""

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves, by_key, dereferenced
from jaxopt_kernels._common.types import Key, Prefix, Shaped, State, Tree
from jaxopt_kernels._fusion.formats import reading_params
from jaxopt_kernels._offload import opened
from jaxopt_kernels._xla.program import Program
from jaxopt_kernels.masters import kept_like, with_masters


def start_from(
    tx: optax.GradientTransformation, weights: Tree, dtype: Prefix
) -> tuple[Tree, State]:
    """Makes the parameters in `dtype` and the first state of `tx`, both from the exact `weights`.

    `tx.init` of rounded parameters would lose the weights' low bits. Here master weights keep them,
    and so does every copy of the weights that the state has in float32, such as an average or the
    `z` of a schedule-free optimizer. No float32 state is made on the way.

    Args:
        tx: Any transformation. One with its state on disk can be started only outside `jit`.
        weights: The checkpoint's arrays, placed as the parameters should be. They are not changed.
        dtype: The dtype of the floating-point parameters, or a prefix of their tree that holds
            dtypes. None keeps a weight's own dtype.

    >>> tx = jk.fuse(optax.contrib.schedule_free_adamw(0.1), master_weights=True)
    >>> params, state = jk.start_from(tx, jnp.array([0.999]), jnp.bfloat16)
    >>> print(params, jk.master_params(state, params), state.inner.z)
    [1] [0.999] [0.999]
    """
    check.transformation("tx", tx)
    leaves = Leaves(weights := dereferenced(weights), "weights")

    def cast(weight: Shaped, wanted: jax.typing.DTypeLike | None) -> Shaped:
        is_real = weight is not None and jnp.issubdtype(jnp.result_type(weight), jnp.floating)
        return jnp.array(weight, check.optional_dtype("dtype", wanted)) if is_real else weight

    params = leaves.unflatten(list(map(cast, leaves.values, leaves.broadcast(dtype, "`dtype`"))))
    params, state, _ = with_masters(tx.init(params), params, weights, opened.write_first)
    arrays = by_key(state)
    arrays |= {k: kept_like(x, arrays[k]) for k, x in _copies(tx, weights, arrays).items()}
    return params, jax.tree.unflatten(jax.tree.structure(state), arrays.values())


def _copies(
    tx: optax.GradientTransformation, weights: Tree, state: dict[Key, Shaped]
) -> dict[Key, jax.Array]:
    """The arrays of the state that `init` makes from the weights' values, in the state's dtypes."""
    traced, types = jax.make_jaxpr(tx.init, return_shape=True)(weights)
    pairs = zip(by_key(types).items(), reading_params(Program(traced)), strict=True)
    keys = [k for (k, x), reads in pairs if reads and k in state and x.shape == state[k].shape]

    # Under `jit`, the rest of the float32 state is dead code, and so is never made.
    @jax.jit
    def made(weights: Tree) -> list[jax.Array]:
        exact = opened.loaded(by_key(tx.init(weights)))
        return [jnp.array(exact[key], state[key].dtype) for key in keys]

    return dict(zip(keys, made(weights), strict=True)) if keys else {}
