"""`MultiSteps`: Optax's results, in place, with sparse gradients kept as rows."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState
from helpers import (
    BF16,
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

GRADIENTS = [tree(seed) for seed in range(1, 8)]
NAN = tree(9) | {"b": jnp.full(9, jnp.nan)}


def rows(seed):
    return np.random.default_rng(seed).integers(-1, 12, 6), normal(seed, (6, 4))


@pytest.mark.wide
@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("inner", "arguments"),
    [
        (lambda lib: lib.adamw(optax.linear_schedule(0.1, 0.01, 3)), (3,)),
        (lambda lib: optax.chain(lib.clip_by_global_norm(1.0), lib.sgd(0.1, 0.9)), (2, False)),
        (lambda lib: lib.sgd(0.1), (1,)),
        (lambda lib: optax.chain(optax.trace(0.5), lib.adam(0.1)), (lambda step: step + 1,)),
        (
            lambda lib: optax.partition({0: lib.lion(0.1), 1: optax.sgd(0.1)}, {"w": 0, "b": 1}),
            (3,),
        ),
        (lambda lib: optax.adafactor(0.1), (3,)),
        (lambda lib: lib.apply_if_finite(lib.adam(0.1), 2), (3,)),
    ],
    ids=["schedule", "clip and sum", "k = 1", "growing k", "partition", "plain Optax", "nested"],
)
def test_results_and_state_are_optaxs(inner, arguments, transform):
    got = train(jk.MultiSteps(inner(jk), *arguments), tree(0), GRADIENTS, transform=transform)
    assert_close(got, train(optax.MultiSteps(inner(optax), *arguments), tree(0), GRADIENTS))


def test_every_back_end_agrees(backend):
    tx = jk.MultiSteps(ours("adamw", backend), 3, backend=backend)
    want = train(optax.MultiSteps(theirs("adamw"), 3), tree(0), GRADIENTS)
    assert_close(train(tx, tree(0), GRADIENTS), want)


def test_16_bit_gradients_add_up_in_float32():
    gradients = [jnp.ones(1, BF16)] * 300
    tx = jk.MultiSteps(jk.sgd(1.0), 300, use_grad_mean=False)
    assert train(tx, jnp.zeros(1, BF16), gradients)[0] == -300


@pytest.mark.parametrize("mode", MODES)
def test_a_window_is_one_step_in_any_precision(mode):
    dtype, keywords = MODES[mode]
    params, gradient = (normal(seed, (40, 130), dtype) for seed in range(2))
    inner = ours("adamw", **keywords)
    got, state = train(jk.MultiSteps(inner, 2), params, [gradient] * 5)
    assert_equal((got, state.inner_opt_state), train(inner, params, [gradient] * 2))


def test_the_window_after_a_nan_trains(backend):
    inner = ours("adam", backend)
    tx = jk.MultiSteps(jk.apply_if_finite(inner, 3), 2, backend=backend)
    got, _ = train(tx, tree(0), [NAN, tree(1), tree(2), tree(2)])
    assert_close(got, train(inner, tree(0), [tree(2)])[0])


@pytest.mark.parametrize(
    "dropping",
    [
        lambda inner: jk.apply_if_finite(jk.MultiSteps(inner, 2), 3),
        lambda inner: jk.MultiSteps(inner, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
    ids=["apply_if_finite", "should_skip_update_fn"],
)
def test_a_dropped_micro_step_does_not_count(dropping, kernels):
    got, _ = train(dropping(ours("adam")), tree(0), [NAN, tree(1), NAN, tree(2), NAN])
    assert_equal(got, train(jk.MultiSteps(ours("adam"), 2), tree(0), [tree(1), tree(2)])[0])


def test_windows_nest():
    got, _ = train(jk.MultiSteps(jk.MultiSteps(ours("adam"), 2), 3), tree(0), GRADIENTS)
    assert_close(got, train(jk.MultiSteps(ours("adam"), 6), tree(0), GRADIENTS)[0])


def test_flax_takes_it(nnx):
    tx = jk.MultiSteps(jk.sgd(1.0), 2)
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(1)}, tx=tx)
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    for x in (jnp.ones(1), jnp.full(1, 3.0)):
        state = jax.jit(lambda state, x: state.apply_gradients(grads={"w": x}))(state, x)
        step(model, optimizer, x)
        assert tx.has_updated(state.opt_state) == (x[0] == 3)
    assert state.params["w"] == model.kernel[...] == -2


@pytest.mark.parametrize(
    "inner", [lambda: ours("sgd"), lambda: optax.chain(jk.clip_by_global_norm(1), ours("adamw"))]
)
@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.version_sensitive
def test_nothing_is_copied(inner, dtype, guarded):
    tx = jk.MultiSteps(inner(), 4)
    tx = jk.apply_if_finite(tx, 3) if guarded else tx
    params = [jnp.ones((300, 100), dtype) for _ in range(3)]
    program = Program(jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params)
    assert len(program.calls("dense_step")) == 1
    assert program.copies(1000) == []
    norm_scratch = 8192 * (jax.default_backend() == "gpu")
    assert program.temporary_bytes < 10_000 + norm_scratch


def test_members_of_an_ensemble_are_stepped_as_slices(kernels):
    tx = jk.MultiSteps(jk.apply_if_finite(ours("momentum"), 3), 2)

    def member(arrays):
        return train(tx, arrays[0], list(arrays[1:]), transform=lambda step: step)[0]

    stacked = normal(0, (3, 4, 1024))
    want = jnp.stack([jax.jit(member)(own) for own in stacked])
    assert_close(jax.jit(lambda stacked: jax.lax.map(member, stacked))(stacked), want)


@pytest.mark.parametrize("recipe", SPARSE_RECIPES)
def test_appended_rows_give_the_step_of_their_mean(recipe, kernels):
    table, batches = normal(0, (12, 4)), [rows(seed) for seed in range(1, 8)]
    got, state = train_rows(jk.MultiSteps(ours(recipe), 3, sparse_rows=20), table, batches)
    windows = [
        (np.concatenate([i for i, _ in part]), np.concatenate([v for _, v in part]) / 3)
        for part in (batches[:3], batches[3:6])
    ]
    assert_close((got, state.inner_opt_state), train_rows(ours(recipe), table, windows))


def bag_step_of(tx):
    def loss(params, ids):
        bags = jk.embedding_bag(params["table"], ids, weights=ids / 7, pooling="mean")
        return jnp.sum(jnp.sin(bags @ params["head"]))

    return lambda params, state, ids: step_of(tx)(params, state, jax.grad(loss)(params, ids))


def recommender(backend):
    parts = {"table": ours("rowwise", backend), "head": ours("adamw", backend)}
    partition = optax.partition(parts, {name: name for name in parts})
    return jk.apply_if_finite(optax.chain(jk.clip_by_global_norm(1.0), partition), 3)


@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.version_sensitive
def test_a_model_with_bags_trains_as_with_dense_totals_and_makes_nothing_table_sized():
    params = {"table": normal(0, (5000, 8)), "head": normal(1, 8)}
    batches = np.random.default_rng(0).integers(-1, 20, (5, 4, 3))
    sparse = jk.MultiSteps(recommender("native"), 2, sparse_rows={"table": 24, "head": None})
    results = []
    for tx in (sparse, optax.MultiSteps(recommender("reference"), 2)):
        carry, step = (params, tx.init(params)), jax.jit(bag_step_of(tx))
        for ids in batches:
            carry = step(*carry, ids)
        results.append((carry[0], carry[1].inner_opt_state))
    assert_close(*results)

    step = jax.jit(bag_step_of(sparse), donate_argnums=(0, 1))
    program = Program(step, params, sparse.init(params), batches[0])
    assert max(program.sizes("copy|fusion|broadcast")) < 5000
    assert program.temporary_bytes < 20_000


def test_a_dropped_micro_step_appends_no_rows():
    tx, table = jk.MultiSteps(ours("lazy_adam"), 2, sparse_rows=12), normal(0, (12, 4))
    bad = (np.arange(6), jnp.full((6, 4), jnp.inf))
    got, _ = train_rows(jk.apply_if_finite(tx, 3), table, [rows(1), bad, rows(2), bad])
    assert_equal(got, train_rows(tx, table, [rows(1), rows(2)])[0])


def test_a_checkpoint_taken_mid_window_resumes_exactly(tmp_path):
    table, batches = normal(0, (12, 4), BF16), [rows(seed) for seed in range(1, 8)]
    for capacity, recipe in ((18, "lazy_adam"), (None, "adam")):
        tx = jk.MultiSteps(ours(recipe, rounding="stochastic"), 3, sparse_rows=capacity)
        saved, like = train_rows(tx, table, batches[:4]), (table, tx.init(table))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / recipe, saved)
            checkpointer.wait_until_finished()
            by_orbax = checkpointer.restore(tmp_path / recipe, like)
        by_flax = flax.serialization.from_bytes(like, flax.serialization.to_bytes(saved))
        for restored, state in (by_orbax, by_flax):
            got = train_rows(tx, restored, batches[4:], state)
            assert_equal(got, train_rows(tx, table, batches))


def test_too_few_rows_is_an_error_while_tracing():
    tx, table = jk.MultiSteps(ours("rowwise"), 3, sparse_rows={"t": 17}), {"t": jnp.ones((99, 4))}

    def step(gradient):
        return tx.update({"t": gradient()}, tx.init(table), table)

    with pytest.raises(ValueError, match=r"17 for leaf \['t'\].*6 rows each need 18\."):
        jax.jit(lambda r: step(lambda: jk.sparse_gradient(table["t"], *r))).trace(rows(1))
    with pytest.raises(ValueError, match="need 297, since its gradient is dense"):
        jax.jit(lambda g: step(lambda: g)).trace(table["t"])


def test_without_sparse_rows_a_table_is_accumulated_whole_with_a_warning():
    tx, table = jk.MultiSteps(ours("rowwise", "auto"), 2), jnp.ones((12, 4))
    with pytest.warns(jk.DenseGradientWarning, match="sparse_rows"):
        jax.jit(row_step_of(tx)).trace(table, tx.init(table), rows(1))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0,), {}, "`every_k_schedule` must be from 1"),
        ((2.5,), {}, "`every_k_schedule` takes an integer"),
        ((lambda _: 2,), {"sparse_rows": 4}, "needs an integer"),
        ((2,), {"sparse_rows": 0}, "`sparse_rows` must be from 1"),
        ((2,), {"sparse_rows": {"other": 4}}, r"\['other'\] is only in the `sparse_rows`"),
        ((2,), {"accumulator_dtype": "int8"}, "`accumulator_dtype` must be a floating"),
    ],
)
def test_bad_arguments_are_named(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.MultiSteps(jk.sgd(0.1), *arguments, **keywords).init(tree(0))
