"""Differentiation that keeps the gradients of embedding tables sparse."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import Shaped, Tree
from jaxopt_kernels._tables import find_sparse
from jaxopt_kernels._tables.sparse_gradient import each_alone, joined, table_gradient
from jaxopt_kernels._xla import jaxprs, notes, primitive
from jaxopt_kernels._xla.ordering import copy_after


def value_and_grad(
    fun: Callable[..., Tree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Tree]:
    """Differentiates like `jax.value_and_grad`, but keeps tables' gradients sparse in more cases.

    Under `jit`, a table's gradient stays sparse even if the table is looked up several times or not
    at all, or inside an inner `jit` or `remat`. It also does if the lookup is `nn.Embed`,
    `nnx.Embed`, `eqx.nn.Embedding`, `jnp.take` or `table[ids]`, each of which keeps its own rules
    for indices. The values are JAX's, except that the rows of a repeated id are summed in float32,
    where JAX would sum them in 16 bits.

    Args:
        fun: The function to differentiate. It returns a scalar, or with `has_aux` a pair.
        argnums: The positions of the arguments to differentiate by.
        has_aux: Whether `fun` returns a second value, which is passed on.
        holomorphic: Whether `fun` is promised to be holomorphic.
        allow_int: Whether integer arguments may be differentiated by.

    >>> tx = jk.sparse_adagrad(0.5, backend="native")
    >>> @jax.jit
    ... def step(table, ids):
    ...     loss, gradient = jk.value_and_grad(lambda t: t[ids].sum() + t[ids + 1].sum())(table)
    ...     return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    >>> print(step(jnp.ones(4), jnp.array([0])))
    [0.5 0.5 1.  1. ]
    """
    plain = jax.value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun)
    def sparse_value_and_grad(*args: Tree, **kwargs: Tree) -> Tree:
        if not any(map(primitive.is_jit_tracer, jax.tree.leaves((args, kwargs)))):
            # Only `jit` tracers can carry the note that marks a gradient as sparse.
            return plain(*args, **kwargs)

        outputs: list[Tree] = []

        # `make_jaxpr` takes only arrays. So the arguments are closed over, and results that are not
        # arrays are passed out through `outputs`.
        def arrays_only() -> list[jax.Array]:
            value, gradients = plain(*args, **kwargs)
            leaves, structure = jax.tree.flatten((value, gradients))
            traced = [isinstance(leaf, jax.Array) for leaf in leaves]
            others = [None if t else leaf for t, leaf in zip(traced, leaves, strict=True)]
            outputs.extend((structure, others, len(jax.tree.leaves(value))))
            return [leaf for t, leaf in zip(traced, leaves, strict=True) if t]

        body = jaxprs.opened(jax.make_jaxpr(arrays_only)())
        structure, others, first_gradient = outputs
        found = iter(find_sparse.evaluate(body))
        values = [next(found) if other is None else find_sparse.Value(other) for other in others]
        values[:first_gradient] = [x._replace(parts=None) for x in values[:first_gradient]]
        return structure.unflatten(_noted(values))

    return sparse_value_and_grad


def _noted(values: list[find_sparse.Value]) -> list[Shaped]:
    sparse = {
        index: joined(parts or [_no_rows(array)], array.shape[1:])
        for index, (array, parts) in enumerate(values)
        if parts is not None and array.ndim > 0 and array.size != 0
    }
    arrays = [value.array for value in values]
    for index, (features, rows) in sparse.items():
        if rows.dtype.itemsize < 4:
            # JAX sums a repeated id's rows in 16 bits, and would end far from the note's total.
            arrays[index] = table_gradient(features, rows, jax.typeof(arrays[index]))
    if sparse:
        # Every read of a table feeds one of these results. Once they are done, it may be
        # overwritten.
        results = [sparse[i][1] if i in sparse else array for i, array in enumerate(arrays)]
        done = copy_after(jnp.zeros((), jnp.float32), results, "auto")
        for index, (features, rows) in sparse.items():
            notes.attach(arrays[index], notes.Sparse(features, rows, (done,)))
    return arrays


def _no_rows(table: jax.Array) -> notes.Sparse:
    return notes.Sparse(
        each_alone(jnp.full(1, -1), len(table)), jnp.zeros((1, *table.shape[1:]), table.dtype)
    )
