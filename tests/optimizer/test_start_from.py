"""`start_from` gives every copy of the weights in a state their exact values."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, F16, F32, MODES, Program, assert_equal, normal, train
from jax import P
from jax.sharding import AxisType
from meshes import assert_same_sharding, mesh_of, placed

import jaxopt_kernels as jk
from jaxopt_kernels._offload import opened

pytestmark = pytest.mark.version_sensitive
FREE = optax.contrib.schedule_free_adamw(0.1)


def checkpoint():
    return {"w": normal(0, (64, 256)), "b": jnp.full(8, 0.999)}


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["master", *(mode for mode in MODES if mode != "master")])
def test_each_mode_starts_as_set_master_params_would(mode):
    dtype, keywords = MODES[mode]
    tx, params = jk.adam(0.1, **keywords), optax.tree.cast(checkpoint(), dtype)
    want = params, tx.init(params)
    if "master_weights" in keywords:
        want = jk.set_master_params(want[1], params, checkpoint())
    assert_equal(jk.start_from(tx, checkpoint(), dtype), want)


def test_schedule_free_keeps_the_checkpoint():
    tx, weights = jk.fuse(FREE, master_weights=True, state_dtype="int8"), checkpoint()
    params, state = jk.start_from(tx, weights, BF16)
    params, state = train(tx, params, [optax.tree.zeros_like(params)] * 3, state)
    assert jnp.allclose(jk.master_params(state, params)["b"], 0.999, 1e-6)
    assert_equal(state.inner.z, weights)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_averages_in_any_wrapper(transform):
    averaged = optax.chain(jk.adam(0.1, master_weights=True), jk.params_ema(0.9, F32))
    parts = {"w": jk.MultiSteps(averaged, 2), "b": jk.fuse(FREE, master_weights=True)}
    tx = optax.partition(parts, {"w": "w", "b": "b"})
    params, state = transform(lambda weights: jk.start_from(tx, weights, BF16))(checkpoint())
    copies = {"w": optax.tree.get(state, "ema")["w"], "b": optax.tree.get(state, "z")["b"]}
    assert_equal((copies, jk.master_params(state, params)), (checkpoint(), checkpoint()))


def test_a_dtype_for_each_leaf_and_leaves_that_are_not_weights():
    weights = checkpoint() | {"steps": jnp.arange(3), "nothing": None}
    dtypes = {"w": F16, "b": None, "steps": BF16, "nothing": BF16}
    params, state = jk.start_from(jk.sgd(0.1, master_weights=True), weights, dtypes)
    assert [x.dtype for x in jax.tree.leaves(params)] == [F32, jnp.int32, F16]
    assert_equal(jk.master_params(state, params), weights)
    params["b"].delete()  # As a donating step would.
    assert not weights["b"].is_deleted()
    with pytest.raises(TypeError, match="floating-point dtype"):
        jk.start_from(jk.sgd(0.1), weights, jnp.int8)


@pytest.mark.costly
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    tx, mesh = jk.fuse(FREE, master_weights=True, state_dtype="int4"), mesh_of(kind=kind)
    want = jk.start_from(tx, checkpoint(), BF16)
    with jax.set_mesh(mesh):
        weights = placed(checkpoint(), mesh, {"w": P(None, "x"), "b": P()})
        params, state = got = jk.start_from(tx, weights, BF16)
    assert_equal(got, want)
    for tree in (params, state.inner.z, state.precision.remainders):
        assert_same_sharding(tree, weights)


@pytest.mark.parametrize(
    "inner",
    [
        jk.adagrad(0.1, 0.3, master_weights=True, state_dtype="int8"),
        jk.fuse(optax.adagrad(0.1, 0.3), master_weights=True),
    ],
    ids=["ours", "fused"],
)
def test_offloaded_without_reading_the_state_back(inner, offloaded, monkeypatch):
    tx, want = offloaded(inner), jk.start_from(inner, checkpoint(), BF16)
    with monkeypatch.context() as patch:
        patch.delattr(opened, "write_whole")
        params, state = jk.start_from(tx, checkpoint(), BF16)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    assert_equal(
        (params, jk.convert_state(state, want[1])), (want[0], jk.convert_state(want[1], want[1]))
    )
    assert_equal(train(tx, params, [params], state)[0], train(inner, params, [params], want[1])[0])


def test_no_float32_state_is_made():
    tx = jk.fuse(optax.chain(optax.adam(0.1), jk.params_ema(0.9)), **MODES["int4"][1])
    weights = [jax.ShapeDtypeStruct((256, 256), F32)] * 8
    program = Program(jax.jit(lambda weights: jk.start_from(tx, weights, BF16)), weights)
    assert program.temporary_bytes < 4 * 256 * 256
