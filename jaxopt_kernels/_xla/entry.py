"""The arguments of the program that is being lowered, as the attributes of its `main` give them."""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Overwritable
from jaxopt_kernels._xla.shards import Spec
from jaxopt_kernels._xla.surroundings import Origin

# MLIR's own classes.
Module: TypeAlias = Any
Value: TypeAlias = Any

_ALIAS = "tf.aliasing_output"
_DONATED = (_ALIAS, "jax.buffer_donor")


def _main(module: Module) -> Any:
    return mlir.ir.SymbolTable(module.operation)["main"]


def _attributes(function: Any, key: str) -> list[dict[str, Any]]:
    """Returns a dictionary of attributes for each argument or each result of an MLIR function.

    `key` is "arg_attrs" or "res_attrs". The list is empty if the function has no such entry.
    """
    listed = function.attributes[key] if key in function.attributes else ()  # noqa: SIM401
    return [{pair.name: pair.attr for pair in dictionary} for dictionary in listed]


_read: weakref.WeakKeyDictionary[Module, "Arguments"] = weakref.WeakKeyDictionary()
_paired: weakref.WeakSet[Module] = weakref.WeakSet()


class Arguments:
    """The shapes, shardings and donation of the arguments of a module's `main`.

    It is cached with the module as a weak key. So it must hold no part of the module, or the module
    would never be freed.
    """

    def __init__(self, module: Module) -> None:
        main = _main(module)
        shapes = [tuple(getattr(kind, "shape", ())) for kind in main.type.inputs]
        attributes = _attributes(main, "arg_attrs") or [{}] * len(shapes)
        self._donated = [not named.keys().isdisjoint(_DONATED) for named in attributes]
        listed = [named.get("sdy.sharding") for named in attributes]
        shardings = [sharding and sdy.TensorShardingAttr(sharding) for sharding in listed]
        self._shapes, self._specs = (
            shapes,
            [_spec(sharding) if sharding else None for sharding in shardings],
        )
        self._specs_by_shape: dict[tuple[int, ...], list[Spec]] = collections.defaultdict(list)
        # Maps the size of an argument's first axis to the mesh axes that split that axis.
        self.first_axes: dict[int, shards.Axes] = {}
        for shape, spec in zip(shapes, self._specs, strict=True):
            self._specs_by_shape[shape] += [] if spec is None else [spec]
            self.first_axes |= {shape[0]: spec[0]} if spec and spec[0] else {}
        named = {sharding.mesh_or_ref for sharding in shardings if sharding}
        meshes = [sdy.MeshAttr(mesh) for mesh in named if sdy.MeshAttr.isinstance(mesh)]
        meshes = [mesh for mesh in meshes if mesh.axes]
        # The size of each axis of the arguments' mesh, if they have just one.
        self.mesh_shape: dict[str, int] = {}
        if len(meshes) == 1 and not meshes[0].device_ids:
            self.mesh_shape = {x.name: x.size for x in map(sdy.MeshAxisAttr, meshes[0].axes)}

    @classmethod
    def of(cls, module: Module) -> "Arguments":
        if module not in _read:
            _read[module] = cls(module)
        return _read[module]

    def overwritable(self, value: Value, origin: Origin) -> Overwritable:
        is_argument = isinstance(value, mlir.ir.BlockArgument)
        is_mains = is_argument and str(getattr(value.owner.owner, "sym_name", "")) == '"main"'
        index = value.arg_number if is_mains else origin.argument if origin.is_argument else None
        if index is not None and not self._donated[index % len(self._donated)]:
            return Overwritable.NO
        if is_mains or not is_argument:
            return Overwritable.YES
        if (
            origin.is_unchanged
            and origin.argument is not None
            and not self._donated[origin.argument]
        ):
            return Overwritable.ITS_COPY
        return Overwritable.PERHAPS

    def known_spec(self, value: Value, origin: Origin) -> Spec | None:
        """Returns how an operand is split, or None if that is not known.

        It is known if the operand comes from a `shard_map`, from a sharding constraint, or from an
        argument of the program that has a sharding.
        """
        shape, spec = tuple(value.type.shape), None
        asked = getattr(origin.sharding, "spec", None)
        if isinstance(value, mlir.ir.OpResult) and "out_shardings" in value.owner.attributes:
            listed = sdy.TensorShardingPerValueAttr(value.owner.attributes["out_shardings"])
            spec = _spec(sdy.TensorShardingAttr(listed.shardings[value.result_number]))
        elif asked is not None and jax.P.UNCONSTRAINED not in tuple(asked):
            spec = shards.padded(asked, len(shape))
        # A `shard_map` or a constraint may name the axes of another mesh of the same devices. Its
        # spec is of use only if the arguments' mesh has all of those axes.
        if spec is not None and self.mesh_shape.keys() >= set(sum(spec, ())):
            return spec
        is_known = origin.argument is not None and self._shapes[origin.argument] == shape
        return self._specs[origin.argument] if is_known else None  # type: ignore[index]

    def likely_specs(self, shapes: Sequence[tuple[int, ...]]) -> list[Spec]:
        """Guesses the specs of the leaves of a tree like the parameters, from their shapes alone.

        The program's arguments of one shape are assumed to come from several such trees, one after
        another. For example, if two leaves and six arguments have one shape, arguments 0, 2 and 4
        of those six are the candidates for the first leaf: say its parameter and its two moments.
        The candidate that is split over the most mesh axes wins, because under ZeRO-1 the gradients
        are split like the state, and not like the parameters.
        """
        specs = self._specs_by_shape
        counts, seen, likely = collections.Counter(shapes), collections.Counter[object](), []
        for shape in shapes:
            candidates = specs[shape][seen[shape] :: counts[shape]]
            candidates = candidates if len(specs[shape]) % counts[shape] == 0 else candidates[:1]
            likely.append(max(candidates, key=lambda spec: len(sum(spec, ())), default=()))
            seen[shape] += 1
        return likely


