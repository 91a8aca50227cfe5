"""The dense optimizers on a CPU, against Optax and the memory limit."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxopt_kernels as jk
from benchmarks import workloads
from benchmarks.limit import memory_limit
from benchmarks.timing import OURS, Contender, Result, looping, race
from examples.transformer import Transformer, matrices, train_step

LIBRARIES = {OURS: jk, "optax": optax}

Recipe = Callable[[ModuleType], optax.GradientTransformation]


def adamw(library: ModuleType) -> optax.GradientTransformation:
    return library.adamw(1e-3, mask=matrices)


def clipped_adamw(library: ModuleType) -> optax.GradientTransformation:
    return optax.chain(library.clip_by_global_norm(1.0), adamw(library))


def lion(library: ModuleType) -> optax.GradientTransformation:
    return library.lion(1e-4)


# The case, its recipe and dtype, and the arrays of state for each parameter.
CASES: list[tuple[str, Recipe, Any, int]] = [
    ("AdamW float32", adamw, jnp.float32, 2),
    ("Lion float32", lion, jnp.float32, 1),
    ("Clip and AdamW float32", clipped_adamw, jnp.float32, 2),
    ("AdamW bfloat16", adamw, jnp.bfloat16, 2),
    ("Lion bfloat16", lion, jnp.bfloat16, 1),
    ("SGD momentum float32", lambda library: library.sgd(1e-3, 0.9), jnp.float32, 1),
    ("SGD momentum bfloat16", lambda library: library.sgd(1e-3, 0.9), jnp.bfloat16, 1),
    ("Adagrad float32", lambda library: library.adagrad(1e-3), jnp.float32, 1),
]


def optimizers(rounds: int) -> Iterator[Result]:
    shapes = workloads.transformer_shapes()
    for case, recipe, dtype, slots in CASES:
        params, gradients = (workloads.random_tree(shapes, dtype, seed) for seed in (0, 1))
        contenders = {
            name: workloads.stepping(recipe(library), params, gradients)
            for name, library in LIBRARIES.items()
        }
        yield race(case, contenders | {"limit": memory_limit(params, slots)}, rounds)


def wrappers(rounds: int) -> Iterator[Result]:
    shapes = workloads.transformer_shapes()
    params, gradients = (workloads.random_tree(shapes, jnp.float32, seed) for seed in (0, 1))

    def compare(case: str, recipe: Recipe, steps: int = 1) -> Result:
        def window(library: ModuleType) -> Contender:
            step = workloads.stepping(recipe(library), params, gradients)
            return lambda: [step() for _ in range(steps)]

        return race(case, {name: window(library) for name, library in LIBRARIES.items()}, rounds)

    yield compare("MultiSteps, a window of 4", lambda lib: lib.MultiSteps(adamw(lib), 4), 4)
    yield compare("apply_if_finite", lambda lib: lib.apply_if_finite(adamw(lib), 3))
    yield compare(
        "apply_if_finite with a clip", lambda lib: lib.apply_if_finite(clipped_adamw(lib), 3)
    )


def compilation(rounds: int) -> Iterator[Result]:
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in workloads.small_shapes()]

    def trace_and_compile(tx: optax.GradientTransformation) -> None:
        jax.clear_caches()
        workloads.optimizer_step(tx).lower(
            (params, jax.eval_shape(tx.init, params)), params
        ).compile()

    for case, recipe in (("AdamW", lambda lib: lib.adamw(1e-3)), ("clip and AdamW", clipped_adamw)):
        contenders = {
            name: functools.partial(trace_and_compile, recipe(library))
            for name, library in LIBRARIES.items()
        }
        yield race(f"Compiling 1,000 leaves, {case}", contenders, min(rounds, 3), warmups=0)


def race_train_steps(model: Transformer, tokens: jax.Array, rounds: int) -> Iterator[Result]:
    init = jax.jit(model.init)

    def training(tx: optax.GradientTransformation) -> tuple[Contender, float]:
        params = init(jax.random.key(0), tokens[:, :-1])["params"]
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx).replace(
            step=jnp.int32(0)
        )
        step = jax.jit(train_step, donate_argnums=0).lower(state, tokens).compile()
        megabytes = step.memory_analysis().temp_size_in_bytes / 1e6
        return looping(lambda carry: step(carry[0], tokens), (state, None)), megabytes

    for case, recipe in (("clip and AdamW", clipped_adamw), ("AdamW", adamw)):
        runs = {name: training(recipe(library)) for name, library in LIBRARIES.items()}
        result = race(f"Train step, {case}", {name: run for name, (run, _) in runs.items()}, rounds)
        memory = " against ".join(f"{megabytes:.0f}" for _, megabytes in runs.values())
        yield dataclasses.replace(result, remark=f"temporaries {memory} MB")


def train_steps(rounds: int) -> Iterator[Result]:
    model = Transformer()
    tokens = jax.random.randint(jax.random.key(1), (1, 65), 0, model.vocabulary)
    return race_train_steps(model, tokens, rounds)
