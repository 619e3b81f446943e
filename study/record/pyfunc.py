"""Loads a checkpoint that was logged as an MLflow model. Every such model names this module, so it cannot move."""

from typing import Any

from study.record.storage import Storage
from study.training.checkpoint import Checkpoint
from study.training.scoring.prediction import Predictor
from tasks.reading.files import Files

WEIGHTS = "checkpoint.safetensors"


class _Model:
    def __init__(self, path: str) -> None:
        data = Storage(path)
        checkpoint = Checkpoint.from_bytes(data.read(WEIGHTS))
        plugin = checkpoint.state.config.get("plugin")
        # To load an MLflow model is to run the code in it, whoever wrote that.
        self.model, self.config = checkpoint.load_model(Files(data, trusted=[plugin] if plugin else []))

    def predict(self, examples: Any, params: dict[str, Any] | None = None) -> list[Any]:
        return Predictor(self.model, self.config).predict(examples)


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls this by name."""
    return _Model(path)
