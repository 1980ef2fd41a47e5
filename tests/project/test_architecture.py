"""Rules for the source that neither ruff nor import-linter checks."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import composer_ft

PACKAGE = Path(composer_ft.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def places(is_wrong):
    return [f"{path}:{node.lineno}" for path, tree in TREES.items() for node in ast.walk(tree) if is_wrong(node)]


def test_few_modules_lie_loose_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("composer_ft", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()
    assert "composer_ft.session" in imports["composer_ft.trainer"]


def test_the_core_imports_no_composer():
    modules = ["data", "data.position", "data.shared_memory", "objects.changes", "session"]
    code = f"import sys, {', '.join(f'composer_ft.{name}' for name in modules)}; sys.exit('composer' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_folder_of_tests_mirrors_one_of_the_source():
    tests = Path(__file__).parents[1]
    across_the_layers = {"end_to_end", "formats", "gallery", "gpu", "project", "released"}
    folders = {path.parent.relative_to(tests) for path in tests.glob("*/**/test_*.py")}
    assert {folder for folder in folders if not (PACKAGE / folder).is_dir()} == set(map(Path, across_the_layers))


def packs_assignments(node):
    if not (
        isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ):
        return False
    is_a_swap = {*map(ast.unparse, node.targets[0].elts)} & {*map(ast.unparse, node.value.elts)}
    return not is_a_swap


def loops_over_a_choice(node):
    return isinstance(node, ast.For) and isinstance(node.iter, ast.IfExp)


def is_named_each(node):
    return isinstance(node, ast.Name) and node.id == "each"


@pytest.mark.parametrize("is_wrong", [packs_assignments, loops_over_a_choice, is_named_each])
def test_statements_are_written_out(is_wrong):
    assert places(is_wrong) == []
