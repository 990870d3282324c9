"""Imports go one way, as docs/architecture.md lays out, and a class name means one thing."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = [*(ROOT / "batchgen").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
FRONT = {"batchgen/__init__.py", "batchgen/__main__.py"}  # They only pass names on.


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("kernels", "__init__"))


MODULES = {module_of(p): p for p in SOURCES if str(p.relative_to(ROOT)) not in FRONT}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in inner)


GRAPH = {name: set(imports_of(path)) for name, path in MODULES.items()}


def place_of(module):
    return module.removeprefix("batchgen.").split(".")[0]


def rows():
    """Each place's row in the architecture page's layout."""
    layout = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1]
    table = layout.split("|---|---|\n")[1].split("\n\n")[0]
    cells = [line.split("|")[1] for line in table.splitlines()]
    return {
        Path(place).stem: row
        for row, cell in enumerate(cells)
        for place in re.findall("`(.+?)`", cell)
    }


def test_the_page_lists_every_place():
    assert rows().keys() == set(map(place_of, MODULES))


def test_nothing_imports_from_a_row_above():
    row = {name: rows()[place_of(name)] for name in MODULES}
    upward = [(a, b) for a, imported in GRAPH.items() for b in imported if row.get(b, 99) < row[a]]
    assert upward == []


def test_no_cycle_among_modules_or_places():
    places = {}
    for name, imported in GRAPH.items():
        others = {place_of(other) for other in imported & MODULES.keys()} - {place_of(name)}
        places.setdefault(place_of(name), set()).update(others)
    for graph in (GRAPH, places):
        assert list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a cycle.


CORE = "batchgen.protocol.core"


def test_the_scheduler_needs_no_torch():
    inside = {name for name in MODULES if place_of(name) == "scheduling"}
    outside = set().union(*(GRAPH[name] for name in inside)) - inside
    assert not any(name.startswith(("torch", "batchgen.")) for name in outside - {CORE})


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module_of(path))
    assert homes["LLM"] == ["batchgen.llm"]
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
