"""A study's MLflow experiment."""

from collections.abc import Iterable
from typing import Any

from study.record.entries import Launch, Study
from study.tracking.store import STUDY_TAG, Store

_LAUNCH_TAG = "study.launch"


def find_experiment(client: Any, study: Study, launches: Iterable[Launch]) -> str | None:
    """One that was last written by a launch that this ledger does not know belongs to a copy of the study."""
    known = ["", *(repr(launch.started) for launch in launches)]
    found = client.search_experiments(filter_string=f"tags.`{STUDY_TAG}` = '{study.id}'")
    by_launch = {each.tags.get(_LAUNCH_TAG, ""): str(each.experiment_id) for each in found}
    return next((by_launch[launch] for launch in reversed(known) if launch in by_launch), None)


def claim_experiment(client: Any, store: Store, study: Study, launches: list[Launch]) -> str:
    experiment = find_experiment(client, study, launches) or _create(client, store, study)
    if launches:
        client.set_experiment_tag(experiment, _LAUNCH_TAG, repr(launches[-1].started))
    return experiment


def _create(client: Any, store: Store, study: Study) -> str:
    name = study.name
    number = 1
    while client.get_experiment_by_name(name):
        number += 1
        name = f"{study.name} ({number})"
    tags = {STUDY_TAG: study.id, "mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(name, store.artifact_location(study.id), tags))
