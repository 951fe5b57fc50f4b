"""The layers, and the examples in the docs."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import jaxgibbs as jg

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"errors", "pytree", "compiler", "display", "padding"},
    {"random", "linalg", "host"},
    {"graph"},
    {"model", "distributions", "priors"},
    {"families"},
    {"adaptation"},
    {"kernels"},
    {"planner"},
    {"updates", "diagnostics"},
    {"posterior"},
    {"modes"},
    {"sampling"},
    {"testing", "networks", "regression"},
    {"loading"},
    {"__init__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_help_can_show_every_public_signature():
    """An annotation may name a module that is imported only for the type checker."""
    public = [getattr(jg, name) for name in jg.__all__]
    members = [x for owner in public for _, x in inspect.getmembers(owner, inspect.isfunction)]
    assert len([inspect.signature(x) for x in filter(inspect.isfunction, public + members)]) > 50


def test_imports_point_only_downward():
    for path in (ROOT / "jaxgibbs").rglob("*.py"):
        layer = Path(path.relative_to(ROOT).parts[1]).stem
        for name in iterate_imports(path):
            package, _, rest = name.partition(".")
            part = rest.partition(".")[0]
            assert package != "jaxgibbs" or part == layer or LAYER_INDEX[part] < LAYER_INDEX[layer], (
                f"{path} imports {name}"
            )
            assert package != "numpyro" or LAYER_INDEX[layer] >= LAYER_INDEX["model"], f"{path} imports {name}"
            assert not name.startswith("jax._src") and (
                not name.startswith("jax.extend") or layer in ("graph", "compiler")
            )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/latents.md",
        "docs/modes.md",
        "docs/networks.md",
        "docs/regression.md",
        "docs/research.md",
        "docs/scale.md",
        "docs/variates.md",
    ],
)
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
