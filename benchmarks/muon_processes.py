"""Times Muon in two processes on loopback, each with one core, beside Optax's."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import muon, processes, workloads
from benchmarks.timing import OURS, Contender, Result, looping, race


def _stepping(tx: optax.GradientTransformation, shapes: muon.Shapes, is_split: bool) -> Contender:
    mesh = jax.make_mesh((processes.COUNT,), ("devices",), (jax.sharding.AxisType.Auto,))

    def sharding(shape: tuple[int, ...]) -> jax.NamedSharding:
        """FSDP splits a matrix along its first axis that the devices divide."""
        axes = [i for i, size in enumerate(shape) if size % mesh.size == 0]
        is_whole = not is_split or len(shape) < 2
        return jax.NamedSharding(mesh, jax.P() if is_whole else jax.P(*[None] * axes[0], "devices"))

    params, gradients = (workloads.random_tree(shapes, jnp.float32, seed) for seed in (0, 1))
    arrays = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding(x.shape), np.array(x).__getitem__),
        ((params, tx.init(params)), gradients),
    )
    return processes.together(looping(workloads.optimizer_step(tx), *arrays))


def _races(rounds: int) -> Iterator[Result]:
    shapes = workloads.transformer_shapes()
    for leaves, choose in (("layers only", muon.layers_only), ("all matrices", muon.all_matrices)):
        for layout, is_split in (("replicated", False), ("FSDP", True)):
            optimizers = {
                OURS: muon.optimizer(jk.muon, choose(shapes)),
                "Optax": muon.optimizer(optax.contrib.muon, choose(shapes)),
                "bfloat16": muon.optimizer(jk.muon, choose(shapes), ns_dtype="bfloat16"),
            }
            steps = {name: _stepping(tx, shapes, is_split) for name, tx in optimizers.items()}
            yield race(f"Muon, 30M, {leaves}, {layout}", steps, rounds, warmups=2)


if __name__ == "__main__":
    processes.main("benchmarks.muon_processes", __doc__, _races, rounds=9)
