"""Launches each kind of kernel, on sizes with ragged ends, for compute-sanitizer to watch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

NATIVE = {"backend": "native"}
MODES = [
    (jnp.float32, {}),
    (jnp.bfloat16, {}),
    (jnp.bfloat16, {"master_weights": True}),
    (jnp.bfloat16, {"rounding": "stochastic"}),
    (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int8"}),
    (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int4"}),
    (jnp.float16, {"master_weights": True, "state_dtype": "float16"}),
]
# One id fills several segments, and some are padding.
IDS = np.where(np.arange(900) % 2, 5, np.arange(900) % 41 - 1).reshape(45, 20)


def run(name, tx, params, loss):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, _ = step(*step(params, tx.init(params)))
    assert all(np.isfinite(x).all() for x in params)
    print(name, "ran")


def main():
    def clipped(parts):
        partition = optax.partition(dict(enumerate(parts)), list(range(len(parts))))
        clips = jk.clip_by_global_norm(1.0, **NATIVE), jk.clip_by_shares(0.5, **NATIVE)
        return optax.chain(*clips, partition)

    def bags(tables):
        ids = {i: IDS.ravel() if i % 2 else IDS for i in range(len(tables))}
        lengths = dict.fromkeys(range(1, len(tables), 2), np.arange(300) % 5)
        own = jk.embedding_bags(dict(enumerate(tables)), ids, lengths, weights={0: IDS / 40})
        return sum(x.astype(jnp.float32).mean() for x in own.values())

    dense = [(mode, shape) for mode in MODES for shape in ((35, 128), (33, 131))]
    tx = jk.MultiSteps(clipped([jk.adamw(0.1, **own, **NATIVE) for (_, own), _ in dense]), 2)
    params = [jnp.ones(shape, dtype) for (dtype, _), shape in dense]
    run("dense", tx, params, lambda params: sum(jnp.sin(x).mean() for x in params))

    factories = [jk.rowwise_adagrad, lambda *a, **k: jk.sparse_adam(*a, lazy=False, **k)]
    sparse = [(factory, mode) for factory in factories for mode in MODES[::4]]
    tx = clipped([factory(0.1, **own, **NATIVE) for factory, (_, own) in sparse])
    run("sparse", tx, [jnp.ones((40, 131), dtype) for _, (dtype, _) in sparse], bags)


if __name__ == "__main__":
    main()
