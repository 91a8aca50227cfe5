"""One rule's step on one leaf, however that leaf and its state are stored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels.reference import blocks, rounding
from jaxopt_kernels.reference.rounding import Rounding


class Storage(NamedTuple):
    """How a leaf's parameter and state are stored and rounded.

    A leaf's state is a flat sequence of arrays. Its slots come first. If `scaled`, the scales of
    each slot follow. If `master`, the parameter's remainder comes last.
    """

    rounding: Rounding = "nearest"
    master: bool = False  # Whether a remainder completes the parameter to a float32 master.
    scaled: bool = False  # Whether the slots are codes, with a scale for each block.
    # It is mixed into the hash, so that this leaf's noise differs from that of other leaves.
    salt: int = 0

    @property
    def noisy(self) -> bool:
        return self.rounding == "stochastic" or self.scaled

    def whole_step(self, param_dtype: np.dtype) -> bool:
        """Whether the update is the difference of two 16-bit values, to be added just as it is."""
        return rounding.is_16_bit(param_dtype) and (self.master or self.rounding != "nearest")

    def state_count(self, slots: int) -> int:
        return slots * (1 + self.scaled) + self.master

    def slot_count(self, arrays: int) -> int:
        return (arrays - self.master) // (1 + self.scaled)


# Takes the number of a stream, and returns its noise. Stream 0 is for the parameter, and the
# streams from 1 on are for the slots.
Noise = Callable[[int], jax.Array]


WHOLE = blocks.Coder()


class Stored(NamedTuple):
    """A leaf's arrays as they are kept."""

    param: jax.Array | None
    slots: Sequence[jax.Array]
    scales: Sequence[jax.Array | None]  # For each slot.
    remainder: jax.Array | None

    @classmethod
    def of(cls, storage: Storage, param: jax.Array | None, state: Sequence[jax.Array]) -> "Stored":
        count = storage.slot_count(len(state))
        scales = state[count : 2 * count] if storage.scaled else [None] * count
        return cls(param, state[:count], scales, state[-1] if storage.master else None)

    @property
    def state(self) -> tuple[jax.Array, ...]:
        return tuple(x for x in (*self.slots, *self.scales, self.remainder) if x is not None)

    def values(self, like: jax.Array, coder: blocks.Coder = WHOLE) -> list[jax.Array]:
        """Returns the decoded parameter and then the decoded slots, in the dtype of `like`."""
        p = jnp.zeros_like(like) if self.param is None else self.param
        if self.param is not None and self.remainder is not None:
            p = rounding.join_master(self.param, self.remainder)
        pairs = zip(self.slots, self.scales, strict=True)
        slots = (x if scales is None else coder.decode(x, scales, like) for x, scales in pairs)
        return [x.astype(like.dtype) for x in (p, *slots)]

    def with_slots(
        self,
        modes: Sequence[Rounding],
        noise: Noise,
        new: Sequence[jax.Array],
        coder: blocks.Coder = WHOLE,
    ) -> "Stored":
        """Returns a copy whose slots hold the `new` values.

        A slot that has scales is encoded. Any other is rounded as its entry in `modes` says.
        """
        if any(scales is not None for scales in self.scales):
            new = blocks.finite_only([x.astype(jnp.float32) for x in new])
        pairs = [
            (_narrowed(x, old.dtype, mode, noise, stream).astype(old.dtype), None)
            if scales is None
            else coder.encode(x, old, scales, noise(stream))
            for stream, (x, old, scales, mode) in enumerate(
                zip(new, self.slots, self.scales, modes, strict=True), 1
            )
        ]
        return self._replace(slots=[x for x, _ in pairs], scales=[x for _, x in pairs])

    def after(
        self,
        mode: Rounding,
        noise: Noise,
        p: jax.Array,
        update: jax.Array,
        new: Sequence[jax.Array],
        coder: blocks.Coder = WHOLE,
    ) -> tuple[jax.Array, "Stored"]:
        """Stores the results of a rule. Returns the update to apply, and the leaf's new arrays.

        For a whole step, the update is the difference between the rounded new parameter and the old
        one. The new parameter is not cast back to its stored dtype here.
        """
        stored = self.with_slots([mode] * len(new), noise, new, coder)
        new_param, remainder, param = p + update, self.remainder, self.param
        if param is not None and Storage(mode, remainder is not None).whole_step(param.dtype):
            exact, old = new_param.astype(jnp.float32), param.astype(p.dtype)
            if remainder is not None:
                new_param = rounding.to_grid(
                    exact, param.dtype, 0 if mode == "truncate" else rounding.HALF
                )
                remainder = rounding.remainder_of(exact, new_param, remainder.dtype)
            else:
                new_param = _narrowed(exact, param.dtype, mode, noise, 0)
            update = jnp.where(new_param == old, 0, new_param - old)
        return update, stored._replace(param=new_param, remainder=remainder)


def _narrowed(
    x: jax.Array, dtype: np.dtype, mode: Rounding, noise: Noise, stream: int
) -> jax.Array:
    if mode == "nearest" or not rounding.is_16_bit(dtype):
        return x
    return rounding.to_grid(
        x.astype(jnp.float32), dtype, noise(stream) if mode == "stochastic" else 0
    )


def step_stored(
    step: Callable[..., tuple[jax.Array, ...]],
    storage: Storage,
    g: jax.Array,
    param: jax.Array | None,
    state: tuple[jax.Array, ...],
    noise: Noise,
    coder: blocks.Coder,
) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """The new parameter and the update, both in the dtype of g, and the new state as stored."""
    old = Stored.of(storage, param, state)
    p, *slots = old.values(g, coder)
    update, *new = step(g, p, *slots)
    update, stored = old.after(storage.rounding, noise, p, update, new, coder)
    assert stored.param is not None
    return stored.param, update, stored.state
