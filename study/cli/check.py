"""`study check`."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.load.messages import reason
from search_spaces.spec import plugins
from search_spaces.spec.files import Files
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.record.errors import summarize
from study.training.contract import MODEL_CHECKS, TASK_CHECKS, Broken


def _of_plugin(path: Path) -> Iterator[tuple[str, TrialConfig]]:
    """Each of its tasks and models with default settings, and with a shipped one for the other half."""
    files = Files()
    plugin = files.add(path)
    usual = {"task": {"kind": "pointer"}, "model": {}, "budget": {"steps": 1}}
    for section, kinds in plugins.kinds(plugin, files).items():
        for kind in (kind for kind in kinds if kind not in plugins.SHIPPED[section]):
            try:
                yield kind, TrialConfig.of({**usual, "plugin": plugin, section: {"kind": kind}}, files)
            except Exception as error:
                cause = reason(error) if isinstance(error, ValueError) else summarize(error)
                advice = BadInput(f"{kind} does not work with default settings: {cause}. Check a space that uses it.")
                raise plugins.blame(error, plugin) or advice from None


def _problem(check: Callable[[Any], None], subject: Any, plugin: str | None) -> str | None:
    try:
        check(subject)
    except Broken as error:
        return str(error)
    except Exception as error:  # it is the user's code that runs
        return str(plugins.blame(error, plugin) or summarize(error))
    return None


def run(arguments: Namespace) -> int:
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs what it raises
    if arguments.source.endswith(".py"):
        configs = dict(_of_plugin(Path(arguments.source).expanduser()))
    else:
        configs = {
            arm: found.configs[0] for arm, found in read_space(arguments.source, arguments.scale).configs_by_arm.items()
        }
    outcomes = {
        name: {
            **{check.__name__: _problem(check, config.task, config.plugin) for check in TASK_CHECKS},
            **{check.__name__: _problem(check, config, config.plugin) for check in MODEL_CHECKS},
        }
        for name, config in configs.items()
    }
    passed = not any(problem for own in outcomes.values() for problem in own.values())
    if arguments.json:
        print(json.dumps({"passed": passed, "problems": outcomes}))
    for name, own in () if arguments.json else outcomes.items():
        print(f"{name}: {sum(not problem for problem in own.values())} of {len(own)} checks pass")
        for check, problem in own.items():
            print(*[f"  FAILED {check.replace('_', ' ')}: {problem}\n"] * bool(problem), end="")
    return 0 if passed else 1
