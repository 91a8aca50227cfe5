"""Muon on several devices, each of which orthogonalises its share of whole matrices."""

import itertools
import math
import re

import h100
import hypothesis
import jax
import models
import numpy as np
import optax
import pytest
import setups
from helpers import BF16, F32, MODES, Program, assert_equal, normal, step_of, train
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, assert_same_sharding, mesh_of, placed
from optax.contrib import MuonDimensionNumbers as Dims
from spectra import assert_near, moves

import jaxopt_kernels as jk
from jaxopt_kernels._muon import rounds, step
from jaxopt_kernels._muon.matrices import Kind, Stack

pytestmark = pytest.mark.version_sensitive
KINDS = [AxisType.Auto, AxisType.Explicit]


def on_mesh(tx, shapes, specs, mesh, dtype=F32):
    """Two steps on the mesh, the same on one device, and the first's program."""
    params, *batches = ([normal([i, *x], x, dtype) for x in shapes] for i in range(3))
    split, *split_batches = (placed(x, mesh, specs) for x in (params, *batches))
    with jax.set_mesh(mesh):
        state = tx.init(split)
        got = train(tx, split, split_batches, state)
        program = Program(jax.jit(step_of(tx)), split, state, split_batches[0])
    assert_same_sharding(got[0], split)
    want = train(tx, params, batches)
    return (moves(got[0], params), got[1]), (moves(want[0], params), want[1]), program


@st.composite
def leaves(draw):
    """A leaf's shape, spec on a 2 x 2 mesh, and dimension numbers."""
    numbers = draw(st.sampled_from([Dims(), Dims(), Dims(1, 2), Dims((0, 2), 1), Dims(2, 0), None]))
    rank = 2 if numbers in (Dims(), None) else 3
    spec = [[] for _ in range(rank + 1)]
    for axis in draw(st.permutations("xy")):
        spec[draw(st.integers(0, rank))].append(axis)
    shape = tuple(2 ** len(axes) * draw(st.sampled_from([1, 3, 5])) for axes in spec[:rank])
    return [(shape, P(*(tuple(axes) or None for axes in spec[:rank])), numbers)] * draw(
        st.integers(1, 5)
    )


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@hypothesis.settings(max_examples=5)
@hypothesis.given(
    drawn=st.lists(leaves(), min_size=2, max_size=4),
    backend=st.sampled_from(["native", "reference"]),
    adaptive=st.booleans(),
    fewest=st.sampled_from([1, 2**20]),
)
def test_any_splits_give_one_devices_results(kind, drawn, backend, adaptive, fewest):
    shapes, specs, numbers = map(list, zip(*itertools.chain(*drawn), strict=True))
    tx = jk.muon(0.1, muon_weight_dimension_numbers=numbers, adaptive=adaptive, backend=backend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "_FEWEST_ELEMENTS", fewest)
        got, want, _ = on_mesh(tx, shapes, specs, mesh_of((2, 2), kind))
    assert_near(got, want)


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", setups.LAYOUTS)
def test_train_steps_in_the_usual_layouts(layout, kind):
    def chain(library, muon, **keywords):
        inner = optax.chain(library.clip_by_global_norm(0.1), muon(0.1, eps=1e-3, **keywords))
        return library.apply_if_finite(inner, 3)

    ours, theirs = chain(jk, jk.muon, backend="native"), chain(optax, optax.contrib.muon)
    params, state, x = setups.arguments(ours)
    args = params, state, jax.grad(setups.loss)(params, x)
    where = setups.shardings(layout, (params, state), jax.devices(), kind)
    where = (*where, where[0])
    program = Program(setups.lowered(step_of(ours), args, where))
    want = jax.jit(step_of(theirs))(*args)
    got = program.compiled(*jax.device_put(jax.tree.map(np.array, args), where))
    assert_near((moves(got[0], params), got[1]), (moves(want[0], params), want[1]))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("count", "shape", "spec", "share", "collectives"),
    [
        (7, (128, 128), P("x"), 2 / 7, 2),
        (8, (128, 128), P(), 1 / 4, 1),
        (1, (128, 128), P(), 1, 1),
        (1, (8, 128, 128), P(None, None, "x"), 1 / 4, 2),
        (1, (8, 128, 128), P("x"), 1 / 4, 0),
        (3, (5, 128, 128), P(None, "x"), 4 / 15, 2),
    ],
)
def test_each_matrix_is_orthogonalised_once(count, shape, spec, share, collectives):
    tx = jk.muon(0.1, muon_weight_dimension_numbers=Dims(-2, -1), backend="native")
    got, want, program = on_mesh(tx, [shape] * count, spec, mesh_of(kind=AxisType.Auto))
    assert_near(got, want)
    params = [jax.ShapeDtypeStruct(shape, F32)] * count
    args = params, jax.eval_shape(tx.init, params), params
    products = [sum(products_of(x)) for x in (program, Program(jax.jit(step_of(tx)), *args))]
    assert products[0] == pytest.approx(share * products[1])
    assert program.count(COLLECTIVES) == collectives


