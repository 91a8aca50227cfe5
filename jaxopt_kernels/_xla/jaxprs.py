"""The pieces of a jaxpr interpreter that depend on how JAX represents its own primitives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn


class Body(NamedTuple):
    jaxpr: Jaxpr
    consts: Sequence[jax.Array]


def opened(jaxpr: Any) -> Body:
    """Takes a jaxpr with or without its constants: which one JAX holds depends on its version."""
    return Body(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def body_of(eqn: JaxprEqn) -> Body | None:
    """What a `jit` or `remat` runs, or None for any other equation."""
    if eqn.primitive.name in ("jit", "remat2"):
        return opened(eqn.params["jaxpr"])
    return opened(eqn.params["call_jaxpr"]) if eqn.primitive.name == "closed_call" else None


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
