"""Trains the recommender in two processes that share its tables between them, and then in one.

With --process-id it is one of those processes. Run that way on each host to train on several.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from recommender import (
    BATCH,
    Batch,
    Ratings,
    Recommender,
    load_ratings,
    lookups_in,
    sparse_optimizer,
    squared_error,
    train_step,
)

import jaxopt_kernels as jk

MOST_DEVICES = 64  # The tables are padded so that a checkpoint fits any mesh that divides this.
LARGE = 1000  # A table with fewer rows is not padded. It can be replicated.


def use_all_devices() -> None:
    jax.set_mesh(
        jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Explicit,))
    )


def spread(columns: Batch, rows: np.ndarray) -> Batch:
    """A global batch, of which each process loads only its own part."""
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P("devices"))
    local_rows = np.split(rows, jax.process_count())[jax.process_index()]
    return {
        name: jax.make_array_from_process_local_data(sharding, column[local_rows])
        for name, column in columns.items()
    }


def start(data: Ratings) -> TrainState:
    large = {k: jk.padded_rows(n, MOST_DEVICES) for k, n in data.sizes.items() if n >= LARGE}
    model = Recommender(data.sizes | large, float(data.train["rating"].mean()), jk.embedding_bags)
    mesh = jax.sharding.get_mesh()

    @jax.jit
    def create(batch: Batch) -> TrainState:
        params = model.init(jax.random.key(0), batch)["params"]
        tables = {name: params[name] for name in data.sizes}
        params |= jax.reshard(tables, jk.propose_shardings(tables, lookups_in(batch), mesh))
        # The optimizer's state is sharded as the parameters are.
        return TrainState.create(apply_fn=model.apply, params=params, tx=sparse_optimizer())

    return create(spread(data.train, np.arange(BATCH)))


def train(state: TrainState, data: Ratings, steps: int) -> TrainState:
    """A batch depends on the step's number alone, so a resumed run sees the same ones."""
    step = jax.jit(train_step, donate_argnums=0)
    for number in range(int(state.step), steps):
        rows = np.random.default_rng(number).integers(len(data.train["rating"]), size=BATCH)
        state = jax.block_until_ready(step(state, spread(data.train, rows)))
    return state


def checkpoints_in(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    return ocp.CheckpointManager(folder.resolve(), options=options)


def latest(manager: ocp.CheckpointManager, fresh: TrainState) -> TrainState:
    if (step := manager.latest_step()) is None:
        return fresh
    return manager.restore(step, args=ocp.args.StandardRestore(fresh))


def work(args: argparse.Namespace) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=args.coordinator,
        coordinator_bind_address=args.coordinator,
        num_processes=args.processes,
        process_id=args.process_id,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=args.timeout,
        shutdown_timeout_seconds=args.timeout,
    )
    if MOST_DEVICES % jax.device_count():
        sys.exit(f"The {jax.device_count()} devices must be a power of two, up to {MOST_DEVICES}.")
    use_all_devices()
    data = load_ratings()
    with checkpoints_in(args.checkpoints) as manager:
        state = latest(manager, start(data))
        print(f"Process {args.process_id} starts at step {state.step}", flush=True)
        while (done := int(state.step)) < args.steps:
            state = train(state, data, min(done + args.save_every, args.steps))
            manager.save(int(state.step), args=ocp.args.StandardSave(state))
            print(f"Process {args.process_id} saved step {state.step}", flush=True)


def free_loopback_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def compare(args: argparse.Namespace, folder: Path) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], f"--checkpoints={folder}"]
    command.append(f"--coordinator={free_loopback_address()}")
    workers = [subprocess.Popen([*command, f"--process-id={i}"]) for i in range(args.processes)]
    if any([worker.wait() for worker in workers]):  # noqa: C419 - all must end first.
        sys.exit("A process failed. With --checkpoints, running this again resumes.")

    # With as many devices, the gradients are summed in the same parts.
    jax.config.update("jax_num_cpu_devices", args.processes)
    use_all_devices()
    data = load_ratings()
    with checkpoints_in(folder) as manager:
        together = latest(manager, start(data))
    alone = train(start(data), data, int(together.step))
    held_out = jax.tree.map(jnp.asarray, data.held_out)
    print(f"{'processes':<12}{'held-out RMSE':>14}")
    for processes, state in ((args.processes, together), (1, alone)):
        error = jnp.sqrt(jax.jit(squared_error)(state, state.params, held_out))
        print(f"{processes:<12}{error:>14.5f}")
    gaps = jax.tree.map(lambda a, b: float(abs(a - b).max()), together.params, alone.params)
    print(f"Largest difference in a weight: {max(jax.tree.leaves(gaps)):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--processes", type=int, default=2, choices=[2**n for n in range(7)])
    parser.add_argument(
        "--checkpoints", type=Path, help="a folder for all processes to resume from"
    )
    parser.add_argument("--save-every", type=int, default=350, help="steps")
    parser.add_argument(
        "--timeout", type=int, default=30, help="seconds to wait for a lost process"
    )
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--coordinator", help="the address of process 0, as HOST:PORT")
    args = parser.parse_args()
    if min(args.steps, args.save_every, args.timeout) < 1:
        parser.error("--steps, --save-every and --timeout must be at least 1")
    if (args.process_id is None) != (args.coordinator is None):
        parser.error("--process-id and --coordinator go together")
    if args.process_id is not None:
        if args.checkpoints is None:
            parser.error("--process-id needs --checkpoints")
        work(args)
        return
    print("MovieLens ratings by GroupLens Research, for non-commercial use.", flush=True)
    kept = args.checkpoints and contextlib.nullcontext(args.checkpoints)
    with kept or tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
