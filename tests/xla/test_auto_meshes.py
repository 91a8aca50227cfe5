"""With only the constructor swapped, the kernels run in place on an Auto mesh, and under `pmap`."""

import equinox as eqx
import h100
import jax
import jax.numpy as jnp
import optax
import pytest
import setups
from flax.training.train_state import TrainState
from helpers import MODES, Program, assert_close, assert_equal, normal, ours, step_of, train
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, assert_same_sharding, mesh_of, placed
from setups import NESTINGS, WIDTH, clipped, train_step

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
CASES = [(layout, "plain", True) for layout in ("2-D", "replicated", "FSDP", "ZeRO-1")] + [
    ("2-D", "scan", False),
    ("ZeRO-1", "inner jit", False),
    ("FSDP", "scan", True),
]


def both(layout, nesting, by_arguments, devices, compile_it, kind=AxisType.Auto):
    for tx in (clipped(jk), clipped(optax)):
        args = setups.arguments(tx)
        where = setups.shardings(layout, args, devices, kind)
        step = NESTINGS[nesting](train_step(tx))
        yield compile_it(setups.lowered(step, args, where, by_arguments)), args, where


def assert_no_dearer(got, want):
    assert len(got.calls("dense_step")) == 1
    assert got.calls("global_norm")
    assert got.count(COLLECTIVES) <= want.count(COLLECTIVES)
    assert sum(n for n in got.sizes(COLLECTIVES) if n > 2) <= sum(want.sizes(COLLECTIVES))
    assert len(got.copies(WIDTH)) <= len(want.copies(WIDTH))
    # The step's scalars are an array, and a CPU pads each.
    assert got.temporary_bytes <= want.temporary_bytes + 2048


@pytest.mark.wide
@pytest.mark.parametrize(("layout", "nesting", "by_arguments"), CASES)
def test_a_train_step(layout, nesting, by_arguments):
    runs = list(both(layout, nesting, by_arguments, jax.devices("cpu"), Program))
    assert_no_dearer(runs[0][0], runs[1][0])
    assert_close(*(program.compiled(*jax.device_put(args, where)) for program, args, where in runs))


def test_zero_1_on_an_explicit_mesh():
    runs = list(both("ZeRO-1", "plain", True, jax.devices("cpu"), Program, AxisType.Explicit))
    assert_no_dearer(runs[0][0], runs[1][0])
    assert_close(*(program.compiled(*jax.device_put(args, where)) for program, args, where in runs))


@pytest.mark.parametrize("of_gradient", [P(), P(None, "x")])
def test_the_state_keeps_its_explicit_sharding(of_gradient):
    tx, params, mesh = jk.adam(0.1), normal(0, (8, 8)), mesh_of(kind=AxisType.Explicit)
    want = train(tx, params, [params])
    with jax.set_mesh(mesh):
        state, gradient = tx.init(placed(params, mesh, P("x"))), placed(params, mesh, of_gradient)
        _, new = jax.jit(tx.update)(gradient, state)
    assert_same_sharding(new, state)
    assert_equal(new, want[1])


