"""The arguments of the program that is being lowered, as the attributes of its `main` give them."""

from typing import Any, TypeAlias

from jax.interpreters import mlir

from jaxopt_kernels._xla.operation import Overwritable

# MLIR's own classes.
Module: TypeAlias = Any
Value: TypeAlias = Any

_ALIAS = "tf.aliasing_output"


def _main(module: Module) -> Any:
    return mlir.ir.SymbolTable(module.operation)["main"]


def _attributes(function: Any, key: str) -> list[dict[str, Any]]:
    """For each argument or result."""
    listed = function.attributes[key] if key in function.attributes else ()  # noqa: SIM401
    return [{pair.name: pair.attr for pair in own} for own in listed]


def overwritable(value: Value) -> Overwritable:
    if not isinstance(value, mlir.ir.BlockArgument):
        return Overwritable.YES
    attributes: Any = value.owner.owner.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return Overwritable.PERHAPS
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else ()
    return Overwritable.YES if _ALIAS in own or "jax.buffer_donor" in own else Overwritable.NO


def donate_within_each_memory(module: Module) -> None:
    """Pairs donated arguments anew where JAX has paired one with a result in another memory.

    JAX goes by shape alone unless every argument is placed, and running such a pair aborts the
    process. It happens when a state for host memory is restored as NumPy arrays.
    """
    main = _main(module)
    arguments, results = _attributes(main, "arg_attrs"), _attributes(main, "res_attrs")

    def memory(own: dict[str, Any]) -> str:
        return own["mhlo.memory_kind"].value if "mhlo.memory_kind" in own else "device"

    crossed = {
        index: own.pop(_ALIAS)
        for index, own in enumerate(arguments)
        if _ALIAS in own and results and memory(own) != memory(results[own[_ALIAS].value])
    }
    free = list(crossed.values())
    for index in crossed:
        for alias in free:
            if (main.type.inputs[index], memory(arguments[index])) == (
                main.type.results[alias.value],
                memory(results[alias.value]),
            ):
                arguments[index][_ALIAS] = alias
                free.remove(alias)
                break
    if crossed:
        main.attributes["arg_attrs"] = mlir.ir.ArrayAttr.get(
            list(map(mlir.ir.DictAttr.get, arguments))
        )
