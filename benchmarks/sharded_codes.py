"""Times block-scaled state on four CPU devices whose shards split its blocks, and on some that don't.

It is a program of its own, since the number of devices is fixed when JAX starts.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import workloads
from benchmarks.timing import OURS, Contender, looping, race

# As many elements each. Over four devices, the first has shards 192 wide, and the second 256.
GPT2, ALIGNED = (8192, 768), (6144, 1024)


def stepping(
    tx: optax.GradientTransformation, shape: tuple[int, int], dtype: Any
) -> tuple[Contender, int]:
    """Also returns the bytes of temporaries on each device."""
    columns = jax.NamedSharding(jax.make_mesh((4,), "x"), jax.P(None, "x"))
    params, gradients = (
        jax.device_put(workloads.random_tree([shape], dtype, seed), columns) for seed in (0, 1)
    )
    with jax.set_mesh(columns.mesh):
        step = workloads.optimizer_step(tx)
        carry = step((params, tx.init(params)), gradients)
        compiled = step.lower(carry, gradients).compile()
    return looping(compiled, carry, gradients), compiled.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded_codes", description=__doc__)
    parser.add_argument("--rounds", type=int, default=31, help="timed runs of each contender")
    rounds = parser.parse_args().rounds
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    for state_dtype in ("float16", "int8", "int4"):
        keywords = {"rounding": "stochastic", "state_dtype": state_dtype}
        ours = {"adamw": jk.adamw(1e-3, **keywords), "fuse": jk.fuse(optax.adamw(1e-3), **keywords)}
        for name, tx in ours.items():
            steps = {
                OURS: stepping(tx, GPT2, jnp.bfloat16),
                "aligned": stepping(tx, ALIGNED, jnp.bfloat16),
                "Optax float32": stepping(optax.adamw(1e-3), GPT2, jnp.float32),
            }
            result = race(f"{name}, {state_dtype}", {k: x for k, (x, _) in steps.items()}, rounds)
            sizes = ", ".join(f"{size / 1e6:.2f}" for _, size in steps.values())
            print(f"{result} | temporaries of {sizes} MB", flush=True)


if __name__ == "__main__":
    main()
