"""Checkpoints that include offloaded state. Any other checkpoint would save only its handle."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.trees import leaf_name, leaves_with_path
from jaxopt_kernels._common.types import Shaped, Tree
from jaxopt_kernels._offload import archive, leaf_types, parts
from jaxopt_kernels._offload.opened import Filed, Files, Opened, Shard, is_offloaded
from jaxopt_kernels._offload.place import Exchange, Location, StoredArray, bytes_of
from jaxopt_kernels._offload.processes import Processes
from jaxopt_kernels._offload.split import split_in


def save_offloaded(path: str | os.PathLike[str], state: Tree) -> None:
    """Writes a tree of arrays to one file, with any offloaded state in place of its handle.

    If a state is on the disks of a mesh, or the arrays are on several processes, the file only
    lists them, and their shards go into the folder `path + ".parts"`. Every process must then call
    this, with one path that they all share.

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
    path, processes = check.path("path", path), Processes.sharing(state)
    if processes.count > 1 and not processes.agree_on(_counts_in(state)):
        raise ValueError(
            f"The processes' states have different step counts, so nothing was saved to {path}."
        )
    if processes.count > 1 or _has_files_on_a_mesh(state):
        parts.save(path, processes, functools.partial(_pieces, state, processes))
        return
    opened = Opened(state, "state")
    index, leaves = _encoded(opened.tree, "state")
    with archive.writing(path, index) as file:
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                file.write(number, bytes_of(_on_host(leaf, index[number].array)))
        for files in opened.files:
            files.place.read(files.handle, _exchange(files, leaves, file.write))
    parts.remove_unused(path)


def restore_offloaded(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Reads what `save_offloaded` wrote, and keeps each array where `like` keeps it.

    So this also converts between memory and disk, and between meshes. If it fails, the state of
    `like` is still whole. If `like` is on several processes, every process must call this.

    Args:
        path: The file.
        like: The same tree from `tx.init`, in memory or offloaded, with any directory and budget.

    >>> tx, params = jk.offload(jk.adam(0.1), "scratch"), jnp.ones(2)
    >>> jk.save_offloaded("state.jk", jk.adam(0.1).init(params))
    >>> type(jk.restore_offloaded("state.jk", tx.init(params))).__name__
    'OffloadedState'
    """
    path, processes = check.path("path", path), Processes.sharing(like)
    with processes.together(f"restore {path}"), contextlib.ExitStack() as stack:
        opened, file = Opened(like, "like"), stack.enter_context(archive.reading(path))
        source, (leaves, structure) = parts.Source(file, path, stack), jax.tree.flatten(opened.tree)
        for ours, theirs in itertools.zip_longest(_encoded(opened.tree, "like")[0], source.index):
            if not (ours and theirs and leaf_types.fits(theirs, ours)):
                raise ValueError(
                    f"{path} is of another optimizer or model: it has {_described(theirs)} where "
                    f"`like` has {_described(ours)}."
                )
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, Filed):
                leaves[number] = _restored(source, number, leaf)

        def write(files: Files, _: Tree) -> list[np.ndarray]:
            if file.version == archive.WHOLE and not files.place.split:  # In one read.
                return [files.place.write(files.handle, _exchange(files, leaves, file.read))]
            return [_written(source, files, leaves, shard) for shard in files.shards]

        return opened.closed(jax.tree.unflatten(structure, leaves), write)


def _counts_in(tree: Tree) -> bytes:
    """This process's copies of the integers that a mesh replicates."""
    scalars = (x for x in jax.tree.leaves(tree) if _spread(x) and x.ndim == 0)
    counts = (x for x in scalars if jax.dtypes.issubdtype(x.dtype, np.integer))
    return b"".join(np.asarray(x.addressable_data(0)).tobytes() for x in counts)


def _has_files_on_a_mesh(tree: Tree) -> bool:
    nodes = filter(is_offloaded, jax.tree.leaves(tree, is_offloaded))
    return any(split_in(node.handle) for node in nodes)


def _pieces(state: Tree, processes: Processes) -> tuple[archive.Index, parts.Contents]:
    """Returns the index of the whole arrays, and the pieces that this process writes.

    Each distinct shard is written once. The first process writes the arrays that are on no mesh.
    """
    opened = Opened(state, "state")
    index, leaves = _encoded(opened.tree, "state")
    pieces, arrays = list[archive.Entry](), {}
    places = collections.defaultdict[tuple[Files, object], dict[Location, int]](dict)
    for number, leaf in enumerate(leaves):
        whole = index[number].array
        sharding = leaf.files.sharding_of(leaf) if isinstance(leaf, Filed) else _spread(leaf)
        boxes = {tuple(map(range, whole.shape)): None} if processes.index == 0 else {}
        if sharding:
            found = sharding.devices_indices_map(whole.shape).items()
            boxes = {parts.box_of(at, whole.shape): device for device, at in found}
            boxes = {box: x for box, x in boxes.items() if x in sharding.addressable_devices}
        for box, device in boxes.items() if whole.nbytes else ():
            if isinstance(leaf, Filed):
                places[leaf.files, device][leaf.location] = len(pieces)  # type: ignore[index]
            else:
                arrays[len(pieces)] = leaf if device is None else _shard_on(device, leaf)
            pieces.append(parts.piece(number, whole.dtype, box))

    def write(file: archive.Archive) -> None:
        for place, array in arrays.items():
            file.write(place, bytes_of(_on_host(array, pieces[place].array)))
        for files in opened.files:
            for handle, device in files.shards:
                if wanted := places.get((files, device)):
                    files.place.read(handle, functools.partial(_write_if_wanted, file, wanted))

    return index, (pieces, write)


def _write_if_wanted(
    file: archive.Archive, places: Mapping[Location, int], location: Location, run: memoryview
) -> None:
    if location in places:
        file.write(places[location], run)


def _spread(leaf: Shaped) -> jax.sharding.Sharding | None:
    """The leaf's sharding, if it is on several devices."""
    sharding = getattr(leaf, "sharding", None)
    return sharding if sharding is not None and sharding.num_devices > 1 else None


def _shard_on(device: object, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


def _restored(source: parts.Source, number: int, like: Shaped) -> Shaped:
    entry = source.index[number]
    shape = entry.array.shape
    if entry.type is None and (sharding := _spread(like)):  # Each process reads only its shards.
        return jax.make_array_from_callback(
            shape, sharding, lambda at: source.read(number, parts.box_of(at, shape))
        )
    return leaf_types.decoded(source.read(number, tuple(map(range, shape))), entry, like)


def _written(source: parts.Source, files: Files, leaves: list[Shaped], shard: Shard) -> np.ndarray:
    """Writes one device's shards of the checkpoint into its files, and returns the new handle."""
    readers = {}
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, Filed) and leaf.files is files and leaf.location:
            box = tuple(map(range, leaf.shape))
            if sharding := files.sharding_of(leaf):
                box = parts.box_of(
                    sharding.devices_indices_map(leaf.shape)[shard.device], leaf.shape
                )
            readers[leaf.location] = source.reader(number, box, files.place.piece_bytes // 4)
    return files.place.write(shard.handle, lambda location, run: readers[location](run))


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


def _on_host(leaf: Shaped, stored: StoredArray) -> np.ndarray:
    # JAX caches an array's host copy for as long as the array lives, so read a short-lived twin.
    if isinstance(leaf, jax.Array):
        leaf = jax.device_put(leaf, leaf.sharding)
    return np.asarray(leaf, stored.dtype)
