"""The global norm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference.dtypes import widened
from jaxopt_kernels.reference.rules import square

# Brings the largest float32 down to where 2^40 of its squares still add up to a finite sum.
_SHRINK = 2.0**-85


def global_norm(leaves: Sequence[jax.Array]) -> jax.Array:
    """The Euclidean norm of all elements, finite whenever the true norm is."""
    plain = sum(jnp.sum(square(widened(leaf))) for leaf in leaves)
    shrunk = sum(jnp.sum(square(widened(leaf) * _SHRINK)) for leaf in leaves)
    overflowed = jnp.isinf(plain)
    total = jnp.where(overflowed, shrunk, plain)
    # The root's derivative is infinite at zero, where a clip does nothing.
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    return jnp.where(overflowed, root / _SHRINK, root)
