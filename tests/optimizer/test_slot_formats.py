"""`fuse` compresses a slot only as far as it is safe, and released states still open.

Running this file as a script with release 0.1.0 writes the checkpoints that it reads.
"""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpointing import through_orbax
from helpers import BF16, F32, MODES, ROOT, assert_close, assert_equal, normal, step_of, train, wide

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
FOLDER = ROOT / "tests" / "data" / "checkpoints"
COMPACT = {"master_weights": True, "state_dtype": "int8"}
SIGNED, UNSIGNED, HALF = "signed 8-bit codes", "unsigned 8-bit codes", "float16 codes"


def weights(seed=0, shape=(32, 128), dtype=BF16):
    return {"w": normal(seed, shape, dtype)}


def slots(tx, params=None, **keywords):
    params, fused = params or weights(), jk.fuse(tx, **keywords or COMPACT)
    return jk.explain(jax.jit(step_of(fused)), params, fused.init(params), params).slots


def after_momentum(function):
    return optax.chain(optax.trace(0.9), optax.stateless_with_tree_map(lambda u, _: function(u)))


def shampoo(rate=0.01):
    def init(params):
        return [{"w": jnp.zeros((size, size), params["w"].dtype)} for size in params["w"].shape]

    def inverse_root(factor):
        """By Newton's iteration, so that only the factors' shapes tell them from slots."""
        scale = jnp.trace(factor)
        identity = jnp.eye(len(factor))
        a, b = factor / scale + 1e-3 * identity, identity
        for _ in range(12):
            step = (3 * identity - b @ a) / 2
            a, b = a @ step, step @ b
        return b / jnp.sqrt(scale)

    def update(gradients, state, params=None):
        g = gradients["w"]
        left, right = state[0]["w"] + g @ g.T, state[1]["w"] + g.T @ g
        return {"w": -rate * inverse_root(left) @ g @ inverse_root(right)}, [
            {"w": left},
            {"w": right},
        ]

    return optax.GradientTransformation(init, update)


def by_hand(second, divisor=lambda m, v: v):
    """Adam, with other spellings of its second moment and of what it takes the root of."""

    def update(gradients, state, params=None):
        g, (m, v) = gradients["w"], (x["w"] for x in state)
        m, v = 0.9 * m + 0.1 * g, second(v, g)
        return {"w": -m / jnp.sqrt(divisor(m, v) + 1e-8)}, [{"w": m}, {"w": v}]

    return optax.GradientTransformation(lambda p: [optax.tree.zeros_like(p)] * 2, update)


def centered(divisor):
    return by_hand(lambda v, g: 0.9 * v + 0.1 * g * g, divisor)


def twice(tx):
    def update(gradients, state, params=None):
        def once(carry, _):
            return tx.update(gradients, carry[1], params), None

        return jax.lax.scan(once, (gradients, state), jnp.arange(2))[0]

    return optax.GradientTransformation(tx.init, update)


def times_an_argument(tx):
    def update(gradients, state, params=None, *, rate):
        updates, state = tx.update(gradients, state, params)
        return optax.tree.scale(rate.mean(), updates), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


