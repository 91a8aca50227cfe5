"""The norm of a tree of gradients, from their notes where they have any."""

import collections
from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.trees import Leaves, present
from jaxopt_kernels._dense.global_norm import GlobalNorm, across_shards
from jaxopt_kernels._dense.leaf_norms import LeafNorms
from jaxopt_kernels._tables.sorted_rows import sort
from jaxopt_kernels._tables.sparse_norm import Float16Overflow, SparseNorm
from jaxopt_kernels._xla import guards, native, notes, primitive, shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels.reference.features import Gradient
from jaxopt_kernels.reference.rules import Scalar

AxisName = Hashable | tuple[Hashable, ...] | None


def global_norm(gradients: Leaves, backend: Backend, axis_name: AxisName) -> jax.Array:
    """The norm, which is finite exactly if every element is. XLA merges two equal calls."""
    arrays = {index: array for index, array in gradients.arrays().items() if array.size != 0}
    if not arrays:
        return jnp.zeros((), jnp.float32)
    backend = _backend_for(gradients, arrays, backend)
    arrays = _with_known_norms(arrays)
    tables = _sorted(arrays, backend)
    dense = [array for index, array in arrays.items() if index not in tables]
    # Tables count by the norm of their merged rows, as if that were a leaf of one element.
    norms = _sparse_norms(tables.values(), backend)
    products = [*(notes.as_product(x, backend) for x in dense), *norms]
    factor, values = products[0].factor, [own.values for own in products]
    if any(own.factor is not factor for own in products):
        factor, values = 1.0, [*dense, *(own.values * own.factor for own in norms)]
    guard = guards.current()
    idle = present([guard.idle] if guard else [])

    def norm_of(leaves: list[jax.Array]) -> jax.Array:
        return primitive.run(GlobalNorm(backend), *shards.varied_alike([*idle, *leaves]))[0]

    return abs(factor) * _over(axis_name, norm_of, values)


def leaf_norms(gradients: Leaves, backend: Backend, axis_name: AxisName) -> dict[int, jax.Array]:
    """By each leaf's index, unless it is None or empty. None waits for a much later gradient."""
    arrays = {index: array for index, array in gradients.arrays().items() if array.size != 0}
    backend, guard = _backend_for(gradients, arrays, backend), guards.current()
    idle = guard.idle if guard and guard.idle is not None else jnp.array(False)
    tables = _sorted(arrays, backend)
    norms = {i: _sparse_norms([table], backend)[0] for i, table in tables.items()}
    kinds = collections.defaultdict[Hashable, dict[int, notes.Product]](dict)
    for index in sorted(arrays.keys() - tables.keys()):
        product = notes.as_product(arrays[index], backend)
        kinds[shards.varying_axes(product.values)][index] = product
    for products in kinds.values():
        operands = shards.varied_alike([idle, *(x.values for x in products.values())])
        found = primitive.run(LeafNorms(backend), *operands)
        norms |= {
            i: notes.Product(x, products[i].factor) for i, x in zip(products, found, strict=True)
        }

    def whole(part: notes.Product) -> jax.Array:
        norm = part.values
        if axis_name is not None:
            norm = _over(axis_name, lambda norms: norms[0], [norm])
        return (
            norm if isinstance(part.factor, float) and part.factor == 1 else abs(part.factor) * norm
        )

    return {index: whole(norms[index]) for index in arrays}


def _backend_for(gradients: Leaves, arrays: dict[int, jax.Array], backend: Backend) -> Backend:
    for index, array in arrays.items():
        if array.dtype not in KERNEL_DTYPES:
            require_reference(
                backend, f"{gradients.name(index)} is {array.dtype}, which has no kernel"
            )
            return "reference"
    return backend


def _over(
    axis_name: AxisName, norm_of: Callable[[list[jax.Array]], jax.Array], values: list[jax.Array]
) -> jax.Array:
    """The norm of the values on all devices along those axes, from `norm_of` some on this one."""
    if axis_name is None:
        return norm_of(values)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    # Under `vmap`, or with `check_vma=False`, types do not say along which axes a leaf varies. It is
    # then taken to vary along all of them.
    untracked = {name for name in names if not shards.varying_axes(jax.lax.axis_index(name))}
    axes = [{*shards.varying_axes(x), *untracked}.intersection(names) for x in values]
    return across_shards(norm_of, values, axes, names)


def _with_known_norms(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
    """Those that a step has measured give way to one vector of their norms for each such step."""
    others, measured = {}, collections.defaultdict(list)
    for index, array in arrays.items():
        if note := notes.read(array, notes.Measured):
            measured[id(note.norms)].append((index, note))
        else:
            others[index] = array
    for own in measured.values():
        first, note = own[0]
        others[first] = note.norms[np.array([note.place for _, note in own])]
    return others


def all_finite(gradients: Leaves, backend: Backend, axis_name: AxisName) -> jax.Array:
    """Whether they are finite both as their notes give them, and as the arrays that they are."""
    norm = global_norm(gradients, backend, axis_name)
    narrow = {i: own for i, own in gradients.arrays().items() if own.dtype == jnp.float16}
    pairs = [(jnp.float32(factor), own) for factor, own in _sorted(narrow, backend).values()]
    if not pairs:
        return jnp.isfinite(norm)
    overflow = Leaves(
        Float16Overflow.run("reference", shards.varied_alike((norm, pairs))), "gradients"
    )
    return jnp.isfinite(norm) & jnp.isfinite(global_norm(overflow, backend, axis_name))


def _sorted(arrays: dict[int, jax.Array], backend: Backend) -> dict[int, tuple[Scalar, Gradient]]:
    """Those that are sparse, each with its factor."""
    found = {}
    for index, array in arrays.items() if native.takes_shortcuts(backend) else ():
        product = notes.as_product(array, backend)
        note = notes.read(product.values, notes.Sparse)
        if note and note.values.dtype in KERNEL_DTYPES:
            found[index] = product.factor, note
    entries = sort([note for _, note in found.values()], backend)
    return {
        index: (factor, shards.varied_alike(Gradient(arrays[index].shape, note.values, own)))
        for (index, (factor, note)), own in zip(found.items(), entries, strict=True)
    }


def _sparse_norms(
    tables: Iterable[tuple[Scalar, Gradient]], backend: Backend
) -> list[notes.Product]:
    """One for all that have the same factor, and are spread over the devices alike."""
    kinds: dict[Hashable, tuple[Scalar, list[Gradient]]] = {}
    for factor, own in tables:
        kind = id(factor), shards.varying_axes(own.values), shards.axes_of(own.values)
        kinds.setdefault(kind, (factor, []))[1].append(own)
    return [
        notes.Product(SparseNorm.run(backend, own)[0], factor) for factor, own in kinds.values()
    ]
