"""The optimizer of a drawn program, made from this package or from Optax alone."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from handwritten import handwritten

import jaxopt_kernels as jk


class Mode(NamedTuple):
    dtype: type  # Of the parameters.
    keywords: dict
    rate: float  # Only master weights can show a step that is far below a 16-bit last place.
    state_error: float  # The most that storing the state may change a step, as a part of it.

    @property
    def has_masters(self):
        return "master_weights" in self.keywords

    @property
    def has_whole_steps(self):
        return self.dtype != jnp.float32


_MASTER, _STOCHASTIC = {"master_weights": True}, {"rounding": "stochastic"}
MODES = {
    "float32": Mode(jnp.float32, {}, 1e-2, 0),
    "master": Mode(jnp.bfloat16, _MASTER, 5e-4, 0),
    "truncated master": Mode(jnp.bfloat16, _MASTER | {"rounding": "truncate"}, 5e-4, 0),
    "float16 master": Mode(jnp.float16, _MASTER, 1e-4, 0),
    "master, int8 state": Mode(jnp.bfloat16, _MASTER | {"state_dtype": "int8"}, 5e-4, 0.2),
    "stochastic": Mode(jnp.bfloat16, _STOCHASTIC, 1e-2, 0.04),
    "stochastic, int4 state": Mode(jnp.bfloat16, _STOCHASTIC | {"state_dtype": "int4"}, 1e-2, 0.8),
    "float16 state": Mode(jnp.float32, {"state_dtype": "float16"}, 1e-2, 0.01),
}
# The factory's name and keywords. A b2 of 0.999 would lose four digits in float32's `1 - b2**t`.
OURS = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.5, "nesterov": True}),
    "adam": ("adam", {"b2": 0.875}),
    "adamw": ("adamw", {"b2": 0.875, "weight_decay": 0.05}),
    "lion": ("lion", {"weight_decay": 0.05}),
    "adagrad": ("adagrad", {}),
    "rmsprop": ("rmsprop", {}),
    "rmsprop with momentum": ("rmsprop", {"momentum": 0.5}),
}
# Muon magnifies the noise of a compact state, so it is drawn only where there is none.
ONLY_EXACT = {"muon": ("muon", {"adam_b2": 0.875, "weight_decay": 0.05})}
ONLY_FUSED = {
    "lamb": ("lamb", {"b2": 0.875}),
    "adamax": ("adamax", {}),
    "novograd": ("novograd", {}),
}
NEED_PARAMS = {"adamw", "lion", "lamb", "novograd", "muon", "params_ema"}
GUARDS = {"MultiSteps", "apply_if_finite"}
SCALINGS_AFTER = {"optax.scale after", "jk.scale after", "schedule after"}


@dataclasses.dataclass
class Optimizer:
    recipe: str  # Or "handwritten".
    parts: list  # Of a handwritten one.
    is_fused: bool
    backend: str
    schedule: str | None  # Of the learning rate: "plain", "debug.callback" or "pure_callback".
    wrappers: list  # The innermost first.


def _plain_params_ema(decay):
    def update(updates, state, params):
        new = optax.apply_updates(params, updates)
        ema = optax.incremental_update(new, state.ema, 1 - decay)
        return updates, jk.ParamsEmaState(state.count + 1, ema)

    return optax.GradientTransformation(
        lambda p: jk.ParamsEmaState(jnp.zeros([], jnp.int32), p), update
    )


def _schedule(name, kind, first, events):
    def ones_like(count):
        events.append(f"called back in the {name}")
        return np.ones(np.shape(count), np.float32)

    def schedule(count):
        events.append(f"traced the {name}")
        if kind == "debug.callback":
            jax.debug.callback(lambda: ones_like(0))
        if kind != "pure_callback":
            return first / (1 + count)
        # It takes the count, or XLA could move it out of a loop.
        result = jax.ShapeDtypeStruct((), np.float32)
        one = jax.pure_callback(ones_like, result, count, vmap_method="expand_dims")
        return first * one / (1 + count)

    return schedule


def _innermost(optimizer, mode, library, events):
    rate = mode.rate
    if optimizer.schedule:
        rate = _schedule("learning rate", optimizer.schedule, rate, events)
    ours = mode.keywords | {"backend": optimizer.backend}
    if optimizer.recipe == "handwritten":
        tx = handwritten(optimizer.parts, rate, events)
    else:
        name, keywords = (OURS | ONLY_EXACT | ONLY_FUSED)[optimizer.recipe]
        if library is jk and not optimizer.is_fused:
            return getattr(jk, name)(rate, **keywords, **ours)
        tx = getattr(optax.contrib if name == "muon" else optax, name)(rate, **keywords)
    return jk.fuse(tx, **ours) if library is jk else tx


def _wrapped(tx, wrapper, library, events):
    match wrapper:
        case "clip":
            return optax.chain(library.clip_by_global_norm(3.0), tx)
        case "jk.scale before":
            return optax.chain(library.scale(0.5), tx)
        case "optax.scale after":
            return optax.chain(tx, optax.scale(0.5))
        case "jk.scale after":
            return optax.chain(tx, library.scale(0.2))
        case "schedule after":
            factor = _schedule("factor", "plain", 0.7, events)
            return optax.chain(tx, optax.scale_by_schedule(factor))
        case "params_ema":
            return optax.chain(tx, (jk.params_ema if library is jk else _plain_params_ema)(0.75))
        case "MultiSteps":
            dtype = jnp.float32 if library is jk else jnp.result_type(float)
            steps = library.MultiSteps(tx, 2, accumulator_dtype=dtype)
            return optax.GradientTransformationExtraArgs(steps.init, steps.update)
        case "apply_if_finite":
            return library.apply_if_finite(tx, 100)
        case "host offload":
            return jk.offload(tx) if library is jk else tx
    raise AssertionError(wrapper)


def transformation(optimizer, mode, library, events):
    """`library` is `jk` or `optax`. It appends to `events` when it is traced or calls back."""
    tx = _innermost(optimizer, mode, library, events)
    for wrapper in optimizer.wrappers:
        tx = _wrapped(tx, wrapper, library, events)
    return tx
