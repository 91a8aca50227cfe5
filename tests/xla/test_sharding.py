"""Dense leaves on several devices keep their sharding, and are never gathered."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import (
    BF16,
    MODES,
    Program,
    assert_close,
    assert_equal,
    assert_within_last_place,
    normal,
    ours,
    step_of,
    theirs,
    train,
)
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, assert_same_sharding, mesh_of, placed

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive

SPECS = {"rows": P("x"), "columns": P(None, "x"), "replicated": P()}
GRID_SPECS = {"rows": P(("y", "x")), "columns": P("x", "y"), "replicated": P("y")}
LAYOUTS = [((4,), SPECS), ((2, 2), GRID_SPECS)]


@pytest.fixture(autouse=True)
def _on_a_cpu():
    """The meshes are of CPUs, so the steps that they are compared with must be too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def leaves(seed, dtype=jnp.float32):
    shapes = {"rows": (64, 80), "columns": (8, 512), "replicated": (16,)}
    return {name: normal([seed, i], shape, dtype) for i, (name, shape) in enumerate(shapes.items())}


def clipped(library, **keywords):
    return optax.chain(
        library.clip_by_global_norm(1.0, **keywords), library.adamw(0.01, **keywords)
    )


def donated(tx, params, state=None):
    state = tx.init(params) if state is None else state
    return Program(jax.jit(step_of(tx), donate_argnums=(0, 1)), params, state, params)


@pytest.mark.wide
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("shape", "specs", "transform"),
    [((2, 2), GRID_SPECS, jax.jit), ((4,), SPECS, jax.jit), ((4,), SPECS, lambda step: step)],
    ids=["grid", "line", "eager"],
)
def test_sharded_leaves_train_as_on_one_device(kind, shape, specs, transform):
    tx = jk.apply_if_finite(jk.MultiSteps(clipped(jk), 2), 3)
    gradients = [leaves(1), leaves(2), leaves(3)]
    gradients[1]["rows"] = gradients[1]["rows"].at[-1, -1].set(jnp.inf)
    want = train(tx, leaves(0), gradients)
    with jax.set_mesh(mesh := mesh_of(shape, kind)):
        params, *gradients = (placed(x, mesh, specs) for x in (leaves(0), *gradients))
        got = train(tx, params, gradients, transform=transform)
        assert_close(got, want)
        assert_same_sharding(got, (params, tx.init(params)))


def test_the_mesh_need_not_be_set():
    tx, mesh = clipped(jk, backend="native"), mesh_of()
    got = train(tx, placed(leaves(0), mesh, SPECS), [placed(leaves(1), mesh, SPECS)])
    assert_close(got, train(tx, leaves(0), [leaves(1)]))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "specs"), [*LAYOUTS, ((4,), P()), ((1,), P()), ((4, 1), GRID_SPECS)]
)
@pytest.mark.parametrize(
    ("wrap", "sums"),
    [
        (lambda tx: ours("adamw"), 0),
        (lambda tx: tx, 1),
        (lambda tx: jk.apply_if_finite(tx, 3), 1),
        (lambda tx: jk.MultiSteps(jk.apply_if_finite(tx, 3), 4), 1),
    ],
    ids=["plain", "clip", "checked", "accumulated"],
)
def test_an_explicit_mesh_runs_the_kernels_in_place_with_one_scalar_sum(shape, specs, wrap, sums):
    with jax.set_mesh(mesh := mesh_of(shape)):
        program = donated(wrap(clipped(jk, backend="native")), placed(leaves(0), mesh, specs))
    assert len(program.calls("dense_step")) == 1
    # The sum has two numbers: the squares, and the same shrunk in case those overflow.
    assert (
        program.sizes(COLLECTIVES) == program.sizes("all-reduce") == [1, 1] * sums * (specs != P())
    )
    assert program.copies(100) == []
    assert program.temporary_bytes < 2000


def zero_1(tx, params, mesh):
    return jax.tree.map(lambda x: placed(x, mesh, P("x") if x.ndim else P()), tx.init(params))


@pytest.mark.parametrize("sharded_state", [False, True], ids=["Auto", "ZeRO-1"])
def test_the_reference_costs_no_more_than_optax(sharded_state):
    with jax.set_mesh(mesh := mesh_of(kind=AxisType.Auto)):
        # XLA stores the norm's two arrays of squares only for a shard under 4096 elements.
        params = jax.tree.map(lambda x: jnp.tile(x, 4), leaves(0))
        params = placed(params, mesh, P() if sharded_state else SPECS)
        got, want = (
            donated(tx, params, zero_1(tx, params, mesh) if sharded_state else None)
            for tx in (clipped(jk, backend="reference"), clipped(optax))
        )
    assert got.count(COLLECTIVES) <= want.count(COLLECTIVES)
    assert sum(n for n in got.sizes(COLLECTIVES) if n > 1) <= sum(want.sizes(COLLECTIVES))
    assert got.temporary_bytes <= want.temporary_bytes


