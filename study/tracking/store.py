"""Which MLflow store a study goes to, how to reach it, and its experiment there. MLflow is imported on first use."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from study.record.entries import Launch, Study
from study.record.errors import summarize
from study.record.storage import user_path
from study.tracking.address import HIDDEN, harmless, secrets_in
from tasks.errors import BadInput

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
_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql")
_DRIVER_PACKAGES = {"psycopg": "psycopg[binary]", "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}
STUDY_TAG = "study.id"
TRIAL_TAG = "trial"


def every_page(search: Callable[..., Any]) -> list[Any]:
    """All the results of one of MLflow's paged searches."""
    page = search()
    found = list(page)
    while page.token:
        page = search(page_token=page.token)
        found += page
    return found


def _sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL  # slow to import

    return str(URL.create("sqlite", database=str(path)))


def _scheme(uri: str) -> str:
    """The address's scheme without any driver: `postgresql` for `postgresql+psycopg2://...`."""
    return uri.partition(":")[0].partition("+")[0]


def _empty_sqlite_store(file: Path) -> None:
    """Empties an SQLite store, and leaves a backup beside it. This is in place, as MLflow keeps connections open."""
    aside = file.with_name(f"{file.name}.half-made-{time.time_ns()}")
    with closing(sqlite3.connect(file)) as store, closing(sqlite3.connect(aside)) as backup:
        store.backup(backup)
        with closing(sqlite3.connect(":memory:")) as empty:
            empty.backup(store)


class StoreUnusable(Exception):
    """The store can be reached, but cannot be used until somebody repairs or upgrades it."""


