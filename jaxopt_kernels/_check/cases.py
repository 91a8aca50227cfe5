"""Small steps that together run every kind of kernel, in every format."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._xla.operation import Backend

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
# The first has whole tiles, which have kernels of their own. The second has ragged ends.
_SHAPES = ((48, 256), (33, 131))
_TABLE_ROWS, _BAGS = 50, 60
_RATE = 0.05  # Large enough that a 16-bit weight shows the step.

# Each format's dtype of the parameters, and its keywords.
_FORMATS: dict[str, tuple[Any, dict[str, Any]]] = {
    "master weights": (jnp.bfloat16, {"master_weights": True}),
    "float16 master weights": (jnp.float16, {"master_weights": True}),
    "stochastic": (jnp.bfloat16, {"rounding": "stochastic"}),
    "float16 state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "float16"}),
    "8-bit state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int8"}),
    "4-bit state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int4"}),
}

Factory = Callable[..., optax.GradientTransformation]  # Takes the optimizers' keywords.


def _adamw(**keywords: Any) -> optax.GradientTransformation:
    return jk.adamw(_RATE, weight_decay=0.1, eps=1e-3, **keywords)


def _lion(**keywords: Any) -> optax.GradientTransformation:
    # This b1 multiplies exactly. With 0.9, rounding would decide the sign where two values cancel.
    return jk.lion(_RATE, b1=0.875, **keywords)


_DENSE_RULES: dict[str, Factory] = {
    "SGD": lambda **keywords: jk.sgd(_RATE, **keywords),
    "SGD with momentum": lambda **keywords: jk.sgd(_RATE, 0.9, nesterov=True, **keywords),
    "AdamW": _adamw,
    "Lion": _lion,
    "Adagrad": lambda **keywords: jk.adagrad(_RATE, **keywords),
    "RMSProp": lambda **keywords: jk.rmsprop(_RATE, eps=0.1, **keywords),
    "RMSProp with momentum": lambda **keywords: jk.rmsprop(
        _RATE, eps=0.1, momentum=0.8, **keywords
    ),
    "RMSProp, centered too": lambda **keywords: jk.rmsprop(
        _RATE, eps=0.1, centered=True, momentum=0.8, **keywords
    ),
    "FTRL": lambda **keywords: jk.ftrl(0.5, l2=0.05, **keywords),
}
_SPARSE_RULES: dict[str, Factory] = {
    "row-wise Adagrad": lambda **keywords: jk.rowwise_adagrad(_RATE, eps=0.1, **keywords),
    "sparse Adagrad": lambda **keywords: jk.sparse_adagrad(_RATE, eps=0.1, **keywords),
    "sparse Adam": lambda **keywords: jk.sparse_adam(_RATE, eps=0.1, **keywords),
    "sparse FTRL": lambda **keywords: jk.sparse_ftrl(0.5, l2=0.05, **keywords),
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    optimizer: Callable[[Backend], optax.GradientTransformation]
    dtypes: tuple[Any, ...] = _DTYPES
    is_sparse: bool = False
    logs_norms: bool = False
    # False if XLA computes a division or a matrix product for it, which a GPU rounds differently.
    has_portable_bits: bool = True
    needs_cpu: bool = False
    # If not, only the parameters are compared. Their second step still shows the state's values.
    has_state_in_memory: bool = True

    def params(self) -> list[np.ndarray]:
        shapes = [(_TABLE_ROWS, 64), (_TABLE_ROWS, 131)] if self.is_sparse else _SHAPES
        rng = np.random.default_rng(0)
        return [rng.normal(size=shape).astype(x) for x in self.dtypes for shape in shapes]

    def batch(self, seed: int) -> Tree:
        """Each leaf's gradient; or for tables, the ids, their weights, and their bags' gradients."""
        rng, params = np.random.default_rng(seed), self.params()
        if not self.is_sparse:
            return [rng.normal(size=x.shape).astype(x.dtype) for x in params]
        # One id is frequent enough to be summed in segments, and -1 is padding.
        shape = _BAGS, 12
        ids = np.where(rng.random(shape) < 0.5, 7, rng.integers(-1, _TABLE_ROWS - 9, shape))
        # Their products and sums are exact, so the order of the sums cannot matter.
        weights = rng.integers(1, 5, shape) / 4
        upstream = [(rng.integers(-4, 5, (_BAGS, x.shape[1])) / 16).astype(x.dtype) for x in params]
        return ids.astype(np.int32), weights.astype(np.float32), upstream

    def step(self, backend: Backend, tx: optax.GradientTransformation) -> Callable[..., Tree]:
        """It returns the new parameters, the new state, and anything else that kernels gave."""

        def step(params: Tree, state: State, batch: Tree) -> Tree:
            gradients, others = batch, list[jax.Array]()
            if self.is_sparse:
                others, gradients = _looked_up(backend, params, *batch)
            updates, state = tx.update(gradients, state, params)
            params = optax.apply_updates(params, updates)
            if self.logs_norms:
                others = [jk.global_norm(x, backend=backend) for x in (updates, params)]
            return params, state, others

        return jax.jit(step, donate_argnums=(0, 1))


def _looked_up(
    backend: Backend, tables: Tree, ids: jax.Array, weights: jax.Array, upstream: Tree
) -> tuple[Tree, Tree]:
    """The bags and the tables' gradients. Every second table gets bags of different lengths."""
    lengths = np.resize([0, 5, 12, 31], _BAGS)

    def bags(tables: Tree) -> Tree:
        return [
            jk.embedding_bag(table, ids.ravel(), lengths, backend=backend)
            if index % 2
            else jk.embedding_bag(table, ids, weights=weights, backend=backend)
            for index, table in enumerate(tables)
        ]

    sums, pullback = jax.vjp(bags, tables)
    return sums, pullback(upstream)[0]


