"""Checks on the arguments of the public factories."""

import dataclasses
import math
import os
import warnings
from collections.abc import Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.types import Rate, State
from jaxopt_kernels.reference.dtypes import widened
from jaxopt_kernels.reference.rules import Scalar

T = TypeVar("T")

_NARROWED = (
    "`optax.inject_hyperparams` gives hyperparameters the parameters' dtype: "
    "pass it `hyperparam_dtype=jnp.float32`."
)


@dataclasses.dataclass(frozen=True)
class Range:
    description: str
    low: float = -math.inf
    high: float = math.inf
    excluded: tuple[float, ...] = (-math.inf, math.inf)

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and value not in self.excluded


FINITE = Range("finite")
NOT_NAN = Range("a number", excluded=())
NON_NEGATIVE = Range("finite and at least 0", low=0)
POSITIVE = Range("finite and above 0", low=0, excluded=(0, math.inf))
NON_POSITIVE = Range("finite and at most 0", high=0)
LIMIT = Range("at least 0", low=0, excluded=())
FRACTION = Range("in [0, 1]", 0, 1)
BELOW_ONE = Range("in [0, 1)", 0, 1, excluded=(1,))
MOMENTUM = Range("in (-1, 1]", -1, 1, excluded=(-1,))


def scalar(name: str, value: Scalar, allowed: Range = FINITE) -> Scalar:
    """Checks a number, and returns it as a Python float, or as float32 or wider if traced.

    The range is not checked for a traced value, since that value is not known yet.
    """
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not (_is_real(value.dtype) if is_array else isinstance(value, int | float)):
        raise TypeError(f"`{name}` must be a real number, but is {value!r}.")
    if is_array and value.size != 1:
        raise ValueError(f"`{name}` must be a single number, but has shape {value.shape}.")
    if isinstance(value, jax.core.Tracer):
        return widened(jnp.reshape(value, ()))
    number = float(np.asarray(value).item())
    if number not in allowed:
        hint = f" It is {value.dtype}. {_NARROWED}" if _is_16_bit(value) else ""
        raise ValueError(f"`{name}` must be {allowed.description}, but is {number}.{hint}")
    return number


def scalar_or_schedule(name: str, value: Rate, allowed: Range = FINITE) -> Rate:
    return value if callable(value) else scalar(name, value, allowed)


def second_moment_decay(name: str, value: Scalar) -> Scalar:
    """Like `scalar`, for a decay rate so close to 1 that a 16-bit dtype may round it to 1."""
    if isinstance(value, jax.core.Tracer) and _is_16_bit(value):
        warnings.warn(
            f"`{name}` is {value.dtype}, which rounds values near 1 to exactly 1, and the updates "
            f"are then NaN. {_NARROWED}",
            stacklevel=2,
        )
    return scalar(name, value, BELOW_ONE)


def epsilon(name: str, value: Scalar) -> Scalar:
    """As `scalar`, for a small number that guards a division."""
    number = scalar(name, value, NON_NEGATIVE)
    if isinstance(number, float):
        if number == 0 and getattr(value, "dtype", None) == jnp.float16:
            raise ValueError(f"`{name}` is 0 in float16. {_NARROWED}")
        if 0 < number < np.finfo(jnp.result_type(float)).tiny:
            raise ValueError(f"`{name}` is {number}, which would be flushed to zero.")
    return number


def ratio(value: Scalar) -> Scalar:
    return scalar("lr_ratio", value, NON_NEGATIVE)


def accumulator(value: Scalar) -> Scalar:
    return scalar("initial_accumulator_value", value, NON_NEGATIVE)


def flag(name: str, value: Scalar) -> bool:
    if isinstance(value, jax.core.Tracer) or np.ndim(value) != 0 or _item(value) not in (0, 1):
        raise TypeError(f"`{name}` takes True or False, known while tracing, but got {value!r}.")
    return bool(_item(value))


def count(name: str, value: object) -> int:
    value = _item(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` takes an integer, but got {value!r}.")
    if not 1 <= value < 2**31 - 1:
        raise ValueError(f"`{name}` must be from 1 to 2^31 - 2, but is {value}.")
    return int(value)


def transformation(name: str, value: object) -> optax.GradientTransformation:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"`{name}` must be a GradientTransformation, but is {value!r}.")
    return value


def path(name: str, value: str | os.PathLike[str]) -> str:
    """Returns it as an absolute path, which means the same after a change of directory."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"`{name}` must be a path, but is {value!r}.")
    return os.path.realpath(value)


def state(value: State, kind: type, owner: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"`state` is not a state of {owner}, which is a {kind.__name__}. "
            "Pass what `init` or `update` returned."
        )


def option(name: str, value: T, choices: Collection[object]) -> T:
    if value not in choices:
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}, but is {value!r}."
        )
    return value


def optional_dtype(name: str, value: jax.typing.DTypeLike | None) -> np.dtype | None:
    if value is None:
        return None
    problem = f"`{name}` must be a floating-point dtype, but is {value!r}."
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError as error:
        raise TypeError(problem) from error
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(problem)
    return dtype


def _item(value: Scalar) -> Scalar:
    """Turns a concrete 0-d array into a Python number, and returns anything else unchanged.

    Under `jit`, comparing even a concrete array would give a tracer, which has no truth value.
    """
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    is_known = is_array and not isinstance(value, jax.core.Tracer)
    return value.item() if is_known and value.ndim == 0 else value


def _is_real(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _is_16_bit(value: Scalar) -> bool:
    return getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16)
