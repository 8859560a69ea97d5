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


def attributes_written(tree):
    """Each assignment to an attribute or to an item of one, as (is it self's own, its name)."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield ast.unparse(target.value) == "self", target.attr


def test_fields_are_written_by_their_own_objects_methods():
    writes = {path: set(attributes_written(tree)) for path, tree in TREES.items()}
    our_fields = {name for found in writes.values() for own, name in found if own}
    our_fields -= {"training"}  # a field of torch's modules too
    foreign = [(path, name) for path, found in writes.items() for own, name in found if not own]
    assert [(path, name) for path, name in foreign if name in our_fields] == []
    assert [(path, name) for path, name in foreign if part_of(path) == "_guards"] == []
    assert "global_step" in our_fields and "grad" in dict(map(reversed, foreign))


def test_every_guess_states_its_question_evidence_and_cost():
    for path in PACKAGE.glob("_guesses/[a-z]*.py"):
        text = path.read_text()
        assert text.count("Question:") == text.count("Evidence:") == text.count("If wrong:") > 0
