"""What the layers' contracts do not cover: no cycle between modules, one class to a name, keywords in messages."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in sorted((ROOT / "devplace").rglob("*.py"))
}


def imports_of(node):
    """Those inside functions too, but not those that only a type checker makes."""
    if isinstance(node, ast.ImportFrom):
        yield from (name if (name := f"{node.module}.{each.name}") in TREES else node.module for each in node.names)
    elif isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


def test_no_module_imports_itself_by_way_of_others():
    graph = {module: {name for name in imports_of(tree) if name in TREES} - {module} for module, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(TREES)


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_library_names_a_flag_only_in_a_whole_command():
    flagged = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for statement in ast.walk(tree)
        if isinstance(statement, ast.Raise | ast.Assign | ast.Return | ast.Yield)
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.search(r"\s--[a-z]", node.value)
        and not re.search(r"\b(devplace|srun|sbatch|mpiexec|pip|\w+\.py) ", node.value)
    ]
    assert flagged == []