def _scaled(factory: Factory, **keywords: Any) -> Callable[[Backend], optax.GradientTransformation]:
    return lambda backend: optax.chain(jk.scale(0.75), factory(backend=backend, **keywords))


def _clipped(clip: Factory, factory: Factory) -> Callable[[Backend], optax.GradientTransformation]:
    return lambda backend: optax.chain(clip(2.0, backend=backend), factory(backend=backend))


def all_cases(scratch: Path) -> Iterator[Case]:
    """`scratch` is an empty folder for a state on disk."""
    wide = (jnp.float32,)
    for name, factory in _DENSE_RULES.items():
        yield Case(name, _scaled(factory))
    for name, (dtype, keywords) in _FORMATS.items():
        for rule in ("AdamW", "Lion"):
            yield Case(f"{rule}, {name}", _scaled(_DENSE_RULES[rule], **keywords), (dtype,))
    for name, factory in _SPARSE_RULES.items():
        yield Case(name, _scaled(factory), is_sparse=True)
    dtype, keywords = _FORMATS["8-bit state"]
    tables = _scaled(_SPARSE_RULES["sparse Adam"], **keywords)
    yield Case("sparse Adam, 8-bit state", tables, (dtype,), is_sparse=True)

    inexact: dict[str, Any] = {"dtypes": wide, "has_portable_bits": False}
    by_norm = _clipped(jk.clip_by_global_norm, _adamw)
    yield Case("a clip, and logged norms", by_norm, logs_norms=True, **inexact)
    yield Case("a clip by shares", _clipped(jk.clip_by_shares, _adamw), **inexact)
    tables = _clipped(jk.clip_by_global_norm, _SPARSE_RULES["row-wise Adagrad"])
    yield Case("a clip of tables", tables, is_sparse=True, **inexact)
    yield Case(
        "MultiSteps, bfloat16 total",
        lambda backend: jk.MultiSteps(
            _adamw(backend=backend),
            2,
            accumulator_dtype="bfloat16",
            rounding="stochastic",
            backend=backend,
        ),
        **inexact,
    )
    yield Case("Muon", lambda backend: jk.muon(0.01, backend=backend), **inexact)
    yield Case(
        "fuse of LAMB",
        lambda backend: jk.fuse(optax.lamb(_RATE, eps=1e-3), backend=backend),
        needs_cpu=True,
        **inexact,
    )
    yield Case("AdamW, state in host memory", _offloaded(None), wide)
    yield Case("AdamW, state on disk", _offloaded(scratch), wide, has_state_in_memory=False)


def _offloaded(folder: Path | None) -> Callable[[Backend], optax.GradientTransformation]:
    def optimizer(backend: Backend) -> optax.GradientTransformation:
        tx = _adamw(backend=backend)
        return tx if backend == "reference" else jk.offload(tx, folder, memory_budget=2**19)

    return optimizer
