"""What an operation becomes in a program: its kernel or its reference, whole or on each shard."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AxisType

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import entry, native, records, shards, whole_steps
from jaxopt_kernels._xla.operation import Lowering, Operation, Overwritable, require_reference
from jaxopt_kernels._xla.surroundings import Surroundings

Context: TypeAlias = Any  # JAX's class for it has no public name.
Function: TypeAlias = Callable[..., Sequence[jax.Array]]

_SHARDED = (
    "the arrays are spread over several devices in a way that the kernels cannot split, or that no "
    "argument of the step shows; pass arrays that are on one mesh, and split a table only along its "
    "first two axes"
)
_EXPORTED = (
    'an exported program must run where this package is not installed; pass backend="native" and '
    "export with `disabled_checks=jk.export_checks()`"
)


def reference(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs the reference. On an Explicit mesh it leaves the partitioning to XLA."""
    types = list(map(jax.typeof, operands))
    mesh = shards.explicit_mesh([*types, *(results := operation.result_types(*types))])
    if mesh is None:
        return operation.reference(*operands)
    shardings = [jax.NamedSharding(mesh, result.sharding.spec) for result in results]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *arrays: list(operation.reference(*arrays)),
            axes=mesh.explicit_axes,
            out_sharding=shardings,
        )(*operands)


def lower(ctx: Context, *operands: entry.Value, operation: Operation) -> Sequence[entry.Value]:
    """One rule serves all platforms, since JAX cannot export an uncached rule for each."""
    if any(own.memory_space == jax.memory.Space.Host for own in ctx.avals_out):
        entry.donate_within_each_memory(ctx.module_context.module)
    around = Surroundings(operation)
    used = around.used_results() or [True] * len(ctx.avals_out)
    kept, made = [True] * len(operands), used
    if any(used) and not all(used):
        operation, kept, made = operation.pruned(used, len(operands))
    results: Iterator[entry.Value] = iter(())
    if any(made):
        around.locate(kept)
        entry.donate_to_successors(ctx.module_context.module, around.stepped_arguments())
        results = iter(_lowered(_part(ctx, kept, made), _chosen(operands, kept), operation, around))
    # Only dead code reads the other results.
    dropped = _part(ctx, (), [not is_made for is_made in made])
    zeros = mlir.lower_fun(lambda: [jnp.zeros(x.shape, x.dtype) for x in dropped.avals_out])
    others = iter(zeros(dropped) if dropped.avals_out else ())
    return [next(results if is_made else others) for is_made in made]


def _chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(values, flags))


def _part(ctx: Context, operands: Sequence[bool], results: Sequence[bool]) -> Context:
    """The context for some of the operands and results, all typed as on the device."""
    avals_in, avals_out = (
        [kind.update(memory_space=jax.memory.Space.Device) for kind in _chosen(types, flags)]
        for types, flags in ((ctx.avals_in, operands), (ctx.avals_out, results))
    )
    return ctx.replace(avals_in=avals_in, avals_out=avals_out)


def _lowered(
    ctx: Context, operands: Sequence[entry.Value], operation: Operation, around: Surroundings
) -> Sequence[entry.Value]:
    site = _Site(ctx, operands, around)
    operation.check_devices(site.device_count)
    operation.warn(around)
    if around.program and operation.whole_steps:
        site.rounding = whole_steps.checked(around.program)
    functions: dict[str, Any] = {
        platform: site.function(operation.on_platform(platform), platform)
        for platform in ctx.platforms or ctx.module_context.platforms
    }
    function, *others = functions.values()
    if others:
        function = functools.partial(jax.lax.platform_dependent, **functions)
    return mlir.lower_fun(function)(ctx, *operands)


@dataclasses.dataclass(frozen=True)
class _Placed:
    """An operation, and its operands' types with the specs by which they are split."""

    operation: Operation
    types: Sequence[ArrayType]
    mesh: shards.Mesh = None  # None if a call gets this device's arrays as they are.


