"""Trains with every optimizer in every precision mode, and prints the table of docs/fuse.md.

The problem is a noisy quadratic whose curvatures span 100 to 1, and a quarter of whose rows have a
gradient in only one step of 20. Each optimizer gets a rate that suits it in float32. L-BFGS is left
out, since with noise it diverges in float32 too.
"""

import argparse
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

import jaxopt_kernels as jk
from examples.precisions import PRECISIONS

STEPS, SEEDS, NOISE = 400, 3, 0.1
SHAPES = {"w": (64, 128), "b": (128,)}
MODES = [mode for mode in PRECISIONS if mode not in ("float32", "plain-bfloat16")]

Factory = Callable[[Any], optax.GradientTransformation]  # Takes a rate.


def _by_name(module: Any, names: str) -> dict[str, Factory]:
    return {name: getattr(module, name) for name in names.split()}


OPTIMIZERS: dict[str, Factory] = {
    **_by_name(
        optax, "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad"
    ),
    **_by_name(optax, "fromage lamb lars lion nadam nadamw novograd optimistic_adam_v2 radam"),
    **_by_name(optax, "optimistic_gradient_descent rmsprop rprop sign_sgd signum sm3 yogi"),
    **_by_name(contrib, "ademamix adopt cocob dadapt_adamw dog dowg madgrad momo momo_adam"),
    **_by_name(
        contrib, "muon prodigy schedule_free_adamw schedule_free_sgd simplified_ademamix sophia"
    ),
    "sgd": lambda rate: optax.sgd(rate, 0.9),
    "rmsprop_centered": lambda rate: optax.rmsprop(rate, centered=True),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "polyak_sgd": optax.polyak_sgd,
    # It divides by the step before's variance, which is zero at first.
    "acprop": lambda rate: contrib.acprop(rate, eps=0.01),
    "galore": lambda rate: contrib.galore(rate, rank=32, update_proj_gap=20),
    "dpsgd": lambda rate: contrib.dpsgd(rate, 100.0, 1e-4, key=0, momentum=0.9),
    "mechanize": lambda rate: contrib.mechanize(optax.adam(rate)),
    "sam": lambda rate: contrib.sam(
        optax.adam(rate), optax.chain(contrib.normalize(), optax.sgd(0.01))
    ),
    "schedule_free": lambda rate: contrib.schedule_free(optax.rmsprop(rate), rate),
}
OURS: dict[str, Callable[..., optax.GradientTransformation]] = {
    **{f"jk.{name}": getattr(jk, name) for name in ("adamw", "lion", "adagrad", "rmsprop", "ftrl")},
    "jk.sgd": functools.partial(jk.sgd, momentum=0.9),
    "jk.rmsprop_centered": functools.partial(jk.rmsprop, centered=True),
}
WRAPPERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "adaptive_grad_clip": lambda tx: optax.chain(optax.adaptive_grad_clip(1.0), tx),
    "clip_by_global_norm": lambda tx: optax.chain(optax.clip_by_global_norm(10.0), tx),
    "clip_by_block_rms": lambda tx: optax.chain(tx, optax.clip_by_block_rms(1.0)),
    "centralize": lambda tx: optax.chain(optax.centralize(), tx),
    "add_noise": lambda tx: optax.chain(optax.add_noise(1e-3, 0.55, key=0), tx),
    "ema": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.GradientTransformationExtraArgs(
        (both := optax.MultiSteps(tx, 2)).init, both.update
    ),
    "masked": lambda tx: optax.masked(tx, dict.fromkeys(SHAPES, True)),
}
# Each rate, and the optimizers that get it. `--tune` searches for them.
_BEST = {
    0.0001: "simplified_ademamix",
    0.001: "cocob",
    0.003: "jk.lion lion signum sophia",
    0.01: "lamb madgrad",
    0.03: "jk.adamw jk.rmsprop jk.rmsprop_centered jk.sgd acprop adabelief adafactor adam adamw "
    "adan ademamix adopt amsgrad dpsgd momo_adam muon nadam nadamw optimistic_adam_v2 rmsprop "
    "rmsprop_centered sam schedule_free_adamw sgd yogi",
    0.1: "adamax adamaxw fromage galore prodigy radam rprop schedule_free sign_sgd",
    0.3: "jk.adagrad jk.ftrl adagrad dadapt_adamw noisy_sgd novograd optimistic_gradient_descent",
    1.0: "dog dowg schedule_free_sgd sm3",
    3.0: "momo polyak_sgd",
    10.0: "lars mechanize",
    30.0: "adadelta",
}
RATES = {name: rate for rate, names in _BEST.items() for name in names.split()}


@dataclasses.dataclass(frozen=True)
class Run:
    error: float  # The final loss without its noise, as a share of the first. The seeds' mean.
    bytes_kept: float  # Of weights and state, for each parameter.


