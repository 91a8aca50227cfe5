"""The JAX primitive that runs an `Operation`.

Whatever touches `jax.interpreters`, or differs between JAX versions, is in this module.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import entry, native, records, shards, value_checks
from jaxopt_kernels._xla.operation import (
    Batch,
    Lowering,
    Operation,
    Overwritable,
    Tangents,
    require_reference,
)

JitTracer: TypeAlias = jax.Array  # A value that `jit` is staging into a program.
# JAX's own classes, which have no public names.
LoweringContext: TypeAlias = Any
MlirValue: TypeAlias = Any
MemorySpace: TypeAlias = Any

_SHARDED = (
    "the arrays are spread over several devices, neither inside a shard_map nor on an Explicit mesh "
    "in a way that the kernels can split; use an Explicit mesh, and split a table by rows"
)
_DIFFERENTIATED = (
    "the kernels cannot be differentiated; if no derivative should pass through the step, put "
    "`jax.lax.stop_gradient` on its inputs"
)
_BATCHED = (
    "`vmap` gives each member its own step count, hyperparameters, norm or noise; leave those "
    'unbatched, or pass backend="native" to run the kernel on one member after another'
)
_EXPORTED = (
    'an exported program must run where this package is not installed; pass backend="native" and '
    "export with `disabled_checks=jk.export_checks()`"
)

_primitive = Primitive("jaxopt_kernels")
_primitive.multiple_results = True

_retype = Primitive("jaxopt_kernels_retype")
_retype.def_impl(lambda array, space: array)
_retype.def_abstract_eval(lambda array, space: array.update(memory_space=space))
mlir.register_lowering(_retype, lambda ctx, array, space: [array])


def run(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    return _primitive.bind(*operands, operation=operation)


def is_jit_tracer(value: object) -> TypeGuard[JitTracer]:
    """Whether the value is being staged into a program, with no `vmap` or `grad` on top."""
    return isinstance(value, pe.DynamicJaxprTracer)


def moved(
    arrays: Sequence[jax.Array], source: MemorySpace, target: MemorySpace
) -> tuple[jax.Array, ...]:
    """Inside an operation: copies arrays from one memory space to another.

    JAX refuses to slice an array whose type says host memory, though XLA can. So inside an
    operation every array is typed as on the device, and gets its true type only for the copy.
    """
    copies = (jax.device_put(_retype.bind(x, space=source), target) for x in arrays)
    return tuple(_retype.bind(x, space=jax.memory.Space.Device) for x in copies)


def _reference(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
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


@functools.partial(jax.jit, static_argnums=0)
def _compiled(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    if not any(map(is_jit_tracer, operands)):
        # `jax.debug_nans` is running this again, a step at a time, to find the NaN.
        return _reference(operation, *operands)
    return _primitive.bind(*operands, operation=operation)


def _eager(*operands: jax.Array, operation: Operation) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(operation, *operands)


def _result_types(*operands: ArrayType, operation: Operation) -> list[ArrayType]:
    return [result.update(weak_type=False) for result in operation.result_types(*operands)]


def _sees_whole_arrays(axis_context: Any) -> bool:
    """Whether a custom call gets this device's data as it is; otherwise XLA would all-gather."""
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices == 1
    sizes = axis_context.mesh.shape
    return all(size == 1 or axis in axis_context.manual_axes for axis, size in sizes.items())


def _obstacle(ctx: LoweringContext, platform: str, operation: Operation) -> str | None:
    if operation.backend == "auto" and ctx.module_context.lowering_parameters.for_export:
        return _EXPORTED
    missing = native.missing_kernels(platform)
    if missing and platform == "cuda" and operation.backend == "auto":
        native.warn_once(f"The optimizer runs on the slower jnp reference, because {missing}.")
    return missing


def _on_device(types: Sequence[ArrayType]) -> list[ArrayType]:
    return [own.update(memory_space=jax.memory.Space.Device) for own in types]


def _lower(ctx: LoweringContext, *operands: MlirValue, operation: Operation) -> Sequence[MlirValue]:
    """One rule serves all platforms, since JAX cannot export an uncached rule for each."""
    if any(own.memory_space == jax.memory.Space.Host for own in ctx.avals_out):
        entry.donate_within_each_memory(ctx.module_context.module)
    ctx = ctx.replace(avals_in=_on_device(ctx.avals_in), avals_out=_on_device(ctx.avals_out))
    functions = {
        platform: _as_function(ctx, operands, operation, platform)
        for platform in ctx.platforms or ctx.module_context.platforms
    }
    function, *others = functions.values()
    if others:
        function = functools.partial(jax.lax.platform_dependent, **functions)
    return mlir.lower_fun(function)(ctx, *operands)


