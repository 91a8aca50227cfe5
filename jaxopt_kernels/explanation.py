"""Says what a compiled step does with each leaf, and what keeps it from doing less."""

import collections
import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from jaxopt_kernels._common.types import Tree
from jaxopt_kernels._dense.dense_step import NOT_ADDED, OLD_VALUES_READ
from jaxopt_kernels._tables.sparse_gradient import ALSO_BUILT_DENSE
from jaxopt_kernels._xla import native, records
from jaxopt_kernels._xla.copies import Copy, Program
from jaxopt_kernels._xla.memory import Memory, memory_of
from jaxopt_kernels._xla.records import LeafRecord, Record, listed

_SMALLEST_COPY = 1024  # Elements. XLA copies counts and other small arrays as a matter of course.

_NOT_DONATED = (
    "not donated, so every step writes new arrays; list the {} in the outermost jit's "
    "`donate_argnums`, and return the new values"
)
_COPIED = (
    "XLA copies the whole array, to keep its old value for a later reader or to pass it through a "
    "branch; outside the loss, read the new parameters and state and not the old"
)
# Optax's wrappers often cause these three findings, so the advice for them also names this
# package's wrappers, which do not.
_MENDED_BY_WRAPPERS = (NOT_ADDED, OLD_VALUES_READ, _COPIED)
_WRAPPERS = {
    "MultiSteps": "to accumulate gradients, use jk.MultiSteps",
    "apply_if_finite": "to skip steps that are not finite, use jk.apply_if_finite",
}
_NOT_KNOWN = (
    "This is without the compiled program, so it leaves out the peak of memory, any copy that XLA "
    "adds, and a dense gradient that is built for another reader."
)
_ALSO_READ = (
    "the updates are read as well as applied, so the kernel must write them; to log their "
    "norm, use jk.global_norm"
)
_UNREADABLE = (
    "this version of XLA writes its programs in a way that `explain` cannot read, so it may have "
    "missed a copy; report the version of JAX"
)


@dataclasses.dataclass(frozen=True)
class Group:
    """Describes leaves that a step treats alike. `backend` is "cpu", "cuda" or "reference".

    `in_place` says that the parameters and state are overwritten in one pass, with no copy.
    `state_in` is "device", "host" or "disk", and `state_bytes` counts all shards. `passes` is
    how often `fuse` goes over each leaf, or 0 if that is left to XLA.

    >>> tx, params = jk.lion(0.1), {"w": jnp.ones(8)}
    >>> (group,) = jk.explain(jax.jit(tx.update), params, tx.init(params), params).groups
    >>> group.rule, group.leaves, group.state_bytes, group.in_place
    ('lion', ('w',), 32, False)
    """

    rule: str
    backend: str
    instruction_set: str | None
    in_place: bool
    sparse: bool
    state_in: str
    state_bytes: int
    leaves: tuple[str, ...]
    passes: int = 1

    def __str__(self) -> str:
        backend = self.backend + (f" ({self.instruction_set})" if self.instruction_set else "")
        passes = f", in {self.passes} passes" if self.passes > 1 else ""
        return (
            f"{self.rule} on {backend}, {'in place' if self.in_place else 'NOT in place'}, "
            f"{'sparse' if self.sparse else 'dense'} gradient, {self.state_bytes:,} bytes of state "
            f"on the {self.state_in}{passes}: {listed(self.leaves)}"
        )


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that costs speed, memory or accuracy, and the leaves or arguments that it is about.

    `kind` is "fallback", "donation", "copy", "second pass", "dense gradient", "rounding",
    "no effect", "left to XLA" or "unknown".

    >>> tx, params = jk.sgd(0.1), {"z": jnp.ones(8, jnp.complex64)}
    >>> print(jk.explain(jax.jit(tx.update), params, tx.init(params)).findings[0])
    fallback: z
      cause: the leaf is complex64, which has no kernel.
      mend: use float32, bfloat16 or float16.
    """

    kind: str
    cause: str
    mend: str
    subjects: tuple[str, ...]

    def __str__(self) -> str:
        parts = f"cause: {self.cause}.", f"mend: {self.mend}."
        lines = (
            textwrap.fill(p, 100, initial_indent="  ", subsequent_indent="    ") for p in parts
        )
        return "\n".join([f"{self.kind}: {listed(self.subjects)}", *lines])


@dataclasses.dataclass(frozen=True)
class SlotFormat:
    """How `fuse` with precision keywords stores one field of the state for some leaves, and why.

    >>> tx, params = jk.fuse(optax.adagrad(0.1), state_dtype="int8"), {"w": jnp.ones((64, 128))}
    >>> print(*jk.explain(jax.jit(tx.update), params, tx.init(params), params).slots)
    0/sum_of_squares as unsigned 8-bit codes, since it cannot be negative: w
    """

    field: str
    format: str
    reason: str
    leaves: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.field} as {self.format}, since {self.reason}: {listed(self.leaves)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. It is `ok`, and truthy, if it has groups and no findings.

    Its `memory` is the step's peak, and its `slots` are the formats that `fuse` chose. A report
    from `explaining` has `saw_compiled_program` false, and then all of its `memory` is zero.

    >>> report = jk.explain(jax.jit(jnp.sin), 1.0)
    >>> report.ok, report
    (False, No optimizer of jaxopt_kernels runs in this program.)
    """

    groups: tuple[Group, ...]
    findings: tuple[Finding, ...]
    memory: Memory = dataclasses.field(default_factory=Memory, compare=False)
    slots: tuple[SlotFormat, ...] = ()
    saw_compiled_program: bool = True

    @property
    def ok(self) -> bool:
        return bool(self.groups) and not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        summary = self.memory if self.saw_compiled_program else textwrap.fill(_NOT_KNOWN, 100)
        if not self.groups:
            summary = "No optimizer of jaxopt_kernels runs in this program."
        return "\n".join(map(str, (*self.groups, *self.slots, summary, *self.findings)))


