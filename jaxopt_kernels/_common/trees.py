"""Lines up the leaves of several trees, with errors that name the leaf."""

import collections
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import boxes
from jaxopt_kernels._common.types import Key, KeyPath, Prefix, Shaped, Tree

T = TypeVar("T")


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def is_masked(value: object) -> bool:
    return isinstance(value, optax.MaskedNode)


def is_trainable(leaf: Shaped) -> bool:
    """False for an array of integers, booleans or random keys, such as a model's buffer."""
    return not hasattr(leaf, "dtype") or jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_placeholder(params: Tree) -> bool:
    """Whether `params` is the placeholder that `optax.tree_map_params` passes to `init`.

    That is a tree without leaves, by which Optax finds the parts of a state that mirror the
    parameters.
    """
    return type(params).__name__ == "_ParamsPlaceholder"


def dereferenced(tree: Tree) -> Tree:
    """Replaces each `jax.Ref`, and each NNX variable that JAX takes as a leaf, by its value."""

    def is_reference(leaf: object) -> bool:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return not is_array and hasattr(leaf, "dtype") and hasattr(leaf, "__getitem__")

    if not any(map(is_reference, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: leaf[...] if is_reference(leaf) else leaf, tree)


def _is_none(value: object) -> bool:
    return value is None


def _flatten(tree: Tree) -> tuple[list[Shaped], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(tree, is_leaf=_is_none)


def is_function(value: Prefix) -> bool:
    """Tells a function from a tree. An Equinox module of booleans is a tree, though callable."""
    leaves, is_dtype = jax.tree.leaves(value), isinstance(value, type)
    return callable(value) and not is_dtype and bool(leaves) and all(map(callable, leaves))


def leaves_with_path(
    tree: Tree, is_leaf: Callable[[object], bool] = lambda _: False
) -> Iterator[tuple[KeyPath, Shaped]]:
    """Like `jax.tree.leaves_with_path`, but a Flax box around a leaf adds nothing to its path."""
    kinds = boxes.classes()
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, kinds) or is_leaf(x)):
        if isinstance(node, kinds):
            for inner, leaf in jax.tree.leaves_with_path(node, is_leaf):
                yield (*path, *inner[1:]), leaf
        else:
            yield path, node


def leaf_name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def key_of(path: KeyPath) -> Key:
    return tuple(leaf_name((entry,)) for entry in path)


def possible_names(key: Key) -> tuple[str, str]:
    """Returns a leaf's usual name, and the longer one that it gets if the usual one is shared."""
    return "/".join(key), str(list(key))


def owner_of(path: KeyPath, keys: Container[Key]) -> tuple[str, Key | None]:
    """Splits the path of an array in a state into its field's name and its parameter's key.

    The parameter is the one whose key is the longest ending of the path. For example, the path
    `0/mu/layer/w` gives "0/mu" and ("layer", "w"). If no key fits, the result is ("", None).
    """
    whole = key_of(path)
    start = next((i for i in range(len(path) + 1) if whole[i:] in keys), None)
    return ("", None) if start is None else (leaf_name(path[:start]), whole[start:])


