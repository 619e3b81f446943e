"""The ledger: one SQLite file that holds all that is known about a study.

Optuna's history, ASHA's rungs and MLflow's runs are rebuilt from it. It uses a rollback journal and not a
write-ahead log, so that it is one file at rest and works on network file systems. Its SQL is that of SQLite 3.26,
which many cluster hosts have.
"""

import json
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from study.record.entries import Launch, Study, Trial
from study.record.errors import StudyFailed
from study.record.upgrade import upgrade_launch, upgrade_study, upgrade_trial
from study.training.interface import Result
from tasks.errors import BadInput

FORMAT = 3

T = TypeVar("T")

_ERRORS_WITHOUT_DAMAGE = (
    "SQLITE_BUSY",
    "SQLITE_CANTOPEN",
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_PERM",
    "SQLITE_READONLY",
)

_TABLES = f"""
BEGIN;
CREATE TABLE study (entry TEXT NOT NULL, changes INTEGER NOT NULL);
CREATE TABLE launches (started REAL PRIMARY KEY, entry TEXT NOT NULL);
CREATE TABLE trials (id TEXT NOT NULL UNIQUE, revision INTEGER NOT NULL, entry TEXT NOT NULL);
CREATE INDEX trials_by_revision ON trials (revision);
CREATE TABLE evaluations (
    trial TEXT NOT NULL, step INTEGER NOT NULL, stage INTEGER NOT NULL, flops REAL NOT NULL,
    time REAL NOT NULL, metrics TEXT NOT NULL, PRIMARY KEY (trial, step));
CREATE TABLE mlflow_runs (trial TEXT PRIMARY KEY, run_id TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Evaluation(NamedTuple):
    """The metrics of a trial at one step."""

    trial: str
    step: int
    stage: int
    flops: float
    time: float
    metrics: dict[str, float]


class History(NamedTuple):
    """What tells two copies of a ledger apart."""

    study: Study
    launches: set[float]
    """The start time of each launch."""
    extent: tuple[int, int, int]
    """The counts of launches, evaluations and writes. Of two copies that have not diverged, the later has more."""


class DamagedLedger(BadInput):
    pass


class Ledger:
    """A connection to a ledger, for one thread. Only the holder of the study's lock may write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path):
            self._db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=120)
            self._db.execute("PRAGMA secure_delete = ON")  # what an entry no longer says must leave the file
        version = self._format()
        if version > FORMAT:
            raise BadInput(
                f"{path} has format version {version}, and this version of the tool reads up to {FORMAT}. "
                "Upgrade the tool to open it."
            )
        self._revision = self._value("SELECT coalesce(max(revision), 0) FROM trials", int)

    @classmethod
    def create(cls, path: Path, study: Study) -> Self:
        draft = path.with_suffix(".new")  # a ledger is there whole, or not at all
        draft.unlink(missing_ok=True)
        with _writing(path), closing(sqlite3.connect(draft)) as db:
            db.executescript(_TABLES)
            with db:
                db.execute("INSERT INTO study VALUES (?, 0)", [study.model_dump_json()])
        draft.replace(path)
        return cls(path)

    def close(self) -> None:
        self._db.close()

    def study(self) -> Study:
        with _reading(self.path):
            return Study.model_validate(self._study_json())

    def changes(self) -> int:
        """The number of writes that the ledger has had."""
        return self._value("SELECT changes FROM study", int)

    def has_trials(self) -> bool:
        return self._value("SELECT count(*) FROM trials", bool)

    def launches(self) -> list[Launch]:
        is_older = self._format() < FORMAT

        def read(entry: str) -> Launch:
            launch = json.loads(entry)
            if is_older:
                upgrade_launch(launch)
            return Launch.model_validate(launch)

        return self._rows("SELECT entry FROM launches ORDER BY rowid", read)

    def trials(self, after_revision: int = -1) -> list[Trial]:
        """The trials in the order of their creation. With `after_revision`, only those that have changed since."""
        query = "SELECT entry FROM trials WHERE revision > ? ORDER BY +rowid"  # with the +, the index is still used
        version = self._format()
        if version == FORMAT:
            return self._rows(query, Trial.model_validate_json, after_revision)
        study = self._study_json()
        last_metrics = {evaluation.trial: evaluation.metrics for evaluation in self.evaluations()}

        def upgraded(entry: str) -> Trial:
            trial = json.loads(entry)
            upgrade_trial(trial, version, study, last_metrics.get(trial["id"], {}))
            return Trial.model_validate(trial)

        return self._rows(query, upgraded, after_revision)

    def evaluations(self, trial: str | None = None) -> list[Evaluation]:
        def read(*row: Any) -> Evaluation:
            return Evaluation._make((*row[:-1], json.loads(row[-1])))

        if trial:
            return self._rows("SELECT * FROM evaluations WHERE trial = ? ORDER BY step", read, trial)
        return self._rows("SELECT * FROM evaluations ORDER BY trial, step", read)

    def run_ids(self) -> dict[str, str]:
        """The id of each trial's MLflow run."""
        return dict(self._rows("SELECT trial, run_id FROM mlflow_runs", lambda *row: row))

    def history(self) -> History:
        """What tells this ledger from a copy. This reads the whole file, and so finds damage anywhere in it."""
        if (fault := self._value("PRAGMA integrity_check(1)", str)) != "ok":
            raise _damaged(self.path, fault.splitlines()[-1])
        self.trials()
        launches = {launch.started for launch in self.launches()}
        return History(self.study(), launches, (len(launches), len(self.evaluations()), self.changes()))

    def put_study(self, study: Study, *trials: Trial) -> None:
        """Writes the study and the trials that change with it, in one transaction."""
        with self._transaction():
            self._db.execute("UPDATE study SET entry = ?", [study.model_dump_json()])
            self._write_trials(trials, notable=True)

    def put_launch(self, launch: Launch) -> None:
        with self._transaction():
            self._write_launch(launch)

    def put_trials(self, *trials: Trial, result: Result | None = None, notable: bool = True) -> None:
        """Writes the trials, and the first one's result, in one transaction.

        A `notable` change gives the trials a new revision, so that MLflow is updated. An evaluation that is made again
        after a resume keeps its first values, which MLflow may hold already.
        """
        with self._transaction():
            self._write_trials(trials, notable)
            if result and result.metrics:
                trial = trials[0].id
                row = [trial, result.step, result.stage, float(result.flops), time.time()]
                self._db.execute("INSERT OR IGNORE INTO evaluations VALUES (?, ?, ?, ?, ?, '{}')", row)
                self._change_metrics(trial, result.step, lambda first: result.metrics | first)

    def put_added_scores(self, trial: Trial, metrics: dict[str, float]) -> None:
        """Writes the trial, and adds metrics to its last evaluation, in place of any of the same name."""
        with self._transaction():
            self._write_trials([trial], notable=True)
            self._change_metrics(trial.id, trial.steps, lambda earlier: earlier | metrics)

    def put_run_ids(self, run_ids: dict[str, str]) -> None:
        with self._transaction():
            self._db.executemany("REPLACE INTO mlflow_runs VALUES (?, ?)", run_ids.items())

    def snapshot(self) -> bytes:
        """The file's content at one instant."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, self.path.name)
            with _reading(self.path), closing(sqlite3.connect(path)) as copy:
                copy.execute("PRAGMA synchronous = OFF")
                self._db.backup(copy)
            return path.read_bytes()

    def _change_metrics(self, trial: str, step: int, change: Callable[[dict[str, float]], dict[str, float]]) -> None:
        where = "WHERE trial = ? AND step = ?"
        for metrics in self._rows(f"SELECT metrics FROM evaluations {where}", json.loads, trial, step):
            self._db.execute(f"UPDATE evaluations SET metrics = ? {where}", [json.dumps(change(metrics)), trial, step])

    def _format(self) -> int:
        return self._value("PRAGMA user_version", int)

    def _study_json(self) -> dict[str, Any]:
        version = self._format()
        study: dict[str, Any] = self._value("SELECT entry FROM study", json.loads)
        if version < FORMAT:
            trials = self._rows("SELECT entry FROM trials ORDER BY rowid", json.loads)
            with _reading(self.path):
                upgrade_study(study, version, trials, self.path.absolute().parent)
        return study

    def _rows(self, query: str, read: Callable[..., T], *values: Any) -> list[T]:
        """Runs a query, and returns what `read` makes of each row's columns."""
        with _reading(self.path):
            return [read(*row) for row in self._db.execute(query, values).fetchall()]

    def _value(self, query: str, read: Callable[[Any], T]) -> T:
        """Runs a query, and returns what `read` makes of the single column of its first row."""
        with _reading(self.path):
            return self._rows(query, read)[0]

    def _write_launch(self, launch: Launch) -> None:
        self._db.execute("REPLACE INTO launches VALUES (?, ?)", [launch.started, launch.model_dump_json()])

    def _write_trials(self, trials: Iterable[Trial], notable: bool) -> None:
        for trial in trials:
            if notable:
                # Revisions come from the clock, so that an older copy that is continued reuses no number.
                self._revision = max(self._revision + 1, time.time_ns() // 1000)
                trial.revision = self._revision
            self._db.execute(
                "INSERT INTO trials VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET revision = excluded.revision, entry = excluded.entry",
                [trial.id, trial.revision, trial.model_dump_json()],
            )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with _writing(self.path), self._db:
            self._db.execute("UPDATE study SET changes = changes + 1")
            if self._format() < FORMAT:  # reading leaves an older ledger as it is, and the first write upgrades it
                self._write_trials(self.trials(), notable=False)
                for launch in self.launches():
                    self._write_launch(launch)
                self._db.execute("UPDATE study SET entry = ?", [self.study().model_dump_json()])
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
            yield


def _damaged(path: Path, cause: str) -> DamagedLedger:
    return DamagedLedger(
        f"{path} is damaged, and is not a ledger that can be read: {cause}. If the study had --storage, launch it with "
        "that again to restore it from there. Otherwise put a backup in its place."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a ledger into BadInput, or into DamagedLedger if its content is at fault."""
    try:
        yield
    except BadInput:
        raise
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith(_ERRORS_WITHOUT_DAMAGE):
            raise BadInput(f"Cannot read {path}: {error}.") from None
        raise _damaged(path, str(error)[:100]) from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise _damaged(path, "one of its entries is garbled") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Turns the errors of writing a ledger into StudyFailed."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise StudyFailed(f"Cannot write {path}: {error}. If the disk is full, free some space.") from None
