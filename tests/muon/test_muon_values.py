"""Muon's updates and state beside Optax's, and its products in 16 bits beside PyTorch's."""

import inspect

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F16, F32, assert_close, assert_same_types, normal, train
from hypothesis import strategies as st
from optax.contrib import MuonDimensionNumbers as Dims
from spectra import assert_near, distance, matrices, moves

import jaxopt_kernels as jk
from jaxopt_kernels._muon import coefficients, forms

SHAPES = {"wide": (12, 40), "tall": (40, 12), "square": (9, 9), "bias": (7,), "conv": (2, 3, 4)}
PRECONDITIONINGS = ["frobenius", "spectral", "aol", "schatten"]


def tree(seed, shapes=SHAPES, dtype=F32):
    return {name: normal([seed, i], x, dtype) for i, (name, x) in enumerate(shapes.items())}


def first_update(tx, gradients):
    return jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])(gradients)


def optax_scaling(**keywords):
    def everywhere(tree):
        return jax.tree.map(lambda _: Dims(), tree)

    return optax.contrib.scale_by_muon(weight_dimension_numbers=everywhere, **keywords)


def assert_trains_as_optax(ours, theirs, shapes=SHAPES, dtype=F32, tolerance=1e-3):
    params, *gradients = (tree(seed, shapes, dtype) for seed in range(4))
    (got, state), (want, wanted) = (train(tx, params, gradients) for tx in (ours, theirs))
    assert_same_types(got, want)
    assert_near(moves(got, params), moves(want, params), tolerance)
    assert_close(state, wanted)


def test_it_takes_all_of_optaxs_arguments_in_order():
    for name in ("muon", "scale_by_muon"):
        ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (jk, optax.contrib))
        described = [[(p.name, p.kind, p.default) for p in x.values()] for x in (ours, theirs)]
        assert described[0][: len(theirs)] == described[1]


def test_the_defaults(backend):
    assert_trains_as_optax(jk.muon(0.1, backend=backend), optax.contrib.muon(0.1))


def test_many_leaves_in_one_stack():
    shapes = {f"w{i}": (4, 12) if i % 2 else (12, 4) for i in range(18)}
    assert_trains_as_optax(
        jk.muon(0.1, adaptive=True), optax.contrib.muon(0.1, adaptive=True), shapes
    )


@pytest.mark.wide
@pytest.mark.parametrize(
    "keywords",
    [
        {"adaptive": True, "nesterov": False, "weight_decay": 0.3, "consistent_rms": 0.2},
        {"weight_decay": 0.3, "weight_decay_mask": lambda p: {k: k == "tall" for k in p}},
        {"weight_decay": optax.linear_schedule(0.5, 0, 3), "adam_weight_decay": 0.2, "beta": 0.0},
        {"adam_learning_rate": optax.linear_schedule(0.5, 0, 3), "adam_b1": 0.5, "adam_b2": 0.75},
        {"eps": 0.5, "adam_eps_root": 0.1, "ns_coeffs": (2, -1.5, 0.5), "ns_steps": 8},
        {"ns_coeffs": [[3, -3, 1], [2, -1, 0]], "ns_steps": 9},
    ],
)
def test_each_argument(keywords):
    rate = optax.linear_schedule(0.2, 0.1, 3)
    ours = jk.muon(rate, backend="native", **keywords)
    assert_trains_as_optax(ours, optax.contrib.muon(rate, **keywords))


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(24, 96), (24, 24), (96, 24)])
@pytest.mark.parametrize("preconditioning", PRECONDITIONINGS)
@pytest.mark.parametrize("preset", ["standard", "dion", "polar_express"])
def test_zero_and_badly_conditioned_gradients(shape, preconditioning, preset):
    gradients = matrices(*shape) | {"zero": np.zeros(shape, F32)}
    gradients |= {"tiny": 1e-12 * gradients["normal"], "huge": 1e6 * gradients["normal"]}
    ours = jk.scale_by_muon(preset, preconditioning=preconditioning, backend="native")
    table = ours.init(gradients).ns_coeffs
    theirs = optax_scaling(ns_coeffs=table, preconditioning=preconditioning)
    assert_near(first_update(ours, gradients), first_update(theirs, gradients))


