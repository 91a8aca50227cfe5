"""An average of the weights that still moves in 16 bits."""

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import ParamsEmaState
from jaxopt_kernels._common.trees import Leaves, dereferenced, is_trainable
from jaxopt_kernels._common.types import Rate, Shaped, Tree
from jaxopt_kernels._optimizer import averages
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Average, Scalar
from jaxopt_kernels.updates import apply_updates


def params_ema(
    decay: Rate,
    dtype: jax.typing.DTypeLike | None = None,
    *,
    seed: Scalar = None,
    backend: Backend = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Keeps an exponential moving average of the parameters.

    The average starts at the first parameters, and each step sets `ema = decay * ema + (1 - decay)
    * new_params`.

    Put it last in a chain: it passes the updates on as they are. A 16-bit average is rounded
    stochastically, since at a decay of 0.999 or more nearly every step would be rounded away.
    Read it with `optax.tree.get(state, "ema")`.

    Args:
        decay: In [0, 1], or a schedule of that.
        dtype: The dtype of the average, or None for the parameters' dtype.
        seed: The seed of the noise.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tx, params = optax.chain(jk.sgd(1.0), jk.params_ema(0.75)), jnp.ones(1)
    >>> updates, state = tx.update(jnp.array([4.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates), optax.tree.get(state, "ema"))
    [-3.] [0.]
    """
    check.scalar_or_schedule("decay", decay, check.FRACTION)
    stored, seed = check.optional_dtype("dtype", dtype), averages.checked_seed(seed)
    check.option("backend", backend, BACKENDS)

    def first(param: Shaped) -> jax.Array:
        is_real = is_trainable(param) and jnp.issubdtype(jnp.result_type(param), jnp.floating)
        return jnp.array(param, stored if is_real else None)

    def init(params: Tree) -> ParamsEmaState:
        return ParamsEmaState(jnp.zeros([], jnp.int32), jax.tree.map(first, dereferenced(params)))

    def update(
        updates: Tree, state: ParamsEmaState, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, ParamsEmaState]:
        check.state(state, ParamsEmaState, "params_ema")
        if params is None:
            raise ValueError("params_ema needs `params`: call `update(gradients, state, params)`.")
        leaves = Leaves(updates, "updates")
        new = leaves.matching(apply_updates(params, updates), "params")
        emas = leaves.matching(state.ema, "state's ema")
        rate = 1 - check.scalar(
            "decay", decay(state.count) if callable(decay) else decay, check.FRACTION
        )
        narrow = {}
        for index, param in enumerate(new):
            if emas[index] is None or not is_trainable(param):
                continue
            old = leaves.array(index, emas[index], "state's ema", jnp.shape(param))
            if is_16_bit(old.dtype):
                narrow[leaves.short_names[index]] = index
            else:  # In plain jnp, which `fuse` can put on a tape.
                emas[index] = (old + rate * (param - old)).astype(old.dtype)
        olds, values = ({name: arrays[i] for name, i in narrow.items()} for arrays in (emas, new))
        rule = Average(rate, rate)
        for name, average in averages.advanced(
            olds, values, rule, (seed,), state.count, backend
        ).items():
            emas[narrow[name]] = average
        count = optax.safe_increment(state.count)
        return updates, ParamsEmaState(count, leaves.unflatten(emas, state.ema))

    return optax.GradientTransformationExtraArgs(init, update)
