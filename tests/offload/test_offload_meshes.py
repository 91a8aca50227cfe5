"""On a mesh, each device moves only its own shard of an offloaded state."""

import functools
import itertools
import os

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import BF16, F32, MODES, Program, assert_close, assert_equal, normal, step_of
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES, mesh_of, placed
from offloading import BUDGET, in_memory
from orbax.checkpoint import v1

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ALL_MODES = MODES | {"float32": (F32, {})}

# A shard of "large" is past the budget. Those of "odd" end inside blocks, by columns.
SHAPES = {"large": (1100, 768), "odd": (64, 224), "stack": (4, 300, 512), "bias": (768,), "one": ()}
# The mesh's shape, the specs of the first three leaves, and whether the parameters are replicated.
LAYOUTS = {
    "2-D": ((2, 2), [P("x", "y"), P("y", "x"), P(None, "x", "y")], False),
    "replicated": ((2,), [P(), P(), P()], False),
    "by rows": ((4,), [P("x"), P("x"), P(None, "x")], False),
    "by columns": ((4,), [P(None, "x"), P(None, "x"), P(None, None, "x")], False),
    "ZeRO-1": ((4,), [P("x"), P(None, "x"), P("x")], True),
}


@functools.cache
def arrays(seed, dtype):
    shapes = enumerate(SHAPES.items())
    return {name: np.asarray(normal([seed, i], shape, dtype)) for i, (name, shape) in shapes}


class Run:
    def __init__(self, tx, layout, kind, dtype):
        shape, specs, is_zero = LAYOUTS[layout]
        self.mesh, self.dtype = mesh_of(shape, kind), dtype
        specs = dict(zip(SHAPES, [*specs, P(), P()], strict=True))
        self.specs = P() if is_zero else specs
        with jax.set_mesh(self.mesh):
            self.state = tx.init(placed(arrays(0, dtype), self.mesh, specs))
        self.params = self.batch(0)
        where = jax.tree.map(lambda x: x.sharding, self.params)
        self._step = jax.jit(step_of(tx), donate_argnums=(0, 1), out_shardings=(where, None))

    def batch(self, seed):
        batch = arrays(abs(seed), self.dtype)
        return placed(
            batch | {"one": batch["one"] * np.asarray(np.nan, self.dtype)} if seed < 0 else batch,
            self.mesh,
            self.specs,
        )

    def steps(self, *seeds):
        """A negative seed gives a gradient that is not finite."""
        with jax.set_mesh(self.mesh):
            self.program = Program(self._step, self.params, self.state, self.batch(1))
            for seed in seeds:
                self.params, self.state = self._step(self.params, self.state, self.batch(seed))
        return self


def adamw(backend="native", **keywords):
    return jk.adamw(0.01, backend=backend, **keywords)


def guarded(inner, offloaded=lambda tx: tx):
    return jk.apply_if_finite(optax.chain(jk.clip_by_global_norm(1.0), offloaded(inner)), 3)


def assert_same_run(tx, offloaded, layout, kind, dtype, folder, compare=assert_equal):
    got, want = (
        Run(x, layout, kind, dtype).steps(1, -2, 3) for x in (guarded(tx, offloaded), guarded(tx))
    )
    compare((got.params, in_memory(got.state, want.state, folder)), (want.params, want.state))
    assert got.program.count(COLLECTIVES) <= want.program.count(COLLECTIVES)
    return got


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize(
    ("mode", "layout", "kind"),
    [
        ("int8", "2-D", AUTO),
        ("int4", "by columns", EXPLICIT),
        ("float16", "ZeRO-1", AUTO),
        ("int8", "ZeRO-1", EXPLICIT),
        ("stochastic", "2-D", EXPLICIT),
        ("master", "by rows", AUTO),
        ("float16_master", "by columns", AUTO),
        ("truncated_master", "replicated", EXPLICIT),
        ("float32", "replicated", AUTO),
    ],
)
def test_offload_changes_no_bit_and_adds_no_collective(mode, layout, kind, offloaded, tmp_path):
    dtype, keywords = ALL_MODES[mode]
    got = assert_same_run(adamw(**keywords), offloaded, layout, kind, dtype, tmp_path)
    on_device = (x for x in jax.tree.leaves(got.state) if x.sharding.memory_kind == "device")
    assert sum(x.size for x in on_device) < 1100 * 768 / 50


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize(
    "kernels", [pytest.param("emulated CUDA", marks=pytest.mark.emulated)], indirect=True
)
@pytest.mark.parametrize(("mode", "layout"), [("int4", "by columns"), ("stochastic", "2-D")])
def test_a_gpus_pieces_change_no_bit(mode, layout, kernels, offloaded, tmp_path):
    dtype, keywords = MODES[mode]
    assert_same_run(adamw(**keywords), offloaded, layout, AUTO, dtype, tmp_path)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("inner", ["fuse", "reference"])
