"""Lookups and bags, against plain loops."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    DTYPES,
    assert_close,
    assert_equal,
    assert_within_last_place,
    normal,
    run_python,
    step_of,
    wide,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify

import jaxopt_kernels as jk

TABLE = normal(0, (6, 3))


def pooling_matrix(ids, lengths, weights, pooling, rows):
    """The matrix whose product with the table is the bags. What is out of range is skipped."""
    matrix, start = np.zeros((len(lengths), rows)), 0
    for bag, length in enumerate(lengths):
        end = min(start + max(length, 0), len(ids))
        members = [i for i in range(start, end) if 0 <= ids[i] < rows]
        for i in members:
            matrix[bag, ids[i]] += weights[i] / (len(members) if pooling == "mean" else 1)
        start = end
    return matrix


EXTREMES = st.sampled_from([2**31 - 1, -(2**31)])


@pytest.mark.costly
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*also builds the dense gradient")
@settings(max_examples=12)
@given(
    st.lists(st.integers(-1, 6) | st.integers(0, 5) | EXTREMES, max_size=20),
    st.lists(st.integers(-1, 5) | st.integers(0, 3) | EXTREMES, max_size=8),
    st.sampled_from(["sum", "mean"]),
    st.booleans(),
    st.sampled_from([1, 20, 140]),
)
def test_any_bags_and_their_step(backend, ids, lengths, pooling, weighted, width):
    table, upstream = normal(0, (6, width)), normal(1, (len(lengths), width))
    weights = normal(2, len(ids)) if weighted else None
    tx = jk.sgd(1.0, backend=backend)

    @jax.jit
    def step(table, ids, lengths):
        bags, pull = jax.vjp(
            lambda t: jk.embedding_bag(
                t, ids, lengths, weights=weights, pooling=pooling, backend=backend
            ),
            table,
        )
        (gradient,) = pull(upstream)
        return bags, gradient, step_of(tx)(table, tx.init(table), gradient)[0]

    got = step(table, np.array(ids, np.int32), np.array(lengths, np.int32))
    matrix = pooling_matrix(
        ids, lengths, wide(weights) if weighted else np.ones(len(ids)), pooling, 6
    )
    gradient = matrix.T @ wide(upstream)
    assert_close(got, (matrix @ wide(table), gradient, wide(table) - gradient), atol=5e-6)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3)])
def test_lookup(shape, dtype, backend):
    table = normal(0, (6, 2, 3), dtype)
    ids = np.random.default_rng(1).integers(-1, 6, shape)
    want = np.concatenate([table, np.zeros_like(table[:1])])[ids]
    assert_equal(jax.jit(lambda t, i: jk.embedding_lookup(t, i, backend=backend))(table, ids), want)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_padded_bags_equal_ragged_ones(pooling, dtype):
    table, weights = normal(0, (6, 3), dtype), normal(1, (4, 3))
    padded = np.array([[-1, -1, -1], [4, -1, 5], [1, 1, 0], [-1, -1, -1]])
    kept = padded >= 0
    got = jk.embedding_bag(table, padded, weights=weights, pooling=pooling, backend="native")
    want = jk.embedding_bag(
        table,
        padded[kept],
        kept.sum(1),
        weights=weights[kept],
        pooling=pooling,
        backend="reference",
    )
    assert_within_last_place(got, want)


def test_bags_with_no_slots_are_zero():
    assert_equal(jk.embedding_bag(TABLE, np.zeros((2, 0), int), pooling="mean"), jnp.zeros((2, 3)))


def plain_bag(table, ids, *, weights):
    return (table[ids] * (weights * (ids >= 0))[..., None]).sum(-2)


IDS = jnp.array([[[1, 2], [2, -1]], [[0, 0], [5, 3]], [[-1, -1], [4, 1]]])


@pytest.mark.wide
@pytest.mark.parametrize(
    "derive",
    [
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.grad(f, 1),
        lambda f: jax.grad(jax.checkpoint(jax.jit(f)), (0, 1)),
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: jax.hessian(f, (0, 1)),
        lambda f: lambda t, w, i: jax.vmap(jax.grad(f), (None, 0, 0))(t, w, i),
        lambda f: jax.grad(lambda t, w, i: jax.vmap(f, (None, 0, 0))(t, w, i).sum(), (0, 1)),
        lambda f: lambda t, w, i: jax.vmap(f, (0, None, None))(jnp.stack([t, -t]), w, i),
    ],
    ids=["grad", "weights", "remat", "forward", "hessian", "per_example", "of_vmap", "tables"],
)
@pytest.mark.version_sensitive
def test_derivatives_and_vmap(derive):
    def run(bag):
        def loss(table, weights, ids):
            return jnp.sin(bag(table, ids, weights=weights)).sum()

        return jax.jit(derive(loss))(TABLE, normal(1, IDS.shape), IDS)

    assert_close(run(jk.embedding_bag), run(plain_bag), atol=1e-5)


@pytest.mark.version_sensitive
def test_vmap_over_ragged_bags():
    ids, lengths = jnp.array([[1, 2, 3], [4, 5, 0]]), jnp.array([[1, 1], [0, 3]])
    got = jax.vmap(lambda i, n: jk.embedding_bag(TABLE, i, n, backend="native"))(ids, lengths)
    assert_close(
        got, jnp.stack([jk.embedding_bag(TABLE, *pair) for pair in zip(ids, lengths, strict=True)])
    )


BAD_VALUES = [
    (jk.embedding_lookup, ([1, 6],), "id 6 is past the end of a table of 6 rows"),
    (jk.embedding_bag, ([[1, 7]],), "id 7 is past the end"),
    (jk.embedding_bag, ([8, 1, 99], [2]), "id 8 is past the end"),
    (jk.embedding_bag, ([1, 2], [1, -1]), "negative length -1"),
    (jk.embedding_bag, ([1, 2], [1, 2]), "add up to 3, but there are only 2 ids"),
    (jk.sparse_gradient, ([6], [[1.0, 2.0, 3.0]]), "id 6 is past the end"),
]


@pytest.mark.parametrize(("function", "arguments", "message"), BAD_VALUES)
@pytest.mark.version_sensitive
def test_bad_values_are_errors_when_concrete_or_under_checkify(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(TABLE, *arguments)
    step = jax.jit(jax.value_and_grad(lambda table, *rest: function(table, *rest).sum()))
    error, _ = checkify.checkify(step)(TABLE, *map(jnp.array, arguments))
    assert message in error.get()


@pytest.mark.version_sensitive
def test_checkify_passes_good_values_and_keeps_earlier_errors():
    def lookup(ids, fine):
        checkify.check(jnp.asarray(fine), "earlier")
        return jk.embedding_bag(TABLE, ids, jnp.array([2]))

    checked = checkify.checkify(jax.jit(lookup))
    assert checked(jnp.array([5, -1, 99]), True)[0].get() is None
    assert "earlier" in checked(jnp.array([5, -1, 99]), False)[0].get()


def test_a_numpy_id_is_checked_before_jax_cuts_it_to_32_bits():
    with pytest.raises(ValueError, match="id 4294967297"):
        jk.embedding_lookup(TABLE, np.array([2**32 + 1]))
    assert_equal(jk.embedding_lookup(TABLE, np.array([1 - 2**32])), jnp.zeros((1, 3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.embedding_lookup(TABLE, [1.0]), "`ids` must be integers"),
        (lambda: jk.embedding_lookup(jnp.ones((2, 2), int), [1]), "`table` must be floating-point"),
        (lambda: jk.embedding_lookup(jnp.ones((0, 2)), [1]), "has the shape (0, 2)"),
        (lambda: jk.embedding_bag(TABLE, [[1]], [1]), "must both be flat"),
        (lambda: jk.embedding_bag(TABLE, [[1]], pooling="max"), "`pooling`"),
        (lambda: jk.embedding_bag(TABLE, [[1]], weights=[1.0]), "`weights` must have the shape"),
        (lambda: jk.sparse_gradient(TABLE, [1], [1.0]), "`values` must have the shape (1, 3)"),
        (
            lambda: jax.eval_shape(jk.embedding_lookup, jax.ShapeDtypeStruct((2**31, 1), "f"), IDS),
            "from 1 to 2147483646 rows",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()


@pytest.mark.costly
def test_a_compiled_step_reports_bad_values_once():
    code = """
import jax, jax.numpy as jnp, jaxopt_kernels as jk
bag = jax.jit(jk.embedding_bag)
for _ in range(3):
    print(bag(jnp.ones(4), jnp.array([1, 77]), jnp.array([-3, 2])))
"""
    result = run_python("-c", code, JAX_PLATFORMS="cpu")
    assert result.stdout == "[0. 1.]\n" * 3
    assert result.stderr.count("the id 77 is out of range, with 4 rows") == 1
    assert result.stderr.count("the bag length -3 is out of range, with 2 ids") == 1
