"""The scalars of a step, as a matrix with a row for each distinct factor, ratio and mask."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._optimizer.request import Request
from jaxopt_kernels.reference.rules import RuleClass, Scalar


class Scalars:
    """Leaves share a row where they can, so most steps have one or two."""

    def __init__(self, request: Request, factors: Sequence[Scalar]) -> None:
        owns = [
            (factor, leaf.lr_ratio, float(leaf.decayed))
            for factor, leaf in zip(factors, request.leaves, strict=True)
        ]
        distinct = {_key(own): own for own in owns or [(1.0, 1.0, 0.0)]}
        numbers = {key: number for number, key in enumerate(distinct)}
        self.rows = [numbers[_key(own)] for own in owns]  # For each leaf.

        factor, ratio, decayed = map(_column, zip(*distinct.values(), strict=True))
        rate, decay, _ = info = request.info
        rule = request.definition.rule(
            info._replace(learning_rate=rate * ratio, weight_decay=decay * decayed)
        )
        self.rule: RuleClass = type(rule)
        self.matrix = functools.cache(functools.partial(_matrix, (factor, *rule), len(distinct)))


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
