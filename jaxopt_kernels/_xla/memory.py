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
    # The "parameter" that an average steps is the running average itself, so it counts as state.
    steps, averages = (
        [leaf for record in found if (record.name == "average") == kind for leaf in record.leaves]
        for kind in (False, True)
    )
    weights = arguments.claim(leaf.param for leaf in steps)
    on_device = (leaf for record in found if record.state_in == "device" for leaf in record.leaves)
    state = arguments.claim(array for leaf in on_device for array in leaf.state)
    state += arguments.claim(leaf.param for leaf in averages)
    lasting = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return Memory(weights, state, plan.temp_size_in_bytes, lasting - weights - state)


class _Arguments:
    """Finds how many bytes an operation's arrays take on each device.

    An operation's record does not have its operands' shardings. So each array is matched with an
    argument of the program that has the same size and dtype, and whose sharding is known.
    """

    def __init__(self, compiled: Any) -> None:
        # Maps the index of each argument that is not yet claimed to the bytes of its shard.
        self._bytes: dict[int, int] = {}
        self._candidates = collections.defaultdict(list)
        types: list[Any] = jax.tree.leaves(compiled.args_info)
        structure: Any = jax.tree.structure(compiled.args_info)
        shardings = structure.flatten_up_to(compiled.input_shardings)
        for index, (array_type, sharding) in enumerate(zip(types, shardings, strict=True)):
            if sharding is not None and hasattr(array_type.dtype, "name"):
                shard = math.prod(sharding.shard_shape(array_type.shape))
                self._bytes[index] = shard * array_type.dtype.itemsize
                # Inside `shard_map` or `pmap`, an operation sees only the shard.
                for size in {math.prod(array_type.shape), shard}:
                    self._candidates[Kept(size, array_type.dtype.name)].append(index)

    def claim(self, arrays: Iterable[Kept | None]) -> int:
        """Matches each array with the first unclaimed argument like it, and sums their bytes."""
        total = 0
        for array in filter(None, arrays):
            index = next((i for i in self._candidates[array] if i in self._bytes), -1)
            total += self._bytes.pop(index, 0)
        return total
