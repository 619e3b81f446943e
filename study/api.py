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
    """A validated search space, which `launch` runs. Make one with `load_space`."""

    name: str
    arms: dict[str, dict[str, Any]]
    """Each arm's settings by the arm's name, with the defaults filled in."""
    _options: Options


class Model:
    """A trial's network at one checkpoint, on the CPU. Get one from `Study.load_model`.

    `network` is the torch module, in eval mode. You may edit it or replace it, and the methods then run your version.

    The methods take `examples` as a polars or pandas frame, or as a list of dicts, in the task's own format. The frame
    that `Study.examples` returns is accepted too. A bad example raises BadInput.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.network: nn.Module = predictor.network
        self._predictor = predictor

    @property
    def settings(self) -> dict[str, Any]:
        """The trial's settings that have an effect, by their paths, such as `model.width`."""
        return self._predictor.config.settings()

    def predict(self, examples: Examples) -> list[Any]:
        """Returns a list with the model's answer to each example, in the form in which a user would write it.

        An example may have a key `unrolls`, which sets its unroll count. Without it, the loop runs as it does in
        scoring.
        """
        with self._running("Answering") as progress:
            return self._current().predict(examples, progress)

    def logits(self, examples: Examples, unrolls: int | None = None) -> Tensor:
        """Returns the logits after each unroll, [unrolls, examples, answers, classes].

        An answer that is written token by token is teacher-forced. The examples must have the same length. By default,
        `unrolls` is the largest count that any of them needs.
        """
        with self._running("Computing logits"):
            return self._current().logits(examples, unrolls)

    def states(self, examples: Examples, unrolls: int | None = None) -> Tensor:
        """Returns the loop's state after each unroll, [unrolls, examples, positions, width].

        The examples must have the same length. By default, `unrolls` is the largest count that any of them needs.
        """
        with self._running("Computing states"):
            return self._current().states(examples, unrolls)

    def run(
        self, examples: Examples, unrolls: int | None = None, patch: Mapping[int, Tensor] | None = None
    ) -> Unrolled:
        """Runs the loop, and returns its `states`, `logits` and `attention` after each unroll, as a named tuple.

        `states`, `logits` and `unrolls` are as in the methods `states` and `logits`. `attention` is [unrolls, blocks,
        examples, heads, queries, keys].

        `patch` replaces states during the run. `patch={2: x}` puts `x` in place of the state after two unrolls, which
        is `states[1]`, and the loop goes on from there.
        """
        with self._running("Running the loop"):
            return self._current().run(examples, unrolls, {} if patch is None else patch)

    @contextmanager
    def _running(self, activity: str) -> Iterator[Callable[[int, int], None]]:
        with threads_for(self._predictor.config.parameters), showing_progress(activity) as progress:
            yield progress

    def _current(self) -> Predictor:
        """The predictor with the present `network`, which a user may have replaced."""
        return replace(self._predictor, network=self.network)


