"""The optimizers' maths, each the twin of a rule in cpp/core/rules.h.

A rule's fields are its scalars. `step` takes a gradient g, a parameter p and the state, and
returns the update followed by the new state.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

Scalar = Any  # A Python number or a 0-d array, traced or not.
Arrays = tuple[jax.Array, ...]


class Rule(Protocol):
    """A named tuple of scalars, with a method `step(g, p, *state)`."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Scalar]: ...

    @property
    def step(self) -> Callable[..., Arrays]: ...


RuleClass = Any  # The class of a `Rule`, called with its scalars in order.


def square(x: jax.Array) -> jax.Array:
    """The squared magnitude, which is real for complex x too."""
    return (x.conj() * x).real if jnp.iscomplexobj(x) else x * x


def add_decay(direction: jax.Array, p: jax.Array, weight_decay: Scalar) -> jax.Array:
    # An infinite parameter that has no decay must not become 0 * inf.
    return direction + weight_decay * jnp.where((weight_decay != 0) | jnp.isfinite(p), p, 0)


class Sgd(NamedTuple):
    learning_rate: Scalar

    def step(self, g: jax.Array, p: jax.Array) -> Arrays:
        return (-self.learning_rate * g,)


class Average(NamedTuple):
    """Steps a running average or total, which it takes as p. The next value to add is g."""

    added: Scalar
    dropped: Scalar

    def step(self, g: jax.Array, p: jax.Array) -> Arrays:
        return (add_decay(self.added * g, p, -self.dropped),)


class Momentum(NamedTuple):
    learning_rate: Scalar
    momentum: Scalar
    nesterov: Scalar

    def step(self, g: jax.Array, p: jax.Array, trace: jax.Array) -> Arrays:
        trace = g + self.momentum * trace
        direction = jnp.where(self.nesterov != 0, g + self.momentum * trace, trace)
        return -self.learning_rate * direction, trace


