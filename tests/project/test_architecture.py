"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib

from tests.support.project import ROOT

PACKAGE = ROOT / "accumctx"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def part_of(path):
    """The folder or the top-level module that a file belongs to."""
    return path.parts[0].removesuffix(".py")


def imported_parts(path, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_imports_run_one_way_and_the_core_imports_no_guard():
    needs = {part_of(path): set() for path in TREES}
    for path, tree in TREES.items():
        needs[part_of(path)] |= set(imported_parts(path, tree)) - {part_of(path)}
    graphlib.TopologicalSorter(needs).prepare()  # it raises on a cycle
    assert "_core" in needs["_guards"] and "_guesses" in needs["_core"]
