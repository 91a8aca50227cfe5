"""The arguments of the program that is being lowered, as the attributes of its `main` give them."""

import collections
import functools
from collections.abc import Sequence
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
    """For each argument or result."""
    listed = function.attributes[key] if key in function.attributes else ()  # noqa: SIM401
    return [{pair.name: pair.attr for pair in own} for own in listed]


class Arguments:
    def __init__(self, module: Module) -> None:
        self._main = _main(module)

    def _attribute(self, index: int, name: str) -> Any:
        if "arg_attrs" not in self._main.attributes:
            return None
        # Not `type.inputs`, which makes a list of all arguments each time it is read.
        listed = self._main.attributes["arg_attrs"]
        own = listed[index % len(listed)]
        return own[name] if name in own else None  # noqa: SIM401

    def overwritable(self, value: Value, origin: Origin) -> Overwritable:
        is_argument = isinstance(value, mlir.ir.BlockArgument)
        is_mains = is_argument and value.owner == self._main.entry_block
        index = value.arg_number if is_mains else origin.argument if origin.is_argument else None
        if index is not None and not any(self._attribute(index, name) for name in _DONATED):
            return Overwritable.NO
        return Overwritable.PERHAPS if is_argument and not is_mains else Overwritable.YES

    @functools.cached_property
    def _shardings(self) -> list[tuple[tuple[int, ...], Any]]:
        """Each argument's shape, and its sharding or None."""
        found = (self._attribute(i, "sdy.sharding") for i in range(len(self._main.type.inputs)))
        return [
            (tuple(getattr(own, "shape", ())), sharding and sdy.TensorShardingAttr(sharding))
            for own, sharding in zip(self._main.type.inputs, found, strict=True)
        ]

    @functools.cached_property
    def mesh_shape(self) -> dict[str, int] | None:
        """The size of each axis of the arguments' mesh, if they have just one."""
        meshes = [own.mesh_or_ref for _, own in self._shardings if own]
        meshes = [sdy.MeshAttr(own) for own in set(meshes) if sdy.MeshAttr.isinstance(own)]
        meshes = [own for own in meshes if own.axes]
        if len(meshes) != 1 or meshes[0].device_ids:
            return None
        return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, meshes[0].axes)}

    @functools.cached_property
    def first_axes(self) -> dict[int, shards.Axes]:
        """By the size of an argument's first axis: the mesh axes that split it."""
        found = ((shape[0], _spec(own)[0]) for shape, own in self._shardings if shape and own)
        return {size: axes for size, axes in found if axes}

    def known_spec(self, value: Value, origin: Origin) -> Spec | None:
        """How an operand is split, if it comes from a `shard_map`, a constraint or an argument."""
        shape = tuple(value.type.shape)
        if isinstance(value, mlir.ir.OpResult) and "out_shardings" in value.owner.attributes:
            listed = sdy.TensorShardingPerValueAttr(value.owner.attributes["out_shardings"])
            return _spec(sdy.TensorShardingAttr(listed.shardings[value.result_number]))
        asked = getattr(origin.sharding, "spec", None)
        if asked is not None and jax.P.UNCONSTRAINED not in tuple(asked):
            return shards.padded(asked, len(shape))
        if origin.argument is None:
            return None
        own, sharding = self._shardings[origin.argument]
        return _spec(sharding) if sharding and own == shape else None

    def likely_specs(self, shapes: Sequence[tuple[int, ...]]) -> list[Spec]:
        """For the leaves of a tree like the parameters, whose own specs are not known.

        The arguments of one shape are taken to be some such trees, one after another. Under ZeRO-1
        the gradients follow the state, so the tree that is split most counts.
        """
        specs: dict[tuple[int, ...], list[Spec]] = collections.defaultdict(list)
        for shape, sharding in self._shardings:
            specs[shape] += [_spec(sharding)] if sharding else []
        counts, seen, likely = collections.Counter(shapes), collections.Counter[object](), []
        for shape in shapes:
            own = specs[shape][seen[shape] :: counts[shape]]
            own = own if len(specs[shape]) % counts[shape] == 0 else own[:1]
            likely.append(max(own, key=lambda spec: len(sum(spec, ())), default=()))
            seen[shape] += 1
        return likely


def _spec(sharding: Any) -> Spec:
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return tuple(tuple(sdy.AxisRefAttr(axis).name for axis in own.axes) for own in dimensions)


def donate_within_each_memory(module: Module) -> None:
    """Pairs donated arguments anew where JAX has paired one with a result in another memory.

    JAX goes by shape alone unless every argument is placed, and running such a pair aborts the
    process. It happens when a state for host memory is restored as NumPy arrays.
    """
    main = _main(module)
    arguments, results = _attributes(main, "arg_attrs"), _attributes(main, "res_attrs")

    def memory(own: dict[str, Any]) -> str:
        return own["mhlo.memory_kind"].value if "mhlo.memory_kind" in own else "device"

    crossed = {
        index: own.pop(_ALIAS)
        for index, own in enumerate(arguments)
        if _ALIAS in own and results and memory(own) != memory(results[own[_ALIAS].value])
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
        main.attributes["arg_attrs"] = mlir.ir.ArrayAttr.get(
            list(map(mlir.ir.DictAttr.get, arguments))
        )
