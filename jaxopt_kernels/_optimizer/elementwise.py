"""Checks that a user's rule is elementwise, by reading its jaxpr.

A leaf may reach its rule whole, as a shard, as some rows, or in a batch of `vmap`. Only a rule that
treats each element by itself gives the same result in all of these.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jaxopt_kernels._xla import jaxprs
from jaxopt_kernels.reference.rules import RuleClass

# The rule is traced once for each of these shapes. Their sizes are primes that a rule is unlikely
# to use for a vector of its own, so an array with a multiple of such a size comes from the leaf.
_SHAPES = ((101, 103), (107,))


def check(rule: RuleClass, slots: int) -> bool:
    """Raises unless the rule is elementwise. Returns whether it reads the parameter."""
    traces = [_traced(rule, slots, shape) for shape in _SHAPES]
    for trace, shape in zip(traces, _SHAPES, strict=True):
        for eqn in _equations(trace):
            if not _is_elementwise(eqn, shape):
                _refuse(
                    rule,
                    f"it uses `{eqn.primitive.name}`, which does not treat each element by itself",
                )
        if any(_has_elements(_shape(var), shape) for var in trace.constvars):
            _refuse(rule, "it makes a constant array of the leaf's shape")
    if _outline(traces[0]) != _outline(traces[1]):
        _refuse(rule, "its arithmetic depends on the leaf's shape")
    _, reads = pe.dce_jaxpr(traces[0], [True] * (1 + slots))
    return reads[-1 - slots]


def _refuse(rule: RuleClass, reason: str) -> None:
    raise ValueError(
        f"{rule.__name__}.step is not elementwise: {reason}. Sharding and offload give a rule a part "
        "of a leaf at a time. Do that work in an Optax transformation, chained with this one."
    )


def _traced(rule: RuleClass, slots: int, shape: tuple[int, ...]) -> Jaxpr:
    scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * len(rule._fields)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32)] * (2 + slots)
    try:
        trace = jax.make_jaxpr(lambda fields, *rest: rule(*fields).step(*rest), return_shape=True)
        jaxpr, results = trace(scalars, *arrays)
    except Exception as error:
        error.add_note(
            f"{rule.__name__}.step was called with g, p and {slots} slots, of shape {shape}. It must "
            "take arrays of any shape, and its fields are traced: choose by them with `jnp.where`."
        )
        raise
    if not isinstance(results, tuple | list) or len(results) != 1 + slots:
        raise TypeError(
            f"{rule.__name__}.step must return a tuple of the update and {slots} new slots, but "
            f"returned {results}."
        )
    if any(getattr(result, "shape", None) != shape for result in results):
        _refuse(rule, f"for arrays of shape {shape} it returned {results}")
    return jaxprs.opened(jaxpr).jaxpr


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations, with each inner function, branch or loop replaced by its equations."""
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        # The inner function of a scatter or a reduction takes scalars, and says nothing about how
        # the arrays are used. So such an equation is yielded itself.
        if any(_shape(var) for body in inner for var in (*body.invars, *body.outvars)):
            for body in inner:
                yield from _equations(body)
        else:
            yield eqn


def _shape(var: Var | Literal) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _has_elements(array_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return any(size % axis == 0 for size in array_shape for axis in shape)


def _is_elementwise(eqn: JaxprEqn, shape: tuple[int, ...]) -> bool:
    shapes = [_shape(var) for var in (*eqn.invars, *eqn.outvars)]
    if not any(_has_elements(array_shape, shape) for array_shape in shapes):
        return True  # A rule may do anything with values that do not have the leaf's elements.
    allowed = eqn.primitive.name in jaxprs.ELEMENTWISE
    return allowed and all(
        array_shape == shape or math.prod(array_shape) == 1 for array_shape in shapes
    )


def _outline(jaxpr: Jaxpr) -> list[tuple[str, list[str]]]:
    """The jaxpr's primitives and their constants, which must not depend on the leaf's shape."""
    return [
        (eqn.primitive.name, [str(x.val) for x in eqn.invars if isinstance(x, Literal)])
        for eqn in _equations(jaxpr)
        if eqn.primitive.name != "broadcast_in_dim"
    ]
