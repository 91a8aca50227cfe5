"""The scalars of a step, as a matrix with a row for each distinct kind of leaf."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense import kernels, taping
from jaxopt_kernels._optimizer.definition import StepInfo
from jaxopt_kernels._optimizer.request import Leaf, Request
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference import blocks
from jaxopt_kernels.reference.rules import RuleClass, Scalar
from jaxopt_kernels.reference.tape import Taped

_RESOLUTIONS = {"int8": 2.0**-4, "uint8": 2.0**-4, "bfloat16": 2.0**-7, "float16": 2.0**-10}
_RESOLUTIONS |= dict.fromkeys(map(str, blocks.PACKED), 1.0)


class Scalars:
    """Builds the matrix of scalars.

    Leaves with equal scalars share a row, so most steps have only one or two rows.
    """

    def __init__(self, request: Request, factors: Sequence[Scalar]) -> None:
        definition, leaves = request.definition, request.leaves.values()
        self.tapes = [leaf.tape for leaf in leaves]
        self.no_kernel: str | None = None  # Why the rule has neither a kernel nor a tape.
        self._rule_tape: taping.RuleTape | None = None
        if request.info is None:
            numbers = itertools.zip_longest(*(leaf.numbers for leaf in leaves), fillvalue=0.0)
            self.rule: RuleClass = Taped
            self._columns = self._distinct(list(zip(factors, *numbers, strict=True)))
        else:
            factor, ratio, decayed, resolution = self._distinct(
                [
                    (factor, leaf.lr_ratio, float(leaf.decayed), _resolution(leaf))
                    for factor, leaf in zip(factors, leaves, strict=True)
                ]
            )
            rate, decay, number, _ = request.info
            rule = definition.rule(StepInfo(rate * ratio, decay * decayed, number, resolution))
            self.rule, self._columns = type(rule), (factor, *rule)
            if definition.options.backend != "reference":
                self._find_kernel(len(definition.slots))
        self._matrices: dict[np.dtype, jax.Array] = {}

    def _distinct(self, leaf_rows: Sequence[tuple[Scalar, ...]]) -> tuple[Scalar, ...]:
        """Merges the leaves' equal rows, and returns the columns of the distinct ones.

        It also sets `self.rows`, which says which of the distinct rows each leaf uses.
        """
        distinct = {key_of(row): row for row in leaf_rows or [(1.0, 1.0, 0.0, 0.0)]}
        numbers = {key: number for number, key in enumerate(distinct)}
        self.rows, self._count = [numbers[key_of(row)] for row in leaf_rows], len(distinct)
        return tuple(map(_column, zip(*distinct.values(), strict=True)))

    def _find_kernel(self, slots: int) -> None:
        if kernels.is_compiled(self.rule, slots):
            return
        if isinstance(found := taping.of_rule(self.rule, slots), str):
            self.no_kernel = (
                f"the rule {self.rule.__name__} has no kernel, and no tape since it {found}; add a "
                'kernel with `jk.extend.register_kernel`, or pass backend="reference"'
            )
        else:
            self._rule_tape, self.tapes = found, [found.recording.tape] * len(self.tapes)

    def matrix(self, dtype: np.dtype) -> jax.Array:
        if dtype not in self._matrices:
            values = _matrix(self._columns, self._count, dtype)
            if self._rule_tape and dtype == jnp.float32:
                values = jnp.hstack([values, jax.vmap(self._rule_tape.numbers)(values[:, 1:])])
            self._matrices[dtype] = values
        return self._matrices[dtype]


def _resolution(leaf: Leaf) -> float:
    return max((_RESOLUTIONS.get(array.dtype.name, 0.0) for array in leaf.state), default=0.0)


def key_of(numbers: Iterable[Scalar]) -> Hashable:
    """A key under which equal sequences of numbers match.

    Two tracers match only if they are the same object, and -0.0 does not match 0.0.
    """
    return tuple(x.hex() if isinstance(x, float) else id(x) for x in numbers)


def _column(values: tuple[Scalar, ...]) -> Scalar:
    """The one scalar that all rows share, or else a vector."""
    if all(isinstance(x, float) for x in values):
        return values[0] if len(set(map(float.hex, values))) == 1 else np.array(values)
    return values[0] if all(x is values[0] for x in values) else shards.stacked(values)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _matrix(columns: tuple[Scalar, ...], rows: int, dtype: np.dtype) -> jax.Array:
    return shards.stacked(
        [jnp.broadcast_to(jnp.astype(x, dtype), (rows,)) for x in columns], axis=1
    )
