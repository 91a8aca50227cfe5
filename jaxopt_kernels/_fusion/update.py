"""One `update` of `fuse`: traces the transformation, and runs its tapes and the rest."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.states import FusedState, PrecisionState
from jaxopt_kernels._common.trees import Leaves, is_masked
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._dense import taping
from jaxopt_kernels._dense.expressions import ELEMENTWISE
from jaxopt_kernels._dense.step import bytes_in
from jaxopt_kernels._fusion import analysis
from jaxopt_kernels._fusion.layout import Recipe
from jaxopt_kernels._fusion.slots import is_narrow_or_float32, slots_of
from jaxopt_kernels._fusion.tapes import Group, Tapes
from jaxopt_kernels._offload.opened import is_on_host
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._xla import graph, notes, records, shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, require_reference
from jaxopt_kernels.reference import rounding
from jaxopt_kernels.reference.storage import Stored

# Steps a group with these tapes, and returns the updates and each leaf's new arrays.
StepGroup = Callable[[Group, Tapes], tuple[Tree, Mapping[str, Stored]]]
_MEND = "nothing, unless you can write that part with whole-leaf sums and elementwise arithmetic"


class Update:
    def __init__(
        self, recipe: Recipe, gradients: Tree, state: State, params: Tree, extra: Mapping[str, Any]
    ) -> None:
        self._recipe, self._leaves = recipe, Leaves(gradients, "gradients")
        self._state, self._params, self._names = state, params, self._leaves.short_names
        self._precision: State = state.precision if recipe.is_precise else None
        self._arrays, self._structure = jax.tree.flatten(
            state.inner if recipe.is_precise else state
        )
        inner = jax.tree.unflatten(self._structure, self._arrays)
        self._paths = [path for path, _ in jax.tree.leaves_with_path(inner)]
        self._given = None if params is None else self._leaves.matching(params, "params")
        # A gradient need not have its parameter's shape: `dpsgd` takes one for each example.
        pairs = zip(self._leaves.values, self._given or self._leaves.values, strict=True)
        like = self._leaves.unflatten([None if g is None else own for g, own in pairs])
        self._slots = slots_of(state, Leaves(like, "params"))
        self._stored = self._as_stored()
        self._trace(extra)

    def _as_stored(self) -> dict[int, Stored]:
        precision, leaves = self._precision, self._leaves
        remainders = None
        if self._recipe.definition.options.master_weights:
            remainders = leaves.matching(precision.remainders, "state's remainders")
        stored = {}
        for index, slots in self._slots.items():
            param = self._given[index] if self._given else None
            param = (
                None if param is None else leaves.array(index, param, "params", jnp.shape(param))
            )
            remainder = (
                None if not remainders or is_masked(remainders[index]) else remainders[index]
            )
            scales = [
                precision and precision.scales.get(own.field, {}).get(self._names[index])
                for own in slots
            ]
            stored[index] = Stored(
                param, [self._arrays[own.place] for own in slots], scales, remainder
            )
        return stored

    def _trace(self, extra: Mapping[str, Any]) -> None:
        """Makes the graph of the transformation's `update`, on the values that the arrays stand for."""
        recipe, leaves = self._recipe, self._leaves
        gradients = list(map(recipe.seen, leaves.values))
        params, arrays = list(self._given or ()), list(self._arrays)
        for index, stored in self._stored.items():
            if recipe.is_precise and is_narrow_or_float32(leaves.values[index]):
                p, *values = jax.tree.map(_on_device, stored).values(gradients[index])
                params[index : index + 1] = [p] if params else []
                for slot, value in zip(self._slots[index], values, strict=True):
                    arrays[slot.place] = value
        arguments = gradients, params, list(map(_on_device, arrays))

        def update(gradients: list[Shaped], params: list[Shaped], arrays: list[Shaped]) -> Tree:
            updates, state = recipe.tx.update(
                leaves.unflatten(gradients),
                jax.tree.unflatten(self._structure, arrays),
                None if self._params is None else leaves.unflatten(params, self._params),
                **extra,
            )
            updates = leaves.matching(updates, "transformation's updates")
            for index, factor in recipe.definition.later_factors.items():
                updates[index] *= factor
            return updates, state

        traced, results = jax.make_jaxpr(update, return_shape=True)(*arguments)
        self._graph = graph.Graph(traced, ELEMENTWISE)
        inputs = jax.tree.unflatten(jax.tree.structure(arguments), self._graph.inputs)
        self._known = dict(zip(self._graph.inputs, jax.tree.leaves(arguments), strict=True))
        self._inputs, self._new_structure = inputs, jax.tree.structure(results[1])
        self._updates, new = jax.tree.unflatten(jax.tree.structure(results), self._graph.outputs)
        # By path, since Optax drops the state of a leaf whose gradient is None.
        self._new = dict(jax.tree.leaves_with_path(new))
        paths = self._paths
        self._kept = {
            i: all(paths[x.place] in self._new for x in own) for i, own in self._slots.items()
        }
        if recipe.is_precise and not all(self._kept.values()):
            raise ValueError(
                "With precision keywords, the transformation's state must keep its slots."
            )

    def _new_slots(self, index: int) -> list[graph.Value]:
        return [self._new[self._paths[own.place]] for own in self._slots[index]]

    def analysed(self, may_tape: bool) -> analysis.Analysis:
        gradients, params, arrays = self._inputs
        values, refused = {}, {}
        for index, slots in self._slots.items():
            if why := self._obstacle(index) if may_tape else "it is not under `jit`":
                refused[index] = why
                continue
            values[index] = analysis.LeafValues(
                [
                    gradients[index],
                    params[index] if params else None,
                    *(arrays[x.place] for x in slots),
                ],
                [self._updates[index], *self._new_slots(index)],
            )
        return analysis.analysed(self._graph, values, refused)

    def _obstacle(self, index: int) -> str | None:
        stored, update = self._stored[index], self._updates[index]
        gradient = self._leaves.values[index]
        plain = [x for x, scales in zip(stored.slots, stored.scales, strict=True) if scales is None]
        arrays = [x for x in (gradient, stored.param, *plain) if x is not None]
        if jnp.size(gradient) < 2 or any(jnp.result_type(x) not in KERNEL_DTYPES for x in arrays):
            return "it is a single number, or of a dtype that has no kernel"
        if plain and len(plain) < len(stored.slots):
            return "only some of its slots have scales"
        if not self._kept[index] or not isinstance(update, graph.Value):
            return "its update or state changes its tree"
        olds = (self._inputs[2][own.place].type for own in self._slots[index])
        pairs = zip(olds, (own.type for own in self._new_slots(index)), strict=True)
        changes = ((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in pairs)
        if update.type.shape != gradient.shape or (any(changes) and not self._recipe.is_precise):
            return "its update or state changes its shape or dtype"
        return None

    def check_elementwise(self, found: analysis.Analysis) -> None:
        """An offloaded state passes through the device once, a piece at a time."""
        causes = {
            i: "its step needs a sum over the whole leaf"
            for stage in found.stages
            for i in stage.sums
        }
        causes |= {i: why for i, why in found.obstacles.items() if self._stored[i].state}
        nodes = (node for stage in found.stages for node in stage.nodes)
        read = {value for node in nodes for value in node.inputs}
        for index, slots in self._slots.items():
            if any(self._inputs[2][own.place] in read for own in slots):
                causes.setdefault(index, "XLA reads its state")
        for index, why in causes.items():
            raise ValueError(
                f"jk.offload takes a `fuse` that is wholly elementwise, but for {self._leaves.name(index)}, "
                f"{why}. Put a clip before `fuse`, as `jk.clip_by_global_norm`."
            )

    def run(self, found: analysis.Analysis, step_group: StepGroup) -> tuple[Tree, State]:
        """Runs each stage, and then the leaves' steps."""
        passes = collections.Counter(self._names[i] for stage in found.stages for i in stage.sums)
        for stage in found.stages:
            with self.naming(found.obstacles):
                graph.run(stage.nodes, self._known)
            tapes = self._tapes({index: own for index, (own, _) in stage.sums.items()})
            sums = {
                k: v
                for group in self._groups(stage.sums)
                for k, v in group.sums({k: tapes[k] for k in group.gradients}).items()
            }
            for index, (_, values) in stage.sums.items():
                for value, total in zip(values, sums[self._names[index]], strict=True):
                    self._known[value] = total.astype(value.type.dtype).reshape(value.type.shape)

        tapes = self._tapes(found.steps)
        stepped: dict[str, Stored] = {}
        results: dict[str, jax.Array] = {}
        for group in self._groups(found.steps):
            group.definition = dataclasses.replace(
                group.definition, passes={k: 1 + n for k, n in passes.items()}
            )
            own, arrays = step_group(group, {name: tapes[name] for name in group.gradients})
            results, stepped = results | own, stepped | dict(arrays)
        updates = [
            results[name] if index in found.steps else jax.tree.map(self._value, own)
            for index, (name, own) in enumerate(zip(self._names, self._updates, strict=True))
        ]
        new = {index: stepped[self._names[index]] for index in found.steps}
        if not self._recipe.is_precise:
            for index in found.steps:
                updates[index] = notes.cast_like(updates[index], self._updates[index].type)
        for index in found.obstacles if self._recipe.is_precise else ():
            if updates[index] is not None and is_narrow_or_float32(self._leaves.values[index]):
                with self.naming(found.obstacles):
                    updates[index], new[index] = self._rounded(index, updates[index])
        return self._leaves.unflatten(updates), self._packed(new)

    def _value(self, value: graph.Value) -> jax.Array:
        own = graph.value_of(value, self._known)
        return jnp.asarray(own) if value.is_literal else own

    def naming(self, obstacles: Mapping[int, str]) -> Any:
        """Tells `explain` what stays in XLA."""
        leaves = []
        for index, why in sorted(obstacles.items()):
            gradient = self._leaves.values[index]
            # A kernel would gain nothing on a single number.
            cause = f"{why}, so XLA steps it; {_MEND}" if jnp.size(gradient) > 1 else None
            if cause:
                require_reference(
                    self._recipe.definition.options.backend,
                    f"for {self._leaves.name(index)}, {why}",
                )
            about = records.About(self._names[index], to_tape=cause, passes=0)
            param, state = self._stored[index].param, self._stored[index].state
            leaves.append(
                records.LeafRecord(
                    *(about, jnp.shape(gradient), bytes_in(state)),
                    writes_param=False,
                    writes_update=False,
                    whole_step=False,
                    donated=True,
                    param=None if param is None else records.Kept.of(param),
                    state=tuple(map(records.Kept.of, state)),
                )
            )
        return records.naming(records.Record("fuse", None, None, tuple(leaves)))

    def _tapes(self, recordings: Mapping[int, taping.Recording]) -> Tapes:
        scalar_of = functools.cache(lambda number: taping.scalar_of(number, self._known))
        return {
            self._names[i]: (own.tape, list(map(scalar_of, own.numbers)))
            for i, own in recordings.items()
        }

    def _groups(self, indices: Iterable[int]) -> Iterator[Group]:
        by_slots = collections.defaultdict(list)
        for index in indices:
            by_slots[len(self._slots[index])].append(index)
        template = dataclasses.replace(self._recipe.definition, later_factors={})
        for own in by_slots.values():
            yield Group(
                template,
                {self._names[i]: self._leaves.values[i] for i in own},
                {self._names[i]: self._stored[i] for i in own},
                self._precision and self._precision.step,
            )

    def _rounded(self, index: int, update: jax.Array) -> tuple[jax.Array, Stored]:
        """What a kernel would store for a leaf that XLA has stepped, with the same noise."""
        options, old = self._recipe.definition.options, self._stored[index]
        key = rounding.fold_in(1, 0 if options.seed is None else options.seed)
        key = rounding.fold_in(key, self._precision.step + 1)
        axes = shards.varying_axes_of([update])
        key = functools.reduce(rounding.fold_in, map(jax.lax.axis_index, axes), key)
        salt = zlib.crc32(self._names[index].encode())

        def noise(stream: int) -> jax.Array:
            return rounding.noise(key, salt, rounding.element_indices(update.shape), stream)

        p = jnp.zeros_like(update) if old.param is None else self._value(self._inputs[1][index])
        slots = list(map(self._value, self._new_slots(index)))
        update, new = old.after(options.rounding, noise, p, update, slots)
        own = [x for x in (self._leaves.values[index], old.param) if x is not None]
        return update if options.whole_steps else update.astype(jnp.result_type(*own)), new

    def _packed(self, stepped: Mapping[int, Stored]) -> State:
        taken = {
            self._paths[slot.place]: array
            for index, own in stepped.items()
            for slot, array in zip(self._slots[index], own.slots, strict=True)
        }
        arrays = [taken[i] if i in taken else self._value(own) for i, own in self._new.items()]
        inner = jax.tree.unflatten(self._new_structure, arrays)
        if (old := self._precision) is None:
            return inner
        scales = {field: dict(own) for field, own in old.scales.items()}
        has_masters = self._recipe.definition.options.master_weights
        remainders = (
            self._leaves.matching(old.remainders, "state's remainders") if has_masters else []
        )
        for index, own in stepped.items():
            for slot, array in zip(self._slots[index], own.scales, strict=True):
                if array is not None:
                    scales[slot.field][self._names[index]] = array
            if own.remainder is not None:
                remainders[index] = own.remainder
        masters = (
            self._leaves.unflatten(remainders, old.remainders) if has_masters else old.remainders
        )
        return FusedState(inner, PrecisionState(jnp.add(old.step, 1), masters, scales))


def _on_device(array: Shaped) -> Shaped:
    """To trace with. An offloaded array's stand-in is never run, since its leaf has a tape."""
    if isinstance(array, Blank):
        return jnp.zeros(array.shape, array.dtype)
    return jax.device_put(array, jax.memory.Space.Device) if is_on_host(array) else array
