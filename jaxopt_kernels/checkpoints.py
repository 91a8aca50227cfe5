"""Checkpoints that hold offloaded state, of which any other checkpoint holds only the handle."""

import itertools
import os
from collections.abc import Callable

import jax
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import leaf_name, leaves_with_path
from jaxopt_kernels._common.types import Shaped, Tree
from jaxopt_kernels._offload import archive, leaf_types
from jaxopt_kernels._offload.opened import Filed, Files, Opened
from jaxopt_kernels._offload.place import Exchange, StoredArray, bytes_of


def save_offloaded(path: str | os.PathLike[str], state: Tree) -> None:
    """Writes a tree of arrays to one file, with any offloaded state in place of its handle.

    Args:
        path: The file. One that is there already is replaced only by a complete one.
        state: An optimizer's state, offloaded or not, or any tree that holds one, such as a whole
            `TrainState`. Its leaves may be arrays, numbers, random keys and text. A function is
            left out. Offloaded arrays pass through their `memory_budget`.

    >>> tx, params = jk.offload(jk.adam(0.1), "scratch"), jnp.ones(2)
    >>> _, state = tx.update(params, tx.init(params), params)
    >>> jk.save_offloaded("state.jk", state)
    >>> print(jk.restore_offloaded("state.jk", optax.adam(0.1).init(params))[0].mu)
    [0.1 0.1]
    """
    opened = Opened(state, "state")
    index, leaves = _encoded(opened.tree, "state")
    with archive.writing(check.path("path", path), index) as file:
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                file.write(number, bytes_of(_on_host(leaf, index[number].array)))
        for files in opened.files:
            files.place.read(files.handle, _exchange(files, leaves, file.write))


def restore_offloaded(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Reads what `save_offloaded` wrote, and keeps each array where `like` keeps it.

    So this also converts between memory and disk. If it fails, the state of `like` is still whole.

    Args:
        path: The file.
        like: The same tree from `tx.init`, in memory or offloaded, with any directory and budget.

    >>> tx, params = jk.offload(jk.adam(0.1), "scratch"), jnp.ones(2)
    >>> jk.save_offloaded("state.jk", jk.adam(0.1).init(params))
    >>> type(jk.restore_offloaded("state.jk", tx.init(params))).__name__
    'OffloadedState'
    """
    opened, path = Opened(like, "like"), check.path("path", path)
    leaves, structure = jax.tree.flatten(opened.tree)
    with archive.reading(path) as file:
        for ours, theirs in itertools.zip_longest(_encoded(opened.tree, "like")[0], file.index):
            if not (ours and theirs and leaf_types.fits(theirs, ours)):
                raise ValueError(
                    f"{path} is of another optimizer or model: it has {_described(theirs)} where "
                    f"`like` has {_described(ours)}."
                )
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                file.read(number, bytes_of(array := np.empty(*file.index[number].array)))
                leaves[number] = leaf_types.decoded(array, file.index[number], leaf)
        return opened.closed(
            jax.tree.unflatten(structure, leaves),
            lambda files, _: files.place.write(files.handle, _exchange(files, leaves, file.read)),
        )


def _exchange(
    files: Files, leaves: list[Shaped], move: Callable[[int, memoryview], None]
) -> Exchange:
    """Passes each run of an offloaded array to `move`, with that array's number in the archive."""
    numbers = {
        leaf.location: number
        for number, leaf in enumerate(leaves)
        if isinstance(leaf, Filed) and leaf.files is files
    }
    return lambda location, run: move(numbers[location], run)


def _encoded(tree: Tree, what: str) -> tuple[archive.Index, list[Shaped]]:
    pairs = [leaf_types.encoded(leaf_name(path), x, what) for path, x in leaves_with_path(tree)]
    return [entry for entry, _ in pairs], [array for _, array in pairs]


def _described(entry: archive.Entry | None) -> str:
    if entry is None:
        return "nothing more"
    return f"{entry.name} as {entry.type or f'{entry.array.dtype}{list(entry.array.shape)}'}"


def _on_host(leaf: Shaped, own: StoredArray) -> np.ndarray:
    # JAX caches an array's host copy for as long as the array lives, so read a short-lived twin.
    if isinstance(leaf, jax.Array):
        leaf = jax.device_put(leaf, leaf.sharding)
    return np.asarray(leaf, own.dtype)
