"""`embedding_bags`, and the step of many tables in one call."""

import flax.linen as nn
import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulation import emulated_cuda
from helpers import (
    BF16,
    F16,
    F32,
    MODES,
    SPARSE_RECIPES,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
)
from jax import P
from jax.experimental import checkify
from jax.sharding import AxisType
from meshes import COLLECTIVES, assert_same_sharding, mesh_of, placed

import jaxopt_kernels as jk
from jaxopt_kernels._tables import sorted_rows, sparse_step

BAGS = 8
SHAPES = {"a": (5000, 32), "b": (3, 6), "c": (40,), "d": (64, 2, 3), "e": (36, 130)}
SHARING = {"f": "a", "g": "b"}


def tables_of(dtypes=(F32,), shapes=SHAPES):
    return {k: normal(i, own, dtypes[i % len(dtypes)]) for i, (k, own) in enumerate(shapes.items())}


def batch_of(seed, table_of=SHARING, bags=None):
    """Padded and ragged features, some weighted, and one with a run longer than a segment."""
    rng, ids, lengths, weights = np.random.default_rng(seed), {}, {}, {}
    for i, name in enumerate([*SHAPES, *table_of]):
        rows, count = SHAPES[table_of.get(name, name)][0], (bags or {}).get(name, BAGS)
        ids[name] = rng.integers(-1, rows, (count, 150 if name == "b" else 1 + i), np.int32)
        if name in "adg":
            ids[name], lengths[name] = ids[name].ravel(), rng.integers(2 + i, size=count, dtype="i")
        if name in "cdf":
            weights[name] = rng.normal(size=ids[name].shape).astype("f")
    return {"ids": ids, "lengths": lengths, "weights": weights}


POOLING = {"b": "mean", "d": "mean", "f": "mean"}


def together(tables, batch, table_of=SHARING, **keywords):
    pooling = {name: own for name, own in POOLING.items() if name in batch["ids"]}
    return jk.embedding_bags(tables, **batch, pooling=pooling, table_of=table_of, **keywords)


def one_by_one(tables, batch, table_of=SHARING, **keywords):
    return {
        name: jk.embedding_bag(
            *(tables[table_of.get(name, name)], ids, batch["lengths"].get(name)),
            weights=batch["weights"].get(name),
            pooling=POOLING.get(name, "sum"),
            **keywords,
        )
        for name, ids in batch["ids"].items()
    }


def loss_of(lookup, **keywords):
    def loss(tables, batch):
        bags = lookup(tables, batch, **keywords)
        return sum((own * normal(9, own.shape) + own**2 / 4).sum() for own in bags.values())

    return loss


def training(tx, loss, differentiate=jax.value_and_grad):
    def step(tables, state, batch):
        return step_of(tx)(tables, state, differentiate(loss)(tables, batch)[1])

    return jax.jit(step, donate_argnums=(0, 1))


def trained(tx, step, tables, batches):
    carry = jax.tree.map(jnp.copy, tables), tx.init(tables)
    for batch in batches:
        carry = step(*carry, batch)
    return carry


@pytest.mark.costly
@pytest.mark.parametrize("dtypes", [(F32,), (BF16, F32, F16)], ids=["float32", "mixed"])
def test_the_bags_have_the_bits_of_single_calls(dtypes, backend):
    tables, batch = tables_of(dtypes), batch_of(0)
    want = jax.jit(lambda *own: one_by_one(*own, backend=backend))(tables, batch)
    assert_equal(jax.jit(lambda *own: together(*own, backend=backend))(tables, batch), want)
    side_by_side = np.hstack([np.float32(want[k]).reshape(BAGS, -1) for k in sorted(want)])
    assert_equal(together(tables, batch, backend=backend, concatenate=True), side_by_side)


@pytest.mark.further
def test_features_may_have_any_bags_and_none():
    tables, ids = tables_of(), np.arange(6, dtype=np.int32) % 3
    shapes = {"a": (2, 3), "b": (2, 1, 3), "c": (6,), "d": (0, 4), "e": (2, 0), "f": (0, 2)}
    batch = {
        "ids": {k: np.resize(ids, own) for k, own in shapes.items()},
        "lengths": {},
        "weights": {},
    }
    table_of = {"f": "a"}
    assert_equal(together(tables, batch, table_of), one_by_one(tables, batch, table_of))
    got, want = (
        jax.grad(loss_of(f, table_of=table_of))(tables, batch) for f in (together, one_by_one)
    )
    assert_close(got, want)


@pytest.mark.costly
def test_a_table_without_a_kernel_is_read_beside_the_others():
    tables, batch = tables_of((F32, jnp.complex64)), batch_of(0)
    assert_close(together(tables, batch), one_by_one(tables, batch))
    with pytest.raises(jk.NoKernelError, match="complex64"):
        together(tables, batch, backend="native")


