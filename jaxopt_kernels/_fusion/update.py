"""One `update` of `fuse`: traces the transformation once, and runs its tapes and the rest."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import boxes
from jaxopt_kernels._common.states import FusedState, PrecisionState
from jaxopt_kernels._common.trees import Leaves, by_key, present
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._dense import coding, tape_sums, taping
from jaxopt_kernels._dense.expressions import ELEMENTWISE
from jaxopt_kernels._dense.step import bytes_in, flat
from jaxopt_kernels._fusion import analysis, costly, hazards
from jaxopt_kernels._fusion.formats import Format, Recipe, check_bits
from jaxopt_kernels._fusion.slots import CHANGED_CODES, is_narrow_or_float32, slots_of
from jaxopt_kernels._offload.opened import is_on_host
from jaxopt_kernels._optimizer import calls
from jaxopt_kernels._optimizer.definition import Rows
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._optimizer.state import salt_of, storage_of, with_precision
from jaxopt_kernels._optimizer.transformation import Access, stepped
from jaxopt_kernels._xla import graph, guards, notes, primitive, records, shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, require_reference
from jaxopt_kernels._xla.program import Program
from jaxopt_kernels.reference import blocks, rounding
from jaxopt_kernels.reference.rounding import Rounding
from jaxopt_kernels.reference.storage import Stored
from jaxopt_kernels.reference.tape import Tape

_MEND = "nothing, unless you can write that part with whole-leaf sums and elementwise arithmetic"
_ADDS_GRADIENT = Tape(instructions=(), results=(0,))


class Update:
    def __init__(
        self, recipe: Recipe, gradients: Tree, state: State, params: Tree, extra: Mapping[str, Any]
    ) -> None:
        self._recipe, self._options = recipe, recipe.definition.options
        self._leaves = leaves = Leaves(gradients, "gradients")
        self._precision: State
        inner, self._precision = state if recipe.is_precise else (state, None)
        # A box (such as Flax's `Partitioned`) around packed codes may have other axis names than
        # the box around their parameter. So the transformation sees the state in the gradients'
        # boxes, and `_packed` puts the original ones back.
        self._boxed = inner if self._precision and self._precision.scales else None
        seen = inner if self._boxed is None else boxes.reboxed(inner, gradients)
        self._arrays, self._structure = jax.tree.flatten(seen)
        self._paths = [path for path, _ in jax.tree.leaves_with_path(inner)]
        self._given = None if params is None else leaves.matching(params, "params")
        # A gradient need not have its parameter's shape: `dpsgd` takes one for each example.
        pairs = zip(leaves.values, self._given or leaves.values, strict=True)
        like = Leaves(leaves.unflatten([None if g is None else p for g, p in pairs]), "params")
        self._slots = slots_of(state, like)
        self._remainders: list[Shaped] = [None] * len(leaves.values)
        if self._options.master_weights:
            self._remainders = leaves.matching(self._precision.remainders, "state's remainders")
        self._formats = self._checked_formats(inner, like) if self._precision else {}
        self._stored = {index: self._as_stored(like, index) for index in self._slots}
        step = self._precision and self._precision.step
        self._noise_steps = step, self._precision and jnp.add(step, 1)
        self._trace(params, extra)

    def _checked_formats(self, inner: State, like: Leaves) -> dict[int, Format]:
        """The format of each slot in the given state, by the slot's place.

        Raises if a slot has codes but no scales. Restoring a checkpoint into another optimizer's
        state can cause that.
        """
        formats, found = self._recipe.formats(like), {}
        scales = self._precision.scales
        scaled = {
            slot.place
            for index, slots in self._slots.items()
            for slot in slots
            if like.short_names[index] in scales.get(slot.field, ())
        }
        for place, (key, array) in enumerate(by_key(inner).items()):
            if (expected := formats.get(key)) is None:
                continue
            is_plain = expected.scales is None and array.dtype == expected.dtype
            if array.dtype in blocks.CODES and place not in scaled and not is_plain:
                raise ValueError(
                    f"In the state, {'/'.join(key)} holds codes without their scales. Restore the "
                    "checkpoint into the state of the optimizer that saved it, perhaps with "
                    "`format_version=1`, and convert that with `jk.convert_state`."
                )
            if (array.dtype, place in scaled) != (expected.dtype, expected.scales is not None):
                given = {"dtype": array.dtype, "scales": "" if place in scaled else None}
                expected = expected._replace(
                    reason="the state came that way", is_guess=True, **given
                )
            found[place] = expected
        return found

    def _slot_modes(self, index: int) -> list[Rounding]:
        """How each of the leaf's slots is rounded.

        A 16-bit average of the weights is always rounded stochastically. Its changes are so small
        that it would never move if it were rounded to nearest.
        """
        formats = (self._formats.get(slot.place) for slot in self._slots[index])
        averages = (x and x.is_copy and rounding.is_16_bit(x.dtype) for x in formats)
        return ["stochastic" if is_average else self._options.rounding for is_average in averages]

    def _about(self, index: int, **facts: Any) -> records.About:
        formats = ((x.field, self._formats.get(x.place)) for x in self._slots[index])
        slots = ((field.removesuffix(CHANGED_CODES), x.name, x.reason) for field, x in formats if x)
        return records.About(self._leaves.short_names[index], slots=tuple(slots), **facts)

    def _as_stored(self, like: Leaves, index: int) -> Stored:
        slots, name = self._slots[index], self._leaves.short_names[index]
        scales = self._precision.scales if self._precision else {}
        stored = Stored(
            like.array(index, self._given[index], "params") if self._given else None,
            [self._arrays[slot.place] for slot in slots],
            [scales.get(slot.field, {}).get(name) for slot in slots],
            self._remainders[index],
        )
        return with_precision(self._options, like, index, stored)

    def _is_widened(self, index: int) -> bool:
        return self._recipe.is_precise and is_narrow_or_float32(self._leaves.values[index])

    def _trace(self, given: Tree, extra: Mapping[str, Any]) -> None:
        """Traces the transformation's `update` into a graph.

        With precision keywords, it is traced on the float32 values that the stored arrays stand
        for.
        """
        recipe, leaves = self._recipe, self._leaves
        gradients, params, arrays = list(leaves.values), list(self._given or ()), list(self._arrays)
        for index in filter(self._is_widened, self._stored):
            # If the gradient is the total of a `MultiSteps` or the product of a clip, its note
            # gives the value from before it was rounded to 16 bits.
            product = notes.read(gradients[index], notes.Product)
            gradients[index] = recipe.seen(product.values if product else gradients[index])
            gradients[index] = gradients[index] * product.factor if product else gradients[index]
            stored = jax.tree.map(_on_device, self._stored[index])
            like = gradients[index] if stored.param is None else recipe.seen(stored.param)
            p, *values = stored.values(like, coding.OnShards())
            params[index : index + 1] = [p] if params else []
            for slot, value in zip(self._slots[index], values, strict=True):
                arrays[slot.place] = value
        arguments = gradients, params, list(map(_on_device, arrays))

        def update(gradients: list[Shaped], params: list[Shaped], arrays: list[Shaped]) -> Tree:
            return recipe.tx.update(
                leaves.unflatten(gradients),
                jax.tree.unflatten(self._structure, arrays),
                None if given is None else leaves.unflatten(params, given),
                **extra,
            )

        traced, types = jax.make_jaxpr(update, return_shape=True)(*arguments)
        self._graph = graph.Graph(traced, ELEMENTWISE)
        self._inputs = jax.tree.unflatten(jax.tree.structure(arguments), self._graph.inputs)
        self._known = dict(zip(self._graph.inputs, jax.tree.leaves(arguments), strict=True))
        self._results = jax.tree.unflatten(jax.tree.structure(types), self._graph.outputs)
        # The new state's arrays are looked up by path and not by position, because Optax drops the
        # state of a leaf whose gradient is None.
        self._new = dict(jax.tree.leaves_with_path(self._results[1]))
        if recipe.is_precise and not all(map(self._keeps_slots, self._slots)):
            raise ValueError(
                "With precision keywords, the transformation's state must keep its slots."
            )
        guesses = (x.is_guess or extra for x in self._formats.values() if x.dtype != jnp.float32)
        if recipe.version > 1 and any(guesses):
            self._check_bits(Program(traced))

    def _check_bits(self, program: Program) -> None:
        graph_values = self._graph.inputs + self._graph.outputs
        same = dict(zip(graph_values, program.inputs + program.outputs, strict=True))
        slots, formats = {}, {}
        for index, leaf_slots in self._slots.items():
            for (place, field), new in zip(leaf_slots, self._new_slots(index), strict=True):
                if given := self._formats.get(place):
                    slots[place] = hazards.Slot(
                        same[self._inputs[2][place]], same[new], given.start
                    )
                    formats[place] = f"{field} of {self._leaves.name(index)}", given
        check_bits(program, slots, formats)

    def _keeps_slots(self, index: int) -> bool:
        return all(self._paths[slot.place] in self._new for slot in self._slots[index])

    def _new_slots(self, index: int) -> list[graph.Value]:
        return [self._new[self._paths[slot.place]] for slot in self._slots[index]]

    def run(self, access: Access, may_tape: bool) -> tuple[Tree, State]:
        try:
            self._updates = self._leaves.matching(self._results[0], "transformation's updates")
        except ValueError:
            if self._recipe.is_precise or access.is_offloaded:
                raise
            graph.run(self._graph.nodes, self._known)
            return jax.tree.map(self._value, self._results)
        found = self._analysed(may_tape or access.is_offloaded)
        if access.is_offloaded:
            self._check_elementwise(found)
        in_xla = self._naming(found.obstacles)
        guard = guards.current() if may_tape else None
        run = functools.partial(costly.run, skip=guard.skip) if guard else graph.run
        for stage in found.stages:
            with in_xla():
                run(stage.nodes, self._known)
            self._take_sums(stage)

        passes = collections.Counter(index for stage in found.stages for index in stage.sums)
        leaves = dict(self._taped(found.steps, passes))
        updates, new = list(self._updates), {}
        for index in (index for index in range(len(updates)) if index not in leaves):
            updates[index] = jax.tree.map(self._value, updates[index])
            if updates[index] is not None and index in self._stored and self._is_widened(index):
                with in_xla():
                    new[index] = self._rounded_slots(index, updates[index])
                    leaf = self._adding(index, updates[index])
                    updates[index] = updates[index].astype(leaf.update_dtype)
                leaves |= {index: leaf} if self._options.whole_steps else {}
        outputs, shared = stepped(self._request(leaves), access)
        for index, (_, updates[index], state) in outputs.items():
            stored = Stored.of(leaves[index].storage, None, state)
            new[index] = new.get(index, stored)._replace(remainder=stored.remainder)
        return self._leaves.unflatten(updates), access.closed(self._packed(new), shared)

    def _analysed(self, may_tape: bool) -> analysis.Analysis:
        gradients, params, arrays = self._inputs
        values, refused = {}, {}
        for index, slots in self._slots.items():
            if (
                why := self._obstacle(index)
                if may_tape
                else "it is not under `jit`, or shortcuts are off"
            ):
                refused[index] = why
                continue
            gradient, param = gradients[index], params[index] if params else None
            is_alike = gradient.type.dtype == (param or gradient).type.dtype
            stored = self._stored[index]
            values[index] = analysis.LeafValues(
                [gradient, param, *(arrays[slot.place] for slot in slots)],
                [self._updates[index], *self._new_slots(index)],
                [gradient.type.dtype if is_alike else None]
                + [
                    None if any(x is not None for x in stored.scales) else x.dtype
                    for x in stored.slots
                ],
            )
        return analysis.analysed(self._graph, values, refused)

    def _obstacle(self, index: int) -> str | None:
        stored, update = self._stored[index], self._updates[index]
        gradient = self._leaves.values[index]
        plain = [x for x, scales in zip(stored.slots, stored.scales, strict=True) if scales is None]
        arrays = present((gradient, stored.param, *plain))
        if not isinstance(size := np.size(gradient), int):
            return "its shape is symbolic"
        if size < 2 or any(jnp.result_type(x) not in KERNEL_DTYPES for x in arrays):
            return "it is a single number, or of a dtype that has no kernel"
        if plain and len(plain) < len(stored.slots):
            return "only some of its slots have scales"
        if any(mode != self._options.rounding for mode in self._slot_modes(index)):
            return "its average of the weights is rounded in another way than the weights are"
        if not self._keeps_slots(index) or not isinstance(update, graph.Value):
            return "its update or state changes its tree"
        olds = (self._inputs[2][slot.place].type for slot in self._slots[index])
        pairs = zip(olds, (value.type for value in self._new_slots(index)), strict=True)
        changes = any((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in pairs)
        is_alike = all(x.shape == update.type.shape for x in arrays)
        if (
            not is_alike
            or update.type.dtype not in KERNEL_DTYPES
            or (changes and not self._precision)
        ):
            return "its update or state changes its shape or dtype"
        return None

    def _check_elementwise(self, found: analysis.Analysis) -> None:
        """Raises unless the state can be offloaded, which needs a wholly elementwise step.

        An offloaded state passes through the device only once, a piece at a time.
        """
        summed = (index for stage in found.stages for index in stage.sums)
        causes = dict.fromkeys(summed, "its step needs a sum over the whole leaf")
        causes |= {i: why for i, why in found.obstacles.items() if self._stored[i].state}
        read = {value for stage in found.stages for node in stage.nodes for value in node.inputs}
        for index, slots in self._slots.items():
            if any(self._inputs[2][slot.place] in read for slot in slots):
                causes.setdefault(index, "XLA reads its state")
        for index, why in causes.items():
            raise ValueError(
                f"jk.offload takes a `fuse` that is wholly elementwise, but for {self._leaves.name(index)}, "
                f"{why}. Put a clip before `fuse`, as `jk.clip_by_global_norm`."
            )

    def _value(self, value: graph.Value) -> jax.Array:
        array = graph.value_of(value, self._known)
        return array if value.constant is None else jnp.asarray(array)

    def _naming(self, obstacles: Mapping[int, str]) -> Any:
        """Makes contexts that tell `explain` what stays in XLA."""
        leaves = []
        for index, why in sorted(obstacles.items()):
            gradient, stored = self._leaves.values[index], self._stored[index]
            # A kernel would gain nothing on a single number.
            cause = f"{why}, so XLA steps it; {_MEND}" if np.size(gradient) not in (0, 1) else None
            if cause:
                require_reference(self._options.backend, f"for {self._leaves.name(index)}, {why}")
            if self._options.whole_steps and self._is_widened(index):
                stored = stored._replace(param=None, remainder=None)  # See `_adding`.
            leaves.append(
                records.LeafRecord(
                    self._about(index, to_tape=cause, passes=0),
                    *(jnp.shape(gradient), bytes_in(stored.state)),
                    param=None if stored.param is None else records.Kept.of(stored.param),
                    state=tuple(map(records.Kept.of, stored.state)),
                )
            )
        return functools.partial(records.naming, records.Record("fuse", None, None, tuple(leaves)))

    def _request(self, leaves: dict[int, Leaf]) -> Request:
        return Request(self._recipe.definition, self._leaves, leaves, self._noise_steps)

    def _leaf(
        self, index: int, gradient: jax.Array, stored: Stored, tape: Tape, **more: Any
    ) -> Leaf:
        dtype = self._updates[index].type.dtype
        if self._precision:
            # The difference of two 16-bit values can need float32.
            wide = jnp.float32 if self._options.whole_steps else None
            dtype = jnp.result_type(*present((self._leaves.values[index], stored.param, wide)))
        storage = storage_of(self._options, stored, self._leaves.short_names[index])
        return Leaf(
            gradient,
            stored.param,
            stored.state,
            storage,
            dtype,
            tape.reads_param,
            tape=tape,
            **more,
        )

    def _taped(
        self, recordings: Mapping[int, taping.Recording], passes: Mapping[int, int]
    ) -> Iterator[tuple[int, Leaf]]:
        scalar_of = functools.cache(lambda number: taping.scalar_of(number, self._known))
        for index, (tape, numbers) in recordings.items():
            gradient = self._leaves.array(index, self._leaves.values[index], "gradients")
            leaf = self._leaf(
                *(index, gradient, self._stored[index], tape),
                backend=self._options.backend,
                numbers=list(map(scalar_of, numbers)),
                about=self._about(index, passes=1 + passes.get(index, 0)),
            )
            yield index, leaf

    def _adding(self, index: int, update: jax.Array) -> Leaf:
        """A step that only adds an update which XLA has computed, and rounds as a kernel would."""
        stored = self._stored[index]._replace(slots=(), scales=())
        about = records.About(passes=0)
        return self._leaf(index, update, stored, _ADDS_GRADIENT, backend="reference", about=about)

    def _take_sums(self, stage: analysis.Stage) -> None:
        recordings = {index: recording for index, (recording, _) in stage.sums.items()}
        asked = self._request(dict(self._taped(recordings, {})))
        for call in calls.of(asked, Rows.DENSE, guard=None):
            operation, operands = tape_sums.of(call.step), flat(call.inputs.values())
            values = (value for index in call.inputs for value in stage.sums[index][1])
            sums = primitive.run(operation, call.scalars, *operands)
            for value, total in zip(values, sums, strict=True):
                self._known[value] = total.astype(value.type.dtype).reshape(value.type.shape)

    def _rounded_slots(self, index: int, update: jax.Array) -> Stored:
        """What a kernel would store for a leaf that XLA has stepped, with the same noise."""
        old = self._stored[index]._replace(param=None, remainder=None)
        axes = shards.varying_axes_of([update])
        key = calls.noise_key(self._options.seed, self._noise_steps[1], axes)
        salt = salt_of(self._leaves.short_names[index])

        def noise(stream: int) -> jax.Array:
            return rounding.noise(key, salt, rounding.element_indices(update.shape), stream)

        slots = list(map(self._value, self._new_slots(index)))
        return old.with_slots(self._slot_modes(index), noise, slots, coding.OnShards())

    def _packed(self, new: Mapping[int, Stored]) -> State:
        taken = {
            self._paths[slot.place]: array
            for index, stored in new.items()
            for slot, array in zip(self._slots[index], stored.slots, strict=True)
        }
        inner = jax.tree.map_with_path(
            lambda path, value: taken[path] if path in taken else self._value(value),
            self._results[1],
        )
        if not (old := self._precision):
            return inner
        scales = {field: dict(arrays) for field, arrays in old.scales.items()}
        remainders = list(self._remainders)
        for index, stored in new.items():
            for slot, array in zip(self._slots[index], stored.scales, strict=True):
                if array is not None:
                    scales[slot.field][self._leaves.short_names[index]] = array
            if stored.remainder is not None:
                remainders[index] = stored.remainder
        masters = old.remainders
        if self._options.master_weights:
            masters = self._leaves.unflatten(remainders, masters)
        return FusedState(
            boxes.reboxed(inner, self._boxed), PrecisionState(self._noise_steps[1], masters, scales)
        )


def _on_device(array: Shaped) -> Shaped:
    """The array on the device, for tracing the transformation.

    For an offloaded array, the zeros or the transfer made here never run, because its leaf is
    stepped by a tape instead.
    """
    if isinstance(array, Blank):
        return jnp.zeros(array.shape, array.dtype)
    return jax.device_put(array, jax.memory.Space.Device) if is_on_host(array) else array
