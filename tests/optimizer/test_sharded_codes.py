"""Block-scaled state on shards of any width: each device has its share, and one device's bits."""

import flax.linen as nn
import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, Program, assert_close, assert_equal, normal, step_of, train
from jax import P
from jax.sharding import AxisType
from meshes import assert_same_sharding, mesh_of, placed

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
KINDS = {"Auto": AxisType.Auto, "Explicit": AxisType.Explicit}
# The mesh's shape, and the leaf's shape and spec.
LAYOUTS = {
    "GPT-2's width": ((4,), (520, 768), P(None, "x")),
    "words that do not divide": ((4,), (24, 1000), P(None, "x")),
    "rows that do not divide": ((4,), (347, 776), P(None, "x")),
    "neither": ((4,), (7, 1004), P(None, "x")),
    "a vector": ((4,), (4128,), P("x")),
    "2-D": ((2, 2), (36, 200), P("x", "y")),
    "both on the columns": ((2, 2), (36, 200), P(None, ("y", "x"))),
    "stacked": ((2, 2), (3, 8, 2, 200), P(None, "x", None, "y")),
    "several devices in a word": ((4,), (400, 12), P(None, "x")),
    "words that divide elsewhere": ((4,), (8, 1020), P(None, "x")),
    "aligned": ((4,), (8, 1024), P(None, "x")),
    "codes that travel alone": ((4,), (8192, 1000), P(None, "x")),
}
MAKERS = {
    "ours": lambda **keywords: jk.adam(0.1, **keywords),
    "fused": lambda **keywords: jk.fuse(optax.adam(0.1), **keywords),
}


def compact(make, state_dtype, **keywords):
    return MAKERS[make](rounding="stochastic", state_dtype=state_dtype, **keywords)


def largest_gather(program):
    return max(program.sizes("all-gather"), default=0)


def bytes_on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


def on_a_mesh(tx, layout, kind):
    """The step's program, and the results of two steps there and on one device."""
    mesh_shape, shape, spec = LAYOUTS[layout]
    params, gradients = (
        {"w": normal([i, 0], shape, BF16), "b": normal([i, 1], 8, BF16)} for i in (0, 1)
    )
    want, mesh = train(tx, params, [gradients] * 2), mesh_of(mesh_shape, KINDS[kind])
    params, gradients = (placed(x, mesh, {"w": spec, "b": P()}) for x in (params, gradients))
    with jax.set_mesh(mesh):
        carry = params, tx.init(params)
        where = jax.tree.map(
            lambda x: x.sharding if x.ndim else jax.NamedSharding(mesh, P()), carry
        )
        carry = jax.device_put(carry, where)
        program = Program(jax.jit(step_of(tx), out_shardings=where), *carry, gradients)
        got = program.compiled(*program.compiled(*carry, gradients), gradients)
    return program, got, want


@pytest.mark.wide
@pytest.mark.parametrize(
    ("layout", "state_dtype", "make", "kind"),
    [
        (layout, state_dtype, make, kind)
        for number, layout in enumerate(LAYOUTS)
        for state_dtype, make, kind in (
            ("int4", *[("ours", "Auto"), ("fused", "Explicit")][number % 2]),
            ("int4", *[("ours", "Explicit"), ("fused", "Auto")][number % 2]),
            (["int8", "float16"][number // 2 % 2], "ours", list(KINDS)[number % 2]),
        )
    ],
)
def test_a_kernel_gives_the_bits_of_one_device(layout, state_dtype, make, kind):
    program, got, want = on_a_mesh(compact(make, state_dtype, backend="native"), layout, kind)
    assert_equal(got, want)
    # Codes that can be split neither by columns nor by rows are kept whole.
    if state_dtype != "int4" or layout not in ("rows that do not divide", "neither"):
        assert largest_gather(program) < got[0]["w"].size / 16
        codes = [x for x in jax.tree.leaves(got[1]) if x.ndim and x.dtype != jnp.float32]
        assert 4 * bytes_on_a_device(codes) == sum(x.nbytes for x in codes) > 0


@pytest.mark.wide
@pytest.mark.parametrize(
    "layout", ["words that do not divide", "neither", "GPT-2's width", "several devices in a word"]
)
def test_with_masters_a_guard_and_a_scaling_on_each_back_end(layout, backend):
    inner = optax.chain(
        compact("ours", "int4", master_weights=True, backend=backend), optax.scale(0.5)
    )
    _, got, want = on_a_mesh(jk.MultiSteps(inner, 2), layout, "Auto")
    assert_equal(got, want)


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["words that do not divide", "rows that do not divide"])
@pytest.mark.parametrize(
    "inner",
    [optax.lamb(0.1), optax.chain(optax.adaptive_grad_clip(1.0), optax.adam(0.1))],
    ids=["sums", "in XLA"],
)
def test_a_fused_step_with_more_than_one_pass(inner, layout, kind):
    state_dtype = "int4" if layout == "words that do not divide" else "int8"
    tx = jk.fuse(inner, master_weights=True, state_dtype=state_dtype)
    program, got, want = on_a_mesh(tx, layout, kind)
    assert largest_gather(program) < got[0]["w"].size / 16
    # The sums are taken in another order, which now and then picks the neighbouring code.
    got, want = (jk.master_params(*jax.device_get(x)[::-1])["w"] for x in (got, want))
    assert np.mean(np.abs(got - want) > 1e-5) < 1e-3


@pytest.mark.costly
@pytest.mark.parametrize("kind", KINDS)
def test_logged_norms_and_updates(kind):
    tx, params, mesh = (
        jk.adam(0.1, state_dtype="int8"),
        normal(0, (24, 200)),
        mesh_of(kind=KINDS[kind]),
    )

    @jax.jit
    def step(params, state):
        updates, _ = tx.update(params, state, params)
        return updates, jk.global_norm(updates), jk.global_norm(params + updates)

    want = step(params, tx.init(params))
    with jax.set_mesh(mesh):
        assert_close(step(params := placed(params, mesh, P(None, "x")), tx.init(params)), want)


@pytest.mark.parametrize("kind", KINDS)
def test_scales_that_the_user_keeps_whole_stay_so(kind):
    tx, mesh = compact("ours", "int8", backend="native"), mesh_of(kind=KINDS[kind])
    params = normal(0, (8, 768), BF16)
    want = train(tx, params, [params])
    specs = jax.tree.map(lambda x: P(None, "x") if x.shape == params.shape else P(), want)
    where = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, where[0])
        state = jax.jit(tx.init, out_shardings=where[1])(params)
        got = jax.jit(step_of(tx), out_shardings=where if kind == "Auto" else None)(
            params, state, params
        )
    assert_equal(got, want)
    assert_same_sharding(got[1], state)


