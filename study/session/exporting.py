"""One trial's configuration as a space of its own."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml
from torch.utils._pytree import tree_map

from search_spaces.spec.paths import nest
from search_spaces.spec.slices import continual_names, metric_names
from search_spaces.spec.trial import TrialConfig
from study.record.entries import StoredCheckpoint, Study, Trial
from study.record.folder import Folder, read_checkpoint
from study.record.storage import Storage
from tasks.errors import BadInput


class Exported(NamedTuple):
    trial: str
    settings: dict[str, Any]
    origin: str

    @property
    def text(self) -> str:
        """A line for each section."""
        lines = [f"# {self.origin}"]
        for key, value in self.settings.items():
            [section] = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**9).splitlines()
            lines.append(f"{key}: {section[1:-1]}")
        return "\n".join([*lines, ""])


def exported_space(folder: Folder, name: str, weights: bool) -> Exported:
    """Its files are the study's own copies, by their whole paths."""
    snapshot = folder.snapshot()
    study = snapshot.study
    trial = snapshot.trial(name)
    config = TrialConfig.of(trial.config, snapshot.files)

    def path_of(stored: StoredCheckpoint) -> str:
        return _local_copy(stored, folder, study)

    stages = _stages(config, trial, path_of)
    if weights:
        folder.checkpoint(study, trial)  # which says why, if there is none
        stages = _starting_from(path_of(trial.checkpoints[-1]), stages, config)
    settings = {**nest(config.changed_settings()), "stages": stages, **_scoring(study, trial, config)}

    def with_its_folder(value: Any) -> Any:
        is_a_file = isinstance(value, str) and value.startswith("files/") and (folder.path / value).is_file()
        return str(folder.path / value) if is_a_file else value

    settings = tree_map(with_its_folder, {key: value for key, value in settings.items() if value})
    return Exported(trial.id, settings, f"The trial {json.dumps(trial.id)} of the study {json.dumps(study.name)}.")


def _stages(config: TrialConfig, trial: Trial, path_of: Callable[[StoredCheckpoint], str]) -> list[dict[str, Any]]:
    """What was borrowed from another arm becomes the very checkpoint that this trial had."""
    donors = {(donor.arm, donor.at): donor.checkpoint for donor in trial.donors}
    stages = []
    for stage in config.stages:
        written = stage.model_dump(mode="json", exclude_defaults=True)
        for part, source in stage.borrow.items():
            if source.arm:
                written["borrow"][part] = {"file": path_of(donors[source.arm, source.at])}
        stages.append(written)
    return stages


def _starting_from(checkpoint: str, stages: list[dict[str, Any]], config: TrialConfig) -> list[dict[str, Any]]:
    if not config.model.parts():
        raise BadInput(f"--weights needs a model that names its parts, and {config.model.kind} has no parts().")
    first, *others = stages or [{}]
    first = {key: value for key, value in first.items() if key != "reset"}
    return [first | {"borrow": {part: {"file": checkpoint} for part in config.model.parts()}}, *others]


def _scoring(study: Study, trial: Trial, config: TrialConfig) -> dict[str, Any]:
    """The examples that it is scored on, which training also leaves out, and the seeds."""
    evaluation = study.assignment(trial).evaluation
    space = study.space
    needs_probes = space.confirm.metric not in metric_names(config, evaluation, "test") | continual_names(
        config, evaluation
    )
    return {
        "eval": evaluation.model_dump(mode="json", exclude_defaults=True, exclude={"probes"}),
        "search": space.search.model_dump(include={"seed"}, exclude_defaults=True),
        "confirm": space.confirm.model_dump(include={"metric", "mode"}, exclude_defaults=True)
        if not needs_probes
        else {},
    }


def _local_copy(stored: StoredCheckpoint, folder: Folder, study: Study) -> str:
    """One that lies only in the study's storage is fetched into its folder."""
    path = folder.path / stored.path
    if not path.exists():
        data = read_checkpoint(stored, *folder.places(study))
        if data is None:
            raise BadInput(f"{stored.path} is missing or damaged.")
        Storage(str(folder.path)).write(stored.path, data)
    return str(path)
