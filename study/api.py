"""The Python interface: `load_space`, `launch`, `open_study`, and the `Study` and `Model` that they give.

These, `Space`, `BadInput`, `StudyFailed` and the names in `study.plugin` are public. Nothing else is.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl
from torch import Tensor, nn

from search_spaces.load.file_settings import Origin
from search_spaces.spec.laws import LawName
from search_spaces.spec.plugins import trust_all
from search_spaces.spec.slices import slices
from study import SHADOWED
from study.analysis import tables
from study.analysis.examples import examples_table
from study.analysis.findings import Findings
from study.analysis.laws.of_a_study import fit_of_a_study
from study.analysis.results import Results
from study.cli.progress import overview, progress_display
from study.cluster.request import Request
from study.cluster.watch import PATIENCE_SECONDS
from study.record.errors import StudyFailed
from study.record.folder import Folder
from study.report.export import export
from study.report.wording import statement
from study.session import in_subprocess
from study.session.exporting import exported_space
from study.session.options import Options
from study.session.signs_of_life import showing_progress
from study.training.checkpoint import Checkpoint
from study.training.device import threads_for
from study.training.scoring.prediction import Predictor, Unrolled
from tasks.errors import BadInput

__all__ = ["BadInput", "Model", "Space", "Study", "StudyFailed", "launch", "load_space", "open_study"]

for _path in SHADOWED:
    warnings.warn(f"{_path} has the name of one of this tool's packages, which now hides it. Rename it.", stacklevel=2)

Examples = pl.DataFrame | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Space:
    """A valid space. Make one with `load_space`."""

    name: str
    arms: dict[str, dict[str, Any]]
    """Each arm's settings, with every default."""
    _options: Options


class Model:
    """A trial's network at one checkpoint, on the CPU."""

    def __init__(self, predictor: Predictor) -> None:
        self.network: nn.Module = predictor.network
        self._predictor = predictor

    @property
    def settings(self) -> dict[str, Any]:
        return self._predictor.config.settings()

    def predict(self, examples: Examples) -> list[Any]:
        """Each example's answer, as a user would write it."""
        with self._running("Answering") as progress:
            return self._current().predict(examples, progress)

    def logits(self, examples: Examples, unrolls: int | None = None) -> Tensor:
        """[unrolls, examples, answers, classes]. An answer that is written token by token is given the true ones."""
        with self._running("Computing logits"):
            return self._current().logits(examples, unrolls)

    def states(self, examples: Examples, unrolls: int | None = None) -> Tensor:
        """[unrolls, examples, positions, width]: the loop's state after each unroll."""
        with self._running("Computing states"):
            return self._current().states(examples, unrolls)

    def run(
        self, examples: Examples, unrolls: int | None = None, patch: Mapping[int, Tensor] | None = None
    ) -> Unrolled:
        """`states`, `logits` and `attention`. `patch={2: x}` replaces the state after two unrolls, `states[1]`."""
        with self._running("Running the loop"):
            return self._current().run(examples, unrolls, {} if patch is None else patch)

    @contextmanager
    def _running(self, activity: str) -> Iterator[Callable[[int, int], None]]:
        with threads_for(self._predictor.config.parameters), showing_progress(activity) as progress:
            yield progress

    def _current(self) -> Predictor:
        """A user may have put another network in its place."""
        return replace(self._predictor, network=self.network)


