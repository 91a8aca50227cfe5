"""In which order to step leaves, so that each gradient is freed while the backward pass goes on.

One call for all leaves would keep every gradient alive until the last is made. But a call that
overwrites a weight too early makes XLA copy it for the backward pass. So each leaf also waits for
a gradient that can only be made once its weight has been read for the last time.
"""

import bisect
import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxopt_kernels._xla.graph import Value
from jaxopt_kernels._xla.program import Crossing, Program

# A turn is filled up to this share of the elements, or to so many, which repay a GPU's launch.
_SHARE, _FEWEST_ELEMENTS = 1 / 24, 2**20
# Leaves that together have at most this share go last. XLA may read such a scale or bias again in
# any later fusion, and their gradients take next to no memory.
_SMALL_SHARE = 1 / 64
# XLA computes each of these once, and stores the result. Anything else it may compute again inside
# each operation that takes the result, and so read its operands that much later.
_STORED = frozenset(
    {"dot_general", "ragged_dot_general", "conv_general_dilated", "scan", "while", "cond"}
    | {"ffi_call", "pallas_call", "jaxopt_kernels"}
)


class Turn(NamedTuple):
    number: int = 0
    awaits: tuple[int, ...] = ()  # Leaves whose gradients must have been made.


class Operands(NamedTuple):
    """Of one leaf."""

    gradient: Value
    param: Value | None  # If the step overwrites it.
    elements: int


def planned(
    program: Program, leaves: Sequence[Operands], shared: Sequence[Value]
) -> list[Turn] | None:
    """None if nothing would be gained. `shared` are the operands that every leaf needs."""
    sizes = [leaf.elements for leaf in leaves]
    small = _smallest(sizes)
    if len(leaves) - len(small) < 2 or sum(sizes) <= _FEWEST_ELEMENTS:
        return None
    made = program.once(_last_stored_before)
    times = [made.get(leaf.gradient, -1) for leaf in leaves]
    if max(min(times), *(made.get(value, -1) for value in shared)) >= max(times):
        return None  # As after a clip, which needs every gradient.
    order = sorted(range(len(leaves)), key=times.__getitem__)
    proofs = _proofs_of_last_read(program, [leaves[i] for i in order])
    awaits = [tuple(order[rank] for rank in sorted(proofs[leaf.param])) for leaf in leaves]
    ready = [max(times[i] for i in (index, *own)) for index, own in enumerate(awaits)]
    large = sorted(set(order) - small, key=lambda index: (ready[index], times[index], index))
    # A bias's gradient should still be made early, since until then it holds an activation's.
    moments = [ready[index] for index in large]
    for index in sorted(small):
        if (place := bisect.bisect_left(moments, times[index])) < len(large):
            awaits[large[place]] += (index,)
    numbers = dict(zip(large, _numbers([sizes[index] for index in large]), strict=True))
    last = max(numbers.values())
    return [Turn(numbers.get(i, last), own) for i, own in enumerate(awaits)] if last else None


def _last_stored_before(program: Program) -> dict[Value, int]:
    """For each value, the last matrix product or other stored result that it needs.

    A gradient is ready when that is. Elementwise work after it, such as a cast, does not count.
    """
    times: dict[Value, int] = {}
    for index, node in enumerate(program.nodes):
        if not isinstance(node, Crossing):
            latest = max((times.get(value, -1) for value in node.inputs), default=-1)
            times.update(dict.fromkeys(node.outputs, index if node.name in _STORED else latest))
    return times


def _smallest(sizes: Sequence[int]) -> set[int]:
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    totals = list(itertools.accumulate(sizes[index] for index in order))
    return set(order[: bisect.bisect(totals, _SMALL_SHARE * totals[-1])])


def _numbers(sizes: Sequence[int]) -> Iterator[int]:
    number, filled, most = 0, 0, max(_SHARE * sum(sizes), _FEWEST_ELEMENTS)
    for size in sizes:
        if filled and filled + size > most:
            number, filled = number + 1, 0
        filled += size
        yield number


def _proofs_of_last_read(
    program: Program, leaves: Sequence[Operands]
) -> dict[Value | None, frozenset[int]]:
    """For each weight, ranks of gradients that cannot all be made while it is still to be read."""
    # The rank of the earliest gradient that needs each value.
    first = {leaf.gradient: rank for rank, leaf in reversed(list(enumerate(leaves)))}
    gradients = set(first)
    proofs: dict[Value | None, frozenset[int]] = collections.defaultdict(frozenset)
    start = min((program.readers[leaf.param][0] for leaf in leaves if leaf.param), default=0)
    end = max(program.makers.get(value, -1) for value in gradients)
    for node in reversed(program.nodes[start : end + 1]):
        needed = [value for value in node.outputs if value in first]
        if not needed or isinstance(node, Crossing):
            continue
        rank = min(first[value] for value in needed)
        proof = frozenset([rank])
        if node.name not in _STORED:
            later = functools.reduce(operator.or_, (proofs[value] for value in needed))
            proof = later if gradients.isdisjoint(needed) else later | proof
        for value in node.inputs:
            first[value] = min(first.get(value, rank), rank)
            proofs[value] = proofs[value] | proof if proofs[value] else proof
    return proofs
