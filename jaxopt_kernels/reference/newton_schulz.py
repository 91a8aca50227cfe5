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

_SMALLEST_SCALE = 1e-8  # Of "aol" and "schatten". Optax does not let `eps` set it.

# These need the first R, and so belong to the first step.
IN_FIRST_STEP = ("aol", "schatten")


class Products(NamedTuple):
    """How matrices are multiplied. The sums are float32 or wider, whatever the factors are."""

    dtype: np.dtype  # Of the factors.
    precision: str | None  # As `jax.default_matmul_precision` takes it.
    in_strips: bool = False  # Whether a symmetric product leaves out one of its four quarters.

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


class _Factor(NamedTuple):
    """A symmetric matrix that is ready for a product.

    Its diagonal is usually far larger than the rest, and most of the product's rounding error would
    come from it. So only the rest is rounded and multiplied as a matrix, and the diagonal is applied
    element by element.
    """

    diagonal: jax.Array
    rest: jax.Array  # Rounded for the product, with zeros on its diagonal.

    @classmethod
    def of(cls, matrix: jax.Array, products: Products) -> "_Factor":
        rest = jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), 0, matrix)
        return cls(jnp.diagonal(matrix, 0, -2, -1), rest.astype(products.dtype))

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> jax.Array:
        places = jnp.arange(self.rest.shape[-1])
        is_diagonal = places[rows, None] == places[None, columns]
        rest = self.rest[..., rows, columns].astype(self.diagonal.dtype)
        return jnp.where(is_diagonal, self.diagonal[..., rows, None], rest)

    def times(self, other: "_Factor", products: Products) -> jax.Array:
        """Both are polynomials in the same R, so their product is symmetric too."""

        def part(rows: slice, columns: slice) -> jax.Array:
            rest = self.rest[..., rows, columns].astype(self.diagonal.dtype)
            return (
                products.of_rows(self.rest[..., rows, :], other.rest[..., columns, :])
                + self.diagonal[..., rows, None] * other.part(rows, columns)
                + rest * other.diagonal[..., None, columns]
            )

        return products.symmetric(part, self.rest.shape[-1])


def _gram(x: jax.Array, products: Products) -> jax.Array:
    return products.symmetric(
        lambda rows, columns: products.of_rows(x[..., rows, :], x[..., columns, :]), x.shape[-2]
    )


def _rescaled(
    x: jax.Array, preconditioning: str, products: Products
) -> tuple[jax.Array, jax.Array]:
    """X and R for the first step, scaled by a bound on the singular values that R gives."""
    # X has any magnitude so far, and float16 has little range. R does not depend on this divisor.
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
    def factor(matrix: jax.Array) -> _Factor:
        return _Factor.of(matrix, products)

    r, identity = factor(gram), jnp.eye(x.shape[-2], dtype=coefficients[0].dtype)
    for step, (a, b, c) in enumerate(coefficients, 1):
        # Both terms take the same rounded R. They nearly cancel, and so do their errors.
        t = factor(a * identity + b * r.part() + c * r.times(r, products))
        q: _Factor = t if step == 1 else factor(t.times(q, products))  # noqa: F821
        if step < len(coefficients):
            r = factor(t.times(factor(r.times(t, products)), products))
    return q.diagonal[..., None] * x + products.of(q.rest, x, "...ij,...jk->...ik")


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