ADAM = optax.adam(0.1)
FORMATS = {
    "Adam": (ADAM, [SIGNED, UNSIGNED]),
    "after a clip by rows": (optax.chain(optax.adaptive_grad_clip(1.0), ADAM), [SIGNED, UNSIGNED]),
    "after noise": (optax.chain(optax.add_noise(0.1, 0.5, 0), ADAM), [SIGNED, UNSIGNED]),
    "in a branch": (optax.apply_if_finite(ADAM, 3), [SIGNED, UNSIGNED]),
    "after momentum": (
        optax.chain(optax.trace(0.9), optax.centralize(), ADAM),
        [SIGNED, SIGNED, UNSIGNED],
    ),
    "Muon": (optax.contrib.muon(0.1), [SIGNED]),
    "a cube root": (optax.contrib.madgrad(0.1), [UNSIGNED, SIGNED, "float32"]),
    "a power": (optax.adafactor(0.1), [HALF]),
    "an unknown function": (after_momentum(jnp.tanh), [HALF]),
    "a divisor in a loop": (
        after_momentum(
            lambda u: jax.lax.fori_loop(0, 2, lambda _, x: (1 / x[1], x[0]), (u, u * 0 + 1))[0]
        ),
        [HALF],
    ),
    "a variance": (optax.rmsprop(0.1, centered=True), ["float32", "float32"]),
    "a variance as a sum": (centered(lambda m, v: -m * m + v), ["float32", "float32"]),
    "a variance's magnitude": (centered(lambda m, v: abs(v - m * m)), ["float32", "float32"]),
    "a variance as a share": (centered(lambda m, v: v * (1 - m * m / v)), ["float32", "float32"]),
    "a mean of two": (
        by_hand(lambda v, g: jnp.stack([1.98 * v, 0.02 * g * g]).mean(0)),
        [SIGNED, UNSIGNED],
    ),
    "a product of matrices": (
        by_hand(lambda v, g: jnp.einsum("k,kij", np.array([0.9, 0.1]), jnp.stack([v, g * g]))),
        [SIGNED, UNSIGNED],
    ),
    "a mean of each column": (centered(lambda m, v: v.mean(0)), [SIGNED, UNSIGNED]),
    "in a loop": (twice(ADAM), [SIGNED, UNSIGNED]),
    "a decomposition": (after_momentum(lambda u: jnp.linalg.svd(u, False)[2]), ["float32"]),
    "a dtype that was asked for": (optax.adam(0.1, mu_dtype=F32), ["float32", UNSIGNED]),
    "another": (optax.adam(0.1, mu_dtype=BF16), ["bfloat16", UNSIGNED]),
}


@pytest.mark.wide
@pytest.mark.parametrize("case", FORMATS)
def test_explain_gives_each_slots_format(case):
    tx, formats = FORMATS[case]
    assert [slot.format for slot in slots(tx)] == formats


def test_a_loop_does_not_tie_leaves_together():
    params = {"a": weights(), "b": weights()}
    assert [slot.format for slot in slots(twice(ADAM), params)] == [SIGNED, UNSIGNED]


def test_init_outside_the_map_whose_axis_update_names():
    tx = jk.fuse(optax.chain(jk.clip_by_global_norm(1.0, axis_name="d"), ADAM), **COMPACT)
    params, state = weights(), tx.init(weights())
    assert optax.tree.get(state.inner, "nu")["w"].dtype == jnp.uint8
    step = jax.vmap(step_of(tx), (None, None, 0), axis_name="d")
    assert jnp.isfinite(jax.jit(step)(params, state, {"w": params["w"][None]})[0]["w"]).all()


@pytest.mark.filterwarnings("ignore:With `state_dtype")
@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_an_update_that_init_cannot_trace_is_checked_in_the_step(state_dtype):
    def step(inner, state_dtype):
        tx = jk.fuse(times_an_argument(inner), state_dtype=state_dtype)
        update = jax.jit(functools.partial(tx.update, rate=jnp.ones(2)))
        return update(weights(), tx.init(weights()), weights())[0]

    variance = optax.rmsprop(0.1, centered=True)
    assert_close(step(ADAM, state_dtype), step(ADAM, "float32"))
    assert jnp.isfinite(step(variance, "float32")["w"]).all()
    with pytest.raises(ValueError, match=r"0/mu of .*w.* is not safe: its difference"):
        step(variance, state_dtype)


def test_a_released_slot_in_too_few_bits_is_refused():
    make = functools.partial(jk.fuse, optax.rmsprop(0.1, centered=True), rounding="stochastic")
    with pytest.raises(ValueError, match="stored as bfloat16, which is not safe"):
        train(make(), weights(), [weights(1)], make(format_version=1).init(weights()))


