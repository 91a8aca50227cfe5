"""Optimizers that update every element of every leaf."""

import warnings
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.types import Prefix
from jaxopt_kernels._optimizer.definition import Decay, Rows, Slot, StepInfo
from jaxopt_kernels._optimizer.options import Keywords, Options, takes_options
from jaxopt_kernels._optimizer.transformation import Optimizer, Transformation
from jaxopt_kernels.reference import rules
from jaxopt_kernels.reference.rules import Scalar


@takes_options
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adam (Kingma and Ba, 2015), as `optax.adam`. At step t, counted from 1::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g^2
        p -= learning_rate * mu / (1 - b1^t) / (sqrt(nu / (1 - b2^t) + eps_root) + eps)

    With `nesterov`, `mu / (1 - b1^t)` becomes
    `b1 * mu / (1 - b1^(t+1)) + (1 - b1) * g / (1 - b1^t)`.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the square root, so that nothing is divided by zero.
        eps_root: Added under the square root.
        mu_dtype: The dtype of `mu`. By default, the parameter's.
        nesterov: Whether to use Nesterov momentum.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.adam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -0.5]), tx.init(params))
    >>> print(optax.apply_updates(params, updates))
    [0.9 1.1]
    """
    common = {"learning_rate": learning_rate, "options": Options(**options)}
    adam = adam_optimizer(b1, b2, eps, eps_root, mu_dtype, nesterov, name="adam", **common)
    return adam.transformation()


@takes_options
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Prefix = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `optax.adamw`::

        p -= learning_rate * (adam's direction + weight_decay * p)

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the square root, so that nothing is divided by zero.
        eps_root: Added under the square root.
        mu_dtype: The dtype of `mu`. By default, the parameter's.
        weight_decay: A number, or a schedule of the step count.
        mask: Which leaves decay: a prefix of the parameters' tree that holds booleans, or a
            function that returns one. By default, all.
        nesterov: Whether to use Nesterov momentum.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.adamw(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -0.5]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [0.85 1.05]
    """
    common = {"learning_rate": learning_rate, "options": Options(**options)}
    common |= {"name": "adamw", "decay": Decay(weight_decay, mask)}
    return adam_optimizer(b1, b2, eps, eps_root, mu_dtype, nesterov, **common).transformation()


def adam_optimizer(
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    **common: Any,
) -> Optimizer:
    given = (b1, b2, eps, eps_root)
    b1 = check.scalar("b1", b1, check.BELOW_ONE)
    b2 = check.second_moment_decay("b2", b2)
    eps = check.epsilon("eps", eps)
    eps_root = check.scalar("eps_root", eps_root, check.NON_NEGATIVE)
    nesterov = check.flag("nesterov", nesterov)

    def rule(step: StepInfo) -> rules.Adam:
        t = jnp.asarray(step.number, float)
        return rules.Adam(
            step.learning_rate,
            step.weight_decay,
            *(b1, 1 - b1, b2, 1 - b2, eps, eps_root),
            mu_weight=b1 / (1 - b1 ** (t + 1)) if nesterov else 1 / (1 - b1**t),
            gradient_weight=(1 - b1) / (1 - b1**t) if nesterov else 0.0,
            nu_weight=1 / (1 - b2**t),
            nesterov=nesterov,
        )

    return Optimizer(
        rule=rule,
        state_class=optax.ScaleByAdamState,
        slots=[Slot("mu", check.optional_dtype("mu_dtype", mu_dtype)), Slot("nu", squares=True)],
        hyperparameters=given,
        dtype_argument="`mu_dtype`",
        is_linear_in_rate=True,
        **common,
    )


