"""What is particular to 4-bit state. The tests of every mode in `MODES` cover the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import setups
from helpers import BF16, MODES, Program, assert_close, assert_equal, normal, step_of, train
from offloading import in_memory

import jaxopt_kernels as jk
from jaxopt_kernels.reference import blocks

KEYWORDS = MODES["int4"][1]


def test_the_layout_is_as_documented():
    x = jnp.array([[11, 0, -11, 0.5, -1, 2, 3, 5, -7.0]])
    codes, scales = blocks.encode(x, np.dtype("int32"), 0x8000)
    assert (codes.view("uint32").tolist(), scales.tolist()) == ([[0x543A1F07, 0xE]], [[11]])
    assert_close(blocks.decode(codes, scales, 9), x)
    squares = jnp.array([[32767, 0, 1e-9, 3, 255.0]])
    assert blocks.encode(squares, np.dtype("uint32"), 0x8000)[0].tolist() == [[0x8210F]]


@pytest.mark.parametrize("dtype", blocks.PACKED)
def test_rounding_has_no_bias(dtype):
    row = jnp.geomspace(1e-3, 1, 16) * (1 if dtype == jnp.uint32 else (-1) ** jnp.arange(16))
    coded = blocks.encode(jnp.tile(row, (2**16, 1)), dtype, jnp.arange(2**16)[:, None])
    mean = np.asarray(blocks.decode(*coded, 16), np.float64).mean(0)
    np.testing.assert_allclose(mean, row, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("width", [256, 1001])
def test_adamw_keeps_at_most_3_15_bytes_a_parameter(width):
    params = jnp.ones((64, width), BF16)
    for tx in (jk.adamw(0.1, **KEYWORDS), jk.fuse(optax.adamw(0.1), **KEYWORDS)):
        assert (
            sum(x.nbytes for x in jax.tree.leaves((params, tx.init(params)))) <= 3.15 * params.size
        )


def test_spare_codes_in_a_rows_last_word_count_for_nothing(target):
    # They start as large as the scale, and would keep it from falling.
    params = jnp.ones((512, 9))
    tx = jk.rmsprop(0.1, decay=0.5, initial_scale=8.0, state_dtype="int4", backend="native")
    _, state = train(tx, params, [0 * params] * 2)
    assert_equal(jk.convert_state(state, optax.rmsprop(0.1).init(params))[0].nu, 2 * params)


@pytest.mark.parametrize("make", [jk.adam, lambda *a, **k: jk.fuse(optax.adam(*a), **k)])
def test_conversions_keep_a_ragged_width(make):
    params = {"w": normal(0, (40, 133))}
    _, plain = train(optax.adam(0.1), params, [params])
    four, eight = (make(0.1, state_dtype=own).init(params) for own in ("int4", "int8"))
    packed = jk.convert_state(jk.convert_state(plain, eight), four)
    assert_equal(jk.convert_state(packed, four)[-1], jk.convert_state(packed, packed)[-1])
    back = jk.convert_state(jk.convert_state(packed, eight), plain)
    np.testing.assert_allclose(back[0].mu["w"], plain[0].mu["w"], rtol=0.35, atol=0.02)
    with pytest.raises(ValueError, match="shape"):
        jk.convert_state(packed, optax.adam(0.1).init({"w": normal(0, (40, 140))}))


def test_codes_without_their_scales_are_refused():
    params = jnp.ones((64, 128))
    state = jk.adam(0.1, state_dtype="int4").init(params)
    with pytest.raises(ValueError, match="without their scales"):
        jk.adam(0.1).update(params, state[:-1])


@pytest.mark.parametrize("shape", [(40, 133), (2, 70001)])
def test_fused_and_offloaded(shape, offloaded, tmp_path):
    params, tx = {"w": normal(0, shape, BF16)}, jk.fuse(optax.adamw(0.1), **KEYWORDS)
    got, want = (train(own, params, [params] * 2) for own in (offloaded(tx, 2**20), tx))
    assert_equal((got[0], in_memory(got[1], want[1], tmp_path)), want)


@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P(), jax.P("x")], ids=["ZeRO-1", "FSDP"])
def test_on_a_mesh(kind, spec):
    tx, params = jk.adamw(0.1, backend="native", **KEYWORDS), setups.network(BF16)["w1"]
    want, mesh = train(tx, params, [params]), jax.make_mesh((4,), "x", (kind,))
    with jax.set_mesh(mesh):
        state = tx.init(jax.device_put(params, jax.P("x")))
        params = jax.device_put(params, spec)
        assert_equal(train(tx, params, [params], state), want)
        program = Program(jax.jit(step_of(tx), donate_argnums=1), params, state, params)
    assert all(size == params.size for size in program.sizes("all-gather"))
