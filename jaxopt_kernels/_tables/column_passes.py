"""Lets a device that has only some columns of a table learn what it needs about whole rows.

This runs inside `shard_map`. Three things depend on a whole row: a row is stepped if it has a
gradient in any column, row-wise Adagrad sums over the whole row, and a block of scaled state may
span several devices. So the kernel runs twice. The first pass finds this device's contribution to
each, the devices combine those, and the second pass steps. See `WholeRows` in cpp/core/sparse.h.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.trees import present
from jaxopt_kernels._common.types import ArrayType, Shaped
from jaxopt_kernels._dense.step import Outputs
from jaxopt_kernels._tables import columns
from jaxopt_kernels._tables.table_part import Part
from jaxopt_kernels._xla import collectives, shards, windows
from jaxopt_kernels.reference import blocks, rules
from jaxopt_kernels.reference.rules import RuleClass
from jaxopt_kernels.reference.storage import Stored


class Scales(NamedTuple):
    """One slot's scales, of a table whose shards end inside a block.

    The stored scales are split among the devices at other places than the table is. So the kernel
    does not get that array, but one with a row for each table row that it may step. That row holds
    the old scales of the blocks that this device touches, followed by their new scales.
    """

    # `table` and `array` are the types of the whole table and the whole array of scales.
    table: ArrayType
    array: ArrayType
    shard: jax.Array
    # The rows that the kernel may step, as indices into this device's shard of the table.
    rows: jax.Array

    def _start(self, array: ArrayType, axis: int) -> jax.Array | int:
        return shards.first_row(shards.spec_of(array)[axis], shards.shard_shape(array)[axis])

    @property
    def _own_rows(self) -> jax.Array:
        """`rows` as indices into this device's shard of the scales; out of range if not in it."""
        rows = self.rows + self._start(self.table, 0) - self._start(self.array, 0)
        return jnp.where(rows < 0, len(self.shard), rows)

    @property
    def _window(self) -> tuple[jax.Array, int]:
        """The first block of a row that this device touches, and the most that it can touch."""
        first = windows.first_column(self.table) // blocks.BLOCK
        return first, blocks.Shard.blocks_in_row(shards.shard_shape(self.table)[1])

    @property
    def holders(self) -> shards.Axes:
        """The column axes along which devices hold different parts of the stored array."""
        return tuple(x for x in columns.axes_of(self.table) if x in shards.axes_of(self.array))

    def _in_whole_rows(self, part: jax.Array, start: jax.Array | int) -> jax.Array:
        zeros = jnp.zeros((len(part), self.array.shape[1] + part.shape[1]), part.dtype)
        return jax.lax.dynamic_update_slice_in_dim(zeros, part, start, 1)[:, : self.array.shape[1]]

    def held(self) -> jax.Array:
        """The rows' old scales, with zeros for those that another device holds."""
        part = self.shard.at[self._own_rows].get(mode="fill", fill_value=0)
        return self._in_whole_rows(part, self._start(self.array, 1))

    def opened(self, old: jax.Array, new: jax.Array) -> jax.Array:
        first, count = self._window
        padded = (jnp.pad(x, ((0, 0), (0, count))) for x in (old, new))
        return jnp.hstack([jax.lax.dynamic_slice_in_dim(x, first, count, 1) for x in padded])

    def found(self, opened: jax.Array) -> jax.Array:
        """The rows' new scales as this device has found them, with zeros for the other blocks."""
        return self._in_whole_rows(jnp.split(opened, 2, 1)[1], self._window[0])

    def stored(self, new: jax.Array, is_touched: jax.Array) -> jax.Array:
        part = jax.lax.dynamic_slice_in_dim(new, self._start(self.array, 1), self.shard.shape[1], 1)
        rows = jnp.where(is_touched, self._own_rows, len(self.shard))
        return self.shard.at[rows].set(part, mode="drop")


# Runs the kernel. For each part it returns the outputs and, after a first pass, the `WholeRows`.
Call = Callable[[Sequence[Part]], list[tuple[Outputs[jax.Array], jax.Array | None]]]
Finish = Callable[[int, Outputs[jax.Array]], Outputs[jax.Array]]

_largest = functools.partial(collectives.together, jax.lax.pmax)


def _each_slots_largest(
    arrays: Mapping[int, Sequence[jax.Array]], axes_of: Callable[[int, int], shards.Axes]
) -> dict[int, list[jax.Array]]:
    """Takes the maximum across devices of each `arrays[table][slot]`, in one collective."""
    keys = [(i, slot) for i, slots in arrays.items() for slot in range(len(slots))]
    found = iter(_largest([arrays[i][slot] for i, slot in keys], [axes_of(*key) for key in keys]))
    return {i: [next(found) for _ in slots] for i, slots in arrays.items()}


