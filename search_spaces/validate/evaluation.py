"""Refuses an evaluation that a range would change, that a model cannot take, or that lacks a named metric."""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from models.catalog import EncoderDecoderConfig
from models.encoder_decoder import side_run
from models.loop import Run
from search_spaces.load.document import Node
from search_spaces.load.messages import explain, show
from search_spaces.spec.examples import Data, examples_of
from search_spaces.spec.metrics import BUILT_IN, PROBE_KINDS, REPEAT_RATE, Metric, measure_name, probe_metric
from search_spaces.spec.schema import Space
from search_spaces.spec.slices import (
    BEST_UNROLLS,
    SliceOptions,
    continual_names,
    erasure_names,
    expand,
    feature_names,
    metric_names,
    slices,
)
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.data import ONE_SPLIT
from tasks.base import Task
from tasks.draws import Split
from tasks.errors import suggest
from tasks.measures import SUCCESS_RATE, Measure

_TASKS_CHECKED = 16


def task_measures(by_arm: Mapping[str, ArmConfigs], tree: Node) -> dict[str, Measure]:
    """The measures that the arms' tasks declare, beyond the built-in ones. Refuses two that contradict each other."""
    declared: dict[str, Measure] = {}
    for arm, found in by_arm.items():
        task = found.configs[0].task
        node = tree.nearest(["arms", arm, "task"])
        for name, measure in task.measures().items():
            if not isinstance(measure, Measure) or "/" in name:
                example = '{"error": Measure(better="lower", bounds=(0, 1))}'
                raise node.error(f"measures() of {task.kind} should give names without a slice, as in {example}.")
            if declared.setdefault(name, measure) != measure:
                raise node.error(f"the arms' tasks declare the measure {name} in two ways. Rename one.")
    return {name: measure for name, measure in declared.items() if BUILT_IN.get(name) != measure}


def check_evaluation(space: Space, name: str, found: ArmConfigs, tree: Node) -> None:
    """Refuses a space whose slices the arm cannot be scored on, or that names a metric which the arm lacks."""
    tasks = list(dict.fromkeys(config.task for config in found.configs))
    _check_same_problems(space, name, found, tasks, tree)
    by_what_it_takes = {(each.task, each.model.tied_to_length(each.layout)): each for each in found.configs}
    distinct = list(by_what_it_takes.values())
    if len(distinct) > _TASKS_CHECKED:
        distinct = [*distinct[:_TASKS_CHECKED], distinct[-1]]
    for config in distinct:
        _check_slices(space, name, config, tree)
        _check_measured_on_the_files(space, config, tree)
    # Where only some of an arm's loops halt, only what the others measure too can be named.
    config = min(found.configs, key=lambda each: each.model.loop.halts)
    _check_objective(space, name, config, tree)

    test_metrics = metric_names(config, space.eval, "test") | continual_names(config, space.eval)
    if name in space.eval.probes:
        test_metrics |= _probed_metrics(name, found, tree)
    _require_metric("confirm.metric", space.confirm.metric, test_metrics, f"the arm {name}", tree)
    _check_threshold(space, config, tree)
    _check_declared(name, tasks[0], set(map(measure_name, test_metrics)), tree)
    _check_published(space, name, test_metrics, tree)


def _check_measured_on_the_files(space: Space, config: TrialConfig, tree: Node) -> None:
    """Refuses an objective or a verdict's metric that the task cannot measure on a slice's file."""
    named: list[tuple[str, str, Split]] = [
        ("objective.metric", space.objective.metric, "val"),
        ("confirm.metric", space.confirm.metric, "test"),
    ]
    for path, metric, split in named:
        for part in slices(config.task, space.eval, split):
            examples = examples_of(part.task, part.data, part.task.study_files) if part.data else None
            unmeasured = part.task.unmeasured(examples) if examples else {}
            for measure, why in unmeasured.items():
                if metric in (part.metric(split, measure, name) for name in (*part.unroll_names, BEST_UNROLLS)):
                    raise tree.nearest(path.split(".")).error(f"{path} is {metric}. {why}")


def _check_published(space: Space, name: str, measured: Collection[str], tree: Node) -> None:
    """Refuses a misspelled metric under `published.scores`."""
    published = space.arms[name].published
    if published is None:
        return
    for metric in published.scores:
        # A scale may score other hop counts than the source did, or none of a kind of slice.
        nearest = difflib.get_close_matches(_without_numbers(metric), {*map(_without_numbers, measured)}, 1, 0.9)
        is_a_typo = nearest and nearest[0] != _without_numbers(metric)
        if is_a_typo or not metric.startswith("test/") or measure_name(metric) not in map(measure_name, measured):
            message = f"published.scores has {metric}, which the arm {name} does not measure."
            node = tree.nearest(["arms", name, "published", "scores", metric])
            raise node.error(f"{message} {suggest(metric, sorted(measured))}")


def _without_numbers(metric: str) -> str:
    return re.sub(r"\d+", "", metric)