class _Site:
    """One operation's place in the program."""

    def __init__(self, ctx: Context, operands: Sequence[entry.Value], around: Surroundings) -> None:
        self._ctx, self._operands, self._axes = ctx, operands, ctx.module_context.axis_context
        self._arguments, self.around = entry.Arguments.of(ctx.module_context.module), around
        self._origins = list(map(around.origin, range(len(operands))))
        self.rounding: dict[
            str, str
        ] = {}  # By a leaf's name: what goes wrong with its whole steps.

    @property
    def device_count(self) -> int:
        is_manual = not isinstance(self._axes, mlir.ShardingContext)
        return self._axes.mesh.size if is_manual else self._axes.num_devices

    def function(self, operation: Operation, platform: str) -> Function:
        """What the operation becomes on one platform, as a function of its operands."""
        types = self._ctx.avals_in
        overwritable = list(map(self._arguments.overwritable, self._operands, self._origins))
        obstacle = slower = None
        has_kernel = operation.backend != "reference" and operation.runs_on(platform)
        if has_kernel:
            obstacle = self._obstacle(operation, platform)
        else:
            require_reference(
                operation.backend, "a tape runs only on a CPU, and on disk with at most 3 slots"
            )
        if operation.backend == "auto" and has_kernel and not obstacle:
            slower = operation.loses_to_reference(platform, types, self.around)
        runs_kernel = has_kernel and not (obstacle or slower)
        operation = operation.scheduled(types, self.around, runs_kernel)
        needs_shards = operation.needs_shards and obstacle != _EXPORTED and not native.is_plain
        placed = self._placed(operation, may_guess=runs_kernel or needs_shards)
        if not runs_kernel:
            whole = functools.partial(self._whole, platform=None, obstacle=obstacle, slower=slower)
            return self._in_parts(whole, operation, placed, overwritable)
        whole = functools.partial(self._whole, platform=platform)
        function = self._in_parts(whole, operation, placed, overwritable)
        return lambda *arrays: function(*operation.ordered(platform, self.around, *arrays))

    def _in_parts(
        self,
        whole: Callable[..., Function],
        operation: Operation,
        placed: _Placed | None,
        overwritable: Sequence[Overwritable],
    ) -> Function:
        """Leaves the parts that cannot be split to XLA, and runs the rest on shards."""
        types = self._ctx.avals_in
        splitting = (
            placed.operation.splitting_results(*placed.types) if placed and placed.mesh else ()
        )
        if placed is None or all(splitting) or not any(splitting):
            return whole(operation, types, placed, overwritable)

        def part(wanted: Sequence[bool], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
            own, kept, _ = operation.pruned(wanted, len(types))
            types_placed, types_given, free, operands = (
                _chosen(values, kept) for values in (placed.types, types, overwritable, arrays)
            )
            on_mesh = _Placed(own, types_placed, placed.mesh)
            return whole(own, types_given, on_mesh, free)(*operands)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            parts = {x: iter(part([own == x for own in splitting], arrays)) for x in (True, False)}
            return [next(parts[own]) for own in splitting]

        return function

    def _whole(
        self,
        operation: Operation,
        types: Sequence[ArrayType],
        placed: _Placed | None,
        overwritable: Sequence[Overwritable],
        platform: str | None,
        obstacle: str | None = None,
        slower: str | None = None,
    ) -> Function:
        """Without a platform it runs the reference."""
        if placed and placed.mesh and not placed.operation.splits(*placed.types):
            placed = None
        if platform and not placed:
            platform, obstacle = None, _SHARDED
        if obstacle:
            require_reference(operation.backend, obstacle)

        lowering = Lowering(platform, tuple(overwritable), self._squeezed) if platform else None

        def run_here(own: Operation, *arrays: jax.Array) -> list[jax.Array]:
            return list(own.kernel(lowering, *arrays) if lowering else own.reference(*arrays))

        record = operation.record(types, overwritable)
        leaves = (
            leaf._replace(rounding=self.rounding.get(leaf.about.name)) for leaf in record.leaves
        )
        record = record._replace(leaves=tuple(leaves))

        @records.naming(record._replace(platform=platform, obstacle=obstacle, slower=slower))
        def function(*arrays: jax.Array) -> Sequence[jax.Array]:
            if placed is None:
                return reference(operation, *arrays)
            if placed.mesh is None:
                return run_here(operation, *arrays)
            results = placed.operation.result_types(*placed.types)
            with jax.sharding.use_abstract_mesh(placed.mesh):
                return jax.shard_map(
                    lambda *own: list(placed.operation.on_shards(run_here, placed.types, *own)),
                    in_specs=tuple(own.sharding.spec for own in placed.types),
                    out_specs=[own.sharding.spec for own in results],
                    axis_names={*placed.mesh.explicit_axes, *placed.mesh.auto_axes},
                    check_vma=False,
                )(*arrays)

        return function

    @functools.cached_property
    def _squeezed(self) -> bool:
        """Whether the largest operand that is an argument has lost a leading axis."""
        arguments = [
            (own.size, origin.squeezed)
            for own, origin in zip(self._ctx.avals_in, self._origins, strict=True)
            if origin.argument is not None and origin.is_argument and isinstance(own.size, int)
        ]
        return max(arguments, default=(0, False))[1]

    def _obstacle(self, operation: Operation, platform: str) -> str | None:
        if operation.backend == "auto" and self._ctx.module_context.lowering_parameters.for_export:
            return _EXPORTED
        missing = native.missing_kernels(platform)
        if missing and platform == "cuda" and operation.backend == "auto":
            native.warn_once(f"The optimizer runs on the slower jnp reference, because {missing}.")
        return missing

    def _placed(self, operation: Operation, may_guess: bool) -> _Placed | None:
        """None if a custom call would make XLA gather the operands on every device."""
        types = self._ctx.avals_in
        if mesh := shards.explicit_mesh([*types, *self._ctx.avals_out]):
            is_known = all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
            return _Placed(operation, types, mesh) if is_known else None
        if not isinstance(self._axes, mlir.ShardingContext):
            sizes = self._axes.mesh.shape
            is_local = all(n == 1 or axis in self._axes.manual_axes for axis, n in sizes.items())
            return _Placed(operation, types) if is_local else None
        if self.device_count == 1:
            return _Placed(operation, types)
        if not (may_guess and self._arguments.mesh_shape):
            return None
        guess = operation.placed(self, *types)
        return guess and _Placed(*guess, self._mesh(AxisType.Auto))

    def _mesh(self, kind: AxisType) -> shards.Mesh:
        shape = self._arguments.mesh_shape
        # A type's own mesh also names the kind of device, and JAX compares that.
        meshes = (own.sharding.mesh for own in self._ctx.avals_in)
        plain = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))
        mesh = next((own for own in meshes if dict(own.shape) == shape), plain)
        return mesh.update(axis_types=(kind,) * len(shape))

    def specs(self, candidates: Sequence[Sequence[int]]) -> list[shards.Spec]:
        likely = self._arguments.likely_specs([self._ctx.avals_in[i].shape for i, *_ in candidates])
        known = (
            (self._arguments.known_spec(self._operands[i], self._origins[i]) for i in own)
            for own in candidates
        )
        return [
            next((spec for spec in own if spec is not None), guess)
            for own, guess in zip(known, likely, strict=True)
        ]

    def likely_specs(self, shapes: Sequence[tuple[int, ...]]) -> list[shards.Spec]:
        return self._arguments.likely_specs(shapes)

    def batch_axes(self, operand: int) -> shards.Axes:
        known = self._arguments.known_spec(self._operands[operand], self._origins[operand])
        size = self._ctx.avals_in[operand].shape[0]
        return known[0] if known else self._arguments.first_axes.get(size, ())

    def typed(self, own: ArrayType, spec: shards.Spec = ()) -> ArrayType:
        return shards.split_as(own, spec, self._explicit_mesh)

    @functools.cached_property
    def _explicit_mesh(self) -> shards.Mesh:
        return self._mesh(AxisType.Explicit)
