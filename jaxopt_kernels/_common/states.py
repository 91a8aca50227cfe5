"""The classes that wrappers and precision modes add to a state.

Their fields are a stored format, since checkpoints hold them.
"""

from typing import NamedTuple

import jax

from jaxopt_kernels._common.types import State, Tree


class PrecisionState(NamedTuple):
    """The last entry of an optimizer's state, there only if its precision keywords need it.

    A leaf that has no remainder, or no scales, holds `optax.MaskedNode()` in their trees.

    >>> state = jk.adam(0.1, master_weights=True).init(jnp.ones(2, jnp.bfloat16))
    >>> isinstance(state[-1], jk.PrecisionState), state[-1].remainders.dtype
    (True, dtype('int16'))
    """

    step: jax.Array  # The steps taken, from which each step's noise is derived.
    # For each 16-bit parameter, the part of its float32 master that the 16 bits cannot hold.
    remainders: Tree
    # Maps the name of each block-scaled field of the state to the tree of its scales.
    scales: dict[str, Tree]


class FusedState(NamedTuple):
    """The state of `fuse` with precision keywords.

    >>> state = jk.fuse(optax.lamb(0.1), state_dtype="int8").init({"w": jnp.ones((64, 128))})
    >>> isinstance(state, jk.FusedState), state.inner[0].mu["w"].dtype, list(state.precision.scales)
    (True, dtype('int8'), ['0/mu', '0/nu'])
    """

    inner: State  # The transformation's own tree, with its slots as they are stored.
    # Its `scales` are keyed first by a slot's path in `inner`, such as "0/mu", and then by the name
    # of the parameter.
    precision: PrecisionState


class OffloadedState(NamedTuple):
    """What JAX holds of a state that `offload` keeps in files. `save_offloaded` saves the rest.

    >>> state = jk.offload(jk.adam(0.1), "scratch").init(jnp.ones(2))
    >>> isinstance(state, jk.OffloadedState), state.resident[0].mu
    (True, MaskedNode())
    """

    handle: Tree  # Says which write of which directory holds this state's arrays.
    resident: State  # The optimizer's state, with `optax.MaskedNode()` for each array in the files.


class AccumulatedRows(NamedTuple):
    """What `MultiSteps` holds for a leaf of `sparse_rows`. Each micro-step fills an equal part.

    >>> rows = jk.MultiSteps(jk.sgd(0.1), 2, sparse_rows=6).init(jnp.ones((100, 4))).acc_grads
    >>> isinstance(rows, jk.AccumulatedRows), rows.values.shape
    (True, (6, 4))
    """

    ids: jax.Array  # -1 where there is no row; the values there mean nothing.
    values: jax.Array


class ParamsEmaState(NamedTuple):
    """The state of `params_ema`.

    >>> state = jk.params_ema(0.9).init(jnp.ones(2, jnp.bfloat16))
    >>> isinstance(state, jk.ParamsEmaState), state.ema.dtype
    (True, dtype(bfloat16))
    """

    count: jax.Array  # type: ignore[assignment]
    ema: Tree


def ends_in_precision(state: State) -> bool:
    return type(state) is tuple and len(state) > 0 and isinstance(state[-1], PrecisionState)


# A pickle names a class by its module. These classes claim the top-level package as theirs, so that
# pickles still load if this file moves.
for _class in (PrecisionState, FusedState, OffloadedState, AccumulatedRows, ParamsEmaState):
    _class.__module__ = "jaxopt_kernels"
