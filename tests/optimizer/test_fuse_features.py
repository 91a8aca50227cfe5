"""`fuse` with the precision modes, wrappers, meshes, frameworks and offload."""

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import setups
from checkpointing import through_flax, through_orbax
from frameworks import FRAMEWORKS
from helpers import (
    BF16,
    MODES,
    ROOT,
    Program,
    assert_close,
    assert_equal,
    normal,
    step_of,
    train,
    wide,
)
from offloading import in_memory

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
COMPACT = {"rounding": "stochastic", "state_dtype": "int8"}


def leaves(seed, dtype=jnp.float32):
    return {"table": normal([seed, 0], (32, 130), dtype), "head": normal([seed, 1], (3, 5), dtype)}


def gradients(dtype=jnp.float32):
    return [leaves(seed, dtype) for seed in range(1, 5)]


def donated(tx):
    return jax.jit(step_of(tx), donate_argnums=(0, 1))


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["int8", *(mode for mode in MODES if mode != "int8")])
@pytest.mark.parametrize(
    ("backend", "transform"), [("native", jax.jit), ("reference", jax.jit), ("auto", lambda f: f)]
)
def test_a_mode_gives_the_bits_of_our_own_optimizer(mode, backend, transform):
    (dtype, keywords), params = MODES[mode], leaves(0, MODES[mode][0])
    # This arithmetic is exact but for its last addition, however it is compiled.
    tx = jk.fuse(optax.sgd(2.0**-6, 0.5), backend=backend, **keywords)
    got, state = train(tx, params, gradients(dtype)[:1], transform=transform)
    want, own = train(jk.sgd(2.0**-6, 0.5, **keywords), params, gradients(dtype)[:1])
    assert_equal((got, jk.master_params(state, got)), (want, jk.master_params(own, want)))
    assert_equal(state.inner[0].trace, own[0].trace)


@pytest.mark.wide
@pytest.mark.parametrize(
    "make", [optax.lamb, optax.adan, optax.contrib.muon, optax.contrib.schedule_free_adamw]
)
def test_masters_follow_float32(make):
    params = leaves(0, BF16)
    got, state = train(jk.fuse(make(1e-3), master_weights=True), params, gradients(BF16))
    want, _ = train(make(1e-3), *optax.tree.cast((params, gradients(BF16)), jnp.float32))
    assert_close(jk.master_params(state, got), want, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("tx", "dtypes", "most"),
    [
        (optax.lamb(0.1), ["int8", "uint8"], 4.2),
        (optax.contrib.muon(0.1), ["int8"], 3.3),
        (optax.yogi(0.1), ["int8", "float16"], 5.1),  # Its second moment subtracts.
        (
            optax.contrib.schedule_free_adamw(0.1),
            ["uint8", "bfloat16"],
            5.1,
        ),  # A copy of the weights.
    ],
)
def test_compact_state(tx, dtypes, most):
    params, fused = {"w": normal(0, (64, 128), BF16)}, jk.fuse(tx, **COMPACT)
    new, state = train(fused, params, [params])
    assert [x.dtype.name for x in jax.tree.leaves(state.inner) if x.shape == (64, 128)] == dtypes
    assert sum(x.nbytes for x in jax.tree.leaves((new, state))) <= most * 64 * 128
    want, plain = train(tx, *optax.tree.cast((params, [params]), jnp.float32))
    np.testing.assert_allclose(wide(new["w"]), want["w"], rtol=2**-7, atol=1e-6)
    assert_close(jk.convert_state(state, plain), plain, 0.07, 1e-3)
    assert_close(jk.convert_state(jk.convert_state(plain, state), plain), plain, 0.07, 1e-3)


def test_state_dtype_may_be_a_prefix():
    prefix = optax.ScaleByAdamState(None, "int8", "bfloat16"), None
    tx = jk.fuse(optax.adam(0.1), state_dtype=prefix)
    got, state = train(tx, leaves(0), gradients()[:1])
    assert (state.inner[0].mu["table"].dtype, state.inner[0].nu["table"].dtype) == (jnp.int8, BF16)
    assert_close(got, train(optax.adam(0.1), leaves(0), gradients()[:1])[0])


def test_state_dtype_may_be_a_class():
    got, want = (
        jk.fuse(optax.adam(0.1), state_dtype=x).init(leaves(0)) for x in (jnp.int8, "int8")
    )
    assert_equal(got, want)


def test_a_state_of_other_keywords_is_refused():
    tx, other = jk.fuse(optax.adam(0.1), **COMPACT), jk.fuse(optax.adam(0.1))
    for a, b in ((tx, other), (other, tx)):
        with pytest.raises(ValueError, match="convert_state"):
            a.update(leaves(1), b.init(leaves(0)), leaves(0))


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_checkpoint_resumes(through, tmp_path):
    tx, params = jk.fuse(optax.lamb(0.1), master_weights=True, state_dtype="int8"), leaves(0, BF16)
    saved = train(tx, params, gradients(BF16)[:2])
    params, state = through(saved, (params, tx.init(params)), tmp_path)
    assert_equal(
        train(tx, params, gradients(BF16)[2:], state), train(tx, leaves(0, BF16), gradients(BF16))
    )


