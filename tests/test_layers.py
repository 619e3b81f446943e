"""The rules of the source's layout."""

import ast
import graphlib
import sys

import pytest
from support import ROOT

# A layer may import those before it. The first two know nothing of each other.
LAYERS = [
    "tasks",
    "models",
    "models.fast",
    "search_spaces.spec",
    "search_spaces.load",
    "search_spaces.validate",
    "study.training",
    "study.record",
    "study.tracking",
    "study.search",
    "study.cluster",
    "study.analysis",
    "study.report",
    "study.session",
    "study.cli",
    "study",
]
OWNERS = {
    "mlflow": "study.tracking",
    "optuna": "study.search",
    "ray": "study.cluster",
    "matplotlib": "study.report",
    "jinja2": "study.report",
}
BARE = {"torch", "numpy", "pydantic", "pydantic_core", "safetensors", "yaml", "chardet"}
EXTRAS = {"tokenizers", "huggingface_hub", "transformers"}  # imported only for a space that needs them


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    module_name(path): ast.parse(path.read_text(encoding="utf-8"))
    for package in ("tasks", "models", "search_spaces", "study")
    for path in (ROOT / package).rglob("*.py")
}


def layer(module):
    return max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def imports(module):
    """Wherever they stand in the file."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in TREES else node.module


@pytest.mark.parametrize("own", LAYERS)
def test_imports_point_downwards(own):
    found = {name for module in TREES if layer(module) == own for name in imports(module)} - {"study"}
    allowed = set(LAYERS[: LAYERS.index(own) + 1]) - ({"tasks"} if own.startswith("models") else set())
    assert found
    assert {layer(module) for module in found} - {None} <= allowed
    libraries = {module.partition(".")[0] for module in found if not layer(module)} - sys.stdlib_module_names
    assert all(OWNERS.get(library, own) == own for library in libraries)
    assert libraries <= BARE | EXTRAS or LAYERS.index(own) > LAYERS.index("study.training")


def test_the_top_of_the_package_holds_only_the_ways_in():
    assert {module for module in TREES if layer(module) == "study"} == {
        *("study", "study.__main__", "study.launch", "study.api", "study.plugin")
    }


def test_no_imports_go_in_a_circle():
    graph = {module: set(imports(module)) & TREES.keys() for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_cli_prints():
    printing = {
        module
        for module, tree in TREES.items()
        if any(isinstance(node, ast.Name) and node.id == "print" for node in ast.walk(tree))
    }
    outside_the_cli = {module for module in printing if layer(module) != "study.cli"}
    assert outside_the_cli == {"study.cluster.private_ray", "study.session.signs_of_life"}  # to a pipe, and to stderr


def test_the_mlflow_folder_is_no_package():
    assert not (ROOT / "mlflow" / "__init__.py").exists()
