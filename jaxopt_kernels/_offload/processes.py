"""Lets the processes of a run save or restore a checkpoint together, or fail together."""

import contextlib
import secrets
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxopt_kernels._common.types import Tree


class Processes(NamedTuple):
    """The processes that take part: all if a tree's arrays span several, else only this one."""

    count: int  # type: ignore[assignment]
    index: int  # type: ignore[assignment]

    @classmethod
    def sharing(cls, tree: Tree) -> "Processes":
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
        is_local = all(x.is_fully_addressable for x in shardings if x is not None)
        return cls(1, 0) if is_local else cls(jax.process_count(), jax.process_index())

    def _gathered(self, number: int) -> np.ndarray:
        value = np.array([number], np.uint32)
        return value if self.count == 1 else multihost_utils.process_allgather(value, tiled=True)

    def random_name(self) -> str:
        """A random name that is the same in every process."""
        return "".join(f"{self._gathered(secrets.randbits(32))[0]:08x}" for _ in range(2))

    def agree_on(self, data: bytes) -> bool:
        return len(set(self._gathered(zlib.crc32(data)))) == 1

    @contextlib.contextmanager
    def together(self, what: str) -> Iterator[None]:
        """Waits until every process has left the block. If it raises in one, it raises in all."""
        try:
            yield
        except Exception:
            self._gathered(1)
            raise
        if failed := np.flatnonzero(self._gathered(0)).tolist():
            raise OSError(f"Process {failed[0]} could not {what}: see its error.")
