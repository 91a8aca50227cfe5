"""The keywords that every optimizer takes."""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import is_function
from jaxopt_kernels._common.types import Prefix
from jaxopt_kernels._xla.operation import BACKENDS, Backend
from jaxopt_kernels.reference.rounding import Rounding
from jaxopt_kernels.reference.rules import Scalar

Factory = TypeVar("Factory", bound=Callable[..., Any])

_STATE_DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")

_DESCRIPTIONS = """\
lr_ratio: Multiplies each leaf's learning rate, and so its weight decay. A prefix of the
    parameters' tree, or a function of the parameters that returns one.
backend: "auto" runs a kernel where there is one and the jnp reference elsewhere, "native"
    raises `NoKernelError` where there is none, and "reference" never runs one.
rounding: "nearest", "stochastic" or "truncate", for 16-bit parameters and state. Unless it
    is "nearest", this must be the last transformation that changes the updates.
seed: The seed of the noise in stochastic rounding and in block-scaled state.
master_weights: Whether 16-bit parameters follow the float32 trajectory. If so, this must be
    the last transformation that changes the updates.
state_dtype: "float32" or "bfloat16"; or with a scale for each block, "float16", "int8" or
    "int4"."""


class Keywords(TypedDict, total=False):
    lr_ratio: Prefix
    backend: Backend
    rounding: Rounding
    seed: Scalar
    master_weights: bool
    state_dtype: jax.typing.DTypeLike | None


@dataclasses.dataclass(kw_only=True)
class Options:
    """The `Keywords`, checked.

    A keyword that takes a number defaults to None, because `optax.inject_hyperparams` would put any
    numeric default into the state.
    """

    lr_ratio: Prefix = None
    backend: Backend = "auto"
    rounding: Rounding = "nearest"
    seed: Scalar = None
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
        return self.state_dtype in (jnp.float16, jnp.int8, jnp.int4)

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
                '"float16", "int8" or "int4".'
            )


def takes_options(factory: Factory) -> Factory:
    """Decorates a factory whose last parameter is `**options`, and spells those keywords out.

    `optax.inject_hyperparams` reads them from the signature. In the docstring, they replace a line
    that starts with `**options:`.

    Args:
        factory: A function that returns an optimizer, and passes `options` on to it.

    >>> import inspect
    >>> factory = jk.extend.takes_options(lambda learning_rate, **options: None)
    >>> "master_weights" in inspect.signature(factory).parameters
    True
    """
    signature = inspect.signature(factory)
    declared = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if len(declared) == len(signature.parameters):
        raise TypeError(f"{factory.__name__}() must take `**options` as its last parameter.")
    shared = [
        p
        for p in inspect.signature(Options).parameters.values()
        if p.name not in signature.parameters
    ]
    signature = signature.replace(parameters=[*declared, *shared])

    @functools.wraps(factory)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if unknown := kwargs.keys() - signature.parameters.keys():
            raise TypeError(
                f"{factory.__name__}() got an unexpected keyword argument {unknown.pop()!r}"
            )
        return factory(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    checked.__doc__ = factory.__doc__ and re.sub(
        r"(?m)^( *)\*\*options:.*", lambda m: textwrap.indent(_DESCRIPTIONS, m[1]), factory.__doc__
    )
    return cast(Factory, checked)
