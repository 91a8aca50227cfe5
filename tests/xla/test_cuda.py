"""What can be known of the CUDA back end without a GPU."""

import re
import types
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ours, step_of

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native

pytestmark = pytest.mark.version_sensitive


def stand_in_module(driver=13000, capabilities=(90,)):
    return types.SimpleNamespace(
        TOOLKIT_VERSION=13020,
        OLDEST_CAPABILITY=75,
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
        (None, "built without CUDA; reinstall"),
        (stand_in_module(driver=12080), "driver supports CUDA 12.*update the driver"),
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


@pytest.mark.skipif(native.cuda is None, reason="built without CUDA")
def test_the_module_has_the_handlers_of_the_cpu():
    assert native.cpu.handlers().keys() - native.cuda.handlers().keys() == {"bag_ends", "sort_rows"}
    assert native.cuda_problem() is None
