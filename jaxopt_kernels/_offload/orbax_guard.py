"""Makes Orbax refuse a state on disk, of which it would save only the handle.

Orbax chooses how to save a leaf by its class, and a handle is an ordinary array. So this registers
copies of Orbax's handlers for arrays, which first look for handles.
"""

import copy
import functools
import importlib
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_kernels._offload import catalog
from jaxopt_kernels._offload.place import id_of

Array = jax.Array | np.ndarray


def install() -> None:
    """This imports Orbax, since a program may do so only when it first saves."""
    try:
        handlers = importlib.import_module("orbax.checkpoint").type_handlers
    except (ImportError, AttributeError):  # It is not installed, or was written for another JAX.
        return
    log = logging.getLogger("absl")  # Where Orbax would warn that a handler is replaced.
    for array_class in (jax.Array, np.ndarray):
        handler = handlers.get_type_handler(array_class)
        if getattr(handler.serialize, "func", None) is not _serialize:
            guarded = copy.copy(handler)
            guarded.serialize = functools.partial(_serialize, handler)
            log.addFilter(quiet := lambda record: "overriding" not in record.getMessage())
            handlers.register_type_handler(array_class, guarded, override=True)
            log.removeFilter(quiet)


async def _serialize(
    handler: Any, values: Sequence[Array], infos: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    for value, info in zip(values, infos, strict=True):
        if "handle" in info.name.split(".")[-3:] and _is_handle(value):
            raise ValueError(
                f"{info.name} is the handle of a state on disk. Orbax would save only that, and it "
                "is out of date two steps later. Leave the optimizer's state out of this tree, and "
                "save it with jk.save_offloaded."
            )
    return await handler.serialize(values, infos, *args, **kwargs)


def _is_handle(array: Array) -> bool:
    if array.dtype != np.uint32 or array.ndim == 0 or array.shape[-1] < 4 or not array.size:
        return False
    words = array.addressable_data(0) if isinstance(array, jax.Array) else array
    return id_of(words) in {place for place, _ in list(catalog.listings)}
