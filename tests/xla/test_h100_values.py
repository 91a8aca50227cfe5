"""What XLA's GPU compiler could get wrong without an error. CI compiles these with each JAX release."""

import functools

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, F32, step_of
from jax.sharding import AxisType

import jaxopt_kernels as jk
from jaxopt_kernels._dense.clear import ClearIf
from jaxopt_kernels._xla import primitive

pytestmark = [*h100.MARKS, pytest.mark.guards_values]

WIDTH, ROWS = 128, 100_000


def shaped(*shape, dtype=F32):
    return jax.ShapeDtypeStruct(shape, dtype)


def shared_results(handler, step, *args, donated=()):
    lowered = jax.jit(step, donate_argnums=donated).lower(*h100.on_one_card(args))
    return h100.shared_results(handler, functools.partial(h100.GpuProgram, lowered))


def parallel_block(params, x):
    """GPT-J's. XLA merges the products that read `x`, so their gradients are slices of one array.

    The two biases are added to the same sum, so they have one gradient.
    """
    q, k, v, hidden = (x @ params[name] for name in ("q", "k", "v", "up"))
    attended = jax.nn.softmax(q @ k.T) @ v @ params["out"] + params["out_bias"]
    return jnp.mean((x + attended + jax.nn.gelu(hidden) @ params["down"] + params["bias"]) ** 2)


@pytest.mark.parametrize("habit", ["init inside the step", "the norm of the updates is logged"])
def test_the_results_for_a_parallel_block_share_no_memory(habit):
    tx = jk.adamw(1e-3, backend="native")

    def step(params, state, x):
        gradients = jax.grad(parallel_block)(params, x)
        if habit == "init inside the step":
            return step_of(tx)(params, tx.init(params), gradients)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(updates)

    params = dict.fromkeys(["q", "k", "v", "out", "up", "down"], shaped(WIDTH, WIDTH))
    params |= dict.fromkeys(["out_bias", "bias"], shaped(WIDTH))
    args = params, jax.eval_shape(tx.init, params), shaped(8, WIDTH)
    assert shared_results("dense_step", step, *args, donated=(0, 1)) == []


# Two results can get one buffer where a call overwrites two equal operands, and a third is a slice.
# Each of the following steps has both.


def gradients_from(stack):
    equal = jnp.sin(stack[0])
    return [equal, equal, stack[1]]


def first_update(tx):
    return lambda params, stack: tx.update(gradients_from(stack), tx.init(params), params)


def leaves_and_stack(*lead, dtype=F32):
    return [shaped(*lead, 8, WIDTH, dtype=dtype)] * 3, shaped(2, *lead, 8, WIDTH, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "keywords"), [(F32, {}), (BF16, {"master_weights": True, "state_dtype": "int8"})]
)
@pytest.mark.filterwarnings("ignore:.*leave the jitted function")
def test_a_dense_steps_results_share_no_memory(dtype, keywords):
    step = first_update(jk.adam(0.1, backend="native", **keywords))
    assert shared_results("dense_step", step, *leaves_and_stack(dtype=dtype)) == []


def test_a_sparse_steps_results_share_no_memory():
    tx = jk.sparse_adam(0.1, backend="native")

    def step(table, ids, stack):
        return step_of(tx)(table, tx.init(table), jk.sparse_gradient(table, ids, stack[1]))

    args = shaped(1000, WIDTH), shaped(8, dtype=jnp.int32), shaped(2, 8, WIDTH)
    assert shared_results("table_step", step, *args, donated=0) == []


def test_cleared_totals_share_no_memory():
    def step(flag, stack):
        return primitive.run(ClearIf("native"), flag, *gradients_from(stack))

    assert shared_results("clear_if", step, shaped(dtype=bool), shaped(2, 8, WIDTH)) == []


def test_the_results_under_vmap_share_no_memory():
    step = jax.vmap(first_update(jk.adam(0.1, backend="native")), (0, 1))
    assert shared_results("each_member", step, *leaves_and_stack(2)) == []


def test_the_results_of_a_step_from_disk_share_no_memory(tmp_path):
    tx = jk.offload(jk.adam(0.1, backend="native"), tmp_path)
    params, stack = leaves_and_stack()

    def step(params, state, stack):
        return tx.update(gradients_from(stack), state, params)

    state = tx.init(optax.tree.zeros_like(params))
    assert shared_results("offloaded_step", step, params, state, stack) == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_results_on_a_mesh_share_no_memory(kind):
    mesh = jax.sharding.Mesh(np.array(h100.devices(4)), "x", axis_types=(kind,))

    def by_rows(x):
        spec = jax.P(*[None] * (x.ndim - 2), "x")
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    step = jax.jit(first_update(jk.adamw(0.1, backend="native")))
    lowered = step.lower(*jax.tree.map(by_rows, leaves_and_stack()))
    assert h100.shared_results("dense_step", functools.partial(h100.GpuProgram, lowered)) == []