@pytest.mark.costly
def test_derivatives_in_the_tables_and_the_weights():
    tables, batch = tables_of(), batch_of(0, bags={"f": 4, "e": 4})

    def derivatives(lookup):
        def loss(some, weights):
            return loss_of(lookup)(tables | some, batch | {"weights": weights})

        moving = {k: tables[k] for k in "abd"}, batch["weights"]
        return jax.grad(loss, (0, 1))(*moving), jax.jvp(loss, moving, moving)

    assert_close(
        *(jax.jit(derivatives, static_argnums=0)(f) for f in (together, one_by_one)), 1e-4, 1e-4
    )


def test_vmap_over_batches_and_over_tables(kernels):
    tables, batches = tables_of(), [batch_of(seed) for seed in range(2)]

    def stack(trees):
        return jax.tree.map(lambda *own: np.stack(own), *trees)

    want = stack([together(tables, batch) for batch in batches])
    assert_equal(jax.jit(jax.vmap(together, (None, 0)))(tables, stack(batches)), want)
    assert_equal(jax.jit(jax.vmap(together))(stack([tables] * 2), stack(batches)), want)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("recipe", "dtypes", "keywords"),
    [
        *((recipe, (F32, BF16), {}) for recipe in SPARSE_RECIPES),
        *(("lazy_adam", (dtype, F32), keywords) for dtype, keywords in MODES.values()),
    ],
)
def test_a_step_of_all_has_the_bits_of_a_step_of_each(recipe, dtypes, keywords, kernels):
    tables, batches = tables_of(dtypes), [batch_of(seed, {}) for seed in range(2)]
    tx = ours(recipe, **keywords)
    each = optax.partition(dict.fromkeys(tables, tx), {name: name for name in tables})
    got = trained(tx, training(tx, loss_of(together, table_of={})), tables, batches)[0]
    want = trained(each, training(each, loss_of(one_by_one, table_of={})), tables, batches)[0]
    assert_equal(got, want)


def wrapped(kind, backend):
    tx = optax.chain(jk.clip_by_global_norm(1.0, backend=backend), ours("rowwise", backend))
    if kind == "window":
        return jk.MultiSteps(tx, 2, sparse_rows=3000, backend=backend)
    return jk.apply_if_finite(tx, 3, backend=backend) if kind == "finite" else tx


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.parametrize("kind", ["finite", "window"])  # Both hold a clip.
@pytest.mark.parametrize("bags", [None, {"f": 4}], ids=["one batch", "two batches"])
def test_shared_tables_stay_sparse_under_jax_grad(kind, bags, backend):
    tables, batches = tables_of(), [batch_of(seed, bags=bags) for seed in range(4)]
    if kind == "finite":
        batches[1]["weights"]["f"][:] = np.inf
    tx, dense = wrapped(kind, backend), wrapped("clip" if kind == "window" else kind, "reference")
    dense = optax.MultiSteps(dense, 2) if kind == "window" else dense
    step = training(tx, loss_of(together, backend=backend))
    want = trained(dense, training(dense, loss_of(one_by_one)), tables, batches)[0]
    assert_close(trained(tx, step, tables, batches)[0], want, 1e-4, 1e-5)
    assert scatters(step, tables, tx, batches[0]) == []


def scatters(step, tables, tx, batch):
    """The equations that build a dense gradient, once dead code is gone."""
    jaxpr = step.trace(tables, tx.init(tables), batch).jaxpr.jaxpr
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [eqn for eqn in live.eqns if repr(eqn.params.get("operation")).startswith("Scatter")]


@pytest.mark.version_sensitive
def test_a_float16_overflow_in_any_table_skips_the_step():
    tables, tx = {k: jnp.zeros((4, 2), F16) for k in "ab"}, jk.apply_if_finite(ours("sgd"), 3)

    def loss(tables, scale):
        bags = jk.embedding_bags(tables, {"a": np.int32([[0], [1]]), "b": np.int32([[2], [2]])})
        return (bags["a"] * 60000).sum() + (bags["b"] * scale).sum()

    step = training(tx, loss)
    assert [trained(tx, step, tables, [F16(x)])[1].last_finite for x in (3e4, 4e4)] == [True, False]


def test_a_dense_optimizer_may_take_some_of_the_tables():
    parts = {"rows": ours("rowwise"), "dense": optax.adam(0.1)}
    tx = optax.partition(parts, {k: "rows" if k in "ae" else "dense" for k in SHAPES})
    got, want = (
        trained(tx, training(tx, loss_of(f), own), tables_of(), [batch_of(0)])
        for f, own in ((together, jax.value_and_grad), (one_by_one, jk.value_and_grad))
    )
    assert_close(got, want, 1e-4, 1e-5)