def test_a_quotient_that_is_fed_back_keeps_eight_bits():
    found = slots(optax.adadelta(1.0), master_weights=True, state_dtype="int4")
    assert [slot.format for slot in found] == [UNSIGNED, UNSIGNED]


@pytest.mark.parametrize("make", [jk.ftrl, jk.sparse_ftrl])
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_ftrl_warns_of_integer_codes(make, state_dtype):
    with pytest.warns(UserWarning, match="computes each weight from its state"):
        make(0.1, state_dtype=state_dtype)


def test_explain_says_why():
    (first, _) = slots(optax.rmsprop(0.1, centered=True), rounding="stochastic")
    assert str(first) == (
        "0/mu as float32, since its difference with another slot reaches a divisor or a root: w"
    )


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:With `state_dtype")
@pytest.mark.parametrize("mode", ["int8", "int4", "stochastic"])
def test_a_centered_variance_stays_positive(mode):
    tx, gradients = (
        optax.rmsprop(1e-2, centered=True),
        [1 + 0.1 * normal(i, (32, 128), BF16) for i in range(100)],
    )
    _, state = train(jk.fuse(tx, **MODES[mode][1]), weights()["w"], gradients)
    assert_close(
        state.inner, train(tx, weights(dtype=F32)["w"], optax.tree.cast(gradients, F32))[1], 1e-4
    )


@pytest.mark.parametrize("shape", [(64, 64), (64, 72)])
def test_factors_of_a_square_weight_are_no_slots(shape):
    params, gradients = weights(0, shape, F32), [weights(seed, shape, F32) for seed in (1, 2, 3)]
    got, state = train(jk.fuse(shampoo(), state_dtype="int8"), params, gradients)
    assert_close((got, state.inner), train(shampoo(), params, gradients), 1e-4, 1e-4)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:With `state_dtype")
@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (None, {"state_dtype": "int8"}),
        (BF16, {"master_weights": True}),
        (None, {"rounding": "truncate"}),
        (F32, {"rounding": "stochastic", "state_dtype": "int4"}),
        (None, {"rounding": "stochastic"}),
        (None, {}),
    ],
)
def test_an_average_of_the_weights_moves(dtype, keywords):
    tx = jk.fuse(optax.chain(optax.sgd(1.0), jk.params_ema(0.999, dtype)), **keywords)
    ones = jnp.ones((32, 128), BF16)

    @jax.jit
    def run(state):
        return jax.lax.fori_loop(
            0, 1000, lambda _, x: step_of(tx)(*x, 0 * ones), (1.5 * ones, state)
        )

    average = optax.tree.get(run(tx.init(ones))[1], "ema")
    assert average.dtype == (dtype or BF16)
    assert wide(average).mean() == pytest.approx(1.5 - 0.5 * 0.999**1000, abs=0.005)


@pytest.mark.filterwarnings("ignore:With `state_dtype")
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int4", "float32"])
def test_an_average_that_starts_at_zero_moves(state_dtype):
    def update(gradients, average, params):
        return gradients, optax.incremental_update(params, average, 0.001)

    tx = jk.fuse(optax.GradientTransformation(jnp.zeros_like, update), state_dtype=state_dtype)
    twos = jnp.full((32, 128), 2, BF16)
    _, state = jax.lax.fori_loop(
        0, 2000, lambda _, x: step_of(tx)(*x, 0 * twos), (twos, tx.init(twos))
    )
    assert state.inner.dtype == (F32 if state_dtype == "float32" else BF16)
    assert wide(state.inner).mean() == pytest.approx(2 - 2 * 0.999**2000, abs=0.005)


