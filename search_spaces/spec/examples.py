"""A file of examples, one a line, in the format of its task."""

from collections import defaultdict
from typing import Any

import torch

from search_spaces.errors import BadInput
from search_spaces.spec.files import Files, base_name
from search_spaces.spec.text import decode
from tasks.base import Task
from tasks.rows import by_heading


def parse_examples(task: Task, data: bytes, source: str) -> dict[int, Any]:
    """The file's problems by difficulty, easiest first. `source` names the file in messages."""
    by_level = defaultdict(list)
    lines = by_heading(decode(data, source).split("\n"), task.headings)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if (example := task.read_line(line)) is not None:
                by_level[example[1]].append(example[0])
        except ValueError as error:
            raise BadInput(f"{source}, line {number}: {error}.") from None
    if not by_level:
        raise BadInput(f"{source} has no examples.")
    return {level: _as_tensors(by_level[level]) for level in sorted(by_level)}


def _as_tensors(problems: list[Any]) -> Any:
    """Named tuples of plain values as one named tuple of tensors."""
    fields = zip(*problems, strict=True)
    return type(problems[0])(*map(torch.tensor, fields))


def examples_of(task: Task, name: str, files: Files) -> dict[int, Any]:
    """The same for a study's file. It is parsed once for all tasks that differ only in how they show a problem."""
    plain_task = type(task).model_validate(task.model_dump(exclude=set(task.presentation)))
    if (plain_task, name) not in files.parsed:
        files.parsed[plain_task, name] = parse_examples(plain_task, files.read(name), base_name(name))
    by_level: dict[int, Any] = files.parsed[plain_task, name]
    return by_level


def training_set(task: Task, name: str, files: Files) -> dict[int, Any]:
    by_level = examples_of(task, name, files)
    for level in task.levels():
        if level not in by_level:
            raise BadInput(f"{base_name(name)} has no example of difficulty {level}, which the task trains on.")
    return by_level
