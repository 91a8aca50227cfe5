"""The boxes in which Flax wraps an array with the names of its axes: variables, and `Partitioned`.

A state inherits the parameters' boxes. Where its arrays have another shape, the names must change.
"""

import math
import sys
import warnings

import jax
import optax

from jaxopt_kernels._common.types import KeyPath, Shaped, Tree
from jaxopt_kernels.reference.blocks import PACKED, stand_ins_for_last_axis

_CLASSES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


def classes() -> tuple[type, ...]:
    """Returns Flax's box classes, from those modules that the user has already imported.

    Flax is not a dependency, so it is never imported here.
    """
    found = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
    return tuple(kind for kind in found if kind)


def is_box(node: object) -> bool:
    return isinstance(node, classes())


def reboxed(tree: Tree, like: Tree) -> Tree:
    """Returns `tree`, in which each box has the metadata of the matching box in `like`.

    Two boxes match if they have the same class, and the path in `like` is an ending of the path in
    `tree`. So `tree` may hold several trees that are shaped like `like`, as a state does.
    """
    if not (kinds := classes()):
        return tree
    nodes = jax.tree.leaves_with_path(like, lambda node: isinstance(node, kinds))
    others = {path: node for path, node in nodes if isinstance(node, kinds)}

    def rebox(path: KeyPath, node: Tree) -> Tree:
        endings = (path[start:] for start in range(len(path) + 1))
        other = next((others[ending] for ending in endings if ending in others), None)
        if other is None or type(node) is not type(other):
            return node
        content = jax.tree.leaves(node, lambda child: child is not node)
        return jax.tree.unflatten(jax.tree.structure(other, lambda x: x is not other), content)

    if not others:
        return tree
    return jax.tree.map_with_path(rebox, tree, is_leaf=lambda node: isinstance(node, kinds))


def without_empty_ones(tree: Tree) -> Tree:
    """Replaces each box that holds no array by a bare `MaskedNode`.

    The `MaskedNode` cannot stay inside the box, because NNX cannot put one into a `jax.Ref`.
    """
    return jax.tree.map(
        lambda node: node if jax.tree.leaves(node) else optax.MaskedNode(), tree, is_leaf=is_box
    )


def with_fitting_names(box: Tree, param_shape: tuple[int, ...]) -> Tree:
    """Adjusts the axis names of a box that was made for a parameter of shape `param_shape`.

    The box now holds state, which may have another shape. It keeps only the names that suit that.
    """
    arrays = jax.tree.leaves(box)

    def fitted(names: Tree) -> Tree:
        if isinstance(names, jax.NamedSharding):
            return names.update(spec=jax.P(*fitted(names.spec)))
        if len(arrays) != 1 or not names:
            return ()
        return _fitted_names(tuple(names), arrays[0], param_shape)

    if not hasattr(box, "get_metadata"):
        return box.replace(names=fitted(box.names)) if hasattr(box, "names") else box
    box = jax.tree.map(lambda x: x, box)  # A copy, since a variable is mutable.
    for key in {"out_sharding", "optimizer_sharding"} & box.get_metadata().keys():
        box.set_metadata(key, fitted(box.get_metadata(key)))
    return box


def _fitted_names(names: tuple[Tree, ...], array: Shaped, param_shape: tuple[int, ...]) -> Tree:
    """Returns the axis names for an array of state, given the names of its parameter's axes.

    Packed codes and scales are narrower than their leaf, so the mesh may not divide their last
    axis. An earlier axis is then split instead if one can be, and the last axis gets no name.
    """
    shape = array.shape
    if min(len(names), len(shape)) < len(param_shape) or shape[-1] == param_shape[-1]:
        return names[: len(shape)]
    *others, last = found = _by_the_rules(names := names[: len(shape)])
    # If the mesh is not known, the number of parts must still divide both the leaf's last axis and
    # the number of devices. So assume the largest such number.
    devices = max(jax.device_count(), jax.sharding.get_abstract_mesh().size)
    parts = _parts_of(last) or math.gcd(param_shape[-1], devices)
    if shape[-1] % parts == 0 or _is_split(array, len(shape) - 1):
        return names
    # Flax's rules may leave an earlier axis unsplit only because the last axis took its mesh axis.
    # Drop the name of such an axis, or it would take that mesh axis once the last name is gone.
    kept = [name if axes else None for name, axes in zip(names, others, strict=False)]
    for axis in stand_ins_for_last_axis([_parts_of(x) != 1 for x in found]):
        if (before := _parts_of(others[axis])) and shape[axis] % (before * parts) == 0:
            both = names[-1] if before == 1 else (*_as_tuple(others[axis]), *_as_tuple(last))
            return (*kept[:axis], both, *kept[axis + 1 :], None)
    if array.dtype in PACKED:
        warnings.warn(
            f"The 4-bit codes of a leaf of shape {param_shape} cannot be split as its axis {names[-1]!r} is, "
            "so each device may hold all their columns. Pad that axis, or call `init` under "
            "`jax.set_mesh` and Flax's `logical_axis_rules`, so that they can be split by rows.",
            stacklevel=2,
        )
    return (*kept, None)


def _by_the_rules(names: tuple[Tree, ...]) -> list[Tree]:
    """Replaces logical axis names by mesh axes, if Flax's `logical_axis_rules` are in force.

    As in Flax, the rules are tried in order, and a rule is skipped if it names a mesh axis that is
    already in use.
    """
    flax = sys.modules.get("flax.core.spmd")
    if not (rules := flax.get_logical_axis_rules() if flax else ()):
        return list(names)
    found: dict[str, tuple[str, ...]] = {}
    for name, axes in rules:
        if name in names and not set(_as_tuple(axes)) & set().union(*found.values()):
            found.setdefault(name, _as_tuple(axes))
    mesh = jax.sharding.get_abstract_mesh()
    without_rule = (x if mesh.empty or _parts_of(x) else None for x in names)
    ruled = {name for name, _ in rules}
    return [
        found.get(name) or None if name in ruled else fallback
        for name, fallback in zip(names, without_rule, strict=True)
    ]


def _as_tuple(axes: Tree) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _parts_of(name: Tree) -> int | None:
    """Returns the number of parts into which an axis of this name is split, or None if unknown."""
    sizes, axes = jax.sharding.get_abstract_mesh().shape, _as_tuple(name)
    return math.prod(sizes[axis] for axis in axes) if sizes.keys() >= set(axes) else None


def _is_split(array: Shaped, axis: int) -> bool:
    """Whether the array is already split along `axis`, which proves that the mesh divides it."""
    sharding = (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding
    return any(tuple(getattr(sharding, "spec", ()))[axis : axis + 1])