@pytest.mark.parametrize("of_gradients", [P(), P("x")], ids=["replicated", "as the state"])
def test_state_sharded_unlike_its_parameter_stays_so_on_an_explicit_mesh(of_gradients):
    def step(tx):
        def sharded_step(params, state, gradients):
            params, state = step_of(tx)(params, state, gradients)
            return jax.reshard(params, P()), state

        return jax.jit(sharded_step, donate_argnums=(0, 1))

    want = train(theirs("adamw"), leaves(0), [leaves(1)])
    with jax.set_mesh(mesh := mesh_of()):
        params, gradients = placed(leaves(0), mesh, P()), placed(leaves(1), mesh, of_gradients)
        state = zero_1(theirs("adamw"), params, mesh)
        got, limit = (
            Program(step(tx), params, state, gradients)
            for tx in (ours("adamw", "auto"), theirs("adamw"))
        )
        assert sum(got.sizes(COLLECTIVES)) <= sum(limit.sizes(COLLECTIVES))
        assert len(got.calls("dense_step")) == 1
        # A kernel cannot read a part of a replicated gradient where it lies: see docs/scaling.md.
        shard = sum(x.nbytes for x in gradients.values()) // mesh.size
        assert got.temporary_bytes <= limit.temporary_bytes + shard * (of_gradients == P())
        result = got.compiled(params, state, gradients)
        assert_same_sharding(result[1], zero_1(theirs("adamw"), result[0], mesh))
    assert_close(result, want)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("mode", "shape", "specs"),
    # Only the noise depends on the layout.
    [("int8", *LAYOUTS[0]), *((mode, *LAYOUTS[1]) for mode in MODES)],
)
def test_every_precision_gives_the_same_bits_on_any_mesh(mode, shape, specs, kernels):
    dtype, keywords = MODES[mode]
    tx, values = ours("adamw", **keywords), [leaves(seed, dtype) for seed in range(3)]
    want = train(tx, values[0], values[1:])
    with jax.set_mesh(mesh := mesh_of(shape)):
        params, *gradients = (placed(x, mesh, specs) for x in values)
        assert_equal(train(tx, params, gradients), want)
        assert donated(tx, params).sizes(COLLECTIVES) == []


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["int8", "stochastic", "float16"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_reference_draws_the_same_noise_on_any_mesh(mode, kind):
    dtype, keywords = MODES[mode]
    # These shards are 20 wide, so they split a block. The rule's arithmetic is exact.
    tx = jk.sgd(2.0**-4, 0.5, backend="reference", **keywords)
    params, gradient = (normal(seed, (64, 80), dtype) for seed in range(2))
    want = train(tx, params, [gradient])
    with jax.set_mesh(mesh := mesh_of(kind=kind)):
        params, gradient = placed((params, gradient), mesh, P(None, "x"))
        got = train(tx, params, [gradient])
    assert_equal(got[0], want[0])
    assert_within_last_place(got[1], want[1])


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    tx = ours("adamw", rounding="stochastic", state_dtype="int8")
    start, first, second = (leaves(seed, BF16) for seed in range(3))
    with ocp.StandardCheckpointer() as checkpointer:
        with jax.set_mesh(mesh := mesh_of()):
            saved = train(tx, placed(start, mesh, SPECS), [placed(first, mesh, SPECS)])
            checkpointer.save(tmp_path / "step", saved)
            checkpointer.wait_until_finished()
        with jax.set_mesh(mesh := mesh_of((2, 2))):
            params = placed(start, mesh, GRID_SPECS)
            params, state = checkpointer.restore(tmp_path / "step", (params, tx.init(params)))
            got = train(tx, params, [placed(second, mesh, GRID_SPECS)], state)
    assert_equal(got, train(tx, start, [first, second]))


def test_a_sharded_step_can_be_exported():
    with jax.set_mesh(mesh := mesh_of()):
        tx, params = clipped(jk), placed(leaves(0), mesh, SPECS)
        step = jax.jit(lambda params: step_of(tx)(params, tx.init(params), params)[0])
        assert_close(jax.export.export(step, platforms=["cpu"])(params).call(params), step(params))


def in_shard_map(tx, specs=SPECS, **options):
    @jax.shard_map(mesh=mesh_of(kind=AxisType.Auto), in_specs=specs, out_specs=specs, **options)
    def step(params, gradients):
        return step_of(tx)(params, tx.init(params), gradients)[0]

    return step


@pytest.mark.costly
@pytest.mark.parametrize("transform", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_inside_shard_map_the_kernel_runs_on_each_shard(transform):
    mesh = mesh_of(kind=AxisType.Auto)
    tx = optax.chain(jk.clip_by_global_norm(1.0, axis_name="x"), ours("momentum"))

    @jax.shard_map(mesh=mesh, in_specs=(SPECS, SPECS), out_specs=SPECS)
    def step(params, gradients):
        return step_of(tx)(params, tx.init(params), gradients)[0]

    got = transform(step)(placed(leaves(0), mesh, SPECS), placed(leaves(1), mesh, SPECS))
    whole = optax.chain(optax.clip_by_global_norm(1.0), theirs("momentum"))
    assert_close(got, train(whole, leaves(0), [leaves(1)])[0])


@pytest.mark.parametrize(("axis_name", "want"), [(None, [1, 0.5, 0.5, 0.5]), ("x", [1, 1, 1, 1])])
def test_inside_shard_map_the_check_is_local_unless_an_axis_is_named(axis_name, want):
    tx = jk.apply_if_finite(jk.sgd(0.5, 0.9, backend="native"), 3, axis_name=axis_name)
    got = jax.jit(in_shard_map(tx, P("x")))(jnp.ones(4), jnp.array([jnp.nan, 1, 1, 1]))
    np.testing.assert_array_equal(got, want)


def test_inside_shard_map_shards_get_their_own_noise_and_replicas_the_same():
    tx = jk.sgd(1.0, rounding="stochastic", backend="native")
    params, gradient = jnp.ones((4, 1000), BF16), jnp.full((4, 1000), -(2.0**-8), BF16)
    shards = jax.jit(in_shard_map(tx, P("x")))(params, gradient)
    assert len({row.tobytes() for row in np.asarray(shards)}) == 4
    replicas = jax.jit(in_shard_map(tx, P()))(params, gradient).addressable_shards
    assert len({np.asarray(replica.data).tobytes() for replica in replicas}) == 1


@pytest.mark.parametrize("mode", MODES)
def test_init_takes_shapes_alone(mode):
    dtype, keywords = MODES[mode]
    tx = jk.MultiSteps(ours("adamw", **keywords), 2)
    with jax.set_mesh(mesh := mesh_of()):
        params = placed(leaves(0, dtype), mesh, SPECS)
        got, want = tx.init(jax.eval_shape(lambda x: x, params)), tx.init(params)
    assert_equal(got, want)
    assert_same_sharding(got, want)


@pytest.mark.wide
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(jk.clip_by_shares(1.0), jk.adam(0.1)),
        optax.chain(jk.clip_by_global_norm(1.0), jk.adam(0.1)),
        jk.fuse(optax.lamb(0.1)),
    ],
    ids=["shares", "global clip", "fuse"],
)
def test_an_ensemble_that_is_split_over_an_explicit_mesh(tx):
    def member(params):
        def step(carry, _):
            return step_of(tx)(*carry, jax.tree.map(jnp.sin, carry[0])), None

        return jax.lax.scan(step, (params, tx.init(params)), length=2)[0][0]

    members, mesh = {"w": normal(0, (4, 16, 128)), "b": normal(1, (4, 128))}, mesh_of()
    want = jax.jit(jax.vmap(member))(members)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.vmap(member))(placed(members, mesh, P("x"))), want)


