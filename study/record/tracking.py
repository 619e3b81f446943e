"""Which MLflow store a study goes to, and how to reach it. MLflow is imported only on first use."""

import logging
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from search_spaces.errors import BadInput
from study.record.errors import redact

QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}
# The mirror does its own retrying, and has nothing to say on the terminal.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}
_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")
STUDY_TAG = "study.id"
VIEW = "study"
"""The key of the saved view of the runs table."""


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


@dataclass(frozen=True)
class Store:
    uri: str
    home: Path
    """The folder of the studies, which holds the artifacts of a store that has no server."""

    @classmethod
    def choose(cls, home: Path, given: str | None = None, last_used: str | None = None) -> "Store":
        """The flag, else MLFLOW_TRACKING_URI, else the study's last store, else the one in `home`."""
        uri = given or os.environ.get("MLFLOW_TRACKING_URI") or last_used or _sqlite_uri(home / "mlflow.db")
        scheme = uri.partition(":")[0].partition("+")[0]  # without a driver, as in postgresql+psycopg2
        well_formed = "://" in uri or uri == "databricks"
        if scheme not in _SCHEMES or not well_formed:
            raise BadInput(
                f"MLflow cannot track to {redact(uri)}. Give a server (http://HOST:PORT) "
                "or a database (sqlite:///PATH, postgresql://...)."
            )
        path = uri.removeprefix("sqlite:///")
        if path != uri and not path.startswith("/"):
            uri = _sqlite_uri(Path(path).expanduser().resolve())
        return cls(uri, home)

    @property
    def default(self) -> bool:
        return self.uri == _sqlite_uri(self.home / "mlflow.db")

    @property
    def served(self) -> bool:
        return urlsplit(self.uri).scheme in ("http", "https", "databricks", "")

    @property
    def public(self) -> str:
        """The address without credentials."""
        return redact(self.uri)

    @property
    def remembered(self) -> str | None:
        """What the ledger keeps. The default store is not named, so that it follows a moved study."""
        return None if self.default else self.public

    def artifact_location(self, study_id: str) -> str | None:
        """A server chooses its own. Without this, MLflow would write under the current folder."""
        return None if self.served else (self.home / "artifacts" / study_id).as_uri()

    def client(self) -> Any:
        os.environ.update(QUIET_ENVIRONMENT)
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        for name in ("mlflow", "alembic", "urllib3"):  # their messages can quote credentials
            logging.getLogger(name).propagate = False
            logging.getLogger(name).handlers = [logging.NullHandler()]
        from mlflow import MlflowClient

        if not self.uri.startswith("sqlite"):
            return MlflowClient(self.uri)
        with FileLock(self.home / ".mlflow.lock"):  # two studies must not both create the tables
            client = MlflowClient(self.uri)
            if self.default:
                self._follow_move()
        return client

    def _follow_move(self) -> None:
        """MLflow records artifact folders as absolute paths, and has no call to change them after a move."""
        with closing(sqlite3.connect(self.home / "mlflow.db", timeout=60)) as db, db:
            query = (
                "SELECT experiment_id, artifact_location, value "
                "FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?"
            )
            for number, old, study_id in db.execute(query, [STUDY_TAG]).fetchall():
                new = self.artifact_location(study_id)
                if old != new and (self.home / "artifacts" / study_id).is_dir():
                    db.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", [new, number])
                    db.execute(
                        "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?",
                        [old, new, number],
                    )


def find_experiment(client: Any, study_id: str) -> str | None:
    found = client.search_experiments(filter_string=f"tags.`{STUDY_TAG}` = '{study_id}'")
    return str(found[0].experiment_id) if found else None
