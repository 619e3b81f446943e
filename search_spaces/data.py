"""A file of examples, one a line, in the format of its task."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch

from search_spaces import files
from search_spaces.errors import BadInput
from search_spaces.text import decode
from tasks import Task


def parse_examples(task: Task, data: bytes, source: str) -> dict[int, Any]:
    """The file's problems by difficulty, easiest first. `source` names the file in messages."""
    rows = defaultdict(list)
    for number, line in enumerate(decode(data, source).split("\n"), 1):
        if line.strip():
            try:
                problem, level = task.read_line(line)
            except ValueError as error:
                raise BadInput(f"{source}, line {number}: {error}.") from None
            rows[level].append(problem)
    if not rows:
        raise BadInput(f"{source} has no examples.")
    return {
        level: type(problems[0])(*map(torch.tensor, zip(*problems, strict=True)))
        for level, problems in sorted(rows.items())
    }


def training_set(task: Task, name: str) -> dict[int, Any]:
    """The same for `train.data`. It is parsed once for all tasks that differ only in how they show a problem."""
    shown = task.model_dump(exclude=set(task.presentation))
    found = _parsed(type(task).model_validate(shown), name)
    if missing := [level for level in task.levels() if level not in found]:
        raise BadInput(f"{files.base_name(name)} has no example of difficulty {missing[0]}, which the task trains on.")
    return found


@lru_cache(maxsize=4)
def _parsed(task: Task, name: str) -> dict[int, Any]:
    return parse_examples(task, files.read(name), files.base_name(name))
