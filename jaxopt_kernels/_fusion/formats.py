"""Chooses how `fuse` stores each slot, from the jaxprs of the inner `init` and `update`."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common.trees import Leaves, by_key, is_trainable
from jaxopt_kernels._common.types import Key, Prefix, Shaped, State, Tree
from jaxopt_kernels._dense.expressions import Expressions
from jaxopt_kernels._fusion import first_format, hazards
from jaxopt_kernels._fusion.hazards import Hazard
from jaxopt_kernels._fusion.slots import CHANGED_CODES, in_float32, is_narrow_or_float32, slots_of
from jaxopt_kernels._optimizer import initial
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._xla.graph import Graph
from jaxopt_kernels._xla.program import Program
from jaxopt_kernels.reference import blocks

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)
_INTEGERS = np.dtype(jnp.int8), np.dtype(jnp.int4)
_OWN_DTYPE = "the transformation chose that dtype"
_REASONS = {
    Hazard.NONE: "it reaches the update only through sums, products and signs",
    Hazard.DIVISOR: "it reaches a divisor or a root, and may be negative",
    Hazard.FEEDBACK: "its quotient with another slot is fed back into one of the two",
    Hazard.UNKNOWN: "it passes through an operation that is not known to be safe for fewer bits",
    Hazard.DIFFERENCE: "its difference with another slot reaches a divisor or a root",
    Hazard.DECOMPOSITION: "it reaches a decomposition or a linear solve",
}


class Format(NamedTuple):
    dtype: np.dtype
    reason: str
    start: float | None = None  # Every element's first value, if they all have the same.
    scales: str | None = None  # If it has codes: the key of their scales.
    is_copy: bool = False  # Whether the slot is a copy of the weights, or an average of them.
    is_guess: bool = False  # Whether it was chosen without analysing `update`.

    @property
    def name(self) -> str:
        if self.scales is None:
            return self.dtype.name
        sign = "unsigned" if self.dtype in blocks.UNSIGNED else "signed"
        bits = 4 if self.dtype in blocks.PACKED else 8
        return "float16 codes" if self.dtype == _F16 else f"{sign} {bits}-bit codes"


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The arguments of `fuse`."""

    tx: optax.GradientTransformationExtraArgs
    definition: Definition  # With the options, and no slots.
    state_dtypes: Prefix
    is_precise: bool  # Whether any precision keyword was given.
    version: int
    # What `init` has found, so that `update` need not trace the transformation again.
    _found: dict[Hashable, dict[Key, Format]] = dataclasses.field(default_factory=dict)

    def seen(self, tree: Tree) -> Tree:
        """The tree as the transformation sees it: in float32, if a precision keyword is given."""
        return jax.tree.map(in_float32, tree) if self.is_precise else tree

    def formats(self, leaves: Leaves) -> dict[Key, Format]:
        """For these parameters: each slot's format, by its key in the transformation's state."""
        pairs = zip(leaves.keys, leaves.values, strict=True)
        kinds = tuple((k, np.shape(x), jnp.result_type(x)) for k, x in pairs if x is not None)
        if kinds not in self._found:
            self._found[kinds] = _Survey(self, leaves).formats()
        return self._found[kinds]


def check_bits(
    program: Program, slots: Mapping[int, hazards.Slot], formats: Mapping[int, tuple[str, Format]]
) -> None:
    """Raises if a slot's format is unsafe for the `update` that really runs.

    `init` chooses the formats, and may have had to guess at the arguments of `update`. `formats`
    has each slot's name, for the message, and its format.
    """
    for place, hazard in hazards.found_in(program, slots).items():
        name, given = formats[place]
        is_signed = given.scales is not None and given.dtype not in (_F16, *blocks.UNSIGNED)
        is_unsafe = hazard >= (Hazard.DIVISOR if is_signed else Hazard.DIFFERENCE)
        if is_unsafe and given.dtype != _F32 and given.reason != _OWN_DTYPE:
            raise ValueError(
                f"In the state, {name} is stored as {given.name}, which is not safe: "
                f'{_REASONS[hazard]}. Give that slot "float32" in `state_dtype`, and convert a '
                "state that you have with `jk.convert_state(state, tx.init(params))`."
            )


def reading_params(program: Program) -> list[bool]:
    """For each result of an `init`, whether its value comes from the parameters."""
    found = set(program.inputs)
    for node in program.nodes:
        found.update(() if found.isdisjoint(node.inputs) else node.outputs)
    return [value in found for value in program.outputs]


