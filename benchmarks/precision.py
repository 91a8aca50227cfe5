"""The low-precision modes, against the same written with Optax and jnp."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import peers, sparse, workloads
from benchmarks.timing import OURS, Contender, Result, looping, race
from examples.precisions import PRECISIONS

ADAMW = optax.adamw(1e-3)


def _in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.ndim else x, tree)


def _stochastic_in_jnp(params: Any, gradients: Any) -> Contender:
    def rounded(x: jax.Array, key: jax.Array) -> jax.Array:
        bits = x.view(jnp.uint32) + jax.random.bits(key, x.shape, jnp.uint16)
        return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)

    def step(carry: Any, gradients: Any) -> Any:
        params, state = _in_float32(carry)
        updates, state = ADAMW.update(_in_float32(gradients), state, params)
        leaves, structure = jax.tree.flatten((optax.apply_updates(params, updates), state))
        keys = jax.random.split(jax.random.fold_in(jax.random.key(0), state[0].count), len(leaves))
        return structure.unflatten(
            rounded(x, k) if x.ndim else x for x, k in zip(leaves, keys, strict=True)
        )

    return looping(
        jax.jit(step, donate_argnums=0),
        (jax.tree.map(jnp.copy, params), ADAMW.init(params)),
        gradients,
    )


def _master_with_optax(params: Any, gradients: Any) -> Contender:
    def step(carry: Any, gradients: Any) -> Any:
        _, master, state = carry
        updates, state = ADAMW.update(_in_float32(gradients), state, master)
        master = optax.apply_updates(master, updates)
        return optax.tree.cast(master, jnp.bfloat16), master, state

    master = _in_float32(params)
    carry = jax.tree.map(jnp.copy, params), master, ADAMW.init(master)
    return looping(jax.jit(step, donate_argnums=0, keep_unused=True), carry, gradients)


def dense_modes(rounds: int, shapes: Sequence[tuple[int, ...]]) -> Iterator[Result]:
    params, gradients = (workloads.random_tree(shapes, jnp.bfloat16, seed) for seed in (0, 1))

    def compare(case: str, others: dict[str, Contender], **keywords: Any) -> Result:
        tx = jk.adamw(1e-3, **keywords)
        stored = jax.tree.leaves((params, jax.eval_shape(tx.init, params)))
        size = sum(x.size * x.dtype.itemsize for x in stored) / optax.tree.size(params)
        result = race(case, {OURS: workloads.stepping(tx, params, gradients)} | others, rounds)
        return dataclasses.replace(result, remark=f"{size:.2f} bytes per parameter")

    others = {
        "jnp": _stochastic_in_jnp(params, gradients),
        "Optax bfloat16": workloads.stepping(ADAMW, params, gradients),
    }
    yield compare("AdamW, stochastic", others, rounding="stochastic")
    yield compare(
        "AdamW, master weights",
        {"Optax": _master_with_optax(params, gradients)},
        master_weights=True,
    )
    others = {"Optax float32": workloads.stepping(ADAMW, *_in_float32((params, gradients)))}
    for dtype in ("float16", "int8", "int4"):
        yield compare(
            f"AdamW, stochastic, {dtype} state", others, rounding="stochastic", state_dtype=dtype
        )
    del others

    ours = {
        OURS if name == "float32" else name: workloads.stepping(
            jk.adamw(1e-3, **keywords), *optax.tree.cast((params, gradients), dtype)
        )
        for name, (dtype, keywords) in PRECISIONS.items()
    }
    yield race("AdamW, float32 and our other modes", ours, rounds)


def modes(rounds: int) -> Iterator[Result]:
    yield from dense_modes(rounds, workloads.transformer_shapes())
    tx = jk.rowwise_adagrad(sparse.RATE, rounding="stochastic", backend="native")
    for name, zipf in (("uniform", False), ("Zipf", True)):
        work = sparse.Workload(zipf)
        _, fbgemm = peers.fbgemm(sparse.ROWS, work.batches, work.upstream, half=True)
        ours = {OURS: work.stepping(tx, dtype=jnp.float16)}
        yield race(f"Row-wise, float16 stochastic, {name}", ours | fbgemm, rounds)
