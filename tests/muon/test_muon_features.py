"""Muon with the precision modes, wrappers, frameworks and transformations."""

import functools
import warnings

import flax.serialization
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from frameworks import FRAMEWORKS
from helpers import (
    BF16,
    F32,
    MODES,
    Program,
    assert_close,
    assert_equal,
    normal,
    step_of,
    train,
)
from offloading import BUDGET
from optax.contrib import MuonDimensionNumbers as Dims
from spectra import assert_near, distance, moves

import jaxopt_kernels as jk
from jaxopt_kernels._muon import forms, rounds

SHAPES = {"wide": (32, 130), "tall": (130, 32), "small": (5, 6), "bias": (4100,), "empty": (0,)}


@functools.cache
def tree(seed, dtype=F32):
    return {name: normal([seed, i], x, dtype) / 8 for i, (name, x) in enumerate(SHAPES.items())}


def gradients(count, dtype=F32):
    return [tree(seed, dtype) for seed in range(1, count + 1)]


def assert_trains_alike(ours, theirs, steps=2, transform=jax.jit):
    got, want = (
        train(tx, tree(0), gradients(steps), transform=transform)[0] for tx in (ours, theirs)
    )
    assert_near(moves(got, tree(0)), moves(want, tree(0)))


@pytest.fixture
def many_rounds(monkeypatch):
    """As in a large model, each matrix has a round of its own."""
    monkeypatch.setattr(rounds, "_FEWEST_ELEMENTS", 1)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("mode", ["int8", *(mode for mode in MODES if mode != "int8")])
def test_the_kernels_and_the_reference_agree_in_each_mode(mode, kernels, many_rounds):
    dtype, keywords = MODES[mode]
    (got, state), (want, wanted) = (
        train(
            jk.muon(0.1, weight_decay=0.1, backend=x, **keywords),
            tree(0, dtype),
            gradients(1, dtype),
        )
        for x in ("native", "reference")
    )
    assert_near(moves(got, tree(0, dtype)), moves(want, tree(0, dtype)), 0.02)
    plain = optax.contrib.muon(0.1).init(tree(0))
    assert_near(*(jk.convert_state(x, plain) for x in (state, wanted)), 0.01)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("mode", ["master", *(mode for mode in MODES if mode != "master")])
def test_each_mode_follows_float32(mode):
    dtype, keywords = MODES[mode]
    # Steps of master weights may be far below a last place.
    rate = 1e-3 if "master_weights" in keywords else 0.5
    params, batches = tree(0, dtype), gradients(3, dtype)
    got, state = train(jk.muon(rate, backend="native", **keywords), params, batches)
    params, batches = optax.tree.cast((params, batches), F32)
    want, _ = train(optax.contrib.muon(rate), params, batches)
    tolerance = {"master": 1e-3, "float16_master": 1e-3, "int4": 0.3}.get(mode, 0.04)
    assert_near(moves(jk.master_params(state, got), params), moves(want, params), tolerance)


