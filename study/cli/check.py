"""`study check`: tests that a plug-in's or a space's tasks and models keep their contract."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from search_spaces.load.catalog import shipped
from search_spaces.load.messages import reason
from search_spaces.spec import plugins
from search_spaces.spec.bundle import add_plugin
from search_spaces.spec.paths import nest
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.record.errors import summarize
from study.record.storage import user_path
from study.training import contract
from tasks.errors import BadInput
from tasks.reading.files import Files


def _plugin_configs(path: Path) -> Iterator[tuple[str, TrialConfig]]:
    """The kind and a config for each task, model and optimizer of a plug-in.

    Each has its default settings, and the other parts of its config are shipped ones.
    """
    files = Files()
    plugin = add_plugin(files, path)
    files.trusted.add(plugin)
    defaults: dict[str, Any] = {"task": {"kind": "pointer"}, "model": {}, "budget": {"steps": 1}}
    for section, kinds in plugins.kinds(plugin, files).items():
        for kind in kinds:
            if kind in plugins.SHIPPED[section]:
                continue
            setting = "train.optimizer" if section == "optimizer" else section
            override = nest({f"{setting}.kind": kind})
            try:
                config = TrialConfig.of({**defaults, "plugin": plugin, **override}, files)
            except Exception as error:
                cause = reason(error) if isinstance(error, ValueError) else summarize(error)
                advice = BadInput(
                    f"{kind} does not work with default settings: {cause}. "
                    "To check it with settings of your own, give a space that uses it: study check SPACE.yaml"
                )
                raise plugins.blame(error, plugin) or advice from None
            if config.layout.channels:  # the file's models may need real-valued inputs, which pointer chasing lacks
                defaults["task"] = {"kind": config.task.kind}
            yield kind, config


def _configs(source: str, scale: str | None) -> dict[str, TrialConfig]:
    """The configs to check, by the kind of a plug-in's task, model or optimizer, or by the name of an arm."""
    if source.endswith(".py") or (source not in shipped() and Path(source).is_dir()):
        return dict(_plugin_configs(user_path(source)))
    valid = read_space(source, scale)
    return {arm: found.configs[0] for arm, found in valid.configs_by_arm.items()}


def _print_problems(name: str, problems: dict[str, str | None]) -> None:
    failed = {check: problem for check, problem in problems.items() if problem}
    print(f"{name}: {len(problems) - len(failed)} of {len(problems)} checks pass")
    for problem in dict.fromkeys(failed.values()):  # one fault often fails several checks
        checks = [check.replace("_", " ") for check in failed if failed[check] == problem]
        print(f"  FAILED {'; '.join(checks)}: {problem}")


def run(arguments: Namespace) -> int:
    configs = _configs(arguments.source, arguments.scale)
    outcomes = {name: contract.problems(config) for name, config in configs.items()}
    passed = not any(any(problems.values()) for problems in outcomes.values())
    if arguments.json:
        print(json.dumps({"passed": passed, "problems": outcomes}))
    else:
        for name, problems in outcomes.items():
            _print_problems(name, problems)
    return 0 if passed else 1
