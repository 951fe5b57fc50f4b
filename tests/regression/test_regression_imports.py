"""The modules of `jaxgibbs.regression` form an acyclic import graph."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from jaxgibbs import regression

MODULE_PATHS = {path.stem: path for path in Path(regression.__file__).parent.glob("*.py")}


def find_imported_modules(path):
    """Yield each module of the package that `path` imports, including inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[:2] == ["jaxgibbs", "regression"]:
                    yield parts[2] if len(parts) > 2 and parts[2] in MODULE_PATHS else "__init__"


def test_the_import_graph_has_no_cycle():
    graph = {name: set(find_imported_modules(path)) for name, path in MODULE_PATHS.items()}
    assert {"regression", "figures"} <= graph["fit"]
    TopologicalSorter(graph).prepare()  # It raises CycleError, which names the modules of a cycle.
