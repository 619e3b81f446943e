"""The files of a study that go to MLflow, and a digest that tells whether they and MLflow are up to date."""

import hashlib
from pathlib import Path

from study.record.folder import Folder
from study.record.ledger import Ledger
from study.record.provenance import code_version
from study.tracking.store import STUDY_TAG, Store, find_experiment

RESULT_FILES = (
    "report.html",
    "summary.csv",
    "verdicts.csv",
    "laws.csv",
    "scaling.csv",
    "findings.csv",
    "trials.parquet",
    "metrics.parquet",
    "space.yaml",
)
RESULT_FOLDERS = ("figures", "tables")
DIGEST_TAG = "study.digest"


def outputs_digest(folder: Folder, ledger: Ledger, state: str) -> str:
    """A hash of the study's result files, and of all that they and its MLflow runs are made from."""
    revisions = [(trial.id, trial.revision) for trial in ledger.trials()]
    current_folder = Path.cwd()  # the report's commands are relative to it
    study = ledger.study().model_dump_json(exclude={"written", "confirm_searches"})  # any further launch rewrites these
    sources = [code_version(), current_folder, state, study, revisions]
    digest = hashlib.sha256(repr([*sources, sorted(ledger.run_ids().items())]).encode())
    in_folders = [path for name in RESULT_FOLDERS for path in sorted((folder.path / name).glob("*"))]
    for path in [*(folder.path / name for name in RESULT_FILES), *in_folders]:
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def outputs_are_current(folder: Folder, ledger: Ledger, store: Store, state: str) -> bool:
    """Whether the store was given the whole study as it is now, and nobody has deleted a run or a result file since."""
    try:
        client = store.client()
        from mlflow.entities import ViewType

        study = ledger.study()
        experiment = find_experiment(client, study, ledger.launches())
        ours = f"tags.`{STUDY_TAG}` = '{study.id}'"
        if experiment is None or client.search_runs([experiment], ours, ViewType.DELETED_ONLY, max_results=1):
            return False
        closed = f"tags.`{DIGEST_TAG}` = '{outputs_digest(folder, ledger, state)}' and attributes.status != 'RUNNING'"
        return bool(client.search_runs([experiment], f"{ours} and {closed}", max_results=1))
    except Exception:  # MLflow's errors share no base class. The mirror meets the same one, and reports it
        return False
