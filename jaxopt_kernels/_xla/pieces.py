"""Finds the array that another was split from, as the gradient of a concatenation is.

This reads a tracer's equation. If a version of JAX hides that, XLA copies the piece, which costs
only speed. tests/tables/test_many_tables.py would notice.
"""

from typing import Any

import jax

from jaxopt_kernels._xla import jaxprs


def whole_of(matrix: jax.Array) -> tuple[jax.Array, int]:
    """Returns the widest matrix from which `matrix` was split by columns, and its offset there.

    For example, if `matrix` is columns 8 to 15 of `whole`, the result is `(whole, 8)`. If it was
    not split from anything, the result is `(matrix, 0)`.
    """
    whole: Any = matrix
    first = 0
    while eqn := getattr(whole, "parent", None):
        if eqn.primitive.name == "split" and eqn.params["axis"] == 1:
            first += int(sum(eqn.params["sizes"][: eqn.outvars.index(whole.val)]))
        elif not _returns_its_operand(eqn):
            break
        (whole,) = eqn.in_tracers
    return whole, first


def _returns_its_operand(eqn: Any) -> bool:
    """Whether it is a `jit` that does nothing, like the one `jnp.hstack` puts around each array."""
    if eqn.primitive.name != "jit":
        return False
    jaxpr, _ = jaxprs.opened(eqn.params["jaxpr"])
    return len(jaxpr.invars) == 1 and jaxpr.outvars == jaxpr.invars
