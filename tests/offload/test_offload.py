"""Offloaded state gives the bits of the same optimizer in memory."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulation import emulated_cuda
from flax.training.train_state import TrainState
from helpers import (
    BF16,
    F32,
    MODES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
    train,
    tree,
)
from hypothesis import strategies as st
from offloading import BUDGET, advance, gradients, in_memory, model, on_disk

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native


def assert_same_run(tx, plain, params, steps, folder, **keywords):
    want = train(plain, params, steps, **keywords)
    new_params, state = train(tx, params, steps, **keywords)
    assert_equal((new_params, in_memory(state, want[1], folder)), want)


@pytest.mark.parametrize(
    "recipe", ["adamw", "lion", "sgd", "nesterov", "adagrad", "ftrl", "centered"]
)
def test_every_rule(recipe, offloaded, tmp_path):
    assert_same_run(offloaded(ours(recipe)), ours(recipe), model(0), gradients(3), tmp_path)


@pytest.mark.wide
@pytest.mark.parametrize("mode", MODES)
def test_every_precision_mode(mode, offloaded, tmp_path):
    dtype, keywords = MODES[mode]
    tx = ours({"float16": "ftrl", "int8": "rmsprop_all"}.get(mode, "adamw"), **keywords)
    # A row of scaled state cannot be split on its way from host memory.
    budget = 4 * BUDGET if mode in ("int8", "float16") else BUDGET
    assert_same_run(offloaded(tx, budget), tx, model(0, dtype), gradients(2, dtype), tmp_path)


@pytest.mark.gpu
def test_a_budget_whose_buffers_are_divided(tmp_path):
    params, *steps = (normal(seed, (2001, 1001)) for seed in range(3))
    tx = on_disk(tmp_path, budget=13 * 2**20)
    assert_same_run(tx, ours("adamw"), params, steps, tmp_path)


def test_leaves_with_and_without_state(offloaded, tmp_path):
    params, *steps = ([tree(seed, BF16), tree(seed)] for seed in range(3))
    tx = ours("sgd", master_weights=True)
    assert_same_run(offloaded(tx), tx, params, steps, tmp_path)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("mode", ["stochastic", "master"])
def test_the_reference(mode, offloaded, tmp_path):
    dtype, keywords = MODES[mode]
    tx = jk.apply_if_finite(ours("nesterov", "reference", **keywords), 3)
    steps = [model(1, dtype), model(2, dtype) | {"one": jnp.array(jnp.inf, dtype)}]
    assert_same_run(offloaded(tx), tx, model(0, dtype), steps, tmp_path)


def _clipped(tx):
    return optax.chain(jk.clip_by_global_norm(1.0), tx)


WRAPPERS = {
    "chain": _clipped,
    "ema after": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "MultiSteps": lambda tx: jk.MultiSteps(_clipped(tx), 2),
    "apply_if_finite": lambda tx: jk.apply_if_finite(tx, 3),
    "both": lambda tx: jk.MultiSteps(jk.apply_if_finite(tx, 3), 2),
    "optax.apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, lambda p: jax.tree.map(lambda x: x.ndim == 2, p)),
}


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize("name", WRAPPERS)
def test_inside_a_wrapper(name, offloaded, tmp_path):
    wrap, steps = WRAPPERS[name], gradients(5)
    if "finite" in name or name == "both":
        steps[1] = steps[1] | {"one": jnp.array(jnp.nan)}
    tx = ours("adamw")
    assert_same_run(wrap(offloaded(tx)), wrap(tx), model(0), steps, tmp_path)


@pytest.mark.emulated
@pytest.mark.further
@pytest.mark.parametrize(
    ("test", "case"),
    [
        (test_every_precision_mode, "int8"),
        (test_every_precision_mode, "float16_master"),
        (test_inside_a_wrapper, "ema after"),
        (test_inside_a_wrapper, "both"),
    ],
)
def test_on_emulated_cuda(test, case, offloaded, tmp_path):
    """A case for each kind of operand that offload must cut up or skip."""
    with emulated_cuda():
        test(case, offloaded, tmp_path)


@pytest.mark.parametrize(
    "tx",
    [
        _clipped(ours("adamw", learning_rate=optax.linear_schedule(0.1, 0, 9))),
        jk.MultiSteps(ours("lion"), 2),
        optax.inject_hyperparams(jk.adagrad)(0.1, initial_accumulator_value=3.0),
    ],
    ids=["chain", "MultiSteps", "inject_hyperparams"],
)
def test_around_a_wrapper(tx, offloaded, tmp_path):
    own = offloaded(tx)
    want = train(tx, tree(0), [tree(1), tree(2)])
    params, state = train(own, tree(0), [tree(1), tree(2)], jax.jit(own.init)(tree(0)))
    assert_equal((params, in_memory(state, want[1], tmp_path)), want)


def test_around_a_partition_in_which_one_optimizer_has_a_state(offloaded, tmp_path):
    for labels in ({"w": 0, "b": 1}, {"w": 1, "b": 0}):
        tx = optax.partition({0: ours("sgd"), 1: ours("adam"), 2: ours("sgd")}, labels)
        assert_same_run(offloaded(tx), tx, tree(0), [tree(1), tree(2)], tmp_path)
        jk.remove_offloaded(tmp_path / "scratch")


@pytest.mark.wide
@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["inner jit", "remat"])
@pytest.mark.version_sensitive
def test_offloads_that_share_a_cached_function_keep_to_their_own_places(wrap, transform, tmp_path):
    plain = ours("adamw")
    shared = optax.GradientTransformation(jax.jit(plain.init), wrap(plain.update))
    txs = [
        on_disk(tmp_path / "a", shared),
        on_disk(tmp_path / "b", shared),
        shared,
        jk.offload(shared),
    ]
    steps = [transform(step_of(tx)) for tx in txs]
    carries = [(tree(seed), tx.init(tree(seed))) for seed, tx in enumerate(txs)]
    for gradient in (tree(7), tree(8), tree(9)):
        carries = [step(*carry, gradient) for step, carry in zip(steps, carries, strict=True)]
    for seed, (params, state) in enumerate(carries):
        want = train(plain, tree(seed), [tree(7), tree(8), tree(9)])
        assert_close((params, in_memory(state, want[1], tmp_path)), want)
    kinds = [state[0].mu["w"].sharding.memory_kind for _, state in carries[2:]]
    assert kinds == ["device", "pinned_host"]


@pytest.mark.version_sensitive
def test_a_skipped_step_of_a_cached_function_changes_nothing(offloaded, tmp_path):
    plain = ours("adamw")
    tx = offloaded(optax.GradientTransformation(plain.init, jax.jit(plain.update)))
    steps = [tree(1), tree(2) | {"b": jnp.full(9, jnp.nan)}, tree(3)]
    assert_same_run(*(jk.apply_if_finite(own, 3) for own in (tx, plain)), tree(0), steps, tmp_path)


def test_optax_multi_steps_drops_results(tmp_path):
    tx, plain = (optax.MultiSteps(own, 3) for own in (on_disk(tmp_path), ours("adamw")))
    assert_same_run(tx, plain, model(0), gradients(7), tmp_path)


@pytest.mark.version_sensitive
def test_eagerly(offloaded, tmp_path):
    tx, plain = (jk.MultiSteps(own, 2) for own in (offloaded(ours("adam")), ours("adam")))
    assert_same_run(tx, plain, tree(0), [tree(1)] * 4, tmp_path, transform=lambda step: step)


@pytest.mark.version_sensitive
def test_in_a_scan(offloaded):
    def run(tx):
        step = lambda carry, g: (step_of(tx)(*carry, g), None)  # noqa: E731
        scan = jax.jit(lambda carry, gs: jax.lax.scan(step, carry, gs)[0][0])
        return scan((normal(0, 99), tx.init(normal(0, 99))), normal(1, (5, 99)))

    assert_equal(run(offloaded(ours("adamw"))), run(ours("adamw")))


def test_a_gradient_of_none_leaves_its_state(offloaded, tmp_path):
    steps = [tree(1), tree(2) | {"w": None}, tree(3)]
    params = tree(0) | {"frozen": None}
    steps = [own | {"frozen": None} for own in steps]

    def run(tx):
        state, new = tx.init(params), params
        for gradient in steps:
            new, state = jax.jit(step_of(tx, jk.apply_updates))(new, state, gradient)
        return new, state

    want, (got, state) = run(ours("adamw")), run(offloaded(ours("adamw")))
    assert_equal((got, in_memory(state, want[1], tmp_path)), want)


def test_flax_train_state_and_nnx(offloaded, nnx, tmp_path):
    def trained(tx):
        layer = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)

        @nnx.jit
        def step(layer, optimizer):
            optimizer.update(layer, nnx.grad(lambda m: (m(jnp.ones(8)) ** 2).sum())(layer))

        step(layer, optimizer)
        jk.save_offloaded(tmp_path / "nnx.jk", optimizer.opt_state)
        optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
        optimizer.opt_state = jk.restore_offloaded(tmp_path / "nnx.jk", optimizer.opt_state)
        step(layer, optimizer)

        state = TrainState.create(apply_fn=None, params={"w": layer.kernel[...]}, tx=ours("sgd"))
        return jax.jit(lambda s: s.apply_gradients(grads=s.params))(state).params

    assert_equal(trained(offloaded(ours("adamw"))), trained(ours("adamw")))


@hypothesis.settings(max_examples=6)
@hypothesis.given(
    shapes=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 700)), min_size=1, max_size=4),
    mode=st.sampled_from(sorted(MODES)),
    budget=st.integers(BUDGET, 4 * BUDGET),
)
def test_any_shapes_and_budget(shapes, mode, budget, tmp_path_factory):
    (dtype, keywords), folder = MODES[mode], tmp_path_factory.mktemp("any")
    params, *steps = ([normal(seed, shape, dtype) for shape in shapes] for seed in range(3))
    tx = ours("adagrad", **keywords)
    assert_same_run(on_disk(folder, tx, budget), tx, params, steps, folder)


def donated_step(tx, params):
    step = jax.jit(step_of(tx), donate_argnums=(0, 1))
    return Program(step, params, tx.init(params), params)


@pytest.mark.version_sensitive
def test_a_step_is_in_place_and_within_the_budget(offloaded):
    program = donated_step(_clipped(offloaded(ours("adamw"))), [jnp.ones((1024, 1024))] * 3)
    assert program.temporary_bytes <= BUDGET
    assert program.copies(at_least=1024 * 1024) == []


@pytest.mark.emulated
def test_host_state_stays_pinned_and_visits_the_device_in_pieces():
    with emulated_cuda():
        tx = jk.offload(ours("adamw", master_weights=True), memory_budget=BUDGET)
        params = model(0, BF16)
        calls = donated_step(tx, params).calls("dense_step")
        states = tx.init(params), train(tx, params, [params])[1]
    for state in states:
        arrays = jax.tree.leaves((state[0].mu, state[0].nu, state[-1].remainders))
        assert {x.sharding.memory_kind for x in arrays} == {"pinned_host"}
    assert len(calls) > 3
    assert not any("[700,256]" in call or "[179200]" in call for call in calls)


@pytest.mark.version_sensitive
def test_state_on_the_device_moves_to_the_host():
    params, state = advance(ours("adamw"), tree(0), ours("adamw").init(tree(0)))
    got = advance(jk.offload(ours("adamw")), params, state)
    assert got[1][0].mu["w"].sharding.memory_kind == "pinned_host"
    assert_equal(got, advance(ours("adamw"), params, state))


@pytest.mark.version_sensitive
@pytest.mark.parametrize("placed", [False, True], ids=["restored", "returned first"])
def test_a_donated_array_never_crosses_between_memories(placed):
    tx = jk.offload(ours("adamw"))
    state = (tx if placed else ours("adamw")).init(tree(0))
    step = jax.jit(lambda *args: step_of(tx)(*args)[::-1], donate_argnums=(0, 1))
    state, params = step(tree(0), state, tree(1))
    assert state[0].mu["w"].sharding.memory_kind == "pinned_host"
    assert_equal((params, state), train(ours("adamw"), tree(0), [tree(1)]))


def test_a_step_can_be_retried_from_the_old_state(tmp_path):
    tx = on_disk(tmp_path)
    start = advance(tx, model(0), tx.init(model(0)), 2)
    first, second = advance(tx, *start), advance(tx, *start)
    assert_equal(first[0], second[0])
    assert not np.array_equal(first[1].handle, second[1].handle)
    want = advance(ours("adamw"), model(0), ours("adamw").init(model(0)), 4)
    assert_equal(advance(tx, *second)[0], want[0])


def test_updates_whose_state_is_dropped_write_nothing(tmp_path):
    tx = on_disk(tmp_path)
    old = advance(tx, tree(0), tx.init(tree(0)))
    new = advance(tx, *old)
    peek = jax.jit(lambda params, state: tx.update(params, state, params)[0])
    assert_close(peek(*old), jax.jit(tx.update)(old[0], old[1], old[0])[0])
    new = advance(tx, *old)
    jax.block_until_ready(peek(*old))
    want = advance(ours("adamw"), tree(0), ours("adamw").init(tree(0)), 3)
    assert_equal(advance(tx, *new)[0], want[0])


@pytest.mark.version_sensitive
def test_eval_shape_touches_no_file(tmp_path):
    tx, params = on_disk(tmp_path / "scratch"), model(0)
    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(lambda: tx.init(params)) == state
    jax.jit(step_of(tx)).lower(params, state, params).compile()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jk.offload(jk.adam(0.1), memory_budget=2**19 - 1), ValueError, "at least 524288"),
        (lambda: jk.offload(jk.adam(0.1), memory_budget="1GB"), TypeError, "`memory_budget`"),
        (lambda: jk.offload(jk.adam(0.1), ""), TypeError, "`directory` must be a path"),
        (lambda: jk.offload(jk.adam), TypeError, "`tx` must be a GradientTransformation"),
        (lambda: jk.offload(optax.adam(0.1)), TypeError, "none of this package's dense"),
        (lambda: jk.offload(jk.sparse_adam(0.1)), TypeError, "none of this package's dense"),
        (lambda: jk.offload(optax.chain(*[jk.adam(0.1)] * 2)), ValueError, "several dense"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make().init(tree(0))


@pytest.mark.version_sensitive
def test_bad_uses(offloaded):
    tx, params = offloaded(ours("adamw", "auto")), normal(0, 9)
    state = tx.init(params)
    with pytest.raises(NotImplementedError, match="cannot be batched"):
        jax.vmap(lambda g: tx.update(g, state, params)[0])(normal(1, (2, 9)))
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        jax.grad(lambda g: tx.update(g, state, params)[0].sum())(params)
    with pytest.raises(ValueError, match="shape"):
        tx.update(normal(1, 8), state, params)


@pytest.mark.version_sensitive
def test_bad_uses_of_a_directory(tmp_path):
    tx, params = on_disk(tmp_path, ours("adam", "auto")), normal(0, 9, BF16)
    with pytest.raises(TypeError, match="the only leaf has complex64"):
        tx.init(jnp.ones(2, jnp.complex64))
    state = tx.init(params)
    with pytest.raises(TypeError, match=r"not inside a jk\.offload"):
        ours("adam").update(params, state)
    with pytest.raises(TypeError, match=r"not a state of jk\.offload"):
        tx.update(params, ours("adam").init(params))
    with pytest.raises(ValueError, match="pass `params`"):
        tx.update(params.astype(F32), state)
    with pytest.raises(jk.NoKernelError, match="cannot be exported"):
        jax.export.export(jax.jit(tx.update))(params, state)


def test_a_row_of_scaled_state_past_the_budget_is_refused():
    tx = jk.offload(ours("adamw", "reference", state_dtype="int8"), memory_budget=BUDGET)
    with pytest.raises(ValueError, match=r"too small for a leaf of shape \(2, 100001\)"):
        train(tx, jnp.ones((2, 100_001)), [jnp.ones((2, 100_001))])


def test_the_copy_at_every_length_and_alignment():
    share = native.cpu.COPY_BYTES_PER_THREAD
    source = np.random.default_rng(0).integers(1, 256, 3 * share + 300, np.uint8)
    short = [(n, a, b) for n in range(200) for a in (0, 1, 31) for b in (0, 5, 64)]
    threaded = [(threads * share + n, 3, 17) for threads in (2, 3) for n in (-1, 0, 1, 77)]
    for length, start, target in short + threaded:
        to = np.zeros(length + 200, np.uint8)
        native.cpu.copy(to[target : target + length], source[start : start + length])
        assert np.array_equal(to[target : target + length], source[start : start + length])
        assert np.count_nonzero(to) == length
    with pytest.raises(ValueError, match="differ in size"):
        native.cpu.copy(to, source[:3])
