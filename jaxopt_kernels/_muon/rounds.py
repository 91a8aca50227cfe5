"""Groups the leaves into rounds, and deals each round's matrices to the devices.

One round follows another, so only one round's float32 matrices exist at a time. All devices wait for
each other in every round, so each should get as much work in it as any other.
"""

import collections
import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from jaxopt_kernels._muon.matrices import Kind, Stack

# A round gives each device about this share of the model's elements, within these limits. The lower
# repays the launches and collectives. The upper fills a GPU, and more would only take memory.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 24, 2**20, 2**22
_MOST_IDLE = 1 / 16  # The share of a full round for which the devices may wait, on average.
# With replicated weights, every device holds all the matrices of a round. Where one for each device
# would be more than this share of the model and so many elements, some devices wait instead.
_SHARE_HELD, _ELEMENTS_HELD = 1 / 16, 2**25

Hand = dict[Kind, int]  # How many matrices of each kind a device gets.


def of(
    turns: Sequence[int], stacks: Mapping[int, Stack], mesh: Mapping[str, int]
) -> Iterator[list[int]]:
    """The leaves of each round, from each leaf's turn. Those with no stack get a round for each turn."""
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

    # Matrices of one kind wait for each other until there are enough, and equally many for all.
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
    # The rest share rounds, as far as they can travel in one array along the same mesh axes.
    mixed: dict[Hashable, list[int]] = collections.defaultdict(list)
    for indices in waiting.values():
        stack = stacks[indices[0]]
        key = stack.piece_axes, stack.stack_axes, stack.kind.dtype.kind == "c"
        if key in mixed and sum(held[i] for i in (*mixed[key], *indices)) > room:
            yield mixed.pop(key)
        mixed[key] += indices
    yield from mixed.values()


def dealt(counts: Mapping[Kind, int], owners: int, cost: Callable[[Kind], int]) -> list[Hand]:
    """Each owner's hand. The costliest matrices go first, each to whoever has the least so far."""
    hands: list[Hand] = [{} for _ in range(owners)]
    loads = [(0, owner) for owner in range(owners)]
    for kind in sorted(counts, key=cost, reverse=True):
        for _ in range(counts[kind]):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + cost(kind), owner))
            hands[owner][kind] = hands[owner].get(kind, 0) + 1
    return hands
