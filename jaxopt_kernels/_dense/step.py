"""What the dense and the sparse optimizer step share."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import shards
from jaxopt_kernels._xla.operation import Operation, Overwritable, Placing, WholeStep
from jaxopt_kernels._xla.records import About, Kept, LeafRecord, Record
from jaxopt_kernels._xla.windows import Window
from jaxopt_kernels.reference import rounding
from jaxopt_kernels.reference.blocks import PACKED, Coder, Shard, has_each_element
from jaxopt_kernels.reference.dtypes import arithmetic_dtype
from jaxopt_kernels.reference.rules import RuleClass
from jaxopt_kernels.reference.storage import WHOLE, Storage, Stored, step_stored
from jaxopt_kernels.reference.tape import Tape, Taped

# As in cpp/ffi/cursor.cc.
_READS_PARAM, _WRITES_PARAM, _WRITES_UPDATE, _STOCHASTIC, _TRUNCATES, _MASTER, _SCALED, _GUARDED = (
    1 << bit for bit in range(8)
)
_FINDS_SCALES, _TAKES_SCALES = 256, 512

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    gradient: T
    param: T | None
    key: T | None  # For noise: the step's key, and the first element's index in the whole leaf.
    skip: T | None  # If true, the parameter and state stay as they are, and the update is zero.
    # A further factor for this leaf's gradient. It is kept out of the matrix of scalars, because
    # every leaf reads that matrix and would have to wait until this factor is known.
    factor: T | None
    state: tuple[T, ...]


class Outputs(NamedTuple, Generic[T]):
    param: T | None
    update: T | None
    state: tuple[T, ...]


def flat(leaves: Iterable[Inputs[T] | Outputs[T]]) -> list[T]:
    return [x for *first, state in leaves for x in (*first, *state) if x is not None]


def of_elements(inputs: Inputs[T]) -> list[T]:
    """The inputs that hold the leaf's values, codes or scales, and so are sharded with the leaf."""
    return flat([inputs._replace(key=None, skip=None, factor=None)])


def row_of(scalars: jax.Array, row: int) -> list[jax.Array]:
    """The scalars in one row of the matrix.

    Each is taken by a separate slice. XLA traces such a slice back to the scalar that went into the
    matrix, so the matrix itself is never made.
    """
    columns = range(scalars.shape[1])
    return [jax.lax.slice(scalars, (row, i), (row + 1, i + 1)).reshape(()) for i in columns]


