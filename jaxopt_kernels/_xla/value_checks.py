"""Lets `checkify` run the checks of an operation's values."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxopt_kernels._xla.operation import Operation


def register(primitive: Primitive) -> None:
    """Registers the primitive's rule with `checkify`.

    This needs a private name of JAX's. If that name is missing, `checkify` skips our operations'
    checks. Calling `checkify.debug_check` instead would need no private name, but its effect would
    stay in every program, where it slows dispatch and cannot be exported.
    """
    try:
        from jax._src.checkify import error_checks
    except ImportError:
        return
    error_checks[primitive] = functools.partial(_checked, primitive)


def _checked(primitive: Primitive, *arguments: Any, operation: Operation) -> Any:
    from jax.experimental import checkify

    # Newer versions of JAX pass one more argument first.
    error, enabled, *operands = arguments[not isinstance(arguments[0], checkify.Error) :]

    def checks() -> None:
        checkify.check_error(error)
        operation.check(checkify.check, *map(jnp.asarray, operands))

    merged, _ = checkify.checkify(checks, enabled | checkify.user_checks)()
    return merged, primitive.bind(*operands, operation=operation)
