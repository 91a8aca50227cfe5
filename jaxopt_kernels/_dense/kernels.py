"""Which rules have a native kernel. A rule is known by its class, never by its name."""

from jaxopt_kernels._xla import native
from jaxopt_kernels.reference import rules
from jaxopt_kernels.reference.rules import RuleClass

# The `kName` of each rule's twin in cpp/core/rules.h.
names: dict[RuleClass, str] = {
    rules.Sgd: "sgd",
    rules.Momentum: "momentum",
    rules.Adam: "adam",
    rules.Lion: "lion",
    rules.Adagrad: "adagrad",
    rules.Rmsprop: "rmsprop",
    rules.Ftrl: "ftrl",
    rules.Average: "average",
    rules.SparseAdam: "sparseadam",
    rules.SparseAdagrad: "sparseadagrad",
    rules.RowwiseAdagrad: "rowwiseadagrad",
}

_DENSE: list[tuple[str, int, int]] = native.cpu.dense_rules()  # Name, slots and scalars.


def register(rule: RuleClass, name: str) -> None:
    scalars = {kernel_name: count for kernel_name, _, count in _DENSE}
    if name not in scalars:
        raise ValueError(
            f"There is no kernel named {name!r}, only {', '.join(scalars)}. Add its rule to "
            "`DenseRules` in cpp/core/rules.h, and install the package again."
        )
    if scalars[name] != len(rule._fields):
        raise ValueError(
            f"The kernel {name!r} takes {scalars[name]} scalars, but {rule.__name__} has "
            f"{len(rule._fields)}."
        )
    if names.setdefault(rule, name) != name:
        raise ValueError(f"{rule.__name__} has the kernel {names[rule]!r} already.")


def is_compiled(rule: RuleClass, slots: int) -> bool:
    if rule is rules.Muon:  # It runs on the kernels of `Momentum` and `Average`.
        return True
    counts = [count for name, count, _ in _DENSE if name == names.get(rule)]
    # A sparse rule has no entry in `_DENSE`, so there is no number of slots to check for it.
    return rule in names and (not counts or slots in counts)
