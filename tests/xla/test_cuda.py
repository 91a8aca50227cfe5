"""What can be known of the CUDA back end without a GPU."""

import re
import types
import warnings

import emulation
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, F32, normal, ours, step_of, train

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native

pytestmark = pytest.mark.version_sensitive


def stand_in_module(driver=13000, capabilities=(90,), toolkit=13020, built="75-real,80"):
    return types.SimpleNamespace(
        TOOLKIT_VERSION=toolkit,
        ARCHITECTURES=built,
        driver_version=lambda: driver,
        compute_capabilities=lambda: capabilities,
    )


def lowered_train_step(backend, leaves=2):
    tx = optax.chain(jk.clip_by_global_norm(1.0, backend=backend), ours("adamw", backend))

    def step(params, state):
        gradients = jax.grad(lambda params: sum(jnp.sin(p).sum() for p in params))(params)
        return step_of(tx)(params, state, gradients)

    params = [jax.ShapeDtypeStruct((8, 4), jnp.float32)] * leaves
    traced = jax.jit(step, donate_argnums=(0, 1)).trace(params, jax.eval_shape(tx.init, params))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("driver", [0, 13000, 14000], ids=["none", "older minor", "newer"])
def test_a_train_step_lowers_to_calls_in_place(driver, monkeypatch):
    monkeypatch.setattr(native, "cuda", stand_in_module(driver))
    text = lowered_train_step("auto", leaves=65)
    calls = re.findall(r"custom_call @jaxopt_kernels_(\w+)_v\d+(.*)", text)
    assert [name for name, _ in calls] == ["global_norm", "copy_after", "dense_step", "dense_step"]
    for (_, call), leaves in zip(calls[2:], (64, 1), strict=True):
        aliases = re.findall(r"output_tuple_indices = \[(\d+)\], operand_index = (\d+)", call)
        # After the table, each leaf has a gradient, which is only read, then param, mu and nu.
        want = [(3 * leaf + i, 4 * leaf + i + 2) for leaf in range(leaves) for i in range(3)]
        assert [(int(result), int(operand)) for result, operand in aliases] == want


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "built without CUDA; reinstall.*JAXOPT_KERNELS_CUDA=pip"),
        (stand_in_module(driver=12080), "supports CUDA 12.8.*needs 13.0; update the driver"),
        (stand_in_module(driver=12000, toolkit=12080), "supports CUDA 12.0.*needs 12.1"),
        (stand_in_module(built="80-real"), "compute capability 9.0"),
        (stand_in_module(built="100"), "compute capability 9.0"),
        (stand_in_module(capabilities=(100,), built="90a"), "compute capability 10.0"),
        (stand_in_module(capabilities=(90, 70)), "compute capability 7.0"),
    ],
)
def test_without_usable_kernels_it_warns_once_and_runs_the_reference(module, message, monkeypatch):
    monkeypatch.setattr(native, "cuda", module)
    native.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "custom_call" not in lowered_train_step("auto") + lowered_train_step("auto", 3)
    (warning,) = caught
    assert re.search(message, str(warning.message))
    with pytest.raises(jk.NoKernelError, match=message):
        lowered_train_step("native")


@pytest.mark.parametrize(
    ("built", "served"),
    [
        ("80", [80, 86, 90, 100, 103, 120]),
        ("80-real", [80, 86]),
        ("75-real,90", [75, 90, 100, 103, 120]),
        ("90a,100a-virtual", [90, 100]),
        ("100f", [100, 103]),
    ],
)
def test_the_gpus_that_a_build_serves(built, served, monkeypatch):
    for capability in (70, 75, 80, 86, 90, 100, 103, 120):
        monkeypatch.setattr(native, "cuda", stand_in_module(capabilities=[capability], built=built))
        assert (native.cuda_problem() is None) == (capability in served)


@pytest.mark.skipif(native.cuda is None, reason="built without CUDA")
def test_the_module_has_the_handlers_of_the_cpu():
    assert native.cpu.handlers().keys() - native.cuda.handlers().keys() == {
        "bag_ends",
        "measured_step",
        "sort_rows",
        "table_sort",
        "tape_sums",
    }
    assert native.cuda_problem() is None


@pytest.mark.emulated
@pytest.mark.further
@pytest.mark.parametrize("recipe", ["adamw", "adagrad", "rmsprop_momentum", "ftrl"])
def test_zeros_never_reach_the_slow_division_or_root(recipe):
    zeros = [jnp.zeros((32, 128), F32), jnp.zeros((32, 131), BF16)]
    before = emulation.library().slow_zero_count()
    with emulation.emulated_cuda():
        for keywords in ({}, {"rounding": "stochastic", "state_dtype": "int8"}):
            jax.block_until_ready(train(ours(recipe, **keywords), zeros, [zeros]))
    assert emulation.library().slow_zero_count() == before


@pytest.mark.emulated
@pytest.mark.further
def test_offload_waits_for_its_copies_after_an_error(tmp_path):
    tx, params, library = jk.offload(ours("adam"), tmp_path), normal(0, 999), emulation.library()
    library.make_launches_fail(True)
    try:
        with emulation.emulated_cuda(), pytest.raises(Exception, match="CUDA failed"):
            jax.block_until_ready(train(tx, params, [params]))
    finally:
        library.make_launches_fail(False)
    assert not library.is_copy_in_flight()
