"""How a state on disk is split over a mesh. Each device's files hold its shard of each leaf."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax

from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._xla import shards


@dataclasses.dataclass(frozen=True)
class Split:
    # The name and size of each axis of the mesh.
    axes: tuple[tuple[str, int], ...]
    # The name and spec of each leaf that is not replicated.
    specs: tuple[tuple[str, shards.Spec], ...]

    @property
    def count(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def names(self) -> shards.Axes:
        return tuple(name for name, _ in self.axes)

    @functools.cached_property
    def _specs(self) -> dict[str, shards.Spec]:
        return dict(self.specs)

    def spec_of(self, name: str, rank: int) -> shards.Spec:
        return shards.padded(self._specs.get(name, ()), rank)

    def shard_shape(self, shape: Sequence[int], spec: shards.Spec) -> tuple[int, ...]:
        parts = (math.prod(dict(self.axes)[axis] for axis in axes) for axes in spec)
        return tuple(size // count for size, count in zip(shape, parts, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Handles:
    """The `handle` of an `OffloadedState` on a mesh.

    An Auto mesh does not tell a step how anything is split, so the split is part of the tree.
    """

    # One row for each device: its handle, followed by the device's number.
    rows: jax.Array
    split: Split = dataclasses.field(metadata={"static": True})


def split_in(handle: object) -> Split | None:
    return handle.split if isinstance(handle, Handles) else None


def of(params: Leaves) -> tuple[Split | None, shards.Mesh]:
    """Returns how the parameters are split, and their mesh.

    Both are None if the parameters are on one device, or if their sharding cannot be seen, as while
    tracing on an Auto mesh.
    """
    meshes, specs = set(), []
    for index, param in params.types():
        if (sharding := _sharding_of(param)) is None:
            continue
        if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.manual_axes:
            raise ValueError(
                f"On disk, jk.offload needs a `NamedSharding` outside `shard_map` and `pmap`, but "
                f"{params.name(index)} has {sharding}."
            )
        meshes.add(sharding.mesh)
        specs.append((params.short_names[index], shards.padded(sharding.spec, param.ndim)))
    if len(meshes) > 1:
        raise ValueError(
            "On disk, jk.offload needs all parameters on one mesh, but they are on several."
        )
    if not meshes:
        return None, None
    (mesh,) = meshes
    if mesh.auto_axes and mesh.explicit_axes:
        raise ValueError(
            "On disk, jk.offload needs a mesh whose axes are all Auto or all Explicit."
        )
    return Split(tuple(mesh.shape.items()), tuple(x for x in specs if any(x[1]))), mesh


def _sharding_of(param: Shaped) -> jax.sharding.Sharding | None:
    if isinstance(param, jax.core.Tracer):
        sharding = jax.typeof(param).sharding
        is_known = sharding.mesh.size > 1 and not sharding.mesh.auto_axes
        return sharding if is_known else None
    sharding = getattr(param, "sharding", None)
    return sharding if sharding is not None and sharding.num_devices > 1 else None