class Leaves:
    """The leaves of one tree, against which other trees are flattened.

    None counts as a leaf, since Equinox marks what has no gradient so.
    """

    def __init__(self, tree: Tree, what: str) -> None:
        self.tree, self._what = tree, what
        self.values, self._structure = _flatten(tree)

    @functools.cached_property
    def paths(self) -> list[KeyPath]:
        return [path for path, _ in jax.tree.leaves_with_path(self.tree, is_leaf=_is_none)]

    @functools.cached_property
    def keys(self) -> list[Key]:
        return [key_of(path) for path, _ in leaves_with_path(self.tree, _is_none)]

    @functools.cached_property
    def short_names(self) -> list[str]:
        """The leaves' names for reports, such as `layer/w`.

        Leaves that would share a name get a longer one instead, such as `['layer/w']`.
        """
        names = list(map(possible_names, self.keys))
        counts = collections.Counter(usual for usual, _ in names)
        return [usual if counts[usual] == 1 else unique for usual, unique in names]

    def name(self, index: int) -> str:
        """A leaf's name for use in a sentence, such as `leaf ['layer']['w']`."""
        path = self.paths[index]
        return f"leaf {jax.tree_util.keystr(path)}" if path else "the only leaf"

    def unflatten(self, values: list[Shaped], like: Tree = None) -> Tree:
        """Builds a tree of this structure from a value for each leaf.

        If `like` is given, the result's Flax variables take their metadata from it. It should be a
        tree that `matching` has accepted.
        """
        return boxes.reboxed(self._structure.unflatten(values), like)

    def matching(self, tree: Tree, what: str) -> list[Shaped]:
        """Returns what another tree holds at each of these leaves.

        The Flax variables in that tree may have other metadata. `what` names that tree in errors.
        """
        try:
            return self._structure.flatten_up_to(boxes.reboxed(tree, self.tree))
        except (TypeError, ValueError) as error:
            raise self._mismatch(tree, what, error) from None

    def broadcast(self, prefix: Prefix, what: str) -> list[Shaped]:
        """Returns a value for each leaf, from a prefix of the tree or a function giving one."""
        if is_placeholder(self.tree):
            return []
        values, structure = _flatten(prefix(self.tree) if is_function(prefix) else prefix)
        try:
            subtrees = structure.flatten_up_to(self.tree)
        except (TypeError, ValueError) as error:
            raise self._mismatch(prefix, what, error) from None
        return [
            value
            for value, subtree in zip(values, subtrees, strict=True)
            for _ in jax.tree.leaves(subtree, is_leaf=_is_none)
        ]

    def array(
        self, index: int, value: Shaped, what: str, shape: tuple[int, ...] | None = None
    ) -> jax.Array:
        """Checks that `value` is a floating-point array of `shape`, by default leaf `index`'s."""
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"In the {what}, {self.name(index)} is not an array, but {type(value).__name__}."
            )
        if type(value) is int:
            value = float(value)  # A literal has no dtype, and Optax takes it as a number too.
        dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"In the {what}, {self.name(index)} has dtype {dtype}, which cannot be trained. "
                "Make it floating-point, or leave it out with `optax.masked` or `optax.partition`."
            )
        self.check_shape(index, value, what, shape)
        return value if isinstance(value, jax.Array) else jnp.asarray(value)

    def check_shape(
        self, index: int, value: Shaped, what: str, shape: tuple[int, ...] | None = None
    ) -> None:
        ours, theirs = np.shape(self.values[index]), np.shape(value)
        if (ours if shape is None else shape) != theirs:
            raise ValueError(
                f"The shape of {self.name(index)} is {ours} in the {self._what}, "
                f"but {theirs} in the {what}."
            )

    def arrays(self) -> dict[int, jax.Array]:
        """The leaves that are not None, by index."""
        return {
            index: self.array(index, value, self._what)
            for index, value in enumerate(self.values)
            if value is not None
        }

    def types(self) -> Iterator[tuple[int, Shaped]]:
        """Like `arrays`, but for `init`, which needs only shapes and dtypes.

        So it also accepts a `ShapeDtypeStruct`, and an array that cannot be trained, such as a
        model's buffer of integers.
        """
        for index, value in enumerate(self.values):
            if isinstance(value, jax.ShapeDtypeStruct) or not is_trainable(value):
                yield index, value
            elif value is not None:
                yield index, self.array(index, value, self._what)

    def _mismatch(self, other: Tree, what: str, error: Exception) -> ValueError:
        ours, theirs = (
            [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree, _is_none)]
            for tree in (self.tree, other)
        )
        detail = str(error)[:300]
        for paths, others, owner in ((theirs, ours, what), (ours, theirs, self._what)):
            known = set(others)
            unmatched = (
                path
                for path in paths
                if path not in known
                and not any(p.startswith(path) or path.startswith(p) for p in others)
            )
            if path := next(unmatched, None):
                detail = f"leaf {path} is only in the {owner}"
                break
        return ValueError(f"The trees of the {self._what} and the {what} differ: {detail}.")


def by_path(tree: Tree) -> dict[str, Shaped]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def by_key(tree: Tree) -> dict[Key, Shaped]:
    return {key_of(path): leaf for path, leaf in leaves_with_path(tree)}
