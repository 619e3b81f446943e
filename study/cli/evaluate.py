"""`study evaluate`."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from search_spaces.load.document import Node
from search_spaces.load.merge import merge, parse_setting
from search_spaces.load.messages import explain
from search_spaces.spec import files
from search_spaces.spec.examples import parse_examples
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, SliceOptions, expand, slices
from search_spaces.spec.text import read_bytes
from search_spaces.spec.trial import TrialConfig
from study.analysis.formats import number
from study.cli.progress import console, table
from study.record.folder import Folder
from study.training import device
from study.training.checkpoint import Checkpoint
from study.training.eval_batches import file_batches
from study.training.evaluation import Evaluator
from study.training.interface import Score
from study.training.step import backend_for

_ALIASES = {"model.loop.unrolls": "unrolls", "eval.unrolls": "unrolls"}


def requested(config: TrialConfig, evaluation: Eval, settings: Sequence[str]) -> tuple[Eval, list[Slice]]:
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
        evaluation = Eval.model_validate(evaluation.model_dump() | changes.plain())
    except ValidationError as error:
        raise explain(error, Eval, changes) from None
    try:
        if not entry.children:
            return evaluation, slices(config.task, evaluation, "test")
        parts = list(expand(config.task.changed(evaluation.task), entry.plain(), evaluation.examples, config.layout))
    except ValidationError as error:
        raise explain(error, type(config.task), entry, also=list(SliceOptions.model_fields)) from None
    except ValueError as error:
        raise entry.error(f"{error}.") from None
    return evaluation, [replace(parts[0], name="")] if len(parts) == 1 else parts


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    snapshot = folder.snapshot()
    trial = snapshot.trial(arguments.trial)
    checkpoint = Checkpoint.from_bytes(folder.checkpoint(snapshot.study, trial, arguments.step))
    threads = trial.hardware.threads if trial.hardware else 1
    model, config = checkpoint.load_model(snapshot.files, device.prepare(min(threads, os.cpu_count() or 1), gpu=True))
    evaluation, parts = requested(config, snapshot.study.space.eval, arguments.set)
    evaluator, examples = (
        Evaluator(backend_for(model, config, trial.backend or "auto"), config, evaluation.seed),
        parts[0].examples,
    )
    if arguments.data:
        scores: dict[str, Score] = {}
        path = Path(os.path.expanduser(arguments.data))  # noqa: PTH111
        data, parts = read_bytes(path, files.MAX_BYTES), parts if arguments.set else parts[:1]
        for part in parts:
            batches = list(file_batches(part, config.layout, parse_examples(part.task, data, arguments.data)))
            scores |= evaluator.slice_scores(part, batches, "test")
            examples = sum(len(batch.numbers) for batch in batches)
    else:
        scores = evaluator.scores(parts, "test")
    if len(parts) == 1 and len(parts[0].unrolls) == 1:  # one setting needs no name of its own
        own = f"unrolls_{parts[0].unrolls[0]}"
        scores = {name.replace(f"/{own}/", "/").replace(f".{own}/", "/"): score for name, score in scores.items()}

    if arguments.json:
        shortcuts = {n: {"name": s.shortcut_name, "value": s.shortcut} for n, s in scores.items() if s.shortcut_name}
        metrics = {name: score.value for name, score in scores.items()}
        about = {"trial": trial.id, "step": checkpoint.state.step, "examples": examples}
        print(json.dumps({**about, "metrics": metrics, "shortcuts": shortcuts}))
        return 0
    rows = table("metric", "value", "examples", "best shortcut")
    for name, score in scores.items():
        shortcut = f"{number(score.shortcut)} {score.shortcut_name}" if score.shortcut_name else ""
        rows.add_row(name, number(score.value), str(score.examples), shortcut)
    console().print(f"{trial.id} at step {checkpoint.state.step}\n", rows)
    return 0
