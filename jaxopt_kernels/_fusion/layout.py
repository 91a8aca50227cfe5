"""How `fuse` stores a transformation's state, which it learns from the jaxprs of `init` and `update`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.states import FusedState, PrecisionState
from jaxopt_kernels._common.trees import Leaves, is_placeholder, is_trainable
from jaxopt_kernels._common.types import Prefix, Shaped, State, Tree
from jaxopt_kernels._dense.expressions import Expression, Expressions, Number, is_non_negative
from jaxopt_kernels._fusion.slots import SlotAt, in_float32, is_narrow_or_float32, slots_of
from jaxopt_kernels._optimizer import initial
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._xla.graph import Graph
from jaxopt_kernels.reference import blocks, rounding

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)
_INTEGERS = np.dtype(jnp.int8), np.dtype(jnp.int4)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The arguments of `fuse`."""

    tx: optax.GradientTransformationExtraArgs
    definition: Definition  # With the options, and no slots.
    state_dtypes: Prefix
    is_precise: bool  # Whether any precision keyword was given.

    def seen(self, tree: Tree) -> Tree:
        """As the transformation sees it."""
        return jax.tree.map(in_float32, tree) if self.is_precise else tree


class _Sign(NamedTuple):
    is_non_negative: bool = False
    is_divisor: bool = True  # Whether a value that is rounded to zero could make a step huge.


def blank_state(recipe: Recipe, params: Tree) -> State:
    """The first state, with a `Blank` for each slot, and only the type of any other array.

    A `Blank`'s value is None unless all its elements start as one constant.
    """
    leaves = Leaves(params, "params")
    traced, inner = jax.make_jaxpr(recipe.tx.init, return_shape=True)(_types(recipe, params))
    start = Graph(traced)
    arrays, structure = jax.tree.flatten(inner)
    slots, terms = slots_of(inner, leaves), Expressions(start, {}, exact=False).terms
    constants = [terms.get(own) for own in start.outputs]
    values = [
        x.source if isinstance(x, Number) and isinstance(x.source, float) else None
        for x in constants
    ]
    from_params = set(start.inputs)
    for node in start.nodes:
        from_params.update(node.outputs if from_params.intersection(node.inputs) else ())
    wanted = _state_dtypes(recipe.state_dtypes, inner)
    signs = _signs(recipe, params, inner, slots, values) if set(_INTEGERS) & set(wanted) else {}

    scales: dict[str, dict[str, Blank]] = {}
    for index, (place, field) in ((i, slot) for i, own in slots.items() for slot in own):
        param, value, dtype = leaves.values[index], values[place], arrays[place].dtype
        if not (recipe.is_precise and is_narrow_or_float32(param) and dtype == _F32):
            pass  # The transformation's own choice stands.
        elif start.outputs[place] in from_params:  # A copy of the weights is stored as they are.
            dtype = _F32 if recipe.definition.options.master_weights else jnp.result_type(param)
        elif wanted[place] in (*_INTEGERS, _F16) and initial.is_worth_scales(param):
            dtype = _codes(np.dtype(wanted[place]), signs.get(place, _Sign()))
            size = None if value is None else abs(value)
            own = Blank(param, size, _F32, blocks.scales_shape(param.shape))
            scales.setdefault(field, {})[leaves.short_names[index]] = own
            arrays[place] = initial.first_codes(param, size if size == value else None, dtype)
            continue
        else:
            options = dataclasses.replace(
                recipe.definition.options, state_dtype=wanted[place], seed=None
            )
            dtype = initial.plain_dtype(options, jnp.result_type(param))
        arrays[place] = Blank(param, value, dtype)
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


def _types(recipe: Recipe, params: Tree) -> Tree:
    return jax.eval_shape(recipe.seen, params)


def _state_dtypes(prefix: Prefix, inner: State) -> list[np.dtype | None]:
    leaves = Leaves(inner, "transformation's state")
    pairs = zip(leaves.broadcast(prefix, "`state_dtype`"), leaves.values, strict=True)
    return [None if own is None else jnp.dtype(own) for own, array in pairs if array is not None]


