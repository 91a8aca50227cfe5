"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
import graphlib
import re

from helpers import ROOT

PACKAGE = ROOT / "jaxopt_kernels"
# Public modules, `_check`, and the thin modules that older programs import are above all of these.
FOLDERS = [
    "_fusion",
    "_muon",
    "_offload",
    "_optimizer",
    "_tables",
    "_dense",
    "_xla",
    "_common",
    "reference",
]
NATIVE_FOLDERS = ["cpu", "offload", "ffi", "core"]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}


def depth(module):
    folder = [*module.split("."), ""][1]
    return FOLDERS.index(folder) if folder in FOLDERS else -1


def test_every_folder_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == {*FOLDERS, "_check"}
    assert {path.name for path in (ROOT / "cpp").iterdir()} == set(NATIVE_FOLDERS)


def test_imports_run_down_the_folders():
    upwards = [(a, b) for a, imported in IMPORTS.items() for b in imported if depth(b) < depth(a)]
    assert upwards == []


def test_no_imports_run_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_nothing_imports_the_modules_that_are_kept_for_older_programs():
    kept = {name_of(path) for path in PACKAGE.glob("_[a-z]*.py")}
    assert len(kept) == 4
    assert [name for name, imported in IMPORTS.items() if imported & kept] == []


def test_includes_run_down_the_native_folders():
    for path in [*ROOT.glob("cpp/**/*.*"), *ROOT.glob("cuda/*.*")]:
        # CUDA is a back end beside the CPU's, so it may use all that is below that.
        parts = path.relative_to(ROOT).parts
        own = 1 if parts[0] == "cuda" else NATIVE_FOLDERS.index(parts[1])
        included = set(re.findall(r'#include "(\w+)/', path.read_text())) - {"xla"}
        assert included <= set(NATIVE_FOLDERS[own:]), path