class Problem(NamedTuple):
    start: Any
    target: Any
    curvatures: Any
    noise: Any  # For each step.
    is_seen: Any  # For each step and row of "w": whether that has a gradient.

    def loss(self, params: Any, **_: object) -> jax.Array:
        return (
            sum(jnp.sum(self.curvatures[k] * (params[k] - self.target[k]) ** 2) for k in SHAPES) / 2
        )


@functools.cache
def problem_of(seed: int) -> Problem:
    rng = np.random.default_rng(seed)

    def drawn(draw: Callable[..., np.ndarray], *outer: int) -> dict[str, np.ndarray]:
        return {name: np.float32(draw((*outer, *shape))) for name, shape in SHAPES.items()}

    # Every mode starts from the same weights, so they are ones that bfloat16 can hold.
    start, target = (
        drawn(lambda size: rng.normal(0, 0.5, size).astype(jnp.bfloat16)) for _ in "st"
    )
    curvatures = drawn(lambda size: 0.01 ** rng.random(size))
    noise = drawn(lambda size: rng.normal(0, NOISE, size), STEPS)
    is_seen = rng.random((STEPS, 64, 1)) < np.where(np.arange(64) < 16, 0.05, 1.0)[:, None]
    return Problem(start, target, curvatures, noise, is_seen)


def final_error(tx: Any, dtype: Any, problem: Problem, name: str) -> jax.Array:
    tx, loss = optax.with_extra_args_support(tx), problem.loss

    def step(carry: Any, draws: Any) -> tuple[Any, jax.Array]:
        (params, state), (noise, is_seen) = carry, draws
        value, exact = jax.value_and_grad(loss)(optax.tree.cast(params, jnp.float32))
        gradients = optax.tree.add(exact, noise)
        gradients = optax.tree.cast(gradients | {"w": is_seen * gradients["w"]}, dtype)
        if name == "dpsgd":  # It takes a gradient for each example.
            gradients = jax.tree.map(lambda x: x[None], gradients)
        extra = {"obj_fn": loss} if name == "sophia" else {} if name == "sam" else {"value": value}
        updates, state = tx.update(gradients, state, params, **extra)
        return (optax.apply_updates(params, updates), state), value

    params = optax.tree.cast(problem.start, dtype)
    _, losses = jax.lax.scan(step, (params, tx.init(params)), (problem.noise, problem.is_seen))
    return losses[-20:].mean() / losses[0]


def trained(name: str, mode: str, wrapper: str | None = None, seeds: int = SEEDS) -> Run:
    dtype, keywords = PRECISIONS[mode]
    if name in OURS:
        tx = OURS[name](RATES[name], **keywords)
    else:
        tx = OPTIMIZERS[name](RATES[name])
        tx = WRAPPERS[wrapper](tx) if wrapper else tx
        tx = jk.fuse(tx, **keywords) if keywords else tx
    run = jax.jit(lambda problem: final_error(tx, dtype, problem, name))
    errors = np.array([run(problem_of(seed)) for seed in range(seeds)])
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in SHAPES.items()}
    arrays = jax.tree.leaves((params, jax.eval_shape(tx.init, params)))
    kept = sum(x.size * x.dtype.itemsize for x in arrays) / sum(map(math.prod, SHAPES.values()))
    return Run(float(errors.mean()), kept)


def best_rate(name: str) -> float:
    rates = [float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 3)]
    factory = (OPTIMIZERS | OURS)[name]
    run = jax.jit(lambda rate, problem: final_error(factory(rate), jnp.float32, problem, name))
    return rates[np.nanargmin([run(rate, problem_of(0)) for rate in rates])]


def row_of(name: str, wrapper: str | None) -> str:
    plain = trained(name, "float32", wrapper)
    cells = [name, f"{plain.bytes_kept:.1f}", f"{plain.error:.2g}"]
    for run in (trained(name, mode, wrapper) for mode in MODES):
        ratio = run.error / plain.error
        mark = "" if ratio <= 2 else "**"
        cells.append(f"{run.bytes_kept:.1f}, {mark}{ratio:.2f}x{mark}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stability", description=__doc__)
    parser.add_argument("names", nargs="*", help="optimizers (default: all)")
    parser.add_argument("--wrapper", choices=WRAPPERS, help="put each inside this")
    parser.add_argument("--tune", action="store_true", help="search for the rates instead")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "With `state_dtype|ftrl computes")  # The table says both.
    if unknown := set(args.names) - {*OPTIMIZERS, *OURS}:
        parser.error(f"there is no optimizer named {unknown.pop()!r}")
    for name in args.names or [*sorted(OURS), *sorted(OPTIMIZERS)]:
        print(
            f"{name!r}: {best_rate(name)}," if args.tune else row_of(name, args.wrapper), flush=True
        )
        jax.clear_caches()


if __name__ == "__main__":
    main()