def test_the_check_of_shared_memory_needs_a_call():
    with pytest.raises(AssertionError, match="does not call dense_step"):
        shared_results("dense_step", first_update(optax.adam(0.1)), *leaves_and_stack())


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_a_table_is_not_copied(guarded):
    tx = optax.chain(jk.clip_by_global_norm(1.0), jk.sparse_adam(0.1, backend="native"))
    tx = jk.apply_if_finite(tx, 3) if guarded else tx

    def step(table, state, ids):
        return step_of(tx)(table, state, jax.grad(lambda t: jk.embedding_bag(t, ids).var())(table))

    table, ids = shaped(ROWS, 16), shaped(32, 20, dtype=jnp.int32)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    program = h100.compiled(jitted, table, jax.eval_shape(tx.init, table), ids)
    assert len(program.calls("table_step")) == 1
    assert program.copies(at_least=ROWS) == []
    assert program.temporary_bytes < 4 * ROWS


# The state of the first leaf is past the budget, so it moves in runs of rows and a remainder.
BUDGET, LARGE, SMALL = 2**20, 1000 * 512, 512
WRAPPERS = {
    "plain": lambda tx: tx,
    "MultiSteps": lambda tx: jk.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: jk.apply_if_finite(tx, 3),
}
STATE_BYTES = 2 * 4 * (LARGE + SMALL)


def from_host(wrapper="plain"):
    """The optimizer and its parameters."""
    tx = jk.offload(jk.adamw(1e-3, backend="native"), memory_budget=BUDGET)
    return WRAPPERS[wrapper](tx), [jnp.ones((LARGE // 512, 512)), jnp.ones(SMALL)]


def test_the_results_of_a_step_from_host_memory_share_no_memory():
    tx, params = from_host()
    step = jax.jit(lambda params, gradients: step_of(tx)(params, tx.init(params), gradients))
    compile_it = functools.partial(h100.HostProgram, step, params, params)
    assert h100.shared_results("dense_step", compile_it) == []


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_state_in_host_memory_stays_there_and_is_not_copied(wrapper):
    tx, params = from_host(wrapper)
    step = jax.jit(step_of(tx), donate_argnums=(0, 1))
    program = h100.HostProgram(step, params, tx.init(params), params)
    assert program.memory.host_argument_size_in_bytes == STATE_BYTES
    assert program.memory.host_alias_size_in_bytes == STATE_BYTES
    assert program.memory.host_temp_size_in_bytes == 0
    assert program.copies(at_least=LARGE) == []
    assert program.temporary_bytes <= BUDGET


def test_a_loop_steps_a_state_in_host_memory_in_place():
    tx, params = from_host()

    def run(params, state, gradients):
        return jax.lax.fori_loop(0, 3, lambda _, x: step_of(tx)(*x, gradients), (params, state))

    program = h100.HostProgram(jax.jit(run, donate_argnums=(0, 1)), params, tx.init(params), params)
    assert program.memory.host_temp_size_in_bytes == 0


@pytest.mark.parametrize(
    ("wrapper", "restored"),
    [("plain", np.asarray), ("MultiSteps", lambda x: shaped(*x.shape, dtype=x.dtype))],
    ids=["NumPy arrays", "shapes"],
)
def test_a_state_that_was_restored_elsewhere_goes_back_to_host_memory(wrapper, restored):
    tx, params = from_host(wrapper)
    step = jax.jit(step_of(tx), donate_argnums=(0, 1))
    program = h100.HostProgram(step, params, jax.tree.map(restored, tx.init(params)), params)
    assert program.memory.host_argument_size_in_bytes == 0
    assert program.memory.host_output_size_in_bytes == STATE_BYTES


@pytest.mark.parametrize("steps", [1, 3])
def test_a_state_that_is_made_inside_the_step_reaches_host_memory(steps):
    """XLA may replace the zeros of `init` by uninitialised memory, and then sends none there."""
    tx, params = from_host()

    @jax.jit
    def run(params, gradients):
        start = params, tx.init(params)
        return jax.lax.fori_loop(0, steps, lambda _, own: step_of(tx)(*own, gradients), start)

    assert LARGE in h100.HostProgram(run, params, params).sizes("copy-start")
