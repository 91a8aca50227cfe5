"""Makes Orbax refuse a state on disk, of which it would save only the handle.

Orbax chooses how to save a leaf by its class, and a handle is an ordinary array. Each of its
interfaces makes its own handlers for arrays. So this wraps the `serialize` method of their classes.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxopt_kernels._offload import catalog
from jaxopt_kernels._offload.place import id_of

Array = jax.Array | np.ndarray

_MOST_WORDS = 2**16  # No handle has more, so a larger array need not be fetched.


@functools.cache
def install() -> None:
    """Wraps Orbax's handlers. It imports Orbax, as a program may not do so until it saves."""
    try:
        handlers = importlib.import_module("orbax.checkpoint").type_handlers
    except (ImportError, AttributeError):  # It is not installed, or was written for another JAX.
        return
    usual = [handlers.get_type_handler(kind) for kind in (jax.Array, np.ndarray)]
    for handler in (handlers.ArrayHandler, handlers.NumpyHandler):
        handler.serialize = _refusing_handles(handler.serialize, usual)


def _refusing_handles(serialize: Callable[..., Any], usual: Sequence[object]) -> Callable[..., Any]:
    @functools.wraps(serialize)
    async def checked(
        self: object, values: Sequence[Array], infos: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        for value, info in zip(values, infos, strict=True):
            if _is_handle(value):
                error = ValueError(
                    f"{info.name} is the handle of a state on disk. Orbax would save only that, and "
                    "it is out of date two steps later. Leave the optimizer's state out of this tree, "
                    "and save it with jk.save_offloaded."
                )
                if self in usual:
                    raise error
                # With Orbax's `v1` interface, raising here would leave threads waiting for ten
                # minutes. So the error is returned in a future, as that of a failed write would be.
                (write := Future[None]()).set_exception(error)
                return [write]
        return await serialize(self, values, infos, *args, **kwargs)

    return checked


def _is_handle(array: Array) -> bool:
    if not (isinstance(array, Array) and array.dtype == np.uint32 and array.size <= _MOST_WORDS):
        return False
    shards = array.addressable_shards if isinstance(array, jax.Array) else None
    words = array if shards is None else shards[0].data if shards else np.empty(0)
    return words.size >= 4 and id_of(words) in {place for place, _ in list(catalog.listings)}
