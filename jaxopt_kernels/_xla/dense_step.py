"""One optimizer step on many dense leaves."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import ArrayType, Lowering, Operation
from jaxopt_kernels.reference.dtypes import arithmetic_dtype

# XLA's compile time grows steeply with the aliased operands of one call.
LEAVES_PER_CALL = 64

# As in cpp/core/operands.cc.
_READS_PARAM, _WRITES_PARAM, _WRITES_UPDATE = 1, 2, 4

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    gradient: T
    param: T | None
    state: tuple[T, ...]


class Outputs(NamedTuple, Generic[T]):
    param: T | None
    update: T | None
    state: tuple[T, ...]


def flat(leaves: Iterable[Inputs[T] | Outputs[T]]) -> list[T]:
    return [x for *first, state in leaves for x in (*first, *state) if x is not None]


class LeafPlan(NamedTuple):
    row: int  # Of the table of scalars.
    rule_needs_param: bool
    writes_param: bool
    update_dtype: np.dtype | None  # None if the update is not written.

    @property
    def reads_param(self) -> bool:
        return self.rule_needs_param or self.writes_param

    @property
    def flags(self) -> int:
        return (
            _READS_PARAM * self.reads_param
            | _WRITES_PARAM * self.writes_param
            | _WRITES_UPDATE * (self.update_dtype is not None)
        )


@dataclasses.dataclass(frozen=True)
class DenseStep(Operation):
    """Operands: a table of scalars, then each leaf's `Inputs`. Results: each leaf's `Outputs`.

    A row of the table holds a factor for the gradient, then the fields of the rule.
    """

    rule: Any
    slots: int
    leaves: tuple[LeafPlan, ...]

    def __repr__(self) -> str:
        return f"DenseStep({self.rule.__name__}, {len(self.leaves)} leaves, {self.backend})"

    def inputs(self, operands: Iterable[T]) -> Iterator[Inputs[T]]:
        rest = iter(operands)
        for leaf in self.leaves:
            gradient = next(rest)
            param = next(rest) if leaf.reads_param else None
            yield Inputs(gradient, param, tuple(itertools.islice(rest, self.slots)))

    def outputs(self, results: Iterable[T]) -> Iterator[Outputs[T]]:
        rest = iter(results)
        for leaf in self.leaves:
            param = next(rest) if leaf.writes_param else None
            update = next(rest) if leaf.update_dtype is not None else None
            yield Outputs(param, update, tuple(itertools.islice(rest, self.slots)))

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return flat(
            Outputs(
                param if leaf.writes_param else None,
                None if leaf.update_dtype is None else gradient.update(dtype=leaf.update_dtype),
                state,
            )
            for leaf, (gradient, param, state) in zip(
                self.leaves, self.inputs(operands[1:]), strict=True
            )
        )

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        table, *arrays = operands
        rows = {row: list(table[row]) for row in {leaf.row for leaf in self.leaves}}
        return flat(
            self._reference_leaf(leaf, rows[leaf.row], inputs)
            for leaf, inputs in zip(self.leaves, self.inputs(arrays), strict=True)
        )

    def _reference_leaf(
        self, leaf: LeafPlan, scalars: list[jax.Array], inputs: Inputs[jax.Array]
    ) -> Outputs[jax.Array]:
        gradient, param, state = inputs
        dtype = arithmetic_dtype(x.dtype for x in (scalars[0], *flat([inputs])))
        g = gradient.astype(dtype) * scalars[0]
        p = jnp.zeros_like(g) if param is None else param.astype(dtype)
        update, *new_state = self.rule(*scalars[1:]).step(g, p, *(x.astype(dtype) for x in state))
        return Outputs(
            (p + update).astype(param.dtype) if param is not None and leaf.writes_param else None,
            None if leaf.update_dtype is None else update.astype(leaf.update_dtype),
            tuple(new.astype(old.dtype) for new, old in zip(new_state, state, strict=True)),
        )

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        table, *arrays = operands
        inputs = list(self.inputs(arrays))
        overwritable = list(self.inputs(lowering.overwritable[1:]))
        if len(self.leaves) > LEAVES_PER_CALL:
            # Unless every call waits for every gradient, XLA copies the weights that the rest of
            # the backward pass still reads.
            awaited = [leaf.gradient for leaf in inputs]
            if lowering.platform == "cpu":
                # XLA takes a custom call to be free, and runs a program of under 1,000 operations
                # on the caller's thread. Past that, JAX's work on so many leaves overlaps ours.
                awaited.append(jnp.arange(1024, dtype=jnp.float32) * 2)
            (table,) = native.call("copy_after", [jax.typeof(table)])(table, *awaited)
        results = []
        for start in range(0, len(self.leaves), LEAVES_PER_CALL):
            part = slice(start, start + LEAVES_PER_CALL)
            step = dataclasses.replace(self, leaves=self.leaves[part])
            results += step._call([table, *flat(inputs[part])], [False, *flat(overwritable[part])])
        return results

    def _call(self, operands: list[jax.Array], overwritable: list[bool]) -> list[jax.Array]:
        types = self.result_types(*map(jax.typeof, operands))
        aliases = {}
        for reads, writes in zip(
            self.inputs(range(1, len(operands))), self.outputs(range(len(types))), strict=True
        ):
            for source, result in zip(
                (reads.param, reads.gradient, *reads.state),
                (writes.param, writes.update, *writes.state),
                strict=True,
            ):
                if source is None or result is None or not overwritable[source]:
                    continue
                if operands[source].dtype == types[result].dtype:
                    aliases[source] = result
        return native.call("dense_step", types, input_output_aliases=aliases)(
            *operands,
            rule=self.rule.__name__.lower(),
            rows=np.array([leaf.row for leaf in self.leaves], np.int32),
            flags=np.array([leaf.flags for leaf in self.leaves], np.int32),
        )

    def is_elementwise(self, batched: Sequence[bool]) -> bool:
        return not batched[0]

    def pruned(self, used: Sequence[bool]) -> tuple[Self, list[bool], list[bool]]:
        leaves, operands, results = [], [True], []
        for leaf, wanted in zip(self.leaves, self.outputs(used), strict=True):
            alive = any((wanted.param, wanted.update, *wanted.state))
            smaller = leaf._replace(
                writes_param=bool(wanted.param),
                update_dtype=leaf.update_dtype if wanted.update else None,
            )
            state = (alive,) * self.slots
            param = (alive and smaller.reads_param) if leaf.reads_param else None
            operands += flat([Inputs(alive, param, state)])
            results += flat([wanted._replace(state=state)])
            if alive:
                leaves.append(smaller)
        return dataclasses.replace(self, leaves=tuple(leaves)), operands, results