def test_fuse_and_the_reference(inner, offloaded, tmp_path):
    keywords = {"state_dtype": "float16"}
    # On disk, `fuse` takes no leaf of one element.
    fused = optax.masked(jk.fuse(optax.adam(0.01), **keywords), {x: x != "one" for x in SHAPES})
    tx = fused if inner == "fuse" else adamw(inner, **keywords)
    compare = (
        assert_equal if inner == "fuse" else functools.partial(assert_close, rtol=2e-3, atol=1e-4)
    )
    assert_same_run(tx, offloaded, "2-D", EXPLICIT, F32, tmp_path, compare)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("after", ["by rows", "one device", "in memory"])
def test_a_checkpoint_resumes_on_another_mesh(after, tmp_path):
    tx, path = adamw(master_weights=True, state_dtype="int4"), tmp_path / "my run" / "state.jk"
    first = Run(jk.offload(tx, tmp_path / "a", memory_budget=BUDGET), "by columns", AUTO, BF16)
    for seed in (1, 2):
        jk.save_offloaded(path, (first.steps(seed).params, first.state))
    assert len(os.listdir(f"{path}.parts")) == 1
    other = tx if after == "in memory" else jk.offload(tx, tmp_path / "b", memory_budget=BUDGET)
    if after == "one device":
        like = arrays(0, BF16), other.init(arrays(0, BF16))
        params, state = jax.jit(step_of(other))(*jk.restore_offloaded(path, like), arrays(3, BF16))
    else:
        second = Run(other, "by rows", EXPLICIT, BF16)
        second.params, second.state = jk.restore_offloaded(path, (second.params, second.state))
        params, state = second.steps(3).params, second.state
    assert_equal(
        jk.master_params(state, params), jk.master_params(first.steps(3).state, first.params)
    )


def small(tmp_path, kind=AUTO, **keywords):
    mesh, tx = mesh_of(kind=kind), adamw(**keywords)
    params = placed(
        {"w": normal(0, (64, 512), BF16), "b": normal(1, 8, BF16)},
        mesh,
        {"w": P(None, "x"), "b": P()},
    )
    return tx, jk.offload(tx, tmp_path / "scratch"), params, mesh


def test_a_whole_checkpoint_and_other_states_go_onto_a_mesh(tmp_path):
    tx, on_disk, params, _ = small(tmp_path, master_weights=True)
    weights = jax.tree.map(lambda x: x.astype(F32) * 1.001, params)
    params, state = jk.start_from(on_disk, weights, BF16)
    assert_equal(jk.master_params(state, params), weights)
    _, want = jax.jit(step_of(tx))(params, jk.convert_state(state, tx.init(params)), params)
    jk.save_offloaded(tmp_path / "whole.jk", want)
    assert_equal(jk.convert_state(jk.convert_state(want, state), want), want)
    assert_equal(jk.convert_state(jk.restore_offloaded(tmp_path / "whole.jk", state), want), want)
    jk.remove_offloaded(tmp_path / "scratch")
    assert os.listdir(tmp_path / "scratch") == []


def test_init_under_jit_needs_an_explicit_mesh(tmp_path):
    tx, on_disk, params, mesh = small(tmp_path / "explicit", EXPLICIT)
    with jax.set_mesh(mesh):
        got, want = (
            jax.jit(step_of(x))(params, jax.jit(x.init)(params), params) for x in (on_disk, tx)
        )
    assert_equal(got[0], want[0])
    _, on_disk, params, _ = small(tmp_path / "auto")
    with pytest.raises(
        ValueError, match=r"made for 1 device, but this step runs on 4.*outside `jit`"
    ):
        jax.jit(step_of(on_disk))(params, jax.jit(on_disk.init)(params), params)


def test_zero_1_on_disk_takes_a_split_gradient(tmp_path):
    tx, on_disk, split, mesh = small(tmp_path, EXPLICIT)
    with jax.set_mesh(mesh):
        got, want = (
            jax.jit(step_of(x))(placed(split, mesh, P()), x.init(split), split)[0]
            for x in (jk.MultiSteps(on_disk, 1), jk.MultiSteps(tx, 1))
        )
    assert_equal(got, want)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_window_on_disk_takes_a_gradient_of_none(kind, tmp_path):
    tx, on_disk, params, mesh = small(tmp_path, kind)
    with jax.set_mesh(mesh):
        got, want = (
            jax.jit(x.update)(params | {"b": None}, x.init(params), params)[0]
            for x in (jk.MultiSteps(on_disk, 1), jk.MultiSteps(tx, 1))
        )
    assert_equal(got, want)


