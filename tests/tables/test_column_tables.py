"""Tables that are split by columns, or both ways, run the kernels and trade only their bags."""

import functools
import json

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
    SPARSE_RECIPES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    row_step_of,
    run_python,
    step_of,
    train_rows,
)
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, assert_same_sharding, mesh_of, placed

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
KINDS = [AxisType.Explicit, AxisType.Auto]
COLUMNS, BOTH = P(None, ("x", "y")), P("x", "y")


def rows_with_zeros(seed, width):
    """Row 7 has a gradient in one column only, and row 9 has one in the first step only."""
    values = np.array(normal(seed, (8, width)))
    values[2, 1:] = 0
    values[3] *= seed == 1
    return jnp.array([0, 511, 7, 9, 0, -1, 300, 255]), jnp.asarray(values)


STOCHASTIC = {"rounding": "stochastic"}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("recipe", "width", "spec", "dtype", "keywords"),
    [
        ("lazy_adam", 128, BOTH, BF16, STOCHASTIC | {"state_dtype": "int8"}),
        *(
            (x, 16, spec, F32, {})
            for x, spec in zip(SPARSE_RECIPES, 4 * [COLUMNS, BOTH], strict=True)
        ),
        ("rowwise", 1200, COLUMNS, F16, STOCHASTIC),
        ("rowwise_decay", 16, BOTH, BF16, {"master_weights": True}),
        ("sgd", 16, COLUMNS, BF16, STOCHASTIC),
        ("lazy_adam", 768, COLUMNS, BF16, STOCHASTIC | {"state_dtype": "int4"}),
        ("lazy_adam", 400, P("y", "x"), F32, {"state_dtype": "float16"}),
        ("sparse_adagrad", 512, COLUMNS, F32, {"state_dtype": "int8"}),
        ("every_row_adam", 96, COLUMNS, BF16, {"master_weights": True, "state_dtype": "int8"}),
    ],
)
def test_each_optimizer_gives_one_devices_result(recipe, width, spec, dtype, keywords, kernels):
    tx, table = ours(recipe, **keywords), normal(0, (512, width), dtype)
    batches = [rows_with_zeros(seed, width) for seed in (1, 2, 3)]
    want = train_rows(tx, table, batches)
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        table = placed(table, mesh, spec)
        got = train_rows(tx, table, batches)
    assert_same_sharding(got[0], table)
    if "rowwise" not in recipe:
        assert_equal(got, want)
    else:  # Its sum over a row is taken in another order.
        assert_close(got[1][0], want[1][0])
        tolerance = 1e-3 if dtype == F16 else 1e-5
        assert_close(*(jk.master_params(s, p) for p, s in (got, want)), rtol=tolerance)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize(
    ("backend", "width", "state_dtype"), [("reference", 16, "int8"), ("auto", 20, "int4")]
)
def test_xla_steps_what_no_kernel_does(backend, width, state_dtype):
    tx, table = ours("lazy_adam", backend, state_dtype=state_dtype), normal(0, (512, width))
    want = train_rows(tx, table, [rows_with_zeros(1, width)])
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        table = placed(table, mesh, COLUMNS)
        got = train_rows(tx, table, [rows_with_zeros(1, width)])
        report = jk.explain(jax.jit(row_step_of(tx)), table, got[1], rows_with_zeros(1, width))
    assert_close(got[0], want[0])
    assert report.groups[0].backend == "reference"


ROWS = 4000
WIDTHS = {"columns": 32, "both": 16, "rows": 24, "whole": 6, "one axis": 8}
SPECS = {
    "columns": COLUMNS,
    "both": BOTH,
    "rows": P(("x", "y")),
    "whole": P(),
    "one axis": P(None, "y"),
}