@pytest.mark.wide
@pytest.mark.parametrize("steps", [11, 0, 1, 2, 3, 4, 6, 7, 20])
@pytest.mark.parametrize("preconditioning", ["aol", "frobenius"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_any_number_of_steps(steps, preconditioning, is_traced):
    def update(factory, steps):
        tx = factory(ns_steps=steps, preconditioning=preconditioning)
        return tx.update(gradients, tx.init(gradients))[0]

    gradients = {name: matrices(*shape)["slow decay"] for name, shape in list(SHAPES.items())[:3]}
    got = jax.jit(update, static_argnums=[0] if is_traced else [0, 1])(jk.scale_by_muon, steps)
    assert_near(got, update(optax_scaling, steps))


@pytest.mark.wide
@pytest.mark.parametrize("ns_dtype", [None, BF16])
def test_products_in_strips(ns_dtype):
    gradients = {"square": normal(0, (513, 520)), "wide": normal(1, (513, 700))}
    got = first_update(jk.scale_by_muon(ns_dtype=ns_dtype), gradients)
    assert_near(got, first_update(optax_scaling(), gradients), 1e-3 if ns_dtype is None else 1e-2)


@pytest.mark.costly
@hypothesis.settings(max_examples=6)
@hypothesis.given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=2, max_size=4))
def test_any_dimension_numbers(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    first = data.draw(st.integers(1, len(shape) - 1))
    last = data.draw(st.integers(first + 1, len(shape)))
    numbers = {"w": Dims(order[:first], [x - len(shape) for x in order[first:last]]), "b": None}
    keywords = {"muon_weight_dimension_numbers": numbers, "adaptive": data.draw(st.booleans())}
    keywords["consistent_rms"] = data.draw(st.sampled_from([None, 0.2]))
    shapes = {"w": tuple(shape), "b": (3, 4)}
    assert_trains_as_optax(jk.muon(0.1, **keywords), optax.contrib.muon(0.1, **keywords), shapes)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("dtype", [np.complex64, np.float64])
def test_dtypes_that_have_no_kernel(dtype):
    with jax.enable_x64(dtype is np.float64):
        params, *gradients = (
            {k: (x + (1j * x[::-1] if dtype is np.complex64 else 0)).astype(dtype) for k, x in t}
            | {"float32": normal(0, (5, 6))}
            for t in (tree(seed).items() for seed in range(3))
        )
        got, want = (
            moves(train(library.muon(0.1, adaptive=True), params, gradients)[0], params)
            for library in (jk, optax.contrib)
        )
    assert_near(got, want)


@pytest.mark.costly
def test_plain_bfloat16_keeps_optaxs_types_and_is_closer_to_float32():
    params, *gradients = (tree(seed, dtype=BF16) for seed in range(2))
    ours, theirs = jk.muon(0.1), optax.contrib.muon(0.1)
    assert_same_types(train(ours, params, gradients), train(theirs, params, gradients))
    got, want = (first_update(tx, params) for tx in (ours, theirs))
    exact = first_update(theirs, optax.tree.cast(params, F32))
    assert_same_types(got, want)
    assert distance(got["wide"], exact["wide"]) < distance(want["wide"], exact["wide"])


def test_polar_express_gives_the_polar_factor():
    gradient = matrices(12, 40)["slow decay"]
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    assert_near(first_update(jk.scale_by_muon("polar_express", 9), gradient), left @ right)
    assert jk.scale_by_muon("polar_express", 3).init(gradient).ns_coeffs.shape == (3, 3)


# How far the first step of `torch.optim.Muon` (2.13.0) is from float32's, on each of `matrices`.
PYTORCH = {
    (128, 512): [0.012, 0.013, 0.1, 0.15, 0.79, 1.6, 0.0074, 0.11],
    (128, 128): [0.013, 0.015, 0.087, 0.12, 0.78, 1.6, 0.0069, 0.11],
    (16, 64): [0.021, 0.016, 0.02, 0.26, 0.65, 1.4, 0.015, 0.12],
}


@pytest.mark.wide
@pytest.mark.parametrize("shape", PYTORCH)
@pytest.mark.parametrize("ns_dtype", [BF16, F16])
def test_16_bit_products_are_closer_to_float32_than_pytorchs(shape, ns_dtype):
    gradients = matrices(*shape)
    got, want = (first_update(jk.scale_by_muon(ns_dtype=x), gradients) for x in (ns_dtype, F32))
    for name, limit in zip(gradients, PYTORCH[shape], strict=True):
        assert 1e-5 < distance(got[name], want[name]) < limit, name


@pytest.mark.wide
@pytest.mark.parametrize("preset", ["polar_express", "dion", "standard"])
@pytest.mark.parametrize("ns_dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("preconditioning", "steps"), [("frobenius", 5), ("aol", 5), ("frobenius", 12)]
)
def test_16_bit_products_never_diverge(preset, ns_dtype, preconditioning, steps):
    """Rounding errors average out least in a few large blocks of equal numbers."""
    rng = np.random.default_rng(0)
    spread = 10 ** -rng.uniform(0, 3, (100, 4, 1))
    small = rng.normal(size=(100, 4, 4)) * spread.mT @ rng.normal(size=(100, 4, 8))
    small *= 10 ** rng.uniform(-6, 6, (100, 1, 1))
    gradients = [small.astype(F32), np.kron(small, np.ones((32, 32))).astype(F32)]
    tx = jk.scale_by_muon(
        *(preset, steps),
        preconditioning=preconditioning,
        weight_dimension_numbers=Dims(1, 2),
        ns_dtype=ns_dtype,
    )
    for update in first_update(tx, gradients):
        assert np.linalg.eigvalsh(update @ update.mT).max() < 1.3**2


@pytest.mark.parametrize(
    ("platform", "precision", "dtype", "shape", "chunks"),
    [
        ("cpu", None, F32, (256, 256), [1] * 5),
        ("cpu", None, F32, (256, 1024), [2, 3]),
        ("cuda", "highest", F32, (256, 1024), [2, 3]),
        ("cuda", None, F32, (256, 1024), [1, 2, 2]),
        ("cuda", None, F16, (256, 1024), [1, 2, 2]),
        ("cuda", None, BF16, (256, 1024), [2, 1, 2]),
        ("cuda", None, BF16, (16, 1024), [1] * 5),
        ("tpu", None, F32, (256, 1024), [2, 1, 2]),
        ("cpu", "BF16_BF16_F32", F32, (256, 1024), [2, 1, 2]),
    ],
)
def test_the_form_suits_the_shape_and_the_precision(platform, precision, dtype, shape, chunks):
    settings = forms.Settings(True, False, "none", 5, "frobenius", True, precision, platform)
    runs = settings.runs(*shape, np.dtype(dtype), 5)
    assert [run.steps for run in runs for _ in range(run.chunks)] == chunks


def test_only_forgiving_coefficients_have_a_margin():
    candidates = [coefficients.STANDARD, (1.5, -0.5, 0), (3.5, -4.775, 2.0315), "polar_express"]
    assert list(map(coefficients.have_margin, candidates)) == [True, True, False, False]


def test_a_matmul_precision_around_update_reaches_the_products():
    tx, gradient = jk.scale_by_muon(), normal(0, (4, 4))

    def update(gradient):
        with jax.default_matmul_precision("tensorfloat32"):
            return tx.update(gradient, tx.init(gradient))

    text = jax.jit(update).lower(gradient).as_text()
    assert text.count("precision = [HIGH, HIGH]") == text.count("dot_general") > 0


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"ns_coeffs": "fast"}, ValueError, "'standard', 'dion', 'polar_express'"),
        ({"ns_coeffs": (1, 2)}, ValueError, r"`ns_coeffs` must have the shape \(3,\) or \(n, 3\)"),
        ({"ns_coeffs": [[1, 2, 3], [1]]}, TypeError, "`ns_coeffs` must be"),
        ({"ns_coeffs": "dion", "ns_steps": 3}, ValueError, "rows for 5 steps"),
        ({"ns_steps": 2.5}, TypeError, "`ns_steps` takes an integer"),
        ({"ns_steps": -1}, ValueError, "`ns_steps` must be from 0"),
        ({"beta": 1}, ValueError, "`beta` must be"),
        ({"adam_b2": 1}, ValueError, "`adam_b2` must be"),
        ({"preconditioning": "none"}, ValueError, "`preconditioning` must be one of"),
        ({"ns_dtype": "float8_e4m3fn"}, ValueError, "`ns_dtype` must be one of"),
        ({"mu_dtype": BF16, "state_dtype": "int8"}, ValueError, "give only one"),
        ({"muon_weight_dimension_numbers": Dims()}, ValueError, r"\['bias'\] is 1-dimensional"),
        ({"muon_weight_dimension_numbers": True}, TypeError, "must hold `optax.contrib"),
        ({"muon_weight_dimension_numbers": {"w": None}}, ValueError, "trees of the params and"),
        (
            {"muon_weight_dimension_numbers": dict.fromkeys(SHAPES) | {"conv": Dims(0, -3)}},
            ValueError,
            "name an axis twice",
        ),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        first_update(jk.muon(0.1, **keywords), tree(0))


def test_bad_calls():
    tx, params = jk.muon(0.1), tree(0)
    with pytest.raises(ValueError, match="muon needs `params`"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="not a state of muon"):
        tx.update(params, jk.adam(0.1).init(params), params)
    with pytest.raises(ValueError, match=r"\['conv'\] is 3-dimensional. Give it"):
        first_update(jk.scale_by_muon(), {"conv": params["conv"]})
    with pytest.raises(TypeError, match="not defined for the complex"):
        first_update(jk.muon(0.1, ns_dtype=BF16), jnp.ones((2, 2), np.complex64))
