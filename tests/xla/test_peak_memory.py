"""Each gradient is freed while the backward pass goes on."""

import h100
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from helpers import BF16, F32, MODES, Program, assert_close, assert_equal, normal, step_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
KINDS = ["remat", "transformer", "convolutions", "branches"]
WIDTH = 2048  # Nothing runs at this width. It makes cuBLAS's workspace a small share.


def donated(step, **options):
    return jax.jit(step, donate_argnums=(0, 1), **options)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
def test_with_a_cpus_memory_scheduler(kind):
    def program(tx):
        step, args = models.train_step(tx, kind, F32, width=WIDTH, depth=4)
        return Program(donated(step, compiler_options=LEAST_MEMORY), *args)

    got, want = program(jk.adamw(0.1)), program(optax.adamw(0.1))
    assert got.temporary_bytes <= 1.2 * want.temporary_bytes
    assert "copy(%params" not in got.text


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_turns_change_no_result(backend):
    tx = jk.adamw(0.1, backend=backend, state_dtype="int8")
    params = [normal(i, (768, 768)) / 16 for i in range(3)] + [normal(3, 768)]

    def gradients(params):
        return jax.grad(lambda p: jnp.tanh(jnp.tanh(p[3][None] @ p[1]) @ p[0] @ p[2]).sum())(params)

    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, gradients, [jk.global_norm(x) for x in (*updates, *params)]

    whole = jax.jit(lambda params, state: step(params, state, gradients(params)))
    got = whole(params, tx.init(params))
    want = jax.jit(step)(params, tx.init(params), got[2])
    assert_close(got[::3], want[::3])
    if backend == "native":
        assert_equal(got[:2], want[:2])
        assert len(Program(whole, params, tx.init(params)).calls("measured_step")) == 3


@pytest.mark.wide
@pytest.mark.parametrize(
    ("clip", "calls"),
    [(jk.clip_by_global_norm(1.0), 1), (optax.clip_by_global_norm(1.0), 1), (optax.identity(), 8)],
)
def test_a_clip_leaves_one_call_and_an_inner_jit_changes_nothing(clip, calls):
    tx = optax.chain(clip, jk.adamw(0.1))
    step, args = models.train_step(tx, "convolutions", F32, jax.jit, depth=4)
    assert donated(step).lower(*args).as_text().count("@jaxopt_kernels_dense_step") == calls


def test_explain_splits_each_devices_peak():
    tx, mesh = jk.adam(0.1), jax.make_mesh((4,), "x", (jax.sharding.AxisType.Auto,))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    params = jax.device_put(jnp.ones((64, 64)), whole)
    args = params, tx.init(jax.device_put(params, split)), params
    step = donated(step_of(tx), out_shardings=(whole, None))
    memory, plan = jk.explain(step, *args).memory, Program(step, *args).compiled.memory_analysis()
    assert (memory.weights, memory.state) == (params.nbytes, params.nbytes / 2)
    assert memory.temporaries == plan.temp_size_in_bytes
    assert memory.other == pytest.approx(params.nbytes, abs=100)


class TestOnAnH100:
    pytestmark = h100.MARKS

    @pytest.mark.parametrize(
        ("kind", "mode"),
        [*((kind, None) for kind in KINDS), ("remat", "int4"), ("convolutions", "master")],
    )
    def test_no_more_temporaries_than_optax(self, kind, mode):
        dtype, keywords = MODES.get(mode, (F32, {}))
        got, want = (
            h100.compiled(donated(step), *args)
            for tx in (jk.adamw(0.1, **keywords), optax.adamw(0.1))
            for step, args in [models.train_step(tx, kind, dtype, length=256, width=WIDTH, depth=3)]
        )
        assert "copy(%params" not in got.text
        assert got.temporary_bytes <= want.temporary_bytes

    def test_4_bit_adamw_peaks_under_4_bytes_a_parameter(self):
        step, args = models.train_step(
            jk.adamw(0.1, **MODES["int4"][1]), "remat", BF16, width=WIDTH, depth=3
        )
        plan = h100.compiled(donated(step), *args).compiled.memory_analysis()
        assert plan.argument_size_in_bytes + plan.temp_size_in_bytes < 4 * sum(
            x.size for x in jax.tree.leaves(args[0])
        )

    @pytest.mark.parametrize(
        ("factory", "mode"), [(jk.adamw, None), (jk.adamw, "int4"), (jk.muon, "int8")]
    )
    def test_a_clip_by_shares_frees_the_gradients(self, factory, mode):
        dtype, keywords = MODES.get(mode, (F32, {}))
        temporaries = []
        for clip in (jk.clip_by_shares(1.0), optax.identity()):
            tx = optax.chain(clip, factory(0.1, **keywords))
            step, args = models.train_step(tx, "remat", dtype, length=256, width=WIDTH, depth=3)
            temporaries.append(h100.compiled(donated(step), *args).temporary_bytes)
        assert temporaries[0] <= temporaries[1] + 0.15 * sum(
            x.size for x in jax.tree.leaves(args[0])
        )

    def test_on_a_mesh(self):
        mesh = jax.sharding.Mesh(np.array(h100.devices(4)), "x")

        def placed(x):
            spec = jax.P("x") if x.ndim > 1 else jax.P()
            return x.update(sharding=jax.NamedSharding(mesh, spec))

        def program(tx):
            step, args = models.train_step(tx, "remat", F32, width=WIDTH, depth=3)
            return h100.GpuProgram(donated(step).lower(*jax.tree.map(placed, args)))

        got, want = program(jk.adamw(0.1)), program(optax.adamw(0.1))
        assert len(got.calls("dense_step")) > 8
        assert got.temporary_bytes <= want.temporary_bytes

    def test_a_clip_by_shares_frees_the_gradients_on_a_mesh(self):
        mesh = jax.sharding.Mesh(np.array(h100.devices(4)), "x")
        # By default, XLA spends spare memory on overlapping the collectives with other work.
        no_overlap = {
            "xla_gpu_enable_latency_hiding_scheduler": False,
            "xla_gpu_enable_analytical_sol_latency_estimator": False,
        }

        def placed(x):
            spec = jax.P(None, "x") if x.ndim == 2 else jax.P()
            return x.update(sharding=jax.NamedSharding(mesh, spec))

        def temporaries(clip):
            """In bytes for each parameter on a device."""
            tx = optax.chain(clip, jk.adamw(0.1))
            step, args = models.train_step(tx, "remat", F32, width=WIDTH, depth=3)
            program = h100.GpuProgram(
                donated(step).lower(*jax.tree.map(placed, args)), **no_overlap
            )
            return program.temporary_bytes / (
                sum(x.size for x in jax.tree.leaves(args[0])) / mesh.size
            )

        by_shares = temporaries(jk.clip_by_shares(1.0))
        assert by_shares <= temporaries(optax.identity()) + 0.15
        assert by_shares <= temporaries(jk.clip_by_global_norm(1.0)) - 2