def _codes(wanted: np.dtype, sign: _Sign) -> np.dtype:
    """Signed integers can round a value to zero. The other codes never do."""
    if sign.is_divisor and not sign.is_non_negative:
        return _F16
    return blocks.codes_dtype(wanted, sign.is_non_negative)


def _signs(
    recipe: Recipe,
    params: Tree,
    inner: State,
    slots: dict[int, list[SlotAt]],
    values: list[float | None],
) -> dict[int, _Sign]:
    """By each slot's place. Empty if `update` needs more than the arguments that Optax's own take."""

    def loss(tree: Tree, **_: object) -> jax.Array:
        return sum(map(jnp.sum, filter(is_trainable, jax.tree.leaves(tree))), jnp.float32(0))

    def update(names: list[str], gradients: Tree, params: Tree, state: State) -> tuple[State, Tree]:
        extra = {"value": loss(params), "grad": gradients, "value_fn": loss, "obj_fn": loss}
        return recipe.tx.update(gradients, state, params, **{k: extra[k] for k in names})[::-1]

    types = _types(recipe, params)
    for names in ([], ["value"], ["obj_fn"], ["value", "grad", "value_fn"]):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            graph = Graph(jax.make_jaxpr(functools.partial(update, names))(types, types, inner))
            break
    else:
        return {}
    positions = [i for i, own in enumerate(Leaves(params, "params").values) if own is not None]
    count = len(positions)
    inputs = {graph.inputs[k * count + n]: (i, k) for n, i in enumerate(positions) for k in (0, 1)}
    for index, own in slots.items():
        inputs |= {
            graph.inputs[2 * count + slot.place]: (index, k) for k, slot in enumerate(own, 2)
        }
    terms = Expressions(graph, inputs, exact=False).terms
    divisors = dict.fromkeys(slots, 0)
    for term in terms.values():
        if (
            isinstance(term, Expression)
            and term.leaf in divisors
            and term.operation in ("div", "sqrt")
        ):
            divisors[term.leaf] |= getattr(term.operands[-1], "inputs", 0)
    signs = {}
    for index, own in slots.items():
        new = {1 << k: terms.get(graph.outputs[slot.place]) for k, slot in enumerate(own, 2)}
        starts = [values[slot.place] for slot in own]
        proven = sum(
            bit for bit, start in zip(new, starts, strict=True) if start is not None and start >= 0
        )
        for _ in own:  # Each round drops those that need one which has been dropped.
            proven = sum(
                b for b, x in new.items() if b & proven and x and is_non_negative(x, proven)
            )
        for bit, slot in zip(new, own, strict=True):
            signs[slot.place] = _Sign(bool(bit & proven), bool(bit & divisors[index]))
    return signs


def first_state(
    recipe: Recipe, params: Tree, blank: State, make: Callable[[Blank], Shaped]
) -> State:
    """`make` gets each `Blank` that has a value. The other arrays come from the transformation."""
    inner, precision = blank if recipe.is_precise else (blank, None)
    arrays, structure = jax.tree.flatten(inner)
    missing = [i for i, own in enumerate(arrays) if getattr(own, "value", None) is None]

    def computed(params: Tree) -> list[jax.Array]:
        found = jax.tree.leaves(recipe.tx.init(recipe.seen(params)))
        return [found[place] for place in missing]

    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(params))
    zeros = jax.tree.map(jnp.zeros_like, params) if is_abstract else params
    # Under `jit`, the slots that are not needed are never made in float32.
    found = dict(zip(missing, jax.jit(computed)(zeros), strict=True))
    leaves = Leaves(params, "params")
    for index, own in slots_of(blank, leaves).items():
        for place, field in (slot for slot in own if slot.place in found):
            name, dtype = leaves.short_names[index], arrays[place].dtype
            if precision and name in precision.scales.get(field, ()):
                found[place], precision.scales[field][name] = blocks.encode(
                    found[place], dtype, rounding.HALF
                )
            found[place] = jnp.array(found[place], dtype)
    inner = jax.tree.unflatten(structure, [found.get(i, own) for i, own in enumerate(arrays)])
    state = (
        FusedState(inner, precision._replace(step=jnp.zeros([], jnp.int32))) if precision else inner
    )
    return jax.tree.map(lambda own: make(own) if isinstance(own, Blank) else own, state)
