"""Programs that a release exported must still run: a `_v1` handler's operands can never change.

Running this file as a script writes those that are missing. It never replaces one.
"""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulation import emulated_cuda
from helpers import BF16, F16, ROOT, assert_close, normal, ours, step_of, tree
from meshes import mesh_of

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native

FOLDER = ROOT / "tests" / "data" / "exports"
NATIVE = {"backend": "native"}


def dense():
    """Each dense rule, and each flag of a leaf."""
    parts = [
        (jk.adamw(0.1, rounding="stochastic", state_dtype="int8", **NATIVE), BF16),
        (jk.lion(0.1, master_weights=True, rounding="truncate", **NATIVE), BF16),
        (jk.sgd(0.1, 0.9, True, master_weights=True, **NATIVE), F16),
        (optax.chain(jk.sgd(0.1, **NATIVE), optax.ema(0.5)), jnp.float32),
        (jk.adagrad(0.1, **NATIVE), jnp.float32),
        (jk.ftrl(0.1, 0.01, 0.02, **NATIVE), jnp.float32),
        (jk.rmsprop(0.1, eps=0.1, centered=True, momentum=0.5, **NATIVE), jnp.float32),
    ]
    params = [normal(i, (32, 128), dtype) for i, (_, dtype) in enumerate(parts)]
    partition = optax.partition(dict(enumerate(tx for tx, _ in parts)), list(range(len(parts))))
    inner = optax.chain(jk.clip_by_global_norm(9.0, **NATIVE), partition)
    return jk.MultiSteps(inner, 2, **NATIVE), params, lambda p: sum(jnp.sum(x * x) for x in p)


def sparse():
    """Each sparse rule, with weighted bags and without."""
    parts = [
        jk.rowwise_adagrad(0.1, weight_decay=0.1, **NATIVE),
        jk.sparse_adam(0.1, eps=0.1, lazy=False, **NATIVE),
        jk.sparse_adagrad(0.1, 0.1, **NATIVE),
        jk.sparse_ftrl(0.1, 0.01, 0.02, **NATIVE),
    ]
    ids, lengths = np.array([3, 7, 3, -1, 0]), np.array([2, 0, 3])

    def loss(tables):
        weights = [None, ids / 7] * 2
        bags = [
            jk.embedding_bag(t, ids, lengths, weights=w, **NATIVE)
            for t, w in zip(tables, weights, strict=True)
        ]
        return jnp.sum(jnp.stack(bags) ** 2)

    partition = optax.partition(dict(enumerate(parts)), list(range(len(parts))))
    tx = optax.chain(jk.clip_by_global_norm(1.0, **NATIVE), partition)
    return jk.apply_if_finite(tx, 3, **NATIVE), [normal(i, (9, 4)) for i in range(4)], loss


def tables():
    """Many features in one call, of which two share a table."""
    ids = {"a": np.array([3, 7, 3, -1, 0]), "b": np.array([[1, 1], [2, -1], [0, 8]])}
    ids["c"], lengths = ids["a"][::-1], {"a": np.array([2, 0, 3]), "c": np.array([1, 1, 2])}

    def loss(tables):
        own = {"weights": {"b": ids["b"] / 7}, "table_of": {"c": "b"}, "pooling": {"a": "mean"}}
        return jnp.sum(
            jk.embedding_bags(tables, ids, lengths, concatenate=True, **own, **NATIVE) ** 2
        )

    tx = optax.chain(jk.clip_by_global_norm(1.0, **NATIVE), jk.rowwise_adagrad(0.1, **NATIVE))
    return tx, {"a": normal(0, (9, 4)), "b": normal(1, (9, 6))}, loss


def columns():
    """Both passes on tables that are split by columns, for a sum over a row and for shared blocks."""
    split = jax.NamedSharding(mesh_of((2,), jax.sharding.AxisType.Auto), jax.P(None, "x"))
    parts = [
        jk.rowwise_adagrad(0.1, **NATIVE),
        jk.sparse_adam(0.1, eps=0.1, state_dtype="float16", **NATIVE),
    ]
    ids = np.array([[3, 7], [3, -1]])

    def loss(tables):
        return sum(jnp.sum(jk.embedding_bag(x, ids, **NATIVE) ** 2) for x in tables)

    tables = jax.device_put([normal(0, (9, 4)), normal(1, (128, 32))], split)
    return optax.partition(dict(enumerate(parts)), [0, 1]), tables, loss