def _as_function(
    ctx: LoweringContext, operands: Sequence[MlirValue], operation: Operation, platform: str
) -> Any:
    """What the operation becomes on one platform, as a function of its operands."""
    axes = ctx.module_context.axis_context
    operation.check_devices(
        axes.num_devices if isinstance(axes, mlir.ShardingContext) else axes.mesh.size
    )
    mesh = shards.explicit_mesh([*ctx.avals_in, *ctx.avals_out])
    if mesh is None:
        local = _sees_whole_arrays(axes)
    else:
        local = all(mesh.shape[axis] == 1 for axis in mesh.auto_axes) and operation.splits(
            *ctx.avals_in
        )
    lowering, obstacle, overwritable = None, None, tuple(map(entry.overwritable, operands))
    if operation.backend != "reference":
        if obstacle := _obstacle(ctx, platform, operation) if local else _SHARDED:
            require_reference(operation.backend, obstacle)
        else:
            lowering = Lowering(platform, overwritable)

    def run_here(own: Operation, *arrays: jax.Array) -> list[jax.Array]:
        return list(own.kernel(lowering, *arrays) if lowering else own.reference(*arrays))

    record = operation.record(ctx.avals_in, overwritable)

    @records.naming(record._replace(platform=platform if lowering else None, obstacle=obstacle))
    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        if not local:
            return _reference(operation, *arrays)
        if mesh is None:
            return run_here(operation, *arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                lambda *own: list(operation.on_shards(run_here, ctx.avals_in, *own)),
                in_specs=tuple(aval.sharding.spec for aval in ctx.avals_in),
                out_specs=[aval.sharding.spec for aval in ctx.avals_out],
                axis_names={*mesh.explicit_axes, *mesh.auto_axes},
                check_vma=False,
            )(*arrays)

    return function


def _standing_in(operation: Operation, operands: Sequence[jax.Array], obstacle: str) -> Any:
    """Names the reference where a transformation puts it in an operation's place."""
    record = operation.record(list(map(jax.typeof, operands)), [Overwritable.NO] * len(operands))
    return records.naming(record._replace(obstacle=obstacle))


def _zero_tangent(value: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _jvp(primals: Any, tangents: Any, *, operation: Operation) -> Any:
    tangents = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    if not moving:
        results = run(operation, *primals)
        return results, list(map(_zero_tangent, results))
    if own := operation.jvp(primals, tangents):
        return own[0], [_zero_tangent(x) if t is None else t for x, t in zip(*own, strict=True)]
    require_reference(operation.backend, _DIFFERENTIATED)

    # A zero tangent stays symbolic: times an infinite derivative it would be NaN.
    def of_moving(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, values, strict=True))
        return list(_reference(operation, *(replaced.get(i, x) for i, x in enumerate(primals))))

    with _standing_in(operation, primals, _DIFFERENTIATED):
        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Any, *operands: Any, operation: Operation) -> Tangents:
    return operation.transposed(list(map(ad.instantiate_zeros, cotangents)), operands)


def _batch(axis: Any, operands: Any, dims: Any, *, operation: Operation) -> Any:
    if all(dim is None for dim in dims):
        unbatched = run(operation, *operands)
        return unbatched, [None] * len(unbatched)

    def leading(i: int) -> jax.Array:
        return batching.bdim_at_front(operands[i], dims[i], axis.size, axis.explicit_mesh_axis)

    results = operation.batched(Batch(operands, dims, leading))
    if results is None and operation.backend == "native":
        results = jax.lax.map(
            lambda one: run(operation, *one), list(map(leading, range(len(dims))))
        )
    elif results is None:
        with _standing_in(operation, operands, _BATCHED):
            results = jax.vmap(functools.partial(_reference, operation), in_axes=tuple(dims))(
                *operands
            )
    return results, [0] * len(results)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # Newer versions of JAX pass one more argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    operation, operands, results = eqn.params["operation"].pruned(used, len(eqn.invars))
    return operands, eqn.replace(
        invars=[var for var, kept in zip(eqn.invars, operands, strict=True) if kept],
        outvars=[var for var, kept in zip(eqn.outvars, results, strict=True) if kept],
        params={"operation": operation},
    )


_primitive.def_impl(_eager)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
value_checks.register(_primitive)
batching.fancy_primitive_batchers[_primitive] = _batch
pe.dce_rules[_primitive] = _prune
# Not cacheable: the lowering looks at where its operands come from.
mlir.register_lowering(_primitive, _lower, cacheable=False)
