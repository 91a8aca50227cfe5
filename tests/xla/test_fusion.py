"""The stock Optax step reaches the in-place kernel, and any other use of the updates is right."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    RECIPES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
    theirs,
    train,
    tree,
)

import jaxopt_kernels as jk
from jaxopt_kernels._optimizer import revision
from jaxopt_kernels._xla import notes

pytestmark = pytest.mark.version_sensitive

SIZE = 256 * 256


def assert_in_place(program, calls=1):
    assert len(program.calls("dense_step")) == calls
    assert program.copies(at_least=SIZE) == []
    assert program.temporary_bytes < SIZE
    assert max(program.sizes("fusion"), default=0) < SIZE


def donated_step(tx, dtype=F32, gradient_dtype=None, apply=optax.apply_updates, leaves=2):
    params, gradients = (
        [jax.ShapeDtypeStruct((256, 256), own)] * leaves for own in (dtype, gradient_dtype or dtype)
    )
    step = jax.jit(step_of(tx, apply), donate_argnums=(0, 1))
    return Program(step, params, jax.eval_shape(tx.init, params), gradients)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_rule_is_in_place(recipe):
    assert_in_place(donated_step(ours(recipe, "auto")))


@pytest.mark.parametrize("apply", [optax.apply_updates, jk.apply_updates])
@pytest.mark.parametrize(
    ("dtype", "gradient_dtype"), [(BF16, BF16), (BF16, F32), (F16, F16), (F32, BF16)]
)
def test_scale_and_clip_add_one_read_and_no_other_pass(dtype, gradient_dtype, apply):
    tx = optax.chain(jk.scale(0.5), jk.clip_by_global_norm(1.0), ours("adamw"))
    program = donated_step(tx, dtype, gradient_dtype, apply)
    assert_in_place(program)
    assert len(program.calls("global_norm")) == 1


@pytest.mark.parametrize(
    ("tx", "calls"),
    [
        (optax.partition({"a": ours("adamw"), "b": ours("lion")}, ["a", "b"]), 2),
        (optax.masked(ours("adamw"), [True, True]), 1),
        (optax.inject_hyperparams(jk.adamw)(optax.linear_schedule(1, 0, 9), lr_ratio=0.5), 1),
        (optax.named_chain(("clip", jk.clip_by_global_norm(1)), ("step", ours("lion"))), 1),
    ],
    ids=["partition", "masked", "inject_hyperparams", "named_chain"],
)
def test_in_place_inside_optax_wrappers(tx, calls):
    assert_in_place(donated_step(tx), calls)


def test_many_leaves_are_split_into_calls():
    assert_in_place(donated_step(ours("adamw"), leaves=130), calls=3)


def test_the_backward_pass_causes_no_copy_across_calls():
    tx = ours("adamw")

    def step(params, state, x):
        def loss(params):
            y = x
            for w in params:
                y = jnp.tanh(y @ w)
            return y.sum()

        return step_of(tx)(params, state, jax.grad(loss)(params))

    params = [jax.ShapeDtypeStruct((256, 256), F32)] * 70
    jitted = jax.jit(step, donate_argnums=(0, 1))
    program = Program(jitted, params, jax.eval_shape(tx.init, params), jnp.ones((4, 256)))
    assert len(program.calls("dense_step")) == 5
    assert program.copies(at_least=SIZE) == []


def test_without_donation_nothing_is_copied():
    tx, params = ours("adamw"), [jnp.ones((256, 256))]
    assert_in_place(Program(jax.jit(step_of(tx)), params, tx.init(params), params))


def test_a_gradient_is_not_copied_into_a_branch():
    program = donated_step(optax.apply_if_finite(ours("adamw"), 3), leaves=1)
    assert program.temporary_bytes < 1.1 * 4 * SIZE  # The updates.


def test_the_reference_makes_no_call():
    tx = optax.chain(jk.clip_by_global_norm(1, backend="reference"), ours("adam", "reference"))
    assert "jaxopt_kernels_" not in donated_step(tx).text.split("ENTRY")[1]


@pytest.mark.parametrize("recipe", ["adamw", "lion", "ftrl"])
def test_fusion_does_not_change_float32_bits(recipe):
    tx, gradients = ours(recipe), [tree(1), tree(2)]
    fused = train(tx, tree(0), gradients)
    params, state = tree(0), tx.init(tree(0))
    for gradient in gradients:
        updates, state = jax.jit(tx.update)(gradient, state, params)
        params = optax.apply_updates(params, updates)
    assert_equal((params, state), fused)


@pytest.mark.wide
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(tx, optax.scale(0.4)),
        lambda tx: optax.chain(tx, jk.scale(0.4), jk.clip_by_global_norm(0.01)),
        lambda tx: optax.chain(tx, optax.ema(0.5)),
        lambda tx: optax.chain(tx, tx),
        lambda tx: optax.chain(jk.clip_by_global_norm(1), optax.add_decayed_weights(0.3), tx),
        lambda tx: optax.chain(
            optax.masked(jk.scale(3.0), {"w": True, "b": False}), jk.clip_by_global_norm(1), tx
        ),
        lambda tx: optax.masked(tx, {"w": True, "b": False}),
        lambda tx: optax.MultiSteps(tx, 2),
        lambda tx: optax.apply_if_finite(tx, 3),
    ],
    ids=[
        "scale",
        "our_scale",
        "ema",
        "twice",
        "between",
        "some_scaled",
        "masked",
        "multi",
        "finite",
    ],
)
def test_results_inside_and_before_other_transformations(wrap):
    gradients = [tree(seed) for seed in range(1, 6)]
    got, want = (train(wrap(make("adamw")), tree(0), gradients) for make in (ours, theirs))
    assert_close(got, want)


@pytest.mark.parametrize(
    "use",
    [
        lambda p, u: (p + u, u, p),
        lambda p, u: (u + p, (p + u) + u, u + u, 1.0 + u, p * 2 + u, p - u),
        lambda p, u: jax.lax.cond(p[0] > 0, lambda: p + u, lambda: p - u),
        lambda p, u: jax.lax.cond(p[0] > 0, jnp.add, jnp.subtract, p, u),
        lambda p, u: jax.vmap(lambda k: (p + u) * k)(jnp.arange(2.0)),
        lambda p, u: jax.grad(lambda q: ((q + u) ** 2).sum())(p),
    ],
)
def test_an_update_is_a_real_array(use):
    def run(tx):
        return jax.jit(lambda p, g: use(p, tx.update(g, tx.init(p), p)[0]))(
            normal(0, 9), normal(1, 9)
        )

    assert_close(run(ours("adamw")), run(theirs("adamw")))


def test_a_wider_sum_keeps_its_precision():
    tx = jk.sgd(2.0**-12, backend="native")
    total = jax.jit(lambda p, g: p + tx.update(g, tx.init(p), p)[0])(jnp.ones(2, BF16), jnp.ones(2))
    assert_equal(total, jnp.full(2, 1 - 2.0**-12))


def test_only_the_results_that_are_read_are_computed():
    tx, params = ours("adam"), tree(0)

    @jax.jit
    def one_moment(params, gradients):
        return tx.update(gradients, tx.init(params), params)[1][0].mu["b"]

    (call,) = Program(one_moment, params, tree(1)).calls("dense_step")
    assert "[37,9]" not in call
    assert_close(one_moment(params, tree(1)), 0.1 * tree(1)["b"])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_losing_every_note_loses_speed_and_at_most_two_roundings(dtype, monkeypatch):
    """Those of the clipped gradient and of the update, which a kernel keeps in float32."""
    tx, params = optax.chain(jk.clip_by_global_norm(1.0), ours("sgd")), tree(0, dtype)
    zeros = optax.tree.zeros_like(params)  # So that the new weights are the updates themselves.
    want = train(tx, zeros, [params])
    monkeypatch.setattr(notes, "is_staged", lambda _: False)
    got = train(tx, zeros, [params])
    assert_close(got, want, rtol=float(jnp.finfo(dtype).eps), atol=0)
    assert dtype == F32 or (got[0]["w"] != want[0]["w"]).any()
    assert max(donated_step(tx, dtype).sizes("fusion")) >= SIZE


def test_losing_every_note_is_loud_where_it_would_cost_more(monkeypatch):
    tx = optax.chain(ours("sgd", master_weights=True), optax.scale(0.1))
    monkeypatch.setattr(notes, "is_staged", lambda _: False)
    with pytest.warns(UserWarning, match="rounded away"):
        train(tx, tree(0, BF16), [tree(1, BF16)])


def test_a_trace_that_raises_leaves_no_note_alive():
    tx, alive = optax.chain(jk.clip_by_global_norm(1.0), ours("adamw")), []

    def step(params):
        updates, _ = tx.update(params, tx.init(params), params)
        alive.append(weakref.ref(notes.read(updates, revision.Update)))
        raise KeyError

    with pytest.raises(KeyError):
        jax.jit(step)(jnp.ones(3))
    gc.collect()
    assert [note() for note in alive] == [None]
