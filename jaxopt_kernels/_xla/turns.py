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

# A turn is filled up to this share of all elements. In a small model the limit is instead
# _FEWEST_ELEMENTS, which is enough work to repay a launch on a GPU.
_SHARE, _FEWEST_ELEMENTS = 1 / 24, 2**20
# The smallest leaves, which together have at most this share of the elements, are stepped in the
# last turn. They are typically scales and biases, which XLA may read again in any later fusion.
# Keeping their gradients until the end takes next to no memory.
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
    """The values in the program that one leaf's step takes."""

    gradient: Value
    # None unless the step overwrites the parameter.
    param: Value | None
    elements: int


def planned(
    program: Program, leaves: Sequence[Operands], shared: Sequence[Value]
) -> list[Turn] | None:
    """Returns each leaf's turn, or None if stepping in turns would gain nothing.

    `shared` are the operands that every leaf needs, such as the scalars.
    """
    sizes = [leaf.elements for leaf in leaves]
    small = _smallest(sizes)
    if len(leaves) - len(small) < 2 or sum(sizes) <= _FEWEST_ELEMENTS:
        return None
    made = program.once(_last_stored_before)
    times = [made.get(leaf.gradient, -1) for leaf in leaves]
    if max(min(times), *(made.get(value, -1) for value in shared)) >= max(times):
        # No leaf can start before the last gradient is made, as after a clip by the global norm.
        return None
    order = sorted(range(len(leaves)), key=times.__getitem__)
    proofs = _proofs_of_last_read(program, [leaves[i] for i in order])
    awaits = [tuple(order[rank] for rank in sorted(proofs[leaf.param])) for leaf in leaves]
    ready = [max(times[i] for i in (index, *awaited)) for index, awaited in enumerate(awaits)]
    large = sorted(set(order) - small, key=lambda index: (ready[index], times[index], index))
    # A small leaf is stepped last, but its gradient should still be computed early: until a bias's
    # gradient is, XLA keeps the large gradient of an activation alive. So the first large leaf that
    # is ready at or after that time also waits for the small leaf's gradient.
    moments = [ready[index] for index in large]
    for index in sorted(small):
        if (place := bisect.bisect_left(moments, times[index])) < len(large):
            awaits[large[place]] += (index,)
    numbers = dict(zip(large, _numbers([sizes[index] for index in large]), strict=True))
    last = max(numbers.values())
    return (
        [Turn(numbers.get(i, last), awaited) for i, awaited in enumerate(awaits)] if last else None
    )


def _last_stored_before(program: Program) -> dict[Value, int]:
    """Maps each value to the index of the last node in `_STORED` that it depends on, or to -1.

    A gradient is ready when its last matrix product, or other stored result, is. Elementwise work
    after that, such as a cast, does not count.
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
    """Maps each weight to some gradients whose existence proves that it is no longer read.

    Once all of those gradients are made, the backward pass has read the weight for the last time,
    so a step that waits for them may overwrite it. A gradient is given by its *rank*, which is its
    index in `leaves`. The leaves are in the order in which their gradients are made.
    """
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