@pytest.mark.parametrize(
    "make", [jk.adam, lambda rate, **modes: jk.fuse(optax.adam(rate), **modes)]
)
def test_a_mode_that_costs_memory_warns(make, recwarn):
    lora = [jnp.ones((4096, 4), BF16), jnp.ones((4, 4096), BF16)]
    for params, state_dtype in ((weights(), "float16"), (optax.tree.cast(lora, F32), "int8")):
        make(0.1, state_dtype=state_dtype).init(params)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="takes 164,864 bytes, and without it 131,072"):
        make(0.1, state_dtype="int8").init(lora)


RELEASED = {
    "kept": optax.chain(optax.clip_by_global_norm(1.0), optax.adabelief(0.1)),
    "other_codes": optax.chain(optax.centralize(), ADAM),
    "no_codes": optax.rmsprop(0.1, eps=0.1, centered=True),
}


@functools.cache
def stored(name):
    return flax.serialization.msgpack_restore((FOLDER / f"fused_{name}.msgpack").read_bytes())


def meaning(tx, state):
    plain = jk.convert_state(state, tx.init(weights(dtype=F32)))
    return [np.asarray(x).ravel()[::29] for x in jax.tree.leaves(plain)]


def released_state(name):
    like = jk.fuse(RELEASED[name], **COMPACT, format_version=1).init(weights())
    state = flax.serialization.from_state_dict(like, stored(name)["state"])
    assert [x.dtype for x in jax.tree.leaves(state)] == [x.dtype for x in jax.tree.leaves(like)]
    return state


def test_a_released_layout_that_trains_is_kept(tmp_path):
    like = jk.fuse(RELEASED["kept"], **COMPACT).init(weights())
    state = through_orbax(released_state("kept"), like, tmp_path)
    assert_equal(state, released_state("kept"))
    # Decoding takes two products, whose last place depends on XLA's version.
    assert_close(meaning(RELEASED["kept"], state), stored("kept")["meaning"], 2**-22, 0)


@pytest.mark.parametrize("name", ["other_codes", "no_codes"])
def test_another_is_refused_and_migrates(name, tmp_path):
    tx, old = jk.fuse(RELEASED[name], **COMPACT), released_state(name)
    like = tx.init(weights())
    with pytest.raises(ValueError, match="do not match"):
        through_orbax(old, like, tmp_path)
    with pytest.raises(ValueError, match=r"do not match|without their scales"):
        train(
            tx,
            weights(),
            [weights(3)],
            flax.serialization.from_state_dict(like, stored(name)["state"]),
        )
    jk.save_offloaded(tmp_path / "old.jk", old)
    with pytest.raises(ValueError, match="another optimizer"):
        jk.restore_offloaded(tmp_path / "old.jk", like)

    new = jk.convert_state(old, like)
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, like)
    assert_close(meaning(RELEASED[name], new), stored(name)["meaning"], 2**-4, 1e-7)
    assert_equal(new.precision.remainders, old.precision.remainders)
    assert jnp.isfinite(train(tx, weights(), [weights(3)], new)[0]["w"]).all()


def test_a_released_layout_on_disk_migrates(tmp_path):
    def on_disk(name, **version):
        inner = jk.fuse(RELEASED["no_codes"], rounding="stochastic", **version)
        return jk.offload(inner, tmp_path / name)

    params, old = train(on_disk("old", format_version=1), weights(), [weights(1)])
    new = jk.convert_state(old, (tx := on_disk("new")).init(params))
    assert_equal(*(meaning(RELEASED["no_codes"], state) for state in (new, old)))
    assert jnp.isfinite(train(tx, params, [weights(2)], new)[0]["w"]).all()


if __name__ == "__main__":
    for name, tx in RELEASED.items():
        _, state = train(jk.fuse(tx, **COMPACT), weights(), [weights(1)])
        contents = {"state": flax.serialization.to_state_dict(state), "meaning": meaning(tx, state)}
        with open(FOLDER / f"fused_{name}.msgpack", "xb") as file:
            file.write(flax.serialization.msgpack_serialize(contents))
