"""Whole train steps, as XLA's GPU compiler makes them."""

import functools

import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, F32, step_of

import jaxopt_kernels as jk

pytestmark = h100.MARKS

WIDTH, ROWS = 512, 100_000


def mlp(dtype=F32, layers=3):
    shapes = [(WIDTH, WIDTH), (WIDTH,)] * layers
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def mlp_loss(params, x):
    for w, b in zip(params[::2], params[1::2], strict=True):
        x = jnp.tanh(x.astype(w.dtype) @ w + b)
    return jnp.mean(x.astype(F32) ** 2)


def jitted(tx, loss=mlp_loss):
    def step(params, state, batch):
        return step_of(tx)(params, state, jax.grad(loss)(params, batch))

    return jax.jit(step, donate_argnums=(0, 1))


def train_step(tx, params, loss=mlp_loss, batch=None):
    batch = jax.ShapeDtypeStruct((8, WIDTH), F32) if batch is None else batch
    return h100.compiled(jitted(tx, loss), params, jax.eval_shape(tx.init, params), batch)


@functools.cache
def gradients_alone(dtype):
    batch = jax.ShapeDtypeStruct((8, WIDTH), F32)
    return h100.compiled(jax.jit(jax.grad(mlp_loss)), mlp(dtype), batch)


def clipped(tx):
    return optax.chain(jk.clip_by_global_norm(1.0), tx)


@pytest.mark.parametrize(
    ("tx", "dtype", "launches"),
    [
        (jk.adamw(1e-3), F32, 3),
        (clipped(jk.adamw(1e-3)), F32, 4),
        (jk.lion(1e-3, master_weights=True), BF16, 3),
        (jk.adamw(1e-3, rounding="stochastic", state_dtype="int8"), BF16, 5),
        (jk.apply_if_finite(clipped(jk.adamw(1e-3)), 3), F32, 6),
        (jk.MultiSteps(jk.adamw(1e-3), 4), F32, 12),
    ],
    ids=["dense", "clipped", "master", "8-bit", "skipped", "accumulated"],
)
def test_a_dense_step(tx, dtype, launches):
    program = train_step(tx, mlp(dtype))
    assert program.copies(at_least=WIDTH) == []
    assert len(program.calls("dense_step")) == 1
    assert program.launches - gradients_alone(dtype).launches <= launches


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sparse_step(weighted):
    def loss(table, ids):
        weights = jnp.cos(ids) if weighted else None
        return jnp.mean(jk.embedding_bag(table, ids, weights=weights) ** 2)

    table, ids = jax.ShapeDtypeStruct((ROWS, 64), F32), jax.ShapeDtypeStruct((32, 20), jnp.int32)
    program = train_step(clipped(jk.rowwise_adagrad(0.1)), table, loss, ids)
    assert program.copies(at_least=ROWS) == []
    assert program.temporary_bytes < 4 * ROWS
    assert len(program.calls("table_join")) == len(program.calls("table_step")) == 1
    assert program.launches <= 10


def test_a_step_from_host_memory():
    budget = 2**22  # A piece is one layer.
    tx = jk.offload(jk.adamw(1e-3), memory_budget=budget + 2**14)
    params = optax.tree.zeros_like(mlp())
    program = h100.HostProgram(jitted(tx), params, tx.init(params), jnp.zeros((8, WIDTH)))
    assert program.memory.host_argument_size_in_bytes == 2 * sum(x.nbytes for x in params)
    on_device = [line for line in program.text.splitlines() if "S(5)" not in line]
    assert not [line for line in on_device if " copy(" in line and f"[{WIDTH},{WIDTH}]" in line]
    assert len(program.calls("dense_step")) == 3
    gradients = gradients_alone(F32).temporary_bytes + 3 * 4 * WIDTH**2
    assert program.temporary_bytes <= gradients + budget
    # Each of six leaves has two arrays of state, which go there and back.
    assert program.launches - gradients_alone(F32).launches <= 29