def products_of(program):
    """The elements that each product yields, in a conditional only those of its largest branch."""
    bodies = program.bodies

    def inside(name):
        for line in bodies[name].splitlines():
            if found := re.search(r"= \(?\w+\[([\d,]+)\].*(?: dot\(|__cublas)", line):
                yield math.prod(map(int, found[1].split(",")))
            totals = [sum(inside(called)) for called in program.called_by(line)]
            yield max(totals) if " conditional(" in line else sum(totals)

    return inside(next(reversed(bodies)))


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["int8", "int4", "master", "stochastic"])
def test_the_state_has_one_devices_bits_in_each_mode(mode, kind):
    dtype, keywords = MODES[mode]
    tx = jk.muon(0.1, backend="native", **keywords)
    shapes, specs = [(32, 192), (192, 32), (4096,)], [P(None, "x"), P("x"), P("x")]
    got, want, _ = on_mesh(tx, shapes, specs, mesh_of(kind=kind), dtype)
    assert_near(got[0], want[0], 0.02)
    assert_equal(*(state.inner_states["muon"].inner_state[0] for _, state in (got, want)))


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_matrix_too_large_for_one_device_stays_in_its_shards(backend, monkeypatch):
    monkeypatch.setattr(step, "_MOST_ELEMENTS_ON_ONE_DEVICE", 1000)
    shapes = [(4096, 16), (16, 16), (16,)]
    got, want, program = on_mesh(jk.muon(0.1, backend=backend), shapes, P("x"), mesh_of())
    assert_near(got, want)
    assert program.count("all-to-all") == 2
    assert max(program.sizes(COLLECTIVES)) < 4096 * 16 / 4


@pytest.mark.parametrize("is_split", [False, True])
def test_a_round_holds_little_of_the_model_on_any_number_of_devices(is_split):
    shapes, mesh = [(4096, 4096), (4096, 4096), (4096, 12288), (4096, 16384)], {"x": 512}
    axes, parts = (("x",), 512) if is_split else ((), 1)
    kinds = [Kind(rows // parts, columns, axes, (), np.dtype(F32)) for rows, columns in 32 * shapes]
    found = list(rounds.of([0] * len(kinds), dict(enumerate(Stack(x, 1, ()) for x in kinds)), mesh))
    assert sorted(itertools.chain(*found)) == list(range(len(kinds)))
    sizes = [sum(kinds[i].piece_size for i in leaves) for leaves in found]
    # Shards of all the matrices take less room than one whole matrix, so they need only one round.
    assert len(found) == 1 if is_split else max(sizes) <= sum(sizes) / 16


class TestOnH100s:
    pytestmark = h100.MARKS

    def test_96_matrices_on_eight_cards(self):
        layer = [(2048, 2048)] * 4 + [(2048, 8192), (8192, 2048)]
        params = [jax.ShapeDtypeStruct(shape, F32) for shape in 16 * layer]

        def program(tx, count):
            mesh = jax.sharding.Mesh(np.array(h100.devices(count)), "x")
            args = jax.tree.map(
                lambda x: x.update(sharding=jax.NamedSharding(mesh, P("x") if x.ndim > 1 else P())),
                (params, jax.eval_shape(tx.init, params), params),
            )
            return h100.GpuProgram(jax.jit(step_of(tx), donate_argnums=(0, 1)).lower(*args))

        got, alone = (program(jk.muon(0.02), count) for count in (8, 1))
        assert got.count(COLLECTIVES) <= 40
        assert 0 < 4 * sum(got.sizes(COLLECTIVES)) <= 1.6 * 2**30
        assert 0 < sum(products_of(got)) <= 0.15 * sum(products_of(alone))
        assert got.temporary_bytes < program(optax.contrib.muon(0.02), 8).temporary_bytes

    def test_a_step_with_8_bit_state_peaks_under_3_9_bytes_a_parameter(self):
        tx = jk.muon(0.02, **MODES["int8"][1])
        step, args = models.train_step(tx, "remat", BF16, length=256, width=2048, depth=9)
        program = h100.compiled(jax.jit(step, donate_argnums=(0, 1)), *args)
        kept = program.compiled.memory_analysis().argument_size_in_bytes
        assert kept + program.temporary_bytes < 3.9 * sum(x.size for x in jax.tree.leaves(args[0]))
        assert "copy(%params" not in program.text

    def test_a_host_state_visits_the_card_in_pieces(self):
        tx = jk.offload(jk.muon(0.02, master_weights=True), memory_budget=2**22)
        params = [np.zeros(shape, BF16) for shape in [(512, 4096)] * 16 + [(512,)]]
        args = jax.device_put(params), tx.init(jax.device_put(params)), params
        program = h100.HostProgram(jax.jit(step_of(tx), donate_argnums=(0, 1)), *args)
        state = sum(x.nbytes for x in jax.tree.leaves(args[1]))
        assert program.memory.host_argument_size_in_bytes >= state - 100
        assert program.temporary_bytes < state / 2