def test_the_matrices_keep_8_bits_where_adam_gets_4():
    state = jk.muon(0.1, state_dtype="int4").init(tree(0)).inner_states
    assert state["muon"].inner_state[0].mu["wide"].dtype == jnp.int8
    assert state["adam"].inner_state[0].mu["bias"].shape == (-(-4100 // 8),)


def test_checkpoints_load_both_ways():
    libraries = [
        x.muon(optax.constant_schedule(0.1), weight_decay=0.1) for x in (jk, optax.contrib)
    ]
    want, _ = train(libraries[1], tree(0), gradients(2))
    for first, second in (libraries, reversed(libraries)):
        params, state = train(first, tree(0), gradients(1))
        state = flax.serialization.from_bytes(
            second.init(params), flax.serialization.to_bytes(state)
        )
        got, _ = train(second, params, gradients(2)[1:], state)
        assert_near(moves(got, tree(0)), moves(want, tree(0)))


def test_the_state_of_scale_by_muon_converts():
    params = {"wide": tree(0)["wide"]}
    _, plain = train(jk.scale_by_muon(), params, [params])
    assert isinstance(plain, optax.contrib.MuonState)
    compact = jk.scale_by_muon(state_dtype="int8")
    state = jk.convert_state(plain, compact.init(params))
    assert_near(jk.convert_state(state, plain), plain, 0.03)
    assert_near(
        *(
            train(*x, [params], s)[0]
            for *x, s in ((compact, params, state), (jk.scale_by_muon(), params, plain))
        ),
        0.03,
    )


WRAPPERS = {
    "clip and scale": lambda lib, tx: optax.chain(
        lib.clip_by_global_norm(0.1), tx, optax.scale(0.5)
    ),
    "MultiSteps": lambda lib, tx: lib.MultiSteps(tx, 2),
    "apply_if_finite": lambda lib, tx: lib.apply_if_finite(tx, 2),
    "Optax's MultiSteps": lambda _, tx: optax.MultiSteps(tx, 2),
    "masked": lambda _, tx: optax.masked(tx, {name: name != "tall" for name in SHAPES}),
}


@pytest.mark.wide
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(wrapper, many_rounds):
    ours, theirs = (
        WRAPPERS[wrapper](lib, muon(0.1, weight_decay=0.1, adaptive=True, **keywords))
        for lib, muon, keywords in (
            (jk, jk.muon, {"backend": "native"}),
            (optax, optax.contrib.muon, {}),
        )
    )
    assert_trains_alike(ours, theirs, steps=4)


@pytest.mark.version_sensitive
@pytest.mark.wide
@pytest.mark.parametrize("wrapper", list(WRAPPERS)[:3])
def test_explain_finds_a_step_in_place(wrapper, many_rounds):
    tx = WRAPPERS[wrapper](jk, jk.muon(0.1, weight_decay=0.1))

    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, jk.global_norm(updates), jk.global_norm(params)

    args = tree(0), tx.init(tree(0)), tree(1)
    report = jk.explain(jax.jit(step, donate_argnums=(0, 1)), *args)
    assert report.ok, report
    found = {(x.rule, x.leaves, x.in_place) for x in report.groups}
    assert found == {("muon", ("small", "tall", "wide"), True), ("adam", ("bias",), True)}
    params, _, *norms = jax.jit(step)(*args)
    assert_close(norms, [optax.tree.norm(x) for x in (optax.tree.sub(params, tree(0)), params)])


def products_outside_branches(program):
    """Follows the calls and loops from the compiled program's entry, but no conditional."""
    bodies = program.bodies
    reached, count = [next(reversed(bodies))], 0
    for name in reached:
        for line in bodies[name].splitlines():
            count += " dot(" in line or 'custom_call_target="lapack' in line
            reached += [] if " conditional(" in line else program.called_by(line)
    return count


def unrolled_whitening():
    def whitened(g):
        return g if g.ndim != 2 else g @ (g.T @ g) / (1 + jnp.linalg.norm(g, 2))

    return optax.chain(optax.trace(0.5), optax.stateless(lambda g, _: jax.tree.map(whitened, g)))


@pytest.mark.version_sensitive
@pytest.mark.wide
@pytest.mark.parametrize("guard", ["MultiSteps", "apply_if_finite"])
@pytest.mark.parametrize("inner", ["muon", "fused muon", "fused and unrolled"])
def test_a_skipped_step_runs_no_matrix_product(inner, guard):
    plain = unrolled_whitening() if "unrolled" in inner else optax.contrib.muon(0.1)
    tx = getattr(jk, guard)(jk.muon(0.1) if inner == "muon" else jk.fuse(plain), 2)
    step, state = jax.jit(step_of(tx)), tx.init(tree(0))
    program = Program(step, tree(0), state, tree(1))
    assert program.count("dot") > products_outside_branches(program) == 0
    assert products_outside_branches(
        Program(jax.jit(step_of(plain)), tree(0), plain.init(tree(0)), tree(1))
    )
    batches = gradients(4)
    if guard == "apply_if_finite":
        batches[1] = batches[1] | {"bias": batches[1]["bias"] * np.nan}
    got, want = (train(x, tree(0), batches) for x in (tx, getattr(optax, guard)(plain, 2)))
    assert_near(moves(got[0], tree(0)), moves(want[0], tree(0)))
    assert_close(got[1], want[1])


@pytest.mark.version_sensitive
def test_equal_matrices_under_a_guard_are_not_copied():
    tx, params = jk.MultiSteps(jk.muon(0.1), 2), [normal(i, (32, 64)) for i in range(3)]
    report = jk.explain(
        jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params
    )
    assert report.ok, report


@pytest.mark.version_sensitive
def test_a_global_norm_does_not_join_the_branches_of_fuse():
    plain = optax.chain(unrolled_whitening(), optax.clip_by_global_norm(0.1))
    tx = jk.MultiSteps(jk.fuse(plain), 2)
    text = jax.jit(step_of(tx)).lower(tree(0), tx.init(tree(0)), tree(1)).as_text()
    assert text.count("stablehlo.case") >= 3
    assert_trains_alike(tx, optax.MultiSteps(plain, 2))


@pytest.mark.version_sensitive
def test_fuse_keeps_callbacks_and_collectives_out_of_its_branches():
    calls = []

    def update(g, _):
        jax.debug.callback(lambda _: calls.append(1), g["a"] @ g["a"])
        return {"a": g["a"], "b": jax.lax.pmean(g["b"] @ g["b"], "x")}

    tx = jk.apply_if_finite(jk.fuse(optax.stateless(update)), 5)
    ones = np.ones((2, 3, 3), F32)
    batch = {"a": ones * np.array([1, np.nan], F32)[:, None, None], "b": ones}
    updates = jax.pmap(lambda g: tx.update(g, tx.init(g), g)[0], "x")(batch)
    assert_equal(updates["b"], np.stack([3 * ones[0], 0 * ones[0]]))
    jax.effects_barrier()
    assert len(calls) == 2


@pytest.mark.wide
@pytest.mark.parametrize("framework", ["equinox", "nnx", "linen"])
def test_frameworks(framework):
    def run(framework, tx):
        params = {"head": tree(0)["bias"], "table": tree(0)["tall"]}
        trainer = FRAMEWORKS[framework](tx, jax.tree.map(jnp.copy, params), gradients_of, jit=True)
        for batch in (1.0, 2.0):
            trainer.step(batch)
        return moves(jax.tree.leaves(trainer.params)[:2], jax.tree.leaves(params))

    def gradients_of(params, batch):
        return {name: jnp.sin(9 * batch * x) for name, x in params.items()}

    got = run(framework, jk.muon(0.01, backend="native"))
    assert_near(got, run("plain", optax.contrib.muon(0.01)))


@pytest.mark.version_sensitive
@pytest.mark.wide
@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map", "eager", "scan"])
def test_transformations(transform, many_rounds):
    def run(tx):
        def two_steps(params, batches):
            def body(carry, batch):
                return step_of(tx)(*carry, batch), None

            return jax.lax.scan(body, (params, tx.init(params)), batches)[0][0]

        def one_step(params, batch):
            return step_of(tx)(params, tx.init(params), batch)[0]

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *gradients(2))
        if transform == "shard_map":  # Only the tall matrix differs between the devices.
            specs = {name: jax.P("x" if name == "tall" else None) for name in SHAPES}
            mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,))
            return jax.jit(
                jax.shard_map(one_step, mesh=mesh, in_specs=(specs, specs), out_specs=specs)
            )(*gradients(2))
        if transform in ("vmap", "pmap"):
            mapped = getattr(jax, transform)(one_step)
            return (mapped if transform == "pmap" else jax.jit(mapped))(stacked, stacked)
        return (
            jax.jit(two_steps)(tree(0), stacked) if transform == "scan" else one_step(*gradients(2))
        )

    ours = jk.MultiSteps(jk.muon(1.0, weight_decay=0.9, backend="native"), 1)
    assert_near(run(ours), run(optax.contrib.muon(1.0, weight_decay=0.9)))


