"""`apply_if_finite`: Optax's results, with one read of the gradients and no copy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    F16,
    MODES,
    SPARSE_RECIPES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    row_step_of,
    step_of,
    theirs,
    train,
    train_rows,
    tree,
)

import jaxopt_kernels as jk


def spoiled(gradients, value=jnp.inf):
    return gradients | {"w": gradients["w"].at[-1, -1].set(value)}


def test_a_skipped_step_leaves_momentum_alone(backend):
    tx = jk.apply_if_finite(jk.sgd(0.1, 0.9, backend=backend), 3, backend=backend)
    params, _ = train(tx, jnp.ones(2), [jnp.array([jnp.inf, 1]), jnp.ones(2)])
    np.testing.assert_allclose(params, [0.9, 0.9], rtol=1e-6)


@pytest.mark.wide
@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "inner",
    [
        lambda lib: lib.adamw(optax.linear_schedule(0.1, 0.01, 5)),
        lambda lib: optax.chain(lib.clip_by_global_norm(1.0), lib.lion(0.1)),
        lambda lib: optax.chain(optax.trace(0.5), lib.adam(0.1), optax.ema(0.5)),
        lambda lib: optax.partition(
            {"w": lib.adam(0.1), "b": optax.rprop(0.1)}, {"w": "w", "b": "b"}
        ),
        lambda lib: optax.inject_hyperparams(lib.sgd)(0.1, 0.9),
        lambda lib: optax.adafactor(0.1),
    ],
    ids=["schedule", "clip", "between Optax's", "partition", "inject", "plain Optax"],
)
def test_results_and_state_are_optaxs(inner, transform):
    gradients = [tree(1), spoiled(tree(2)), spoiled(tree(3), jnp.nan), tree(4), spoiled(tree(5))]
    got = train(jk.apply_if_finite(inner(jk), 2), tree(0), gradients, transform=transform)
    assert_close(got, train(optax.apply_if_finite(inner(optax), 2), tree(0), gradients))


def test_it_gives_up_as_optax_does(backend):
    gradients = [spoiled(tree(1), jnp.nan)] * 2
    got = train(jk.apply_if_finite(ours("adam", backend), 1), tree(0), gradients)
    assert_close(got, train(optax.apply_if_finite(theirs("adam"), 1), tree(0), gradients))
    assert jnp.isnan(got[0]["w"][-1, -1])


@pytest.mark.parametrize("mode", MODES)
def test_a_skipped_step_leaves_no_trace_in_any_precision(mode, kernels):
    dtype, keywords = MODES[mode]
    params, first, second = ({"w": normal(seed, (40, 130), dtype)} for seed in range(3))
    inner = ours("adamw", **keywords)
    got, state = train(jk.apply_if_finite(inner, 3), params, [first, spoiled(first), second])
    assert_equal((got, state.inner_state), train(inner, params, [first, second]))


@pytest.mark.parametrize("recipe", SPARSE_RECIPES)
def test_a_skipped_step_leaves_a_table_alone(recipe, kernels):
    table, inner = normal(0, (50, 4)), ours(recipe)
    good = ([3, 7, 3], normal(1, (3, 4)))
    bad = ([3, 8, 9], good[1].at[2, 0].set(jnp.nan))
    got, state = train_rows(jk.apply_if_finite(inner, 3), table, [good, bad, good])
    assert_equal((got, state.inner_state), train_rows(inner, table, [good, good]))


def test_a_nan_at_a_padding_id_skips_nothing(backend):
    tx = jk.apply_if_finite(ours("rowwise", backend), 3, backend=backend)
    _, state = train_rows(tx, jnp.ones((5, 1)), [([1, -1], [[1.0], [jnp.nan]])])
    assert state.last_finite


def test_the_largest_finite_gradients_are_finite(backend):
    tx = jk.apply_if_finite(optax.identity(), 3, backend=backend)
    gradients = jnp.full(1000, jnp.finfo(jnp.float32).max)
    assert jax.jit(tx.update)(gradients, tx.init(gradients))[1].last_finite


def test_the_updates_of_a_skipped_step_are_zero(backend):
    tx = jk.apply_if_finite(ours("adamw", backend), 3)
    updates, _ = jax.jit(tx.update)(spoiled(tree(1)), tx.init(tree(0)), tree(0))
    assert_equal(updates, optax.tree.zeros_like(tree(0)))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["jit", "remat"])
@pytest.mark.version_sensitive
def test_an_inner_function_that_jax_caches_is_skipped_only_where_it_should_be(wrap):
    plain = ours("momentum")
    inner = optax.GradientTransformation(plain.init, wrap(plain.update))
    skipped, _ = train(jk.apply_if_finite(inner, 3), tree(0), [spoiled(tree(1))])
    assert_equal(skipped, tree(0))
    assert_close(train(inner, tree(0), [tree(1)]), train(plain, tree(0), [tree(1)]))


@pytest.mark.version_sensitive
def test_wrappers_that_share_a_cached_function_each_obey_their_own_flag():
    plain = optax.chain(jk.clip_by_global_norm(1.0), ours("momentum"))
    shared = optax.GradientTransformation(plain.init, jax.jit(plain.update))

    def run(inner):
        txs = [
            jk.MultiSteps(inner, 2),
            jk.apply_if_finite(inner, 3),
            jk.MultiSteps(inner, 3),
            inner,
        ]
        gradients = [[tree(1)] * 2, [spoiled(tree(1))], [tree(1)] * 2, [tree(1)]]
        return [
            train(tx, tree(0), own, transform=lambda step: step)
            for tx, own in zip(txs, gradients, strict=True)
        ]

    assert_close(jax.jit(lambda: run(shared))(), jax.jit(lambda: run(plain))())


@pytest.mark.version_sensitive
def test_under_vmap_each_member_is_skipped_by_itself():
    tx = jk.apply_if_finite(jk.sgd(0.5, 0.9), 3)
    params, gradients = jnp.ones((2, 2)), jnp.array([[jnp.inf, 1], [1, 1]])
    step = jax.jit(jax.vmap(step_of(tx)))
    got, _ = step(params, jax.vmap(tx.init)(params), gradients)
    np.testing.assert_array_equal(got, [[1, 1], [0.5, 0.5]])


def test_float16_loss_scaling():
    scale = 2.0**15
    inner = optax.chain(jk.scale(1 / scale), jk.sgd(2.0**20, master_weights=True))
    params = jnp.ones(2, F16)
    gradients = [jnp.array([jnp.inf, 1], F16), jnp.full(2, 2.0**-30 * scale, F16)]
    got, state = train(jk.apply_if_finite(inner, 3), params, gradients)
    np.testing.assert_array_equal(jk.master_params(state, got), [1 - 2.0**-10] * 2)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.version_sensitive
def test_the_check_shares_the_clips_pass_and_nothing_is_copied(dtype):
    tx = jk.apply_if_finite(optax.chain(jk.clip_by_global_norm(1.0), ours("adamw")), 3)
    params = [jnp.ones((300, 100), dtype) for _ in range(3)]
    program = Program(jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params)
    assert (len(program.calls("global_norm")), len(program.calls("dense_step"))) == (1, 1)
    assert max(program.sizes("copy|fusion|select")) < 1000
    assert program.temporary_bytes < 10_000


@pytest.mark.version_sensitive
def test_a_guarded_table_is_not_copied():
    tx, table = jk.apply_if_finite(ours("lazy_adam"), 3), jnp.ones((10_000, 8))
    step = jax.jit(row_step_of(tx), donate_argnums=(0, 1))
    program = Program(step, table, tx.init(table), (jnp.arange(5), jnp.ones((5, 8))))
    assert max(program.sizes("copy|fusion|select|broadcast")) < 1000


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="`inner` must be a GradientTransformation"):
        jk.apply_if_finite(jk.adam, 3)
    with pytest.raises(ValueError, match="`max_consecutive_errors` must be at least 0"):
        jk.apply_if_finite(jk.adam(0.1), -1)
    with pytest.raises(TypeError, match="not a state of apply_if_finite"):
        jk.apply_if_finite(jk.adam(0.1), 3).update(tree(0), jk.adam(0.1).init(tree(0)))
