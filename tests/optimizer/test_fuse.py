"""`fuse` gives any transformation's own results."""

import inspect
import random

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import (
    Program,
    assert_close,
    assert_same_change,
    assert_same_types,
    normal,
    step_of,
    train,
)

import jaxopt_kernels as jk

SHAPES = {"w": (130, 129), "b": (9,), "one": ()}
# What an optimizer needs beside a learning rate, or in its place.
SPECIAL = {
    "noisy_sgd": lambda f: f(0.01, key=0),
    "dpsgd": lambda f: f(0.01, 1.0, 0.1, key=0),
    "sam": lambda f: f(optax.sgd(0.01), optax.chain(optax.contrib.normalize(), optax.sgd(0.01))),
    "mechanize": lambda f: f(optax.adam(0.01)),
    "schedule_free": lambda f: f(optax.sgd(0.01), 0.01),
    "cocob": lambda f: f(),
    "galore": lambda f: f(0.01, rank=4),
}


def is_optimizer(module, name):
    own = getattr(module, name)
    if not inspect.isfunction(own) or name.startswith(("scale_by", "_")):
        return False
    signature = inspect.signature(own)
    takes_rate = {"learning_rate", "max_learning_rate"} & signature.parameters.keys()
    return "GradientTransformation" in str(signature.return_annotation) and (
        takes_rate or name in SPECIAL
    )


OPTIMIZERS = {
    name: getattr(module, name)
    for module in (optax, optax.contrib)
    for name in sorted(vars(module))
    if is_optimizer(module, name)
}
ON_TAPES = {
    "adabelief": 1,
    "adan": 1,
    "amsgrad": 1,
    "dadapt_adamw": 2,  # Only its new state needs its sums.
    "lamb": 2,
    "lars": 2,
    "lion": 1,
    "yogi": 1,
    "schedule_free_adamw": 1,
}


def made(name):
    return SPECIAL.get(name, lambda factory: factory(0.01))(OPTIMIZERS[name])


def leaves(seed):
    return {name: normal([seed, i], shape) for i, (name, shape) in enumerate(SHAPES.items())}


def loss(params):
    return sum(jnp.mean(jnp.cosh(x - 0.5)) for x in params.values())


def full_step(tx, name):
    def step(params, state):
        value, gradients = jax.value_and_grad(loss)(params)
        given = (
            jax.tree.map(lambda g: jnp.stack([g, 2 * g]), gradients)
            if name == "dpsgd"
            else gradients
        )
        extra = {"value": value, "grad": gradients, "value_fn": loss}
        extra = {"sophia": {"obj_fn": loss}, "sam": {}}.get(name, extra)
        updates, state = optax.with_extra_args_support(tx).update(given, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def test_the_list_has_both_modules():
    assert {"adafactor", "lbfgs", "muon", "prodigy", "dpsgd"} <= OPTIMIZERS.keys()
    assert len(OPTIMIZERS) > 40


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["lamb", *(name for name in OPTIMIZERS if name != "lamb")])
def test_every_optimizer_of_optax(name):
    start = {k: x for k, x in leaves(0).items() if x.ndim or name != "sm3"}  # That needs an axis.

    def after(tx):
        carry, step = (start, tx.init(start)), full_step(tx, name)
        for _ in range(4):
            carry = step(*carry)
        return carry

    (got, state), (want, own_state) = after(jk.fuse(made(name))), after(made(name))
    assert jax.tree.structure(state) == jax.tree.structure(own_state)
    assert [x.dtype for x in jax.tree.leaves(state)] == [
        x.dtype for x in jax.tree.leaves(own_state)
    ]
    assert_same_change(got, want, start, tolerance=1e-3)


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", ON_TAPES)
def test_elementwise_work_and_sums_run_in_place(name):
    tx, params = jk.fuse(made(name), backend="native"), leaves(0)
    step = jax.jit(step_of(tx), donate_argnums=(0, 1))
    report = jk.explain(step, params, tx.init(params), params)
    assert report, report
    (group,) = (own for own in report.groups if "w" in own.leaves)
    assert (group.rule, group.backend, group.in_place, group.passes) == (
        "fuse",
        "cpu",
        True,
        ON_TAPES[name],
    )
    assert Program(step, params, tx.init(params), params).temporary_bytes < 4 * 130 * 129 / 2


