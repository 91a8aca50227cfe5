"""Times a state on disk that is spread over two CPU devices, beside the same state on one.

It is a program of its own, since the number of devices is fixed when JAX starts.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxopt_kernels as jk
from benchmarks import workloads
from benchmarks.offload import BUDGET
from benchmarks.timing import OURS, race


def _split(array: jax.Array) -> Any:
    """Along the first axis that two devices divide."""
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    axis = next(i for i, size in enumerate(array.shape) if size % 2 == 0)
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*[None] * axis, "devices")))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.offload_devices", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each contender")
    rounds = parser.parse_args().rounds
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    for times in (1, 4):
        params = workloads.random_tree(times * workloads.transformer_shapes(), jnp.float32, 0)
        with tempfile.TemporaryDirectory() as folder:
            steps = {
                name: workloads.stepping(
                    jk.offload(jk.adamw(1e-3), Path(folder, name), memory_budget=BUDGET), tree, tree
                )
                for name, tree in {OURS: list(map(_split, params)), "one device": params}.items()
            }
            size = 2 * sum(x.nbytes for x in params)
            print(race(f"Two devices, {size / 1e6:,.0f} MB", steps, rounds), flush=True)


if __name__ == "__main__":
    main()
