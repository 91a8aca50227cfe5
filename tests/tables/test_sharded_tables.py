"""Tables on several devices, with a data-parallel batch, exchange only ids and rows."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    F16,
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

ROWS, WIDTH, BAGS, SLOTS = 8000, 8, 16, 3
TABLE_SPECS = pytest.mark.parametrize("spec", [P("x"), P()], ids=["by rows", "replicated"])


def batch(seed):
    ids = np.random.default_rng(seed).integers(-1, 20, (BAGS, SLOTS), np.int32)
    return jnp.asarray(np.where(ids < 0, -1, ids * (ROWS - 1) // 19))


def bags(table, ids):
    return jk.embedding_bag(table, ids, pooling="mean")


def weighted_twice(table, ids):
    weights = jk.embedding_lookup(table, ids).mean(-1)
    return jk.embedding_bag(table, ids, weights=weights)


def ragged(table, ids):
    return jk.embedding_bag(table, ids.ravel(), jnp.minimum(abs(ids[:, 0]), SLOTS))


def mapped(table, ids):
    return jax.vmap(jk.embedding_lookup, (None, 0))(table, ids).sum(1)


def training(tx, lookup=bags):
    def loss(params, ids):
        return jnp.mean(jnp.sin(lookup(params["table"], ids) @ params["head"]))

    def step(params, state, ids):
        return step_of(tx)(params, state, jk.value_and_grad(loss)(params, ids)[1])

    return jax.jit(step, donate_argnums=(0, 1))


def optimizer(backend):
    parts = {"table": ours("rowwise", backend), "head": ours("adamw", backend)}
    partition = optax.partition(parts, {name: name for name in parts})
    return optax.chain(jk.clip_by_global_norm(0.1, backend=backend), partition)


def start():
    return {"table": normal(0, (ROWS, WIDTH)), "head": normal(1, WIDTH)}


def run(tx, lookup, place=lambda x, spec: x, spec=None):
    params = place(start(), {"table": spec, "head": P()})
    carry, step = (params, tx.init(params)), training(tx, lookup)
    program = Program(step, *carry, place(batch(0), P("x")))
    for seed in range(4):
        carry = step(*carry, place(batch(seed), P("x")))
    return carry, program


def assert_trains_on_a_mesh(tx, lookup, spec, kind=AxisType.Explicit, devices=4):
    want, _ = run(tx, lookup)
    with jax.set_mesh(mesh := mesh_of((devices,), kind)):
        got, program = run(tx, lookup, lambda x, spec: placed(x, mesh, spec), spec)
        assert_same_sharding(got[0], placed(start(), mesh, {"table": spec, "head": P()}))
    assert_close(got, want)
    assert max(program.sizes(COLLECTIVES), default=0) <= 4 * BAGS * SLOTS * WIDTH
    return program


@pytest.mark.wide
@pytest.mark.parametrize(
    ("lookup", "spec"),
    [
        *itertools.product((bags, weighted_twice, ragged), (P("x"), P())),
        (mapped, P()),  # JAX refuses to map over the mesh axis that an unmapped array is split on.
    ],
)
def test_a_data_parallel_model_runs_the_kernels_in_place(spec, lookup):
    program = assert_trains_on_a_mesh(optimizer("native"), lookup, spec)
    assert len(program.calls("table_step")) == 1
    assert max(program.sizes("copy|fusion|broadcast")) < ROWS // 4


def test_a_mesh_may_have_one_device():
    program = assert_trains_on_a_mesh(optimizer("native"), weighted_twice, P("x"), devices=1)
    assert max(program.sizes("copy|fusion|broadcast")) < ROWS


@TABLE_SPECS
def test_an_auto_mesh_sends_nothing_table_sized(spec):
    assert_trains_on_a_mesh(optimizer("auto"), bags, spec, AxisType.Auto)


@TABLE_SPECS
def test_rows_accumulate_on_a_mesh(spec):
    capacity = {"table": 2 * BAGS * SLOTS, "head": None}
    tx = jk.MultiSteps(jk.apply_if_finite(optimizer("native"), 3), 2, sparse_rows=capacity)
    program = assert_trains_on_a_mesh(tx, bags, spec)
    assert max(program.sizes("copy|fusion|broadcast")) < ROWS // 4


def test_a_stock_lookup_in_a_replicated_table_stays_sparse():
    def stock(table, ids):
        return table.at[ids].get(out_sharding=P(*jax.typeof(ids).sharding.spec)).sum(1)

    def embed(table, ids):
        return nn.Embed(ROWS, WIDTH).apply({"params": {"embedding": table}}, ids).sum(1)

    assert_trains_on_a_mesh(optimizer("auto"), embed, P(), AxisType.Auto)
    want, _ = run(optimizer("native"), embed)
    with jax.set_mesh(mesh := mesh_of()):
        got, program = run(optimizer("native"), stock, lambda x, spec: placed(x, mesh, spec), P())
    assert_close(got, want)
    assert max(program.sizes(COLLECTIVES)) <= BAGS * SLOTS * WIDTH


@pytest.mark.wide
@pytest.mark.parametrize(
    ("recipe", "dtype", "keywords"),
    [
        *((recipe, jnp.float32, {}) for recipe in SPARSE_RECIPES),
        ("rowwise", F16, {"rounding": "stochastic"}),
        ("lazy_adam", BF16, {"rounding": "stochastic", "state_dtype": "int8"}),
        ("every_row_adam", BF16, {"master_weights": True, "state_dtype": "float16"}),
    ],
)
def test_each_shard_steps_its_rows_to_the_same_bits(recipe, dtype, keywords, kernels):
    tx, table = ours(recipe, **keywords), normal(0, (jk.padded_rows(510, 4), 8), dtype)
    # The third shard gets no ids.
    batches = [(jnp.array([0, 509, 127, 128, 0, -1, 509, 400]), normal(s, (8, 8))) for s in (1, 2)]
    want = train_rows(tx, table, batches)
    with jax.set_mesh(mesh := mesh_of()):
        got = train_rows(tx, *placed((table, batches), mesh, P("x")))
    assert_equal(got, want)
    assert_equal(np.asarray(got[0])[256:384], np.asarray(table)[256:384])


def test_a_dense_gradient_of_a_sharded_table_is_not_gathered():
    tx, table, gradient = ours("rowwise", "auto"), normal(0, (16, 8)), normal(1, (16, 8))
    with pytest.warns(jk.DenseGradientWarning):
        want = jax.jit(step_of(tx))(table, tx.init(table), gradient)
    with jax.set_mesh(mesh := mesh_of()):
        table, gradient = placed((table, gradient), mesh, P("x"))
        with pytest.warns(jk.DenseGradientWarning):
            program = Program(jax.jit(step_of(tx)), table, tx.init(table), gradient)
    assert_equal(program.compiled(table, tx.init(table), gradient), want)
    assert program.sizes(COLLECTIVES) == []


def test_inside_shard_map_gathered_rows_step_a_replicated_table():
    tx, table = ours("rowwise"), normal(0, (16, 8))
    rows = jnp.array([0, 15, 0, 7]), normal(1, (4, 8))

    @jax.jit
    @jax.shard_map(mesh=mesh_of(kind=AxisType.Auto), in_specs=(P(), P("x")), out_specs=P())
    def step(table, rows):
        everyones = jax.lax.all_gather(rows, "x", tiled=True, to="invarying")
        return row_step_of(tx)(table, tx.init(table), everyones)[0]

    assert_equal(step(table, rows), train_rows(tx, table, [rows])[0])


def exchanged(devices, spec, lookup=jk.embedding_bag):
    """The elements that each kind of collective yields in the manual's step."""
    tx = ours("rowwise")

    def step(table, state, ids):
        gradient = jax.grad(lambda table: jnp.sin(lookup(table, ids)).sum())(table)
        return step_of(tx)(table, state, gradient)

    with jax.set_mesh(mesh := mesh_of((devices,))):
        table = placed(start()["table"], mesh, spec)
        program = Program(jax.jit(step), table, tx.init(table), placed(batch(0), mesh, P("x")))
    return {
        kind: sum(program.sizes(kind)) for kind in COLLECTIVES.split("|") if program.sizes(kind)
    }


def assert_the_manuals_formula(devices):
    gathered = {"all-gather": BAGS * SLOTS + BAGS * WIDTH}
    assert exchanged(devices, P()) == gathered
    assert exchanged(devices, P("x")) == gathered | {"all-reduce": BAGS * WIDTH}


@pytest.mark.parametrize("devices", [2, 4])
def test_the_bytes_exchanged(devices):
    assert_the_manuals_formula(devices)


def test_the_bytes_that_weights_and_a_mean_add():
    def added(spec, lookup):
        return sum(exchanged(4, spec, lookup).values()) - sum(exchanged(4, spec).values())

    def weighted(table, ids):
        return jk.embedding_bag(table, ids, weights=jnp.cos(ids))

    assert [added(P(), weighted), added(P("x"), weighted)] == [BAGS * SLOTS] * 2
    assert [added(P(), bags), added(P("x"), bags)] == [0, BAGS]


@pytest.mark.costly
def test_the_bytes_exchanged_on_8_devices():
    code = "import test_sharded_tables as t; t.assert_the_manuals_formula(8)"
    run_python("-c", code, JAX_NUM_CPU_DEVICES="8")
