"""The checks of a tree's leaves that `init` and `update` share."""

import jax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import Leaves, is_function, is_masked, is_placeholder, present
from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._optimizer.definition import Definition


def check_leaf(
    definition: Definition, leaves: Leaves, index: int, leaf: Shaped, *others: Shaped
) -> None:
    """In an update, `leaf` is the gradient, and `others` are its parameter and state."""
    if definition.is_sparse and leaf.ndim == 0:
        raise ValueError(
            f"{definition.name} steps the rows of tables, but {leaves.name(index)} is 0-d. "
            "Give it to a dense optimizer with `optax.partition`."
        )
    is_complex = [x.dtype.kind == "c" for x in present((leaf, *others))]
    if any(is_complex) and definition.real_only:
        raise TypeError(f"{definition.name} is not defined for the complex {leaves.name(index)}.")
    if is_complex[0] and not all(is_complex):
        raise TypeError(
            f"The gradient of {leaves.name(index)} is complex, but its parameter or state is "
            "real, and would lose the imaginary part."
        )


def decay_mask(definition: Definition, leaves: Leaves) -> list[bool]:
    """For each leaf, whether the optimizer's `mask` lets it decay."""
    if definition.decay is None or (mask := definition.decay.mask) is None:
        return [True] * len(leaves.values)
    # A mask that is a function is called with the gradients during an update, and not with the
    # parameters, as it is in Optax.
    mask = mask(leaves.tree) if is_function(mask) and not is_placeholder(leaves.tree) else mask
    # Optax's Muon splits the leaves into two parts. The mask for one part may hold a `MaskedNode`
    # for each leaf of the other part.
    mask = jax.tree.map(lambda x: None if is_masked(x) else x, mask, is_leaf=is_masked)
    flags = leaves.broadcast(mask, "`mask`")
    return [flag is not None and check.flag("mask", flag) for flag in flags]
