"""Leaves on several devices keep their sharding, and are never gathered."""

import jax
import optax
import pytest
from helpers import Program, assert_close, normal, ours, step_of, theirs, train
from jax.sharding import AxisType

import jaxopt_kernels as jk

SPECS = {"rows": jax.P("x"), "replicated": jax.P()}


def leaves(seed):
    return {"rows": normal([seed, 0], (64, 16)), "replicated": normal([seed, 1], 16)}


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def placed(values, mesh):
    return {
        name: jax.device_put(x, jax.NamedSharding(mesh, SPECS[name])) for name, x in values.items()
    }


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_leaves(axis_type):
    tx = optax.chain(jk.clip_by_global_norm(1.0), ours("adamw", "auto"))
    want = train(tx, leaves(0), [leaves(1)])
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        params, gradients = placed(leaves(0), mesh), placed(leaves(1), mesh)
        for transform in (jax.jit, lambda step: step):
            got = train(tx, params, [gradients], transform=transform)
            assert_close(got, want)
            assert got[0]["rows"].sharding.is_equivalent_to(params["rows"].sharding, 2)
        program = Program(jax.jit(step_of(tx)), params, tx.init(params), gradients)
        assert program.sizes("all-gather|all-to-all|collective-permute") == []
        assert set(program.sizes("all-reduce")) == {1}
        with pytest.raises(jk.NoKernelError, match="several devices"):
            train(ours("adamw"), params, [gradients])


@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_inside_shard_map_the_kernel_runs_on_each_shard(transform):
    mesh = mesh_of(AxisType.Auto)

    def run(tx):
        @jax.shard_map(mesh=mesh, in_specs=(SPECS, SPECS), out_specs=SPECS)
        def step(params, gradients):
            return step_of(tx)(params, tx.init(params), gradients)[0]

        return transform(step)(placed(leaves(0), mesh), placed(leaves(1), mesh))

    assert_close(run(ours("adamw")), run(theirs("adamw")))
