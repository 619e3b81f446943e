"""`study evaluate`: scores a trial's checkpoint on other settings, or on a file."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from search_spaces.load.document import Node
from search_spaces.load.merge import Setting, merge, parse_setting
from search_spaces.load.messages import explain
from search_spaces.spec.examples import Data, agrees_with_the_solver
from search_spaces.spec.metrics import unroll_name
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, SliceOptions, expand, on_its_file, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.data import check_length, why_not_one_split
from study.analysis.formats import number
from study.cli.terminal import console, table
from study.record.folder import Folder
from study.record.storage import user_path
from study.session.data_notes import remarks_on
from study.session.leaks import refusals_if_mostly_trained_on
from study.training import device
from study.training.backends import backend_for
from study.training.checkpoint import Checkpoint, TrialState
from study.training.interface import Score
from study.training.overlap import overlap
from study.training.scoring.eval_batches import levels_of
from study.training.scoring.evaluation import Evaluator
from tasks.errors import BadInput
from tasks.splits import TRAIN

_ALIASES = {"model.loop.unrolls": "unrolls", "eval.unrolls": "unrolls"}
_SCORING_KEYS = {"examples", "most_examples", "seed", "task", "test"}


def _split_settings(settings: Sequence[Setting]) -> tuple[Node, Node]:
    """Splits the `--set` flags into two documents: an entry as in `eval.test`, and changes to `eval` itself."""
    slice_entry = Node({}, "--set")
    eval_changes = Node({}, "--set")
    for _, path, node in settings:
        path = _ALIASES.get(path, path).removeprefix("eval.task.").removeprefix("task.")
        if path.startswith("eval."):
            if path.removeprefix("eval.") in Eval.model_fields.keys() - _SCORING_KEYS:
                raise node.error(
                    f"{path} has no effect here. Set eval.examples, eval.seed or eval.test, or give --data."
                )
            eval_changes = merge(eval_changes, Node({path.removeprefix("eval."): node}, node.where))
        elif path.startswith("exit."):
            exit_rule = Node({path.removeprefix("exit."): node}, node.where)
            slice_entry = merge(slice_entry, Node({"exit": exit_rule}, node.where))
        elif "." in path:
            raise node.error(
                "a checkpoint's model and training are fixed. Set task.*, unrolls, temperature, exit or eval.*."
            )
        else:
            slice_entry = merge(slice_entry, Node({path: node}, node.where))
    for found in (slice_entry, *eval_changes.walk()):
        if "data" in found.children:
            raise found.children["data"].error("give a file with --data.")
    if slice_entry.children and "test" in eval_changes.children:
        raise eval_changes.children["test"].error("the other flags make the slices, so this would change nothing.")
    return slice_entry, eval_changes


def _requested_slices(config: TrialConfig, evaluation: Eval, settings: Sequence[Setting]) -> tuple[Eval, list[Slice]]:
    """The `eval` section with the flags applied, and the slices to score.

    Flags that set the task, `unrolls`, `temperature` or `exit` define the slices. Without such flags, the slices are
    the study's own test.
    """
    slice_entry, eval_changes = _split_settings(settings)
    try:
        evaluation = Eval.model_validate(evaluation.model_dump() | eval_changes.plain())
    except ValidationError as error:
        raise explain(error, Eval, eval_changes) from None
    try:
        if not slice_entry.children:
            return evaluation, slices(config.task, evaluation, "test")
        parts = list(
            expand(config.task.changed(evaluation.task), slice_entry.plain(), evaluation.examples, config.layout)
        )
        for part in parts:
            part.check_can_be_scored(config)
    except ValidationError as error:
        raise explain(error, type(config.task), slice_entry, also=list(SliceOptions.model_fields)) from None
    except ValueError as error:
        raise slice_entry.error(f"{error}.") from None
    pinned = config.task.changed(evaluation.task)
    parts = [on_its_file(part, pinned, evaluation, "test") for part in parts]
    if len(parts) == 1:
        parts = [replace(parts[0], name="")]
    return evaluation, parts


def _check_file(part: Slice, data: Data, splits: Splits, studys_eval: Eval, state: TrialState) -> None:
    """Refuses a `--data` file that does not suit the trial, and warns if the trial has trained on some of it.

    The file is given after training, so training could not leave its examples out.
    """
    training_splits = Splits(splits.config, studys_eval, splits.files)
    training = training_splits.data[TRAIN]
    check_length(part, splits.config, splits.files)
    training_matches_the_solver = not training or agrees_with_the_solver(splits.config.task, training, splits.files)
    if training_matches_the_solver and not agrees_with_the_solver(part.task, data, splits.files):
        raise BadInput(f"The targets in {data.name} are not those of the task that this trial was trained on.")
    for why in refusals_if_mostly_trained_on(splits, part.task, data):
        raise BadInput(why)
    for remark in remarks_on(splits, part.task, data):
        print(remark, file=sys.stderr)
    found = overlap(training_splits, state.seed, state.step, part, splits)
    if found.shared:
        print(f"This trial was trained on {found} in {data.name}, so its scores flatter it.", file=sys.stderr)


def _without_unroll_count(metric: str, unrolls: int) -> str:
    """The metric's name without the part that names this unroll count."""
    name = unroll_name(unrolls)
    return metric.replace(f"/{name}/", "/").replace(f".{name}/", "/")


