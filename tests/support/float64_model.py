"""A run of an optimizer and its wrappers in plain NumPy, written from the manual's formulas."""

import dataclasses
import inspect
import itertools
from typing import NamedTuple

import numpy as np

import jaxopt_kernels as jk


class Gradient(NamedTuple):
    """`error` bounds what rounding on the way may have done to each element."""

    value: np.ndarray
    error: np.ndarray

    def times(self, factor, rounding):
        value = self.value * factor
        return Gradient(value, self.error * abs(factor) + rounding * np.abs(value))


# A wrapper takes a dictionary of gradients, some of which may be None. It returns what its inner
# transformation gets, or None if that takes no step.


@dataclasses.dataclass
class Scale:
    factor: float
    rounding: float

    def __call__(self, gradients):
        return {k: g and g.times(self.factor, self.rounding) for k, g in gradients.items()}


@dataclasses.dataclass
class Clip:
    limit: float
    rounding: float

    def __call__(self, gradients):
        norm, error = (
            np.sqrt(sum((g[part] ** 2).sum() for g in gradients.values() if g)) for part in (0, 1)
        )
        factor = 1.0 if norm <= self.limit else self.limit / norm
        return Scale(factor, self.rounding + error / max(norm, self.limit))(gradients)


@dataclasses.dataclass
class ClipByShares:
    limit: float
    rounding: float
    shares: dict
    doubt: float = 0  # The largest relative error that any norm has had, and so a share's root has.

    def __call__(self, gradients):
        norms, errors = (
            {name: np.linalg.norm(g[part]) if g else 0 for name, g in gradients.items()}
            for part in (0, 1)
        )
        self.doubt = max([self.doubt, *(errors[k] / x for k, x in norms.items() if x > 0)])
        clipped = {}
        for name, norm in norms.items():
            limit = self.limit * np.sqrt(self.shares[name])
            scale = Scale(1.0 if norm <= limit else limit / norm, self.rounding + 3 * self.doubt)
            clipped |= scale({name: gradients[name]})
        if (total := sum(x**2 for x in norms.values())) > 0:
            latest = {name: x**2 / total for name, x in norms.items()}
            new = {k: max(0.9 * self.shares[k] + 0.1 * x, x / 2) for k, x in latest.items()}
            self.shares = {name: x / sum(new.values()) for name, x in new.items()}
        return clipped


class IfFinite:
    def __call__(self, gradients):
        return (
            gradients if all(np.isfinite(g.value).all() for g in gradients.values() if g) else None
        )


@dataclasses.dataclass
class Window:
    k: int
    mean: bool
    rounding: float
    taken: list = dataclasses.field(default_factory=list)

    def __call__(self, gradients):
        self.taken.append(gradients)
        if len(self.taken) < self.k:
            return None
        taken, self.taken = self.taken, []
        return {name: self._total([g[name] for g in taken if g[name]]) for name in gradients}

    def _total(self, parts):
        if not parts:
            return None
        error = sum(g.error + 1e-6 * np.abs(g.value) for g in parts)
        total = Gradient(sum(g.value for g in parts), error)
        return total.times(1 / self.k if self.mean else 1, self.rounding)


def _adam(a, rate, t, g, p, mu, nu):
    mu, nu = a.b1 * mu + (1 - a.b1) * g, a.b2 * nu + (1 - a.b2) * g * g
    top = mu / (1 - a.b1**t)
    if a.nesterov:
        top = a.b1 * mu / (1 - a.b1 ** (t + 1)) + (1 - a.b1) * g / (1 - a.b1**t)
    direction = top / (np.sqrt(nu / (1 - a.b2**t) + a.eps_root) + a.eps)
    return p - rate * (direction + getattr(a, "weight_decay", 0) * p), {"mu": mu, "nu": nu}


def _lion(a, rate, t, g, p, mu):
    direction = np.sign(a.b1 * mu + (1 - a.b1) * g) + a.weight_decay * p
    return p - rate * direction, {"mu": a.b2 * mu + (1 - a.b2) * g}


def _with_momentum(a, x, trace):
    if a.momentum is None:
        return x, {}
    trace = x + a.momentum * trace
    return x + a.momentum * trace if a.nesterov else trace, {"trace": trace}


def _sgd(a, rate, t, g, p, trace=None):
    direction, slots = _with_momentum(a, g, trace)
    return p - rate * direction, slots


