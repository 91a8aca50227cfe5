"""Whole train steps of a small network, on meshes of any devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import normal, step_of
from jax import P
from jax.sharding import AxisType

WIDTH, BATCH = 256, 8
# The mesh's shape; the specs of the two weights, and of the biases; and the state's if it differs.
LAYOUTS = {
    "replicated": ((4,), P(), P(), P(), None),
    "FSDP": ((4,), P("x"), P(None, "x"), P("x"), None),
    "2-D": ((2, 2), P("x", "y"), P("y", "x"), P("y"), None),
    "ZeRO-1": ((4,), P(), P(), P(), P("x")),
}


def network(dtype=jnp.float32):
    shapes = {"w1": (WIDTH, WIDTH), "b1": (WIDTH,), "w2": (WIDTH, WIDTH), "b2": (WIDTH,)}
    return {k: normal(i, shape, dtype) / 16 for i, (k, shape) in enumerate(shapes.items())}


def loss(params, x):
    hidden = jnp.tanh(x @ params["w1"] + params["b1"])
    return jnp.mean((hidden @ params["w2"] + params["b2"]) ** 2)


def clipped(library, **keywords):
    return optax.chain(library.clip_by_global_norm(0.1), library.adamw(0.01, eps=1e-3, **keywords))


def train_step(tx):
    return lambda params, state, x: step_of(tx)(params, state, jax.grad(loss)(params, x))


def scanned(step):
    def two_steps(params, state, x):
        return jax.lax.scan(lambda carry, _: (step(*carry, x), None), (params, state), length=2)[0]

    return two_steps


NESTINGS = {"plain": lambda step: step, "inner jit": jax.jit, "scan": scanned}


def arguments(tx, dtype=jnp.float32):
    return network(dtype), tx.init(network(dtype)), normal(9, (BATCH, WIDTH))


def shardings(layout, args, devices, kind=AxisType.Auto):
    shape, first, second, biases, state = LAYOUTS[layout]
    grid = np.reshape(devices[: math.prod(shape)], shape)
    mesh = jax.sharding.Mesh(grid, ("x", "y")[: len(shape)], (kind,) * len(shape))
    specs = {"w1": first, "w2": second, "b1": biases, "b2": biases}

    def spec(path, leaf):
        if path[0].idx == 2:
            return P("x")
        if leaf.ndim == 0 or (leaf.ndim == 2 and leaf.shape[1] != WIDTH):  # Counts and scales.
            return P()
        if getattr(path[-1], "name", None) == "ns_coeffs":
            return P()
        return state if state and path[0].idx == 1 else specs[path[-1].key]

    return jax.tree.map_with_path(lambda *own: jax.NamedSharding(mesh, spec(*own)), args)


def lowered(step, args, where, by_arguments=True):
    """The step, donated, with results placed as its arguments are."""

    def abstract(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding if by_arguments else None)

    given = {} if by_arguments else {"in_shardings": where}
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=where[:2], **given)
    return jitted.lower(*jax.tree.map(abstract, args, where))