def test_a_mesh_with_both_kinds_of_axes_is_refused(tmp_path):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AUTO, EXPLICIT))
    with pytest.raises(ValueError, match="all Auto or all Explicit"):
        jk.offload(adamw(), tmp_path).init(placed(normal(0, (4, 4)), mesh, P("x", "y")))


def test_a_device_whose_file_is_damaged_names_it_at_once(tmp_path, capfd):
    """If a collective followed, XLA would end the process before Python saw the error."""
    _, tx, params, _ = small(tmp_path)
    step = jax.jit(step_of(tx))
    _, state = jax.block_until_ready(step(params, tx.init(params), params))
    for path in (tmp_path / "scratch" / "4-shards" / "3").glob("state-*"):
        os.truncate(path, 100)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="4-shards/3"):
        jax.block_until_ready(step(params, state, params))
    assert "4-shards/3" in capfd.readouterr().err


def test_shards_of_different_steps_are_never_mixed(tmp_path):
    _, tx, params, _ = small(tmp_path)
    step, shard = jax.jit(step_of(tx)), tmp_path / "scratch" / "4-shards" / "2"
    _, state = jax.block_until_ready(step(params, tx.init(params), params))
    earlier = {path: path.read_bytes() for path in shard.glob("state-*")}
    _, state = jax.block_until_ready(step(params, state, params))
    jk.save_offloaded(tmp_path / "state.jk", state)
    for path, content in earlier.items():
        path.write_bytes(content)
    with pytest.raises(OSError, match="out of date"):
        jk.save_offloaded(tmp_path / "state.jk", state)
    assert len(os.listdir(tmp_path / "state.jk.parts")) == 1
    assert jk.restore_offloaded(tmp_path / "state.jk", state).resident[0].count == 2


@pytest.mark.parametrize("damage", ["a flipped bit", "a missing part", "only a part"])
def test_a_damaged_checkpoint_is_refused(damage, tmp_path):
    _, tx, params, _ = small(tmp_path)
    jk.save_offloaded(path := tmp_path / "state.jk", state := tx.init(params))
    (part,) = (tmp_path / "state.jk.parts").iterdir()
    content = bytearray(part.read_bytes())
    content[5000] ^= 1
    part.unlink() if damage == "a missing part" else part.write_bytes(content)
    message = {"a flipped bit": "is corrupted", "a missing part": part.name}.get(damage, damage)
    with pytest.raises(OSError, match=message):
        jk.restore_offloaded(part if damage == "only a part" else path, state)


@pytest.mark.costly
def test_codes_that_share_a_word_stay_on_the_devices(tmp_path):
    tx, params = (
        adamw(state_dtype="int4"),
        placed([normal(0, (64, 200)), normal(1, (64, 256))], mesh_of(), P(None, "x")),
    )
    with pytest.warns(UserWarning, match=r"stay on the devices.*\(64, 200\)"):
        state = (on_disk := jk.offload(tx, tmp_path)).init(params)
    got, want = (
        jax.jit(step_of(x))(params, s, params) for x, s in ((on_disk, state), (tx, tx.init(params)))
    )
    assert_equal(
        (got[0], jk.convert_state(got[1], want[1])), (want[0], jk.convert_state(want[1], want[1]))
    )


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("is_on_a_mesh", [False, True])
def test_orbax_refuses_a_handle(is_on_a_mesh, tmp_path):
    _, tx, params, _ = small(tmp_path)
    state = tx.init(params if is_on_a_mesh else jax.device_get(params))
    with ocp.StandardCheckpointer() as checkpointer:
        forms = state, jax.device_get(state), jax.tree.leaves(state)
        for i, (save, saved) in enumerate(itertools.product((checkpointer.save, v1.save), forms)):
            with pytest.raises(ValueError, match=r"state\.\S+ is the handle.* jk.save_offloaded"):
                save(tmp_path / str(i), {"params": params, "state": saved})
            assert not (tmp_path / str(i)).exists()
        checkpointer.save(
            tmp_path / "params", {"params": params, "handle": jax.numpy.zeros(9, "uint32")}
        )
    assert (tmp_path / "params").exists()
