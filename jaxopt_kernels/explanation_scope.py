"""Explains steps whose `jit` is out of the user's reach, by watching as JAX lowers them."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import jax

from jaxopt_kernels._xla import native, records
from jaxopt_kernels._xla.records import Record
from jaxopt_kernels.explanation import Report, report_without_program

EXPLAIN_VARIABLE = "JAXOPT_KERNELS_EXPLAIN"

# This context is part of the key of JAX's caches, and each `explaining` block gives it a new value.
# So JAX lowers a step again even if it has compiled that step before, and the block gets to see it.
_block = jax.make_user_context(None)


@contextlib.contextmanager
def explaining() -> Iterator[Callable[[], Report]]:
    """Watches the steps that run inside a `with` block, and gives a function that reports on them.

    Use it where a library such as Brax, Tunix or Equinox calls `jit` itself. The steps run as
    usual, but every jitted function in the block is compiled once more. A step that was compiled
    before the block is missed if another thread runs it, or if it was compiled ahead of time.
    Unlike `explain`, this never sees the compiled program. So it cannot know the peak of memory or
    the copies that XLA adds, and its report says so.

    With `JAXOPT_KERNELS_EXPLAIN=1` in the environment, such a report on each optimizer goes to
    standard error when its step is compiled, with no change to your program. No report is repeated.

    >>> tx, params = jk.adam(0.1), {"w": jnp.ones(8)}
    >>> def train():
    ...     jax.jit(lambda p, s: optax.apply_updates(p, tx.update(p, s)[0]))(params, tx.init(params))
    >>> with jk.explaining() as report:
    ...     train()
    >>> [finding.kind for finding in report().findings]
    ['donation']
    """
    seen: dict[Record, None] = {}  # As a set that keeps its order.
    watcher = seen.setdefault
    records.watchers.append(watcher)
    try:
        with _block(object()):
            yield lambda: report_without_program(list(seen))
    finally:
        records.watchers.remove(watcher)


_printed: set[Record] = set()


def _print_report(record: Record) -> None:
    if record not in _printed and (report := report_without_program([record])).groups:
        _printed.add(record)
        print(f"jaxopt_kernels is compiling a step:\n{report}", file=sys.stderr)


if native.is_switched_on(EXPLAIN_VARIABLE):
    records.watchers.append(_print_report)
