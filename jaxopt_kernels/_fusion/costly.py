"""Puts a transformation's matrix products in branches, which a skipped step does not take."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxopt_kernels._xla import graph, jaxprs, primitive
from jaxopt_kernels._xla.graph import Known, Node, Value

# These primitives take far longer than one pass over their operands. A `dot_general` may too, which
# `_is_costly` decides from its shapes.
_COSTLY = frozenset(
    {"conv_general_dilated", "ragged_dot_general", "fft", "sort", "top_k"}
    | {"cholesky", "eig", "eigh", "lu", "qr", "geqrf", "schur", "svd", "triangular_solve"}
)


def run(nodes: Sequence[Node], known: Known, skip: jax.Array) -> None:
    """Runs the nodes as `graph.run` does, but avoids the costly ones if `skip` is true.

    The costly nodes, and the other nodes in their groups, then give zeros. That changes no result,
    because the wrapper that set `skip` keeps the old state and gives updates of zero.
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
    """Splits the nodes into those before the costly ones, the costly groups, and those after.

    The nodes before depend on no costly node. A group has costly nodes and what follows from them
    alone, and no group depends on another. Usually each leaf has a separate group, so that XLA need
    not hold the results of all leaves at once.

    The nodes after are the cheap ones that need several groups, as a global norm does, and
    everything that depends on those.
    """
    needed_by_costly, leads_to_costly = set[Value](), set[int]()
    costly = {i for i, node in enumerate(nodes) if any(map(_is_costly, _equations(node.eqn)))}
    for place, node in reversed(list(enumerate(nodes))):
        # Prints and callbacks must keep their order, so all of them that follow a costly node go
        # into one group.
        if place in costly or node.eqn.effects or not needed_by_costly.isdisjoint(node.outputs):
            leads_to_costly.add(place)
            needed_by_costly.update(node.inputs)

    before, after, late = list[Node](), list[Node](), set[Value]()
    # A union-find structure: maps a node's place to that of a later node in its group, or to itself
    # if it is the last.
    joined = dict[int, int]()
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
    """Yields the equation, and every equation inside its calls, loops and branches."""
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
    """Whether a skipped step may leave out this node, and use zeros for its results.

    A node with an effect, such as a callback, must run. So must a collective, since the devices
    that do not skip would wait for it for ever.
    """

    def is_collective(eqn: JaxprEqn) -> bool:
        axes = jax.tree.leaves([eqn.params.get(name) for name in ("axes", "axis_name")])
        return not all(isinstance(axis, int) for axis in axes)

    has_zeros = (not jnp.issubdtype(x.type.dtype, jax.dtypes.extended) for x in node.outputs)
    return (
        not node.eqn.effects
        and not any(map(is_collective, _equations(node.eqn)))
        and all(has_zeros)
    )