def _adagrad(a, rate, t, g, p, sum_of_squares):
    total = sum_of_squares + g * g
    return p - rate * g / np.sqrt(total + a.eps), {"sum_of_squares": total}


def _rmsprop(a, rate, t, g, p, nu, mu=None, trace=None):
    slots = {"nu": a.decay * nu + (1 - a.decay) * g * g}
    correction = 1 / (1 - a.decay**t) if a.bias_correction else 1
    variance = correction * slots["nu"]
    if a.centered:
        slots["mu"] = a.decay * mu + (1 - a.decay) * g
        square = (correction * slots["mu"]) ** 2
        least = min(a.resolution / (1 - a.decay), 1) * square
        variance = np.maximum(variance * (1 + a.cancellation) - square, least)
    root = np.sqrt(variance + a.eps) if a.eps_in_sqrt else np.sqrt(variance) + a.eps
    update, traces = _with_momentum(a, -rate * g / root, trace)
    return p + update, slots | traces


def _ftrl(a, rate, t, g, p, sum_of_squares, linear):
    total, k = sum_of_squares + g * g, -a.lr_power
    z = linear + g - (total**k - sum_of_squares**k) / rate * p
    p = np.where(np.abs(z) <= a.l1, 0, (np.sign(z) * a.l1 - z) / (total**k / rate + 2 * a.l2))
    return p, {"sum_of_squares": total, "linear": z}


def _rowwise_adagrad(a, rate, t, g, p, sum_of_squares):
    x = g if a.decoupled else g + a.weight_decay * p
    total = sum_of_squares + (x * x).mean(1)
    p = p * (1 - rate * a.weight_decay * a.decoupled)
    return p - rate * x / (np.sqrt(total) + a.eps)[:, None], {"sum_of_squares": total}


def _sparse_adam(a, rate, t, g, p, mu, nu):
    mu, nu = a.b1 * mu + (1 - a.b1) * g, a.b2 * nu + (1 - a.b2) * g * g
    top = a.b1 * mu + (1 - a.b1) * g if a.nesterov else mu
    rate = rate * np.sqrt(1 - a.b2**t) / (1 - a.b1**t)
    return p - rate * top / (np.sqrt(nu) + a.eps), {"mu": mu, "nu": nu}


def _sparse_adagrad(a, rate, t, g, p, sum_of_squares):
    total = sum_of_squares + g * g
    return p - rate * g / (np.sqrt(total) + a.eps), {"sum_of_squares": total}


_RULES = {
    "adam": _adam,
    "adamw": _adam,
    "lion": _lion,
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "ftrl": _ftrl,
    "rowwise_adagrad": _rowwise_adagrad,
    "sparse_adam": _sparse_adam,
    "sparse_adagrad": _sparse_adagrad,
    "sparse_ftrl": _ftrl,
}


class Optimizer:
    """Steps one 2-D leaf. The arguments that are not given have the factory's defaults."""

    def __init__(self, factory, arguments):
        self._rule = _RULES[factory]
        signature = inspect.signature(getattr(jk, factory))
        vars(self).update({name: p.default for name, p in signature.parameters.items()} | arguments)
        self._lazy = factory.startswith(("sparse", "rowwise")) and getattr(self, "lazy", True)

    def bounds(self, rate, t, gradient, p, slots, resolution):
        """The lowest and highest new value of `p` and of each slot, over the gradient's error."""
        self.resolution, outcomes = resolution, []
        touched = (gradient.value != 0).any(1) | (not self._lazy)
        shifts = gradient.error, np.copysign(gradient.error, gradient.value)
        # float32 leaves this much of a difference between two equal numbers.
        for shift, self.cancellation in itertools.product(
            (0, *shifts, *(-x for x in shifts)), (-1e-6, 1e-6)
        ):
            new, new_slots = self._rule(self, rate, t, gradient.value + shift, p, **slots)
            outcomes.append(
                {
                    name: np.where(touched, x.T, ({"p": p} | slots)[name].T).T
                    for name, x in ({"p": new} | new_slots).items()
                }
            )
        stacks = {name: np.stack([own[name] for own in outcomes]) for name in outcomes[0]}
        return {name: (stack.min(0), stack.max(0)) for name, stack in stacks.items()}
