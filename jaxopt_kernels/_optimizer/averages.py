"""Running averages and totals in 16 bits, which a kernel rounds stochastically and in place."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common.states import PrecisionState
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.options import Options
from jaxopt_kernels._optimizer.transformation import DEVICE
from jaxopt_kernels._xla import guards
from jaxopt_kernels._xla.operation import Backend
from jaxopt_kernels.reference.rounding import fold_in
from jaxopt_kernels.reference.rules import Average, Scalar

Arrays = dict[str, jax.Array]  # The keys are the leaves' names, on which the noise depends.


def checked_seed(seed: Scalar) -> Scalar:
    return Options(rounding="stochastic", seed=0 if seed is None else seed).seed


def advanced(
    olds: Arrays,
    values: Arrays,
    rule: Average,
    seeds: tuple[Scalar, ...],
    step: jax.Array,
    backend: Backend,
) -> Arrays:
    """`old + rule.added * value - rule.dropped * old` for each leaf.

    The noise depends on all `seeds`, and so is unrelated to an optimizer's for the same leaf.
    """
    if not olds:
        return {}
    seed = functools.reduce(fold_in, seeds, jnp.uint32(1))
    definition = Definition(
        name="average",
        rule=lambda _: rule,
        state_class=optax.EmptyState,
        learning_rate=None,
        reads_params=True,
        steps_weights=False,
        options=Options(backend=backend, rounding="stochastic", seed=seed),
    )
    state = optax.EmptyState(), optax.EmptyState(), PrecisionState(step, optax.MaskedNode(), {})
    news = optax.apply_updates(olds, DEVICE.update(definition, values, state, olds)[0])
    guard = guards.current()
    return jax.tree.map(guard.note, news, olds) if guard else news