def from_linen(tx, shape, mesh, rules=(("embed", None), ("mlp", "x"))):
    """With logical names, which only the user's rules relate to the mesh."""

    def init():
        params = {"w": nn.Partitioned(jnp.ones(shape, BF16), ("embed", "mlp"))}
        return params, tx.init(params)

    with nn.logical_axis_rules(rules):
        where = nn.logical_to_mesh_sharding(
            nn.get_partition_spec(jax.eval_shape(init)), mesh, rules
        )
        return jax.jit(init, out_shardings=where)(), where


def from_nnx(tx, shape, mesh):
    from flax import nnx

    def init():
        model = nnx.Dict(w=nnx.Param(jnp.ones(shape, BF16), out_sharding=(None, "x")))
        return nnx.state(model), nnx.Optimizer(model, tx, wrt=nnx.Param).opt_state

    with jax.set_mesh(mesh):
        where = nnx.get_named_sharding(jax.eval_shape(init), mesh)
        carry = nnx.as_pure(jax.jit(init, out_shardings=where)())
    return carry, jax.tree.map(lambda x: x.sharding, carry)


@pytest.mark.wide
@pytest.mark.parametrize("width", [4096, 1000, 768])
@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_a_state_from_axis_names(framework, make, width):
    tx, mesh = compact(make, "int4", backend="native"), mesh_of(kind=AxisType.Auto)
    carry, where = (from_linen if framework == "linen" else from_nnx)(tx, (64, width), mesh)
    codes = [x for x in jax.tree.leaves(carry[1]) if x.ndim and x.dtype != jnp.float32]
    assert bytes_on_a_device(codes) == 64 * width / 4
    # The scales of a `FusedState` have no names, and so are whole on each device.
    assert make == "fused" or bytes_on_a_device(carry[1]) < 1.1 * 64 * width / 4
    step = jax.jit(step_of(tx), out_shardings=where)
    assert largest_gather(Program(step, *carry, carry[0])) < 64 * width / 16


@pytest.mark.parametrize("width", [1000, 768])
@pytest.mark.parametrize(
    ("rules", "parts"),
    [
        ([("embed", "y"), ("mlp", "y")], 2),
        ([("mlp", "y"), ("embed", "y")], 2),
        ([("embed", "x"), ("mlp", "x"), ("mlp", "y")], 4),
        ([("mlp", "y")], 2),
    ],
)
def test_rules_that_fall_back_or_leave_a_name_out(rules, parts, width):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        (_, state), _ = from_linen(compact("ours", "int4"), (64, width), mesh, rules)
    assert bytes_on_a_device(state[0].mu) == 64 * width / 2 / parts


def test_codes_that_no_name_can_split_warn():
    params = nn.Partitioned(jnp.ones((64, 1000), BF16), ("embed", "mlp"))
    with pytest.warns(UserWarning, match="each device may hold all their columns"):
        assert compact("ours", "int4").init(params)[0].mu.names == ("embed", None)


class TestOnEightH100s:
    pytestmark = h100.MARKS

    @pytest.mark.parametrize(
        ("make", "state_dtype", "width", "leaves"),
        [
            ("ours", "int8", 768, 2),
            ("fused", "float16", 768, 2),
            *(("ours", "int4", 1000, leaves) for leaves in (1, 2, 6)),
        ],
    )
    def test_a_train_step(self, make, state_dtype, width, leaves):
        mesh, rows = jax.sharding.Mesh(np.array(h100.devices(8)), "x"), 32768

        def compiled(tx, dtype):
            def step(params, state, x):
                def loss(params):
                    return sum(jnp.mean(jnp.tanh(x @ w), dtype=jnp.float32) for w in params)

                return step_of(tx)(params, state, jax.grad(loss)(params))

            def split(x):
                spec = P() if x.ndim < 2 else P("x") if x.shape[-1] % 8 else P(None, "x")
                return x.update(sharding=jax.NamedSharding(mesh, spec))

            params = [jax.ShapeDtypeStruct((rows, width), dtype)] * leaves
            carry = jax.tree.map(split, (params, jax.eval_shape(tx.init, params)))
            x = jax.ShapeDtypeStruct((8, rows), dtype, sharding=jax.NamedSharding(mesh, P()))
            where = jax.tree.map(lambda x: x.sharding, carry)
            jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=where)
            return h100.GpuProgram(jitted.lower(*carry, x))

        got, want = (
            compiled(compact(make, state_dtype), BF16),
            compiled(optax.adam(0.1), jnp.float32),
        )
        assert largest_gather(got) == 0
        assert bool(got.calls("dense_step")) == (make == "ours")
        assert got.temporary_bytes <= want.temporary_bytes