def batch(seed, bags):
    rng = np.random.default_rng(seed)
    ids = rng.integers(-1, 20, (len(WIDTHS), bags, 3), np.int32)
    return {
        name: np.where(x < 0, -1, x * (ROWS - 1) // 19) for name, x in zip(WIDTHS, ids, strict=True)
    }


def together(tables, ids):
    return jk.embedding_bags(tables, ids, concatenate=True)


def ragged_and_twice(tables, ids):
    ids, table_of = ids | {"again": ids["both"]}, {"again": "columns"}
    lengths = {name: jnp.minimum(abs(x[:, 0]), 3) for name, x in ids.items()}
    flat = jax.tree.map(jnp.ravel, ids)
    return jk.embedding_bags(tables, flat, lengths, table_of=table_of, concatenate=True)


def one_by_one(tables, ids):
    return sum(jk.embedding_bag(tables[name], ids[name]).mean(1) for name in tables)


def clipped(backend="native"):
    return optax.chain(jk.clip_by_global_norm(0.5, backend=backend), ours("rowwise", backend))


def training(tx, lookup):
    def step(tables, state, ids):
        gradients = jax.grad(lambda x: jnp.sin(lookup(x, ids)).sum())(tables)
        return step_of(tx)(tables, state, gradients)

    return jax.jit(step, donate_argnums=(0, 1))


def run(tx, lookup, bags, place=lambda tree, specs: tree, batch_spec=None):
    tables = place({name: normal(x, (ROWS, x)) for name, x in WIDTHS.items()}, SPECS)
    carry, step = (tables, tx.init(tables)), training(tx, lookup)
    program = Program(step, *carry, place(batch(0, bags), batch_spec))
    for seed in range(2):
        carry = step(*carry, place(batch(seed, bags), batch_spec))
    return carry, program


def windowed():
    return jk.MultiSteps(jk.apply_if_finite(clipped(), 3), 2, sparse_rows=2 * 16 * 3)


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("make", "lookup", "bags", "batch_spec"),
    [
        (clipped, together, 16, P(("x", "y"))),
        (clipped, together, 6, P("x")),
        (clipped, ragged_and_twice, 16, P("x")),
        (clipped, one_by_one, 16, P(("x", "y"))),
        (windowed, together, 16, P(("x", "y"))),
    ],
)
def test_one_call_mixes_every_split(make, lookup, bags, batch_spec, kind):
    want, _ = run(make(), lookup, bags)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind)):
        got, program = run(
            make(), lookup, bags, lambda x, specs: placed(x, mesh, specs), batch_spec
        )
    assert_close(got, want, atol=1e-5)
    assert_same_sharding(got[0], placed(want[0], mesh, SPECS))
    assert max(program.sizes(f"{COLLECTIVES}|copy")) < ROWS


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
def test_weights_get_their_gradients(kind):
    def gradients(tables, ids):
        def loss(tables, weights):
            rows = jk.embedding_bags(tables, ids, weights=weights, pooling="mean", concatenate=True)
            return jnp.sin(rows).sum()

        return jax.grad(loss, (0, 1))(tables, jax.tree.map(jnp.cos, ids))

    args = {name: normal(x, (ROWS, x)) for name, x in WIDTHS.items()}, batch(0, 16)
    want = jax.jit(gradients)(*args)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind)):
        assert_close(jax.jit(gradients)(*placed(args, mesh, (SPECS, P("x")))), want, atol=1e-5)


@pytest.mark.parametrize("lookup", [jk.embedding_lookup, jk.embedding_bag])
def test_vmap_over_a_batch_that_is_split_as_the_columns_are(lookup):
    def loss(table, ids):
        return jnp.sin(jax.vmap(lambda x: lookup(table, x))(ids)).sum()

    args = normal(0, (ROWS, 32)), batch(0, 8)["columns"].reshape(4, 2, 3)
    want = jax.jit(jax.value_and_grad(loss))(*args)
    with jax.set_mesh(mesh := mesh_of()):
        got = jax.jit(jax.value_and_grad(loss))(*placed(args, mesh, (P(None, "x"), P("x"))))
    assert_close(got, want, atol=1e-5)


def test_a_sharding_constraint_on_the_table_keeps_its_gradient_sparse():
    tx, table, ids = ours("rowwise"), normal(0, (ROWS, 32)), batch(0, 8)["columns"]

    def step(constrained, table):
        _, gradient = jk.value_and_grad(lambda x: jk.embedding_bag(constrained(x), ids).sum())(
            table
        )
        return step_of(tx)(table, tx.init(table), gradient)

    want = jax.jit(lambda x: step(lambda y: y, x))(table)
    with jax.set_mesh(mesh := mesh_of(kind=AxisType.Auto)):
        constrained = functools.partial(jax.lax.with_sharding_constraint, shardings=P(None, "x"))
        got = jax.jit(functools.partial(step, constrained))(placed(table, mesh, P(None, "x")))
    assert_close(got, want)