class Adam(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_weight: Scalar
    gradient_weight: Scalar
    nu_weight: Scalar
    nesterov: Scalar

    def step(self, g: jax.Array, p: jax.Array, mu: jax.Array, nu: jax.Array) -> Arrays:
        mu = self.one_minus_b1 * g + self.b1 * mu
        nu = self.one_minus_b2 * square(g) + self.b2 * nu
        mu_hat = self.mu_weight * mu + jnp.where(self.nesterov != 0, self.gradient_weight * g, 0)
        direction = mu_hat / (jnp.sqrt(self.nu_weight * nu + self.eps_root) + self.eps)
        return -self.learning_rate * add_decay(direction, p, self.weight_decay), mu, nu


class Lion(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar

    def step(self, g: jax.Array, p: jax.Array, mu: jax.Array) -> Arrays:
        direction = jnp.sign(self.one_minus_b1 * g + self.b1 * mu)
        mu = self.one_minus_b2 * g + self.b2 * mu
        return -self.learning_rate * add_decay(direction, p, self.weight_decay), mu


class Adagrad(NamedTuple):
    learning_rate: Scalar
    eps: Scalar

    def step(self, g: jax.Array, p: jax.Array, total: jax.Array) -> Arrays:
        total = square(g) + total
        direction = jnp.where(total > 0, jax.lax.rsqrt(total + self.eps), 0) * g
        return -self.learning_rate * direction, total


class Rmsprop(NamedTuple):
    learning_rate: Scalar
    decay: Scalar
    one_minus_decay: Scalar
    correction: Scalar
    eps: Scalar
    eps_root: Scalar
    # It is 0 if the rule is not centered. Otherwise it is 1 + r, where r times the square of mu is
    # the smallest variance that the stored state can resolve. The variance is kept at least that
    # large.
    centered: Scalar
    momentum: Scalar
    nesterov: Scalar

    def step(self, g: jax.Array, p: jax.Array, nu: jax.Array, *rest: jax.Array) -> Arrays:
        """`rest` is mu if it is centered, then the trace if it has momentum."""
        has_mu = self.centered != 0
        nu = self.one_minus_decay * square(g) + self.decay * nu
        mu = self.one_minus_decay * g + self.decay * (rest[0] if rest else 0)
        mean_squared = jnp.where(has_mu, square(self.correction * mu), 0)
        variance, least = (
            self.correction * nu - mean_squared,
            (self.centered - has_mu) * mean_squared,
        )
        variance = jnp.where(variance.real < least, least, variance)
        update = -self.learning_rate * (g / (jnp.sqrt(variance + self.eps_root) + self.eps))
        if not rest:
            return update, nu
        trace = update + self.momentum * rest[-1]
        moved = jnp.where(self.nesterov != 0, update + self.momentum * trace, trace)
        if len(rest) == 2:
            return moved, nu, mu, trace
        return jnp.where(has_mu, update, moved), nu, jnp.where(has_mu, mu, trace)


class Ftrl(NamedTuple):
    learning_rate: Scalar
    l1: Scalar
    l2: Scalar
    exponent: Scalar

    def step(self, g: jax.Array, p: jax.Array, n: jax.Array, z: jax.Array) -> Arrays:
        paused = self.learning_rate == 0  # The rule divides by it.
        inverse_rate = 1 / jnp.where(paused, 1, self.learning_rate)
        new_n = n + g * g
        before, after = n**self.exponent, new_n**self.exponent
        new_z = z + (g - (after - before) * inverse_rate * p)
        target = (jnp.sign(new_z) * self.l1 - new_z) / (after * inverse_rate + 2 * self.l2)
        update = jnp.where(jnp.abs(new_z) <= self.l1, 0, target) - p
        return (
            jnp.where(paused, 0, update),
            jnp.where(paused, n, new_n),
            jnp.where(paused, z, new_z),
        )


class Muon(NamedTuple):
    """Muon's scalars. There is no `step` method, since Muon is not elementwise. It has 3 stages:

    1. The rule `momentum` runs on `one_minus_beta * g`. Its update is `mu_weight * mu`.
    2. That update plus `gradient_weight * g` is orthogonalised, and multiplied by `scale`.
    3. The rule `weights` moves the parameter, with the result of stage 2 as its gradient.
    """

    learning_rate: Scalar
    weight_decay: Scalar
    beta: Scalar
    one_minus_beta: Scalar
    mu_weight: Scalar
    gradient_weight: Scalar
    eps: Scalar
    scale: Scalar

    @classmethod
    def of(cls, row: Iterable[Scalar]) -> tuple[Scalar, "Muon"]:
        """The gradient's factor and the rule, from a row of scalars that may have padding."""
        factor, *fields = row
        return factor, cls(*fields[: len(cls._fields)])

    @property
    def momentum(self) -> Momentum:
        return Momentum(-self.mu_weight, self.beta, jnp.zeros_like(self.beta))

    @property
    def weights(self) -> Average:
        return Average(-self.learning_rate, self.learning_rate * self.weight_decay)


def over_root(x: jax.Array | float, total: jax.Array, eps: Scalar) -> jax.Array:
    # With an eps of 0, an element that has never had a gradient must stay where it is.
    divisor = jnp.sqrt(total) + eps
    return jnp.where(divisor == 0, 0, x / divisor)


class SparseAdam(NamedTuple):
    step_size: Scalar
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    eps: Scalar
    nesterov: Scalar

    def step(self, g: jax.Array, p: jax.Array, mu: jax.Array, nu: jax.Array) -> Arrays:
        mu = self.one_minus_b1 * g + self.b1 * mu
        nu = self.one_minus_b2 * square(g) + self.b2 * nu
        numerator = jnp.where(self.nesterov != 0, self.one_minus_b1 * g + self.b1 * mu, mu)
        return -self.step_size * over_root(numerator, nu, self.eps), mu, nu


class SparseAdagrad(NamedTuple):
    learning_rate: Scalar
    eps: Scalar

    def step(self, g: jax.Array, p: jax.Array, total: jax.Array) -> Arrays:
        total = square(g) + total
        return -self.learning_rate * over_root(g, total, self.eps), total


class RowwiseAdagrad(NamedTuple):
    learning_rate: Scalar
    eps: Scalar
    weight_decay: Scalar
    decoupled_decay: Scalar

    def step(self, g: jax.Array, p: jax.Array, total: jax.Array) -> Arrays:
        within_row = tuple(range(1, g.ndim))
        x = add_decay(g, p, self.weight_decay)
        total = total + square(x).mean(within_row)
        rate = jnp.expand_dims(over_root(1.0, total, self.eps), within_row)
        return -self.learning_rate * add_decay(rate * x, p, self.decoupled_decay), total
