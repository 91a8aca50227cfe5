"""Multiplies gradients by numbers.

Each product is noted with its gradient and factor, so that the next kernel can do the
multiplication in its own pass.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._optimizer import revision
from jaxopt_kernels._optimizer.changed_calls import Factor
from jaxopt_kernels._tables.sparse_gradient import unrounded
from jaxopt_kernels._xla import notes
from jaxopt_kernels.reference.dtypes import arithmetic_dtype
from jaxopt_kernels.reference.rules import Scalar


def multiplied(
    gradients: Leaves,
    factor_of: Callable[[int], Scalar],
    dtype_of: Callable[[jax.Array], np.dtype] = lambda gradient: gradient.dtype,
) -> Tree:
    """Multiplies each gradient by `factor_of(index)`, where `index` is that of its leaf."""
    # A gradient may already be noted with an earlier factor. Leaves that have the same earlier
    # factor and the same new one share one product of the two, which is kept here by their ids.
    combined: dict[tuple[int, int], Scalar] = {}

    def product_of(gradient: jax.Array, factor: Scalar, unread: jax.Array) -> jax.Array:
        note = notes.Product(unread, factor)
        if earlier := notes.read(gradient, notes.Product):
            if (key := (id(earlier.factor), id(factor))) not in combined:
                combined[key] = earlier.factor * factor
            note = notes.Product(earlier.values, combined[key])
        return notes.attach(_product(note, dtype_of(gradient)), note)

    results = list(gradients.values)
    for index, gradient in gradients.arrays().items():
        factor = factor_of(index)
        product = functools.partial(product_of, gradient, factor)
        results[index] = revision.scaled(unrounded(gradient), Factor(factor), product)
    return gradients.unflatten(results)


def _product(note: notes.Product, dtype: np.dtype) -> jax.Array:
    wide = arithmetic_dtype([dtype])
    convert = jax.lax.convert_element_type
    return convert(jax.lax.mul(convert(note.values, wide), convert(note.factor, wide)), dtype)