def explain(fn: Any, /, *args: Tree, **kwargs: Tree) -> Report:
    """Compiles a step of `jax.jit` or `nnx.jit` for these arguments, and reports on that program.

    The step does not run, and nothing is donated. Print the report, or assert on it. If a library
    hides the `jit` from you, use `explaining`.

    Args:
        fn: The jitted step, as you call it.
        *args: Its arguments, or their shapes from `jax.eval_shape`.
        **kwargs: Its keyword arguments.

    >>> tx, params = jk.adam(0.1), {"w": jnp.ones(8)}
    >>> def step(params, state, gradients):
    ...     updates, state = tx.update(gradients, state, params)
    ...     return optax.apply_updates(params, updates), state
    >>> args = params, tx.init(params), params
    >>> [finding.kind for finding in jk.explain(jax.jit(step), *args).findings]
    ['donation']
    >>> report = jk.explain(jax.jit(step, donate_argnums=(0, 1)), *args)
    >>> report.ok, report.groups[0].rule, report.groups[0].state_bytes
    (True, 'adam', 64)
    """
    if not hasattr(fn, "lower"):
        raise TypeError(
            f"`fn` must be the step as you call it, from `jax.jit` or `nnx.jit`, but is {fn!r}. "
            "If a library compiles the step for you, run it inside `with jk.explaining():`."
        )
    lowered = fn.lower(*args, **kwargs)
    lowered = getattr(lowered, "lowered", lowered)  # NNX and Equinox wrap JAX's.
    found = records.found_in(lowered.as_text(debug_info=True))
    compiled = lowered.compile()
    program = Program(compiled.as_text())
    leaves = [leaf for record in found for leaf in record.leaves]
    copies = [
        copy
        for copy in program.copies()
        if math.prod(copy.shape) >= _SMALLEST_COPY
        and (copy.feeds or any(program.may_be(copy.shape, leaf.shape) for leaf in leaves))
    ]
    return _report(found, copies, program, memory_of(compiled, found))


def report_without_program(found: Sequence[Record]) -> Report:
    """Makes a report from the operations' records alone, when there is no compiled program."""
    return _report(found, (), None, Memory())


