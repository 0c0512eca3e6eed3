"""The source's own shape."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = (0, 4, 0)
"""The release that the fixtures in ``released-*.json`` record."""


def test_no_files_import_each_other_in_a_circle():
    paths = [p for top in ("dyvec_tl", "interp") for p in (ROOT / top).rglob("*.py*")]
    paths = [path for path in paths if path.suffix in (".py", ".pyi")]
    names = {
        p: ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for p in paths
    }
    graph = {name: set() for name in names.values()}
    for path, name in names.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & graph.keys()
            elif isinstance(node, ast.ImportFrom):
                module = ".".join(filter(None, [name if node.level else "", node.module]))
                inner = [f"{module}.{alias.name}" for alias in node.names]
                graph[name] |= {one if one in graph else module for one in inner} & graph.keys()
    assert "dyvec_tl.fitting.fit" in graph["dyvec_tl"]
    TopologicalSorter(graph).prepare()  # It raises CycleError, and names the circle.


def test_the_version_is_later_than_the_last_releases():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert tuple(map(int, version.split("."))) > RELEASED
