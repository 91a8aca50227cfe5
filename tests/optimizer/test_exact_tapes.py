"""A tape takes only what it computes as the transformation does. The rest stays in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, assert_close, assert_equal, normal, step_of, train

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive


def compensated(add):
    """`add` gives the rounded sum of a weight and a step, and what that lost."""

    def update(gradient, lost, param):
        new, lost = add(param, lost - 1e-3 * gradient)
        return new - param, lost

    return optax.GradientTransformation(jnp.zeros_like, update)


def through_bfloat16(param, step):
    new = (param + step).astype(BF16).astype(F32)
    return new, step - (new - param)


def in_its_own_dtype(param, step):
    new = param + step
    return new, step - (new - param)


@pytest.mark.parametrize(("add", "dtype"), [(through_bfloat16, F32), (in_its_own_dtype, BF16)])
def test_compensated_summation(add, dtype):
    ones = jnp.ones(4, dtype)
    got, want = (train(f(compensated(add)), ones, [ones] * 200) for f in (jk.fuse, lambda x: x))
    assert_equal(got, want)
    np.testing.assert_allclose(np.float32(got[0]), 0.8, atol=0.005)


def of_gradient(function):
    return optax.stateless(lambda gradient, _: function(gradient))


@pytest.mark.parametrize("divisor", [41.0, 47.0, 3e38])
def test_a_number_divided_by_itself_is_1(divisor):
    """Times its reciprocal, each of these gives less."""
    tx, gradient = (
        of_gradient(lambda g: (g / g[0] >= 1) + 2.0 * (g / divisor >= 1)),
        jnp.full(8, divisor),
    )
    assert_equal(train(jk.fuse(tx), 0 * gradient, [gradient])[0], jnp.full(8, 3, F32))


EXACT = {
    "both zeros": lambda g: jnp.sign(g / -0.0) + 3 * jnp.sign(g / 0.0),
    "a permuting broadcast": lambda g: jax.lax.broadcast_in_dim(g, g.shape, (1, 0)),
    "a transposing reshape": lambda g: jax.lax.reshape(g, g.shape, (1, 0)),
    "a narrowed update": lambda g: g.astype(BF16),
    "float16 and back": lambda g: (g * 1e5).astype(jnp.float16).astype(F32),
    "flags": lambda g: g > 0,
}


@pytest.mark.parametrize("name", EXACT)
def test_the_bits_of_the_unfused_transformation(name):
    tx, gradient = of_gradient(EXACT[name]), normal(0, (8, 8))
    assert_equal(*(train(x, gradient * 0, [gradient])[0] for x in (jk.fuse(tx), tx)))


def test_a_cast_to_a_slots_own_dtype_stays_on_the_tape():
    tx, params = optax.adam(0.1, mu_dtype=BF16), normal(0, (8, 8))
    got = train(jk.fuse(tx, backend="native"), params, [params])
    assert_close(got, train(tx, params, [params]))


def test_a_stopped_gradient_stays_stopped():
    tx = of_gradient(lambda g: g * jax.lax.stop_gradient(g))

    def derivative(tx):
        step = jax.jit(step_of(tx))
        return jax.grad(lambda x: step(x, tx.init(x), x)[0].sum())(normal(0, 8))

    assert_close(derivative(jk.fuse(tx)), derivative(tx))


def test_effects_keep_their_order():
    def update(gradient, state, params, *, log):
        log[...] = jnp.sum(gradient * gradient)
        log[...] = 1.0
        return gradient, state

    tx = jk.fuse(optax.GradientTransformationExtraArgs(lambda _: (), update))
    log = jax.new_ref(0.0)
    jax.jit(lambda g, log: tx.update(g, (), g, log=log))(normal(0, 8), log)
    assert log[...] == 1


@pytest.mark.parametrize("params", [normal(0, 8), {"w": normal(0, 8), "b": normal(1, 3)}])
def test_parameters_of_another_tree(params):
    tx, both = optax.lookahead(optax.adam(0.1), 2, 0.5), optax.LookaheadParams.init_synced(params)
    assert_close(train(jk.fuse(tx), both, [params] * 3), train(tx, both, [params] * 3))


def test_updates_of_another_tree():
    tx = of_gradient(lambda gradients: {"both": gradients["a"] + gradients["b"]})
    got, _ = jax.jit(jk.fuse(tx).update)({"a": jnp.ones(2), "b": jnp.ones(2)}, tx.init(None))
    assert_equal(got, {"both": jnp.full(2, 2.0, F32)})


def test_a_symbolic_shape_is_exported():
    tx, params = optax.adam(0.1), normal(0, 8)

    def first_step(params):
        return step_of(jk.fuse(tx))(params, tx.init(params), params)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), F32)
    exported = jax.export.export(jax.jit(first_step))(shape)
    assert_close(exported.call(params), train(tx, params, [params]))