def _check_declared(name: str, task: Task, measured: Collection[str], tree: Node) -> None:
    """Refuses a declared measure that looks like a typo for one that the task gives and does not declare.

    Any other declared measure that is not given may belong to other settings of the task.
    """
    undeclared = [measure for measure in measured if measure not in task.measures() and measure not in BUILT_IN]
    for declared in task.measures():
        close = difflib.get_close_matches(declared, undeclared, n=1, cutoff=0.85)
        if declared not in measured and close:
            message = f"{task.kind} declares {declared}, which its score does not give. Did you mean {close[0]}?"
            raise tree.nearest(["arms", name, "task"]).error(message)


def _require_metric(path: str, metric: str, measured: Collection[str], owner: str, tree: Node) -> None:
    if metric not in measured:
        message = f"{path} is {metric}, which {owner} does not measure. {suggest(metric, sorted(measured))}"
        raise tree.nearest(path.split(".")).error(message)


def _check_objective(space: Space, name: str, config: TrialConfig, tree: Node) -> None:
    metric = space.objective.metric
    if measure_name(metric) == REPEAT_RATE:
        message = f"{metric} cannot rank trials: one without mistakes has none."
        raise tree.nearest(["objective", "metric"]).error(message)
    _require_metric("objective.metric", metric, metric_names(config, space.eval, "val"), f"the arm {name}", tree)


def _check_threshold(space: Space, config: TrialConfig, tree: Node) -> None:
    if space.eval.threshold is None:
        return
    path = "eval.threshold.metric"
    metric = space.eval.threshold.metric
    only_the_default = space.eval.model_copy(update={"test": [], "threshold": None})
    _require_metric(path, metric, metric_names(config, only_the_default, "test"), "the default slice", tree)
    if Metric.of(metric, config.task.measures()).measure != SUCCESS_RATE:
        message = f"{path} is {metric}, but it should be an accuracy: from 0 to 1, and better when higher."
        raise tree.nearest(path.split(".")).error(message)


def _probed_metrics(name: str, found: ArmConfigs, tree: Node) -> set[str]:
    """The metrics that probing the arm gives. Refuses an arm that cannot be probed."""
    config = found.configs[0]
    names = erasure_names(config.task)
    if not names or not isinstance(config.model, EncoderDecoderConfig):
        message = f"the arm {name} cannot be probed: that needs an encoder_decoder, and a task with features."
        raise tree.nearest(["eval", "probes"]).error(message)
    encoder = config.model.encoder
    unrolls = side_run("encoder", config.model.looped, Run(config.model.most_unrolls(config.layout))).unrolls
    layers = range(encoder.stem + encoder.depth * unrolls + 1)
    return names | {
        probe_metric(*probe) for probe in itertools.product(feature_names(config.task), layers, PROBE_KINDS)
    }


def _check_same_problems(space: Space, name: str, found: ArmConfigs, tasks: list[Task], tree: Node) -> None:
    """Refuses a range over a task setting that changes the scored problems, unless `eval.task` pins it."""
    free = {*tasks[0].presentation, *space.eval.task}
    for path in found.region.ranges:
        section, setting = path.split(".")[:2]
        if section == "task" and setting not in free:
            if setting in tasks[0].splitting:
                raise tree.nearest(["arms", name, *path.split(".")]).error(f"{path} is a range. {ONE_SPLIT}")
            raise tree.nearest(["arms", name, *path.split(".")]).error(
                f"{path} is a range, so trials would be scored on different problems. "
                f"Pin it, as in 'eval: {{task: {{{setting}: {show(_value_to_pin(tasks, setting))}}}}}'."
            )


def _value_to_pin(tasks: list[Task], setting: str) -> Any:
    """A value of the setting on which the models at both ends of its range can be scored."""
    first = tasks[0]
    last_value = getattr(tasks[-1], setting)
    try:
        first.changed({setting: last_value}).check_fits(first.layout())
    except ValueError:
        return getattr(first, setting)
    return last_value


def _check_slices(space: Space, name: str, config: TrialConfig, tree: Node) -> None:
    task = config.task
    entries: list[tuple[list[Any], dict[str, Any]]] = [(["eval", "task"], {})]
    for split in ("val", "test"):
        entries += [(["eval", split, index], entry) for index, entry in enumerate(getattr(space.eval, split))]
    named: dict[tuple[str, str], tuple[Task, Data | None]] = {}
    for location, entry in entries:
        node = tree.nearest(location)
        split = location[1]
        try:
            for part in expand(task.changed(space.eval.task), entry, space.eval.examples, task.layout()):
                part.check_can_be_scored(config)
                if named.setdefault((split, part.name), (part.task, part.data)) != (part.task, part.data):
                    raise ValueError(f"two slices are named {part.name}")
        except ValidationError as error:
            raise explain(error, type(task), node, also=list(SliceOptions.model_fields)) from None
        except ValueError as error:
            raise node.error(f"eval.{split} cannot be scored in the arm {name}: {error}.") from None
