"""A checkpoint as an MLflow model. It carries the code that it needs, and nothing in it is pickled."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from study.record.provenance import PACKAGES
from study.training.checkpoint import Checkpoint
from study.training.prediction import predict

_REQUIREMENTS = ("mlflow", "torch", "numpy", "pydantic", "safetensors", "pyyaml")


def save_model(checkpoint: bytes, scratch: Path) -> Path:
    import mlflow.pyfunc

    (weights := scratch / "checkpoint.safetensors").write_bytes(checkpoint)
    unneeded = shutil.ignore_patterns("__pycache__", "*.yaml", "analysis", "tuning", "commands")
    code = [str(shutil.copytree(package, scratch / "code" / package.name, ignore=unneeded)) for package in PACKAGES]
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module=__name__,
        data_path=str(weights),
        code_paths=code,
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS],
    )
    return scratch / "model"


class _Model:
    def __init__(self, path: str) -> None:
        self.model, self.config = Checkpoint.from_bytes(Path(path).read_bytes()).load_model()

    def predict(self, examples: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """An answer for each row of a data frame or each dict of a list."""
        records = examples.to_dict("records") if hasattr(examples, "to_dict") else examples
        return predict(self.model, self.config, [records] if isinstance(records, dict) else records)


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls this by name."""
    return _Model(path)
