"""Reads Optax's `MuonDimensionNumbers`, which say which axes of a leaf make its matrices."""

import dataclasses
import operator
from collections.abc import Sequence

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from jaxopt_kernels._common.trees import Leaves, is_function, is_masked, is_placeholder
from jaxopt_kernels._common.types import Prefix

Sides = tuple[tuple[int, ...], tuple[int, ...]]  # The axes of a matrix's input, and of its output.


@dataclasses.dataclass(frozen=True)
class Axes:
    """Like `MuonDimensionNumbers`, but not a tuple, so that JAX treats it as a single leaf."""

    inputs: Sequence[int] | int
    outputs: Sequence[int] | int


# The default for a leaf without dimension numbers, which must then have exactly two axes.
ONLY_TWO = Axes(0, 1)


def of_leaves(leaves: Leaves, prefix: Prefix, argument: str) -> list[Axes | None]:
    """Each leaf's axes or None, from a prefix of the tree or a function that returns one."""
    if is_placeholder(leaves.tree):
        return []

    def is_entry(node: object) -> bool:
        return isinstance(node, MuonDimensionNumbers) or is_masked(node)

    def axes(entry: object) -> Axes | None:
        if not is_entry(entry):
            raise TypeError(
                f"`{argument}` must hold `optax.contrib.MuonDimensionNumbers` or None, but has "
                f"{entry!r}."
            )
        return Axes(*entry) if isinstance(entry, MuonDimensionNumbers) else None

    entries = prefix(leaves.tree) if is_function(prefix) else prefix
    return leaves.broadcast(jax.tree.map(axes, entries, is_leaf=is_entry), f"`{argument}`")


def sides_of(axes: Axes, rank: int, leaf_name: str) -> Sides:
    if rank < 2 or (axes is ONLY_TWO and rank != 2):
        mend = "Leave it to Adam" if rank < 2 else "Give it `optax.contrib.MuonDimensionNumbers`"
        raise ValueError(f"Muon steps matrices, but {leaf_name} is {rank}-dimensional. {mend}.")
    inputs, outputs = (
        tuple(operator.index(axis) % rank for axis in np.atleast_1d(side))
        for side in (axes.inputs, axes.outputs)
    )
    if len({*inputs, *outputs}) < len(inputs + outputs):
        raise ValueError(
            f"The dimension numbers of {leaf_name} name an axis twice: {inputs} and {outputs}."
        )
    return inputs, outputs