class Study:
    """A study's folder. Each call reads the ledger anew, so it works while the study runs."""

    def __init__(self, path: str | Path) -> None:
        self._folder = Folder.existing(path)
        self.path = self._folder.path

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None, **_: Any) -> dict[str, str]:
        snapshot = self._folder.snapshot()
        shown = overview(snapshot.study, snapshot.trials, 0, [f"{snapshot.study.name}: {snapshot.state}"])
        return shown._repr_mimebundle_(include, exclude)

    def trust(self) -> list[str]:
        """Allows its plug-ins to run, from now on, and returns their names. A launch does that too."""
        snapshot = self._folder.snapshot()
        return trust_all(snapshot.study.versions, snapshot.files)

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
        return list(map(statement, Findings(Results(self._folder)).at_the_full_budget()))

    def comparisons(self) -> pl.DataFrame:
        return tables.verdicts_table(Results(self._folder))

    def scaling(self) -> pl.DataFrame:
        return tables.scaling_table(Results(self._folder))

    def laws(self, law: LawName | None = None) -> pl.DataFrame:
        """The parameters of a scaling law: `compute`, `size` or `depth`. By default it is the space's `fit`."""
        return tables.laws_table(fit_of_a_study(Results(self._folder), law))

    def report(self) -> Path:
        """Writes the tables and the report again, and returns the report's path."""
        with showing_progress("Writing the report"):
            return export(Findings(Results(self._folder)))

    def load_model(self, trial: str, step: int | None = None) -> Model:
        """`trial` is a trial's id, or an arm's name for its winner."""
        snapshot = self._folder.snapshot()
        data = self._folder.checkpoint(snapshot.study, snapshot.trial(trial), step)
        network, config = Checkpoint.from_bytes(data).load_model(snapshot.files)
        return Model(Predictor(network, config, tuple(slices(config.task, snapshot.study.space.eval, "test"))))

    def winners(self) -> dict[str, str]:
        """The trial that each arm's name stands for."""
        return {arm: row.winner.id for arm, row in Results(self._folder).all_standings.items() if row.winner}

    def export(self, trial: str, weights: bool = False) -> str:
        """A short space that trains just this trial's configuration. With `weights`, it starts from its checkpoint."""
        return exported_space(self._folder, trial, weights).text

    def examples(self, trial: str, slice: str | None = None) -> pl.DataFrame:
        """A row for each example of a test slice, which is named as in the metrics. None is the default slice."""
        model = self.load_model(trial)
        with model._running("Scoring examples") as progress:
            return examples_table(model.network, model._predictor.config, self._folder.snapshot(), slice, progress)


def load_space(source: str | Path, *, scale: str | None = None, settings: Mapping[str, Any] | None = None) -> Space:
    """A shipped space by its name, or a file. `settings` are values by path, as `--set` gives them."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value.items())
        if hasattr(value, "tolist"):
            return value.tolist()
        return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else str(value)

    flags = tuple(f"{path}={json.dumps(value, default=plain)}" for path, value in (settings or {}).items())
    options = Options(source, scale, flags, origin=Origin(Path.cwd()))
    valid = options.read()
    space = valid.space
    arms = {name: arm.model_dump(exclude_none=True) for name, arm in space.arms.items()}
    return Space(space.name, arms, options)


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
    redo: str | Iterable[str] = (),
    patience: float = PATIENCE_SECONDS,
) -> Study:
    """Runs a study or continues it, as the command does, in a process of its own. Times are in seconds."""
    positive = {"time_limit": time_limit, "max_concurrent": max_concurrent, "cpus_per_trial": cpus_per_trial}
    for argument, value in (positive | {"patience": patience}).items():
        if value is not None and (isinstance(value, bool) or not value > 0):
            raise BadInput(f"{argument} is {value}, but it should be a number above 0.")
    request = Request.of(address, cpus_per_trial, gpus_per_trial, max_concurrent, wait_for_nodes, patience)
    again = (redo,) if isinstance(redo, str) else tuple(redo)
    options = replace(
        space._options if isinstance(space, Space) else Options(space),
        out=out,
        name=name,
        request=request,
        storage=storage,
        tracking_uri=tracking_uri,
        time_limit=time_limit,
        redo=again,
    )
    ending = in_subprocess.launch(options, progress_display())
    for warning in ending.warnings:
        warnings.warn(warning, stacklevel=2)
    if ending.launch.state == "failed":
        raise StudyFailed(ending.launch.message)
    if ending.signal:
        raise KeyboardInterrupt
    return Study(ending.folder.path)


def open_study(path: str | Path) -> Study:
    return Study(path)
