"""Each leaf's own norm, taken soon after the backward pass has made that leaf."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.global_norm import GlobalNorm, summed_once
from jaxopt_kernels._xla import shards, turns
from jaxopt_kernels._xla.operation import Lowering, Operation, Run
from jaxopt_kernels._xla.ordering import CopyAfter
from jaxopt_kernels._xla.surroundings import Surroundings
from jaxopt_kernels.reference import norm

_PART = 2**15  # As kPart in cuda/norm.cu.


@dataclasses.dataclass(frozen=True)
class LeafNorms(GlobalNorm):
    """The norm of each leaf.

    The operands are a flag and the leaves, none of which may be empty. The results are the leaves'
    norms, or zeros if the flag is set.
    """

    # The number of each leaf's turn, or empty if all are read at once. See _xla/turns.py.
    turns: tuple[int, ...] = ()

    is_norm = False

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return super().result_types(*operands) * (len(operands) - 1)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        skip, *leaves = operands
        (like,) = super().result_types(*map(jax.typeof, operands))
        return [jnp.where(skip, 0, norm.global_norm([x])).astype(like.dtype) for x in leaves]

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        def norms_of(_: list[int], skip: jax.Array, leaves: list[jax.Array]) -> jax.Array:
            types = [jax.ShapeDtypeStruct((len(leaves),), jnp.float32)]
            if lowering.platform == "cuda":
                parts = sum(-(-leaf.size // _PART) for leaf in leaves)
                types.append(jax.ShapeDtypeStruct((8 * parts,), jnp.uint8))
            return lowering.call("leaf_norms", types)(skip, *leaves)[0]

        return self._in_turns(lambda x, *arrays: x.kernel(lowering, *arrays), norms_of, operands)

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> list[jax.Array]:
        order = shards.explicit_mesh(types).axis_names

        def norms_of(indices: list[int], skip: jax.Array, leaves: list[jax.Array]) -> jax.Array:
            norms = jnp.stack(run(LeafNorms(self.backend), skip, *leaves))
            wholes = [types[1 + i] for i in indices]
            if not any(map(shards.axes_of, wholes)):
                return norms
            sums = jnp.stack(jax.vmap(lambda x: norm.sums_of_squares([x]))(norms))
            return norm.root(*summed_once(sums, wholes, order))

        return self._in_turns(run, norms_of, operands)

    def _in_turns(
        self,
        run: Run,
        norms_of: Callable[[list[int], jax.Array, list[jax.Array]], jax.Array],
        operands: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Takes the norms one turn at a time.

        Each turn waits for the norms of the turn before it. Otherwise XLA would merge the
        collectives in which the turns add up their sums over the devices.
        """
        (skip, *leaves), groups = operands, collections.defaultdict(list)
        for index, turn in enumerate(self.turns or [0] * len(leaves)):
            groups[turn].append(index)
        results, before = dict[int, jax.Array](), list[jax.Array]()
        for _, indices in sorted(groups.items()):
            some = [leaves[i] for i in indices]
            if self.turns:
                # The barrier keeps XLA from fusing a slice of merged gradients into the call. See
                # `DenseStep.kernel` for why that matters.
                some = jax.lax.optimization_barrier(some)
            flag = run(CopyAfter(self.backend), skip, *before)[0] if before else skip
            before = [norms_of(indices, flag, some)]
            results |= dict(zip(indices, jnp.unstack(before[0]), strict=True))
        return [results[index] for index in range(len(leaves))]

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> Operation:
        sizes = [leaf.size for leaf in types[1:]]
        if not (runs_kernel and around.program and all(isinstance(x, int) for x in sizes)):
            return self
        skip, *values = around.operands
        leaves = [turns.Operands(x, None, size) for x, size in zip(values, sizes, strict=True)]
        found = turns.planned(around.program, leaves, [skip]) or ()
        return dataclasses.replace(self, turns=tuple(turn.number for turn in found))

    def pruned(
        self, used: Sequence[bool], operand_count: int
    ) -> tuple[Self, list[bool], list[bool]]:
        return self, [True, *used], list(used)
