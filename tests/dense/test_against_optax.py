"""The same numbers, dtypes, signatures and state trees as Optax."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    DTYPES,
    F16,
    F32,
    OPTAX_RECIPES,
    assert_close,
    assert_same_change,
    assert_same_types,
    normal,
    ours,
    theirs,
    train,
    tree,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_kernels as jk

GRADIENTS = [tree(seed) for seed in range(1, 41)]


def assert_trains_alike(tx, optax_tx, params=None, gradients=GRADIENTS):
    params = tree(0) if params is None else params
    got, state = train(tx, params, gradients)
    want, optax_state = train(optax_tx, params, gradients)
    assert_same_change(got, want, params)
    assert_close(state, optax_state)


@pytest.mark.parametrize("recipe", OPTAX_RECIPES)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_forty_steps(recipe, backend):
    assert_trains_alike(ours(recipe, backend), theirs(recipe))


def test_the_comparison_notices_one_percent():
    with pytest.raises(AssertionError):
        assert_trains_alike(ours("adam", learning_rate=0.0101), theirs("adam"))


@pytest.mark.parametrize("recipe", ["adamw", "lion"])
@pytest.mark.parametrize(
    "mask", [{"w": True, "b": False}, lambda t: jax.tree.map(lambda x: x.ndim < 2, t), False]
)
def test_schedules_and_masks(recipe, mask):
    arguments = {
        "learning_rate": optax.warmup_cosine_decay_schedule(0.0, 0.02, 5, 40),
        "weight_decay": optax.linear_schedule(0.5, 0.0, 30),
        "mask": mask,
    }
    assert_trains_alike(ours(recipe, **arguments), theirs(recipe, **arguments))


@pytest.mark.parametrize("learning_rate", [None, -0.01, np.float32(0.01), 1])
def test_unusual_learning_rates(learning_rate):
    assert_trains_alike(*(make("adam", learning_rate=learning_rate) for make in (ours, theirs)))


@pytest.mark.parametrize("max_norm", [0.5, 18.5, float("inf")])
def test_scale_and_clip_before_the_optimizer(max_norm):
    def chain(library, make):
        clip = library.clip_by_global_norm(max_norm)
        return optax.chain(library.scale(-2.0), library.scale(0.5), clip, make("momentum"))

    assert_trains_alike(chain(jk, ours), chain(optax, theirs))


@pytest.mark.parametrize(
    "ratio",
    [
        {"w": 0.25, "b": 3.0},
        lambda params: jax.tree.map(lambda p: 0.25 if p.ndim > 1 else 3, params),
    ],
)
def test_lr_ratio_scales_the_step_and_the_decay(ratio):
    rates = {name: theirs("adamw", learning_rate=0.01 * r) for name, r in (("w", 0.25), ("b", 3))}
    want, _ = train(optax.partition(rates, {"w": "w", "b": "b"}), tree(0), GRADIENTS)
    got, _ = train(ours("adamw", lr_ratio=ratio), tree(0), GRADIENTS)
    assert_same_change(got, want, tree(0))


def test_lr_ratio_may_depend_on_the_values_of_the_params():
    tx = jk.sgd(0.1, lr_ratio=lambda params: jax.tree.map(jnp.max, params), backend="native")
    got, _ = train(tx, [jnp.full(3, 2.0), jnp.full(3, 4.0)], [[jnp.ones(3), jnp.ones(3)]])
    assert_close(got, [jnp.full(3, 1.8), jnp.full(3, 3.6)])


SHAPES = st.lists(st.integers(0, 12), max_size=3).map(tuple)
TREES = st.recursive(
    SHAPES.map(lambda shape: jax.ShapeDtypeStruct(shape, F32)),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from("abc"), children | st.none())
    ),
    max_leaves=5,
)


def floats(low, high):
    return st.integers(0, 1000).map(lambda n: low + (high - low) * n / 1000)


ARGUMENTS = st.one_of(
    st.tuples(st.just(name), st.fixed_dictionaries({"learning_rate": floats(0.01, 0.3), **more}))
    for name, more in {
        "adamw": {
            "b1": floats(0, 0.99),
            "b2": floats(0.5, 0.9999),
            "eps": floats(1e-8, 0.1),
            "eps_root": floats(0, 0.1),
            "weight_decay": floats(0, 1),
            "nesterov": st.booleans(),
        },
        "lion": {"b1": floats(0, 1), "b2": floats(0, 1), "weight_decay": floats(0, 1)},
        "sgd": {"momentum": st.none() | floats(-0.5, 1), "nesterov": st.booleans()},
        "adagrad": {"initial_accumulator_value": floats(0, 2), "eps": floats(0, 0.1)},
    }.items()
)


@given(TREES, ARGUMENTS, st.integers(0, 2**16))
def test_any_tree_and_hyperparameters(shapes, optimizer, seed):
    name, arguments = optimizer
    leaves, structure = jax.tree.flatten(shapes)
    params, *gradients = (
        structure.unflatten([normal([seed, step, i], x.shape) for i, x in enumerate(leaves)])
        for step in range(6)
    )
    tx = getattr(jk, name)(**arguments, backend="native")
    assert_trains_alike(tx, getattr(optax, name)(**arguments), params, gradients)


@pytest.mark.parametrize(
    "name",
    [
        "adam",
        "adamw",
        "lion",
        "sgd",
        "adagrad",
        "rmsprop",
        "clip_by_global_norm",
        "scale",
        "apply_updates",
    ],
)
def test_signature_extends_optax(name):
    def described(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    want = described(optax)
    assert described(jk)[: len(want)] == want
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in described(jk)[len(want) :])


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        *((recipe, {}) for recipe in OPTAX_RECIPES),
        ("adamw", {"mu_dtype": F32}),
        ("adamw", {"mask": {"w": True, "b": False}, "weight_decay": lambda count: count / 9}),
        ("adamw", {"weight_decay": 0}),
        ("lion", {"mu_dtype": BF16}),
        ("momentum", {"accumulator_dtype": F32}),
        ("sgd", {"learning_rate": jnp.float32(0.1)}),
        ("sgd", {"learning_rate": lambda count: count / 9}),
    ],
)
@pytest.mark.version_sensitive
def test_update_dtypes(recipe, arguments):
    # Optax refuses a smaller one for float16.
    eps = {"eps": 1e-3} if "ada" in recipe or "rmsprop" in recipe else {}
    for param_dtype in DTYPES:
        for gradient_dtype in DTYPES:
            params, gradients = tree(0, param_dtype), tree(1, gradient_dtype)
            (got, state), (want, _) = (
                jax.eval_shape(tx.update, gradients, jax.eval_shape(tx.init, params), params)
                for tx in (make(recipe, **arguments, **eps) for make in (ours, theirs))
            )
            assert_same_types(got, want)
            assert_same_types(state, jax.eval_shape(ours(recipe, **arguments).init, params))


@pytest.mark.parametrize("recipe", OPTAX_RECIPES)
def test_state_dtypes_are_optaxs_except_for_float16(recipe):
    for dtype, optax_dtype in ((F32, F32), (BF16, BF16), (F16, F32)):
        assert_close(ours(recipe).init(tree(0, dtype)), theirs(recipe).init(tree(0, optax_dtype)))


@pytest.mark.wide
@pytest.mark.parametrize("recipe", ["adamw", "lion", "nesterov", "adagrad", "rmsprop_all"])
def test_float64_and_complex_leaves_beside_float32(recipe):
    def mixed(seed):
        z = normal([seed, 2], 5) + 1j * normal([seed, 3], 5)
        return {"f32": normal(seed, 20), "f64": normal(seed, 20, np.float64), "complex": z}

    with jax.enable_x64():
        params, *gradients = map(mixed, range(6))
        got, _ = train(
            optax.chain(jk.clip_by_global_norm(5), ours(recipe, "auto")), params, gradients
        )
        want, _ = train(
            optax.chain(optax.clip_by_global_norm(5), theirs(recipe)), params, gradients
        )
        assert_same_change(got, want, params)

        params, *gradients = (normal(seed, 20, np.float64) for seed in range(6))
        got, want = (
            train(tx, params, gradients)[0] for tx in (ours(recipe, "auto"), theirs(recipe))
        )
        assert_close(got, want, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize(
    "learning_rate", [0.01, np.float64(0.01), optax.linear_schedule(0.1, 0, 9)]
)
@pytest.mark.version_sensitive
def test_float32_runs_on_the_kernel_under_x64(learning_rate):
    with jax.enable_x64():
        assert_trains_alike(
            *(make("adamw", learning_rate=learning_rate) for make in (ours, theirs))
        )
