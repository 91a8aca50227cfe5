"""Meshes of CPU devices, and what a compiled program sends between them."""

import math

import jax
from jax.sharding import AxisType

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


def mesh_of(shape=(4,), kind=AxisType.Explicit):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape), devices=devices)


def placed(values, mesh, specs):
    """`specs` is a prefix of the tree."""
    return jax.device_put(values, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def assert_same_sharding(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.ndim == 0 or a.sharding.is_equivalent_to(b.sharding, a.ndim)