def bytes_in(arrays: Iterable[ArrayType]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def spec_of_leaf(
    placing: Placing, types: Sequence[ArrayType], leaves: Sequence[Sequence[int]]
) -> list[shards.Spec]:
    """On an Auto mesh, chooses the spec with which each leaf is stepped.

    `leaves` lists the indices of each leaf's operands, with its state first and its gradient last.
    A leaf is stepped where its state is, which under ZeRO-1 is not where its parameter is.

    Packed codes are an exception. They may be split by rows alone merely because their words do not
    divide among the devices as the leaf's columns do. So if the spec of the other arrays would put
    the codes where they are, that spec is used.
    """
    whole = [[i for i in found if has_each_element(types[i], types[found[-1]])] for found in leaves]
    specs = placing.specs(whole)
    if not any(types[found[0]].dtype in PACKED for found in whole):
        return specs
    unpacked = placing.specs(
        [[i for i in found if types[i].dtype not in PACKED] for found in whole]
    )
    return [
        other if shards.spec_of(placing.typed(types[found[0]], other)) == spec else spec
        for found, spec, other in zip(whole, specs, unpacked, strict=True)
    ]


class LeafPlan(NamedTuple):
    row: int  # Which row of the step's scalars is this leaf's.
    storage: Storage
    rule_needs_param: bool
    writes_param: bool
    update_dtype: np.dtype | None  # None if the update is not written.
    guarded: bool = False  # Whether it takes a `skip` flag.
    has_factor: bool = False  # Whether it takes a `factor`.
    is_whole_step: bool = False  # Whether its update is the difference of two 16-bit values.
    factors: int = 0  # How many later scalings a revision has folded into it.
    # The shape of the whole leaf, if the arrays are shards of it. An element's noise depends on its
    # position in the whole leaf, and not in the shard.
    whole_shape: tuple[int, ...] | None = None
    about: About = About()
    stored: int = 0  # If the state is in files: this leaf's index among the leaves in them.
    tape: Tape | None = None  # What a kernel runs, if none is compiled for the rule.
    turn: int = 0  # See _xla/turns.py.
    # The names of the leaves whose gradients must be made before this leaf's turn.
    awaits: tuple[str, ...] = ()
    # If the leaf's shards share blocks of scaled state: the window of each array of its state. See
    # shared_blocks.py.
    windows: tuple[Window | None, ...] = ()
    # Whether a caller has already fetched those windows, and runs the two passes itself.
    is_opened: bool = False
    # The leaf's number of slots, if it follows another rule than the step's.
    slots: int | None = None
    # Whether this is the first of the two passes, which only finds the new scales.
    finds_scales: bool = False

    @property
    def reads_param(self) -> bool:
        return self.rule_needs_param or self.writes_param

    @property
    def is_changed_later(self) -> bool:
        """Whether the step could have added the update, but the program does something else."""
        return self.update_dtype is not None and not (self.writes_param or self.about.to_fusion)

    @property
    def flags(self) -> int:
        return (
            _READS_PARAM * self.reads_param
            | _WRITES_PARAM * self.writes_param
            | _WRITES_UPDATE * (self.update_dtype is not None)
            | _STOCHASTIC * (self.storage.rounding == "stochastic")
            | _TRUNCATES * (self.storage.rounding == "truncate")
            | _MASTER * self.storage.master
            | _SCALED * self.storage.scaled
            | _GUARDED * self.guarded
            | (_FINDS_SCALES if self.finds_scales else _TAKES_SCALES) * bool(self.windows)
        )

    def only_reading(self) -> "LeafPlan":
        """A plan that takes the same operands, but writes neither the parameter nor the update."""
        return self._replace(
            writes_param=False, update_dtype=None, rule_needs_param=self.reads_param
        )

    def coder(self, key: jax.Array | None) -> Coder:
        return Shard(key[2]) if self.windows and key is not None else WHOLE


@dataclasses.dataclass(frozen=True)
class Step(Operation):
    """Operands: a matrix of scalars, then each leaf's `Inputs`. Results: each leaf's `Outputs`.

    A row of the matrix holds a factor for the gradient, the rule's fields, and a tape's numbers.
    """

    rule: RuleClass
    slots: int
    leaves: tuple[LeafPlan, ...]
    # Every changed copy of a step keeps this, so that a revision can be told from another update.
    identity: object = dataclasses.field(default_factory=object, compare=False, kw_only=True)

    traits: ClassVar[dict[str, Any]] = {}  # Fields of its `Record`, which a subclass may set.

    # Whether the step is done with a gradient once it has written the new state. If not, it may
    # still read the gradient afterwards.
    ends_with_state: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule.__name__}, {len(self.leaves)} leaves, {self.backend})"

    @property
    def can_measure(self) -> bool:
        """Whether it can also give the norms of its updates and new parameters."""
        return False

    def update_type(self, index: int, gradient: ArrayType) -> ArrayType:
        """The type of the update of the leaf at `index`. The caller sets the dtype."""
        return gradient

    def state_count(self, leaf: LeafPlan) -> int:
        return leaf.storage.state_count(leaf.slots or self.slots)

    def inputs(self, operands: Iterable[T]) -> Iterator[Inputs[T]]:
        rest = iter(operands)
        for leaf in self.leaves:
            gradient = next(rest)
            param = next(rest) if leaf.reads_param else None
            key = next(rest) if leaf.storage.noisy else None
            skip = next(rest) if leaf.guarded else None
            factor = next(rest) if leaf.has_factor else None
            state = tuple(itertools.islice(rest, self.state_count(leaf)))
            yield Inputs(gradient, param, key, skip, factor, state)

    def with_factors_in_scalars(
        self, operands: Sequence[jax.Array]
    ) -> tuple[Self, Sequence[jax.Array]]:
        """Moves the leaves' `factor` operands into the scalars, since a kernel does not take them.

        If any leaf has a factor, every leaf gets a separate row of the matrix, and the row's first
        entry is multiplied by that leaf's factor. Returns the new step and its operands.
        """
        if not any(leaf.has_factor for leaf in self.leaves):
            return self, operands
        inputs = list(self.inputs(operands[1:]))
        rows = operands[0][np.array([leaf.row for leaf in self.leaves])]
        factors = jnp.stack([1.0 if x.factor is None else x.factor for x in inputs])
        scalars = jnp.hstack([rows[:, :1] * factors[:, None], rows[:, 1:]])
        leaves = (leaf._replace(row=i, has_factor=False) for i, leaf in enumerate(self.leaves))
        arrays = flat(x._replace(factor=None) for x in inputs)
        step = dataclasses.replace(self, leaves=tuple(leaves))
        return step, [scalars, *arrays, *operands[1 + len(flat(inputs)) :]]

    def outputs(self, results: Iterable[T]) -> Iterator[Outputs[T]]:
        rest = iter(results)
        for leaf in self.leaves:
            param = next(rest) if leaf.writes_param else None
            update = next(rest) if leaf.update_dtype is not None else None
            yield Outputs(param, update, tuple(itertools.islice(rest, self.state_count(leaf))))

    def result_types(self, *operands: ArrayType) -> list[ArrayType]:
        return flat(
            Outputs(
                param if leaf.writes_param else None,
                None
                if leaf.update_dtype is None
                else self.update_type(index, gradient).update(dtype=leaf.update_dtype),
                state,
            )
            for index, (leaf, (gradient, param, *_, state)) in enumerate(
                zip(self.leaves, self.inputs(operands[1:]), strict=True)
            )
        )

    @property
    def whole_steps(self) -> list[WholeStep]:
        places = zip(self.inputs(itertools.count(1)), self.outputs(itertools.count()), strict=True)
        return [
            WholeStep(
                *(leaf.about.name, self.identity, leaf.storage.master, leaf.factors),
                *(operands.gradient, operands.param, results.update, results.param),  # type: ignore[arg-type]
            )
            for leaf, (operands, results) in zip(self.leaves, places, strict=True)
            if leaf.is_whole_step
        ]

    def successors(self) -> Iterator[tuple[int, int]]:
        places = zip(self.inputs(itertools.count(1)), self.outputs(itertools.count()), strict=True)
        for operands, results in places:
            pairs = zip(
                (operands.param, *operands.state), (results.param, *results.state), strict=True
            )
            yield from ((old, new) for old, new in pairs if old is not None and new is not None)

    def state_bytes(self, leaf: LeafPlan, state: Sequence[ArrayType]) -> int:
        return bytes_in(state)

    def record(self, types: Sequence[ArrayType], overwritable: Sequence[Overwritable]) -> Record:
        leaves = (
            LeafRecord(
                about=leaf.about,
                shape=self.update_type(index, arrays.gradient).shape,
                state_bytes=self.state_bytes(leaf, arrays.state),
                writes_param=leaf.writes_param,
                writes_update=leaf.update_dtype is not None,
                undonated=("parameters",) * (leaf.writes_param and _any_undonated(free.param))
                + ("state",) * _any_undonated(*free.state),
                param=None if arrays.param is None else Kept.of(arrays.param),
                state=tuple(map(Kept.of, arrays.state)),
            )
            for index, (leaf, arrays, free) in enumerate(
                zip(self.leaves, self.inputs(types[1:]), self.inputs(overwritable[1:]), strict=True)
            )
        )
        name = "fuse" if self.rule is Taped else self.rule.__name__.lower()
        return Record(name, None, None, tuple(leaves), **self.traits)

    def reference_leaf(
        self,
        leaf: LeafPlan,
        scalars: list[jax.Array],
        inputs: Inputs[jax.Array],
        rows: jax.Array | None = None,
    ) -> Outputs[jax.Array]:
        """Steps one leaf in jnp. If the inputs hold only some of its rows, `rows` says which."""
        gradient, param, key, skip, factor, state = inputs
        g = gradient.astype(arithmetic_dtype(x.dtype for x in (scalars[0], *flat([inputs]))))
        g *= scalars[0] if factor is None else scalars[0] * factor

        def noise(stream: int) -> jax.Array:
            assert key is not None
            places = key[1] + rounding.element_indices(g.shape, leaf.whole_shape, rows)
            return rounding.noise(key[0], leaf.storage.salt, places, stream)

        if self.rule is Taped and leaf.tape:
            step = functools.partial(leaf.tape.run, scalars[1:])
        else:
            step = self.rule(*scalars[1 : 1 + len(self.rule._fields)]).step
        new_param, update, new_state = step_stored(
            step, leaf.storage, g, param, state, noise, leaf.coder(key)
        )
        if leaf.finds_scales:
            scales = Stored.of(leaf.storage, None, new_state).scales
            new_state = Stored.of(leaf.storage, None, state)._replace(scales=scales).state
        old = Outputs(
            param if leaf.writes_param else None,
            None if leaf.update_dtype is None else jnp.zeros((), leaf.update_dtype),
            state,
        )

        def stored(before: jax.Array | None, after: jax.Array) -> Any:
            if before is None:
                return None
            after = after.astype(before.dtype)
            return after if skip is None else jnp.where(skip, before, after)

        return Outputs(
            stored(old.param, new_param),
            stored(old.update, update),
            tuple(map(stored, state, new_state)),
        )

    def as_shards(
        self, wholes: Sequence[ArrayType], operands: Sequence[jax.Array]
    ) -> tuple[Self, list[jax.Array]]:
        """Inside `shard_map`: adapts the step and its operands to this device's shards.

        Each element then gets the same noise as it would if its leaf were not split.
        """
        leaves, inputs = list(self.leaves), list(self.inputs(operands[1:]))
        for index, (whole, leaf_inputs) in enumerate(zip(wholes, inputs, strict=True)):
            if leaf_inputs.key is not None:
                leaves[index] = leaves[index]._replace(whole_shape=whole.shape)
                inputs[index] = leaf_inputs._replace(
                    key=leaf_inputs.key.at[1].add(shards.first_element(whole))
                )
        arrays = [operands[0], *flat(inputs)]
        return dataclasses.replace(self, leaves=tuple(leaves)), [*arrays, *operands[len(arrays) :]]

    def pruned(
        self, used: Sequence[bool], operand_count: int, all_alive: bool = False
    ) -> tuple[Self, list[bool], list[bool]]:
        """Drops each unused update and parameter, and each leaf of which nothing is used."""
        leaves, operands, results = [], [True], []
        for leaf, wanted in zip(self.leaves, self.outputs(used), strict=True):
            alive = any((all_alive, wanted.param, wanted.update, *wanted.state))
            smaller = leaf._replace(
                writes_param=bool(wanted.param),
                update_dtype=leaf.update_dtype if wanted.update else None,
            )
            state = (alive,) * len(wanted.state)
            param = (alive and smaller.reads_param) if leaf.reads_param else None
            optional = leaf.storage.noisy, leaf.guarded, leaf.has_factor
            key, skip, factor = (alive if there else None for there in optional)
            operands += flat([Inputs(alive, param, key, skip, factor, state)])
            results += flat([wanted._replace(state=state)])
            if alive:
                leaves.append(smaller)
        operands += [True] * (operand_count - len(operands))
        return dataclasses.replace(self, leaves=tuple(leaves)), operands, results


def _any_undonated(*operands: Overwritable | None) -> bool:
    return any(operand is None or operand.is_undonated for operand in operands)