@pytest.mark.version_sensitive
def test_explain_says_what_stayed_in_xla_and_why():
    tx, params = jk.fuse(optax.contrib.muon(0.02)), leaves(0)
    report = jk.explain(
        jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params
    )
    (finding,) = (own for own in report.findings if own.kind == "left to XLA")
    assert finding.subjects == ("w",)
    assert "of a whole array" in finding.cause
    assert {own.leaves: own.passes for own in report.groups if own.backend == "cpu"} == {("b",): 1}
    with pytest.raises(jk.NoKernelError, match=r"for leaf \['w'\], its step needs"):
        train(jk.fuse(optax.contrib.muon(0.02), backend="native"), params, [params])


LINKS = [
    optax.scale_by_adam(eps=1e-3),
    optax.scale_by_rms(eps=1e-2),
    optax.trace(0.7, nesterov=True),
    optax.ema(0.5),
    optax.clip(0.8),
    optax.clip_by_global_norm(5.0),
    optax.clip_by_block_rms(0.5),
    optax.scale_by_trust_ratio(),
    optax.scale_by_param_block_norm(),
    optax.add_decayed_weights(0.1, {"w": True, "b": False, "one": True}),
    optax.scale_by_schedule(lambda count: 1 / (2 + count)),
    optax.zero_nans(),
    optax.keep_params_nonnegative(),
    optax.masked(optax.scale_by_yogi(), {"w": False, "b": True, "one": False}),
    optax.inject_hyperparams(optax.sgd)(0.3, 0.5),
    jk.sgd(0.5, 0.5),
]


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(10))
def test_a_random_chain(seed):
    rng = random.Random(seed)
    tx, gradients = (
        optax.chain(*rng.sample(LINKS, rng.randint(2, 5))),
        [leaves(1), leaves(2), leaves(3)],
    )
    assert_close(
        train(jk.fuse(tx), leaves(0), gradients), train(tx, leaves(0), gradients), 1e-3, 1e-4
    )


FUNCTIONS = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.minimum,
    lambda x, y: x / (y**2 + 1),
    lambda x, y: jnp.sqrt(jnp.abs(x)) - y / 3,
    lambda x, y: jax.lax.rsqrt(x * x + 2) * -y,
    lambda x, y: jnp.where((x > 0.3) & ~(y <= -1) | (x == y), x, 0.5) + jnp.isfinite(y),
    lambda x, y: jnp.sign(x) * jnp.clip(y, -1, 1) ** 3,
    lambda x, y: x / (1 + jnp.vdot(y, y)) + y.mean(),
    lambda x, y: x / (1 + jnp.abs(y).max()),
    lambda x, y: jnp.tanh(x) + y,
    lambda x, y: x.ravel().reshape(x.shape) * jnp.ones_like(y),
]


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(12))
def test_a_random_expression(seed):
    def update(gradients, state, params):
        def of_leaf(*values):
            rng, values = random.Random(seed), list(values)
            for _ in range(6):
                values.append(rng.choice(FUNCTIONS)(rng.choice(values), rng.choice(values[-3:])))
            return values[-1], rng.choice(values), rng.choice(values)

        new = {
            name: of_leaf(gradients[name], params[name], *(own[name] for own in state))
            for name in params
        }
        updates, *slots = ({name: own[i] for name, own in new.items()} for i in range(3))
        return updates, slots

    tx = optax.GradientTransformation(lambda _: [leaves(2), leaves(3)], update)
    gradients = leaves(1) | {"b": leaves(1)["b"].at[0].set(jnp.nan if seed % 3 else jnp.inf)}
    got, want = (train(own, leaves(0), [gradients]) for own in (jk.fuse(tx), tx))
    assert_close(got, want, 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_other_dtypes_keep_theirs(dtype):
    params = optax.tree.cast(leaves(0), dtype)
    got, want = (
        train(tx, params, [params]) for tx in (jk.fuse(optax.adam(0.25)), optax.adam(0.25))
    )
    assert_same_types(got, want)
    assert_close(got, want, 0.03, 0.01)
