"""Matrices with chosen singular values, and how far one result is from another."""

import jax
import numpy as np
from helpers import wide


def matrices(rows, columns):
    """By name, in float32. They go from the best conditioned to the worst."""
    rng, size = np.random.default_rng(0), min(rows, columns)
    left, right = (np.linalg.qr(rng.normal(size=(n, size)))[0] for n in (rows, columns))
    ranks = np.arange(1.0, size + 1)
    spectra = {
        "slow decay": ranks**-0.5,
        "fast decay": ranks**-1.5,
        "six decades": 10 ** (-6 * ranks / size),
        "rank 4": 1.0 * (ranks <= 4),
        "rank 1": 1.0 * (ranks == 1),
    }
    noise = rng.normal(size=(rows, columns))
    found = {"normal": noise} | {name: left * x @ right.T for name, x in spectra.items()}
    found |= {"uneven rows": noise * np.arange(1.0, rows + 1)[:, None] ** -1.5}
    found |= {"offset": 1 + noise / 50}
    return {name: x.astype(np.float32) for name, x in found.items()}


def distance(got, want):
    """In relative norm. Between zeros it is 0."""
    return np.linalg.norm(wide(got) - wide(want)) / max(np.linalg.norm(wide(want)), 1e-300)


def assert_near(got, want, tolerance=1e-3):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        assert distance(a, b) <= tolerance, path


def moves(params, start):
    return jax.tree.map(lambda new, old: wide(new) - wide(old), params, start)
