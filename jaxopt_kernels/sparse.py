"""Optimizers for embedding tables, which step only the rows that have a gradient.

Each is a function of the gradient's value: the gradients of a repeated id are summed first, and a
row whose sum is all zero is untouched. So a dense gradient gives the same result, slowly and with a
`DenseGradientWarning`.
"""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._optimizer.definition import Rows, Slot, StepInfo
from jaxopt_kernels._optimizer.options import Keywords, Options, takes_options
from jaxopt_kernels._optimizer.transformation import Optimizer, Transformation
from jaxopt_kernels.dense import ftrl_optimizer
from jaxopt_kernels.reference import rules
from jaxopt_kernels.reference.rules import Scalar


class RowwiseAdagradState(NamedTuple):
    """The state of `rowwise_adagrad`: the `h` of its formula, one float32 for each row.

    >>> jk.rowwise_adagrad(0.1).init(jnp.ones((100, 4)))[0].sum_of_squares.shape
    (100,)
    """

    sum_of_squares: optax.Updates


@takes_options
def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decoupled: bool = False,
    initial_accumulator_value: Scalar = 0.0,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adagrad with one accumulator for each row, as in Caffe2 and FBGEMM. For each touched row::

        x = g + weight_decay * p
        h += mean(x^2)
        p -= learning_rate * x / (sqrt(h) + eps)

    With `decoupled`, `x = g`, and `p` is first multiplied by `1 - learning_rate * weight_decay`.

    Args:
        learning_rate: A number, or a schedule of the step count.
        eps: Added to the square root, so that nothing is divided by zero.
        weight_decay: A number. Only the touched rows decay.
        decoupled: Whether the decay bypasses the accumulator.
        initial_accumulator_value: The first value of `h`.
        **options: The keywords of every optimizer.

    >>> tx = jk.rowwise_adagrad(0.1)
    >>> @jax.jit
    ... def step(table, ids):
    ...     gradient = jax.grad(lambda t: jk.embedding_lookup(t, ids).sum())(table)
    ...     return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    >>> print(step(jnp.ones((2, 2)), jnp.array([1])))
    [[1.  1. ]
     [0.9 0.9]]
    """
    epsilon = check.epsilon("eps", eps)
    decay = check.scalar("weight_decay", weight_decay, check.NON_NEGATIVE)
    decays = (0.0, decay) if check.flag("decoupled", decoupled) else (decay, 0.0)
    initial = check.accumulator(initial_accumulator_value)
    return Optimizer(
        name="rowwise_adagrad",
        is_linear_in_rate=True,
        rule=lambda step: rules.RowwiseAdagrad(step.learning_rate, epsilon, *decays),
        state_class=RowwiseAdagradState,
        slots=[Slot("sum_of_squares", squares=True, initial_value=initial, per_row=True)],
        reads_params=not (isinstance(decay, float) and decay == 0),
        rows=Rows.TOUCHED,
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


@takes_options
def sparse_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    lazy: bool = True,
    nesterov: bool = False,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adam on rows, as in MindSpore and `torch.optim.SparseAdam`. At step t, counted from 1::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g^2
        p -= learning_rate * sqrt(1 - b2^t) / (1 - b1^t) * mu / (sqrt(nu) + eps)

    With `nesterov` the last `mu` becomes `b1 * mu + (1 - b1) * g`. With `lazy=False` every row
    takes the step, with a gradient of zero if it has none, and still no dense gradient is made.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the square root, so that nothing is divided by zero.
        lazy: Whether a row without a gradient is left as it is.
        nesterov: Whether to use Nesterov momentum.
        **options: The keywords of every optimizer.

    >>> tx = jk.sparse_adam(0.1)
    >>> @jax.jit
    ... def step(table):
    ...     gradient = jk.sparse_gradient(table, [1], [3.0])
    ...     return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    >>> print(step(jnp.ones(2)))
    [1.  0.9]
    """
    b1 = check.scalar("b1", b1, check.BELOW_ONE)
    b2 = check.second_moment_decay("b2", b2)
    eps = check.epsilon("eps", eps)
    nesterov = check.flag("nesterov", nesterov)

    def rule(step: StepInfo) -> rules.SparseAdam:
        t = jnp.asarray(step.number, float)
        correction = jnp.sqrt(_one_minus_power(b2, t)) / _one_minus_power(b1, t)
        return rules.SparseAdam(
            step.learning_rate * correction, b1, 1 - b1, b2, 1 - b2, eps, nesterov
        )

    return Optimizer(
        name="sparse_adam",
        is_linear_in_rate=True,
        rule=rule,
        state_class=optax.ScaleByAdamState,
        slots=[Slot("mu"), Slot("nu", squares=True)],
        rows=Rows.TOUCHED if check.flag("lazy", lazy) else Rows.EVERY,
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


def _one_minus_power(base: Scalar, exponent: Scalar) -> Scalar:
    """`1 - base**exponent`, without the cancellation that costs float32 four digits at 0.999."""
    return -jnp.expm1(exponent * jnp.log1p(base - 1))


@takes_options
def sparse_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adagrad on the touched rows, as `torch.optim.Adagrad` with a sparse gradient::

        n += g^2
        p -= learning_rate * g / (sqrt(n) + eps)

    Args:
        learning_rate: A number, or a schedule of the step count.
        initial_accumulator_value: The first value of `n`.
        eps: Added to the square root, so that nothing is divided by zero.
        **options: The keywords of every optimizer.

    >>> tx = jk.sparse_adagrad(0.1)
    >>> @jax.jit
    ... def step(table):
    ...     gradient = jk.sparse_gradient(table, [0, 0], [1.0, 2.0])
    ...     return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    >>> print(step(jnp.ones(2)))
    [0.9 1. ]
    """
    epsilon = check.epsilon("eps", eps)
    return Optimizer(
        name="sparse_adagrad",
        is_linear_in_rate=True,
        rule=lambda step: rules.SparseAdagrad(step.learning_rate, epsilon),
        state_class=optax.ScaleByRssState,
        slots=[
            Slot(
                "sum_of_squares",
                squares=True,
                initial_value=check.accumulator(initial_accumulator_value),
            )
        ],
        rows=Rows.TOUCHED,
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


@takes_options
def sparse_ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    lr_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    **options: Unpack[Keywords],
) -> Transformation:
    """Applies `ftrl` to the touched rows. Others keep their values, where `ftrl` would reset them.

    Args:
        learning_rate: A number, or a schedule of the step count.
        l1: The strength of the L1 penalty, which sets small weights to exactly zero.
        l2: The strength of the L2 penalty.
        lr_power: The power of `n` that scales the rate. It is at most 0, and 0 keeps the rate
            constant.
        initial_accumulator_value: The first value of `n`.
        **options: The keywords of every optimizer.

    >>> tx = jk.sparse_ftrl(0.1)
    >>> @jax.jit
    ... def step(table):
    ...     gradient = jk.sparse_gradient(table, [1], [1.0])
    ...     return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    >>> print(step(jnp.full(2, 2.0)))
    [2.    1.302]
    """
    return ftrl_optimizer(
        *(l1, l2, lr_power, initial_accumulator_value),
        name="sparse_ftrl",
        rows=Rows.TOUCHED,
        learning_rate=learning_rate,
        options=Options(**options),
    )
