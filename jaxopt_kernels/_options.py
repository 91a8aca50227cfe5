"""The keywords that every optimizer takes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels import _arguments as check
from jaxopt_kernels._trees import is_function
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.rounding import Rounding

Factory = TypeVar("Factory", bound=Callable[..., Any])

_STATE_DTYPES = ("float32", "bfloat16", "float16", "int8")


class Keywords(TypedDict, total=False):
    lr_ratio: Any
    backend: Backend
    rounding: Rounding
    seed: Any
    master_weights: bool
    state_dtype: Any


@dataclasses.dataclass(kw_only=True)
class Options:
    """The `Keywords`, checked. Numbers default to None, or `inject_hyperparams` would store them."""

    lr_ratio: Any = None
    backend: Backend = "auto"
    rounding: Rounding = "nearest"
    seed: Any = None
    master_weights: bool = False
    state_dtype: Any = None

    def __post_init__(self) -> None:
        if not is_function(self.lr_ratio):
            jax.tree.map(check.ratio, self.lr_ratio)
        check.option("backend", self.backend, BACKENDS)
        check.option("rounding", self.rounding, get_args(Rounding))
        self.master_weights = check.flag("master_weights", self.master_weights)
        if self.state_dtype is not None:
            name = self.state_dtype
            if isinstance(name, np.dtype | type):
                name = np.dtype(name).name
            self.state_dtype = jnp.dtype(check.option("state_dtype", name, _STATE_DTYPES))
        if self.seed is not None:
            self._check_seed()

    @property
    def scaled(self) -> bool:
        return self.state_dtype in (jnp.float16, jnp.int8)

    @property
    def noisy(self) -> bool:
        return self.rounding == "stochastic" or self.scaled

    @property
    def whole_steps(self) -> bool:
        return self.master_weights or self.rounding != "nearest"

    def _check_seed(self) -> None:
        is_array = isinstance(self.seed, jax.Array | np.ndarray | np.generic)
        if type(self.seed) is not int and not (
            is_array and self.seed.shape == () and jnp.issubdtype(self.seed.dtype, jnp.integer)
        ):
            raise TypeError(f"`seed` must be an integer, but is {self.seed!r}.")
        if not isinstance(self.seed, jax.core.Tracer):
            if not 0 <= int(self.seed) < 2**32:
                raise ValueError(f"`seed` must be in [0, 2^32), but is {self.seed}.")
            self.seed = np.uint32(self.seed)
        if not self.noisy:
            raise ValueError(
                '`seed` does nothing here: it needs rounding="stochastic", or a `state_dtype` of '
                '"float16" or "int8".'
            )


def takes_options(factory: Factory) -> Factory:
    """Spells out a factory's `**options` in its signature, which `inject_hyperparams` reads."""
    signature = inspect.signature(factory)
    *own, _ = signature.parameters.values()
    shared = inspect.signature(Options).parameters.values()
    signature = signature.replace(parameters=[*own, *shared])

    @functools.wraps(factory)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if unknown := kwargs.keys() - signature.parameters.keys():
            raise TypeError(
                f"{factory.__name__}() got an unexpected keyword argument {unknown.pop()!r}"
            )
        return factory(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Factory, checked)
