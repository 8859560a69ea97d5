"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib

from tests.support.project import ROOT

PACKAGE = ROOT / "accumctx"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


MODULES = {
    tuple(part for part in path.with_suffix("").parts if part != "__init__"): path for path in TREES
}


def imported_modules(path, tree):
    """As paths from the package's root, without `.py`. Imports for annotations count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            folder = path.parts[: len(path.parts) - node.level]
            module = (*folder, *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                yield (*module, alias.name) if (*module, alias.name) in MODULES else module


def test_imports_run_one_way():
    needs = {name: set(imported_modules(path, TREES[path])) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(needs).prepare()  # it raises on a cycle
    assert ("_window",) in needs["_guards", "gradients"] and ("_step",) in needs["_block",]
    for name in needs:
        if name[:1] == ("_guards",):
            assert needs[name].isdisjoint({("_run",), ("_step",), ("_block",), ("_loader",)})
