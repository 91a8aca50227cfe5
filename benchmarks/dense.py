"""The dense optimizers on a CPU, against Optax, the peers and the memory limit."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxopt_kernels as jk
from benchmarks import peers, workloads
from benchmarks.limit import memory_limit
from benchmarks.timing import OURS, Contender, Result, looping, race
from examples.transformer import Transformer, matrices, train_step

LIBRARIES = {OURS: jk, "Optax": optax}

Recipe = Callable[[ModuleType], optax.GradientTransformation]


def adamw(library: ModuleType) -> optax.GradientTransformation:
    return library.adamw(1e-3, mask=matrices)


def clipped_adamw(library: ModuleType) -> optax.GradientTransformation:
    return optax.chain(library.clip_by_global_norm(1.0), adamw(library))


def lion(library: ModuleType) -> optax.GradientTransformation:
    return library.lion(1e-4)


def momentum(library: ModuleType) -> optax.GradientTransformation:
    return library.sgd(1e-3, 0.9)


class Case(NamedTuple):
    name: str
    recipe: Recipe
    dtype: Any
    rule: str  # By which a peer is found.

    @property
    def slots(self) -> int:
        return 2 if self.rule == "Adam" else 1

    def peers(self, params: Sequence[jax.Array]) -> dict[str, Contender]:
        arguments = self.rule, params, self.recipe is clipped_adamw
        return peers.torch_fused(*arguments) | peers.deepspeed(*arguments)


CASES = [
    Case("AdamW, float32", adamw, jnp.float32, "Adam"),
    Case("Lion, float32", lion, jnp.float32, "Lion"),
    Case("Clip and AdamW, float32", clipped_adamw, jnp.float32, "Adam"),
    Case("AdamW, bfloat16", adamw, jnp.bfloat16, "Adam"),
    Case("Lion, bfloat16", lion, jnp.bfloat16, "Lion"),
    Case("SGD momentum, float32", momentum, jnp.float32, "SGD"),
    Case("SGD momentum, bfloat16", momentum, jnp.bfloat16, "SGD"),
    Case("Adagrad, float32", lambda library: library.adagrad(1e-3), jnp.float32, "Adagrad"),
]


def _in_jax(case: Case, params: Sequence[jax.Array]) -> dict[str, Contender]:
    optax_step = workloads.stepping(case.recipe(optax), params, params)
    return {"Optax": optax_step, "limit": memory_limit(params, case.slots)}


def _dispatch(case: Case, params: Sequence[jax.Array]) -> Contender:
    """What JAX takes to call a step that does nothing, with as many arrays as the real one."""
    tiny = [jnp.zeros((1,) * leaf.ndim, leaf.dtype) for leaf in params]
    carry = jax.tree.map(jnp.copy, (tiny, case.recipe(jk).init(tiny)))
    return looping(jax.jit(lambda carry, _: carry, donate_argnums=0, keep_unused=True), carry, tiny)


def optimizers(rounds: int) -> Iterator[Result]:
    for case in CASES:
        params = workloads.random_tree(workloads.transformer_shapes(), case.dtype, 0)
        ours = {OURS: workloads.stepping(case.recipe(jk), params, params)}
        others = _in_jax(case, params) | {"dispatch": _dispatch(case, params)} | case.peers(params)
        yield race(case.name, ours | others, rounds)


def ten_times_larger(rounds: int) -> Iterator[Result]:
    """In two heats, so that 20 GB of memory are enough."""
    shapes = [(10 * rows, *rest) for rows, *rest in workloads.transformer_shapes()]
    for case in CASES:
        params = workloads.random_tree(shapes, case.dtype, 0)
        ours = {OURS: workloads.stepping(case.recipe(jk), params, params)}
        for others in (_in_jax, Case.peers):
            yield race(f"{case.name}, 300M", ours | others(case, params), rounds)
            gc.collect()
        del ours, params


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


def race_compiling(
    case: str,
    optimizers: dict[str, optax.GradientTransformation],
    rounds: int,
    shapes: Sequence[tuple[int, ...]] = (),
) -> Result:
    """By default, of 1,000 small leaves."""
    params = [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes or workloads.small_shapes()]

    def trace_and_compile(tx: optax.GradientTransformation) -> None:
        jax.clear_caches()
        workloads.optimizer_step(tx).lower(
            (params, jax.eval_shape(tx.init, params)), params
        ).compile()

    contenders = {name: functools.partial(trace_and_compile, tx) for name, tx in optimizers.items()}
    return race(f"Compiling {len(params):,} leaves, {case}", contenders, min(rounds, 3), warmups=0)


def compilation(rounds: int) -> Iterator[Result]:
    for case, recipe in (("AdamW", lambda lib: lib.adamw(1e-3)), ("clip and AdamW", clipped_adamw)):
        yield race_compiling(
            case, {name: recipe(library) for name, library in LIBRARIES.items()}, rounds
        )
    for case in ("unrolled steps", "parts of a partition"):
        lowerings = {name: functools.partial(_lower_many, x, case) for name, x in LIBRARIES.items()}
        yield race(f"Lowering 300 {case}", lowerings, min(rounds, 3), warmups=0)


def _lower_many(library: ModuleType, case: str, count: int = 300) -> None:
    jax.clear_caches()
    tx, repeats = adamw(library), count
    params: Any = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((64, 64), (64,))]
    if case != "unrolled steps":
        params, repeats = dict.fromkeys(range(count), params), 1
        tx = optax.partition(dict.fromkeys(params, tx), {part: part for part in params})

    def steps(params: Any, state: Any) -> Any:
        for _ in range(repeats):
            updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return params, state

    jax.jit(steps, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params))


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
