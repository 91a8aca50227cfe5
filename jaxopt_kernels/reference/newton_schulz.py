"""The Newton-Schulz iteration, which moves every singular value of a matrix towards 1.

With R = X X', a step with the coefficients (a, b, c) is

    T = a I + b R + c R R,    X <- T X.

That is the standard form. X is wide, so the two products that involve it cost the most. The Gram
form (Dao-AILab, 2026) takes a *chunk* of several steps on the small square matrices alone,

    Q <- T Q,    R <- T R T,

and only then computes X <- Q X. R's rounding errors grow by about a^2 in each step, so a chunk must
be short. A chunk of one step is the standard form.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference.rules import Scalar, square

# The lower limit on the bound by which the "aol" and "schatten" preconditionings scale X. It is a
# constant, because Optax does not let `eps` set it.
_SMALLEST_SCALE = 1e-8

# These preconditionings need the first R, so they are applied as part of the first step.
IN_FIRST_STEP = ("aol", "schatten")


class Products(NamedTuple):
    """How matrices are multiplied. The sums are float32 or wider, whatever the factors are."""

    dtype: np.dtype  # Of the factors.
    precision: str | None  # As `jax.default_matmul_precision` takes it.
    has_few_bits: bool  # Whether the dtype or the precision rounds them to less than float32.
    # Whether a symmetric product computes only three quarters, and mirrors one to get the fourth.
    in_strips: bool

    def of(self, left: jax.Array, right: jax.Array, subscripts: str) -> jax.Array:
        wide = jnp.promote_types(self.dtype, jnp.float32)
        return jnp.einsum(
            subscripts,
            left.astype(self.dtype),
            right.astype(self.dtype),
            precision=self.precision if wide == self.dtype else "default",
            preferred_element_type=wide,
        )

    def of_rows(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """`left` times the conjugate transpose of `right`."""
        return self.of(left, right.conj(), "...ik,...jk->...ij")

    def symmetric(self, part: Callable[[slice, slice], jax.Array], size: int) -> jax.Array:
        """The whole of a symmetric matrix, from a function that computes some rows and columns."""
        if not self.in_strips:
            return part(slice(None), slice(None))
        upper, lower = slice(size // 2), slice(size // 2, None)
        top = part(upper, slice(None))
        bottom = jnp.concatenate([top[..., lower].mT.conj(), part(lower, lower)], -1)
        return jnp.concatenate([top, bottom], -2)


class Run(NamedTuple):
    """Chunks of one length, which follow each other."""

    steps: int  # In each chunk.
    chunks: Scalar  # It may be traced.


class _Symmetric(NamedTuple):
    """A symmetric matrix, as a diagonal one plus the rest.

    The diagonal is usually far larger than the rest, and most of a product's rounding error would
    come from it. So it is applied element by element, and only the rest is multiplied as a matrix.
    """

    diagonal: jax.Array | None  # A column, or one number for all rows. None is zero.
    rest: jax.Array

    def rounded(self, products: Products) -> "_Symmetric":
        """Rounds the matrix to the dtype in which it enters a product.

        If the products have few bits, the diagonal of `rest` is first moved into `diagonal`, where
        it is not rounded. With more bits, that is not worth its cost.
        """
        if not products.has_few_bits:
            return self._replace(rest=self.rest.astype(products.dtype))
        moved = jnp.diagonal(self.rest, 0, -2, -1)[..., None]
        rest = jnp.where(jnp.eye(self.rest.shape[-1], dtype=bool), 0, self.rest)
        diagonal = moved if self.diagonal is None else self.diagonal + moved
        return _Symmetric(diagonal, rest.astype(products.dtype))

    def times(self, other: "_Symmetric", products: Products) -> "_Symmetric":
        """Multiplies two matrices. Both are polynomials in R, so the product is symmetric too."""
        size = self.rest.shape[-1]

        def part(rows: slice, columns: slice) -> jax.Array:
            total = products.of_rows(self.rest[..., rows, :], other.rest[..., columns, :])
            if self.diagonal is not None:
                total += _some_of(self.diagonal, rows) * other.rest[..., rows, columns]
            if other.diagonal is not None:
                total += self.rest[..., rows, columns] * _some_of(other.diagonal, columns).mT
            return total

        if self.diagonal is None or other.diagonal is None:
            return _Symmetric(None, products.symmetric(part, size))
        return _Symmetric(self.diagonal * other.diagonal, products.symmetric(part, size))


def _some_of(diagonal: jax.Array, rows: slice) -> jax.Array:
    return diagonal[..., rows, :] if diagonal.ndim else diagonal.reshape(1, 1)


def _gram(x: jax.Array, products: Products) -> jax.Array:
    return products.symmetric(
        lambda rows, columns: products.of_rows(x[..., rows, :], x[..., columns, :]), x.shape[-2]
    )


def _rescaled(
    x: jax.Array, preconditioning: str, products: Products
) -> tuple[jax.Array, jax.Array]:
    """X and R for the first step, scaled by a bound on the singular values that R gives."""
    # X is not yet normalised, and float16 has little range. So each row is divided by its largest
    # magnitude for the product, and R is multiplied back afterwards. That leaves R independent of
    # the divisor, which therefore needs no derivative.
    largest = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    largest = jnp.where(largest > jnp.finfo(largest.dtype).tiny, largest, 1)
    r = _gram(x / largest, products) * (largest * largest.mT)
    if preconditioning == "aol":
        bound = jnp.abs(r).sum(-1, keepdims=True)
    else:
        bound = jnp.sqrt(square(r).sum((-2, -1), keepdims=True))
    scale = jax.lax.rsqrt(jnp.maximum(bound, _SMALLEST_SCALE))
    return x * scale, r * scale * scale.mT


def _chunk(
    x: jax.Array, gram: jax.Array, coefficients: list[jax.Array], products: Products
) -> jax.Array:
    r, q = _Symmetric(None, gram).rounded(products), None
    for step, (a, b, c) in enumerate(coefficients, 1):
        # Both terms take the same rounded R. They nearly cancel, and so do their errors.
        diagonal = a if r.diagonal is None else a + (b + c * r.diagonal) * r.diagonal
        t = _Symmetric(diagonal, b * r.rest + c * r.times(r, products).rest).rounded(products)
        q = t if q is None else t.times(q, products).rounded(products)
        if step < len(coefficients):
            r = t.times(r.times(t, products).rounded(products), products).rounded(products)
    assert q is not None
    assert q.diagonal is not None
    return products.of(q.rest, x, "...ij,...jk->...ik") + q.diagonal * x


def orthogonalized(
    x: jax.Array,
    coefficients: jax.Array,
    eps: Scalar,
    preconditioning: str,
    runs: tuple[Run, ...],
    products: Products,
) -> jax.Array:
    """`x` is a stack of matrices, none of them taller than wide.

    `coefficients` has a row for each step, or is one row for all. With a preconditioning that is
    `IN_FIRST_STEP`, the first run has at most one chunk.
    """
    if preconditioning == "frobenius":
        x = x / (jnp.sqrt(square(x).sum((-2, -1), keepdims=True)) + eps)
    elif preconditioning == "spectral":
        x = x / (jnp.linalg.norm(x, 2, (-2, -1), keepdims=True) + eps)

    def after(x: jax.Array, run: Run, first_step: Scalar, rescales: bool) -> jax.Array:
        def chunk(index: Scalar, x: jax.Array) -> jax.Array:
            steps = (first_step + index * run.steps + i for i in range(run.steps))
            rows = [coefficients if coefficients.ndim == 1 else coefficients[i] for i in steps]
            if rescales:
                return _chunk(*_rescaled(x, preconditioning, products), rows, products)
            return _chunk(x, _gram(x, products), rows, products)

        if isinstance(run.chunks, int) and run.chunks < 2:
            return chunk(0, x) if run.chunks else x
        return jax.lax.fori_loop(0, run.chunks, chunk, x)

    taken = 0
    for index, run in enumerate(runs):
        x = after(x, run, taken, index == 0 and preconditioning in IN_FIRST_STEP)
        taken += run.steps * run.chunks
    return x
