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
    factor, values = products[0].factor, [product.values for product in products]
    if any(product.factor is not factor for product in products):
        factor, values = 1.0, [*dense, *(product.values * product.factor for product in norms)]
    guard = guards.current()
    idle = present([guard.idle] if guard else [])

    def norm_of(leaves: list[jax.Array]) -> jax.Array:
        return primitive.run(GlobalNorm(backend), *shards.varied_alike([*idle, *leaves]))[0]

    return abs(factor) * _over(axis_name, norm_of, values)


def leaf_norms(gradients: Leaves, backend: Backend, axis_name: AxisName) -> dict[int, jax.Array]:
    """Each leaf's norm, by the leaf's index. Leaves that are None or empty are left out.

    No leaf's norm has to wait for a gradient that the backward pass makes much later.
    """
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
    """The norm of the values over all devices along the axes `axis_name`.

    `norm_of` gives the norm of a list of values on this device.
    """
    if axis_name is None:
        return norm_of(values)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    # Under `vmap`, or with `check_vma=False`, types do not say along which axes a leaf varies. It
    # is then taken to vary along all of them.
    untracked = {name for name in names if not shards.varying_axes(jax.lax.axis_index(name))}
    axes = [{*shards.varying_axes(x), *untracked}.intersection(names) for x in values]
    return across_shards(norm_of, values, axes, names)


def _with_known_norms(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
    """Replaces the arrays whose norms a step has already measured by those norms.

    All the arrays of one step become one vector of norms, under the index of the first of them. The
    global norm stays the same, and the arrays need not be read.
    """
    others, measured = {}, collections.defaultdict(list)
    for index, array in arrays.items():
        if note := notes.read(array, notes.Measured):
            measured[id(note.norms)].append((index, note))
        else:
            others[index] = array
    for of_one_step in measured.values():
        first, note = of_one_step[0]
        others[first] = note.norms[np.array([note.place for _, note in of_one_step])]
    return others


def all_finite(gradients: Leaves, backend: Backend, axis_name: AxisName) -> jax.Array:
    """Whether the gradients are finite, both as their notes describe them and as actual arrays.

    The two can differ for a sparse float16 gradient: its noted rows may be finite, while their sum
    in the float16 array overflows.
    """
    norm = global_norm(gradients, backend, axis_name)
    narrow = {i: array for i, array in gradients.arrays().items() if array.dtype == jnp.float16}
    pairs = [(jnp.float32(factor), table) for factor, table in _sorted(narrow, backend).values()]
    if not pairs:
        return jnp.isfinite(norm)
    overflow = Leaves(
        Float16Overflow.run("reference", shards.varied_alike((norm, pairs))), "gradients"
    )
    return jnp.isfinite(norm) & jnp.isfinite(global_norm(overflow, backend, axis_name))


def _sorted(arrays: dict[int, jax.Array], backend: Backend) -> dict[int, tuple[Scalar, Gradient]]:
    """The gradients that are sparse, by their index, each as its factor and its sorted rows."""
    found = {}
    for index, array in arrays.items() if native.takes_shortcuts(backend) else ():
        product = notes.as_product(array, backend)
        note = notes.read(product.values, notes.Sparse)
        if note and note.values.dtype in KERNEL_DTYPES:
            found[index] = product.factor, note
    entries = sort([note for _, note in found.values()], backend)
    return {
        index: (factor, shards.varied_alike(Gradient(arrays[index].shape, note.values, rows)))
        for (index, (factor, note)), rows in zip(found.items(), entries, strict=True)
    }


def _sparse_norms(
    tables: Iterable[tuple[Scalar, Gradient]], backend: Backend
) -> list[notes.Product]:
    """One norm for each group of tables that share a factor and are spread alike over devices."""
    kinds: dict[Hashable, tuple[Scalar, list[Gradient]]] = {}
    for factor, gradient in tables:
        kind = id(factor), shards.varying_axes(gradient.values), shards.axes_of(gradient.values)
        kinds.setdefault(kind, (factor, []))[1].append(gradient)
    return [
        notes.Product(SparseNorm.run(backend, gradients)[0], factor)
        for factor, gradients in kinds.values()
    ]