@pytest.mark.version_sensitive
def test_it_can_be_differentiated():
    def loss(muon, rate, gradient):
        params, tx = {"w": tree(0)["small"]}, muon(rate)
        return (step_of(tx)(params, tx.init(params), {"w": gradient})[0]["w"] ** 2).sum()

    got, want = (
        jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(x.muon, 0.1, tree(1)["small"])
        for x in (jk, optax.contrib)
    )
    assert_near(got, want)


def test_injected_hyperparameters_and_tree_map_params():
    ours, theirs = (optax.inject_hyperparams(x.muon)(0.1, ns_steps=4) for x in (jk, optax.contrib))
    assert_trains_alike(ours, theirs)
    got, want = (
        optax.tree_map_params(tx, jnp.ones_like, tx.init(tree(0))) for tx in (ours, theirs)
    )
    assert_equal(got, want)


def test_a_mask_function_sees_what_optaxs_sees():
    def mask(tree):
        return {k: isinstance(x, optax.MaskedNode) or x.shape[0] > 99 for k, x in tree.items()}

    assert_trains_alike(
        *(x.muon(0.1, weight_decay=0.5, weight_decay_mask=mask) for x in (jk, optax.contrib))
    )


def test_a_state_with_other_coefficients_warns_and_can_take_the_new_ones():
    tx, state = jk.muon(0.1, "polar_express"), optax.contrib.muon(0.1).init(tree(0))
    with pytest.warns(UserWarning, match=r"shape \(5, 3\), but the state's has \(3,\)"):
        jax.eval_shape(tx.update, tree(1), state, tree(0))
    state = optax.tree.set(state, ns_coeffs=optax.tree.get(tx.init(tree(0)), "ns_coeffs"))
    assert_equal(state, tx.init(tree(0)))


