"""Equal bits on every instruction set and thread count, and exact 16-bit conversions."""

import hashlib

import emulation
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    DTYPES,
    F16,
    F32,
    MODES,
    RECIPES,
    assert_equal,
    normal,
    ours,
    run_python,
    step_of,
    train,
    train_rows,
)
from targets import EMULATED, INSTRUCTION_SETS, running_on

import jaxopt_kernels as jk
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._optimizer.norm import global_norm

CLIP = jk.clip_by_global_norm(100.0, backend="native")


def workload(recipe):
    """A function that runs three steps on leaves of every dtype."""
    params, *gradients = (
        [normal([seed, size], size, dtype) for dtype in DTYPES for size in (45, 140_003)]
        for seed in range(4)
    )
    tx = optax.chain(CLIP, ours(recipe))
    step = jax.jit(step_of(tx))
    return lambda: jax.block_until_ready(train(tx, params, gradients, transform=lambda _: step))


def long_batch_of_rows():
    """So many ids that several threads share their sort. A few are padding."""
    ids = np.random.default_rng(0).zipf(1.1, 40_000) * 7919 % 5003 - 2
    rows = ids.astype(np.int32), normal(1, (len(ids), 32))
    return train_rows(jk.rowwise_adagrad(0.1, backend="native"), normal(0, (5001, 32)), [rows])


def digest():
    leaves = jax.tree.leaves((workload("adamw")(), long_batch_of_rows()))
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


@pytest.mark.wide
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.emulated
def test_every_instruction_set_and_emulated_cuda(recipe):
    with running_on("baseline"):
        run = workload(recipe)
        want = run()
    for name in INSTRUCTION_SETS:
        with running_on(name):
            assert_equal(run(), want)
    with running_on("emulated CUDA"):
        launches = emulation.library().launch_count()
        assert_equal(workload(recipe)(), want)
        # Two for the norm, one for any leaves, and at most one each for float32 and bfloat16.
        assert emulation.library().launch_count() - launches in (3 * 3, 3 * 5)


def late_steps(recipe, dtype, keywords):
    """A bias correction is XLA's, whose `pow` rounds differently on a GPU. This late it is 1."""
    shapes = [(45,), (300, 200), (515, 384)]  # The last has a kernel of its own, and a tile more.
    params, *gradients = (
        [normal([seed, 1], shape, dtype) * (jnp.arange(shape[-1]) % 7 > 0) for shape in shapes]
        for seed in range(3)
    )
    tx = optax.chain(jk.scale(0.3), ours(recipe, **keywords))
    state = jax.tree.map(lambda x: x + 10**6 if x.ndim == 0 else x, tx.init(params))
    return jax.block_until_ready(train(tx, params, gradients, state))


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["GPU", EMULATED])
@pytest.mark.parametrize(
    ("recipe", "dtype", "keywords"),
    [(recipe, dtype, {}) for recipe in RECIPES for dtype in (F32, BF16)]
    + [(recipe, *MODES[mode]) for recipe in ("adamw", "lion", "centered") for mode in MODES],
)
def test_a_gpu_gives_the_bits_of_a_cpu(recipe, dtype, keywords, gpu):
    if gpu != "GPU" and recipe not in ("adamw", "lion"):
        pytest.skip("tests/native/digest.cc emulates every rule")
    with running_on(gpu):
        got = late_steps(recipe, dtype, keywords)
    with running_on("baseline"):
        assert_equal(got, late_steps(recipe, dtype, keywords))


@pytest.mark.wide
@pytest.mark.parametrize("recipe", ["adamw", "lion"])
@pytest.mark.parametrize("mode", ["int8", "int4", "stochastic", "master", "float16"])
def test_the_usual_formats_own_loops_on_extreme_values(mode, recipe):
    """Wide vectors have loops that skip what only these values need. The baseline has none."""
    tx = ours(recipe, **MODES[mode][1], **({"rounding": "stochastic"} if mode == "float16" else {}))
    largest = float(jnp.finfo(BF16).max)
    extremes = [np.nan, np.inf, -np.inf, largest, -largest, 2.0**67, 2.0**-60, 2.0**-126, 0, -0.0]

    def values(seed):
        rng = np.random.default_rng(seed)
        usual = rng.normal(size=(96, 128)) * 2.0 ** rng.integers(-70, 60, (96, 1))
        # From rows with no extreme to rows with nothing else.
        is_extreme = rng.random(usual.shape) < np.linspace(0, 1, 96)[:, None] ** 8
        return jnp.asarray(np.where(is_extreme, rng.choice(extremes, usual.shape), usual), BF16)

    step = jax.jit(step_of(optax.chain(jk.scale(1.0 if recipe == "adamw" else 64.0), tx)))

    def run():
        params = values(0)
        state = optax.EmptyState(), tx.init(params)
        for seed in (1, 2, 3):
            params, state = step(params, state, values(seed))
        # What is left over of a master that is NaN depends on that NaN's payload.
        remainders = optax.tree.get(state, "remainders")
        if isinstance(remainders, jax.Array):
            state = optax.tree.set(state, remainders=jnp.where(params == params, remainders, 0))
        return jax.block_until_ready((params, state))

    with running_on("baseline"):
        want = run()
    for name in INSTRUCTION_SETS:
        with running_on(name):
            assert_equal(run(), want)


@pytest.mark.gpu
def test_the_norm(target):
    def norm():
        leaves = [normal(size, size, dtype) for dtype in DTYPES for size in (45, 140_003)]
        return np.asarray(global_norm(Leaves(leaves, "gradients"), "native", None))

    got = norm()
    with running_on("baseline"):
        assert got == norm()


@pytest.mark.costly
@pytest.mark.parametrize("threads", [1, 7])
def test_every_thread_count(threads):
    code = "import test_same_bits as t; print(t.digest())"
    assert run_python("-c", code, PJRT_NPROC=str(threads)).stdout.strip() == digest()


def flushed(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, 0, x)


def converted(values, dtype):
    """The values as the kernel reads them, and then stores them as momentum of that dtype."""
    tx = jk.sgd(1.0, momentum=0.0, accumulator_dtype=dtype, backend="native")
    return np.asarray(tx.update(values, tx.init(values))[1][0].trace)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_conversions_of_every_value_and_every_tie(dtype, target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    exact = flushed(every.astype(np.float32))
    np.testing.assert_array_equal(converted(every, jnp.float32), exact)

    top = 2.0 ** jnp.finfo(dtype).maxexp
    grid = np.clip(exact.astype(np.float64), -top, top)
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    values = flushed(
        np.concatenate([exact, ties, *(np.nextafter(ties, to) for to in (-np.inf, np.inf))])
    )
    got, want = converted(values, dtype), values.astype(dtype)
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


def test_sixteen_calls_at_once_on_four_devices_do_not_deadlock():
    tx = jk.sgd(0.5, 0.9, backend="native")
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def steps(leaves):
        return [step_of(tx)(leaf, tx.init(leaf), leaf)[0] for leaf in leaves]

    leaves = jax.device_put(
        [np.ones(1_200_000, np.float32)] * 16, jax.NamedSharding(mesh, jax.P("x"))
    )
    for _ in range(3):
        leaves = steps(leaves)
    assert all(np.all(np.asarray(leaf) == 0.125) for leaf in leaves)