class _Survey:
    def __init__(self, recipe: Recipe, leaves: Leaves) -> None:
        self._recipe, self._leaves, self._options = recipe, leaves, recipe.definition.options
        self._types = jax.eval_shape(recipe.seen, leaves.tree)
        traced, self._state = jax.make_jaxpr(recipe.tx.init, return_shape=True)(self._types)
        self._arrays, self._slots = by_key(self._state), slots_of(self._state, leaves)
        start = Graph(traced)
        terms = Expressions(start, {}, exact=False).terms
        firsts = (getattr(terms.get(value), "source", None) for value in start.outputs)
        self._starts = [first if isinstance(first, float) else None for first in firsts]
        self._starts_as_copy = reading_params(Program(traced))
        state = Leaves(self._state, "transformation's state")
        pairs = zip(
            state.broadcast(recipe.state_dtypes, "`state_dtype`"), state.values, strict=True
        )
        self._wanted = [
            None if x is None else jnp.dtype(x) for x, array in pairs if array is not None
        ]

    def formats(self) -> dict[Key, Format]:
        keys, formats = list(self._arrays), {}
        for index, slots in self._slots.items():
            for place, field in slots:
                found = self._format(self._leaves.values[index], place, keys[place], field)
                formats[keys[place]] = found._replace(
                    start=self._starts[place], is_copy=found.is_copy or self._starts_as_copy[place]
                )
        return formats

    def _format(self, param: Shaped, place: int, key: Key, field: str) -> Format:
        dtype, wanted = self._arrays[key].dtype, self._wanted[place]
        if not (self._recipe.is_precise and is_narrow_or_float32(param) and dtype == _F32):
            return Format(dtype, _OWN_DTYPE)
        is_coded = wanted in (*_INTEGERS, _F16) and initial.is_worth_scales(param)
        options = dataclasses.replace(self._options, state_dtype=wanted, seed=None)
        plain = Format(initial.plain_dtype(options, jnp.result_type(param)), "the keywords say so")
        looks = self._recipe.version > 1 and (is_coded or plain.dtype != _F32)
        if self._starts_as_copy[place] or (looks and place in self._averages):
            is_wide = self._options.master_weights or (wanted == _F32 and self._recipe.version > 1)
            dtype, is_coded = _F32 if is_wide else jnp.result_type(param), False
            plain = Format(dtype, "it is a copy or an average of the weights", is_copy=True)
        elif wanted in (*_INTEGERS, _F16) and not is_coded:
            plain = plain._replace(reason="its leaf is too small or too narrow for scales")
        if plain.dtype == _F32 and not is_coded:
            return plain
        if self._recipe.version > 1 and (reason := self._need_of_float32(place, key)):
            return Format(_F32, reason)
        if is_coded:
            assert wanted is not None
            is_half = wanted == _F16
            plain = (
                plain._replace(dtype=_F16, scales=field)
                if is_half
                else self._codes(place, field, wanted)
            )
        return plain._replace(is_guess=self._update is None)

    def _need_of_float32(self, place: int, key: Key) -> str | None:
        if getattr(self._in_float64.get(key), "dtype", None) == _F32:
            return "the transformation was asked for float32"
        other, shape = self._on_other_shapes.get(key), self._arrays[key].shape
        if other is not None and other.shape != _with_distinct_sizes(shape):
            return "it has its parameter's shape only by chance"
        hazard = self._hazards.get(place, Hazard.NONE)
        return _REASONS[hazard] if hazard >= Hazard.DIFFERENCE else None

    def _codes(self, place: int, field: str, wanted: np.dtype) -> Format:
        if self._update is None:
            return Format(_F16, "`init` cannot trace `update` without its arguments", scales=field)
        hazard, dtype = self._hazards[place], self._first_codes[place]
        is_signed = dtype != _F16 and dtype not in blocks.UNSIGNED
        is_too_coarse = hazard is Hazard.FEEDBACK and dtype in blocks.PACKED
        is_unsafe = dtype != _F16 if hazard is Hazard.UNKNOWN else is_signed and hazard
        if (is_unsafe or is_too_coarse) and self._recipe.version > 1:
            is_unsigned = hazard is not Hazard.UNKNOWN and place in self._unsigned
            bits = _INTEGERS[0] if is_too_coarse else wanted
            dtype = blocks.codes_dtype(bits, unsigned=True) if is_unsigned else _F16
            field += CHANGED_CODES
        if dtype in blocks.UNSIGNED and not is_too_coarse:
            return Format(dtype, "it cannot be negative", scales=field)
        is_unproven = dtype == _F16 and hazard is Hazard.NONE
        return Format(dtype, _REASONS[Hazard.DIVISOR if is_unproven else hazard], scales=field)

    def _init_on(self, stand_in: Any) -> dict[Key, Shaped]:
        """The state for other parameters, or nothing if the transformation refuses those."""
        try:
            types = jax.tree.map(lambda x: stand_in(x) if is_trainable(x) else x, self._types)
            return by_key(jax.eval_shape(self._recipe.tx.init, types))
        except Exception:
            return {}

    @functools.cached_property
    def _in_float64(self) -> dict[Key, Shaped]:
        """The state for float64 parameters.

        A slot that is float32 even then was asked to be float32, and does not just follow its
        parameter's dtype.
        """
        with jax.enable_x64():
            return self._init_on(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float64))

    @functools.cached_property
    def _on_other_shapes(self) -> dict[Key, Shaped]:
        """The state for parameters whose axes all have different sizes.

        This exposes arrays that have their parameter's shape only by chance. Shampoo's factors, for
        example, look like slots as long as the weight is square.
        """
        return self._init_on(lambda x: jax.ShapeDtypeStruct(_with_distinct_sizes(x.shape), x.dtype))

    @functools.cached_property
    def _update(self) -> Any:
        """The jaxpr of `update`, or None if it needs arguments that no Optax optimizer takes."""

        def loss(tree: Tree, **_: object) -> jax.Array:
            return sum(map(jnp.sum, filter(is_trainable, jax.tree.leaves(tree))), jnp.float32(0))

        def update(names: list[str], gradients: Tree, params: Tree, state: State) -> Tree:
            extra = {"value": loss(params), "grad": gradients, "value_fn": loss, "obj_fn": loss}
            return self._recipe.tx.update(gradients, state, params, **{k: extra[k] for k in names})[
                ::-1
            ]

        def traced(names: list[str], axes: list[tuple[str, int]]) -> Any:
            try:
                tracing = jax.make_jaxpr(functools.partial(update, names), axis_env=axes)
                return tracing(self._types, self._types, self._state)
            except Exception as error:  # Anything, since the guessed arguments may be wrong.
                # A collective may name an axis of a `pmap` or `shard_map`, and `init` is often
                # called outside that. So try again with the missing axis bound.
                found = re.search(r"unbound axis name: (\w+)", str(error))
                is_new = found and (found[1], 2) not in axes
                return traced(names, [*axes, (found[1], 2)]) if found and is_new else None

        guesses: list[list[str]] = [[], ["value"], ["obj_fn"], ["value", "grad", "value_fn"]]
        return next(filter(None, (traced(names, []) for names in guesses)), None)

    @functools.cached_property
    def _flow(self) -> tuple[Program, dict[int, hazards.Slot]]:
        """The program of `update`, and each slot's old and new value in it, by the slot's place."""
        program = Program(self._update)
        olds = program.inputs[len(program.inputs) - len(self._arrays) :]
        return program, {
            place: hazards.Slot(olds[place], program.outputs[place], self._starts[place])
            for found in self._slots.values()
            for place, _ in found
        }

    @functools.cached_property
    def _hazards(self) -> dict[int, Hazard]:
        return {} if self._update is None else hazards.found_in(*self._flow)

    @functools.cached_property
    def _unsigned(self) -> set[int]:
        return hazards.non_negative(*self._flow)

    @functools.cached_property
    def _averages(self) -> set[int]:
        if self._update is None:
            return set()
        (program, slots), count = self._flow, len(jax.tree.leaves(self._types))
        others = (x for place, x in enumerate(program.outputs) if place not in slots)
        return hazards.averages(program, slots, program.inputs[count : 2 * count], others)

    @functools.cached_property
    def _first_codes(self) -> dict[int, np.dtype]:
        graph = Graph(self._update)
        indices = [i for i, param in enumerate(self._leaves.values) if param is not None]
        count, places = len(indices), {i: [x.place for x in xs] for i, xs in self._slots.items()}
        inputs = {
            i: [
                graph.inputs[k] for k in (n, count + n, *(2 * count + x for x in places.get(i, ())))
            ]
            for n, i in enumerate(indices)
        }
        wanted = [dtype if dtype in _INTEGERS else None for dtype in self._wanted]
        return first_format.codes(graph, inputs, places, self._starts, wanted)


def _with_distinct_sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size + shape[:axis].count(size) for axis, size in enumerate(shape))
