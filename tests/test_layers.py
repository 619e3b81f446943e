import ast
import sys

import pytest
from support import ROOT

LAYERS = [
    "tasks",
    "models",
    "search_spaces",
    "study.training",
    "study.record",
    "study.tuning",
    "study.analysis",
    "study",
]
OWNERS = {"ray": "study.tuning", "optuna": "study.tuning", "mlflow": "study.record"}
BARE = {"torch", "numpy", "pydantic", "pydantic_core", "safetensors", "yaml"}


def layer(module):
    return next((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), None)


def imports(own):
    for path in (ROOT / own.replace(".", "/")).rglob("*.py"):
        if layer(".".join(path.relative_to(ROOT).parts)) == own:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("own", LAYERS)
def test_imports_point_downwards(own):
    found = set(imports(own)) - {"study.__version__"}
    allowed = {own} if own in ("tasks", "models") else set(LAYERS[: LAYERS.index(own) + 1])
    assert found and {layer(module) for module in found} - {None} <= allowed
    libraries = {module.partition(".")[0] for module in found if not layer(module)} - sys.stdlib_module_names
    assert all(OWNERS.get(library, own) == own for library in libraries)
    assert libraries <= BARE or LAYERS.index(own) > LAYERS.index("study.training")


def test_the_mlflow_folder_is_no_package():
    assert not (ROOT / "mlflow" / "__init__.py").exists()
