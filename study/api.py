"""The Python interface: `load_space`, `launch`, `open_study`, and the `Study` and `Model` that they give.

These, `Space`, `BadInput`, `StudyFailed` and the names in `study.plugin` are public. Nothing else is.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from torch import nn

from search_spaces.errors import BadInput
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study import SHADOWED, runner
from study.analysis import tables
from study.analysis.export import export
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.cli.progress import Progress
from study.options import Options
from study.record.errors import StudyFailed
from study.record.folder import Folder
from study.training.checkpoint import Checkpoint
from study.training.prediction import predict
from study.tuning.request import Request

__all__ = ["BadInput", "Model", "Space", "Study", "StudyFailed", "launch", "load_space", "open_study"]

for _path in SHADOWED:
    warnings.warn(f"{_path} has the name of one of this tool's packages, which now hides it. Rename it.", stacklevel=2)


@dataclass(frozen=True)
class Space:
    """A valid space. Make one with `load_space`."""

    name: str
    arms: dict[str, dict[str, Any]]
    """Each arm's settings, with every default."""
    _source: tuple[str | Path, str | None, tuple[str, ...]]


class Model:
    """A trial's network at one checkpoint, on the CPU."""

    def __init__(self, network: nn.Module, config: TrialConfig) -> None:
        self.network = network
        self._config = config

    @property
    def settings(self) -> dict[str, Any]:
        return self._config.settings()

    def predict(self, examples: pl.DataFrame | Iterable[Mapping[str, Any]]) -> list[Any]:
        return predict(self.network, self._config, examples)


class Study:
    """A study's folder. Each call reads the ledger anew, so it works while the study runs."""

    def __init__(self, path: str | Path) -> None:
        self._folder = Folder.existing(path)
        self.path = self._folder.path

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"

    def state(self) -> str:
        """running, finished, interrupted or failed."""
        return self._folder.snapshot().state

    def trials(self) -> pl.DataFrame:
        return tables.trials_table(Results(self._folder))

    def metrics(self) -> pl.DataFrame:
        return tables.metrics_table(Results(self._folder))

    def summary(self) -> pl.DataFrame:
        return tables.summary_table(Results(self._folder))

    def verdicts(self) -> list[str]:
        """The sentences, at the full budget."""
        return list(map(str, Findings(Results(self._folder)).verdicts))

    def comparisons(self) -> pl.DataFrame:
        return tables.verdicts_table(Results(self._folder))

    def scaling(self) -> pl.DataFrame:
        return tables.scaling_table(Results(self._folder))

    def report(self) -> Path:
        """Writes the tables and the report again, and returns the report's path."""
        export(Results(self._folder))
        return self.path / "report.html"

    def load_model(self, trial: str, step: int | None = None) -> Model:
        """`trial` is a trial's id, or an arm's name for its first confirm trial."""
        snapshot = self._folder.snapshot()
        data = self._folder.checkpoint(snapshot.study, snapshot.trial(trial), step)
        network, config = Checkpoint.from_bytes(data).load_model(snapshot.files)
        return Model(network, config)


def load_space(source: str | Path, *, scale: str | None = None, settings: Mapping[str, Any] | None = None) -> Space:
    """A shipped space by its name, or a file. `settings` are values by path, as `--set` gives them."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    flags = tuple(f"{path}={json.dumps(value, default=plain)}" for path, value in (settings or {}).items())
    space = read_space(source, scale, flags).space
    arms = {name: arm.model_dump(exclude_none=True) for name, arm in space.arms.items()}
    return Space(space.name, arms, (source, scale, flags))


def launch(
    space: Space | str | Path,
    *,
    out: str | Path = "runs",
    name: str | None = None,
    time_limit: float | None = None,
    max_concurrent: int | None = None,
    cpus_per_trial: float | None = None,
    gpus_per_trial: float | None = None,
    address: str | None = None,
    wait_for_nodes: bool = False,
    storage: str | None = None,
    tracking_uri: str | None = None,
) -> Study:
    """Runs a study or continues it, as the command does. `time_limit` is in seconds."""
    positive = {"time_limit": time_limit, "max_concurrent": max_concurrent, "cpus_per_trial": cpus_per_trial}
    for argument, value in positive.items():
        if value is not None and not value > 0:
            raise BadInput(f"{argument} is {value}, but it should be above 0.")
    source = space._source if isinstance(space, Space) else (space, None, ())
    request = Request.of(address, cpus_per_trial, gpus_per_trial, max_concurrent, wait_for_nodes)
    options = Options(*source, out, name, request, storage, tracking_uri, time_limit)
    ending = runner.launch(options, Progress())
    for warning in ending.warnings:
        warnings.warn(warning, stacklevel=2)
    if ending.launch.state == "failed":
        raise StudyFailed(ending.launch.message)
    if ending.signal:
        raise KeyboardInterrupt
    return Study(ending.results.folder.path)


def open_study(path: str | Path) -> Study:
    return Study(path)
