"""The same call again, with its updates scaled, or with parameters that `update` did not get."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._optimizer import scalars
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.tape import Taped


class Factor(NamedTuple):
    number: Scalar
    divides: bool = False


Factors = tuple[Factor, ...]


def key_of(factors: Factors) -> Hashable:
    return scalars.key_of([x for factor in factors for x in factor])


def changed(
    call: Call, factors: Mapping[int, Factors], params: Mapping[int, jax.Array | None]
) -> Call | None:
    """The call with each leaf's update scaled by its `factors`, and added to its `params`.

    Both mappings are keyed by the leaf's index. Returns None if a tape has no room for a factor.
    """
    step, matrix, inputs = call.step, call.scalars, dict(call.inputs)
    plans = dict(zip(inputs, step.leaves, strict=True))
    if any(factors.values()):
        kinds = {i: (plan.row, key_of(factors[i])) for i, plan in plans.items()}
        examples = {kind: i for i, kind in kinds.items()}
        rows = {kind: row for row, kind in enumerate(examples)}
        column = shards.stacked([_product(factors[i], matrix.dtype) for i in examples.values()])[
            :, None
        ]
        matrix = matrix[np.array([row for row, _ in examples])]
        numbers = matrix.shape[1] - 1
        if step.rule is Taped:
            matrix = jnp.hstack([matrix, column])
        else:  # The first scalar of a rule that is linear in its rate is that rate.
            matrix = jnp.hstack([matrix[:, :1], matrix[:, 1:2] * column, matrix[:, 2:]])
        for i, plan in plans.items():
            tape = plan.tape.times(numbers) if plan.tape and factors[i] else plan.tape
            if plan.tape and not tape:
                return None
            plans[i] = plan._replace(row=rows[kinds[i]], tape=tape, factors=len(factors[i]))
    for i, param in params.items():
        gradient = inputs[i].gradient
        if param is not None and param.dtype in {*KERNEL_DTYPES, gradient.dtype}:
            if isinstance(step, DenseStep):
                param = shards.resharded(param, shards.spec_of(gradient), gradient)
            inputs[i] = inputs[i]._replace(param=param)
            about = plans[i].about._replace(to_fusion=None)
            plans[i] = plans[i]._replace(writes_param=True, about=about)
    return call._replace(
        step=dataclasses.replace(step, leaves=tuple(plans.values())),
        scalars=matrix,
        inputs={i: shards.varied_alike(arrays, matrix) for i, arrays in inputs.items()},
    )


def _product(factors: Factors, dtype: np.dtype) -> jax.Array:
    """Multiplies the factors in `dtype`, which is that of the step's scalars.

    The factors' own dtype may be too narrow to hold their product.
    """
    product = jnp.ones((), dtype)
    for number, divides in factors:
        product = (jnp.divide if divides else jnp.multiply)(product, jnp.asarray(number, dtype))
    return product