@dataclass(frozen=True)
class Store:
    """The address of an MLflow store: a server, or a database."""

    uri: str
    home: Path
    """The folder of the studies, which holds the artifacts of a store that has no server."""

    @classmethod
    def choose(cls, home: Path, given: str | None = None, last_used: str | None = None) -> "Store":
        """The store of the flag `given`, else of MLFLOW_TRACKING_URI, else the study's last, else the one in `home`."""
        named = given or os.environ.get("MLFLOW_TRACKING_URI")
        uri = named or last_used or cls.local(home).uri
        if uri.endswith(f"://{HIDDEN}"):
            raise BadInput("The study could not keep its MLflow address without a secret. Give --tracking-uri again.")
        if _scheme(uri) not in _SCHEMES or "://" not in uri:
            raise BadInput(
                f"MLflow cannot track to {harmless(uri)}. Give a server (http://HOST:PORT) "
                "or a database (sqlite:///PATH, postgresql://...)."
            )
        path = uri.removeprefix("sqlite:///")
        if path != uri and not path.startswith("/"):
            uri = _sqlite_uri(user_path(path))
        store = cls(uri, home)
        if named:
            store._check_address()
        return store

    @classmethod
    def local(cls, home: Path) -> "Store":
        """The default store: an SQLite file in the folder of the studies."""
        return cls(_sqlite_uri(home / "mlflow.db"), home)

    def _check_address(self) -> None:
        try:
            if self.served:
                urlsplit(self.uri).port  # noqa: B018 (reading a bad port raises ValueError)
            else:
                self._engine().dispose()
        except ImportError as error:
            driver = _DRIVER_PACKAGES.get(error.name or "", error.name)
            raise BadInput(f"{self.public} needs a database driver. Install it: pip install '{driver}'") from None
        except Exception as error:  # SQLAlchemy's errors, and ValueError
            raise BadInput(
                f"{self.public} is no usable address: {self.explain(error)}. "
                "In a password, write @ as %40 and / as %2F."
            ) from None

    def _engine(self) -> Any:
        import sqlalchemy

        return sqlalchemy.create_engine(self.uri, poolclass=sqlalchemy.NullPool)

    def explain(self, error: BaseException) -> str:
        """The error as one line, without any secret of the store's address."""
        return str(error) if isinstance(error, StoreUnusable) else summarize(error, secrets_in(self.uri))

    @property
    def default(self) -> bool:
        """Whether this is the default store, in the folder of the studies."""
        return self == self.local(self.home)

    @property
    def served(self) -> bool:
        """Whether the address is that of an MLflow server, and not of a database."""
        return _scheme(self.uri) in ("http", "https")

    @property
    def file(self) -> Path | None:
        """The file of an SQLite store, or None for any other store."""
        from sqlalchemy import make_url

        return Path(make_url(self.uri).database or "") if _scheme(self.uri) == "sqlite" else None

    @property
    def public(self) -> str:
        """The address without credentials."""
        return harmless(self.uri)

    @property
    def remembered(self) -> str | None:
        """The address that the ledger keeps. It is None for the default store, which so follows a moved study."""
        return None if self.default else self.public

    def artifact_location(self, study_id: str) -> str | None:
        """The URI for a study's artifacts, or None if a server chooses it. MLflow's default is the current folder."""
        return None if self.served else (self.home / "artifacts" / study_id).as_uri()

    def client(self) -> Any:
        """An `MlflowClient` for the store. A database gets its tables if it has none yet."""
        os.environ.update(QUIET_ENVIRONMENT)
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        for name in ("mlflow", "alembic", "urllib3"):  # their messages can quote credentials
            logging.getLogger(name).propagate = False
            logging.getLogger(name).handlers = [logging.NullHandler()]
        from mlflow import MlflowClient

        if self.served:
            return MlflowClient(self.uri)
        file = self.file
        # Two studies must not both create the tables, wherever each has its folder.
        with FileLock(file.resolve().with_name(f".{file.stem}.lock") if file else self.home / ".mlflow.lock"):
            is_half_made = self._check_schema()
            try:
                client = MlflowClient(self.uri)
            except Exception:  # MLflow can complete only some half-made schemas
                if not is_half_made or not file:
                    raise
                _empty_sqlite_store(file)
                client = MlflowClient(self.uri)
            if self.default:
                self._follow_move()
        return client

    def _check_schema(self) -> bool:
        """Returns whether the database's schema is half made. Raises StoreUnusable for another MLflow version's.

        MLflow's client would migrate an older database unasked, and lock out the server that it belongs to.
        """
        import sqlalchemy
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory
        from mlflow.store import db_migrations

        if self.file and not self.file.exists():
            return False
        or_start_anew = f" Or move {self.file} away, and 'study sync' fills a new store." if self.file else ""
        try:
            with self._engine().connect() as connection:
                has_tables = sqlalchemy.inspect(connection).has_table("experiments")
                # MLflow adds its first experiment once the schema is whole.
                if not has_tables or not connection.exec_driver_sql("SELECT count(*) FROM experiments").scalar():
                    return bool(has_tables)
                found = MigrationContext.configure(connection).get_current_revision()
        except sqlalchemy.exc.DatabaseError as error:
            if self.file and not isinstance(error, sqlalchemy.exc.OperationalError):
                raise StoreUnusable(f"It is damaged. Put a backup in its place.{or_start_anew}") from None
            raise
        scripts = ScriptDirectory(str(Path(db_migrations.__file__).parent))
        if found == scripts.get_current_head():
            return False
        if found and found not in {script.revision for script in scripts.walk_revisions()}:
            raise StoreUnusable(f"It is of a newer MLflow. Upgrade the mlflow that is installed here.{or_start_anew}")
        raise StoreUnusable(
            "It is of an older MLflow, and was left as it is. Give its server's address, or back it up and run "
            f"'mlflow db upgrade' with its own.{or_start_anew}"
        )

    def _follow_move(self) -> None:
        """Updates the artifact paths if the folder of the studies has moved.

        MLflow records them as absolute paths, and has no call to change them.
        """
        with closing(sqlite3.connect(self.home / "mlflow.db", timeout=60)) as db, db:
            query = (
                "SELECT experiment_id, artifact_location, value "
                "FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?"
            )
            for number, old, study_id in db.execute(query, [STUDY_TAG]).fetchall():
                new = self.artifact_location(study_id)
                if old != new and (self.home / "artifacts" / study_id).is_dir():
                    db.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", [new, number])
                    for table, column in (("runs", "artifact_uri"), ("logged_models", "artifact_location")):
                        update = f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?"
                        db.execute(update, [old, new, number])


_LAUNCH_TAG = "study.launch"


def find_experiment(client: Any, study: Study, launches: Iterable[Launch]) -> str | None:
    """The id of the study's experiment, or None if the store has none.

    An experiment is tagged with the last launch that wrote to it. If that is none of these `launches`, the experiment
    belongs to a copy of the study, and is not returned.
    """
    known = ["", *(repr(launch.started) for launch in launches)]
    found = client.search_experiments(filter_string=f"tags.`{STUDY_TAG}` = '{study.id}'")
    by_launch = {each.tags.get(_LAUNCH_TAG, ""): str(each.experiment_id) for each in found}
    return next((by_launch[launch] for launch in reversed(known) if launch in by_launch), None)


def claim_experiment(client: Any, store: Store, study: Study, launches: list[Launch]) -> str:
    """Finds or creates the study's experiment, tags it with the latest launch, and returns its id."""
    experiment = find_experiment(client, study, launches) or _create_experiment(client, store, study)
    if launches:
        client.set_experiment_tag(experiment, _LAUNCH_TAG, repr(launches[-1].started))
    return experiment


def _create_experiment(client: Any, store: Store, study: Study) -> str:
    name = study.name
    number = 1
    while client.get_experiment_by_name(name):
        number += 1
        name = f"{study.name} ({number})"
    tags = {STUDY_TAG: study.id, "mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(name, store.artifact_location(study.id), tags))
