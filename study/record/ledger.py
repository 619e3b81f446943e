"""The ledger: one SQLite file that holds all that is known about a study.

Optuna's history, ASHA's rungs and MLflow's runs are rebuilt from it. It uses a rollback journal and not a
write-ahead log, so that it is one file at rest and works on network file systems.
"""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from search_spaces.errors import BadInput
from study.record.entries import Launch, Study, Trial
from study.record.errors import StudyFailed
from study.training.interface import Result

FORMAT = 1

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
    trial: str
    step: int
    stage: int
    flops: float
    time: float
    metrics: dict[str, float]


class Ledger:
    """One connection, for one thread. Only the holder of the study's lock may write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=120)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise BadInput(
                    f"{path} has format version {version}, and this version of the tool reads up to {FORMAT}. "
                    "Upgrade the tool to open it."
                )
            self._revision = self._db.execute("SELECT coalesce(max(revision), 0) FROM trials").fetchone()[0]
        except sqlite3.Error as error:
            raise BadInput(f"{path} is not a ledger that can be read: {error}.") from None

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
        return Study.model_validate_json(self._db.execute("SELECT entry FROM study").fetchone()[0])

    def changes(self) -> int:
        """How many writes it has had: of two copies, the one with more is the later."""
        return int(self._db.execute("SELECT changes FROM study").fetchone()[0])

    def launches(self) -> list[Launch]:
        rows = self._db.execute("SELECT entry FROM launches ORDER BY rowid").fetchall()
        return [Launch.model_validate_json(entry) for (entry,) in rows]

    def trials(self, after_revision: int = -1) -> list[Trial]:
        """In the order of their creation."""
        query = "SELECT rowid, entry FROM trials WHERE revision > ?"
        rows = sorted(self._db.execute(query, [after_revision]).fetchall())
        return [Trial.model_validate_json(entry) for _, entry in rows]

    def evaluations(self, trial: str | None = None) -> list[Evaluation]:
        if trial:
            rows = self._db.execute("SELECT * FROM evaluations WHERE trial = ? ORDER BY step", [trial]).fetchall()
        else:
            rows = self._db.execute("SELECT * FROM evaluations ORDER BY trial, step").fetchall()
        return [Evaluation._make((*row[:-1], json.loads(row[-1]))) for row in rows]

    def run_ids(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT trial, run_id FROM mlflow_runs").fetchall())

    def put_study(self, study: Study, *trials: Trial) -> None:
        """With the trials that its growth changes, all or nothing."""
        with self._transaction():
            self._db.execute("UPDATE study SET entry = ?", [study.model_dump_json()])
            self._write_trials(trials, notable=True)

    def put_launch(self, launch: Launch) -> None:
        with self._transaction():
            self._db.execute("REPLACE INTO launches VALUES (?, ?)", [launch.started, launch.model_dump_json()])

    def put_trials(self, *trials: Trial, result: Result | None = None, notable: bool = True) -> None:
        """Writes the trials, and the first one's result, all or nothing.

        An evaluation that is made again after a resume keeps its first values, which MLflow may hold already.
        """
        with self._transaction():
            self._write_trials(trials, notable)
            if result and result.metrics:
                row = [trials[0].id, result.step, result.stage, float(result.flops), time.time()]
                self._db.execute(
                    "INSERT INTO evaluations VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
                    "SET metrics = json_patch(excluded.metrics, metrics)",
                    [*row, json.dumps(result.metrics)],
                )

    def put_added_scores(self, trial: Trial, metrics: dict[str, float]) -> None:
        """They join the trial's last evaluation."""
        with self._transaction():
            self._write_trials([trial], notable=True)
            query = "UPDATE evaluations SET metrics = json_patch(metrics, ?) WHERE trial = ? AND step = ?"
            self._db.execute(query, [json.dumps(metrics), trial.id, trial.steps])

    def put_run_ids(self, run_ids: dict[str, str]) -> None:
        with self._transaction():
            self._db.executemany("REPLACE INTO mlflow_runs VALUES (?, ?)", run_ids.items())

    def snapshot(self) -> bytes:
        """The file's content at one instant."""
        with closing(sqlite3.connect(":memory:")) as copy:
            self._db.backup(copy)
            return copy.serialize()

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
            yield


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StudyFailed(f"Cannot write {path}: {error}. If the disk is full, free some space.") from None
