"""The scalars of a step, as a matrix with a row for each distinct kind of leaf."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._optimizer.definition import StepInfo
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels.reference.rules import RuleClass, Scalar

_RESOLUTIONS = {"int8": 2.0**-4, "uint8": 2.0**-4, "bfloat16": 2.0**-7, "float16": 2.0**-10}


class Scalars:
    """Leaves share a row where they can, so most steps have one or two."""

    def __init__(self, request: Request, factors: Sequence[Scalar]) -> None:
        owns = [
            (factor, leaf.lr_ratio, float(leaf.decayed), _resolution(leaf))
            for factor, leaf in zip(factors, request.leaves, strict=True)
        ]
        distinct = {_key(own): own for own in owns or [(1.0, 1.0, 0.0, 0.0)]}
        numbers = {key: number for number, key in enumerate(distinct)}
        self.rows = [numbers[_key(own)] for own in owns]  # For each leaf.

        factor, ratio, decayed, resolution = map(_column, zip(*distinct.values(), strict=True))
        rate, decay, number, _ = request.info
        rule = request.definition.rule(StepInfo(rate * ratio, decay * decayed, number, resolution))
        self.rule: RuleClass = type(rule)
        self.matrix = functools.cache(functools.partial(_matrix, (factor, *rule), len(distinct)))


def _resolution(leaf: Leaf) -> float:
    return max((_RESOLUTIONS.get(array.dtype.name, 0.0) for array in leaf.state), default=0.0)


def _key(row: tuple[Scalar, ...]) -> Hashable:
    """Tracers cannot be compared, so they are equal only if they are the same object."""
    return tuple(x if isinstance(x, float) else (id(x),) for x in row)


def _column(values: tuple[Scalar, ...]) -> Scalar:
    """The one scalar that all rows share, or else a vector."""
    if all(isinstance(x, float) for x in values):
        return values[0] if len(set(values)) == 1 else np.array(values)
    return values[0] if all(x is values[0] for x in values) else jnp.stack(values)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _matrix(columns: tuple[Scalar, ...], rows: int, dtype: np.dtype) -> jax.Array:
    return jnp.stack([jnp.broadcast_to(jnp.astype(x, dtype), (rows,)) for x in columns], axis=1)
