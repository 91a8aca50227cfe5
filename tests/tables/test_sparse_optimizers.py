"""The sparse optimizers: kernels, reference and the dense gradient all give one result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    DTYPES,
    F16,
    SPARSE_RECIPES,
    assert_close,
    assert_equal,
    assert_same_change,
    assert_within_last_place,
    normal,
    ours,
    row_step_of,
    step_of,
    train,
    train_rows,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st
from targets import INSTRUCTION_SETS, running_on

import jaxopt_kernels as jk

quiet = pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")


def batch(seed, rows, count, row_shape):
    """Half the ids are one id, and a few are padding."""
    rng = np.random.default_rng(seed)
    ids = np.where(rng.random(count) < 0.5, 3, rng.integers(-2, rows, count))
    return ids, normal(seed, (count, *row_shape))


def summed(table, ids, values):
    dense = np.zeros(table.shape)
    valid = (ids >= 0) & (ids < len(table))
    np.add.at(dense, ids[valid], wide(values)[valid])
    return dense.astype(np.float32)


@pytest.mark.wide
@quiet
@pytest.mark.parametrize("recipe", SPARSE_RECIPES)
def test_kernel_reference_and_dense_gradient_agree(recipe):
    table = normal(0, (400, 13))
    batches = [batch(seed, 400, 600, (13,)) for seed in range(1, 5)]
    got, state = train_rows(ours(recipe), table, batches)
    for want, want_state in (
        train_rows(ours(recipe, "reference"), table, batches),
        train(ours(recipe, "auto"), table, [summed(table, *rows) for rows in batches]),
    ):
        assert_same_change(got, want, table)
        assert_close(state, want_state, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize("recipe", SPARSE_RECIPES)
@pytest.mark.emulated
def test_same_bits_everywhere(recipe):
    def run():
        tx = optax.chain(jk.clip_by_global_norm(9.0, backend="native"), ours(recipe))

        @jax.jit
        def step(tables, ids, values):
            gradients = [jk.sparse_gradient(t, ids, v) for t, v in zip(tables, values, strict=True)]
            return step_of(tx)(tables, tx.init(tables), gradients)

        widths = (150, 64, 5)
        tables = [
            normal(0, (30, width), dtype) for width, dtype in zip(widths, DTYPES, strict=True)
        ]
        ids, _ = batch(1, 30, 700, ())
        return lambda: jax.block_until_ready(
            step(tables, ids, [normal(2, (700, w)) for w in widths])
        )

    with running_on("baseline"):
        compiled = run()
        want = compiled()
    for name in INSTRUCTION_SETS:
        with running_on(name):
            assert_equal(compiled(), want)
    with running_on("emulated CUDA"):
        assert_equal(run()(), want)


@pytest.mark.costly
@pytest.mark.usefixtures("kernels")
@given(
    st.sampled_from(list(SPARSE_RECIPES)),
    st.sampled_from(DTYPES),
    st.sampled_from([(), (1,), (8,), (33,), (128,), (129,), (300,), (3, 5)]),
    st.lists(st.integers(-2, 9) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=1, max_size=40),
)
def test_any_ids_width_and_dtype(recipe, dtype, row_shape, ids):
    table, rows = (
        normal(0, (8, *row_shape), dtype),
        (np.array(ids), normal(1, (len(ids), *row_shape))),
    )
    got, want = (
        train_rows(ours(recipe, backend), table, [rows]) for backend in ("native", "reference")
    )
    assert_within_last_place(got, want)
    untouched = np.setdiff1d(np.arange(8), ids)
    assert_equal(got[0][untouched], table[untouched])


@pytest.mark.gpu
def test_runs_that_cross_tasks_and_one_id_in_half_the_batch():
    table, rows = normal(0, (3000, 64)), batch(1, 3000, 40_000, (64,))
    got, _ = train_rows(jk.sgd(1.0, backend="native"), table, [rows])
    assert_close(got, table - summed(table, *rows), atol=2e-4)
    assert_equal(train_rows(jk.sgd(1.0, backend="native"), table, [rows])[0], got)


def test_the_clip_takes_the_norm_of_the_merged_rows(backend):
    tx = optax.chain(
        jk.scale(2.0), jk.clip_by_global_norm(1.0, backend=backend), jk.sgd(1.0, backend=backend)
    )

    @jax.jit
    def step(params):
        rows = jk.sparse_gradient(params[0], [1, 1, 0, 0], [1.0, 2.0, 5.0, -5.0])
        return step_of(tx)(params, tx.init(params), [rows, jnp.array([4.0])])[0]

    assert_close(step([jnp.zeros(3), jnp.zeros(1)]), [jnp.array([0, -0.6, 0]), jnp.array([-0.8])])


@pytest.mark.parametrize("recipe", ["rowwise_decay", "every_row_adam"])
def test_the_updates_are_a_real_array(recipe, backend):
    table, rows = normal(0, (9, 4)), batch(1, 9, 6, (4,))
    halved, _ = train_rows(optax.chain(ours(recipe, backend), optax.scale(0.5)), table, [rows])
    assert_close(halved, train_rows(ours(recipe, backend, learning_rate=0.05), table, [rows])[0])


def test_duplicates_are_summed_first(backend):
    tx = jk.sparse_adagrad(0.1, eps=0, backend=backend)
    got, state = train_rows(tx, jnp.ones((1, 2)), [([0, 0], [[1.0, 0.0], [2.0, 0.0]])])
    assert_close((got, state[0].sum_of_squares), (jnp.array([[0.9, 1]]), jnp.array([[9.0, 0]])))


def test_duplicates_are_summed_in_float32(backend):
    got, _ = train_rows(
        jk.sgd(1.0, backend=backend), jnp.zeros(1, BF16), [([0] * 1000, jnp.ones(1000, BF16))]
    )
    assert got[0] == -1000


@pytest.mark.wide
@pytest.mark.parametrize("recipe", ["rowwise_decay", "lazy_adam", "sparse_ftrl"])
@pytest.mark.parametrize(
    ("ids", "values"),
    [([-1, -1], [1.0, np.nan]), (np.zeros(0, int), []), ([2, 2, 0], [3.0, -3.0, 0.0])],
    ids=["padding", "none", "zero sum"],
)
def test_rows_with_no_gradient_are_untouched(recipe, ids, values, backend):
    tx = ours(recipe, backend)
    table, state = train_rows(ours(recipe), normal(0, 3), [([0, 1, 2], [1.0, 2.0, 3.0])])
    got, new_state = train_rows(tx, table, [(ids, values)], state)
    arrays = lambda tree: [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim]  # noqa: E731
    assert_equal(arrays((got, new_state)), arrays((table, state)))


@pytest.mark.parametrize(("lazy", "want"), [(True, [0.9, 0.925586]), (False, [0.832996, 0.925586])])
def test_lazy_and_exact_adam(lazy, want, backend):
    tx = jk.sparse_adam(0.1, lazy=lazy, backend=backend)
    assert_close(train_rows(tx, jnp.ones(2), [([0], [1.0]), ([1], [1.0])])[0], jnp.array(want))


def test_ftrl_keeps_the_rows_it_does_not_touch(backend):
    got, _ = train_rows(jk.sparse_ftrl(0.1, backend=backend), jnp.full(2, 2.0), [([1], [1.0])])
    assert_close(got, jnp.array([2, 1.30163]))


@pytest.mark.parametrize(("decoupled", "want"), [(False, -1.1), (True, -1.1 + 0.2 + 0.1 * 2)])
def test_weight_decay_on_whole_float32_vectors(decoupled, want, target):
    tx = jk.rowwise_adagrad(0.1, weight_decay=2.0, decoupled=decoupled, backend="native")
    got, _ = train_rows(
        tx, jnp.full((1, 64), -1.0), [([0], jnp.full((1, 64), -1.0 if decoupled else 3.0))]
    )
    assert_close(got, jnp.full((1, 64), want))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_ids_of_any_integer_type(dtype, backend):
    huge = [np.iinfo(dtype).max, *([2**32 + 1] if np.dtype(dtype).itemsize == 8 else [])]
    with jax.enable_x64():
        rows = np.array([2, *huge], dtype), np.ones(1 + len(huge), np.float32)
        got, _ = train_rows(jk.sgd(1.0, backend=backend), jnp.zeros(3, jnp.float32), [rows])
    assert_equal(got, jnp.array([0.0, 0.0, -1.0]))


@pytest.mark.large
def test_a_row_past_two_to_the_31_elements():
    table, tx = jnp.ones((2**24 + 2, 128), F16), jk.rowwise_adagrad(0.5, backend="native")
    rows = jnp.array([2**24 + 1], jnp.uint32), jnp.ones((1, 128))
    table, _ = jax.jit(row_step_of(tx), donate_argnums=0)(table, tx.init(table), rows)
    assert np.flatnonzero(np.asarray(table)[:, 0] != 1).tolist() == [2**24 + 1]
    assert np.all(jk.embedding_lookup(table, rows[0], backend="native") == 0.5)


def test_a_float64_table_runs_the_reference():
    with jax.enable_x64():
        got, _ = train_rows(jk.rowwise_adagrad(0.1, eps=0), jnp.ones((2, 2)), [([1], [[3.0, 4.0]])])
        assert_close(got, 1 - 0.1 * np.array([[0, 0], [3, 4]]) / 12.5**0.5, rtol=1e-14, atol=0)


def test_a_leaf_with_no_rows_is_refused():
    with pytest.raises(ValueError, match=r"leaf \['bias'\] is 0-d"):
        jk.rowwise_adagrad(0.1).init({"bias": jnp.zeros(())})
