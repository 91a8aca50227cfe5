"""Chooses the cheapest form of the Newton-Schulz iteration that is accurate enough for a matrix."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference import newton_schulz
from jaxopt_kernels.reference.newton_schulz import Products, Run
from jaxopt_kernels.reference.rules import Scalar

_FLOAT32_BITS, _FLOAT16_BITS, _BFLOAT16_BITS = 23, 10, 7  # Of the mantissa.

# With fewer rows, joining the strips of a product costs as much as they save. Small products are
# also hard to share among threads, so the limit is doubled off a mesh, where one device has all of
# a CPU's cores.
_FEWEST_ROWS_FOR_STRIPS = 256
# With fewer rows, the errors of bfloat16 do not average out enough for the Gram form.
_FEWEST_ROWS_FOR_BFLOAT16_CHUNKS = 128


Scaling = Literal["none", "width", "rms"]  # How an update is scaled by its matrix's shape.

# A larger stack is iterated in parts, since the iteration needs several copies of its input.
_MOST_ELEMENTS_AT_ONCE = 2**24


def cost(rows: int, columns: int) -> int:
    """The multiplications of five steps on one wide matrix, in the cheaper form."""
    return rows**2 * min(5 * rows + 10 * columns, 14 * rows + 4 * columns)


class Settings(NamedTuple):
    """The arguments of Muon that are known while tracing."""

    nesterov: bool
    adaptive: bool
    scaling: Scaling
    steps: int | None  # None if their number is traced.
    preconditioning: str
    has_margin: bool  # See `coefficients.have_margin`.
    precision: str | None  # The `jax.default_matmul_precision` around `update`.
    platform: str | None = None  # Until it is known, the form is one that is safe on any.
    on_mesh: bool = False

    def products(self, rows: int, dtype: np.dtype) -> Products:
        fewest = _FEWEST_ROWS_FOR_STRIPS * (1 if self.on_mesh else 2)
        in_strips = self.platform == "cpu" and isinstance(rows, int) and rows >= fewest
        has_few_bits = self._bits(dtype) < _FLOAT32_BITS
        return Products(dtype, self.precision or "default", has_few_bits, in_strips)

    def _bits(self, dtype: np.dtype) -> int:
        """How many bits of each factor's mantissa reach a product."""
        if dtype.itemsize == 2:
            return (
                _FLOAT16_BITS if dtype == jnp.float16 and self.platform != "tpu" else _BFLOAT16_BITS
            )
        is_reduced = self.precision in (None, "default", "high", "bfloat16", "tensorfloat32")
        if self.precision in ("highest", "float32") or (is_reduced and self.platform == "cpu"):
            return _FLOAT32_BITS
        # By default a GPU rounds float32 factors to TensorFloat-32, and a TPU to bfloat16.
        return _FLOAT16_BITS if is_reduced and self.platform == "cuda" else _BFLOAT16_BITS

    def runs(self, rows: int, columns: int, dtype: np.dtype, steps: Scalar) -> tuple[Run, ...]:
        """Plans the iteration as runs of chunks, where a chunk is one or more merged steps.

        If the Gram form is cheaper, the chunks are as long as the products' precision allows.
        """
        least = min if isinstance(steps, int) else jnp.minimum
        first, bits = least(steps, 1), self._bits(dtype)
        # Joining two chunks saves two products with X, and takes three square ones more.
        share = 0.75 if self.products(rows, dtype).in_strips else 1.0
        is_known = isinstance(rows * columns, int)  # An exported shape may be symbolic.
        is_cheaper = is_known and (1 + share) * columns > 3 * share * rows
        if is_cheaper and bits == _FLOAT32_BITS and isinstance(steps, int):
            threes, rest = divmod(max(steps - 2, 0), 3)
            return Run(min(steps, 2), first), Run(3, threes), Run(rest, min(rest, 1))
        if is_cheaper and bits >= _FLOAT16_BITS:
            pairs, rest = divmod(steps - first, 2)
            return Run(1, first), Run(2, pairs), Run(1, rest)
        is_large = is_known and rows >= _FEWEST_ROWS_FOR_BFLOAT16_CHUNKS
        if is_cheaper and is_large and isinstance(steps, int) and steps > 2:
            # No step follows the last pair, so its errors cannot grow.
            start = 2 if self.has_margin and steps > 3 else 1
            return Run(start, 1), Run(1, steps - start - 2), Run(2, 1)
        if self.preconditioning in newton_schulz.IN_FIRST_STEP:
            return Run(1, first), Run(1, steps - first)
        return (Run(1, steps),)


# A model has few shapes of stack, so most of these traces are found in the cache.
@functools.partial(jax.jit, static_argnums=(0, 1))
def orthogonalized(
    settings: Settings,
    dtype: np.dtype,
    stack: jax.Array,
    coefficients: jax.Array,
    eps: jax.Array,
    traced_steps: jax.Array | None,
) -> jax.Array:
    """Orthogonalises each matrix of the stack. The products' factors are cast to `dtype`."""
    rows, columns = stack.shape[-2:]
    steps = settings.steps if traced_steps is None else jnp.maximum(traced_steps, 0)
    iterated = functools.partial(
        newton_schulz.orthogonalized,
        coefficients=coefficients.astype(eps.dtype),
        eps=eps,
        preconditioning=settings.preconditioning,
        runs=settings.runs(rows, columns, dtype, steps),
        products=settings.products(rows, dtype),
    )
    if not isinstance(stack.size, int) or stack.size <= _MOST_ELEMENTS_AT_ONCE or len(stack) == 1:
        return iterated(stack)
    most = max(_MOST_ELEMENTS_AT_ONCE // (rows * columns), 1)
    count = next(count for count in range(most, 0, -1) if len(stack) % count == 0)

    def in_place(index: Scalar, parts: jax.Array) -> jax.Array:
        return parts.at[index].set(iterated(parts[index]))

    parts = stack.reshape(-1, count, rows, columns)
    return jax.lax.fori_loop(0, len(parts), in_place, parts).reshape(stack.shape)
