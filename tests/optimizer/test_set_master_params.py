import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, F32, MODES, assert_equal, normal, train

import jaxopt_kernels as jk

MASTERS = {"w": normal(0, (64, 130)), "b": normal(1, 3), "wide": normal(2, 5)}


def params_in(dtype):
    return {
        name: jnp.zeros_like(x, F32 if name == "wide" else dtype) for name, x in MASTERS.items()
    }


@pytest.mark.parametrize("mode", ["master", "truncated_master", "float16_master"])
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f])
def test_it_is_the_inverse_of_master_params_and_splits_as_a_step_does(mode, transform):
    dtype, keywords = MODES[mode]
    tx, zeros = jk.sgd(1.0, **keywords), params_in(dtype)
    params, state = transform(jk.set_master_params)(tx.init(zeros), zeros, MASTERS)
    assert_equal(jk.master_params(state, params), MASTERS)
    want, stepped = train(tx, zeros, [optax.tree.scale(-1, MASTERS)])
    assert_equal((params, state[-1].remainders), (want, stepped[-1].remainders))


@pytest.mark.parametrize("make", [jk.adam, lambda *a, **k: jk.fuse(optax.adam(*a), **k)])
def test_an_offloaded_state_keeps_the_rest_and_its_place(make, offloaded):
    def run(wrap):
        tx = jk.apply_if_finite(wrap(make(0.1, master_weights=True, state_dtype="int8")), 3)
        params, old = train(tx, params_in(BF16), [MASTERS])
        params, state = jk.set_master_params(old, params, MASTERS)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, old)
        assert_equal(jk.master_params(state, params), MASTERS)
        params, state = train(tx, params, [MASTERS], state)
        return jk.master_params(state, params)

    assert_equal(run(offloaded), run(lambda tx: tx))


@pytest.mark.version_sensitive
def test_shardings_are_kept():
    mesh = jax.make_mesh((4,), "x", (jax.sharding.AxisType.Auto,))
    old = jax.device_put(params_in(BF16)["w"], jax.NamedSharding(mesh, jax.P("x")))
    params, state = jk.set_master_params(
        jk.adam(0.1, master_weights=True).init(old), old, MASTERS["w"]
    )
    assert params.sharding == state[-1].remainders.sharding == old.sharding


@pytest.mark.version_sensitive
def test_with_nnx(nnx):
    model = nnx.Linear(3, 5, param_dtype=BF16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jk.adam(0.1, master_weights=True), wrt=nnx.Param)
    masters = jax.tree.map(lambda x: normal(0, x.shape), nnx.state(model))
    params, state = jk.set_master_params(nnx.state(optimizer), nnx.state(model), masters)
    nnx.update(model, params)
    nnx.update(optimizer, state)
    assert_equal(jk.master_params(nnx.state(optimizer), nnx.state(model)), masters)


def test_what_does_not_fit_is_refused():
    params = params_in(BF16)
    state = jk.adam(0.1, master_weights=True).init(params)
    with pytest.raises(ValueError, match="no master weights"):
        jk.set_master_params(jk.adam(0.1).init(params), params, MASTERS)
    with pytest.raises(ValueError, match=r"\['b'\]"):
        jk.set_master_params(state, params, MASTERS | {"b": jnp.ones(4)})
    with pytest.raises(ValueError, match="no such 16-bit leaf"):
        jk.set_master_params(state, MASTERS, MASTERS)
