"""The global norm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype, widened
from jaxopt_kernels.reference.rules import Scalar, square


def _shrink(x: jax.Array) -> float:
    """Brings the largest number down to where 2^40 of its squares still add up to a finite sum."""
    return 2.0 ** -(jnp.finfo(x.dtype).maxexp // 2 + 21)


def sums_of_squares(leaves: Sequence[jax.Array]) -> tuple[Scalar, Scalar]:
    """The plain sum, and a shrunk one for when that overflows."""
    dtype = real_dtype(arithmetic_dtype(leaf.dtype for leaf in leaves))
    wide = [leaf.astype(jnp.promote_types(dtype, widened(leaf).dtype)) for leaf in leaves]
    plain = sum(jnp.sum(square(leaf)) for leaf in wide)
    return plain, sum(jnp.sum(square(leaf * _shrink(leaf))) for leaf in wide)


def root(plain: jax.Array, shrunk: jax.Array) -> jax.Array:
    """The norm from those sums, held to the dtype's largest value if every element is finite."""
    overflowed = jnp.isinf(plain)
    total = jnp.where(overflowed, shrunk, plain)
    # The root's derivative is infinite at zero, where a clip does nothing.
    norm = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    restored = jnp.minimum(norm / _shrink(plain), jnp.finfo(plain.dtype).max)
    return jnp.where(overflowed & jnp.isfinite(shrunk), restored, norm)


def global_norm(leaves: Sequence[jax.Array]) -> jax.Array:
    """The Euclidean norm of all elements."""
    return root(*sums_of_squares(leaves))
