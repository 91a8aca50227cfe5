"""16-bit totals and averages of the weights, which are rounded stochastically."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpointing import through_orbax
from frameworks import FRAMEWORKS
from helpers import BF16, F32, assert_close, assert_equal, normal, step_of, train, wide

import jaxopt_kernels as jk


def scanned(tx, params, gradients):
    def step(carry, gradient):
        return step_of(tx)(*carry, gradient), None

    return jax.jit(lambda *own: jax.lax.scan(step, *own)[0])((params, tx.init(params)), gradients)


def explained(tx, params):
    return jk.explain(jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params)


@pytest.mark.parametrize("mean", [True, False])
def test_a_window_of_64_loses_nothing_on_average(mean, backend):
    # To nearest, each later gradient changes the total by under half its last place.
    sizes = np.r_[1, np.full(63, 1 + 2**-7 if mean else 2**-9)]
    gradients = jnp.asarray(np.outer(sizes, np.ones(4096)), F32)
    want = sizes.mean() if mean else sizes.sum()

    def window(**keywords):
        tx = jk.MultiSteps(jk.sgd(1.0), 64, mean, None, BF16, backend=backend, **keywords)
        return -wide(scanned(tx, jnp.zeros(4096), gradients)[0]).mean()

    assert window(rounding="stochastic") == pytest.approx(want, abs=1e-3)
    assert abs(window() - want) > 3e-3


@pytest.mark.version_sensitive
def test_a_rounded_total_is_in_place_and_obeys_a_rejection():
    inner = optax.chain(
        jk.clip_by_global_norm(1.0), jk.adamw(0.1, rounding="stochastic", state_dtype="int8")
    )
    tx = jk.MultiSteps(inner, 2, True, optax.skip_not_finite, BF16, rounding="stochastic", seed=3)
    params = {"w": normal(0, (64, 128), BF16)}
    bad, other = optax.tree.full_like(params, jnp.nan), {"w": normal(1, (64, 128), BF16)}
    want = train(tx, params, [params, other, params])
    assert_equal(train(tx, params, [params, bad, other, bad, params]), want)
    assert_equal(
        train(tx, params, [params, bad, other, bad, params], transform=lambda f: f)[1].acc_grads,
        want[1].acc_grads,
    )
    report = explained(tx, params)
    assert report, report
    assert report.memory.weights == 2 * 64 * 128
    assert report.memory.state < 4.1 * 64 * 128


def test_rounding_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="accumulator_dtype"):
        jk.MultiSteps(jk.sgd(1.0), 2, rounding="stochastic")
    with pytest.raises(ValueError, match="`seed` does nothing"):
        jk.MultiSteps(jk.sgd(1.0), 2, seed=1)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_average_in_bfloat16_moves_at_a_decay_of_0_9999(backend):
    tx = optax.chain(jk.sgd(1.0), jk.params_ema(0.9999, backend=backend))
    _, state = scanned(tx, jnp.ones(2048, BF16), jnp.zeros((2000, 2048), BF16).at[0].set(-1))
    assert state[1].ema.dtype == BF16
    assert wide(state[1].ema).mean() == pytest.approx(2 - 0.9999**2000, abs=3e-3)


def test_the_kernels_round_as_the_reference_does(target):
    def after(backend):
        tx, params = jk.params_ema(0.5, BF16, backend=backend), normal(0, 700, BF16)
        return train(tx, params, [0 * params] * 2, tx.init(normal(1, 700, BF16)))

    assert_equal(after("native"), after("reference"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx, own: tx,
        lambda tx, own: own.MultiSteps(tx, 2),
        lambda tx, own: own.apply_if_finite(tx, 9),
    ],
)
def test_the_average_is_of_the_new_weights(wrap):
    params, gradients = normal(0, 64), [normal(i, 64) for i in range(1, 5)]
    steps = optax.chain(jk.sgd(0.1), optax.scale(0.5))
    for dtype, tolerance in ((F32, 1e-5), (BF16, 0.03)):
        tx = wrap(optax.chain(steps, jk.params_ema(lambda count: 0.5 / (1 + count), dtype)), jk)
        got, state = train(tx, params, gradients)
        plain, want, ema, count = wrap(steps, optax), params, params, 0
        own = plain.init(params)
        for gradient in gradients:
            new, own = train(plain, want, [gradient], own)
            if (new != want).any():
                ema, count = new + 0.5 / (1 + count) * (ema - new), count + 1
            want = new
        assert_close(got, want)
        np.testing.assert_allclose(wide(optax.tree.get(state, "ema")), ema, tolerance, tolerance)


@pytest.mark.version_sensitive
def test_the_average_copies_nothing_and_fuse_takes_it_into_the_same_pass(offloaded, tmp_path):
    params = {"w": normal(0, (64, 128), BF16)}
    apart = optax.chain(jk.adamw(0.1, rounding="stochastic"), jk.params_ema(0.5))
    fused = jk.fuse(optax.chain(optax.adamw(0.1), jk.params_ema(0.5)), rounding="stochastic")
    assert explained(apart, params), explained(apart, params)
    (group,) = explained(fused, params).groups
    assert (group.in_place, group.passes, group.state_bytes) == (True, 1, 6 * 64 * 128)
    one, other, away = (train(tx, params, [params]) for tx in (apart, fused, offloaded(apart)))
    assert_close(other[1].inner[1].ema, one[1][1].ema, 2**-6, 2**-7)
    assert_equal(away[1][1], one[1][1])
    assert_equal(through_orbax(one, (params, apart.init(params)), tmp_path), one)


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.parametrize("framework", ["nnx", "equinox", "linen"])
def test_each_framework(framework):
    def after(name):
        inner = optax.chain(jk.sgd(0.5), jk.params_ema(0.5))
        tx = jk.MultiSteps(inner, 2, accumulator_dtype=BF16, rounding="stochastic")
        params = {"table": jnp.ones((32, 130), BF16), "head": jnp.ones((3, 5), BF16)}
        run = FRAMEWORKS[name](tx, params, lambda params, batch: batch, True)
        for _ in range(3):
            run.step(optax.tree.ones_like(params))
        return sorted(float(x.mean()) for x in jax.tree.leaves(run.state) if x.ndim == 2)

    assert after(framework) == [0.75, 0.75, 1, 1]
