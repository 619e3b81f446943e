"""`study evaluate`."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from search_spaces import files
from search_spaces.data import parse_examples
from search_spaces.document import Node
from search_spaces.merge import merge, parse_setting
from search_spaces.messages import explain
from search_spaces.schema import Eval
from search_spaces.slices import Slice, SliceOptions, expand, slices
from search_spaces.text import read_bytes
from search_spaces.trial import TrialConfig
from study.analysis.formats import number
from study.progress import console, table
from study.record.folder import Folder
from study.training import device
from study.training.checkpoint import Checkpoint
from study.training.evaluation import Examiner, file_sheets
from study.training.report import Score

_ALIASES = {"model.loop.unrolls": "unrolls", "eval.unrolls": "unrolls"}


def requested(config: TrialConfig, exam: Eval, settings: Sequence[str]) -> tuple[Eval, list[Slice]]:
    """The study's own test, unless a task setting or `unrolls` is given: then those make the slices."""
    entry, changes = Node({}, "--set"), Node({}, "--set")
    for path, node in map(parse_setting, settings):
        path = _ALIASES.get(path, path).removeprefix("eval.task.").removeprefix("task.")
        if path.startswith("eval."):
            changes = merge(changes, Node({path.removeprefix("eval."): node}, node.where))
        elif "." in path:
            raise node.error("a checkpoint's model and training are fixed. Set task.*, unrolls, temperature or eval.*.")
        else:
            entry = merge(entry, Node({path: node}, node.where))
    try:
        exam = Eval.model_validate(exam.model_dump() | changes.plain())
    except ValidationError as error:
        raise explain(error, Eval, changes) from None
    try:
        if not entry.children:
            return exam, slices(config.task, exam, "test")
        parts = list(expand(config.task.changed(exam.task), entry.plain(), exam.examples, config.layout))
    except ValidationError as error:
        raise explain(error, type(config.task), entry, also=list(SliceOptions.model_fields)) from None
    except ValueError as error:
        raise entry.error(f"{error}.") from None
    return exam, [replace(parts[0], name="")] if len(parts) == 1 else parts


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    snapshot = folder.snapshot()
    trial = snapshot.trial(arguments.trial)
    checkpoint = Checkpoint.from_bytes(folder.checkpoint(snapshot.study, trial, arguments.step))
    threads = trial.hardware.threads if trial.hardware else 1
    model, config = checkpoint.load_model(device.prepare(min(threads, os.cpu_count() or 1), gpu=True))
    exam, parts = requested(config, snapshot.study.space.eval, arguments.set)
    examiner, examples = Examiner(model, config, exam.seed), parts[0].examples
    if arguments.data:
        scores: dict[str, Score] = {}
        path = Path(os.path.expanduser(arguments.data))  # noqa: PTH111
        data, parts = read_bytes(path, files.MAX_BYTES), parts if arguments.set else parts[:1]
        for part in parts:
            sheets = list(file_sheets(part, config, parse_examples(part.task, data, arguments.data)))
            scores |= examiner.marks(part, sheets, "test")
            examples = sum(len(sheet.numbers) for sheet in sheets)
    else:
        scores = examiner.scores(parts, "test")
    if len(parts) == 1 and len(parts[0].unrolls) == 1:  # one setting needs no name of its own
        own = f"unrolls_{parts[0].unrolls[0]}"
        scores = {name.replace(f"/{own}/", "/").replace(f".{own}/", "/"): score for name, score in scores.items()}

    if arguments.json:
        shortcuts = {n: {"name": s.shortcut_name, "value": s.shortcut} for n, s in scores.items() if s.shortcut_name}
        metrics = {name: score.value for name, score in scores.items()}
        about = {"trial": trial.id, "step": checkpoint.header.step, "examples": examples}
        print(json.dumps({**about, "metrics": metrics, "shortcuts": shortcuts}))
        return 0
    rows = table("metric", "value", "examples", "best shortcut")
    for name, score in scores.items():
        shortcut = f"{number(score.shortcut)} {score.shortcut_name}" if score.shortcut_name else ""
        rows.add_row(name, number(score.value), str(score.examples), shortcut)
    console().print(f"{trial.id} at step {checkpoint.header.step}\n", rows)
    return 0
