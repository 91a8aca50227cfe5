"""Bags of ids, and gradients that are given as rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_kernels.reference.dtypes import widened


class Bags(NamedTuple):
    """Bag b holds the ids at positions [starts[b], ends[b]). Bags ascend, and do not overlap."""

    ids: jax.Array
    starts: jax.Array
    ends: jax.Array
    weights: jax.Array | None = None


class SortedRows(NamedTuple):
    """Entry i adds `weights[i] * values[sources[i]]` to the row `rows[i]`.

    `rows` ascends. An entry whose row is outside the table is ignored. Entries that are only
    padding have the first row past the table's end.
    """

    rows: jax.Array
    sources: jax.Array
    weights: jax.Array | None = None


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Reshapes `x`, which has a number for each row, so that it broadcasts against `like`."""
    return jnp.expand_dims(x, tuple(range(1, like.ndim)))


def bag_ends(lengths: jax.Array, positions: int) -> jax.Array:
    """Where each bag ends. A negative length counts as 0, and no bag reaches past the ids."""
    # The uint32 sum can wrap around only after it has passed `positions`. The running maximum keeps
    # it above that limit from then on.
    totals = jnp.cumsum(jnp.clip(lengths, 0, positions), axis=-1, dtype=jnp.uint32)
    return jnp.minimum(jax.lax.cummax(totals, lengths.ndim - 1), positions).astype(jnp.int32)


def bag_of_each(bags: Bags) -> tuple[jax.Array, jax.Array]:
    """Returns a bag's index for each position in `ids`, and whether the position is in that bag.

    A position that is in no bag still gets a valid index, but its flag is false.
    """
    positions = jnp.arange(bags.ids.size, dtype=jnp.int32)
    bag = jnp.searchsorted(bags.ends, positions, side="right", method="scan_unrolled")
    bag = jnp.minimum(bag, bags.ends.size - 1).astype(jnp.int32)
    return bag, (bags.starts[bag] <= positions) & (positions < bags.ends[bag])


def rows_of(ids: jax.Array, table_rows: int) -> jax.Array:
    """Returns the ids as int32. An id outside the table becomes `table_rows`, the padding row."""
    return jnp.where((ids >= 0) & (ids < table_rows), ids, table_rows).astype(jnp.int32)


def entries(bags: Bags, table_rows: int) -> SortedRows:
    """An entry for each position, not yet sorted."""
    bag, inside = bag_of_each(bags)
    return SortedRows(
        jnp.where(inside, rows_of(bags.ids, table_rows), table_rows), bag, bags.weights
    )


def take_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[rows].get(mode="fill", fill_value=0)


def weighted(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    return widened(values) if weights is None else widened(values) * per_row(weights, values)


def bag_sums(table: jax.Array, bags: Bags) -> tuple[jax.Array, jax.Array]:
    """Each bag's weighted sum, in float32 or wider, and the number of its members."""
    rows, bag, weights = entries(bags, len(table))
    member = rows < len(table)
    bag = jnp.where(member, bag, bags.ends.size)
    sums = jax.ops.segment_sum(weighted(take_rows(table, rows), weights), bag, bags.ends.size)
    return sums, jax.ops.segment_sum(member.astype(jnp.int32), bag, bags.ends.size)


def weight_gradients(table: jax.Array, bags: Bags, bag_gradients: jax.Array) -> jax.Array:
    rows, bag, _ = entries(bags, len(table))
    products = widened(take_rows(table, rows)) * bag_gradients[bag]
    return jnp.where(rows < len(table), products.sum(tuple(range(1, table.ndim))).real, 0)


def scatter(values: jax.Array, gradient: SortedRows, table_rows: int) -> jax.Array:
    """The gradient as a whole table, in float32 or wider. The entries need not be sorted."""
    terms = weighted(values[gradient.sources], gradient.weights)
    return jax.ops.segment_sum(terms, gradient.rows, table_rows)


def merge(values: jax.Array, gradient: SortedRows, table_rows: int) -> tuple[jax.Array, jax.Array]:
    """Sums the entries that share a row, and returns the distinct rows and their sums.

    Both results have one place for each entry, so that their shapes are static. The unused places
    have the row `table_rows`, which is past the table, and a sum of zero.
    """
    rows = gradient.rows
    # A row's sum takes the place of its first entry.
    first = jnp.searchsorted(rows, rows, method="scan_unrolled")
    inside = (rows >= 0) & (rows < table_rows)
    place = jnp.where(inside, first, rows.size)
    sums = scatter(values, gradient._replace(rows=place), rows.size)
    return jnp.where(inside & (first == jnp.arange(rows.size)), rows, table_rows), sums
