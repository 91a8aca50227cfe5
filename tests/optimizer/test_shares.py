"""`clip_by_shares` beside its formula, and folded into each kind of step."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpointing import through_orbax
from helpers import (
    BF16,
    F16,
    F32,
    MODES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
    train,
    wide,
)
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, mesh_of, placed

import jaxopt_kernels as jk

SHAPES = {"a": (260, 256), "b": (64, 200), "bias": (9,), "empty": (0, 3), "one": ()}


def tree(seed, dtype=F32, scales=(1, 3, 0.1, 1, 2)):
    items = enumerate(zip(SHAPES.items(), scales, strict=True))
    return {name: normal([seed, i], shape, dtype) * scale for i, ((name, shape), scale) in items}


def norms_of(gradients):
    return np.array([np.linalg.norm(wide(x).ravel()) for x in jax.tree.leaves(gradients)])


def by_the_formula(max_norm, decay=0.9):
    """In jnp, with the same state. Its results have no notes, and are not rounded to 16 bits."""

    def update(gradients, state, params=None):
        leaves, structure = jax.tree.flatten(optax.tree.cast(gradients, F32))
        norms = jnp.stack([jnp.sqrt(jnp.sum(x * x)) for x in leaves])
        factors = jnp.minimum(1, max_norm * jnp.sqrt(state.shares) / jnp.maximum(norms, 1e-30))
        latest = norms**2 / jnp.sum(norms**2)
        shares = jnp.maximum(decay * state.shares + (1 - decay) * latest, latest / 2)
        clipped = structure.unflatten(x * factor for x, factor in zip(leaves, factors, strict=True))
        return clipped, jk.SharesState(shares / shares.sum(), jnp.linalg.norm(norms))

    return optax.GradientTransformation(jk.clip_by_shares(max_norm).init, update)


def clipped_in_turn(tx, gradients, transform=jax.jit):
    state, update = tx.init(gradients[0]), transform(tx.update)
    for gradient in gradients:
        clipped, state = update(gradient, state)
        yield clipped, state


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_it_follows_the_formula(transform, backend):
    gradients = [tree(0), tree(1, scales=(1e-4,) * 5), tree(2, scales=(0, 1, 50, 1, 0))]
    got = clipped_in_turn(jk.clip_by_shares(2.0, 0.8, backend=backend), gradients, transform)
    assert_close(list(got), list(clipped_in_turn(by_the_formula(2.0, 0.8), gradients)))


_CLIP = jk.clip_by_shares(3.0)
_update = jax.jit(_CLIP.update)
SIZES = st.sampled_from([0.0, 1e-30, 1e-6, 0.01, 1.0, 300.0, 1e30])


@hypothesis.given(st.lists(st.tuples(*[SIZES] * len(SHAPES)), min_size=1, max_size=6))
def test_the_clipped_norm_never_exceeds_the_bound(steps):
    state = _CLIP.init(tree(0))
    for seed, scales in enumerate(steps):
        clipped, state = _update(gradients := tree(seed, scales=scales), state)
        assert np.linalg.norm(norms_of(clipped)) <= 3.0
        assert wide(state.shares).sum() == pytest.approx(1, abs=5e-7)
        assert state.norm == pytest.approx(np.linalg.norm(norms_of(gradients)), rel=1e-6, abs=1e-18)


def test_with_steady_shares_a_spike_is_clipped_as_by_the_global_norm():
    gradients = [tree(0)] * 150 + [jax.tree.map(lambda x: 100 * x, tree(0))]
    *_, (got, _) = clipped_in_turn(jk.clip_by_shares(1.0), gradients)
    want, _ = optax.clip_by_global_norm(1.0).update(gradients[-1], ())
    assert_close(got, want)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_a_gradient_that_is_not_finite_or_all_zero_leaves_the_shares(value, backend):
    odd = tree(1, scales=(value != 0,) * 5) | {"bias": jnp.full(9, value, F32)}
    steps = clipped_in_turn(jk.clip_by_shares(1.0, backend=backend), [tree(0), odd])
    (_, before), (_, after) = steps
    assert_equal(after, before._replace(norm=jnp.float32(value)))


def test_a_leaf_that_was_zero_for_long_soon_gets_its_share():
    gradients = [tree(0, scales=(1, 0, 1, 1, 1))] * 1000 + [tree(0)] * 2
    *_, (got, _) = clipped_in_turn(jk.clip_by_shares(1.0), gradients)
    want, _ = optax.clip_by_global_norm(1.0).update(tree(0), ())
    assert norms_of(got["b"]) > 0.6 * norms_of(want["b"])


def test_leaves_without_a_gradient_and_of_other_dtypes():
    params = {"a": jnp.ones(3, F16), "frozen": jnp.ones(9), "z": jnp.ones(4, jnp.complex64)}
    tx = jk.clip_by_shares(jnp.inf)
    updates, state = jax.jit(tx.update)(params | {"frozen": None}, tx.init(params))
    assert_equal(updates, params | {"frozen": None})
    assert state.norm == pytest.approx(7**0.5)
    assert state.shares[1] < 9 / 16
    with pytest.raises(ValueError, match="shares for 3 leaves, but the gradients have 1"):
        tx.update(params["a"], state)
    with pytest.raises(ValueError, match="decay"):
        jk.clip_by_shares(1.0, decay=1.0)


def chained(*parts, before=()):
    return lambda clip: optax.chain(*before, clip, *parts)


def adamw(backend, **keywords):
    return jk.adamw(
        0.01, eps=1e-3, backend=backend, **keywords
    )  # So that a gradient's size matters.


AROUND = {
    "AdamW": lambda x: chained(adamw(x)),
    "Muon": lambda x: chained(jk.muon(0.01, eps=1e-2, backend=x)),
    "between scalings": lambda x: chained(
        jk.scale(0.5), adamw(x), optax.scale(2.0), before=[jk.scale(-0.1)]
    ),
    "in a window": lambda x: lambda clip: jk.MultiSteps(optax.chain(clip, adamw(x)), 2),
    "before a window": lambda x: chained(jk.MultiSteps(adamw(x), 2)),
    "if finite": lambda x: lambda clip: jk.apply_if_finite(optax.chain(clip, adamw(x)), 3),
    "a partition": lambda x: chained(
        optax.partition(
            {0: adamw(x), 1: jk.sgd(0.1, backend=x)},
            dict(zip(SHAPES, [0, 1, 0, 1, 0], strict=True)),
        )
    ),
}


FUSED = {
    "fuse": lambda x: chained(jk.fuse(optax.lamb(0.01, eps=1e-3))),
    "fuse with keywords": lambda x: chained(jk.fuse(optax.sgd(0.1, 0.9), state_dtype="float32")),
    "inside fuse": lambda x: lambda clip: jk.fuse(optax.chain(clip, optax.sgd(0.1, 0.9))),
}


def assert_as_by_the_formula(name, backend):
    gradients = [tree(seed) for seed in range(1, 5)]
    if name == "if finite":
        gradients[1] = gradients[1] | {"one": jnp.float32(np.nan)}
    clips = jk.clip_by_shares(1.0, backend=backend), by_the_formula(1.0)
    got, want = (train((AROUND | FUSED)[name](backend)(clip), tree(0), gradients) for clip in clips)
    assert_close(got, want, rtol=1e-4, atol=2e-6)


@pytest.mark.wide
@pytest.mark.parametrize("name", AROUND)
def test_it_folds_into_the_next_step(name, backend):
    assert_as_by_the_formula(name, backend)


@pytest.mark.wide
@pytest.mark.parametrize("name", FUSED)
def test_with_fuse(name):
    assert_as_by_the_formula(name, "auto")


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.parametrize("mode", MODES)
def test_no_clipped_gradient_is_stored_or_rounded(mode, kernels):
    dtype, keywords = MODES[mode]
    tx, params, gradients = adamw("native", **keywords), tree(0, dtype), tree(1, dtype)
    whole = optax.chain(clip := jk.clip_by_shares(1.0), tx)
    step = jax.jit(step_of(whole), donate_argnums=(0, 1))
    assert Program(step, params, whole.init(params), gradients).temporary_bytes < 260 * 256
    got, (_, state) = train(whole, params, [gradients])
    clipped, _ = jax.jit(clip.update)(optax.tree.cast(gradients, F32), clip.init(params))
    want, wanted = train(tx, params, [clipped])
    assert_close(jk.master_params(state, got), jk.master_params(wanted, want))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("inner", "kernels"),
    [
        ("adamw", "default device"),
        ("fuse", "default device"),
        pytest.param("adamw", "emulated CUDA", marks=pytest.mark.emulated),
    ],
    indirect=["kernels"],
)
def test_offload_changes_no_bit(inner, kernels, offloaded):
    inner = adamw("native") if inner == "adamw" else jk.fuse(optax.adam(0.01, eps=1e-3))
    params, *gradients = ({k: x for k, x in tree(seed).items() if x.size > 1} for seed in range(3))
    got, want = (
        train(optax.chain(jk.clip_by_shares(1.0), tx), params, gradients)
        for tx in (offloaded(inner), inner)
    )
    assert_equal((got[0], got[1][0]), (want[0], want[1][0]))


def with_tables(clip, backend="native"):
    parts = {"table": ours("rowwise", backend), "head": adamw(backend)}
    tx = optax.chain(clip, optax.partition(parts, {"t": "table", "u": "table", "w": "head"}))

    def loss(params, ids):
        bags = jk.embedding_bags(
            {k: params[k] for k in "tu"}, {"t": ids, "u": ids}, concatenate=True
        )
        return jnp.sum(jnp.sin(bags @ params["w"]))

    def step(params, state, ids):
        return step_of(tx)(params, state, jax.grad(loss)(params, ids))

    return tx, jax.jit(step, donate_argnums=(0, 1))


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.parametrize("kind", [None, AxisType.Explicit, AxisType.Auto])
def test_a_tables_gradient_stays_sparse(kind, kernels):
    def start():
        return {"t": normal(0, (4000, 32)), "u": normal(1, (4000, 8)), "w": normal(2, (40, 4)) / 8}

    ids = np.array([[1, 7], [7, -1], [3999, 0], [2, 2]], np.int32)
    (tx, step), (_, plain) = (
        with_tables(jk.clip_by_shares(0.1)),
        with_tables(by_the_formula(0.1), "auto"),
    )
    want = plain(*plain(start(), tx.init(start()), ids), ids)
    params, mesh = start(), kind and mesh_of(kind=kind)
    if mesh:
        params = placed(params, mesh, {"t": P(None, "x"), "u": P("x"), "w": P()})
    with jax.set_mesh(mesh):
        assert (
            max(Program(step, params, tx.init(params), ids).sizes(f"copy|fusion|{COLLECTIVES}"))
            < 4000
        )
        assert_close(step(*step(params, tx.init(params), ids), ids), want)


SPECS = {"a": P("x", "y"), "b": P(None, "x"), "bias": P(), "empty": P(), "one": P()}


@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["AdamW", "Muon", "fuse", "in a window"])
def test_on_a_mesh(name, kind):
    tx, trees = (AROUND | FUSED)[name]("auto")(jk.clip_by_shares(1.0)), list(map(tree, range(3)))
    want = train(tx, trees[0], trees[1:])
    with jax.set_mesh(mesh := mesh_of((2, 2), kind)):
        params, *gradients = (placed(x, mesh, SPECS) for x in trees)
        assert_close(train(tx, params, gradients), want, rtol=1e-4, atol=2e-6)


@pytest.mark.version_sensitive
def test_inside_shard_map_and_vmap():
    def run(axis_name, gradients):
        tx = optax.chain(jk.clip_by_shares(1.0, axis_name=axis_name), jk.sgd(0.1))
        return step_of(tx)(gradients, tx.init(tree(0)), gradients)

    alone = jax.jit(functools.partial(run, None))
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        mapped = jax.shard_map(functools.partial(run, ("x", "y")), out_specs=(SPECS, P()))
        got = jax.jit(mapped)(placed(tree(1), mesh, SPECS))
    assert_close(got, alone(tree(1)))
    stacked = functools.partial(jax.tree.map, lambda *x: jnp.stack(x))
    got = jax.jit(jax.vmap(alone))(stacked(tree(1), tree(2)))
    assert_close(got, stacked(alone(tree(1)), alone(tree(2))))


def test_its_state_is_stored_and_found_by_name(tmp_path):
    tx = optax.chain(jk.clip_by_shares(1.0), jk.adamw(0.1))
    params = {"w": normal(0, (4, 4), BF16), "b": normal(1, 4, BF16)}
    _, state = train(tx, params, [params])
    assert_equal(through_orbax(state, tx.init(params), tmp_path), state)
    assert optax.tree.get(state, "norm") == pytest.approx(np.linalg.norm(norms_of(params)))


@pytest.mark.parametrize("huge", [1e38, 3.4e38])
def test_a_huge_gradient_leaves_the_clip_working(huge):
    tx, usual = jk.clip_by_shares(1.0), [jnp.full(4, 500.0), jnp.ones(2)]
    update = jax.jit(tx.update)
    _, state = update([jnp.zeros(4).at[0].set(huge), jnp.ones(2)], tx.init(usual))
    assert_close(state.shares, jnp.array([0.7, 0.3]))
    assert 0.8 < optax.tree.norm(update(usual, state)[0]) <= 1


def test_a_leaf_without_a_share_leaves_the_derivative_alone():
    def derivative(*others):
        def twice(x):
            tx, gradients = jk.clip_by_shares(1.0), [x, jnp.ones(2), *others]
            return tx.update(gradients, tx.update(gradients, tx.init(gradients))[1])[0][0].sum()

        return jax.jit(jax.grad(twice))(jnp.array([1.0, 3.0]))

    want = derivative()
    assert jnp.isfinite(want).all()
    assert_close(derivative(None, jnp.ones(0)), want)