def _print_json(trial_id: str, step: int, examples: int, scores: dict[str, Score]) -> None:
    shortcuts = {}
    for name, score in scores.items():
        if score.shortcut_name:
            shortcuts[name] = {"name": score.shortcut_name, "value": score.shortcut}
    metrics = {name: score.value for name, score in scores.items()}
    document = {"trial": trial_id, "step": step, "examples": examples, "metrics": metrics, "shortcuts": shortcuts}
    print(json.dumps(document))


def _print_table(trial_id: str, step: int, scores: dict[str, Score]) -> None:
    rows = table("metric", "value", "examples", "best shortcut")
    for name, score in scores.items():
        shortcut = f"{number(score.shortcut)} {score.shortcut_name}" if score.shortcut_name else ""
        rows.add_row(name, number(score.value), str(score.examples), shortcut)
    console().print(f"{trial_id} at step {step}\n", rows)


def run(arguments: Namespace) -> int:
    settings = list(map(parse_setting, arguments.set))
    folder = Folder.existing(arguments.study)
    snapshot = folder.snapshot()
    trial = snapshot.trial(arguments.trial)
    checkpoint = Checkpoint.from_bytes(folder.checkpoint(snapshot.study, trial, arguments.step))
    threads = trial.hardware.threads if trial.hardware else 1
    torch_device = device.prepare(min(threads, os.cpu_count() or 1), gpu=True)
    model, config = checkpoint.load_model(snapshot.files, torch_device)
    evaluation, parts = _requested_slices(config, snapshot.study.space.eval, settings)
    if settings and (why := why_not_one_split([config.task, *(part.task for part in parts)])):
        raise BadInput(why)
    backend = backend_for(model, config, trial.backend or "auto")
    files = snapshot.files
    if arguments.data:
        for _, path, node in settings:
            if path.removeprefix("eval.") == "examples":
                raise node.error("every example of --data is scored, so this would change nothing.")
        evaluation = evaluation.model_copy(update={"most_examples": {}})
        data = Data(files.add(user_path(arguments.data)), "test")
        parts = [replace(part, data=data) for part in (parts if settings else parts[:1])]
    splits = Splits(config, evaluation, files)
    if arguments.data:
        _check_file(parts[0], data, splits, snapshot.study.space.eval, checkpoint.state)
    scores = Evaluator(backend, splits, checkpoint.state).scores(parts, "test")
    if not scores:
        raise BadInput("These settings leave no problem that is held out from training.")
    examples = sum(len(level.numbers) for level in levels_of(parts[0], splits, "test") if not level.excluded_from_total)
    if len(parts) == 1 and len(parts[0].unrolls) == 1:  # A single unroll count needs no name of its own.
        [unrolls] = parts[0].unrolls
        scores = {_without_unroll_count(name, unrolls): score for name, score in scores.items()}

    if arguments.json:
        _print_json(trial.id, checkpoint.state.step, examples, scores)
    else:
        _print_table(trial.id, checkpoint.state.step, scores)
    return 0