def _spec(sharding: Any) -> Spec:
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return tuple(
        tuple(sdy.AxisRefAttr(axis).name for axis in dimension.axes) for dimension in dimensions
    )


def donate_to_successors(module: Module, successors: Mapping[int, int]) -> None:
    """Gives each donated argument's memory to the result that is its new value, where known.

    JAX pairs donated arguments with results of the same type in the order in which they come. So if
    only the state is donated, Adam's first moment may be paired with the new parameters, and XLA
    then copies whatever a kernel steps in place. Two results with the same type and attributes can
    swap the arguments that they are paired with, which changes no value.

    `successors` maps the index of an argument to the index of the result that is its new value.
    """
    if not successors or module in _paired:
        return
    _paired.add(module)
    main = _main(module)
    arguments, outputs = _attributes(main, "arg_attrs"), list(main.type.results)
    results = _attributes(main, "res_attrs") or [{}] * len(outputs)
    before = {i: named[_ALIAS].value for i, named in enumerate(arguments) if _ALIAS in named}
    given, donors = dict(before), {result: argument for argument, result in before.items()}

    def kind(result: int) -> tuple[Any, dict[str, Any]]:
        return outputs[result], results[result] | {"jax.result_info": None}

    for argument, result in successors.items() if given else ():
        argument, wanted = argument % len(arguments), result % len(outputs)
        if (present := given.get(argument, wanted)) == wanted or kind(present) != kind(wanted):
            continue
        del donors[present]
        if (other := donors.get(wanted)) is not None:
            given[other], donors[present] = present, other
        given[argument], donors[wanted] = wanted, argument
    if given != before:
        for argument, result in given.items():
            named = arguments[argument]
            named[_ALIAS] = mlir.ir.IntegerAttr.get(named[_ALIAS].type, result)
        _set_argument_attributes(main, arguments)


def _set_argument_attributes(function: Any, arguments: Sequence[dict[str, Any]]) -> None:
    listed = list(map(mlir.ir.DictAttr.get, arguments))
    function.attributes["arg_attrs"] = mlir.ir.ArrayAttr.get(listed)


def donate_within_each_memory(module: Module) -> None:
    """Pairs donated arguments anew where JAX has paired one with a result in another memory.

    Unless every argument has been placed in a memory, JAX pairs by shape alone. It may then pair an
    argument on the device with a result in host memory, and running that program aborts the
    process. This happens when a state that belongs in host memory is restored as NumPy arrays.
    """
    main = _main(module)
    arguments, results = _attributes(main, "arg_attrs"), _attributes(main, "res_attrs")

    def memory(attributes: dict[str, Any]) -> str:
        return (
            attributes["mhlo.memory_kind"].value if "mhlo.memory_kind" in attributes else "device"
        )

    crossed = {
        index: attributes.pop(_ALIAS)
        for index, attributes in enumerate(arguments)
        if _ALIAS in attributes
        and results
        and memory(attributes) != memory(results[attributes[_ALIAS].value])
    }
    free, inputs, outputs = list(crossed.values()), main.type.inputs, main.type.results
    for index in crossed:
        for alias in free:
            if (inputs[index], memory(arguments[index])) == (
                outputs[alias.value],
                memory(results[alias.value]),
            ):
                arguments[index][_ALIAS] = alias
                free.remove(alias)
                break
    if crossed:
        _set_argument_attributes(main, arguments)
