"""Reproduces the choice of codes in format 1 of `FusedState`.

That format looks only at the operations that a tape can compute. A slot keeps the codes of format 1
wherever they are safe, so that checkpoints in that format load as they are. For that reason this
analysis must never change, even where hazards.py could prove more.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxopt_kernels._dense.expressions import Expression, Expressions, is_non_negative
from jaxopt_kernels._xla.graph import Graph, Value
from jaxopt_kernels.reference import blocks


def codes(
    graph: Graph,
    inputs: Mapping[int, Sequence[Value]],
    places: Mapping[int, Sequence[int]],
    starts: Sequence[float | None],
    wanted: Sequence[np.dtype | None],
) -> dict[int, np.dtype]:
    """The dtype of each slot for which integer codes are wanted, by its place in the state.

    For each leaf, `inputs` has the gradient, the parameter and the slots, and `places` has the
    slots' places in the state.
    """
    numbered = {x: (leaf, k) for leaf, values in inputs.items() for k, x in enumerate(values)}
    terms, divisors = Expressions(graph, numbered, exact=False).terms, dict.fromkeys(places, 0)
    for term in terms.values():
        is_divided = isinstance(term, Expression) and term.operation in ("div", "sqrt")
        if isinstance(term, Expression) and is_divided and term.leaf in divisors:
            divisors[term.leaf] |= getattr(term.operands[-1], "inputs", 0)
    chosen = {}
    for leaf, slots in places.items():
        bits = {place: 1 << k for k, place in enumerate(slots, 2)}
        # A bit mask of the slots that cannot be negative. At first it has all that start at zero or
        # above.
        proven = sum(b for place, b in bits.items() if (x := starts[place]) is not None and x >= 0)
        # Each round drops the slots whose proof relies on a slot that has been dropped.
        for _ in slots:
            new = ((b, terms.get(graph.outputs[place])) for place, b in bits.items() if b & proven)
            proven = sum(b for b, term in new if term and is_non_negative(term, proven))
        for place, bit in bits.items():
            if (dtype := wanted[place]) is not None:
                is_unsafe = bit & divisors[leaf] and not bit & proven
                dtype = np.dtype(np.float16) if is_unsafe else dtype
                chosen[place] = blocks.codes_dtype(dtype, bool(bit & proven))
    return chosen