def _report(
    found: Sequence[Record], copies: Sequence[Copy], program: Program | None, memory: Memory
) -> Report:
    leaves = [leaf for record in found for leaf in record.leaves]
    used = {name for leaf in leaves for name in leaf.about.wrappers}
    unused_wrappers = [advice for name, advice in _WRAPPERS.items() if name not in used]
    findings = collections.defaultdict(list)
    for kind, obstacle, subject in _obstacles(found, copies, program):
        cause, _, mend = obstacle.partition("; ")
        mends = [mend, *unused_wrappers] if obstacle in _MENDED_BY_WRAPPERS else [mend]
        findings[kind, cause, "; ".join(mends)].append(subject)
    slots = collections.defaultdict(list)
    for leaf in leaves:
        for slot in leaf.about.slots:
            slots[slot].append(leaf.about.name)
    return Report(
        tuple(_groups(found, copies, program)),
        tuple(Finding(*key, tuple(dict.fromkeys(names))) for key, names in findings.items()),
        memory,
        tuple(SlotFormat(*slot, tuple(names)) for slot, names in slots.items()),
        saw_compiled_program=program is not None,
    )


def _groups(
    found: Sequence[Record], copies: Sequence[Copy], program: Program | None
) -> Iterator[Group]:
    groups = collections.defaultdict(list)
    copied = {copy.shape for copy in copies}
    for record in found:
        for leaf in record.leaves:
            one_pass = (leaf.writes_param or record.platform is None) and not record.slower
            may_be_copied = program is not None and (
                not program.shows(record) or any(program.may_be(x, leaf.shape) for x in copied)
            )
            key = (
                leaf.about.rule or record.name,
                record.platform or "reference",
                native.cpu.active_instruction_set() if record.platform == "cpu" else None,
                one_pass and not (leaf.undonated or may_be_copied),
                record.sparse and not leaf.about.to_sparsity,
                record.state_in,
            )
            groups[key, leaf.about.passes].append(leaf)
    for (key, passes), leaves in groups.items():
        names = tuple(dict.fromkeys(leaf.about.name for leaf in leaves))
        yield Group(*key, sum(leaf.state_bytes for leaf in leaves), names, passes)


def _obstacles(
    found: Sequence[Record], copies: Sequence[Copy], program: Program | None
) -> Iterator[tuple[str, str, str]]:
    """Yields each finding as its kind, a text of the form "cause; mend", and one subject."""
    for record in found:
        if record.obstacle and not record.leaves:
            yield "fallback", record.obstacle, record.name
        for leaf in record.leaves:
            by_kind = {
                "fallback": leaf.about.to_kernel or record.obstacle,
                "left to XLA": leaf.about.to_tape,
                "no effect": leaf.about.to_precision,
                "dense gradient": leaf.about.to_sparsity or _also_dense(record, leaf, program),
                "copy": record.slower if record.slower == OLD_VALUES_READ else None,
                "donation": _NOT_DONATED.format(" and the ".join(leaf.undonated))
                if leaf.undonated and not record.obstacle
                else None,
                "second pass": _second_pass(record, leaf),
                "rounding": leaf.rounding,
                "unknown": _UNREADABLE if program and not program.shows(record) else None,
            }
            yield from ((kind, text, leaf.about.name) for kind, text in by_kind.items() if text)
    parts = {part for record in found for leaf in record.leaves for part in leaf.undonated}
    undonated = sorted(parts) or ["parameters", "state"]
    for copy in copies:
        subject = copy.argument or f"an array of shape {copy.shape}"
        if copy.donated:
            yield "copy", _COPIED, subject
        else:
            yield "donation", _NOT_DONATED.format(" and the ".join(undonated)), subject


def _also_dense(record: Record, leaf: LeafRecord, program: Program | None) -> str | None:
    is_sparse = record.sparse and record.platform and math.prod(leaf.shape) >= _SMALLEST_COPY
    return ALSO_BUILT_DENSE if is_sparse and program and program.scatters_into(leaf.shape) else None


def _second_pass(record: Record, leaf: LeafRecord) -> str | None:
    if record.slower not in (None, OLD_VALUES_READ):
        return record.slower
    if not leaf.writes_update or not (record.platform or record.slower):
        return None
    return _ALSO_READ if leaf.writes_param else leaf.about.to_fusion or NOT_ADDED
