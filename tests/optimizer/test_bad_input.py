"""Bad input gets an error that names its cause, before any buffer is touched."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F16, assert_close, assert_equal, ours, step_of, train, tree

import jaxopt_kernels as jk


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (jk.adam, "learning_rate", float("nan")),
        (jk.adam, "learning_rate", "0.1"),
        (jk.adam, "learning_rate", np.ones(3)),
        (jk.adam, "b1", 1.0),
        (jk.adam, "b1", optax.constant_schedule(0.9)),
        (jk.adam, "b2", -0.1),
        (jk.adam, "b2", jnp.array(1.5)),
        (jk.adam, "eps", -1e-8),
        (jk.adam, "eps", 1e-42),
        (jk.adam, "eps_root", -1.0),
        (jk.adam, "mu_dtype", jnp.int32),
        (jk.adam, "mu_dtype", "floaty"),
        (jk.adam, "nesterov", "no"),
        (jk.adam, "backend", "cuda"),
        (jk.adam, "lr_ratio", {"w": -1.0}),
        (jk.adamw, "weight_decay", -0.1),
        (jk.lion, "b1", 1.1),
        (jk.lion, "weight_decay", None),
        (jk.sgd, "momentum", 1.5),
        (jk.sgd, "accumulator_dtype", bool),
        (jk.adagrad, "initial_accumulator_value", -1.0),
        (jk.ftrl, "learning_rate", -0.1),
        (jk.ftrl, "learning_rate", None),
        (jk.ftrl, "l1", -1.0),
        (jk.ftrl, "l2", float("inf")),
        (jk.ftrl, "lr_power", 0.5),
    ],
)
def test_meaningless_arguments(factory, name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        factory(**{"learning_rate": 0.1, name: value})


def test_meaningless_factors():
    with pytest.raises(ValueError, match="`max_norm`"):
        jk.clip_by_global_norm(-1.0)
    with pytest.raises(ValueError, match="`backend`"):
        jk.clip_by_global_norm(1.0, backend="fast")
    with pytest.raises(ValueError, match="`step_size`"):
        jk.scale(float("nan"))


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"w": tree(1)["w"]}, "leaf ['b'] is only in the state's mu"),
        (tree(1) | {"c": jnp.ones(1)}, "leaf ['c'] is only in the gradients"),
        (tree(1) | {"b": [jnp.ones(9)]}, "trees of the gradients and the state's mu differ"),
        (
            tree(1) | {"b": jnp.ones(1)},
            "leaf ['b'] is (1,) in the gradients, but (9,) in the params",
        ),
        (tree(1) | {"b": jnp.ones(9, int)}, "leaf ['b'] has dtype int32"),
        (tree(1) | {"b": jnp.ones(9, complex)}, "gradient of leaf ['b'] is complex"),
    ],
)
def test_bad_gradients_cost_no_donated_buffer(gradients, message):
    tx, params = ours("adamw"), tree(0)
    state = tx.init(params)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jax.jit(step_of(tx), donate_argnums=(0, 1))(params, state, gradients)
    assert_equal((params, state), (tree(0), tx.init(tree(0))))


@pytest.mark.parametrize("leaf", [jnp.arange(3), np.int8(7), True, "text", jax.random.key(0)])
def test_a_leaf_that_cannot_be_trained(leaf):
    tx, params = ours("adam"), {"layer": [leaf]}
    with pytest.raises(TypeError, match=re.escape("leaf ['layer'][0]")):
        tx.update({"layer": [jnp.ones(np.shape(leaf))]}, tx.init(params), params)


@pytest.mark.parametrize("name", ["mask", "lr_ratio"])
def test_a_prefix_that_does_not_fit(name):
    tx = ours("adamw", **{name: {"w": True, "bias": True}})
    with pytest.raises(ValueError, match=f"`{name}`.*'bias'"):
        train(tx, tree(0), [tree(1)])


def test_a_mask_of_arrays():
    with pytest.raises((TypeError, ValueError), match="`mask`"):
        train(ours("adamw", mask=lambda t: jax.tree.map(lambda x: x > 0, t)), tree(0), [tree(1)])


@pytest.mark.parametrize(
    "tx", [ours("adamw"), ours("lion"), ours("ftrl"), ours("sgd", lr_ratio=lambda params: 1.0)]
)
def test_missing_params(tx):
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(tree(1), tx.init(tree(0)))


def test_the_state_of_another_optimizer():
    schedule = optax.constant_schedule(0.1)
    with pytest.raises(TypeError, match="not a state of adamw"):
        ours("adamw").update(tree(1), ours("lion").init(tree(0)), tree(0))
    with pytest.raises(ValueError, match="`learning_rate` is a schedule"):
        jk.sgd(schedule).update(tree(1), jk.sgd(0.1).init(tree(0)))


def test_ftrl_refuses_complex_leaves():
    with pytest.raises(TypeError, match="complex leaf"):
        ours("ftrl").init({"z": jnp.ones(2, complex)})


def test_native_names_the_leaf_that_has_no_kernel():
    params = {"z": jnp.ones(2, complex)}
    for tx in (ours("adam"), jk.clip_by_global_norm(1.0, backend="native")):
        with pytest.raises(jk.NoKernelError, match=re.escape("leaf ['z'] is complex64")):
            tx.update(params, tx.init(params))


def test_apply_updates_does_not_broadcast():
    with pytest.raises(ValueError, match=re.escape("leaf ['b']")):
        jk.apply_updates(tree(0), tree(1) | {"b": jnp.ones(1)})


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_hyperparameters_narrowed_by_inject_hyperparams(dtype):
    params = jnp.ones(3, dtype)
    narrowed = optax.inject_hyperparams(jk.adam)(0.125)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        narrowed.init(params)
    with pytest.warns(UserWarning, match="hyperparam_dtype"):
        jax.jit(narrowed.init)(params)
    mended = optax.inject_hyperparams(jk.adam, hyperparam_dtype=jnp.float32)(0.125)
    assert_close(train(mended, params, [params])[0], jnp.full(3, 0.875, dtype))
