"""A train step whose state is in host memory, as XLA compiles it for eight H100s."""

import math

import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import F32, MODES, step_of
from jax import P
from jax.sharding import AxisType
from meshes import COLLECTIVES

import jaxopt_kernels as jk

pytestmark = h100.MARKS
CARDS, BUDGET = 8, 2**22
SHAPES = [(16384, 3072), (3072, 6144), (6144, 768), (768, 768), (768,)]
# The mesh, how the state is split, and whether the parameters are replicated.
LAYOUTS = {
    "FSDP": ((8, 1), ("x", None), False),
    "2-D": ((2, 4), ("x", "y"), False),
    "ZeRO-1": ((8, 1), ("x", None), True),
    "replicated": ((8, 1), (None, None), True),
}


def compiled(tx, layout, kind, dtype, memory_kind):
    shape, spec, is_replicated = LAYOUTS[layout]
    explicit, mesh = (
        jax.sharding.AbstractMesh(shape, ("x", "y"), (x, x)) for x in (AxisType.Explicit, kind)
    )

    def shaped(shape, dtype, mesh, spec, memory_kind=None):
        sharding = jax.NamedSharding(mesh, P(*spec[: len(shape)]), memory_kind=memory_kind)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    with jax.sharding.use_abstract_mesh(explicit):  # Only there does `init` say how it splits.
        split = [shaped(x, dtype, explicit, spec) for x in SHAPES]
        jaxpr, like = jax.make_jaxpr(tx.init, return_shape=True)(split)
    state = jax.tree.structure(like).unflatten(
        shaped(x.shape, x.dtype, mesh, x.sharding.spec, memory_kind if x.ndim else None)
        for x in jaxpr.out_avals
    )
    params = [shaped(x, dtype, mesh, () if is_replicated else spec) for x in SHAPES]
    where = jax.tree.map(lambda x: x.sharding, (params, state))
    step = jax.jit(step_of(tx), donate_argnums=(0, 1), out_shardings=where)
    with jax.sharding.use_abstract_mesh(mesh):
        return h100.HostProgram(step, params, state, params, cards=CARDS)


@pytest.mark.parametrize(
    ("mode", "layout", "kind"),
    [
        ("float32", "FSDP", AxisType.Auto),
        ("stochastic", "2-D", AxisType.Explicit),
        ("int8", "2-D", AxisType.Auto),
        ("int4", "FSDP", AxisType.Explicit),
        ("master", "ZeRO-1", AxisType.Auto),
        ("float32", "replicated", AxisType.Explicit),
    ],
)
def test_a_card_holds_no_more_state_than_the_budget(mode, layout, kind):
    dtype, keywords = MODES.get(mode, (F32, {}))
    adamw = jk.adamw(1e-3, backend="native", **keywords)
    got, plain = (
        compiled(optax.chain(jk.clip_by_global_norm(1.0), tx), layout, kind, dtype, memory)
        for tx, memory in ((jk.offload(adamw, memory_budget=BUDGET), "pinned_host"), (adamw, None))
    )
    state_bytes = got.memory.host_argument_size_in_bytes
    assert state_bytes == got.memory.host_alias_size_in_bytes > 2 * BUDGET
    assert plain.memory.argument_size_in_bytes - got.memory.argument_size_in_bytes >= state_bytes
    assert got.memory.host_temp_size_in_bytes == 0
    # Under ZeRO-1, XLA may copy a card's shard out of each replicated gradient and weight.
    shards = 2 * sum(map(math.prod, SHAPES)) * jnp.dtype(dtype).itemsize // CARDS
    assert got.temporary_bytes <= BUDGET + shards * (layout == "ZeRO-1") < state_bytes / 2
    assert got.count(COLLECTIVES) <= plain.count(COLLECTIVES)
