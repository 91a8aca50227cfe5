"""The norm of a tree of gradients, from their notes where they have any."""

import collections
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.trees import Leaves, present
from jaxopt_kernels._dense.global_norm import GlobalNorm, across_shards
from jaxopt_kernels._tables.sorted_rows import Float16Overflow, SparseNorm, sort
from jaxopt_kernels._xla import guards, notes, primitive, shards
from jaxopt_kernels._xla.operation import KERNEL_DTYPES, Backend, require_reference

AxisName = Hashable | tuple[Hashable, ...] | None


def global_norm(gradients: Leaves, backend: Backend, axis_name: AxisName) -> jax.Array:
    """The norm, which is finite exactly if every element is. XLA merges two equal calls."""
    arrays = {index: array for index, array in gradients.arrays().items() if array.size != 0}
    if not arrays:
        return jnp.zeros((), jnp.float32)
    for index, array in arrays.items():
        if array.dtype not in KERNEL_DTYPES:
            require_reference(
                backend, f"{gradients.name(index)} is {array.dtype}, which has no kernel"
            )
            backend = "reference"

    arrays = _with_known_norms(arrays)
    products = list(map(notes.as_product, arrays.values()))
    # A table counts by the norm of its merged rows, as if that were a leaf of one element.
    values = [_sparse_norm(note.values, backend) for note in products]
    factor = products[0].factor
    if any(note.factor is not factor for note in products):
        factor = 1.0
        values = [
            array if value is note.values else value * note.factor
            for array, note, value in zip(arrays.values(), products, values, strict=True)
        ]
    guard = guards.current()
    idle = present([guard.idle] if guard else [])

    def norm_of(leaves: list[jax.Array]) -> jax.Array:
        return primitive.run(GlobalNorm(backend), *shards.vary_alike([*idle, *leaves]))[0]

    if axis_name is None:
        return abs(factor) * norm_of(values)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    # Under `vmap`, or with `check_vma=False`, types do not say along which axes a leaf varies. It is
    # then taken to vary along all of them.
    untracked = {name for name in names if not shards.varying_axes(jax.lax.axis_index(name))}
    axes = [{*shards.varying_axes(x), *untracked}.intersection(names) for x in values]
    return abs(factor) * across_shards(norm_of, values, axes, names)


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
    finite = jnp.isfinite(global_norm(gradients, backend, axis_name))
    overflows: list[jax.Array] = []
    for gradient in gradients.arrays().values():
        product = notes.as_product(gradient)
        note = notes.read(product.values, notes.Sparse)
        if gradient.dtype == jnp.float16 and note and note.values.dtype in KERNEL_DTYPES:
            rows = present(sort(note.bags, len(gradient), backend))
            operands = [
                jnp.float32(product.factor),
                _sparse_norm(product.values, backend),
                note.values,
                *rows,
            ]
            operation = Float16Overflow("reference", len(gradient))
            overflows += primitive.run(operation, *shards.vary_alike(operands))
    if not overflows:
        return finite
    return finite & jnp.isfinite(global_norm(Leaves(overflows, "gradients"), backend, axis_name))


def _sparse_norm(gradient: jax.Array, backend: Backend) -> jax.Array:
    """The norm of a sparse gradient, or any other gradient itself."""
    note = notes.read(gradient, notes.Sparse)
    if note is None or note.values.dtype not in KERNEL_DTYPES:
        return gradient
    rows = present(sort(note.bags, len(gradient), backend))
    operation = SparseNorm(backend, len(gradient))
    return primitive.run(operation, *shards.vary_alike([note.values, *rows]))[0]