def test_a_checkpoint_resumes_under_another_split(tmp_path):
    tx, table = ours("lazy_adam", state_dtype="int8"), normal(0, (512, 128))
    first, second = ([rows_with_zeros(seed, 128)] for seed in (1, 2))
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        saved = train_rows(tx, placed(table, mesh, COLUMNS), first)
        by_rows = placed(table, mesh, P(("x", "y")))
        restored = through_orbax(saved, (by_rows, tx.init(by_rows)), tmp_path)
        got = train_rows(tx, restored[0], second, restored[1])
    assert_equal(got, train_rows(tx, table, first + second))


def received(kind, count, shape, spec, bags=512, slots=4, width=128):
    """By each device in a step of row-wise Adagrad: the bytes of each opcode, and the collectives."""
    devices, tx = jax.device_count(), ours("rowwise")
    mesh = mesh_of(shape, kind)

    def arrays(shape, dtype, spec):
        array = jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        return dict.fromkeys(range(count), array)

    tables, ids = (
        arrays((2**16, width), F32, spec),
        arrays((devices * bags, slots), np.int32, P(mesh.axis_names)),
    )
    state = (jk.RowwiseAdagradState(arrays((2**16,), F32, P(*spec[:1]))), *tx.init([])[1:])
    with jax.set_mesh(mesh):
        program = Program(training(tx, together), tables, state, ids)
    sizes = {x: 4 * sum(program.sizes(x)) for x in COLLECTIVES.split("|") if program.sizes(x)}
    return sizes, program.count(COLLECTIVES)


def assert_the_manuals_formula():
    devices = jax.device_count()
    own_bags, all_ids = 4 * 26 * 512 * 128, 4 * 26 * 512 * 4 * devices
    for kind in KINDS:
        if devices > 2:
            sizes, _ = received(kind, 26, (2, devices // 2), BOTH)
            assert sizes == {
                "all-to-all": 2 * own_bags,
                "all-gather": all_ids + 2 * own_bags,
                "reduce-scatter": own_bags,  # The sum of two devices' parts.
                "all-reduce": all_ids,
            }, sizes
        sizes, count = received(kind, 26, (devices,), P(None, "x"))
        assert sizes == {
            "all-to-all": 2 * own_bags,
            "all-gather": all_ids,
            "all-reduce": all_ids,
        }, sizes
        assert count == received(kind, 2, (devices,), P(None, "x"))[1] == 4
    print(json.dumps(sum(sizes.values()) / own_bags))


@pytest.mark.further
@pytest.mark.parametrize(("devices", "times_its_own_bags"), [(8, 2.5), (2, 2.125), (32, 4)])
def test_only_the_ids_and_a_number_for_each_grow_with_the_devices(devices, times_its_own_bags):
    code = "import test_column_tables as t; t.assert_the_manuals_formula()"
    result = run_python("-c", code, JAX_NUM_CPU_DEVICES=str(devices))
    assert json.loads(result.stdout) == times_its_own_bags


@pytest.mark.parametrize(
    ("mesh", "shape", "spec"),
    [
        ((8,), (10**6, 128), P(None, "x")),
        ((32,), (10**6, 128), P("x", None)),
        ((4, 16), (10**6, 128), P("x", "y")),
        ((16, 4), (10**6, 128), P("y", "x")),
        ((8,), (1001, 128), P(None, "x")),
        ((8,), (1001, 4), P(None, None)),
        ((8,), (10**6,), P("x")),
    ],
)
def test_the_proposed_sharding(mesh, shape, spec):
    mesh = jax.sharding.AbstractMesh(mesh, ("x", "y")[: len(mesh)])
    tables = {"a": jax.ShapeDtypeStruct(shape, F32), "b": jax.ShapeDtypeStruct((), F32)}
    proposed = jk.propose_shardings(tables, {"a": (4096, 16384), "b": None}, mesh)
    assert proposed == {"a": jax.NamedSharding(mesh, spec), "b": None}


def test_a_large_table_that_cannot_be_split_is_refused():
    mesh, table = jax.sharding.AbstractMesh((8,), ("x",)), jax.ShapeDtypeStruct((10**6 + 1, 4), F32)
    with pytest.raises(ValueError, match=r"jk.padded_rows\(1000001, 8\)"):
        jk.propose_shardings(table, (8, 8), mesh)
    with pytest.raises(TypeError, match="must hold pairs"):
        jk.propose_shardings(table, 8, mesh)
