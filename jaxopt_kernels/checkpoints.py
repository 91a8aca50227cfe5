"""Checkpoints that hold offloaded state, of which any other checkpoint holds only the handle."""

import itertools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import leaf_name, leaves_with_path
from jaxopt_kernels._common.types import Shaped, Tree
from jaxopt_kernels._offload import archive
from jaxopt_kernels._offload.opened import Filed, Files, Opened, placed
from jaxopt_kernels._offload.place import Exchange, StoredArray, bytes_of

_Entry = tuple[str, StoredArray]


def save_offloaded(path: str | os.PathLike[str], state: Tree) -> None:
    """Writes a tree of arrays to one file, with any offloaded state in place of its handle.

    Args:
        path: The file. One that is there already is replaced only by a complete one.
        state: An optimizer's state, offloaded or not, or any tree that holds one, such as a whole
            `TrainState`. Offloaded arrays pass through their `memory_budget`.

    >>> tx, params = jk.offload(jk.adam(0.1), "scratch"), jnp.ones(2)
    >>> _, state = tx.update(params, tx.init(params), params)
    >>> jk.save_offloaded("state.jk", state)
    >>> print(jk.restore_offloaded("state.jk", optax.adam(0.1).init(params))[0].mu)
    [0.1 0.1]
    """
    opened = Opened(state, "state")
    leaves, index = jax.tree.leaves(opened.tree), _index_of(opened.tree, "state")
    with archive.writing(check.path("path", path), index) as file:
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                file.write(number, bytes_of(_on_host(leaf, index[number][1])))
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
        for ours, theirs in itertools.zip_longest(_index_of(opened.tree, "like"), file.index):
            if _comparable(ours) != _comparable(theirs):
                raise ValueError(
                    f"{path} is of another optimizer or model: it has {_described(theirs)} where "
                    f"`like` has {_described(ours)}."
                )
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                file.read(number, bytes_of(array := np.empty(*file.index[number][1])))
                leaves[number] = placed(array, leaf)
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


def _index_of(tree: Tree, what: str) -> list[_Entry]:
    return [_entry(leaf_name(path), leaf, what) for path, leaf in leaves_with_path(tree)]


def _entry(name: str, leaf: Shaped, what: str) -> _Entry:
    is_number = isinstance(leaf, bool | int | float | complex)
    dtype = jnp.result_type(leaf) if is_number else getattr(leaf, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool):
        raise TypeError(
            f"In `{what}`, {name} is not an array of numbers, but {dtype or type(leaf).__name__}. "
            "Leave it out, or for a random key pass its `jax.random.key_data`."
        )
    if name.rpartition("/")[2] == "handle" and dtype == jnp.uint32:
        raise TypeError(
            f"In `{what}`, {name} is a handle outside its OffloadedState. With NNX, pass "
            "`optimizer.opt_state` itself, not `nnx.state(optimizer)`."
        )
    return name, StoredArray(tuple(np.shape(leaf)), dtype.name)


def _comparable(entry: _Entry | None) -> object:
    """A stored name may lack any attribute called `value`: see docs/formats.md."""
    return entry and ([key for key in entry[0].split("/") if key not in ("value", "")], entry[1])


def _described(entry: _Entry | None) -> str:
    return f"{entry[0]} as {entry[1].dtype}{list(entry[1].shape)}" if entry else "nothing more"


def _on_host(leaf: Shaped, own: StoredArray) -> np.ndarray:
    # JAX caches an array's host copy for as long as the array lives, so read a short-lived twin.
    if isinstance(leaf, jax.Array):
        leaf = jax.device_put(leaf, leaf.sharding)
    return np.asarray(leaf, own.dtype)
