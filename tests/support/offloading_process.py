"""One process of a run whose state is on disk. It resumes from the checkpoint, and saves each step.

Usage: offloading_process.py FOLDER STEPS ADDRESS PROCESSES PROCESS [FAULT]
"""

import os
import resource
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

SHAPES = {"rows": (512, 300), "columns": (256, 768), "whole": (77,)}
SPECS = {"rows": jax.P("x"), "columns": jax.P(None, "x"), "whole": jax.P()}
TIMEOUT = 10
ADAMW = jk.adamw(0.01, master_weights=True, state_dtype="int8")


def first_params():
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=x).astype(jnp.bfloat16) for name, x in SHAPES.items()}


def stepping(tx):
    """The largest weight takes a collective, and is the same in any order."""

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state):
        gradients = jax.tree.map(lambda p: jnp.minimum(p, 0.5 * params["rows"].max()), params)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def die_at(function):
    setattr(os, function, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


# What happens to this process once step 2 is saved.
FAULTS = {
    "killed before its part is flushed": lambda: die_at("fsync"),
    "killed with all parts written": lambda: die_at("listdir"),
    "its disk fills in a step": fill_the_disk,
}


def main(folder, steps, address, processes, process, fault=None):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=int(processes),
        process_id=int(process),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=TIMEOUT,
        shutdown_timeout_seconds=TIMEOUT,
    )
    mesh, path = jax.sharding.Mesh(jax.devices(), "x"), Path(folder, "shared", "run.jk")
    params = {
        name: jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, SPECS[name]), x.__getitem__
        )
        for name, x in first_params().items()
    }
    tx = jk.offload(ADAMW, Path(folder, f"disk {process}"), memory_budget=2**19)
    carry, step = (params, tx.init(params)), stepping(tx)
    if path.exists():
        carry = jk.restore_offloaded(path, carry)
    for number in range(int(carry[1].resident[0].count) + 1, int(steps) + 1):
        carry = jax.block_until_ready(step(*carry))
        params, state = carry
        if number == 3 and fault == "its disk fills in a save":
            fill_the_disk()
        if number == 3 and fault == "its count is of another step":
            earlier = jax.make_array_from_callback(
                (), jax.NamedSharding(mesh, jax.P()), lambda _: np.int32(2)
            )
            state = optax.tree.set(state, count=earlier)
        jk.save_offloaded(path, (params, state))
        print("saved", number, flush=True)
        if number == 2 and fault in FAULTS:
            FAULTS[fault]()


if __name__ == "__main__":
    main(*sys.argv[1:])