@pytest.mark.version_sensitive
@pytest.mark.wide
@pytest.mark.parametrize("shape", ["n, 4, 8", "2, 4, n + 5"])
def test_it_exports_with_symbolic_shapes(shape):
    def update(muon, gradient):
        tx = muon(0.1, muon_weight_dimension_numbers=Dims(1, 2))
        return tx.update(gradient, tx.init(gradient), gradient)[0]

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), F32)
    exported = jax.export.export(jax.jit(functools.partial(update, jk.muon)))(symbolic)
    assert_near(exported.call(x := normal(0, (2, 4, 8))), update(optax.contrib.muon, x))


def test_a_large_stack_is_iterated_in_parts(monkeypatch):
    monkeypatch.setattr(forms, "_MOST_ELEMENTS_AT_ONCE", 4 * 5 * 11)
    params = normal(0, (6, 5, 11))
    got, want = (
        train(x.muon(0.1, muon_weight_dimension_numbers=Dims(1, 2)), params, [params])[0]
        for x in (jk, optax.contrib)
    )
    assert_near(got - params, want - params)


def test_lr_ratio_sees_all_parameters_and_a_gradient_may_be_none():
    tx = jk.muon(0.1, lr_ratio=lambda params: dict.fromkeys(params, 1 / params["bias"].ndim / 2))
    batch, state = tree(1) | {"tall": None, "bias": None}, tx.init(tree(0))
    updates, new = tx.update(batch, state, tree(0))
    want, _ = optax.contrib.muon(0.05).update(tree(1), state, tree(0))
    assert_near(updates, want | {"tall": None, "bias": None})
    assert not new.inner_states["muon"].inner_state[0].mu["tall"].any()


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["master", "int8"])
def test_host_offload_changes_no_bit(mode, backend, many_rounds):
    dtype, keywords = MODES[mode]
    params, *batches = (tree(i, dtype) | {"big": normal(i, (16, 20_000), dtype)} for i in range(3))
    tx = jk.muon(0.1, backend=backend, **keywords)
    got, want = (train(x, params, batches) for x in (jk.offload(tx, memory_budget=BUDGET), tx))
    arrays = [x for x in jax.tree.leaves(got[1]) if x.size > 3]
    assert {x.sharding.memory_kind for x in arrays} == {"pinned_host"}
    if backend == "reference":  # XLA may join a product and a sum in one program only.
        assert_near(*(moves(jk.master_params(s, p), params) for p, s in (got, want)), 1e-2)
    else:
        assert_equal(got, want)


def test_disk_offload_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot be kept on disk"):
        jk.offload(jk.muon(0.1), tmp_path).init(tree(0))


def test_the_warning_about_the_states_size_counts_both_parts():
    params = {"w": jnp.ones((512, 512), BF16), "biases": [jnp.ones(2048, BF16)] * 8}
    tx = jk.muon(0.1, state_dtype="int8")
    with warnings.catch_warnings(action="error"):
        tx.init(params)
    with pytest.warns(UserWarning, match="the state takes"):
        tx.init(params["biases"])


@pytest.mark.costly
@pytest.mark.version_sensitive
def test_turns_change_no_result_and_copy_no_weight():
    def run(tx):
        step, args = models.train_step(tx, "transformer", F32, width=256, depth=2)
        params = jax.tree.map(lambda x: normal(x.shape, x.shape) / 16, args[0])
        args = jax.tree.map(jnp.copy, params), tx.init(params), normal(0, args[2].shape)
        program = Program(jax.jit(step, donate_argnums=(0, 1)), *args)
        return moves(program.compiled(*args)[0], params), program

    def layers(params):
        return jax.tree.map(lambda x: Dims() if min(x.shape) > 8 and x.ndim == 2 else None, params)

    # The large `eps` keeps a gradient that is only rounding noise from giving a step.
    keywords = {"muon_weight_dimension_numbers": layers, "eps": 1e-2}
    (got, program), (want, _) = (run(x.muon(0.1, **keywords)) for x in (jk, optax.contrib))
    assert max(jax.tree.leaves(jax.tree.map(distance, got, want))) < 1e-3
    assert len(program.calls("copy_after")) > 2
    assert "copy(%params" not in program.text
