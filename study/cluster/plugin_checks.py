"""Tests a user's tasks and models on a node before they train, as the node may lack a library that they import."""

from collections.abc import Callable
from typing import Any

from search_spaces.spec import plugins
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.search.planner import Planner
from study.training.contract import batches_are_made_on_the_device_without_reading_it, problems
from tasks.errors import BadInput
from tasks.reading.files import Files

_ONLY_FOR_A_GPU = batches_are_made_on_the_device_without_reading_it.__name__


def check_plugins(planner: Planner, valid: ValidSpace, on_a_node: Callable[..., Any]) -> list[str]:
    """Refuses an arm that fails a check, and returns the arms whose task may not work on a GPU.

    `on_a_node(function, *arguments)` gives the result of that call.
    """
    configs = {arm: config.model_dump() for arm, config in _untried(planner, valid).items()}
    found = on_a_node(_problems, configs, planner.stored_files()) if configs else {}
    for arm, by_check in found.items():
        for name, problem in by_check.items():
            if problem and name != _ONLY_FOR_A_GPU:
                raise BadInput(f"The arm {arm} fails the check that {name.replace('_', ' ')}: {problem}.")
    return [arm for arm, by_check in found.items() if by_check.get(_ONLY_FOR_A_GPU)]


def _untried(planner: Planner, valid: ValidSpace) -> dict[str, TrialConfig]:
    """One configuration of each arm that uses a plug-in and has no trial yet."""
    study = planner.study
    begun = {study.family(trial.arm) for trial in planner.trials.values() if not trial.superseded}
    families = [name for name, arm in study.space.arms.items() if name not in begun and plugins.uses_a_plugin(arm)]
    return {family: valid.configs_by_arm[family].configs[0] for family in families}


def _problems(by_arm: dict[str, dict[str, Any]], files: Files) -> dict[str, dict[str, str | None]]:
    return {arm: problems(TrialConfig.of(config, files)) for arm, config in by_arm.items()}
