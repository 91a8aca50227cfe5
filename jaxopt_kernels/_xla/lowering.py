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
    """The primitive's lowering rule.

    This one rule serves all platforms, because JAX cannot export a primitive that has a separate
    uncached rule for each platform.
    """
    if any(result_type.memory_space == jax.memory.Space.Host for result_type in ctx.avals_out):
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
    # The results that were pruned away are read only by dead code, so zeros can stand for them.
    dropped = _part(ctx, (), [not is_made for is_made in made])
    zeros = mlir.lower_fun(lambda: [jnp.zeros(x.shape, x.dtype) for x in dropped.avals_out])
    others = iter(zeros(dropped) if dropped.avals_out else ())
    return [next(results if is_made else others) for is_made in made]


def _chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(values, flags))


def _part(ctx: Context, operands: Sequence[bool], results: Sequence[bool]) -> Context:
    """Returns a context for the flagged operands and results, all typed as in device memory."""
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
    # None if no `shard_map` is needed, because the operands are already one device's arrays.
    mesh: shards.Mesh = None


class _Site:
    """One operation's place in the program."""

    def __init__(self, ctx: Context, operands: Sequence[entry.Value], around: Surroundings) -> None:
        self._ctx, self._operands, self._axes = ctx, operands, ctx.module_context.axis_context
        self._arguments, self.around = entry.Arguments.of(ctx.module_context.module), around
        self._origins = list(map(around.origin, range(len(operands))))
        # Maps a leaf's name to what goes wrong with its whole steps.
        self.rounding: dict[str, str] = {}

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
        """Runs the parts of the operation that can be split on shards, and leaves the rest to XLA.

        `whole` is `_whole` with its keywords bound. It is called once for each of the two parts, or
        just once if the operation need not be divided.
        """
        types = self._ctx.avals_in
        splitting = (
            placed.operation.splitting_results(*placed.types) if placed and placed.mesh else ()
        )
        if placed is None or all(splitting) or not any(splitting):
            return whole(operation, types, placed, overwritable)

        def part(wanted: Sequence[bool], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
            pruned, kept, _ = operation.pruned(wanted, len(types))
            types_placed, types_given, free, operands = (
                _chosen(values, kept) for values in (placed.types, types, overwritable, arrays)
            )
            on_mesh = _Placed(pruned, types_placed, placed.mesh)
            return whole(pruned, types_given, on_mesh, free)(*operands)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            parts = {
                x: iter(part([splits == x for splits in splitting], arrays)) for x in (True, False)
            }
            return [next(parts[splits]) for splits in splitting]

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
        """Returns a function that runs the operation undivided, under the name of its record.

        It runs the kernel for `platform`. It runs the reference if `platform` is None, or if the
        kernel cannot run on the operands as they are split.
        """
        if placed and placed.mesh and not placed.operation.splits(*placed.types):
            placed = None
        if platform and not placed:
            platform, obstacle = None, _SHARDED
        if obstacle:
            require_reference(operation.backend, obstacle)

        lowering = Lowering(platform, tuple(overwritable), self._squeezed) if platform else None

        def run_here(local_operation: Operation, *arrays: jax.Array) -> list[jax.Array]:
            return list(
                local_operation.kernel(lowering, *arrays)
                if lowering
                else local_operation.reference(*arrays)
            )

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
                    lambda *local_arrays: list(
                        placed.operation.on_shards(run_here, placed.types, *local_arrays)
                    ),
                    in_specs=tuple(operand_type.sharding.spec for operand_type in placed.types),
                    out_specs=[result_type.sharding.spec for result_type in results],
                    axis_names={*placed.mesh.explicit_axes, *placed.mesh.auto_axes},
                    check_vma=False,
                )(*arrays)

        return function

    @functools.cached_property
    def _squeezed(self) -> bool:
        """Whether the largest operand that is an argument has lost a leading axis."""
        arguments = [
            (operand_type.size, origin.squeezed)
            for operand_type, origin in zip(self._ctx.avals_in, self._origins, strict=True)
            if origin.argument is not None
            and origin.is_argument
            and isinstance(operand_type.size, int)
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
        """Works out how the operands are split, so that each device can work on its own part.

        It returns None if that is not known. A custom call would then make XLA gather the operands
        on every device. On an Auto mesh, the split can only be guessed, and only if `may_guess`.
        """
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
        # The mesh in an operand's type also names the kind of device, which JAX checks when it
        # compares meshes. So use such a mesh if one has the right shape.
        meshes = (operand_type.sharding.mesh for operand_type in self._ctx.avals_in)
        plain = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))
        mesh = next((candidate for candidate in meshes if dict(candidate.shape) == shape), plain)
        return mesh.update(axis_types=(kind,) * len(shape))

    def specs(self, candidates: Sequence[Sequence[int]]) -> list[shards.Spec]:
        likely = self._arguments.likely_specs([self._ctx.avals_in[i].shape for i, *_ in candidates])
        known = (
            (self._arguments.known_spec(self._operands[i], self._origins[i]) for i in indices)
            for indices in candidates
        )
        return [
            next((spec for spec in known_specs if spec is not None), guess)
            for known_specs, guess in zip(known, likely, strict=True)
        ]

    def likely_specs(self, shapes: Sequence[tuple[int, ...]]) -> list[shards.Spec]:
        return self._arguments.likely_specs(shapes)

    def batch_axes(self, operand: int) -> shards.Axes:
        known = self._arguments.known_spec(self._operands[operand], self._origins[operand])
        size = self._ctx.avals_in[operand].shape[0]
        return known[0] if known else self._arguments.first_axes.get(size, ())

    def typed(self, array_type: ArrayType, spec: shards.Spec = ()) -> ArrayType:
        return shards.split_as(array_type, spec, self._explicit_mesh)

    @functools.cached_property
    def _explicit_mesh(self) -> shards.Mesh:
        return self._mesh(AxisType.Explicit)
