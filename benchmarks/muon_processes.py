"""Times Muon in two processes on loopback, each with one core, beside Optax's."""

import argparse
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxopt_kernels as jk
from benchmarks import muon, workloads
from benchmarks.timing import OURS, Contender, Elapsed, looping, race, seconds

PROCESSES = 2


def _stepping(tx: optax.GradientTransformation, shapes: muon.Shapes, is_split: bool) -> Contender:
    mesh = jax.make_mesh((PROCESSES,), ("devices",), (jax.sharding.AxisType.Auto,))

    def sharding(shape: tuple[int, ...]) -> jax.NamedSharding:
        """FSDP splits a matrix along its first axis that the devices divide."""
        axes = [i for i, size in enumerate(shape) if size % PROCESSES == 0]
        is_whole = not is_split or len(shape) < 2
        return jax.NamedSharding(mesh, jax.P() if is_whole else jax.P(*[None] * axes[0], "devices"))

    params, gradients = (workloads.random_tree(shapes, jnp.float32, seed) for seed in (0, 1))
    arrays = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding(x.shape), np.array(x).__getitem__),
        ((params, tx.init(params)), gradients),
    )
    step = looping(workloads.optimizer_step(tx), *arrays)

    def run() -> Elapsed:
        multihost_utils.sync_global_devices("start")
        return Elapsed(seconds(step))

    return run


def _work(process: int, address: str, rounds: int) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[process]])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=PROCESSES,
        process_id=process,
        cluster_detection_method="deactivate",
    )
    shapes = workloads.transformer_shapes()
    for leaves, choose in (("layers only", muon.layers_only), ("all matrices", muon.all_matrices)):
        for layout, is_split in (("replicated", False), ("FSDP", True)):
            optimizers = {
                OURS: muon.optimizer(jk.muon, choose(shapes)),
                "Optax": muon.optimizer(optax.contrib.muon, choose(shapes)),
                "bfloat16": muon.optimizer(jk.muon, choose(shapes), ns_dtype="bfloat16"),
            }
            steps = {name: _stepping(tx, shapes, is_split) for name, tx in optimizers.items()}
            result = race(f"Muon, 30M, {leaves}, {layout}", steps, rounds, warmups=2)
            if process == 0:
                print(result, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.muon_processes", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each contender")
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.process is not None:
        _work(args.process, args.address, args.rounds)
        return
    if len(os.sched_getaffinity(0)) < PROCESSES:
        parser.error(f"it needs {PROCESSES} cores")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "benchmarks.muon_processes",
        *sys.argv[1:],
        "--address",
        address,
    ]
    workers = [subprocess.Popen([*command, f"--process={i}"]) for i in range(PROCESSES)]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    main()
