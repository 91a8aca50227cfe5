"""The first state of `fuse`, with each slot in the format that formats.py chooses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._common.states import FusedState, PrecisionState
from jaxopt_kernels._common.trees import Leaves, by_key, is_placeholder
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._fusion.formats import Recipe
from jaxopt_kernels._fusion.slots import slots_of
from jaxopt_kernels._optimizer import initial
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels.reference import blocks, rounding


def blank_state(recipe: Recipe, params: Tree) -> State:
    """The first state, with a `Blank` for each slot, and only the type of any other array.

    A `Blank`'s value is None unless all its elements start as one constant.
    """
    leaves = Leaves(params, "params")
    inner = jax.eval_shape(lambda params: recipe.tx.init(recipe.seen(params)), params)
    arrays, structure = jax.tree.flatten(inner)
    formats, keys = recipe.formats(leaves), list(by_key(inner))
    scales: dict[str, dict[str, Blank]] = {}
    for index, slots in slots_of(inner, leaves).items():
        for place, _ in slots:
            param, (dtype, _, start, field, *_) = leaves.values[index], formats[keys[place]]
            arrays[place] = Blank(param, start, dtype)
            if field is not None:
                size = None if start is None else abs(start)
                scales.setdefault(field, {})[leaves.short_names[index]] = initial.first_scales(
                    param, size
                )
                arrays[place] = initial.first_codes(param, size if size == start else None, dtype)
    inner = jax.tree.unflatten(structure, arrays)
    if not recipe.is_precise:
        return inner
    remainders = optax.MaskedNode()
    if recipe.definition.options.master_weights:
        remainders = jax.tree.map(lambda param: initial.remainder(recipe.definition, param), params)
    step: Shaped = jax.ShapeDtypeStruct((), jnp.int32)
    return FusedState(
        inner, PrecisionState(step, remainders, params if is_placeholder(params) else scales)
    )


def first_state(
    recipe: Recipe, params: Tree, blank: State, make: Callable[[Blank], Shaped]
) -> State:
    """Makes the first state from its description in `blank`.

    Each `Blank` that has a value is passed to `make`. The other arrays come from the
    transformation's own `init`.
    """
    inner, precision = blank if recipe.is_precise else (blank, None)
    arrays, structure = jax.tree.flatten(inner)
    missing = [i for i, array in enumerate(arrays) if getattr(array, "value", None) is None]

    def computed(params: Tree) -> list[jax.Array]:
        found = jax.tree.leaves(recipe.tx.init(recipe.seen(params)))
        return [found[place] for place in missing]

    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(params))
    zeros = jax.tree.map(jnp.zeros_like, params) if is_abstract else params
    # Under `jit`, the slots that `computed` does not return are dead code, so they are never made
    # in float32.
    found = dict(zip(missing, jax.jit(computed)(zeros), strict=True))
    leaves = Leaves(params, "params")
    for index, slots in slots_of(blank, leaves).items():
        for place, field in (slot for slot in slots if slot.place in found):
            name, dtype = leaves.short_names[index], arrays[place].dtype
            if precision and name in precision.scales.get(field, ()):
                found[place], precision.scales[field][name] = blocks.encode(
                    found[place], dtype, rounding.HALF
                )
            found[place] = jnp.array(found[place], dtype)
    inner = jax.tree.unflatten(structure, [found.get(i, array) for i, array in enumerate(arrays)])
    state = (
        FusedState(inner, precision._replace(step=jnp.zeros([], jnp.int32))) if precision else inner
    )
    return initial.filled(state, make)
