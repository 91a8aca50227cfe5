"""The optimizers on a GPU, with data far larger than its L2 cache. Needs 64 GB."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import dense, peers, sparse, workloads
from benchmarks.timing import OURS, Contender, Result, looping, race
from examples.precisions import PRECISIONS
from examples.transformer import Transformer

# To rehearse without a GPU, on sizes whose times mean nothing.
REHEARSAL = bool(os.environ.get("JK_REHEARSAL"))
TINY = {"width": 32, "layers": 1, "heads": 2}
BILLION = TINY if REHEARSAL else {"width": 2048, "layers": 18, "heads": 16}
TRAINED = TINY if REHEARSAL else {"width": 1024, "layers": 24, "heads": 16}


def _copying(params: Sequence[jax.Array]) -> Contender:
    """A device-to-device copy of as many bytes as the parameters have."""
    source = jnp.concatenate([leaf.ravel() for leaf in params])
    copy = jax.jit(lambda _, source: jnp.copy(source), donate_argnums=0, keep_unused=True)
    return looping(copy, jnp.copy(source), source)


def _stepping(tx: optax.GradientTransformation, params: list[jax.Array]) -> Contender:
    # The parameters' first values serve as every contender's gradients.
    donated = jax.tree.map(jnp.copy, params)
    return looping(workloads.optimizer_step(tx), (donated, tx.init(donated)), params)


def _race(
    case: str,
    tx: optax.GradientTransformation,
    params: list[jax.Array],
    others: dict[str, Contender],
    rounds: int,
    gradient_reads: int = 1,
) -> Result:
    """The limit is the step's bytes at the rate of a copy."""
    result = race(case, {OURS: _stepping(tx, params), "limit": _copying(params)} | others, rounds)
    stored = jax.tree.leaves((params, jax.eval_shape(tx.init, params)))
    streams = sum(x.size * x.dtype.itemsize for x in stored) / sum(x.nbytes for x in params)
    for times in filter(None, (result.milliseconds, result.device_milliseconds)):
        times["limit"] *= streams + gradient_reads / 2
    others.clear()
    peers.release_memory()
    return result


def optimizers(rounds: int) -> Iterator[Result]:
    for case in dense.CASES:
        if case.rule in ("Adam", "Lion"):
            params = workloads.random_tree(workloads.transformer_shapes(**BILLION), case.dtype, 0)
            others = {"Optax": _stepping(case.recipe(optax), params)} | case.peers(params)
            reads = 2 if case.recipe is dense.clipped_adamw else 1
            yield _race(f"{case.name}, 1B", case.recipe(jk), params, others, rounds, reads)


def small_leaves(rounds: int) -> Iterator[Result]:
    small = workloads.random_tree(workloads.small_shapes(9 if REHEARSAL else 1000), jnp.float32, 0)
    others = {"Optax": _stepping(dense.adamw(optax), small)}
    yield _race("AdamW, 1,000 small leaves", dense.adamw(jk), small, others, rounds)


def precision_modes(rounds: int) -> Iterator[Result]:
    for mode, (dtype, keywords) in PRECISIONS.items():
        params = workloads.random_tree(workloads.transformer_shapes(**TRAINED), dtype, 0)
        for name, factory in {"AdamW": jk.adamw, "Lion": jk.lion}.items():
            tx = functools.partial(factory, 1e-3, **keywords)
            others = {"reference": _stepping(tx(backend="reference"), params)}
            yield _race(f"{name}, {mode}, 355M", tx(), params, others, rounds)


def tables(rounds: int) -> Iterator[Result]:
    """The forward pass is left out of the host's time, but not of the device's."""
    rowwise = jk.rowwise_adagrad(sparse.RATE, backend="native")
    for name, zipf in (("uniform", False), ("Zipf", True)):
        for ids, bags in (("80K", 4096), ("1M", 52_429)):
            work = sparse.Workload(zipf, *((999, 8) if REHEARSAL else (sparse.ROWS, bags)))
            contenders = {OURS: work.stepping(rowwise), "jnp": work.in_jnp()}
            yield race(f"Row-wise Adagrad, {ids} {name} ids", contenders, rounds)


def train_steps(rounds: int) -> Iterator[Result]:
    model = Transformer(**TRAINED)
    shape = (1, 9) if REHEARSAL else (4, 513)
    tokens = jax.random.randint(jax.random.key(1), shape, 0, model.vocabulary)
    for result in dense.race_train_steps(model, tokens, rounds):
        yield dataclasses.replace(result, case=f"{result.case}, 355M")