class Study:
    """A study's results, read from its folder at `path`. Get one from `launch` or `open_study`.

    Each method reads the ledger anew, so it also works while the study runs. The tables are polars frames.
    """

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
        """Allows the study's plug-ins to run from now on, and returns their names.

        A plug-in is Python code, so trust only a study whose source you know. Launching a study trusts its plug-ins
        too.
        """
        snapshot = self._folder.snapshot()
        return trust_all(snapshot.study.versions, snapshot.files)

    def state(self) -> str:
        """Returns `running`, `finished`, `interrupted` or `failed`."""
        return self._folder.snapshot().state

    def trials(self) -> pl.DataFrame:
        """Returns a table with a row for each trial: its arm, seed, outcome and cost, and a column for each setting."""
        return tables.trials_table(Results(self._folder))

    def metrics(self) -> pl.DataFrame:
        """Returns the learning curves, as a table with a row for each metric at each evaluation of each trial."""
        return tables.metrics_table(Results(self._folder))

    def summary(self) -> pl.DataFrame:
        """Returns a table with a row for each arm and test metric: the mean, its interval and the best shortcut."""
        return tables.summary_table(Results(self._folder))

    def verdicts(self) -> list[str]:
        """Returns the study's conclusions at the full budget, as sentences. `comparisons` has their numbers."""
        return list(map(statement, Findings(Results(self._folder)).at_the_full_budget()))

    def comparisons(self) -> pl.DataFrame:
        """Returns a table with a row for each comparison of two arms at one budget.

        A row has the difference in the compared metric, its interval, the p-value, the finding and any caveats.
        """
        return tables.verdicts_table(Results(self._folder))

    def scaling(self) -> pl.DataFrame:
        """Returns a table of each family's FLOPs to reach the target score, and its multiplier against a reference."""
        return tables.scaling_table(Results(self._folder))

    def laws(self, law: LawName | None = None) -> pl.DataFrame:
        """Fits a scaling law, and returns a table with a row for each of its parameters.

        `law` is `compute`, `size` or `depth`. By default it is the one that the space's `fit` names.
        """
        return tables.laws_table(fit_of_a_study(Results(self._folder), law))

    def report(self) -> Path:
        """Writes the tables and the report again, and returns the report's path."""
        with showing_progress("Writing the report"):
            return export(Findings(Results(self._folder)))

    def load_model(self, trial: str, step: int | None = None) -> Model:
        """Loads a trial's network from a checkpoint, onto the CPU.

        `trial` is a trial's id, or an arm's name for that arm's winner. `step` picks a checkpoint, and the default is
        the last. Raises BadInput if there is no such trial or checkpoint.
        """
        snapshot = self._folder.snapshot()
        data = self._folder.checkpoint(snapshot.study, snapshot.trial(trial), step)
        network, config = Checkpoint.from_bytes(data).load_model(snapshot.files)
        return Model(Predictor(network, config, tuple(slices(config.task, snapshot.study.space.eval, "test"))))

    def winners(self) -> dict[str, str]:
        """Returns the id of each arm's winner, by the arm's name. Other methods use that trial when given the name."""
        return {arm: row.winner.id for arm, row in Results(self._folder).all_standings.items() if row.winner}

    def export(self, trial: str, weights: bool = False) -> str:
        """Returns the text of a short space file that trains just this trial's configuration.

        `trial` is a trial's id or an arm's name. With `weights`, training starts from the trial's last checkpoint.
        """
        return exported_space(self._folder, trial, weights).text

    def examples(self, trial: str, slice: str | None = None) -> pl.DataFrame:
        """Runs a trial's model on a test slice, and returns a table with a row for each example.

        The columns are `input`, `target`, `answer`, `correct`, `unrolls` and `slice`. `trial` is a trial's id or an
        arm's name. `slice` is a slice's name as it appears in the metrics, or None for the default slice.
        """
        model = self.load_model(trial)
        with model._running("Scoring examples") as progress:
            return examples_table(model.network, model._predictor.config, self._folder.snapshot(), slice, progress)


def load_space(source: str | Path, *, scale: str | None = None, settings: Mapping[str, Any] | None = None) -> Space:
    """Reads and validates a space. Raises BadInput if it is not valid.

    `source` is the name of a shipped space or the path of a file. `scale` names one of the space's sets of overrides,
    such as `smoke`. `settings` overrides values by their paths as `--set` does, such as `{"confirm.seeds": 3}`.
    """

    def plain(value: Any) -> Any:
        """Converts a value that `json` cannot write, such as an array or a path, to one that it can."""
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
    """Runs a study in a process of its own, or continues it if it exists, and returns it when the launch ends.

    Args:
        space: A result of `load_space`, the name of a shipped space, or the path of a file.
        out: The folder for studies and for the MLflow store.
        name: The study's name. By default it is the space's name, followed by any scale.
        time_limit: The seconds after which to stop. The same call continues the study.
        max_concurrent: The most trials that run at once. By default, as many run as fit.
        cpus_per_trial: The CPUs of each trial, which are also its threads. The default is 1.
        gpus_per_trial: The GPUs of each trial, which may be a fraction. By default it follows the trials' size.
        address: A Ray cluster's address. By default it is RAY_ADDRESS, or else a private local Ray is started.
        wait_for_nodes: Whether to wait for an autoscaler if no node can hold a trial yet.
        storage: Where all nodes write checkpoints, and where the ledger is copied to.
        tracking_uri: The MLflow store. By default it is MLFLOW_TRACKING_URI, or else the store in `out`.
        redo: The arm or arms to train again if they have changed.
        patience: The seconds to wait for storage that fails, or for a worker that is silent.

    Raises:
        BadInput: The space or an argument is not valid.
        StudyFailed: The launch ended in failure.
        KeyboardInterrupt: The launch was interrupted. The study keeps its work.
    """
    positive = {"time_limit": time_limit, "max_concurrent": max_concurrent, "cpus_per_trial": cpus_per_trial}
    for argument, value in (positive | {"patience": patience}).items():
        if value is not None and (isinstance(value, bool) or not value > 0):
            raise BadInput(f"{argument} is {value}, but it should be a number above 0.")
    request = Request.of(address, cpus_per_trial, gpus_per_trial, max_concurrent, wait_for_nodes, patience)
    arms_to_redo = (redo,) if isinstance(redo, str) else tuple(redo)
    options = replace(
        space._options if isinstance(space, Space) else Options(space),
        out=out,
        name=name,
        request=request,
        storage=storage,
        tracking_uri=tracking_uri,
        time_limit=time_limit,
        redo=arms_to_redo,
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
    """Opens the study in a folder, such as `runs/NAME`. It may still be running. Raises BadInput if there is none."""
    return Study(path)