def test_a_stored_state_still_opens():
    tx, params = jk.fuse(optax.lamb(0.1), master_weights=True, state_dtype="int8"), leaves(0, BF16)
    state = jk.restore_offloaded(
        ROOT / "tests" / "data" / "checkpoints" / "fused.jk", tx.init(params)
    )
    assert_close(state.precision.scales, train(tx, params, gradients(BF16)[:1])[1].precision.scales)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx, own: own.MultiSteps(optax.chain(own.clip_by_global_norm(9.0), tx), 2),
        lambda tx, own: own.apply_if_finite(optax.chain(tx, optax.scale(0.5)), 3),
    ],
    ids=["MultiSteps", "apply_if_finite"],
)
def test_inside_our_wrappers(wrap):
    tx, given = wrap(jk.fuse(optax.lamb(0.1), backend="native"), jk), gradients()
    assert_close(train(tx, leaves(0), given), train(wrap(optax.lamb(0.1), optax), leaves(0), given))
    report = jk.explain(donated(tx), leaves(0), tx.init(leaves(0)), leaves(1))
    assert report, report


@pytest.mark.wide
@pytest.mark.parametrize("framework", ["nnx", "equinox", "linen"])
@pytest.mark.parametrize("keywords", [{"master_weights": True, "state_dtype": "int8"}, {}])
def test_each_framework(framework, keywords):
    def after(name):
        tx = jk.fuse(optax.adabelief(0.1), **keywords)
        run = FRAMEWORKS[name](tx, leaves(0, BF16), lambda params, batch: batch, True)
        run.step(leaves(1, BF16))
        return [x for x in jax.tree.leaves(jk.master_params(run.state, run.params)) if x.ndim == 2]

    assert_equal(after(framework), after("plain"))


@pytest.mark.wide
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    tx, params = jk.fuse(optax.lamb(0.1), backend="native"), setups.network()
    want = train(optax.lamb(0.1), params, [params])
    where = setups.shardings("2-D", (params, tx.init(params)), jax.devices("cpu"), kind)
    params, state = jax.device_put((params, tx.init(params)), where)
    with jax.set_mesh(where[0]["w1"].mesh):
        program = Program(donated(tx), params, state, params)
        assert_close(train(tx, params, [params], state), want)
    assert (program.copies(256), program.count("all-reduce"), program.count("all-gather")) == (
        [],
        1,
        0,
    )


@pytest.mark.parametrize(
    "mapping", [jax.pmap, lambda f, **kw: jax.jit(jax.vmap(f), **kw)], ids=["pmap", "vmap"]
)
def test_mapped(mapping):
    def run(tx):
        params = jax.tree.map(lambda *own: jnp.stack(own), *gradients())
        return (
            mapping(step_of(tx), donate_argnums=(0, 1)),
            params,
            jax.vmap(tx.init)(params),
            optax.tree.scale(2, params),
        )

    got, want = run(jk.fuse(optax.lamb(0.1), backend="native")), run(optax.lamb(0.1))
    assert jk.explain(*got), jk.explain(*got)
    assert_close(got[0](*got[1:]), want[0](*want[1:]))


@pytest.mark.wide
@pytest.mark.parametrize("keywords", [{"master_weights": True, "state_dtype": "int8"}, {}])
def test_offloaded(keywords, offloaded, tmp_path):
    dtype, mask = BF16 if keywords else jnp.float32, {"table": True, "head": False}
    plain = jk.fuse(optax.adamaxw(0.1, mask=mask), backend="native", **keywords)
    got, want = (
        train(jk.apply_if_finite(tx, 3), leaves(0, dtype), gradients(dtype))
        for tx in (offloaded(plain), plain)
    )
    assert_equal((got[0], in_memory(got[1], want[1], tmp_path)), want)
    assert_equal(jk.master_params(*got[::-1]), jk.master_params(*want[::-1]))


def test_only_what_is_elementwise_can_be_offloaded(offloaded):
    with pytest.raises(ValueError, match=r"wholly elementwise.*a sum over the whole leaf"):
        train(offloaded(jk.fuse(optax.lamb(0.1))), leaves(0), gradients())


class TestOnAnH100:
    pytestmark = h100.MARKS

    @pytest.mark.parametrize(
        "tx", [optax.adabelief(0.1), optax.lamb(0.1), setups.clipped(optax), optax.adafactor(0.1)]
    )
    def test_no_more_kernels_or_memory_than_optax(self, tx):
        got, want = (
            h100.compiled(
                jax.jit(setups.train_step(own), donate_argnums=(0, 1)), *setups.arguments(tx)
            )
            for own in (jk.fuse(tx), tx)
        )
        assert got.launches <= want.launches
        assert got.temporary_bytes <= want.temporary_bytes + 2048  # Each leaf's scalars.
