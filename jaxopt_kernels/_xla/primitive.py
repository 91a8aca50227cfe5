"""The JAX primitive that runs an `Operation`.

Here are its rules for JAX's transformations. lowering.py has the rule that makes it a program.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._xla import lowering, native, records, value_checks, whole_steps
from jaxopt_kernels._xla.members import Members
from jaxopt_kernels._xla.operation import (
    Batch,
    Operation,
    Overwritable,
    Tangents,
    require_reference,
)

JitTracer: TypeAlias = jax.Array  # A value that `jit` is staging into a program.
MemorySpace: TypeAlias = Any  # JAX's class for it has no public name.

_DIFFERENTIATED = (
    "the kernels cannot be differentiated; if no derivative should pass through the step, put "
    "`jax.lax.stop_gradient` on its inputs"
)

_primitive = Primitive("jaxopt_kernels")
_primitive.multiple_results = True

_retype = Primitive("jaxopt_kernels_retype")
_retype.def_impl(lambda array, space: array)
_retype.def_abstract_eval(lambda array, space: array.update(memory_space=space))
mlir.register_lowering(_retype, lambda ctx, array, space: [array])


def run(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    if not native.takes_shortcuts(operation.backend):
        operation = dataclasses.replace(operation, backend="reference")
    return _primitive.bind(*operands, operation=operation)


def is_jit_tracer(value: object) -> TypeGuard[JitTracer]:
    """Whether the value is being staged into a program, with no `vmap` or `grad` on top."""
    return isinstance(value, pe.DynamicJaxprTracer)


def is_staged(value: object) -> TypeGuard[jax.Array]:
    """Whether the value is being staged into a program, perhaps under one or more `vmap`s."""
    return is_staged(value.val) if type(value).__name__ == "BatchTracer" else is_jit_tracer(value)  # type: ignore[attr-defined]


def moved(
    arrays: Sequence[jax.Array], source: MemorySpace, target: MemorySpace
) -> tuple[jax.Array, ...]:
    """Inside an operation: copies arrays from one memory space to another.

    JAX refuses to slice an array whose type says host memory, though XLA can. So inside an
    operation every array is typed as on the device, and gets its true type only for the copy.
    """
    copies = (jax.device_put(_retype.bind(x, space=source), target) for x in arrays)
    return tuple(_retype.bind(x, space=jax.memory.Space.Device) for x in copies)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    if not any(map(is_jit_tracer, operands)):
        # `jax.debug_nans` is running this again, a step at a time, to find the NaN.
        return lowering.reference(operation, *operands)
    return _primitive.bind(*operands, operation=operation)


def _eager(*operands: jax.Array, operation: Operation) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(operation, *operands)


def _result_types(*operands: ArrayType, operation: Operation) -> list[ArrayType]:
    return [result.update(weak_type=False) for result in operation.result_types(*operands)]


def _standing_in(operation: Operation, operands: Sequence[jax.Array], obstacle: str) -> Any:
    """Returns a named scope in which to run the reference in the place of an operation.

    A transformation such as `jvp` replaces the operation before it is lowered. The scope's name
    leads `explain` to a record, which gives `obstacle` as the reason.
    """
    record = operation.record(list(map(jax.typeof, operands)), [Overwritable.NO] * len(operands))
    return records.naming(record._replace(obstacle=obstacle))


def zeros(kind: ArrayType) -> jax.Array:
    """Returns zeros of exactly this type, including its sharding and its varying mesh axes."""
    return ad.instantiate_zeros(ad.Zero(kind))


def _zero_tangent(value: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _jvp(primals: Any, tangents: Any, *, operation: Operation) -> Any:
    tangents = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    if not moving:
        results = run(operation, *primals)
        return results, list(map(_zero_tangent, results))
    if derivative := operation.jvp(primals, tangents):
        return derivative[0], [
            _zero_tangent(x) if t is None else t for x, t in zip(*derivative, strict=True)
        ]
    require_reference(operation.backend, _DIFFERENTIATED)
    if names := [step.name for step in operation.whole_steps]:
        warnings.warn(whole_steps.message(whole_steps.DIFFERENTIATED, names), stacklevel=2)

    # Only the operands that have a tangent are differentiated. An actual array of zeros as a
    # tangent would give NaN wherever it is multiplied by an infinite derivative.
    def of_moving(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, values, strict=True))
        return list(
            lowering.reference(operation, *(replaced.get(i, x) for i, x in enumerate(primals)))
        )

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
    # An operation with whole steps is not replaced by its reference here, so that its lowering can
    # still check what the program does with those steps (see whole_steps.py).
    if results is None and operation.backend == "reference" and not operation.whole_steps:
        results = jax.vmap(functools.partial(lowering.reference, operation), tuple(dims))(*operands)
    elif results is None:
        results = run(Members(operation.backend, operation), *map(leading, range(len(dims))))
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
mlir.register_lowering(_primitive, lowering.lower, cacheable=False)
