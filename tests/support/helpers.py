import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native

ROOT = Path(__file__).parents[2]
F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
DTYPES = [F32, BF16, F16]

# One recipe for each path through the rules: the factory's name and its arguments.
RECIPES = {
    "adam": ("adam", {"learning_rate": 0.01}),
    "nadam": ("adam", {"learning_rate": 0.01, "nesterov": True, "eps_root": 1e-3}),
    "adamw": ("adamw", {"learning_rate": 0.01, "weight_decay": 0.3}),
    # This b1 multiplies exactly. With 0.9, rounding decides the sign where 16-bit values cancel.
    "lion": ("lion", {"learning_rate": 0.01, "b1": 0.875, "weight_decay": 0.3}),
    "sgd": ("sgd", {"learning_rate": 0.01}),
    "momentum": ("sgd", {"learning_rate": 0.01, "momentum": 0.9}),
    "nesterov": ("sgd", {"learning_rate": 0.01, "momentum": 0.8, "nesterov": True}),
    "adagrad": ("adagrad", {"learning_rate": 0.05}),
    "rmsprop": ("rmsprop", {"learning_rate": 0.01}),
    "centered": (
        "rmsprop",
        {"learning_rate": 0.01, "centered": True, "initial_scale": 9.0, "eps": 0.1},
    ),
    "rmsprop_momentum": ("rmsprop", {"learning_rate": 0.01, "momentum": 0.5, "eps_in_sqrt": False}),
    "rmsprop_all": (
        "rmsprop",
        {"learning_rate": 0.01, "eps": 0.1, "centered": True, "momentum": 0.8}
        | {"nesterov": True, "bias_correction": True},
    ),
    "ftrl": ("ftrl", {"learning_rate": 0.1, "l1": 0.2, "l2": 0.05}),
    "ftrl_power": ("ftrl", {"learning_rate": 0.1, "lr_power": -0.3}),
}
SPARSE_RECIPES = {
    "rowwise": ("rowwise_adagrad", {"learning_rate": 0.1, "eps": 1e-3}),
    "rowwise_decay": ("rowwise_adagrad", {"learning_rate": 0.1, "weight_decay": 0.3}),
    "rowwise_decoupled": (
        "rowwise_adagrad",
        {"learning_rate": 0.1, "weight_decay": 0.3, "decoupled": True},
    ),
    "lazy_adam": ("sparse_adam", {"learning_rate": 0.1, "eps": 0.1}),
    "every_row_adam": (
        "sparse_adam",
        {"learning_rate": 0.1, "eps": 0.1, "lazy": False, "nesterov": True},
    ),
    "sparse_adagrad": ("sparse_adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.1}),
    "sparse_ftrl": ("sparse_ftrl", {"learning_rate": 0.1, "l1": 0.2, "l2": 0.05}),
    "sgd": RECIPES["sgd"],
}
# One mode for each way of storing a leaf: the parameters' dtype and the optimizer's keywords.
MODES = {
    "stochastic": (BF16, {"rounding": "stochastic"}),
    "master": (BF16, {"master_weights": True}),
    "truncated_master": (
        BF16,
        {"master_weights": True, "rounding": "truncate", "state_dtype": "bfloat16"},
    ),
    "float16_master": (F16, {"master_weights": True}),
    "int8": (BF16, {"rounding": "stochastic", "state_dtype": "int8"}),
    "int4": (BF16, {"rounding": "stochastic", "state_dtype": "int4"}),
    "float16": (F32, {"state_dtype": "float16"}),
}
OPTAX_RECIPES = [name for name, (factory, _) in RECIPES.items() if hasattr(optax, factory)]


def ours(recipe, backend="native", **overrides):
    factory, arguments = (RECIPES | SPARSE_RECIPES)[recipe]
    return getattr(jk, factory)(**arguments | overrides, backend=backend)


def theirs(recipe, **overrides):
    factory, arguments = RECIPES[recipe]
    return getattr(optax, factory)(**arguments | overrides)


def normal(seed, shape, dtype=F32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def tree(seed, dtype=F32):
    return {"w": normal([seed, 0], (37, 9), dtype), "b": normal([seed, 1], (9,), dtype)}


def step_of(tx, apply=optax.apply_updates):
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return apply(params, updates), state

    return step


def train(tx, params, gradients, state=None, transform=jax.jit):
    """The parameters and state after a step on each of the gradients."""
    step = transform(step_of(tx))
    state = tx.init(params) if state is None else state
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def row_step_of(tx):
    """A step whose gradient is given as `(ids, values)`."""
    return lambda table, state, rows: step_of(tx)(table, state, jk.sparse_gradient(table, *rows))


def train_rows(tx, table, batches, state=None):
    step = jax.jit(row_step_of(tx))
    state = tx.init(table) if state is None else state
    for ids, values in batches:
        table, state = step(table, state, (jnp.asarray(ids), jnp.asarray(values)))
    return table, state


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_same_types(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (np.shape(a), jnp.result_type(a)) == (np.shape(b), jnp.result_type(b))


def assert_close(got, want, rtol=1e-5, atol=1e-6):
    assert_same_types(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(wide(a), wide(b), rtol=rtol, atol=atol)


def assert_equal(got, want):
    """Bit for bit, but for the sign and payload of a NaN."""
    assert_close(got, want, rtol=0, atol=0)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        zero = wide(a) == 0
        np.testing.assert_array_equal(
            np.signbit(wide(a).real[zero]), np.signbit(wide(b).real[zero])
        )


def assert_same_change(got, want, start, tolerance=1e-4):
    """Compares how far the parameters moved, beside which an error of 1% is large."""
    assert_same_types(got, want)
    for a, b, origin in zip(*map(jax.tree.leaves, (got, want, start)), strict=True):
        if np.size(origin):
            moved = wide(b) - wide(origin)
            rounding = 2 * np.finfo(np.float32).eps * np.abs(wide(b)).max()
            limit = tolerance * np.abs(moved).max() + rounding
            np.testing.assert_allclose(wide(a) - wide(origin), moved, rtol=0, atol=limit)


def assert_within_last_place(got, want, atol=1e-6):
    """As close as float32 arithmetic, rounded once to each array's dtype, can be."""
    assert_same_types(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        rtol = max(float(jnp.finfo(a.dtype).eps), 1e-5) if a.dtype.kind not in "iu" else 0
        np.testing.assert_allclose(wide(a), wide(b), rtol=rtol, atol=atol)


class Program:
    """A compiled program, to ask what it does."""

    def __init__(self, function, *args):
        """Takes a jitted function and its arguments, or one that is lowered already."""
        self.compiled = (function.lower(*args) if args else function).compile()
        self.text = self.compiled.as_text()

    @property
    def bodies(self):
        """The text of each computation, by its name."""
        pattern = r"^(?:ENTRY )?(%\S+) \((.*?)^}"
        return dict(re.findall(pattern, self.text, re.MULTILINE | re.DOTALL))

    @staticmethod
    def called_by(line):
        """The computations that an instruction runs."""
        lists = re.findall(r"(?:calls|body|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)", line)
        return re.findall(r"%[\w.-]+", " ".join(lists))

    def calls(self, handler):
        target = f'custom_call_target="{native.target_name(handler)}"'
        return [line for line in self.text.splitlines() if target in line]

    def sizes(self, opcode):
        """The size of each array that an instruction of this kind yields."""
        results = re.findall(rf"= (.*?) (?:{opcode})(?:-done)?\(", self.text)
        shapes = [shape for result in results for shape in re.findall(r"\w\[([\d,]*)\]", result)]
        return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]

    def count(self, opcode):
        return len(re.findall(rf" (?:{opcode})(?:-start)?\(", self.text))

    def copies(self, at_least):
        return [size for size in self.sizes("copy") if size >= at_least]

    @property
    def temporary_bytes(self):
        return self.compiled.memory_analysis().temp_size_in_bytes


def threads_for(cpu_devices):
    """The variable that gives XLA enough threads to run a mesh of this many CPU devices.

    Once 32 computations are queued, the next launch holds a thread for each device until there is
    room. A collective in that queue also needs a thread for each device. Before 0.12, JAX takes both
    from one pool, so with fewer threads it can deadlock, and aborts the process a minute later.
    """
    return {"PJRT_NPROC": str(2 * cpu_devices)}


def python(*arguments, **environment):
    """The keywords with which `subprocess` runs Python on this checkout."""
    folders = {path.parent for path in (ROOT / "tests").glob("*/*.py")}
    paths = os.pathsep.join(map(str, (ROOT, *sorted(folders))))
    threads = threads_for(int(environment.get("JAX_NUM_CPU_DEVICES", 1)))
    return {
        "args": [sys.executable, *map(str, arguments)],
        "env": os.environ | {"PYTHONPATH": paths} | threads | environment,
        "text": True,
    }


def run_python(*arguments, check=True, **environment):
    result = subprocess.run(
        **python(*arguments, **environment),
        capture_output=True,
        timeout=300,
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
