"""A whole 16-bit step is added as it is, or its scaling is folded in, or the user is told."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, assert_close, assert_equal, normal, step_of, train
from jax.experimental import checkify

import jaxopt_kernels as jk

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("error::UserWarning")]
ONES = jnp.ones((4, 4), BF16)


def not_on_a_tape(tx):
    return optax.chain(tx, optax.stateless(lambda updates, _: jax.tree.map(jnp.flip, updates)))


MAKERS = {
    "ours": lambda rate: jk.sgd(rate, master_weights=True),
    "taped": lambda rate: jk.fuse(optax.sgd(rate), master_weights=True),
    "in XLA": lambda rate: jk.fuse(not_on_a_tape(optax.sgd(rate)), master_weights=True),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def master_after(tx, add, update=lambda f: f, outer=jax.jit, steps=100):
    def step(p, state):
        u, state = update(tx.update)(jnp.ones_like(p), state, p)
        return add(p, u), state

    step, carry = outer(step), (ONES, tx.init(ONES))
    for _ in range(steps):
        carry = step(*carry)
    assert carry[0].dtype == BF16
    return float(jk.master_params(carry[1], carry[0])[0, 0])


def in_a_branch(function):
    return lambda p, u: jax.lax.cond(p[0, 0] > 0, function, lambda p, _: p, p, u)


def batched(step):
    def stacked(*args):
        results = jax.vmap(step)(*jax.tree.map(lambda x: x[None], args))
        return jax.tree.map(lambda x: x[0], results)

    return jax.jit(stacked)


AS_THEY_ARE = {
    "apply_updates": (optax.apply_updates, {}),
    "equinox": (eqx.apply_updates, {}),
    "jnp.add": (lambda p, u: jnp.add(u, p).astype(BF16), {}),
    "after an inner jit": (optax.apply_updates, {"update": jax.jit}),
    "in an inner jit": (jax.jit(optax.apply_updates), {}),
    "in a branch": (in_a_branch(optax.apply_updates), {}),
    "times a flag": (lambda p, u: optax.apply_updates(p, (p[0, 0] > 0) * u), {}),
    "summed": (lambda p, u: sum([p, u]).astype(BF16), {}),
    "logged": (lambda p, u: p + u + 0 * jnp.abs(p - u * 3).max().astype(BF16), {}),
    "vmap": (optax.apply_updates, {"outer": batched}),
    "eager": (optax.apply_updates, {"outer": lambda step: step}),
}


@pytest.mark.wide
@each_maker
@pytest.mark.parametrize("how", AS_THEY_ARE)
def test_a_step_that_is_added_as_it_is(how, make):
    add, around = AS_THEY_ARE[how]
    assert master_after(make(1e-3), add, **around, steps=10) == pytest.approx(0.99, abs=1e-5)


@each_maker
def test_scalings_inside_and_after_a_wrapper_are_both_folded_in(make):
    inner = jk.apply_if_finite(optax.chain(make(1e-3), optax.scale(0.5)), 3)
    tx = optax.chain(inner, optax.scale(0.2))
    assert master_after(tx, eqx.apply_updates) == pytest.approx(0.99, abs=1e-5)


@each_maker
def test_the_same_factor_may_be_applied_twice(make):
    def add(p, u):
        return jnp.maximum(p + 0.1 * u, p + u * 0.1)

    assert master_after(make(1e-3), add) == pytest.approx(0.99, abs=1e-5)


CHANGED = {
    "jnp.multiply": (lambda p, u: optax.apply_updates(p, jnp.multiply(u, 0.1)), {}),
    "after an inner jit": (lambda p, u: optax.apply_updates(p, u * 0.1), {"update": jax.jit}),
    "in an inner jit": (jax.jit(lambda p, u: optax.apply_updates(p, u * 0.1)), {}),
    "in a branch": (in_a_branch(lambda p, u: optax.apply_updates(p, u * 0.1)), {}),
    "vmap": (lambda p, u: optax.apply_updates(p, u * 0.1), {"outer": batched}),
    "clipped": (lambda p, u: optax.apply_updates(p, jnp.clip(u, -1e-3, 1e-3)), {}),
    "decayed": (lambda p, u: optax.apply_updates(p, u - 1e-4 * p), {}),
    "replaced": (lambda p, u: p - 1e-3, {}),
    "clipped by where": (lambda p, u: optax.apply_updates(p, jnp.where(u < -1e-3, -1e-3, u)), {}),
    "by its own norm": (lambda p, u: p + u * (1e-4 / (1e-4 + jnp.abs(u).max())), {}),
    "by rates that start with 1": (
        lambda p, u: optax.apply_updates(p, u * jnp.concatenate([jnp.ones(1), jnp.full(3, 0.4)])),
        {},
    ),
    "subtracted": (lambda p, u: (p - u).astype(BF16), {}),
    "added twice": (lambda p, u: (p + u + u).astype(BF16), {}),
    "eager": (lambda p, u: optax.apply_updates(p, u * 0.1), {"outer": lambda step: step}),
}


@pytest.mark.wide
@each_maker
@pytest.mark.parametrize("how", CHANGED)
def test_any_other_change_warns(how, make):
    add, around = CHANGED[how]
    with pytest.warns(UserWarning, match="rounded away"):
        master_after(make(1e-3), add, **around, steps=4)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_change_warns_with_stochastic_rounding_and_for_a_table(backend):
    tx = jk.rowwise_adagrad(0.1, rounding="stochastic", backend=backend)

    def step(table):
        updates, _ = tx.update(jk.sparse_gradient(table, [1], table[:1]), tx.init(table), table)
        return optax.apply_updates(table, jnp.multiply(updates, 0.1))

    with pytest.warns(UserWarning, match="rounded away"):
        batched(step)(ONES)


def test_each_call_of_one_inner_jit_is_followed():
    tx = jk.sgd(1e-3, master_weights=True)
    update = jax.jit(tx.update)

    def two_steps(p, state):
        for factor in (1, 0.1):
            u, state = update(p, state, p)
            p = optax.apply_updates(p, u * factor)
        return p, state

    with pytest.warns(UserWarning, match="rounded away"):
        jax.jit(two_steps)(ONES, tx.init(ONES))


@each_maker
def test_steps_that_leave_the_jit_warn_and_so_does_explain(make):
    tx = make(1e-3)
    with pytest.warns(UserWarning, match="leave the jitted function"):
        report = jk.explain(jax.jit(tx.update), ONES, tx.init(ONES), ONES)
    assert "rounding" in {finding.kind for finding in report.findings}


@each_maker
@pytest.mark.parametrize("add", [jnp.add, eqx.apply_updates])
@pytest.mark.parametrize("is_used", [False, True], ids=["dropped", "used"])
def test_a_trial_with_another_factor_is_refused(is_used, add, make):
    def with_trial(p, u):
        trial = p + 0.1 * u
        return (add(p, u) + (0 * trial if is_used else 0)).astype(BF16)

    with pytest.raises(ValueError, match="two different factors"):
        master_after(make(1e-4), with_trial)


@each_maker
def test_a_trial_that_comes_second_and_is_dropped_changes_nothing(make):
    assert master_after(make(1e-4), lambda p, u: (p + u, p + 0.1 * u)[0]) == pytest.approx(
        0.99, 1e-5
    )


def test_a_trial_is_no_trouble_without_a_master():
    tx = jk.sgd(1e-3, rounding="stochastic")

    def step(p, factor):
        u, _ = tx.update(p, tx.init(p), p)
        return p + factor * u, p + u

    params = normal(0, 4096, BF16)
    trial, new = jax.jit(step)(params, 0.5)
    for rate, got in ((1e-3, new), (5e-4, trial)):
        assert_equal(got, train(jk.sgd(rate, rounding="stochastic"), params, [params])[0])


@pytest.mark.parametrize("keywords", [{"master_weights": True}, {"rounding": "stochastic"}])
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["inner jit", "eager"])
def test_a_sum_that_turns_the_weights_float32_warns(jit, keywords):
    tx = jk.adam(1e-3, **keywords)
    step = jit(step_of(optax.GradientTransformation(tx.init, jit(tx.update)), eqx.apply_updates))
    with pytest.warns(UserWarning, match=r"jk\.apply_updates"):
        step(*step(ONES, tx.init(ONES), ONES), ONES)


@pytest.mark.parametrize(
    ("add", "cause"), [(jnp.add, "turn float32"), (lambda _, u: u, "leave the")]
)
def test_the_sum_that_an_average_takes_hides_nothing(add, cause):
    tx = optax.chain(jk.sgd(1e-3, master_weights=True), jk.params_ema(0.9))
    with pytest.warns(UserWarning, match=cause):
        jax.jit(step_of(tx, add))(ONES, tx.init(ONES), ONES)


def test_updates_may_be_logged_beside_weights_that_are_clipped_or_stepped_again():
    tx = jk.sgd(2.0**-7, master_weights=True)

    def two_steps(p, state):
        logs = []
        for _ in range(2):
            u, state = tx.update(ONES, state, p)
            p, logs = jnp.clip(optax.apply_updates(p, u), 0, 2), [*logs, u]
        return p, logs

    assert_equal(jax.jit(two_steps)(ONES, tx.init(ONES))[0], ONES - 2.0**-6)


def test_a_rate_that_a_loop_changes_from_1_warns():
    tx = jk.sgd(1e-3, master_weights=True)

    def step(_, carry):
        p, state, rate = carry
        u, state = jax.jit(tx.update)(ONES, state, p)
        return optax.apply_updates(p, u * rate), state, 0.1

    with pytest.warns(UserWarning, match="rounded away"):
        jax.jit(lambda p: jax.lax.fori_loop(0, 3, step, (p, tx.init(p), 1.0)))(ONES)


@pytest.mark.parametrize("wrap", [jk.MultiSteps, jk.apply_if_finite])
def test_a_change_inside_a_wrapper_warns_outside_jit(wrap):
    inner = jk.adam(3e-3, master_weights=True)
    master_after(wrap(inner, 2), optax.apply_updates, outer=lambda step: step, steps=6)
    tx = wrap(optax.chain(jk.adam(4e-3, b1=0.8, master_weights=True), optax.scale(0.1)), 2)
    with pytest.warns(UserWarning, match="rounded away"):
        master_after(tx, optax.apply_updates, outer=lambda step: step, steps=6)


def test_a_leaf_without_a_gradient_is_not_held_to_another_runs_weights():
    tx = jk.sgd(0.25, master_weights=True)
    for first in (ONES, None):
        params = {"rare": ONES, "usual": ONES}
        state = tx.init(params)
        for rare in (first, ONES):
            updates, state = tx.update({"rare": rare, "usual": ONES}, state, params)
            params = jk.apply_updates(params, updates)
    assert_equal(params, {"rare": ONES * 0.75, "usual": ONES * 0.5})


def test_a_trial_may_have_an_update_of_its_own():
    tx = jk.sgd(1e-3, master_weights=True)

    def step(p, state):
        trial = p + 0.5 * tx.update(ONES, state, p)[0]
        return step_of(tx)(p, state, ONES), trial

    (p, state), _ = jax.jit(step)(ONES, tx.init(ONES))
    assert_close(jk.master_params(state, p), jnp.full((4, 4), 0.999, F32))


def test_the_checks_of_checkify_are_no_second_use():
    step = step_of(tx := optax.chain(jk.sgd(1e-3, master_weights=True), optax.scale(0.5)))
    _, (p, state) = jax.jit(checkify.checkify(step, checkify.float_checks))(
        ONES, tx.init(ONES), ONES
    )
    assert_close(jk.master_params(state, p), jnp.full((4, 4), 0.9995, F32))


def test_differentiating_a_whole_step_warns():
    tx = jk.sgd(0.1, rounding="stochastic")
    with pytest.warns(UserWarning, match="has no derivative"):
        jax.grad(lambda g: step_of(tx)(ONES, tx.init(ONES), g)[0].sum())(ONES)


def test_flattened_steps_are_added_as_they_are():
    tx, params = optax.flatten(jk.sgd(2.0**-7, rounding="truncate")), [ONES, ONES[0]]
    assert_equal(train(tx, params, [params])[0], [x - 2.0**-7 for x in params])


def test_a_windows_mean_reaches_a_leaf_in_xla_in_float32():
    params, gradients = normal(0, (8, 8), BF16), [normal(i, (8, 8), BF16) for i in (1, 2, 3)]
    muon = optax.contrib.muon(0.1)
    got, state = train(jk.MultiSteps(jk.fuse(muon, master_weights=True), 3), params, gradients)
    mean = jnp.asarray(np.mean(np.float32(gradients), 0))
    assert_close(
        jk.master_params(state, got), train(muon, params.astype(F32), [mean])[0], atol=2e-6
    )
