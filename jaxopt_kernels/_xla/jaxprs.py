"""How to read a jaxpr: what counts as a call, how to walk equations, and how to bind them."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval as pe

T = TypeVar("T")

# Running the inner equations in the place of such a call gives the same values and derivatives.
PLAIN_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")
# The calls that are not plain have different shapes inside (`shard_map`) or custom derivatives.
# Their bodies can be read for an analysis, but must not be run in the place of the call.
CALLS = (*PLAIN_CALLS, "shard_map", "custom_jvp_call", "custom_vjp_call")

# Each element of the result is a function of the same element of the operands, and of nothing else.
_ELEMENTWISE = """
abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type copy cos
cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow
is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not or polygamma
population_count pow real reduce_precision rem round rsqrt select_n shift_left
shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# The primitives in PURE have no effects, so it does not matter whether one runs once or twice. That
# is not true of a callback or a custom call.
_REARRANGING = (
    "concatenate dynamic_slice gather iota pad reshape rev slice split squeeze stack transpose"
)
PURE = ELEMENTWISE.union(
    _REARRANGING.split(), ["reduce_sum", "reduce_max", "reduce_min", "dot_general"]
)


class Body(NamedTuple):
    jaxpr: Jaxpr
    consts: Sequence[jax.Array]


def opened(jaxpr: Any) -> Body:
    """Splits a jaxpr from its constants. It may be closed or not, depending on JAX's version."""
    return Body(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def live(jaxpr: Any) -> Body:
    """Returns the jaxpr without its dead equations. The remaining ones keep their variables."""
    whole, consts = opened(jaxpr)
    return Body(pe.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)[0], consts)


def body_of(eqn: JaxprEqn, calls: Container[str] = PLAIN_CALLS) -> Body | None:
    """What a call runs, or None for any other equation."""
    if eqn.primitive.name not in calls:
        return None
    return opened(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"])


def walk(
    body: Body,
    inputs: Sequence[T],
    constant: Callable[[Var | Literal, Any], T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
) -> list[T]:
    """Interprets a jaxpr. `apply` gives an equation's results, and may walk a call's body."""
    jaxpr = body.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for index, var in enumerate(jaxpr.constvars):
        values[var] = constant(var, body.consts[index] if body.consts else None)

    def read(atom: Var | Literal) -> T:
        return constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def operands_to_inline(eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    """The operands for an inlined body, behind the barrier that a `remat` would have put there.

    Without it XLA merges the recomputation with the forward pass, and keeps the forward values.
    """
    wanted = eqn.params.get("differentiated") and eqn.params["prevent_cse"]
    flags = wanted if isinstance(wanted, tuple) else [bool(wanted)] * len(operands)
    places = [i for i, flag in enumerate(flags) if flag]
    behind = (
        dict(zip(places, jax.lax.optimization_barrier([operands[i] for i in places]), strict=True))
        if places
        else {}
    )
    return [behind.get(i, operand) for i, operand in enumerate(operands)]


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