@takes_options
def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Prefix = None,
    **options: Unpack[Keywords],
) -> Transformation:
    """Lion (Chen et al., 2023), as `optax.lion`::

        p -= learning_rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * p)
        mu = b2 * mu + (1 - b2) * g

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: The weight of `mu` in the direction of a step.
        b2: The decay of the average of the gradients, `mu`.
        mu_dtype: The dtype of `mu`. By default, the parameter's.
        weight_decay: A number, or a schedule of the step count.
        mask: Which leaves decay: a prefix of the parameters' tree that holds booleans, or a
            function that returns one. By default, all.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.lion(0.1, weight_decay=0.0), jnp.ones(3)
    >>> updates, state = tx.update(jnp.array([3.0, 0.0, -0.5]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [0.9 1.  1.1]
    """
    # In Optax, the dtype of `b2` affects the state but not the update, so it is left out.
    given = (b1,)
    b1 = check.scalar("b1", b1, check.FRACTION)
    b2 = check.scalar("b2", b2, check.FRACTION)
    return Optimizer(
        name="lion",
        is_linear_in_rate=True,
        rule=lambda step: rules.Lion(step.learning_rate, step.weight_decay, b1, 1 - b1, b2, 1 - b2),
        state_class=optax.ScaleByLionState,
        slots=[Slot("mu", check.optional_dtype("mu_dtype", mu_dtype))],
        decay=Decay(weight_decay, mask),
        dtype_argument="`mu_dtype`",
        hyperparameters=given,
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


@takes_options
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    **options: Unpack[Keywords],
) -> Transformation:
    """Gradient descent, as `optax.sgd`: `p -= learning_rate * g`, or with `momentum`::

        trace = g + momentum * trace
        p -= learning_rate * (g + momentum * trace if nesterov else trace)

    Without momentum it takes a table's sparse gradient as rows, and any other as it is.

    Args:
        learning_rate: A number, or a schedule of the step count.
        momentum: The decay of `trace`, or None for no state.
        nesterov: Whether to use Nesterov momentum.
        accumulator_dtype: The dtype of `trace`. By default, the parameter's.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.sgd(0.5, momentum=0.9), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([1.0, -2.0]), tx.init(params))
    >>> print(optax.apply_updates(params, updates))
    [0.5 2. ]
    """
    nesterov = check.flag("nesterov", nesterov)
    trace = Slot("trace", check.optional_dtype("accumulator_dtype", accumulator_dtype))
    common: dict[str, Any] = {
        "learning_rate": learning_rate,
        "options": Options(**options),
        "is_linear_in_rate": True,
    }
    if momentum is None:
        return Optimizer(
            name="sgd",
            rule=lambda step: rules.Sgd(step.learning_rate),
            state_class=optax.EmptyState,
            rows=Rows.IF_SPARSE,
            **common,
        ).transformation()
    decay = check.scalar("momentum", momentum, check.MOMENTUM)
    return Optimizer(
        name="sgd",
        rule=lambda step: rules.Momentum(step.learning_rate, decay, nesterov),
        state_class=optax.TraceState,
        slots=[trace],
        hyperparameters=(momentum,),
        dtype_argument="`accumulator_dtype`",
        **common,
    ).transformation()


@takes_options
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    **options: Unpack[Keywords],
) -> Transformation:
    """Adagrad (Duchi et al., 2011), as `optax.adagrad`::

        n += g^2
        p -= learning_rate * g / sqrt(n + eps)

    Args:
        learning_rate: A number, or a schedule of the step count.
        initial_accumulator_value: The first value of `n`.
        eps: Added under the square root, so that nothing is divided by zero.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.adagrad(0.1, initial_accumulator_value=9.0), jnp.ones(1)
    >>> updates, state = tx.update(jnp.array([4.0]), tx.init(params))
    >>> print(optax.apply_updates(params, updates))
    [0.92]
    """
    initial = check.accumulator(initial_accumulator_value)
    epsilon = check.epsilon("eps", eps)
    return Optimizer(
        name="adagrad",
        is_linear_in_rate=True,
        rule=lambda step: rules.Adagrad(step.learning_rate, epsilon),
        state_class=optax.ScaleByRssState,
        slots=[Slot("sum_of_squares", squares=True, initial_value=initial)],
        hyperparameters=(eps,),
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


@takes_options
def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Keywords],
) -> Transformation:
    """RMSProp (Tieleman and Hinton, 2012), as `optax.rmsprop`::

        nu = decay * nu + (1 - decay) * g^2
        p -= learning_rate * g / (sqrt(nu + eps) if eps_in_sqrt else sqrt(nu) + eps)

    `centered` also averages g into `mu`, and puts `max(nu - mu^2, 0)` in the place of `nu`. With
    `bias_correction`, both are first divided by `1 - decay^t`. `momentum` and `nesterov` then act
    on the steps as they do on the gradients in `sgd`.

    Args:
        learning_rate: A number, or a schedule of the step count.
        decay: The decay of the averages.
        eps: Keeps the divisor above zero.
        initial_scale: The first value of `nu`.
        eps_in_sqrt: Whether `eps` is added under the square root, or to it.
        centered: Whether to divide by the gradients' variance, not their mean square.
        momentum: The decay of a trace of the steps, or None for no trace.
        nesterov: Whether to use Nesterov momentum.
        bias_correction: Whether to correct the averages for their start at zero.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.rmsprop(0.1, decay=0.75), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -0.5]), tx.init(params))
    >>> print(optax.apply_updates(params, updates))
    [0.8 1.2]
    """
    given = (decay, eps) if momentum is None else (decay, eps, momentum)
    corrects = check.flag("bias_correction", bias_correction)
    centered, nesterov = check.flag("centered", centered), check.flag("nesterov", nesterov)
    decay = check.scalar("decay", decay, check.BELOW_ONE if corrects else check.FRACTION)
    eps = check.epsilon("eps", eps)
    eps, eps_root = (0.0, eps) if check.flag("eps_in_sqrt", eps_in_sqrt) else (eps, 0.0)
    inertia = 0.0 if momentum is None else check.scalar("momentum", momentum, check.MOMENTUM)
    initial = check.scalar("initial_scale", initial_scale, check.NON_NEGATIVE)

    def rule(step: StepInfo) -> rules.Rmsprop:
        correction = 1 / (1 - decay ** jnp.asarray(step.number, float)) if corrects else 1.0
        # The variance is a difference of two rounded averages. Each gathers the rounding of about
        # 1 / (1 - decay) steps, and a variance below that error would give a huge step by chance.
        error = step.resolution / jnp.maximum(1 - decay, jnp.maximum(step.resolution, 1e-30))
        return rules.Rmsprop(
            step.learning_rate,
            decay,
            1 - decay,
            correction,
            eps,
            eps_root,
            1 + error if centered else 0.0,
            inertia,
            nesterov,
        )

    # Two of the four classes that this state can have are not public in Optax, so the class is
    # taken from a state that Optax makes.
    scaling = (optax.scale_by_stddev if centered else optax.scale_by_rms)(bias_correction=corrects)
    return Optimizer(
        name="rmsprop",
        is_linear_in_rate=momentum is None,
        rule=rule,
        state_class=type(jax.eval_shape(scaling.init, ())),
        last_class=optax.EmptyState if momentum is None else optax.TraceState,
        slots=[
            Slot("nu", squares=True, initial_value=initial),
            *[Slot("mu")] * centered,
            *[Slot("trace")] * (momentum is not None),
        ],
        hyperparameters=given,
        learning_rate=learning_rate,
        options=Options(**options),
    ).transformation()


