"""`fuse`, against the same transformation jitted and donated."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import dense, workloads
from benchmarks.timing import OURS, Contender, Result, looping, race

RATE = 1e-3


def cautious_adam() -> optax.GradientTransformation:
    """Keeps the elements of a step that agree with the gradient (Liang et al., 2024)."""
    adam = optax.scale_by_adam()

    def agreeing(direction: jax.Array, gradient: jax.Array) -> jax.Array:
        mask = (direction * gradient > 0).astype(gradient.dtype)
        return direction * mask / jnp.maximum(mask.mean(), 1e-3)

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        directions, state = adam.update(gradients, state)
        return jax.tree.map(agreeing, directions, gradients), state

    return optax.chain(optax.GradientTransformation(adam.init, update), optax.scale(-RATE))


HEADLINE = {
    "AdamW from scale_by_adam": dense.adamw(optax),
    "The same after a clip": dense.clipped_adamw(optax),
    "adabelief": optax.adabelief(RATE),
    "cautious Adam": cautious_adam(),
    "lamb": optax.lamb(RATE),
    "lars": optax.lars(RATE),
    "schedule_free_adamw": optax.contrib.schedule_free_adamw(RATE),
}
# All others that take only a rate. The rest need a loss function, or a gradient for each example.
OTHERS = {
    name: getattr(module, name)(RATE)
    for module, names in {
        optax: "adadelta adafactor adagrad adam adamax adamaxw adan amsgrad fromage lion nadam nadamw "
        "novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd signum "
        "sm3 yogi",
        optax.contrib: "acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad muon prodigy "
        "schedule_free_sgd simplified_ademamix",
    }.items()
    for name in names.split()
}


def _compare(case: str, tx: optax.GradientTransformation, rounds: int, **more: Contender) -> Result:
    contenders, megabytes = {}, []
    for name, variant in {OURS: jk.fuse(tx), "Optax": tx}.items():
        params, gradients = jax.tree.map(jnp.copy, (_tree(0), _tree(1)))
        carry = params, jax.tree.map(jnp.copy, variant.init(params))
        step = workloads.optimizer_step(variant).lower(carry, gradients).compile()
        contenders[name] = looping(step, carry, gradients)
        megabytes.append(f"{step.memory_analysis().temp_size_in_bytes / 1e6:.0f}")
    result = race(case, contenders | more, rounds, warmups=1)
    return dataclasses.replace(result, remark=f"temporaries {' against '.join(megabytes)} MB")


@functools.cache
def _tree(seed: int) -> list[jax.Array]:
    return workloads.random_tree(workloads.transformer_shapes(), jnp.float32, seed)


def headline(rounds: int) -> Iterator[Result]:
    compiled_rule = {"jk.adamw": workloads.stepping(dense.adamw(jk), _tree(0), _tree(1))}
    for case, tx in HEADLINE.items():
        yield _compare(case, tx, rounds, **compiled_rule)
        compiled_rule = {}


def others(rounds: int) -> Iterator[Result]:
    for name, tx in OTHERS.items():
        yield _compare(name, tx, rounds)


def compilation(rounds: int) -> Iterator[Result]:
    tx = optax.adamw(RATE)
    yield dense.race_compiling("fused AdamW", {OURS: jk.fuse(tx), "Optax": tx}, rounds)