@pytest.mark.wide
@pytest.mark.parametrize("factory", [optax.lamb, optax.adam])
def test_fuse_inside_shard_map_keeps_a_replicated_leaf_replicated(factory):
    params = {"a": normal(0, 128), "split": normal(1, (16, 128)), "z": normal(2, 128)}
    specs, mesh = {"a": P(), "split": P("x"), "z": P()}, mesh_of()

    def stepped(tx):
        @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs)
        def step(params):
            return step_of(tx)(params, tx.init(params), jax.tree.map(jnp.sin, params))[0]

        return jax.jit(step)(placed(params, mesh, specs))

    assert_close(stepped(jk.fuse(factory(0.1))), stepped(factory(0.1)))


def test_a_state_can_be_made_while_steps_still_run():
    """This fills XLA's queue behind a collective, which deadlocks without `helpers.threads_for`."""
    tx, mesh = optax.chain(jk.clip_by_global_norm(1.0), ours("adamw")), mesh_of(kind=AxisType.Auto)
    step = jax.jit(step_of(tx))
    with jax.set_mesh(mesh):
        large, small = placed((normal(0, (2000, 1000)), [normal(1, 8)] * 20), mesh, P("x"))
        waited = queued = large, tx.init(large)
        for _ in range(100):
            waited = jax.block_until_ready(step(*waited, large))
        for _ in range(5):
            for _ in range(20):
                queued = step(*queued, large)
            tx.init(small)
    assert_equal(queued, waited)
