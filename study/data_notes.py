"""What a user must know of a study's examples: where each split comes from, and which examples two of them share."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from search_spaces.errors import BadInput
from search_spaces.spec.examples import examples_of
from search_spaces.spec.files import base_name
from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.training.eval_batches import eval_batches
from tasks.base import IGNORE, Task
from tasks.draws import Draws, Split

_NAMES = {"train": "training", "val": "validation", "test": "test"}
_KEYS = {"train": "train.data", "val": "eval.val_data", "test": "eval.test_data"}
_EVALUATED: tuple[Split, ...] = ("val", "test")
_SOLVED = 200


def data_notes(valid: ValidSpace) -> Iterator[str]:
    configs = [config for family in valid.space.arms for config in valid.configs_by_arm[family].configs]
    by_file = {config.train.data: config for config in configs}
    notes = [note for config in by_file.values() for note in _of_files(valid, config)]
    yield from dict.fromkeys(notes)
    by_task = {config.task.kind: config for config in configs}
    if valid.space.eval.seed and not any(_seed_matters(valid, config) for config in by_task.values()):
        yield "eval.seed has no effect here: the validation and test examples are the same for every seed."


def _of_files(valid: ValidSpace, config: TrialConfig) -> Iterator[str]:
    evaluation = valid.space.eval
    sources = {"train": config.train.data, "val": evaluation.val_data, "test": evaluation.test_data}
    if not any(sources.values()):
        return
    problems: dict[str, list[Any]] = {}
    if config.train.data:
        problems["train"] = list(examples_of(config.stage_tasks()[0], config.train.data, valid.files).values())
    for split in _EVALUATED:
        default = slices(config.task, evaluation, split)[0]
        batches = eval_batches(default, config.layout, evaluation.seed, split, valid.files)
        problems[split] = [each.problems for each in batches]

    rows = {split: _rows(own) for split, own in problems.items()}
    generated = [_NAMES[split] for split, name in sources.items() if not name]
    if generated:
        keys = listed(_KEYS[split] for split, name in sources.items() if not name)
        yield f"The {listed(generated)} examples are generated. To read them from a file too, set {keys}."
    for source, name in sources.items():
        task = config.stage_tasks()[0] if source == "train" else config.task.changed(evaluation.task)
        if name and generated and not _agrees_with_the_solver(task, problems[source][0], config):
            raise BadInput(
                f"The targets in {base_name(name)} are not those of our solver, so it does not go with generated "
                "examples. It may number things otherwise. Give all of train.data, eval.val_data and eval.test_data."
            )
    for first, second in itertools.combinations(rows, 2):
        seen = set(rows[first])
        if shared := sum(row in seen for row in rows[second]):
            total = len(rows[second])
            yield f"{shared:,} of the {total:,} {_NAMES[second]} examples are also {_NAMES[first]} examples."


def _rows(by_batch: list[Any]) -> list[bytes]:
    """Each example as a value that equals that of an equal example."""
    tables = [torch.cat([field.reshape(len(field), -1) for field in each], dim=1) for each in by_batch]
    return [row.tobytes() for table in tables for row in table.numpy()]


def _agrees_with_the_solver(task: Task, problems: Any, config: TrialConfig) -> bool:
    first = type(problems)(*(field[:_SOLVED] for field in problems))
    targets = task.encode(first, config.layout, task.levels()).targets
    each = (type(problems)(*(field.tolist() for field in row)) for row in zip(*first, strict=True))
    return bool(((targets == torch.tensor([task.solve(problem) for problem in each])) | (targets == IGNORE)).all())


def _seed_matters(valid: ValidSpace, config: TrialConfig) -> bool:
    for split in _EVALUATED:
        for part in slices(config.task, valid.space.eval, split):
            drawn = [part.task.draw(Draws.at(seed, split, 0, 16), part.task.levels()) for seed in (0, 1)]
            if part.temperature or (not part.data and _rows(drawn[:1]) != _rows(drawn[1:])):
                return True
    return False
