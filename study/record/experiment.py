"""A study's MLflow experiment: which one is its own, and how its runs table first looks."""

import json
from collections.abc import Iterable
from typing import Any

from search_spaces.spec.schema import Space
from study.record.entries import Launch, Study
from study.record.names import mlflow_name
from study.record.tracking import STUDY_TAG, Store

VIEW = "study"
"""The key of the saved view of the runs table."""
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
    tags = {
        STUDY_TAG: study.id,
        "mlflow.experimentKind": "custom_model_development",
        "mlflow.note.content": study.space.question[:4000],
    }
    return str(client.create_experiment(name, store.artifact_location(study.id), tags))


def save_view(client: Any, experiment: str, space: Space, parent: str) -> None:
    """Left to itself, the runs table shows no metric, and hides the trials under their parent."""
    columns = [
        "attributes.`Duration`",
        *(f"metrics.`{mlflow_name(name)}`" for name in (space.objective.metric, space.confirm.metric, "flops")),
        "params.`parameters`",
        *(f"tags.`{name}`" for name in ("arm", "phase", "outcome")),
    ]
    view = {
        "selectedColumns": columns,
        "runsExpanded": {parent: True},
        "orderByKey": "tags.`mlflow.runName`",
        "orderByAsc": True,
    }
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{VIEW}", json.dumps(view))
