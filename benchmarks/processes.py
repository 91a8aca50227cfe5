"""Runs a benchmark in two processes on loopback, each with one core."""

import argparse
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from benchmarks.timing import Contender, Elapsed, Result, seconds

COUNT = 2


def together(contender: Contender) -> Contender:
    """It starts in all processes at once, so that none counts its wait for another."""

    def run() -> Elapsed:
        multihost_utils.sync_global_devices("start")
        return Elapsed(seconds(contender))

    return run


def _join(process: int, address: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[process]])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=COUNT,
        process_id=process,
        cluster_detection_method="deactivate",
    )


def main(module: str, about: str, races: Callable[[int], Iterator[Result]], rounds: int) -> None:
    """Starts the module in each process, where this runs the `races` and the first prints them."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    parser.add_argument("--rounds", type=int, default=rounds, help="timed runs of each contender")
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.process is not None:
        _join(args.process, args.address)
        for result in races(args.rounds):
            if args.process == 0:
                print(result, flush=True)
        return
    if len(os.sched_getaffinity(0)) < COUNT:
        parser.error(f"it needs {COUNT} cores")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", module, *sys.argv[1:], f"--address={address}"]
    workers = [subprocess.Popen([*command, f"--process={i}"]) for i in range(COUNT)]
    sys.exit(max(abs(worker.wait()) for worker in workers))
