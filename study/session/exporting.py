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
    """A space that trains one trial's configuration."""

    trial: str
    settings: dict[str, Any]
    origin: str
    """A sentence that names the trial and its study."""

    @property
    def text(self) -> str:
        """The space as YAML, with one line for each section."""
        lines = [f"# {self.origin}"]
        for key, value in self.settings.items():
            # Dumped inside a list, whose brackets are then cut off, a scalar takes one line like any other value.
            [section] = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**9).splitlines()
            lines.append(f"{key}: {section[1:-1]}")
        return "\n".join([*lines, ""])


def exported_space(folder: Folder, name: str, weights: bool) -> Exported:
    """A space for the trial `name`, which is a trial's id or an arm's name for its winner.

    With `weights`, the space starts from the trial's last checkpoint. It names the study's own copies of any files, by
    their absolute paths.
    """
    snapshot = folder.snapshot()
    study = snapshot.study
    trial = snapshot.trial(name)
    config = TrialConfig.of(trial.config, snapshot.files)

    def path_of(stored: StoredCheckpoint) -> str:
        return _local_copy(stored, folder, study)

    stages = _stages(config, trial, path_of)
    if weights:
        folder.checkpoint(study, trial)  # raises BadInput with the reason, if the trial has no checkpoint
        stages = _starting_from(path_of(trial.checkpoints[-1]), stages, config)
    settings = {**nest(config.changed_settings()), "stages": stages, **_scoring_sections(study, trial, config)}

    def as_absolute_path(value: Any) -> Any:
        is_a_file = isinstance(value, str) and value.startswith("files/") and (folder.path / value).is_file()
        return str(folder.path / value) if is_a_file else value

    settings = tree_map(as_absolute_path, {key: value for key, value in settings.items() if value})
    return Exported(trial.id, settings, f"The trial {json.dumps(trial.id)} of the study {json.dumps(study.name)}.")


def _stages(config: TrialConfig, trial: Trial, path_of: Callable[[StoredCheckpoint], str]) -> list[dict[str, Any]]:
    """The trial's stages as settings. Where a stage borrows from an arm, it names the checkpoint that it got."""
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
    """The stages, with the first one changed to borrow every part of the model from `checkpoint`."""
    if not config.model.parts():
        raise BadInput(f"--weights needs a model that names its parts, and {config.model.kind} has no parts().")
    first, *others = stages or [{}]
    first = {key: value for key, value in first.items() if key != "reset"}
    return [first | {"borrow": {part: {"file": checkpoint} for part in config.model.parts()}}, *others]


def _scoring_sections(study: Study, trial: Trial, config: TrialConfig) -> dict[str, Any]:
    """The `eval`, `search` and `confirm` sections that give the same held-out examples, seeds and metric."""
    evaluation = study.assignment(trial).evaluation
    space = study.space
    # A single trial is exported without probes, so it cannot keep a verdict's metric that is a probe's.
    available_metrics = metric_names(config, evaluation, "test") | continual_names(config, evaluation)
    confirm = {}
    if space.confirm.metric in available_metrics:
        confirm = space.confirm.model_dump(include={"metric", "mode"}, exclude_defaults=True)
    return {
        "eval": evaluation.model_dump(mode="json", exclude_defaults=True, exclude={"probes"}),
        "search": space.search.model_dump(include={"seed"}, exclude_defaults=True),
        "confirm": confirm,
    }


def _local_copy(stored: StoredCheckpoint, folder: Folder, study: Study) -> str:
    """The path of a checkpoint in the study's folder. It is fetched first if only the study's storage has it."""
    path = folder.path / stored.path
    if not path.exists():
        data = read_checkpoint(stored, *folder.places(study))
        if data is None:
            raise BadInput(f"{stored.path} is missing or damaged.")
        Storage(str(folder.path)).write(stored.path, data)
    return str(path)
