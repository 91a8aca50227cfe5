"""The boxes in which Flax wraps an array with the names of its axes: variables, and `Partitioned`.

A state inherits the parameters' boxes. Where its arrays have another shape, the names must change.
"""

import sys

import jax
import optax

from jaxopt_kernels._common.types import KeyPath, Shaped, Tree

_CLASSES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


def classes() -> tuple[type, ...]:
    """Only those that the user has imported, since Flax is no dependency."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
    return tuple(kind for kind in found if kind)


def is_box(node: object) -> bool:
    return isinstance(node, classes())


def reboxed(tree: Tree, like: Tree) -> Tree:
    """`tree`, with the metadata of `like` in each box that both have."""
    if not (kinds := classes()):
        return tree
    nodes = jax.tree.leaves_with_path(like, lambda node: isinstance(node, kinds))
    others = {path: node for path, node in nodes if isinstance(node, kinds)}

    def rebox(path: KeyPath, node: Tree) -> Tree:
        if type(node) is not type(other := others.get(path)):
            return node
        content = jax.tree.leaves(node, lambda child: child is not node)
        return jax.tree.unflatten(jax.tree.structure(other, lambda x: x is not other), content)

    if not others:
        return tree
    return jax.tree.map_with_path(rebox, tree, is_leaf=lambda node: isinstance(node, kinds))


def without_empty_ones(tree: Tree) -> Tree:
    """NNX cannot put a `MaskedNode` into a `jax.Ref`, so that takes the place of its whole box."""
    return jax.tree.map(
        lambda node: node if jax.tree.leaves(node) else optax.MaskedNode(), tree, is_leaf=is_box
    )


def with_fitting_names(box: Tree, param_shape: tuple[int, ...]) -> Tree:
    """A box made for a parameter of that shape, with only the names that suit its own content."""
    arrays = jax.tree.leaves(box)

    def fitted(names: Tree) -> Tree:
        if isinstance(names, jax.NamedSharding):
            return names.update(spec=jax.P(*fitted(names.spec)))
        if len(arrays) != 1 or not names:
            return ()
        return tuple(
            name if size == old or _is_split(arrays[0], axis) else None
            for axis, (name, size, old) in enumerate(
                zip(names, arrays[0].shape, param_shape, strict=False)
            )
        )

    if not hasattr(box, "get_metadata"):
        return box.replace(names=fitted(box.names)) if hasattr(box, "names") else box
    box = jax.tree.map(lambda x: x, box)  # A copy, since a variable is mutable.
    for key in {"out_sharding", "optimizer_sharding"} & box.get_metadata().keys():
        box.set_metadata(key, fitted(box.get_metadata(key)))
    return box


def _is_split(array: Shaped, axis: int) -> bool:
    """If so, the mesh is known to divide that axis."""
    sharding = (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding
    return any(tuple(getattr(sharding, "spec", ()))[axis : axis + 1])