class FtrlState(NamedTuple):
    """The state of `ftrl`: `sum_of_squares` is the `n` of its formula, and `linear` is `z`.

    >>> print(jk.ftrl(0.1).init(jnp.ones(2))[0].sum_of_squares)
    [0.1 0.1]
    """

    sum_of_squares: optax.Updates
    linear: optax.Updates


@takes_options
def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    lr_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    **options: Unpack[Keywords],
) -> Transformation:
    """FTRL-Proximal (McMahan et al., 2013). With `k = -lr_power`::

        n' = n + g^2
        z += g - (n'^k - n^k) / learning_rate * p
        p = 0 if |z| <= l1 else (sign(z) * l1 - z) / (n'^k / learning_rate + 2 * l2)

    The parameter is a function of the state, so the first step does not keep its initial value.
    A step whose learning rate is 0 changes nothing.

    Args:
        learning_rate: A number, or a schedule of the step count.
        l1: The strength of the L1 penalty, which sets small weights to exactly zero.
        l2: The strength of the L2 penalty.
        lr_power: The power of `n` that scales the rate. It is at most 0, and 0 keeps the rate
            constant.
        initial_accumulator_value: The first value of `n`.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.ftrl(0.1, l1=0.5), jnp.zeros(2)
    >>> updates, state = tx.update(jnp.array([0.1, 2.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [ 0.    -0.074]
    """
    return ftrl_optimizer(
        *(l1, l2, lr_power, initial_accumulator_value),
        name="ftrl",
        learning_rate=learning_rate,
        options=Options(**options),
    )


def ftrl_optimizer(
    l1: Scalar, l2: Scalar, lr_power: Scalar, initial_accumulator_value: Scalar, **common: Any
) -> Transformation:
    if common["learning_rate"] is None:
        raise TypeError("`learning_rate` must be a real number or a schedule, but is None.")
    l1 = check.scalar("l1", l1, check.NON_NEGATIVE)
    l2 = check.scalar("l2", l2, check.NON_NEGATIVE)
    exponent = -check.scalar("lr_power", lr_power, check.NON_POSITIVE)
    initial = check.accumulator(initial_accumulator_value)
    if common["options"].state_dtype in (jnp.int8, jnp.int4):
        warnings.warn(
            f"{common['name']} computes each weight from its state, so with 8-bit or 4-bit state "
            'the weights jump with each rounding, and can diverge. Use `state_dtype="float16"`.',
            stacklevel=2,
        )
    return Optimizer(
        rule=lambda step: rules.Ftrl(step.learning_rate, l1, l2, exponent),
        state_class=FtrlState,
        slots=[Slot("sum_of_squares", squares=True, initial_value=initial), Slot("linear")],
        reads_params=True,
        real_only=True,
        learning_rate_range=check.NON_NEGATIVE,
        **common,
    ).transformation()