def shares():
    """Each leaf's own norm."""
    tx = optax.chain(jk.clip_by_shares(1.0, **NATIVE), jk.sgd(0.1, **NATIVE))
    return tx, [normal(0, (3, 50)), normal(1, 7)], lambda p: sum(jnp.sum(x**3) for x in p)


def members():
    """A step under `vmap`, and one that is scaled by the norms that it measures."""
    inner = jk.lion(0.1, **NATIVE)

    def update(gradients, state, params):
        updates, _ = jax.vmap(inner.update)(gradients, jax.vmap(inner.init)(params), params)
        other, state = inner.update(gradients, state, params)
        return updates * jk.global_norm(other, **NATIVE), state

    return (
        optax.GradientTransformation(inner.init, update),
        normal(0, (3, 5)),
        lambda p: jnp.sum(p**3),
    )


def tapes():
    """Sums and a step, with the handlers that only a CPU has."""
    return jk.fuse(optax.lamb(0.1), **NATIVE), normal(0, (3, 50)), lambda p: jnp.sum(p**3)


# A handler that is new needs a new name here, since a stored file is never written again.
PROGRAMS = {"dense": dense, "sparse": sparse, "entries": sparse, "members": members, "tapes": tapes}
PROGRAMS |= {"tables": tables, "columns": columns, "shares": shares}
# The emulated CUDA handlers take the operands that a GPU's do.
BACK_ENDS = {"cpu": lambda: jax.default_device(jax.devices("cpu")[0]), "cuda": emulated_cuda}
STORED = [(name, own) for name in PROGRAMS for own in BACK_ENDS if (name, own) != ("tapes", "cuda")]


def flat_step(program):
    """A step on a flat list of arrays, and its first arguments."""
    tx, params, loss = PROGRAMS[program]()
    arrays, structure = jax.tree.flatten((params, tx.init(params)))

    def step(*arrays):
        params, state = structure.unflatten(arrays)
        return jax.tree.leaves(step_of(tx)(params, state, jax.grad(loss)(params)))

    return jax.jit(step), arrays


def stored(program, back_end):
    return jax.export.deserialize(bytearray((FOLDER / f"{program}_{back_end}.jax").read_bytes()))


@pytest.mark.costly
@pytest.mark.emulated
@pytest.mark.parametrize(("program", "back_end"), STORED)
def test_a_stored_program_gives_the_same_results(program, back_end):
    with BACK_ENDS[back_end]():
        step, arrays = flat_step(program)
        exported = jax.jit(stored(program, back_end).call)
        assert_close(exported(*exported(*arrays)), step(*step(*arrays)))


def test_they_call_every_handler_that_can_be_exported():
    text = "".join(stored(program, "cpu").mlir_module() for program in PROGRAMS)
    called = set(re.findall(r"@(jaxopt_kernels_\w+_v\d+)", text))
    assert called >= set(map(native.target_name, native.cpu.handlers().keys() - {"offloaded_step"}))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of this machine.
    for program, back_end in STORED:
        with BACK_ENDS[back_end](), contextlib.suppress(FileExistsError):
            step, arrays = flat_step(program)
            exported = jax.export.export(step, disabled_checks=jk.export_checks())(*arrays)
            with open(FOLDER / f"{program}_{back_end}.jax", "xb") as file:
                file.write(exported.serialize())


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_an_export_for_several_platforms(backend):
    if backend == "native" and native.cuda is None:
        pytest.skip("built without CUDA")
    tx = optax.chain(jk.clip_by_global_norm(1.0, backend=backend), ours("adamw", backend))
    step, args = jax.jit(step_of(tx)), (tree(0), tx.init(tree(0)), tree(1))
    platforms = ["cpu", "cuda"] + ["tpu"] * (backend == "auto")
    exported = jax.export.export(step, platforms=platforms, disabled_checks=jk.export_checks())
    assert_close(exported(*args).call(*args), step(*args))
