"""What a compiled step holds on each device at its peak."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxopt_kernels._xla.records import Kept, Record


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes that a step holds on each device at its peak, as XLA plans them.

    `weights` and `state` are the arrays that this package's optimizers step. `other` is the rest of
    the arguments, such as the batch and frozen weights, and any result that overwrites no argument.

    >>> tx, params = jk.adam(0.1), jnp.ones(1000)
    >>> memory = jk.explain(jax.jit(tx.update), params, tx.init(params), params).memory
    >>> memory.state, memory.peak > memory.state
    (8000, True)
    """

    weights: int = 0
    state: int = 0
    temporaries: int = 0
    other: int = 0

    @property
    def peak(self) -> int:
        return self.weights + self.state + self.temporaries + self.other

    def __str__(self) -> str:
        return (
            f"peak of {self.peak:,} bytes: {self.weights:,} of weights, {self.state:,} of state, "
            f"{self.temporaries:,} of temporaries, {self.other:,} other"
        )


def memory_of(compiled: Any, found: Sequence[Record]) -> Memory:
    plan = compiled.memory_analysis()
    arguments = _Arguments(compiled)
    # What an average steps as its "parameter" is a part of the state.
    steps, averages = (
        [leaf for own in found if (own.name == "average") == kind for leaf in own.leaves]
        for kind in (False, True)
    )
    weights = arguments.claim(leaf.param for leaf in steps)
    on_device = (leaf for own in found if own.state_in == "device" for leaf in own.leaves)
    state = arguments.claim(array for leaf in on_device for array in leaf.state)
    state += arguments.claim(leaf.param for leaf in averages)
    lasting = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return Memory(weights, state, plan.temp_size_in_bytes, lasting - weights - state)


class _Arguments:
    """An operation does not know its operands' shardings, so they are matched with arguments."""

    def __init__(self, compiled: Any) -> None:
        self._bytes: dict[int, int] = {}  # Of each unclaimed argument's shard.
        self._candidates = collections.defaultdict(list)
        types: list[Any] = jax.tree.leaves(compiled.args_info)
        structure: Any = jax.tree.structure(compiled.args_info)
        shardings = structure.flatten_up_to(compiled.input_shardings)
        for index, (own, sharding) in enumerate(zip(types, shardings, strict=True)):
            if sharding is not None and hasattr(own.dtype, "name"):
                shard = math.prod(sharding.shard_shape(own.shape))
                self._bytes[index] = shard * own.dtype.itemsize
                # Inside `shard_map` or `pmap`, an operation sees only the shard.
                for size in {math.prod(own.shape), shard}:
                    self._candidates[Kept(size, own.dtype.name)].append(index)

    def claim(self, arrays: Iterable[Kept | None]) -> int:
        """The bytes of the first arguments that are like these arrays."""
        total = 0
        for array in filter(None, arrays):
            index = next((i for i in self._candidates[array] if i in self._bytes), -1)
            total += self._bytes.pop(index, 0)
        return total