def prepared(
    rule: RuleClass, every_row: bool, given: Sequence[Part], call: Call
) -> tuple[list[Part], Finish]:
    """Runs the first pass for the tables that need one.

    Returns the parts for the second pass, which steps, and a function that writes a part's new
    scales into its outputs afterwards.
    """
    parts = {i: part for i, part in enumerate(given) if part.table.wholes}
    axes = {i: columns.axes_of(part.table.wholes[0]) for i, part in parts.items()}
    rows = {
        i: jnp.arange(x.table.type.shape[0]) if every_row else x.entries.rows
        for i, x in parts.items()
    }
    scales = {i: _scales_of(part, rows[i]) for i, part in parts.items()}
    held = {i: [x.held() for x in slots] for i, slots in scales.items()}
    old = _each_slots_largest(held, lambda i, slot: scales[i][slot].holders)

    def with_totals(i: int, whole_rows: jax.Array, new: Sequence[jax.Array]) -> Part:
        opened = list(map(Scales.opened, scales[i], old[i], new))
        return _with_scales(parts[i], opened)._replace(whole_rows=whole_rows)

    zeros = {i: list(map(jnp.zeros_like, slots)) for i, slots in old.items()}
    ready = {i: with_totals(i, jnp.zeros((2, len(rows[i])), jnp.float32), zeros[i]) for i in parts}
    is_rowwise = rule is rules.RowwiseAdagrad
    # A table needs flags that say which rows have a gradient if stepping a row with a zero gradient
    # would change it. It does not under SGD, Adagrad, or row-wise Adagrad without decay, unless the
    # state is scaled and its codes are rounded again.
    needs_flags = {
        i: bool(scales[i])
        or (
            not every_row
            and (
                part.leaf.rule_needs_param
                if is_rowwise
                else part.leaf.storage.scaled or rule not in (rules.Sgd, rules.SparseAdagrad)
            )
        )
        for i, part in parts.items()
    }
    first = [i for i in parts if is_rowwise or needs_flags[i]]
    found = dict(zip(first, call([_first_pass(ready[i]) for i in first]), strict=True))
    numbers = {i: jnp.asarray(whole_rows) for i, (_, whole_rows) in found.items()}
    flags = _largest(
        [numbers[i][0].astype(jnp.uint8) for i in first], [axes[i] * needs_flags[i] for i in first]
    )
    sums = collectives.summed([numbers[i][1] for i in first], [axes[i] * is_rowwise for i in first])
    largest = {
        i: list(map(Scales.found, scales[i], present(_stored(parts[i], outputs.state).scales)))
        for i, (outputs, _) in found.items()
    }
    new, touched = _each_slots_largest(largest, lambda i, _: axes[i]), {}
    for i, flag, total in zip(first, flags, sums, strict=True):
        # Without decay, a row-wise rule changes nothing in a row whose sum is zero.
        touched[i] = (flag if needs_flags[i] else total) != 0
        # The second call takes the state from the first call's results. If both calls took the
        # original, XLA would have to copy it.
        parts[i] = parts[i]._replace(inputs=parts[i].inputs._replace(state=found[i][0].state))
        ready[i] = with_totals(i, jnp.stack([touched[i].astype(total.dtype), total]), new[i])

    def finish(i: int, outputs: Outputs[jax.Array]) -> Outputs[jax.Array]:
        if not scales.get(i):
            return outputs
        stored = [x.stored(y, touched[i]) for x, y in zip(scales[i], new[i], strict=True)]
        return outputs._replace(
            state=_stored(parts[i], outputs.state)._replace(scales=stored).state
        )

    return [ready.get(i, part) for i, part in enumerate(given)], finish


def _stored(part: Part, state: Sequence[Shaped]) -> Stored:
    return Stored.of(part.leaf.storage, None, state)


def _scales_of(part: Part, rows: jax.Array) -> list[Scales]:
    """The `Scales` of each slot, or an empty list if no block spans two devices."""
    table, *state = part.table.wholes
    if not (part.leaf.storage.scaled and windows.splits_blocks(table)):
        return []
    pairs = zip(_stored(part, state).scales, _stored(part, part.inputs.state).scales, strict=True)
    return [Scales(table, whole, jnp.asarray(shard), rows) for whole, shard in pairs]


def _with_scales(part: Part, opened: Sequence[jax.Array]) -> Part:
    if not opened:
        return part
    state = _stored(part, part.inputs.state)._replace(scales=opened).state
    key = jnp.append(jnp.asarray(part.inputs.key), windows.first_column(part.table.wholes[0]))
    leaf = part.leaf._replace(windows=(None,) * len(state), is_opened=True)
    return part._replace(leaf=leaf, inputs=part.inputs._replace(key=key, state=state))


def _first_pass(part: Part) -> Part:
    leaf = part.leaf.only_reading()._replace(finds_scales=True)
    return part._replace(leaf=leaf, is_first_pass=True)
