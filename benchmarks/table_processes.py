"""Times tables in two processes on loopback: split as `jk.propose_shardings` says, and by rows."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxopt_kernels as jk
from benchmarks import processes
from benchmarks.timing import OURS, Contender, Result, looping, race
from examples import recommender

BY_ROWS = jax.P("devices")
TABLES, ROWS, WIDTH, BAGS_EACH, SLOTS = 26, 2**15, 128, 512, 4
LARGE = 1000  # By rows, a table of the recommender with fewer is replicated.


def _spread(batch: Any) -> Any:
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), BY_ROWS)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), batch
    )


def _wide_tables(rounds: int) -> Result:
    bags, tx = processes.COUNT * BAGS_EACH, jk.rowwise_adagrad(0.1)
    all_ids = np.random.default_rng(0).integers(ROWS, size=(TABLES, bags, SLOTS), dtype=np.int32)
    table = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)

    def loss(tables: Any, ids: Any) -> jax.Array:
        return jnp.square(jk.embedding_bags(tables, ids, concatenate=True)).sum()

    @jax.jit(donate_argnums=0)
    def step(carry: Any, ids: Any) -> Any:
        tables, state = carry
        updates, state = tx.update(jax.grad(loss)(tables, ids), state, tables)
        return optax.apply_updates(tables, updates), state

    def stepping(sharding: Any) -> Contender:
        tables = {i: jnp.ones(table.shape, out_sharding=sharding) for i in range(TABLES)}
        ids = _spread(dict(enumerate(all_ids)))
        return processes.together(looping(step, (tables, tx.init(tables)), ids))

    proposed = jk.propose_shardings(table, (bags, bags * SLOTS), jax.sharding.get_mesh())
    steps = {OURS: stepping(proposed), "by rows": stepping(BY_ROWS)}
    return race(f"{TABLES} tables, {WIDTH} wide", steps, rounds)


def _recommender(size: int, rounds: int) -> Result:
    data, mesh = recommender.load_ratings(), jax.sharding.get_mesh()
    large = {k: jk.padded_rows(n, mesh.size) for k, n in data.sizes.items() if n >= LARGE}
    model = recommender.Recommender(data.sizes | large, 3.5, jk.embedding_bags)
    batch = _spread({name: column[:size] for name, column in data.train.items()})
    params = jax.jit(model.init)(jax.random.key(0), batch)["params"]
    tables = {name: params[name] for name in data.sizes}

    def stepping(shardings: Any) -> Contender:
        @jax.jit
        def create(params: Any, tables: Any) -> TrainState:
            params = params | jax.reshard(tables, shardings)
            tx = recommender.sparse_optimizer()
            return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

        step = jax.jit(recommender.train_step, donate_argnums=0)
        return processes.together(looping(step, create(params, tables), batch))

    steps = {
        OURS: stepping(jk.propose_shardings(tables, recommender.lookups_in(batch), mesh)),
        "by rows": stepping({name: BY_ROWS if name in large else jax.P() for name in tables}),
    }
    return race(f"The recommender, a batch of {size:,}", steps, rounds)


def _races(rounds: int) -> Iterator[Result]:
    jax.set_mesh(jax.make_mesh((processes.COUNT,), ("devices",), (jax.sharding.AxisType.Explicit,)))
    yield _wide_tables(rounds)
    for size in (recommender.BATCH, 16 * recommender.BATCH):
        yield _recommender(size, rounds)


if __name__ == "__main__":
    processes.main("benchmarks.table_processes", __doc__, _races, rounds=61)
