"""Holds a case's kernels to the reference, and to the bits of the other kernels."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from jaxopt_kernels._check.cases import Case
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import Backend

Device: TypeAlias = Any  # JAX's class for it is opaque to a type checker.
Arrays: TypeAlias = dict[str, np.ndarray]  # By their paths among a step's results.

# XLA contracts products and sums, and the kernels do not, so the last places of a float32 differ.
_RELATIVE, _ABSOLUTE = 2e-5, 2e-6
# Now and then that tips the rounding to 16 bits, or to a code. A wrong kernel tips far more.
_MOST_TIPPED = 0.005
# So many steps on, a bias correction is exactly 1. Before that it holds a power, which XLA rounds
# differently on a GPU.
_LATE = 10**6


def mismatches(case: Case, device: Device) -> tuple[str | None, str | None]:
    """How the kernels differ from the reference, and from the other kernels; None where they don't.

    On a CPU the other kernels are those of its other instruction sets. On a GPU they are the CPU's.
    """
    cpu = jax.devices("cpu")[0]
    run = _runner(case, "native", device)
    got, unequal = run(), None
    if device == cpu:
        for name in native.cpu.supported_instruction_sets():
            with _instruction_set(name):
                unequal = unequal or _first_mismatch(got, run(), _bits_differ, f" from {name}")
    elif case.has_portable_bits:
        unequal = _first_mismatch(
            got, _runner(case, "native", cpu)(), _bits_differ, " from the CPU"
        )
    return _first_mismatch(got, _runner(case, "reference", device)(), _values_differ), unequal


def _runner(case: Case, backend: Backend, device: Device) -> Callable[[], Arrays]:
    """A function that takes two steps: the second starts from a state that is not all zeros."""
    tx = case.optimizer(backend)
    step = case.step(backend, tx)

    def run() -> Arrays:
        with jax.default_device(device):
            params = jax.tree.map(jnp.array, case.params())
            state = jax.tree.map_with_path(_made_late, tx.init(params))
            for seed in (1, 2):
                params, state, others = step(params, state, case.batch(seed))
            return _comparable(params, state if case.has_state_in_memory else None, others)

    return run


def _made_late(path: tuple[Any, ...], array: jax.Array) -> jax.Array:
    return array + _LATE if getattr(path[-1], "name", None) == "count" else array


def _comparable(params: Tree, state: State, others: Tree) -> Arrays:
    """A master's low bits mean nothing by themselves, so whole masters take their place."""
    if jax.tree.leaves(optax.tree.get(state, "remainders")):
        params = jk.master_params(state, params)
        state = optax.tree.set(state, remainders=None)
    named = jax.tree.leaves_with_path({"params": params, "state": state, "results": others})
    return {jax.tree_util.keystr(k, simple=True, separator="/"): np.asarray(x) for k, x in named}


@contextlib.contextmanager
def _instruction_set(name: str) -> Iterator[None]:
    before = native.cpu.active_instruction_set()
    native.cpu.select_instruction_set(name)
    try:
        yield
    finally:
        native.cpu.select_instruction_set(before)


def _first_mismatch(
    got: Arrays, want: Arrays, differ: Callable[..., np.ndarray], from_what: str = ""
) -> str | None:
    for name, expected in want.items():
        if (wrong := np.flatnonzero(differ(got[name], expected))).size:
            first = wrong[0]
            return (
                f"{name} differs{from_what} in {wrong.size:,} of {expected.size:,} elements; "
                f"element {first} is {got[name].flat[first]}, not {expected.flat[first]}"
            )
    return None


def _bits_differ(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    unsigned = f"uint{8 * want.itemsize}"
    return got.view(unsigned) != want.view(unsigned)


def _values_differ(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Where they are further apart than two correct computations can be."""
    is_float = jnp.issubdtype(want.dtype, jnp.floating)
    gap, size = abs(got.astype(np.float64) - want.astype(np.float64)), abs(want.astype(np.float64))
    differs = ~(gap <= _RELATIVE * size + _ABSOLUTE) if is_float else gap != 0
    if want.dtype == np.float32 or differs.mean() > _MOST_TIPPED:
        return differs
    # A rounding that was tipped in the first step moves the second step's result a little too.
    last_place = float(jnp.finfo(want.dtype).eps) if is_float else np.inf
    return ~(gap <= 2 * last_place * np.maximum(size, 1))
