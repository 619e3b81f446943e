"""A checkpoint as an MLflow model. It carries the code that it needs, and nothing in it is pickled."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from search_spaces.spec.files import Files
from study.record.provenance import PACKAGES
from study.record.storage import Storage
from study.training.checkpoint import Checkpoint
from study.training.prediction import predict

_WEIGHTS = "checkpoint.safetensors"
_REQUIREMENTS = ("mlflow", "torch", "numpy", "pydantic", "safetensors", "pyyaml", "chardet")


def save_model(checkpoint: bytes, files: Files, scratch: Path) -> Path:
    import mlflow.pyfunc

    data = Storage(str(scratch / "trial"))
    data.write(_WEIGHTS, checkpoint)
    if plugin := Checkpoint.from_bytes(checkpoint).state.config.get("plugin"):
        data.write(plugin, files.read(plugin))
    unneeded = shutil.ignore_patterns("__pycache__", "*.yaml", "analysis", "tuning", "cli")
    code = [str(shutil.copytree(package, scratch / "code" / package.name, ignore=unneeded)) for package in PACKAGES]
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module=__name__,
        data_path=data.location,
        code_paths=code,
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS],
    )
    return scratch / "model"


class _Model:
    def __init__(self, path: str) -> None:
        data = Storage(path)
        checkpoint = Checkpoint.from_bytes(data.read(_WEIGHTS))
        plugin = checkpoint.state.config.get("plugin")
        # To load an MLflow model is to run the code in it, whoever wrote that.
        self.model, self.config = checkpoint.load_model(Files(data, trusted=[plugin] if plugin else []))

    def predict(self, examples: Any, params: dict[str, Any] | None = None) -> list[Any]:
        return predict(self.model, self.config, examples)


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls this by name."""
    return _Model(path)
