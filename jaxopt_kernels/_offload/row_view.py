"""Views a leaf, or a device's shard of it, as rows that can be stepped a few at a time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._dense.step import LeafPlan
from jaxopt_kernels._xla import shards
from jaxopt_kernels.reference.blocks import BLOCK
from jaxopt_kernels.reference.rules import Scalar


class RowView(NamedTuple):
    """A leaf or a shard as a matrix, with the position of each row in the whole leaf.

    The noise of stochastic rounding depends on an element's position in the whole leaf, so a step
    of a few rows must know where they lie.
    """

    rows: int
    width: int
    whole_width: int  # From the start of one row to that of the next, in the whole leaf.
    # The further gaps between a shard's rows. A pair `(rows, gap)` means that after every `rows`
    # rows, `gap` more elements of the whole leaf are skipped.
    jumps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, leaf: LeafPlan, shape: tuple[int, ...]) -> "RowView":
        whole, size = leaf.whole_shape or shape, math.prod(shape)
        cuts = shards.cuts(shape, whole)
        if cuts and shape[-1] != whole[-1]:
            width, whole_width, cuts = shape[-1], whole[-1], cuts[1:]
        else:  # Any width will do that splits no block of scaled state.
            is_ragged = leaf.storage.scaled and shape[-1] % BLOCK
            run = cuts[0][0] if cuts else size
            width = whole_width = shape[-1] if is_ragged else math.gcd(run, BLOCK)
        return cls(size // width, width, whole_width, tuple((run // width, x) for run, x in cuts))

    @property
    def evenly_spaced(self) -> int:
        """The number of consecutive rows between two jumps. A piece never crosses a jump."""
        return self.jumps[0][0] if self.jumps else self.rows

    def place_of(self, row: Scalar) -> jax.Array:
        """The position of the row's start in the whole leaf, from the shard's start, mod 2^32."""
        row = jnp.uint32(row)
        steps = ((1, self.whole_width), *self.jumps)
        return sum((row // rows * np.uint32(gap % 2**32) for rows, gap in steps), jnp.uint32(0))
