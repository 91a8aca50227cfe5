"""In which order to step leaves, so that each gradient is freed while the backward pass goes on.

One call for all leaves would keep every gradient alive until the last is made. But a call that
overwrites a weight too early makes XLA copy it for the backward pass. So each leaf also waits for
a gradient that can only be made once its weight has been read for the last time.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxopt_kernels._xla import jaxprs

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
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "shard_map": "jaxpr"} | dict.fromkeys(
    ("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
)


class Turn(NamedTuple):
    number: int = 0
    awaits: tuple[int, ...] = ()  # Leaves whose gradients must have been made.


class Operands(NamedTuple):
    """Of one leaf, by their places in the step's equation."""

    gradient: int
    param: int | None  # If the step overwrites it.
    elements: int


class Flow:
    """The operations before a step, with inner calls inlined. A value is the index of its maker."""

    def __init__(self, jaxpr: Jaxpr, step: JaxprEqn) -> None:
        self.inputs: list[list[int]] = []
        self.is_stored: list[bool] = []
        self.operands: list[int | None] = []  # The step's. None stands for a literal.
        self._step = step
        self._inline(jaxpr, [])

    def _added(self, inputs: Sequence[int | None], is_stored: bool) -> int:
        self.inputs.append([own for own in inputs if own is not None])
        self.is_stored.append(is_stored)
        return len(self.inputs) - 1

    def _inline(self, jaxpr: Jaxpr, given: Sequence[int | None]) -> list[int | None]:
        values: dict[Var, int | None] = dict(zip(jaxpr.invars, given, strict=False))

        def read(atom: Any) -> int | None:
            if isinstance(atom, Var) and atom not in values:
                values[atom] = self._added((), False)
            return values[atom] if isinstance(atom, Var) else None

        for eqn in jaxpr.eqns:
            operands, name = list(map(read, eqn.invars)), eqn.primitive.name
            if eqn is self._step:
                self.operands = operands
            elif _CALLS.get(name) in eqn.params:
                results = self._inline(jaxprs.opened(eqn.params[_CALLS[name]]).jaxpr, operands)
            elif name == "optimization_barrier":
                results = operands
            else:
                results = [self._added(operands, name in _STORED)] * len(eqn.outvars)
            if self.operands:
                return []
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def planned(flow: Flow, leaves: Sequence[Operands], shared: Sequence[int]) -> list[Turn] | None:
    """None if nothing would be gained. `shared` are the operands that every leaf needs."""
    gradients = [flow.operands[leaf.gradient] for leaf in leaves] if flow.operands else [None]
    if None in gradients:
        return None
    made = _last_stored_before(flow)
    times = [made[value] for value in gradients if value is not None]
    needs = [made[value] for i in shared if (value := flow.operands[i]) is not None]
    if max([*needs, min(times)]) >= max(times):  # As after a clip, which needs every gradient.
        return None
    order = sorted(range(len(leaves)), key=times.__getitem__)
    proofs = _proofs_of_last_read(flow, [gradients[i] for i in order])
    params = (None if leaf.param is None else flow.operands[leaf.param] for leaf in leaves)
    awaits = [tuple(order[rank] for rank in sorted(() if x is None else proofs[x])) for x in params]
    ready = [max(times[i] for i in (index, *own)) for index, own in enumerate(awaits)]
    sizes = [leaf.elements for leaf in leaves]
    small = _smallest(sizes)
    large = sorted(set(order) - small, key=lambda index: (ready[index], times[index], index))
    # A bias's gradient should still be made early, since until then it holds an activation's.
    moments = [ready[index] for index in large]
    for index in sorted(small):
        if (place := bisect.bisect_left(moments, times[index])) < len(large):
            awaits[large[place]] += (index,)
    numbers = dict(zip(large, _numbers([sizes[index] for index in large]), strict=True))
    last = max(numbers.values())
    return [Turn(numbers.get(i, last), own) for i, own in enumerate(awaits)] if last else None


def _last_stored_before(flow: Flow) -> list[int]:
    """When each value can be had. Cheap work on a whole tree, traced last, says nothing of that."""
    times: list[int] = []
    for index, (inputs, is_stored) in enumerate(zip(flow.inputs, flow.is_stored, strict=True)):
        times.append(index if is_stored else max((times[own] for own in inputs), default=-1))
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


def _proofs_of_last_read(flow: Flow, gradients: Sequence[int | None]) -> list[frozenset[int]]:
    """For each value, ranks of gradients that cannot all be made while it is still to be read."""
    first = [math.inf] * len(flow.inputs)  # The earliest gradient that needs each value.
    for rank, value in reversed(list(enumerate(gradients))):
        if value is not None:
            first[value] = rank
    proofs = [frozenset[int]()] * len(flow.inputs)
    is_gradient = set(gradients)
    for index in reversed(range(len(flow.inputs))):
        if first[index] == math.inf:
            continue
        own = frozenset([int(first[index])])
        if not flow.is_stored[index]:
            own = proofs[index] | own if index in is_gradient else proofs[index]
        for value in flow.inputs[index]:
            first[value] = min(first[value], first[index])
            proofs[value] = proofs[value] | own if proofs[value] else own
    return proofs
