"""Turns each kind of leaf that a train state may hold into an array for a checkpoint, and back."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import Shaped
from jaxopt_kernels._offload.archive import Entry
from jaxopt_kernels._offload.opened import placed
from jaxopt_kernels._offload.place import StoredArray

_NUMBERS = (bool, int, float, complex)  # NumPy's float64 and complex128 are among these.
# The types of leaves that can have any length, and so are stored as bytes. Each has a function that
# encodes it and one that decodes it.
_AS_BYTES = {
    "bytes": (bytes, bytes),
    "str": (
        lambda text: text.encode(errors="surrogatepass"),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    "long int": (lambda number: hex(number).encode(), lambda data: int(data, 16)),
    # A function's code is not stored. A restore takes the function from `like`.
    "function": (lambda _: b"", None),
}


def encoded(name: str, leaf: Shaped, what: str) -> tuple[Entry, Shaped]:
    """The leaf's entry in the index, and the array that is stored for it."""
    kind = _type_of(leaf)
    if kind in _AS_BYTES:
        leaf = np.frombuffer(_AS_BYTES[kind][0](leaf), np.uint8)
    elif kind == "number":
        # Most integers are counts, which a jitted step turns into int32.
        leaf = np.array(leaf, np.int32 if type(leaf) is int and abs(leaf) < 2**31 else None)
    elif kind == "key":
        is_real = isinstance(leaf, jax.Array)
        leaf = jax.random.key_data(leaf) if is_real else jax.eval_shape(jax.random.key_data, leaf)
    dtype = getattr(leaf, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool):
        raise TypeError(
            f"In `{what}`, {name} is {dtype or type(leaf).__name__}, which cannot be stored. Leave "
            "it out: a checkpoint takes arrays of numbers, numbers, random keys and text."
        )
    if name.rpartition("/")[2] == "handle" and dtype == jnp.uint32:
        raise TypeError(
            f"In `{what}`, {name} is a handle outside its OffloadedState. With NNX, pass "
            "`optimizer.opt_state` itself, not `nnx.state(optimizer)`."
        )
    return Entry(name, StoredArray.like(leaf), kind), leaf


def _type_of(leaf: Shaped) -> str | None:
    if isinstance(leaf, str | bytes):
        return "str" if isinstance(leaf, str) else "bytes"
    if isinstance(leaf, _NUMBERS):
        return "long int" if isinstance(leaf, int) and abs(leaf) >= 2**63 else "number"
    if not hasattr(leaf, "dtype"):
        return "function" if callable(leaf) else None
    return "key" if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None


def fits(stored: Entry, like: Entry) -> bool:
    """Whether the stored leaf can take the place of the other."""
    if _keys(stored.name) != _keys(like.name):
        return False
    if {stored.type, like.type} & {"number", "long int"}:
        # A Python number has no dtype, and a jitted step makes an array of it.
        return _number_kind(stored) == _number_kind(like)
    if like.type in _AS_BYTES:
        return stored.type == like.type
    return stored.array == like.array and stored.type not in _AS_BYTES


def _keys(name: str) -> list[str]:
    """Splits a name into keys, without `value`, which stored names may lack (docs/formats.md)."""
    return [key for key in name.split("/") if key not in ("value", "")]


def _number_kind(entry: Entry) -> object:
    if entry.type == "long int":
        return jnp.integer
    kinds = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating)
    return entry.array.shape == () and next(
        k for k in kinds if jnp.issubdtype(entry.array.dtype, k)
    )


def decoded(array: np.ndarray, stored: Entry, like: Shaped) -> Shaped:
    if stored.type in _AS_BYTES:
        read = _AS_BYTES[stored.type][1]
        return read(array.tobytes()) if read else like
    if _type_of(like) == "key":
        return placed(jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype), like)
    if stored.type == "number" and not hasattr(like, "dtype"):
        return array.item()
    if hasattr(like, "dtype"):
        array = array.astype(like.dtype, copy=False)
    return array[()] if isinstance(like, np.generic) else placed(array, like)
