"""Transformations as users write them, put together from terms that a tape could get wrong.

Every term has its gradient's sign, or is small beside it, so that their sum does not cancel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


def _through(dtype, x):
    return x.astype(dtype).astype(x.dtype)


def _transposed(gradient):
    if gradient.ndim != 2 or gradient.shape[0] != gradient.shape[1]:
        return gradient
    # A broadcast to the same shape does not permute, so this one adds an axis.
    permuted = jax.lax.broadcast_in_dim(abs(gradient), (1, *gradient.shape), (2, 1))
    return jnp.sign(gradient) * permuted.reshape(gradient.shape)


def _if_it_equals_itself(gradient):
    # In float32, 41 * (1 / 41) is less than 1. XLA itself multiplies by the reciprocal where an
    # array is divided by a number, so both sides of a quotient are of one kind.
    number, array = jnp.full_like(gradient, 41), gradient * 41
    return jnp.where((number / number >= 1) & (array / array >= 1), gradient, 0.5 * gradient)


def _by_rows(gradient):
    """A mean along one axis fits no tape, so the leaf stays in XLA."""
    return gradient / abs(gradient).mean(-1, keepdims=True) if gradient.ndim else gradient


TERMS = {
    "gradient": lambda g: g,
    "through bfloat16": lambda g: _through(jnp.bfloat16, g),
    "through float16": lambda g: _through(jnp.float16, g),
    "through int32": lambda g: _through(jnp.int32, 4 * g) / 4,
    "threshold": lambda g: jnp.where(abs(g) >= 1, g, 0.5 * g),
    "transposed": _transposed,
    "s / s >= 1": _if_it_equals_itself,
    "over a number": lambda g: g / 3.0,
    "over 0.0": lambda g: jnp.clip(g / 0.0, -1, 1),
    "over -0.0": lambda g: -jnp.clip(g / -0.0, -1, 1),
    "over its norm": lambda g: g / jnp.sqrt(jnp.sum(g * g)),
    "over its rows' means": _by_rows,
}
# `HandwrittenState` has a field for each of these.
SLOTS = ["trace", "error", "last"]
# These jump where a gradient is rounded differently, so theirs must arrive exactly.
JUMPING = {"through bfloat16", "through float16", "through int32", "threshold", "error", "last"}
PARTS = [*TERMS, *SLOTS, "decay if given params", "callback"]


class HandwrittenState(NamedTuple):
    trace: object  # Momentum.
    error: object  # What a compensated sum in bfloat16 has lost so far.
    last: object  # The last gradient, in bfloat16.


def handwritten(parts, rate, events):
    """Steps along the sum of the parts. It appends to `events` when it is traced or calls back."""

    def init(params):
        def zeros(slot, dtype=None):
            return optax.tree.zeros_like(params, dtype) if slot in parts else None

        return HandwrittenState(zeros("trace"), zeros("error"), zeros("last", jnp.bfloat16))

    def update(gradients, state, params=None):
        events.append("traced the transformation")
        if "callback" in parts:
            jax.debug.callback(lambda: events.append("called back in the transformation"))
        terms = [jax.tree.map(TERMS[part], gradients) for part in parts if part in TERMS]
        trace, error, last = state
        if trace is not None:
            trace = jax.tree.map(lambda old, g: 0.5 * old + g, trace, gradients)
            terms.append(trace)
        if error is not None:
            wanted = optax.tree.add(gradients, error)
            terms.append(jax.tree.map(lambda x: _through(jnp.bfloat16, x), wanted))
            error = optax.tree.sub(wanted, terms[-1])
        if last is not None:
            terms.append(optax.tree.cast_like(last, gradients))
            last = optax.tree.cast(gradients, jnp.bfloat16)
        if "decay if given params" in parts and params is not None:
            terms.append(optax.tree.scale(0.03, params))
        step_size = -(rate(0) if callable(rate) else rate) / len(terms)
        updates = jax.tree.map(lambda *own: step_size * sum(own[1:], own[0]), *terms)
        return updates, HandwrittenState(trace, error, last)

    return optax.GradientTransformation(init, update)
