"""The global norm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference.dtypes import arithmetic_dtype, real_dtype, widened
from jaxopt_kernels.reference.rules import Scalar, square


def _shrink(x: jax.Array) -> float:
    """Returns a factor that keeps a sum of squares in the dtype of x from overflowing.

    Once the dtype's largest number is multiplied by it, 2^40 of its squares still have a finite
    sum.
    """
    return 2.0 ** -(jnp.finfo(x.dtype).maxexp // 2 + 21)


def sums_of_squares(leaves: Sequence[jax.Array]) -> tuple[Scalar, Scalar]:
    """Returns the sum of squares, and a second sum to use if the first overflows.

    For the second, each element is multiplied by `_shrink` before it is squared.
    """
    dtype = real_dtype(arithmetic_dtype(leaf.dtype for leaf in leaves))
    wide = [leaf.astype(jnp.promote_types(dtype, widened(leaf).dtype)) for leaf in leaves]
    plain = sum(jnp.sum(square(leaf)) for leaf in wide)
    return plain, sum(jnp.sum(square(leaf * _shrink(leaf))) for leaf in wide)


def root(plain: jax.Array, shrunk: jax.Array) -> jax.Array:
    """Returns the norm, given the two results of `sums_of_squares`.

    If every element is finite, so is the norm: it is capped at the dtype's largest value.
    """
    overflowed = jnp.isinf(plain)
    total = jnp.where(overflowed, shrunk, plain)
    # The square root has an infinite derivative at zero. A clip does nothing there, so the two
    # `where`s keep that infinity out of its derivative.
    norm = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    restored = jnp.minimum(norm / _shrink(plain), jnp.finfo(plain.dtype).max)
    return jnp.where(overflowed & jnp.isfinite(shrunk), restored, norm)


def global_norm(leaves: Sequence[jax.Array]) -> jax.Array:
    """The Euclidean norm of all elements."""
    return root(*sums_of_squares(leaves))
