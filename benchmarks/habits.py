"""The steps that people really write, each against the same step with Optax."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import workloads
from benchmarks.dense import LIBRARIES, Recipe, adamw, clipped_adamw
from benchmarks.timing import OURS, Contender, Result, looping, race

Shapes = Sequence[tuple[int, ...]]
SMALLER = {"width": 132, "layers": 6}  # 8M parameters.


@dataclasses.dataclass(frozen=True)
class Habit:
    recipe: Recipe = adamw
    logs: tuple[str, ...] = ()  # Any of "gradients", "updates", "old" and "new".
    norm: Callable[[ModuleType], Callable[..., Any]] = lambda _: optax.tree.norm
    passes_params: bool = True
    selects: bool = False
    transform: Callable[..., Any] = lambda step: jax.jit(step, donate_argnums=0)

    def step(self, library: ModuleType) -> Callable[..., Any]:
        tx = self.recipe(library)
        extra = {"value": 1.0} if isinstance(tx, optax.GradientTransformationExtraArgs) else {}

        def step(carry: Any, gradients: Any) -> Any:
            params, state, _ = carry
            updates, new_state = tx.update(
                gradients, state, params if self.passes_params else None, **extra
            )
            new = optax.apply_updates(params, updates), new_state
            trees = {"gradients": gradients, "updates": updates, "old": params, "new": new[0]}
            if self.selects:  # As Flax's manual does for DynamicScale.
                finite = jnp.array([jnp.isfinite(g).all() for g in gradients]).all()
                new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (params, state))
            return *new, [self.norm(library)(trees[name]) for name in self.logs]

        return self.transform(step)

    def contender(self, library: ModuleType, shapes: Shapes) -> Contender:
        params, gradients = (workloads.random_tree(shapes, jnp.float32, seed) for seed in (0, 1))
        state = jax.tree.map(jnp.copy, self.recipe(library).init(params))
        return looping(self.step(library), (params, state, None), gradients)

    def compare(self, case: str, shapes: Shapes, rounds: int) -> Result:
        contenders = {name: self.contender(library, shapes) for name, library in LIBRARIES.items()}
        return race(case, contenders, rounds)


def _in_a_while_loop(step: Callable[..., Any]) -> Callable[..., Any]:
    def once(carry: Any, gradients: Any) -> Any:
        count = jnp.isfinite(gradients[0].ravel()[0]).astype(int)  # Not known while tracing.
        return jax.lax.fori_loop(0, count, lambda _, x: step(x, gradients), (*carry[:2], []))

    return jax.jit(once, donate_argnums=0)


def _donating_only_the_state(step: Callable[..., Any]) -> Callable[..., Any]:
    jitted = jax.jit(lambda params, state, g: step((params, state, None), g), donate_argnums=1)
    return lambda carry, gradients: jitted(*carry[:2], gradients)


def _before(after: optax.GradientTransformation) -> Habit:
    return Habit(lambda library: optax.chain(adamw(library), after))


ALL_THREE = Habit(
    clipped_adamw,
    ("gradients", "updates", "new"),
    lambda library: jk.global_norm if library is jk else optax.tree.norm,
)
HABITS = {
    "No params": Habit(lambda library: library.adam(1e-3), passes_params=False),
    "optax.scale after": _before(optax.scale(0.5)),
    "scale_by_schedule after": _before(optax.scale_by_schedule(lambda count: 1 / (count + 1))),
    "reduce_on_plateau after": _before(optax.contrib.reduce_on_plateau()),
    "where(finite, new, old)": Habit(selects=True),
    "An ema after": _before(optax.ema(0.9)),
    "Optax's MultiSteps around": Habit(lambda library: optax.MultiSteps(adamw(library), 4)),
    "Optax's apply_if_finite around": Habit(
        lambda library: optax.apply_if_finite(adamw(library), 3)
    ),
    "Optax's clip before": Habit(
        lambda library: optax.chain(optax.clip_by_global_norm(1), adamw(library))
    ),
    "schedule_free around": Habit(
        lambda library: optax.contrib.schedule_free(adamw(library), 1e-3)
    ),
    "Inside a while_loop": Habit(transform=_in_a_while_loop),
    "No donation": Habit(transform=jax.jit),
    "Only the state donated": Habit(transform=_donating_only_the_state),
    "Eager": Habit(transform=lambda step: step),
    "Logging the gradients' norm": Habit(logs=("gradients",)),
    "Logging the updates' norm": Habit(logs=("updates",)),
    "Logging the old parameters' norm": Habit(logs=("old",)),
}


def steps(rounds: int) -> Iterator[Result]:
    for size, sizes in {"30M": {}, "8M": SMALLER}.items():
        shapes = workloads.transformer_shapes(**sizes)
        for case, habit in HABITS.items():
            yield habit.compare(f"{case}, {size}", shapes, rounds)
        contenders = {
            name: ALL_THREE.contender(library, shapes) for name, library in LIBRARIES.items()
        }
        contenders["ours, no norms"] = Habit(clipped_adamw).contender(LIBRARIES[OURS], shapes)
        yield race(f"A clip and three norms, {size}", contenders, rounds)
    tiny = [(64, 64), (64,), (64, 80), (80,), (80, 8), (8,)]
    yield Habit().compare("10,000 parameters", tiny, 50 * rounds)
    yield Habit().compare("1,000 small leaves", workloads.small_shapes(), rounds)