@pytest.mark.version_sensitive
def test_our_value_and_grad_joins_it_with_other_lookups():
    def twice(lookup):
        inner = jax.jit(jax.checkpoint(loss_of(lookup)))
        return lambda tables, batch: inner(tables, batch) + tables["a"][batch["ids"]["b"]].sum()

    tx = ours("lazy_adam")
    got, want = (
        trained(tx, training(tx, twice(f), jk.value_and_grad), tables_of(), [batch_of(0)])
        for f in (together, one_by_one)
    )
    assert_close(got, want, 1e-4, 1e-5)


def test_tables_past_the_limits_of_one_call_take_several(kernels, monkeypatch):
    def run():
        tx = wrapped("clip", "native")
        return trained(tx, training(tx, loss_of(together)), tables_of(), [batch_of(0)])

    want = run()
    monkeypatch.setattr(sparse_step, "TABLES_PER_CALL", 2)
    monkeypatch.setattr(sorted_rows, "LIMIT", 1300)
    assert_equal(run(), want)


def many(count, lookup="together", tx=None):
    """A clipped step on so many tables, and its arguments."""
    tables = {
        i: normal(
            i, (2048 if i % 2 else 12, 4 + i % 3), (F32, F32, BF16)[i % 3 * (lookup != "together")]
        )
        for i in range(count)
    }
    ids = {i: np.full((BAGS, 1 + i % 2), i % 12, np.int32) for i in range(count)}
    ids |= {i: ids[i].ravel() for i in range(0, count, 4) if lookup == "together"}
    lengths = {i: np.ones(BAGS, np.int32) for i, own in ids.items() if own.ndim == 1}
    weights = {i: np.ones(ids[i].shape, "f") for i in range(0, count, 3)}

    def embed(table, ids):
        return nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids).sum(1)

    def loss(tables, batch):
        if lookup == "together":
            bags = jk.embedding_bags(tables, **batch, pooling="mean", concatenate=True)
        else:
            read = embed if lookup == "embed" else jk.embedding_bag
            bags = jnp.hstack([read(tables[i], batch["ids"][i]) for i in tables])
        return jnp.sin(bags).sum()

    tx = tx or wrapped("clip", "auto")
    step = training(tx, loss, jk.value_and_grad if lookup == "embed" else jax.value_and_grad)
    return step, tx, tables, {"ids": ids, "lengths": lengths, "weights": weights}


@pytest.mark.parametrize("lookup", ["together", "separate", "embed"])
@pytest.mark.version_sensitive
def test_one_call_sorts_all_tables_and_one_steps_them(lookup):
    step, tx, tables, batch = many(9, lookup)
    program = Program(step, tables, tx.init(tables), batch)
    sorts = program.calls("table_sort") + program.calls("table_join")
    assert len(sorts) == len(program.calls("table_norm")) == len(program.calls("table_step")) == 1
    assert len(program.calls("feature_sums")) == {"together": 1, "separate": 9, "embed": 0}[lookup]
    assert program.copies(at_least=2048) == []
    assert jk.explain(step, tables, tx.init(tables), batch)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["finite", "window"])
def test_concatenated_bags_take_their_gradient_where_it_lies(kind, backend):
    """The third table's columns begin at no multiple of its width."""
    shapes = {i: (7, width) for i, width in enumerate([4, 2, 4, 2, 4])}
    tables, ids = tables_of(shapes=shapes), np.int32([[1, 2], [2, -1], [6, 0]])
    tx = wrapped(kind, backend)

    def step(join):
        def loss(tables, ids):
            bags = [jk.embedding_bag(tables[i], ids, backend=backend) for i in (*tables, 0)]
            return (join(bags) * normal(0, (3, 20))).sum()

        return training(tx, loss, jk.value_and_grad)

    joins = (
        lambda x: jnp.hstack([*x[:3], jnp.hstack(x[3:])]),
        lambda x: jnp.vstack([y.T for y in x]).T,
    )
    assert_equal(*(trained(tx, step(join), tables, [ids, ids]) for join in joins))


@pytest.mark.version_sensitive
def test_the_gradient_of_concatenated_bags_is_not_copied():
    tables, tx = tables_of(shapes=dict.fromkeys(range(18), (7, 4))), ours("rowwise")

    def loss(tables, ids):
        return jnp.sin(jnp.hstack([jk.embedding_bag(own, ids) for own in tables.values()])).sum()

    lowered = training(tx, loss).lower(tables, tx.init(tables), np.int32([[1], [2]]))
    assert "stablehlo.slice" not in lowered.as_text()