class TestOnH100s:
    pytestmark = h100.MARKS

    @pytest.mark.parametrize(("layout", "nesting", "by_arguments"), CASES)
    def test_a_train_step(self, layout, nesting, by_arguments):
        runs = both(layout, nesting, by_arguments, h100.devices(4), h100.GpuProgram)
        (got, *_), (want, *_) = runs
        assert_no_dearer(got, want)
        assert got.copies(WIDTH**2 // 4) == []

    @pytest.mark.parametrize("layout", ["2-D", "ZeRO-1"])
    def test_three_layers_placed_by_in_shardings(self, layout):
        def loss(layers, x):
            for layer in layers:
                x = jnp.tanh(x @ layer["w1"] + layer["b1"])
            return jnp.mean(x**2)

        def program(tx):
            layers = [{name: setups.network()[name] for name in ("w1", "b1")}] * 3
            args = layers, tx.init(layers), normal(9, (setups.BATCH, WIDTH))

            def step(layers, state, x):
                return step_of(tx)(layers, state, jax.grad(loss)(layers, x))

            where = setups.shardings(layout, args, h100.devices(4))
            return h100.GpuProgram(setups.lowered(step, args, where, by_arguments=False))

        got = program(clipped(jk))
        assert_no_dearer(got, program(clipped(optax)))
        assert got.copies(WIDTH**2 // 4) == []

    def test_zero_1_on_an_explicit_mesh(self):
        runs = both("ZeRO-1", "plain", True, h100.devices(4), h100.GpuProgram, AxisType.Explicit)
        assert_no_dearer(*(program for program, *_ in runs))


@pytest.mark.wide
@pytest.mark.parametrize("layout", ["2-D", "ZeRO-1"])
@pytest.mark.parametrize("mode", ["int8", *(mode for mode in MODES if mode != "int8")])
def test_every_precision_gives_the_bits_of_one_device(mode, layout):
    dtype, keywords = MODES[mode]
    tx = jk.MultiSteps(jk.apply_if_finite(ours("adamw", **keywords), 3), 1)
    params = setups.network(dtype)
    want = train(tx, params, [params])
    where = setups.shardings(layout, (params, tx.init(params)), jax.devices("cpu"))
    params, state = jax.device_put((params, tx.init(params)), where)
    assert_equal(train(tx, params, [params], state), want)


def test_a_leaf_whose_blocks_are_split_runs_a_kernel_beside_the_others():
    tx, mesh = jk.adam(0.1, state_dtype="int8"), mesh_of(kind=AxisType.Auto)
    params = placed(
        {"a": normal(0, (64, 128)), "b": normal(1, (64, 128))},
        mesh,
        {"a": P("x"), "b": P(None, "x")},
    )
    step, args = jax.jit(step_of(tx), donate_argnums=(0, 1)), (params, tx.init(params), params)
    report = jk.explain(step, *args)
    assert report, report
    assert [(g.leaves, g.backend) for g in report.groups] == [(("a", "b"), jax.default_backend())]
    want = train(tx, jax.device_get(params), [jax.device_get(params)])[0]
    assert_close(jax.jit(step_of(tx))(*args)[0], want)


@pytest.mark.wide
@pytest.mark.parametrize("spec", [P("x"), P()])
@pytest.mark.parametrize("stock", [False, True], ids=["embedding_bag", "indexing"])
def test_a_table(spec, stock):
    tx = optax.chain(jk.clip_by_global_norm(1.0), jk.rowwise_adagrad(0.1, backend="native"))

    def step(table, state, ids):
        bags = (lambda t: t[ids].sum(1)) if stock else lambda t: jk.embedding_bag(t, ids)
        return step_of(tx)(
            table, state, jk.value_and_grad(lambda t: (bags(t) ** 2).sum())(table)[1]
        )

    table, ids, mesh = (
        normal(0, (4000, 8)),
        jnp.arange(24).reshape(8, 3) * 151 % 999,
        mesh_of(kind=AxisType.Auto),
    )
    want = jax.jit(step)(table, tx.init(table), ids)
    table, ids = placed(table, mesh, spec), placed(ids, mesh, P("x"))
    program = Program(jax.jit(step, donate_argnums=(0, 1)), table, tx.init(table), ids)
    assert max(program.sizes(COLLECTIVES)) < 1000
    assert program.copies(1000) == []
    assert_close(program.compiled(table, tx.init(table), ids), want)


def linen(params, tx, x):
    def step(state):
        return state.apply_gradients(grads=jax.grad(setups.loss)(state.params, x))

    return jax.jit(step, donate_argnums=0), TrainState.create(apply_fn=None, params=params, tx=tx)


def with_nnx(params, tx, x):
    from flax import nnx  # Only here: see the fixture in conftest.py.

    def step(model, optimizer):
        def loss(model):
            return setups.loss({name: model[name][...] for name in params}, x)

        optimizer.update(model, nnx.grad(loss)(model))

    model = nnx.Dict({name: nnx.Param(own) for name, own in params.items()})
    return nnx.jit(step, donate_argnums=(0, 1)), model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def equinox(params, tx, x):
    def step(params, state):
        return step_of(tx, eqx.apply_updates)(
            params, state, eqx.filter_grad(setups.loss)(params, x)
        )

    return eqx.filter_jit(step, donate="all"), params, tx.init(params)


@pytest.mark.parametrize(
    "framework", [linen, pytest.param(with_nnx, marks=pytest.mark.nnx), equinox]
)
def test_each_framework(framework):
    params, _, x = args = setups.arguments(clipped(jk))
    params = jax.device_put(params, setups.shardings("FSDP", args, jax.devices("cpu"))[0])
    report = jk.explain(*framework(params, clipped(jk, backend="native"), x))
    assert report, report
    assert all(group.in_place for group in report.groups)


@pytest.mark.wide
@pytest.mark.parametrize("nesting", NESTINGS)
def test_pmap(nesting):
    def mapped(library):
        tx = clipped(library)

        def step(params, state, x):
            return step_of(tx)(params, state, jax.lax.pmean(jax.grad(setups.loss)(params, x), "x"))

        params, state, x = setups.arguments(tx)
        stacked = jax.tree.map(lambda own: jnp.stack([own] * 4), (params, state))
        step = jax.pmap(NESTINGS[nesting](step), "x", donate_argnums=(0, 1), backend="cpu")
        return step, *stacked, x.reshape(4, 2, WIDTH)

    got, want = mapped(jk), mapped(optax)
    report = jk.explain(*got)
    assert report, report
    assert all(group.in_place for group in report.groups)
    program = Program(*got)
    assert len(program.calls("dense_step")) == 1
    assert program.copies(WIDTH) == []
    assert_close(got[0](*got[1:]), want[0](*want[1:]))


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_step_can_be_exported(backend):
    tx = clipped(jk, backend=backend)
    args = setups.arguments(tx)
    args = jax.device_put(args, setups.shardings("2-D", args, jax.devices("cpu")))
    step = jax.jit(train_step(tx))
    exported = jax.export.export(step, platforms=["cpu"], disabled_checks=jk.export_checks())(*args)
    assert_close(jax.jit(exported.call)(*args)[0], step(*args)[0])
