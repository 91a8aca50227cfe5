"""What people do around `update` gives Optax's results, and stays in one pass where it can."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    MODES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
    theirs,
    train,
)

import jaxopt_kernels as jk
from jaxopt_kernels._xla import rebinding

pytestmark = pytest.mark.version_sensitive
SIZE = 64 * 128
SCALINGS = {
    "scale": optax.scale(0.5),
    "ours": jk.scale(0.5),
    "schedule": optax.scale_by_schedule(lambda count: 0.5 + 0 * count),
    "twice": optax.chain(optax.scale(-2.0), optax.scale(-0.25)),
    "division": optax.stateless(lambda updates, _: jax.tree.map(lambda u: u / 2, updates)),
}
WRAPPERS = {
    "alone": lambda tx: tx,
    "finite": lambda tx: jk.apply_if_finite(tx, 3),
    "window": lambda tx: jk.MultiSteps(tx, 2),
    "host": jk.offload,
}


def leaves(seed, dtype=jnp.float32):
    return {"w": normal([seed, 0], (64, 128), dtype), "b": normal([seed, 1], 9, dtype)}


def donated(step):
    return jax.jit(step, donate_argnums=(0, 1))


def assert_in_place(step, tx, dtype=jnp.float32):
    args = leaves(0, dtype), tx.init(leaves(0, dtype)), leaves(1, dtype)
    program, report = Program(donated(step), *args), jk.explain(donated(step), *args)
    assert len(program.calls("dense_step") + program.calls("measured_step")) == 1
    assert program.copies(SIZE) == []
    assert report, report
    return program


def without_params(tx):
    return optax.GradientTransformation(tx.init, lambda g, state, _: tx.update(g, state))


def test_this_version_of_jax_lets_a_step_be_revised():
    assert rebinding.works()


@pytest.mark.parametrize("recipe", ["adam", "rmsprop_all"])
def test_without_params(recipe):
    tx, gradients = without_params(ours(recipe)), [leaves(1), leaves(2)]
    assert_equal(train(tx, leaves(0), gradients), train(ours(recipe), leaves(0), gradients))
    assert_in_place(step_of(tx), tx)


@pytest.mark.wide
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scaling", "wrapper", "mode"),
    [(scaling, "alone", "master") for scaling in SCALINGS]
    + [("schedule", wrapper, "int8") for wrapper in WRAPPERS]
    + [("scale", "alone", mode) for mode in ("stochastic", "float16_master", "float16")],
)
def test_a_later_scaling_is_folded_in(scaling, wrapper, mode):
    (dtype, keywords), wrap = MODES[mode], WRAPPERS[wrapper]
    tx = wrap(optax.chain(ours("adamw", learning_rate=2.0**-9, **keywords), SCALINGS[scaling]))
    same = wrap(optax.chain(ours("adamw", learning_rate=2.0**-10, **keywords), optax.identity()))
    params, *gradients = (leaves(seed, dtype) for seed in range(5))
    (got, state), (want, same_state) = (train(own, params, gradients) for own in (tx, same))
    assert_equal((got, jk.master_params(state, got)), (want, jk.master_params(same_state, want)))
    assert_in_place(step_of(tx), tx, dtype)


def test_a_scaling_on_disk_and_of_a_table(tmp_path):
    def halved(tx):
        return optax.chain(tx, optax.scale(0.5))

    params, gradients = leaves(0, BF16), [leaves(1, BF16)] * 3
    got = train(halved(jk.offload(jk.sgd(0.5, master_weights=True), tmp_path)), params, gradients)
    assert_equal(got[0], train(jk.sgd(0.25, master_weights=True), params, gradients)[0])

    def rows(tx):
        return lambda t, s, g: step_of(tx)(
            t, s, {k: jk.sparse_gradient(x, [1], x[:1]) for k, x in t.items()}
        )

    tx, same = halved(jk.rowwise_adagrad(0.5)), jk.rowwise_adagrad(0.25)
    assert_equal(*(jax.jit(rows(own))(params, own.init(params), None)[0] for own in (tx, same)))
    assert jk.explain(donated(rows(tx)), params, tx.init(params), None)


def test_reduce_on_plateau():
    def step_with(tx):
        def step(params, state, gradients):
            updates, state = tx.update(gradients, state, params, value=1.0)
            return optax.apply_updates(params, updates), state

        return step

    def after(inner):
        tx = optax.chain(inner, optax.contrib.reduce_on_plateau(0.5, patience=1))
        return tx, train(tx, leaves(0), [leaves(1)] * 4, transform=lambda _: jax.jit(step_with(tx)))

    (tx, got), (_, want) = after(ours("adamw")), after(theirs("adamw"))
    assert_close(got, want)
    assert_in_place(step_with(tx), tx)


@pytest.mark.parametrize(
    ("use", "is_revised"),
    [
        ("factors for each leaf", True),
        ("logs", False),
        ("state read", False),
        ("in a branch", False),
        ("one leaf added", False),
        ("trust", False),
    ],
)
def test_a_step_is_right_whether_or_not_it_can_be_revised(use, is_revised, monkeypatch):
    def after(tx):
        def step(params, gradients):
            updates, state = tx.update(gradients, tx.init(params), params)
            seen = optax.tree.norm(state[0].mu) if use == "state read" else 0.0
            factor = optax.tree.norm(updates) if use == "trust" else 0.5
            scaled = {"w": factor * updates["w"], "b": updates["b"] * 3}
            if use == "in a branch":
                new = jax.lax.cond(
                    True, lambda: optax.apply_updates(params, scaled), lambda: params
                )
            elif use == "one leaf added":
                new = params["w"] + scaled["w"]
            else:
                new = optax.apply_updates(params, updates if use == "logs" else scaled)
            return new, state, seen, updates, scaled

        return jax.jit(step)(leaves(0), leaves(1))

    assert rebinding.works()
    monkeypatch.setattr(rebinding, "rebind", rebind := mock.Mock(wraps=rebinding.rebind))
    assert_close(after(ours("adamw", "auto")), after(theirs("adamw")))
    assert rebind.called == is_revised


@pytest.mark.parametrize("recipe", ["ftrl", "rmsprop_momentum"])
def test_a_scaling_that_cannot_be_folded_into_a_whole_step_warns(recipe):
    tx = optax.chain(ours(recipe, master_weights=True), optax.scale(0.4))
    with pytest.warns(UserWarning, match="last transformation"):
        train(tx, jnp.ones(2, BF16), [jnp.ones(2)])


def test_scaled_updates_that_leave_the_step_warn():
    tx, params = optax.chain(ours("sgd", master_weights=True), optax.scale(0.4)), jnp.ones(2, BF16)
    with pytest.warns(UserWarning, match="last transformation"):
        jax.jit(tx.update)(params, tx.init(params), params)


def selecting(tx):
    def step(params, state, gradients):
        finite = jnp.isfinite(gradients["b"]).all()
        new = step_of(tx)(params, state, gradients)
        return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (params, state))

    return step


@pytest.mark.parametrize(
    ("wrap", "make_step", "kind"),
    [
        (lambda tx: tx, selecting, "copy"),
        (lambda tx: optax.chain(tx, optax.ema(0.9)), step_of, "second pass"),
        (lambda tx: optax.MultiSteps(tx, 2), step_of, "copy"),
    ],
)
def test_where_a_kernel_would_lose_xla_fuses_the_reference(wrap, make_step, kind):
    tx, other = wrap(ours("adamw", "auto")), wrap(theirs("adamw"))
    args = leaves(0), tx.init(leaves(0)), leaves(1)
    got, want = (Program(donated(make_step(own)), *args) for own in (tx, other))
    assert got.calls("dense_step") == []
    assert len(got.copies(SIZE)) <= len(want.copies(SIZE))
    report = jk.explain(donated(make_step(tx)), *args)
    assert kind in {finding.kind for finding in report.findings}
    assert [(group.backend, group.in_place) for group in report.groups] == [("reference", False)]


def logging(tx, norm, names):
    def step(params, state, gradients):
        early = [norm(params)] if "early" in names else []
        updates, state = tx.update(gradients, state, params)
        new = optax.apply_updates(params, updates)
        trees = {"gradients": gradients, "updates": updates, "old": params, "new": new}
        return new, state, early + [norm(trees[name]) for name in names if name in trees]

    return step


def flat_norm(tree):
    return jnp.linalg.norm(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)]))


@pytest.mark.parametrize("norm", [optax.tree.norm, jk.global_norm, flat_norm])
@pytest.mark.parametrize("when", ["early", "old"])
def test_the_old_parameters_norm_costs_no_copy(when, norm):
    assert_in_place(logging(tx := ours("adamw"), norm, [when]), tx)


ALL_THREE = ["gradients", "updates", "new"]


@pytest.mark.parametrize("after", [optax.identity(), optax.scale(0.5)], ids=["last", "scaled"])
def test_three_norms_take_no_further_pass(after):
    tx = optax.chain(jk.clip_by_global_norm(1.0), ours("adamw"), after)
    program = assert_in_place(logging(tx, jk.global_norm, ALL_THREE), tx)
    assert sum("[64,128]" in call for call in program.calls("global_norm")) == 1
    assert program.temporary_bytes < SIZE


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["int8", "float32", "bfloat16", "master"])
def test_the_norms_are_right(mode, backend):
    dtype, keywords = (MODES | {"float32": (jnp.float32, {}), "bfloat16": (BF16, {})})[mode]
    tx = jk.apply_if_finite(ours("adamw", backend, **keywords), 3)
    # Ragged rows, over several tasks and calls.
    small = 2 if backend == "reference" else 65
    params = [normal(0, (1100, 131), dtype)] + [normal(i, 3, dtype) for i in range(small)]

    def wide_norm(tree):
        return optax.tree.norm(optax.tree.cast(tree, jnp.float32))

    got, want = (jax.jit(logging(tx, own, ALL_THREE[1:])) for own in (jk.global_norm, wide_norm))
    for gradients in (params, [x / 0 for x in params]):
        assert_close(*(step(params, tx.init(params), gradients) for step in (got, want)))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_norms_on_a_mesh(kind):
    tx, mesh = ours("adamw"), jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    step = jax.jit(logging(tx, jk.global_norm, ALL_THREE))
    want = step(leaves(0), tx.init(leaves(0)), leaves(1))
    specs = {"w": jax.NamedSharding(mesh, jax.P("x")), "b": jax.NamedSharding(mesh, jax.P())}
    with jax.set_mesh(mesh):
        params, gradients = jax.device_put((leaves(0), leaves(1)), (specs, specs))
        assert_close(step(params, tx.init(params), gradients), want)


@pytest.mark.parametrize("stock", [False, True], ids=["embedding_lookup", "indexing"])
def test_the_norm_of_a_tables_gradient(stock):
    tx, table, ids = jk.rowwise_adagrad(0.1), normal(0, (999, 8)), jnp.array([3, 3, 7])

    def explained(norm):
        def step(table, state, ids):
            look_up = (lambda t: t[ids]) if stock else lambda t: jk.embedding_lookup(t, ids)
            _, gradient = jk.value_and_grad(lambda t: look_up(t).sum())(table)
            return *step_of(tx)(table, state, gradient), norm(gradient)

        np.testing.assert_allclose(jax.jit(step)(table, tx.init(table), ids)[2], 40**0.5, 1e-6)
        return jk.explain(donated(step), table, tx.init(table), ids)

    assert explained(jk.global_norm)
    with pytest.warns(jk.DenseGradientWarning, match=r"jk\.global_norm"):
        (finding,) = explained(optax.tree.norm).findings
    assert finding.kind == "dense gradient"
    assert "jk.global_norm" in finding.mend


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("depth", [1, 2])
def test_vmap_over_whole_runs_is_one_call_in_place(depth):
    def run(library, **keywords):
        def step(params, state, gradients, rate):
            tx = optax.chain(
                library.clip_by_global_norm(900 * rate, **keywords), library.adamw(rate, **keywords)
            )
            return step_of(library.apply_if_finite(tx, 3, **keywords))(params, state, gradients)

        shape = (2, 3)[:depth]
        first = library.apply_if_finite(optax.chain(optax.identity(), optax.adamw(1.0)), 3).init
        params, gradients = (normal(seed, (*shape, 64, 128)) for seed in range(2))
        for _ in shape:
            step, first = jax.vmap(step), jax.vmap(first)
        rates = jnp.linspace(0.01, 0.2, np.prod(shape)).reshape(shape)
        state = first(params)
        state = optax.tree.set(state, count=(100 * rates).astype(int))
        return donated(step), params, state, gradients.at[1, ..., 0].set(jnp.nan), rates

    got, want = run(jk, backend="native"), run(optax)
    report, program = jk.explain(*got), Program(*got)
    assert report, report
    assert (
        sum("64,128]" in call.split("custom-call(")[0] for call in program.calls("each_member"))
        == 1
    )
    assert_close(got[0](*got[1:]), want[0](*want[1:]))


def test_a_small_step_deep_inside_loops_has_filler_and_the_same_bits():
    tx = jk.adamw(0.1)
    args = leaves(0), tx.init(leaves(0)), leaves(1)

    def looped(step):
        def once(params, state, gradients):
            def body(carry, _):
                return step(*carry, gradients), None

            return jax.lax.scan(body, (params, state), length=2)[0]

        return once

    shallow = looped(looped(step_of(tx)))
    assert not Program(jax.jit(shallow), *args).calls("copy_after")
    deep = Program(jax.jit(looped(shallow)), *args)
    assert len(deep.calls("copy_after")) == 1
    assert_equal(deep.compiled(*args), train(tx, args[0], [args[2]] * 8))