@pytest.mark.emulated
@pytest.mark.further
def test_more_tables_than_one_launch_takes():
    def run():
        step, tx, tables, batch = many(260, tx=ours("rowwise"))
        return jax.tree.map(np.asarray, step(tables, tx.init(tables), batch))

    want = run()
    with emulated_cuda():
        assert_equal(run(), want)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_takes_a_fixed_number_of_collectives(kind):
    counts = []
    for count in (5, 13):
        step, tx, tables, batch = many(count, tx=wrapped("finite", "native"))
        want = trained(tx, step, tables, [batch])
        with jax.set_mesh(mesh := mesh_of((4,), kind)):
            tables = placed(tables, mesh, {i: P("x") if i % 2 else P() for i in tables})
            batch = placed(batch, mesh, P("x"))
            program = Program(step, tables, tx.init(tables), batch)
            got = trained(tx, step, tables, [batch])
        assert_same_sharding(got[0], tables)
        assert_close(got, want)
        assert program.copies(at_least=2048) == []
        assert max(program.sizes(COLLECTIVES)) <= BAGS * 6 * count
        counts.append(program.count(COLLECTIVES))
    assert counts[0] == counts[1] <= 6


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_mesh_with_a_table_split_by_columns_and_weights_that_learn(kind):
    tx = wrapped("clip", "auto")

    def step(tables, batch):
        def loss(tables, weights):
            return loss_of(together)(tables, batch | {"weights": weights})

        of_tables, of_weights = jax.grad(loss, (0, 1))(tables, batch["weights"])
        return step_of(tx)(tables, tx.init(tables), of_tables)[0], of_weights

    want = jax.jit(step)(tables_of(), batch_of(0))
    for of_e in (P("x"), P(None, "x")):
        with jax.set_mesh(mesh := mesh_of((2,), kind)):
            specs = {"a": P("x"), "b": P(), "c": P("x"), "d": P(), "e": of_e}
            got = jax.jit(step)(placed(tables_of(), mesh, specs), placed(batch_of(0), mesh, P("x")))
        assert_close(got, want, 1e-4, 1e-4)


@pytest.mark.version_sensitive
def test_inside_shard_map():
    tables, batch = tables_of(), batch_of(0)
    batch = {"ids": {k: batch["ids"][k] for k in "bce"}, "lengths": {}, "weights": {}}

    def plain(tables, batch):
        return jk.embedding_bags(tables, **batch)

    mapped = jax.shard_map(
        plain,
        mesh=mesh_of(kind=AxisType.Auto),
        in_specs=(P(), P("x")),
        out_specs=P("x"),
    )
    got, want = (jax.jit(jax.value_and_grad(loss_of(f)))(tables, batch) for f in (mapped, plain))
    assert_close(got, want, 1e-4, 1e-4)


def for_an_h100(test):
    for mark in h100.MARKS:
        test = mark(test)
    return test


@for_an_h100
def test_an_h100_takes_as_many_launches_for_200_tables_as_for_26():
    launches = []
    for count in (26, 200):
        step, tx, tables, batch = many(count)
        program = h100.compiled(step, tables, jax.eval_shape(tx.init, tables), batch)
        assert program.copies(at_least=2048) == []
        launches.append(program.launches)
    assert launches[1] <= launches[0] + 2 <= 18


@pytest.mark.version_sensitive
def test_checkify_finds_a_bad_id_in_any_feature():
    batch = batch_of(0)
    batch["ids"]["e"][3, 0] = 36
    error, _ = jax.jit(checkify.checkify(together))(tables_of(), batch)
    assert "id 36 is past the end of a table of 36 rows" in error.get()


ONE = np.int32([[1]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ids": {}}, "no features"),
        ({"ids": ONE}, "`ids` must be a dictionary"),
        ({"ids": {"z": ONE}}, "feature 'z' reads the table 'z', which is not in"),
        ({"ids": {"b": ONE * 3}}, "feature 'b'.*id 3 is past"),
        ({"ids": {"b": ONE / 2}}, "feature 'b'.*must be integers"),
        ({"lengths": {"z": ONE}}, "`lengths` has 'z', but `ids` has no such"),
        ({"table_of": {"z": "a"}}, "`table_of` has 'z'"),
        ({"weights": {"a": np.ones(2)}}, "feature 'a'.*`weights` must have the shape"),
        ({"pooling": "max"}, "pooling"),
        ({"ids": {"a": ONE, "b": ONE[0]}, "concatenate": True}, "need the same bags"),
    ],
)
def test_bad_input(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.embedding_bags(tables_of(), **{"ids": {"a": ONE}} | keywords)
