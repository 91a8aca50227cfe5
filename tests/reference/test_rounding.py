"""Rounding to 16 bits, and its noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F16, assert_equal, run_python, step_of, train, train_rows, wide

import jaxopt_kernels as jk
from jaxopt_kernels.reference import rounding

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, 0, values)


def rounded(values, dtype, backend="native", **keywords):
    """The parameters that float32 values become, and the optimizer's state."""
    tx = jk.sgd(-1.0, backend=backend, **keywords)
    return train(tx, jnp.zeros(np.shape(values), dtype), [jnp.asarray(values, jnp.float32)])


def between(dtype, share):
    """Each positive normal float32 of the dtype, the next, and a value that share of the way there."""
    grid = np.unique(every_value(dtype))
    grid = grid[(grid > 1e-30) & np.isfinite(grid)]
    return grid[:-1], grid[1:], (wide(grid[:-1]) + share * np.diff(wide(grid))).astype(np.float32)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    "keywords", [{"rounding": "stochastic"}, {"rounding": "truncate"}, {"master_weights": True}]
)
def test_every_value_of_the_format_stays(keywords, dtype, backend):
    values = every_value(dtype)
    np.testing.assert_array_equal(wide(rounded(values, dtype, backend, **keywords)[0]), values)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_truncation_goes_towards_zero(dtype, backend):
    low, _, values = between(dtype, 1 - 2.0**-13)
    got, _ = rounded([values, -values], dtype, backend, rounding="truncate")
    np.testing.assert_array_equal(wide(got), [low, -low])


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("mode", "share", "up"), [("nearest", 0.4999, 0), ("nearest", 0.5, 1), ("truncate", 0.999, 0)]
)
def test_a_master_is_split_and_joined_exactly(mode, share, up, dtype, backend):
    *neighbours, values = between(dtype, share)
    params, state = rounded([values, -values], dtype, backend, master_weights=True, rounding=mode)
    np.testing.assert_array_equal(wide(params), [neighbours[up], -neighbours[up]])
    np.testing.assert_array_equal(jk.master_params(state, params), [values, -values])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (BF16, 1.00123),
        (BF16, -3.3e38),
        (F16, -0.33337),
        (F16, 65503.0),
        (F16, 5.25 * 2.0**-24),
        (F16, 2.0**-30),
    ],
)
def test_over_all_noise_there_is_no_bias(dtype, value):
    got = wide(rounding.to_grid(jnp.float32(value), np.dtype(dtype), jnp.arange(2**16)))
    assert len(np.unique(got)) == 2
    np.testing.assert_array_equal(wide(got.astype(dtype)), got)
    assert got.mean() == float(np.float32(value))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_reference_picks_the_kernels_bits(dtype, target):
    rng = np.random.default_rng(0)
    values = rng.integers(2**32, size=(40, 501), dtype=np.uint32).view(np.float32)
    values[::2] = rng.normal(size=(20, 501)) * np.geomspace(1e-9, 1e5, 501)
    if target == "GPU":  # There XLA keeps the subnormals that the kernels flush.
        values[np.abs(values) < np.finfo(np.float32).tiny] = 0

    def run(backend):
        # With no momentum to speak of, the state is the gradient, rounded with noise of its own.
        tx = jk.sgd(
            -1.0, 0.0, accumulator_dtype=dtype, rounding="stochastic", seed=7, backend=backend
        )
        return train(tx, {"w": jnp.zeros(values.shape, dtype)}, [{"w": values}])

    got, want = run("native"), run("reference")
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_array_equal(wide(a), wide(b))
    assert np.mean(wide(got[0]["w"][::2]) != wide(got[1][0].trace["w"][::2])) > 0.2


def test_a_sparse_step_picks_the_bits_of_a_dense_one(backend):
    table, values = jnp.ones((50, 200), BF16), jnp.full((2, 200), 2.0**-9)
    tx = jk.sgd(-1.0, rounding="stochastic", backend=backend)
    want, _ = train(
        jk.sgd(-1.0, rounding="stochastic"),
        table,
        [jnp.zeros(table.shape).at[jnp.array([41, 7])].set(values)],
    )
    assert_equal(train_rows(tx, table, [([41, 7], values)])[0], want)


def raised_weights(state=None, seed=None, name="w"):
    """Which of a million weights of 1 go up, when their exact new value is 1 + 2^-9."""
    tx = jk.sgd(-1.0, rounding="stochastic", seed=seed, backend="native")
    params, state = train(
        tx, {name: jnp.ones(10**6, BF16)}, [{name: jnp.full(10**6, 2.0**-9)}], state
    )
    assert np.unique(wide(params[name])).tolist() == [1, 1.0078125]
    return wide(params[name]) > 1, state


def test_the_noise_is_fair_and_new_for_each_step_seed_and_leaf():
    first, state = raised_weights()
    second, _ = raised_weights(state)
    assert first.mean() == pytest.approx(0.25, abs=0.002)
    for other in (
        second,
        raised_weights(seed=1)[0],
        raised_weights(name="v")[0],
        np.roll(first, 1),
        np.roll(first, 128),
    ):
        assert (first & other).mean() == pytest.approx(0.0625, abs=0.001)
    resumed = jax.tree.map(np.array, state)
    np.testing.assert_array_equal(raised_weights(resumed)[0], second)


@pytest.mark.costly
def test_the_noise_does_not_depend_on_the_threads():
    code = (
        "import numpy as np, test_rounding as t; print(np.flatnonzero(t.raised_weights()[0]).sum())"
    )
    assert (
        int(run_python("-c", code, PJRT_NPROC="5").stdout)
        == np.flatnonzero(raised_weights()[0]).sum()
    )


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_stochastic_rounding_at_the_extremes(dtype, backend):
    largest = float(jnp.finfo(dtype).max)
    values = np.repeat(
        [np.inf, -np.inf, np.nan, largest, largest * 1.0001, largest * 1.003], 500
    ).reshape(6, -1)
    got, _ = rounded(values, dtype, backend, rounding="stochastic")
    want = np.array([np.inf, -np.inf, np.nan, largest, largest, np.inf])
    np.testing.assert_array_equal(wide(got), np.broadcast_to(want[:, None], values.shape))


def test_inside_shard_map_shards_differ_and_replicas_agree():
    tx, mesh = (
        jk.sgd(-1.0, rounding="stochastic", backend="native"),
        jax.sharding.Mesh(jax.devices("cpu"), "x"),
    )
    specs = [jax.P("x"), jax.P()]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs)
    def step(params):
        return step_of(tx)(params, tx.init(params), [p * 2.0**-8 for p in params])[0]

    sharded, replicated = step([np.ones((4, 256), BF16)] * 2)
    assert len(np.unique(wide(sharded), axis=0)) == 4
    assert len({wide(shard.data).tobytes() for shard in replicated.addressable_shards}) == 1


def test_a_traced_seed_gives_the_same_noise():
    params, gradients = jnp.ones(999, BF16), [jnp.full(999, 2.0**-9)]
    injected = optax.inject_hyperparams(jk.sgd)(-1.0, rounding="stochastic", seed=3)
    assert_equal(
        train(injected, params, gradients)[0],
        train(jk.sgd(-1.0, rounding="stochastic", seed=3), params, gradients)[0],
    )
