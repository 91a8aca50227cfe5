"""Groups the leaves into rounds, and deals each round's matrices to the devices.

One round follows another, so only one round's float32 matrices exist at a time. All devices wait
for each other in every round, so each should get as much work in it as any other.
"""

import collections
import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from jaxopt_kernels._muon.matrices import Kind, Stack

# A round gives each device about `_SHARE` of the model's elements, within two limits. Below the
# lower one, a round is not worth its launches and collectives. The upper one fills a GPU, so a
# larger round would only take more memory.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 24, 2**20, 2**22
_MOST_IDLE = 1 / 16  # The share of a full round for which the devices may wait, on average.
# With replicated weights, every device holds all the matrices of a round. So a round is cut short
# once it would hold more than both `_SHARE_HELD` of the model and `_ELEMENTS_HELD` elements, even
# if that leaves some devices without a matrix.
_SHARE_HELD, _ELEMENTS_HELD = 1 / 16, 2**25

Hand = dict[Kind, int]  # How many matrices of each kind a device gets.


def of(
    turns: Sequence[int], stacks: Mapping[int, Stack], mesh: Mapping[str, int]
) -> Iterator[list[int]]:
    """Yields the indices of the leaves in each round, given the turn of each leaf.

    Leaves that are not in `stacks` are Adam's. They get one round for each turn.
    """
    others = collections.defaultdict(list)
    for index in sorted(set(range(len(turns))) - stacks.keys()):
        others[turns[index]].append(index)
    in_order = {index: stacks[index] for index in sorted(stacks, key=turns.__getitem__)}
    for leaves in _of_matrices(in_order, mesh):
        last_turn = max(turns[index] for index in leaves)
        yield from (others.pop(turn) for turn in sorted(others) if turn < last_turn)
        yield leaves
    yield from map(others.pop, sorted(others))


def _of_matrices(stacks: Mapping[int, Stack], mesh: Mapping[str, int]) -> Iterator[list[int]]:
    held = {index: stack.count * stack.kind.piece_size for index, stack in stacks.items()}
    if not (held and all(isinstance(size, int) for size in held.values())):
        yield from ([index] for index in stacks)  # An exported shape may be symbolic.
        return
    total = sum(stack.elements(mesh) / stack.owners(mesh) for stack in stacks.values())
    wanted = min(max(_SHARE * total, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    largest = max(math.prod(stack.kind.whole_shape(mesh)) for stack in stacks.values())
    room = max(_SHARE_HELD * sum(held.values()), _ELEMENTS_HELD, largest)

    # Collect the matrices of each kind until there are enough for a round, and they divide almost
    # evenly among the devices.
    waiting: dict[Hashable, list[int]] = collections.defaultdict(list)
    counts: dict[Hashable, int] = collections.Counter()
    for index, stack in stacks.items():
        key: Hashable = stack.kind, stack.stack_axes
        owners = stack.owners(mesh)
        if counts[key] and counts[key] * stack.kind.piece_size + held[index] > room:
            del counts[key]
            yield waiting.pop(key)
        waiting[key].append(index)
        counts[key] += stack.count
        each = math.ceil(counts[key] / owners)
        is_even = counts[key] >= (1 - _MOST_IDLE) * each * owners
        if is_even and stack._replace(count=each).elements(mesh) >= wanted:
            del counts[key]
            yield waiting.pop(key)
    # The leftover matrices share rounds with other kinds, provided that they can be sent in one
    # array along the same mesh axes.
    mixed: dict[Hashable, list[int]] = collections.defaultdict(list)
    for indices in waiting.values():
        stack = stacks[indices[0]]
        key = stack.piece_axes, stack.stack_axes, stack.kind.dtype.kind == "c"
        if key in mixed and sum(held[i] for i in (*mixed[key], *indices)) > room:
            yield mixed.pop(key)
        mixed[key] += indices
    yield from mixed.values()


def dealt(counts: Mapping[Kind, int], owners: int, cost: Callable[[Kind], int]) -> list[Hand]:
    """Shares out the matrices: the costliest first, each to the owner with the least work yet."""
    hands: list[Hand] = [{} for _ in range(owners)]
    loads = [(0, owner) for owner in range(owners)]
    for kind in sorted(counts, key=cost, reverse=True):
        for _ in range(counts[kind]):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + cost(kind), owner))
            hands[owner][kind] = hands[owner].get(kind, 0) + 1
    return hands
