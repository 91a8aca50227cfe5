"""Master weights, stochastic rounding and compact state, on every optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    MODES,
    Program,
    assert_close,
    assert_equal,
    assert_same_types,
    normal,
    ours,
    row_step_of,
    step_of,
    train,
    train_rows,
    wide,
)
from targets import running_on

import jaxopt_kernels as jk
from jaxopt_kernels.reference import blocks

DENSE = ["adamw", "lion", "nesterov", "sgd", "adagrad", "ftrl", "rmsprop_all"]
SPARSE = ["rowwise_decay", "lazy_adam", "every_row_adam", "sparse_adagrad", "sparse_ftrl"]
SHAPE = (30, 150)


def trained(recipe, backend, dtype, steps=3, transform=jax.jit, **keywords):
    tx, table = ours(recipe, backend, **keywords), normal(0, SHAPE, BF16).astype(dtype)
    if recipe in DENSE:
        return train(tx, table, [normal(i + 1, SHAPE) for i in range(steps)], transform=transform)
    return train_rows(
        tx, table, [([3, 17 + i, 3, 29], normal(i + 1, (4, SHAPE[1]))) for i in range(steps)]
    )


@pytest.mark.parametrize("recipe", DENSE + SPARSE)
def test_a_bfloat16_master_follows_float32_bit_for_bit(recipe):
    params, state = trained(recipe, "native", BF16, master_weights=True)
    assert_equal(jk.master_params(state, params), trained(recipe, "native", F32)[0])


def test_a_float16_master_follows_float32(backend):
    params, state = trained("adamw", backend, F16, master_weights=True)
    assert_close(
        jk.master_params(state, params), trained("adamw", backend, F32)[0], rtol=1e-6, atol=1e-7
    )


# Each rule meets each mode's code, though not in every pairing.
@pytest.mark.wide
@pytest.mark.parametrize(
    ("recipe", "mode"),
    [(recipe, "int8") for recipe in DENSE + SPARSE]
    + [
        (r, m)
        for r in ("adamw", "rmsprop_all", "lazy_adam", "rowwise_decay")
        for m in MODES
        if m != "int8"
    ],
)
@pytest.mark.gpu
def test_kernel_and_reference_round_alike(recipe, mode):
    dtype, keywords = MODES[mode]
    got, want = (
        trained(recipe, backend, dtype, steps=1, **keywords) for backend in ("native", "reference")
    )
    assert_same_types(got, want)
    # XLA's contracted arithmetic tips a rare element to the other side of its noise.
    for a, b in zip(
        *map(jax.tree.leaves, ((got[0], got[1][0]), (want[0], want[1][0]))), strict=True
    ):
        assert np.isclose(wide(a), wide(b), rtol=1e-5, atol=1e-7).mean() > 0.995
    assert_close(*(jk.master_params(state, params) for params, state in (got, want)), rtol=2.0**-7)


@pytest.mark.wide
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recipe", ["adamw", "rmsprop_all", "lazy_adam"])
@pytest.mark.emulated
def test_emulated_cuda_gives_the_cpus_bits(recipe, mode):
    dtype, keywords = MODES[mode]
    with running_on("emulated CUDA"):
        got = trained(recipe, "native", dtype, **keywords)
    with running_on("baseline"):
        assert_equal(got, trained(recipe, "native", dtype, **keywords))


@pytest.mark.parametrize("mode", MODES)
def test_fused_and_unfused_steps_are_equal(mode):
    dtype, keywords = MODES[mode]
    fused, eager = (
        trained("lion", "native", dtype, transform=t, **keywords)
        for t in (jax.jit, lambda step: step)
    )
    assert_equal(fused, eager)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.version_sensitive
def test_every_mode_is_one_pass_in_place(mode):
    dtype, keywords = MODES[mode]
    params = jax.ShapeDtypeStruct((2048, 128), dtype)
    dense, sparse = ours("adamw", **keywords), ours("lazy_adam", **keywords)
    for tx, step, gradient in (
        (dense, step_of(dense), params),
        (sparse, row_step_of(sparse), (jnp.arange(4), jnp.ones((4, 128)))),
    ):
        program = Program(
            jax.jit(step, donate_argnums=(0, 1)), params, jax.eval_shape(tx.init, params), gradient
        )
        assert program.copies(at_least=2048) == []
        assert program.temporary_bytes < 2048 * 8


def after_constant_gradient(tx, params, gradient, steps):
    def body(_, carry):
        return step_of(tx)(*carry, gradient)

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))


@pytest.mark.parametrize("mode", ["master", "stochastic", "int8"])
def test_a_bfloat16_weight_of_one_moves(mode):
    ones = jnp.ones((32, 128), BF16)
    params, _ = after_constant_gradient(
        ours("adamw", learning_rate=1e-3, weight_decay=0, **MODES[mode][1]), ones, ones, 500
    )
    assert wide(params).mean() == pytest.approx(0.5, abs=0.01)


def test_a_bfloat16_second_moment_does_not_stick():
    ones = jnp.ones(4096, BF16)
    _, state = after_constant_gradient(ours("adam", rounding="stochastic"), ones, ones, 5000)
    assert wide(state[0].nu).mean() == pytest.approx(0.993, abs=0.003)


def moments(state):
    return jk.convert_state(state, optax.adam(0.1).init(jnp.zeros(state[0].nu.shape)))[0]


@pytest.mark.parametrize("state_dtype", ["float16", "int8"])
class TestBlockScaled:
    def test_zero_and_tiny_gradients(self, state_dtype, backend):
        gradient = jnp.zeros((32, 128)).at[1].set(1e-6)
        params, state = train(
            ours("adam", backend, state_dtype=state_dtype), jnp.ones((32, 128)), [gradient] * 2
        )
        want, want_state = train(ours("adam"), jnp.ones((32, 128)), [gradient] * 2)
        assert_close((params, moments(state)), (want, want_state[0]), atol=0)

    def test_a_small_element_beside_a_large_one_takes_no_huge_step(self, state_dtype, backend):
        gradient = jnp.tile(jnp.geomspace(1.0, 1e-9, 128), (32, 1))
        tx = ours("adam", backend, learning_rate=1.0, eps=1e-30, state_dtype=state_dtype)
        _, state = train(tx, jnp.zeros((32, 128)), [gradient])
        assert np.all(moments(state).nu > 0)
        assert jnp.abs(tx.update(0 * gradient, state)[0]).max() < 4

    def test_slow_decay_beside_a_steady_element(self, state_dtype):
        tx, ones = ours("adam", state_dtype=state_dtype), jnp.ones((64, 128))
        _, state = after_constant_gradient(tx, ones, ones, 3000)
        steady = jnp.zeros((64, 128)).at[:, 0].set(1)
        later = jax.lax.fori_loop(0, 1000, lambda _, s: tx.update(steady, s)[1], state)
        assert moments(later).nu[:, 1:].mean() / moments(state).nu.mean() == pytest.approx(
            0.999**1000, rel=0.02
        )

    @pytest.mark.parametrize("bad", [np.nan, np.inf, 1e25])  # The last one's square overflows.
    def test_an_element_that_is_not_finite_spoils_no_neighbour(self, bad, state_dtype, backend):
        ones = jnp.ones((32, 128))
        tx = jk.adam(0.1, state_dtype=state_dtype, backend=backend)
        params, _ = train(tx, ones * 0, [ones.at[2, 5].set(bad)] + [ones] * 49)
        np.testing.assert_allclose(np.delete(params, 2 * 128 + 5), -5, rtol=0.02)
        assert np.isnan(params[2, 5]) == (bad != 1e25)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16])
def test_over_all_noise_a_code_has_no_bias(dtype):
    x = jnp.tile(jnp.array([3.0, 2.9, 0.01234, 1e-4, 0.0]), (2**16, 1)) * (
        1 if dtype == np.uint8 else -1
    )
    decoded = blocks.decode(*blocks.encode(x, np.dtype(dtype), jnp.arange(2**16)[:, None]))
    # 16 bits of noise resolve 2^-16 of a step, and int8's smallest is 1 / (16 * 247) of the scale.
    resolution = 3.0 / (16 * 247) / 2**16 if dtype == np.int8 else 0
    np.testing.assert_allclose(wide(decoded).mean(0), x[0], rtol=2e-5, atol=resolution)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("replacement", [0.0, -0.0, 5.0, np.inf])
def test_a_weight_that_the_user_replaces_is_respected(replacement, dtype, backend):
    tx, gradient = jk.sgd(1.0, master_weights=True, backend=backend), jnp.array([1e-4, -1e-4])
    _, state = train(tx, jnp.ones(2, dtype), [gradient])
    params, state = train(tx, jnp.full(2, replacement, dtype), [gradient], state)
    assert_close(jk.master_params(state, params), replacement - gradient, rtol=2.0**-8, atol=1e-9)


@pytest.mark.parametrize(
    ("mode", "size"), [("stochastic", 6), ("master", 12), ("int8", 4.0625), ("float16", 8.0625)]
)
def test_bytes_per_parameter(mode, size):
    dtype, keywords = MODES[mode]
    params = jnp.zeros((64, 384), dtype)
    stored = [
        x.nbytes
        for x in jax.tree.leaves((params, ours("adamw", **keywords).init(params)))
        if x.ndim
    ]
    assert sum(stored) / params.size == size


def test_the_state_grows_only_when_it_must():
    params = jnp.ones(3, BF16)
    assert_same_types(
        jk.adam(0.1, rounding="stochastic").init(params), optax.adam(0.1).init(params)
    )
    assert_same_types(jk.sgd(0.1, rounding="truncate").init(params), optax.sgd(0.1).init(params))
    assert jk.adam(0.1, state_dtype="int8").init(params)[0].nu.dtype == F32  # A small leaf.


def test_master_params_of_a_partition():
    params = {"a": jnp.ones(2, BF16), "b": jnp.ones(2, BF16), "c": jnp.ones(2)}
    parts = {"master": jk.sgd(2.0**-12, master_weights=True), "frozen": optax.set_to_zero()}
    params, state = train(
        optax.partition(parts, {"a": "master", "b": "frozen", "c": "master"}), params, [params]
    )
    moved = jnp.full(2, 1 - 2.0**-12)
    assert_equal(jk.master_params(state, params), {"a": moved, "b": jnp.ones(2), "c": moved})
    with pytest.raises(ValueError, match="no such 16-bit leaf"):
        jk.master_params(state, {"params": params})


def test_nnx_with_master_weights_and_compact_state(nnx):
    model = nnx.Linear(64, 128, param_dtype=BF16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model,
        ours("adam", learning_rate=1e-4, master_weights=True, state_dtype="int8"),
        wrt=nnx.Param,
    )
    before = wide(model.kernel[...])

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(64)).sum())(model))

    for _ in range(2):
        step(model, optimizer)
    masters = jk.master_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    np.testing.assert_allclose(masters["kernel"][...], before - 2e-4, atol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.version_sensitive
def test_norms_and_accumulation_do_not_warn():
    tx, params = ours("sgd", rounding="stochastic"), jnp.ones(2, BF16)
    jax.jit(lambda p: optax.tree.norm(tx.update(p, tx.init(p), p)[0]))(params)
    got, _ = train(
        optax.MultiSteps(ours("sgd", learning_rate=0.5, rounding="stochastic"), 2),
        params,
        [params] * 2,
    )
    assert_equal(got, params / 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rounding": "up"}, "`rounding` must be one of"),
        ({"state_dtype": "int2"}, "`state_dtype` must be one of"),
        ({"state_dtype": "int8", "mu_dtype": BF16}, "`state_dtype` and `mu_dtype`"),
        ({"master_weights": "yes"}, "`master_weights`"),
        ({"seed": 1}, "`seed` does nothing"),
        ({"seed": 0.5, "rounding": "stochastic"}, "`seed` must be an integer"),
        ({"seed": -1, "rounding": "stochastic"}, "`seed` must be in"),
        ({"master": True}, r"adam\(\) got an unexpected keyword argument 'master'"),
    ],
)
def test_keywords_that_make_no_sense(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.adam(0.1, **keywords)


@pytest.mark.parametrize(
    ("made_with", "used_with"),
    [
        ({}, {"master_weights": True}),
        ({"state_dtype": "float16"}, {}),
        ({"state_dtype": "float16"}, {"master_weights": True}),
        ({"state_dtype": "int8"}, {"state_dtype": "int8", "master_weights": True}),
        ({"master_weights": True}, {"master_weights": True, "rounding": "truncate"}),
    ],
)
def test_a_state_of_other_keywords_is_refused(made_with, used_with):
    params = {"w": jnp.ones((32, 128), BF16)}
    with pytest.raises(ValueError, match="convert_state"):
        jk.adam(0.1, **used_with).update(params, jk.adam(0.1, **made_with).init(params), params)


@pytest.mark.wide
@pytest.mark.parametrize("mode", MODES)
def test_an_optax_state_converts_to_each_mode_and_back(mode):
    dtype, keywords = MODES[mode]
    schedule = optax.constant_schedule(0.1)
    params, gradients = ({"w": normal(i, SHAPE), "b": normal(i, 5)} for i in range(2))
    _, plain = train(
        optax.chain(optax.clip_by_global_norm(9), optax.adamw(schedule)), params, [gradients]
    )
    tx = optax.chain(jk.clip_by_global_norm(9), jk.adamw(schedule, **keywords))
    params = optax.tree.cast(params, dtype)
    compact = jk.convert_state(plain, jax.eval_shape(tx.init, params))
    assert_same_types(compact, train(tx, params, [gradients], compact)[1])
    for got, want in zip(
        *map(jax.tree.leaves, (jk.convert_state(compact, plain), plain)), strict=True
    ):
        # Half of the codes' widest step, as a share of the scale.
        share = {"int8": 4 / 247, "int4": 8192 / 32767}.get(mode, 0.008)
        assert_close(got, want, rtol=0, atol=share * np.abs(want).max())
    with pytest.raises(ValueError, match=r"`state`.*`like`"):
        jk.convert_state(compact, optax.chain(optax.identity(), optax.lion(schedule)).init(params))


def test_every_entry_of_a_state_converts():
    _, plain = trained("rmsprop_all", "native", F32)
    like = ours("rmsprop_all", state_dtype="float16").init(normal(0, SHAPE))
    assert_close(jk.convert_state(jk.convert_state(plain, like), plain), plain, rtol=2.0**-10)


def test_a_steady_gradient_under_coarse_centered_state_stays_finite(backend):
    tx, ones = ours("centered", backend, initial_scale=0.0, state_dtype="int8"), jnp.ones(SHAPE)
    params, _ = train(tx, ones, [10 * normal(1, SHAPE)] * 80)
    assert jnp.isfinite(params).all()
