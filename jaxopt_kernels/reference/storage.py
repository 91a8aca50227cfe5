"""One rule's step on one leaf, however that leaf and its state are stored."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference import blocks, rounding
from jaxopt_kernels.reference.rounding import Rounding


class Storage(NamedTuple):
    """A leaf's state is its slots; then their scales, if scaled; then its remainder, if master."""

    rounding: Rounding = "nearest"
    master: bool = False  # Whether a remainder completes the parameter to a float32 master.
    scaled: bool = False  # Whether the slots are codes, with a scale for each block.
    salt: int = 0  # Tells this leaf's noise from the others'.

    @property
    def noisy(self) -> bool:
        return self.rounding == "stochastic" or self.scaled

    def whole_step(self, param_dtype: np.dtype) -> bool:
        """Whether the update is the difference of two 16-bit values, to be added just as it is."""
        return rounding.is_16_bit(param_dtype) and (self.master or self.rounding != "nearest")

    def state_count(self, slots: int) -> int:
        return slots * (1 + self.scaled) + self.master


def step_stored(
    step: Callable[..., tuple[jax.Array, ...]],
    storage: Storage,
    g: jax.Array,
    param: jax.Array | None,
    state: tuple[jax.Array, ...],
    noise: Callable[[int], jax.Array],
) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """The new parameter and the update, both in the dtype of g, and the new state as stored."""
    count = (len(state) - storage.master) // (1 + storage.scaled)
    slots, scales, remainder = (
        state[:count],
        state[count:][:count],
        state[len(state) - storage.master :],
    )

    def narrowed(x: jax.Array, dtype: np.dtype, stream: int) -> jax.Array:
        if storage.rounding == "nearest" or not rounding.is_16_bit(dtype):
            return x
        own = noise(stream) if storage.rounding == "stochastic" else 0
        return rounding.to_grid(x.astype(jnp.float32), dtype, own)

    old = jnp.zeros_like(g) if param is None else param.astype(g.dtype)
    p = old
    if param is not None and storage.master:
        p = rounding.join_master(param, *remainder).astype(g.dtype)
    values = map(blocks.decode, slots, scales) if storage.scaled else slots
    update, *new = step(g, p, *(x.astype(g.dtype) for x in values))

    if storage.scaled:
        new = blocks.finite_only([x.astype(jnp.float32) for x in new])
    pairs = list(enumerate(zip(new, slots, strict=True), start=1))
    if storage.scaled:
        coded = [blocks.encode(x, slot.dtype, noise(i)) for i, (x, slot) in pairs]
        new_state = [codes for codes, _ in coded] + [scale for _, scale in coded]
    else:
        new_state = [narrowed(x, slot.dtype, i).astype(slot.dtype) for i, (x, slot) in pairs]

    new_param = p + update
    if param is not None and storage.whole_step(param.dtype):
        exact = new_param.astype(jnp.float32)
        if storage.master:
            fixed = 0 if storage.rounding == "truncate" else rounding.HALF
            new_param = rounding.to_grid(exact, param.dtype, fixed)
            new_state.append(rounding.remainder_of(exact, new_param, remainder[0].dtype))
        else:
            new_param = narrowed(exact, param.dtype, 0)
        update = jnp.where(new_param == old, 0, new_param - old)
    return new_param, update, tuple(new_state)
