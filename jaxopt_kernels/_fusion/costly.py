"""Puts a transformation's matrix products in branches, which a skipped step does not take."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxopt_kernels._xla import graph, jaxprs, primitive
from jaxopt_kernels._xla.graph import Known, Node, Value

# These take far longer than a pass over their operands. So may a `dot_general`.
_COSTLY = frozenset(
    {"conv_general_dilated", "ragged_dot_general", "fft", "sort", "top_k"}
    | {"cholesky", "eig", "eigh", "lu", "qr", "geqrf", "schur", "svd", "triangular_solve"}
)


def run(nodes: Sequence[Node], known: Known, skip: jax.Array) -> None:
    """As `graph.run`. If `skip`, the costly nodes and what follows from each alone give zeros.

    That changes no result, since the wrapper that set `skip` then keeps the old state and gives
    updates of zero.
    """
    before, groups, after = _grouped(nodes)
    graph.run(before, known)
    for group in groups:
        if not all(map(_can_be_left_out, group)):
            graph.run(group, known)
            continue
        values = [value for node in group for value in node.outputs]
        zeros = functools.partial(_zeros, values)
        results = jax.lax.cond(skip, zeros, functools.partial(_computed, group, known, values))
        known.update(zip(values, results, strict=True))
    graph.run(after, known)


def _zeros(values: Sequence[Value]) -> list[jax.Array]:
    return [primitive.zeros(value.type) for value in values]


def _computed(nodes: Sequence[Node], known: Known, values: Sequence[Value]) -> list[jax.Array]:
    inside = {value: known[value] for node in nodes for value in node.inputs if value in known}
    graph.run(nodes, inside)
    return [inside[value] for value in values]


def _grouped(nodes: Sequence[Node]) -> tuple[list[Node], list[list[Node]], list[Node]]:
    """The nodes that need no costly one; groups that do not need each other; and the rest.

    Usually each leaf has its own group, so that XLA need not hold all the leaves' results at once.
    The rest are cheap nodes that need several groups, as a global norm does, and what needs those.
    """
    needed_by_costly, leads_to_costly = set[Value](), set[int]()
    costly = {i for i, node in enumerate(nodes) if any(map(_is_costly, _equations(node.eqn)))}
    for place, node in reversed(list(enumerate(nodes))):
        # Prints and callbacks keep their order, so all that follow a costly node share one group.
        if place in costly or node.eqn.effects or not needed_by_costly.isdisjoint(node.outputs):
            leads_to_costly.add(place)
            needed_by_costly.update(node.inputs)

    before, after, late = list[Node](), list[Node](), set[Value]()
    joined = dict[int, int]()  # From a node's place to a later one of its group.
    makers, last_effect = dict[Value, int](), list[int]()

    def last_of(place: int) -> int:
        while joined[place] != place:
            joined[place] = joined[joined[place]]
            place = joined[place]
        return place

    for place, node in enumerate(nodes):
        needed = [makers[value] for value in node.inputs if value in makers]
        needed_groups = set(map(last_of, needed + (last_effect if node.eqn.effects else [])))
        if place not in leads_to_costly and (len(needed_groups) > 1 or late & {*node.inputs}):
            after.append(node)
            late.update(node.outputs)
        elif needed_groups or place in costly:
            joined |= dict.fromkeys([place, *needed_groups], place)
            makers |= dict.fromkeys(node.outputs, place)
            last_effect = [place] if node.eqn.effects else last_effect
        else:
            before.append(node)
    groups: dict[int, list[Node]] = {}
    for place in joined:
        groups.setdefault(last_of(place), []).append(nodes[place])
    return before, list(groups.values()), after


def _equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """This one, and all in its calls, loops and branches."""
    yield eqn
    for param in eqn.params.values():
        for item in param if isinstance(param, tuple) else (param,):
            for inner in getattr(jaxprs.opened(item).jaxpr, "eqns", ()):
                yield from _equations(inner)


def _is_costly(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in _COSTLY
    # A product with a vector is just one pass over the other operand.
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    ranks = (operand.aval.ndim for operand in eqn.invars)  # type: ignore[attr-defined]
    return min(ranks) > len(contracted) + len(batch)


def _can_be_left_out(node: Node) -> bool:
    """Not a callback. Nor a collective, for which devices that do not skip would wait for ever."""

    def is_collective(eqn: JaxprEqn) -> bool:
        axes = jax.tree.leaves([eqn.params.get(name) for name in ("axes", "axis_name")])
        return not all(isinstance(axis, int) for axis in axes)

    has_zeros = (not jnp.issubdtype(x.type.dtype, jax.dtypes.extended) for x in node.outputs)
    return (
        not node.eqn.effects
        and not any(map(is_collective, _equations(node.eqn)))
        and all(has_zeros)
    )
