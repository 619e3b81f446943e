"""Walks an arm's points before anything starts, to find what cannot work and what the arm spans."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import ValidationError

from models.encoder_decoder import EncoderDecoderConfig
from search_spaces.data import training_set
from search_spaces.document import Node
from search_spaces.errors import suggest
from search_spaces.messages import explain, reason, schema_at, show
from search_spaces.paths import flatten, is_range, nest, within
from search_spaces.region import Range, Region
from search_spaces.schema import Arm, Eval, Space
from search_spaces.slices import SliceOptions, continual_names, erasure_names, expand, metric_names
from search_spaces.trial import TrialConfig
from tasks import Task

_POINTS = 2000
_POINTS_TO_FIND_ONE = 30_000
_TASKS_EXAMINED = 16


@dataclass(frozen=True)
class Survey:
    """The valid configurations of an arm: all of them, or in a very large arm a sample with its extremes."""

    region: Region
    configs: list[TrialConfig]
    complete: bool

    def span(self, quantity: str) -> tuple[float, float]:
        values = [getattr(config, quantity) for config in self.configs]
        return min(values), max(values)

    def idle_everywhere(self) -> dict[str, str]:
        idle = self.configs[0].idle_settings()
        for config in self.configs[1:]:
            here = config.idle_settings()
            idle = {path: why for path, why in idle.items() if path in here}
        return idle

    def resolved(self) -> Arm:
        """The arm with every default written out, so that it keeps its meaning if a default changes."""
        settings = flatten(self.configs[0].model_dump(mode="json", include={"task", "model", "train"}))
        idle, ranges = self.idle_everywhere(), self.region.ranges
        settings = {path: value for path, value in settings.items() if not within(path, ranges)}
        settings |= {path: self.region.written[path] for path in ranges}
        kept = {path: value for path, value in settings.items() if path not in idle and value is not None}
        return self.region.arm.model_copy(update=nest(kept))


def survey(name: str, arm: Arm, tree: Node, arms: int) -> Survey:
    """`tree` is the arm as written, and `arms` how many of them share the effort."""
    region = _region(arm, tree)
    _refuse_coercions(region, tree)
    _check_stage_tasks(region, tree)
    most = max(100, min(_POINTS, 10 * _POINTS // arms))
    configs: list[TrialConfig] = []
    refusals: dict[str, None] = {}
    for tried, point in enumerate(region.probes(most)):
        if tried >= (most if configs else _POINTS_TO_FIND_ONE):
            break
        try:
            configs.append(region.config(point))
        except ValueError as error:
            # A value that is wrong by itself is a mistake. Values that are wrong together are just no point.
            if isinstance(error, ValidationError) and any(e["type"] != "value_error" for e in error.errors()):
                raise explain(error, TrialConfig, tree) from None
            refusals[reason(error)] = None
    if not configs:
        examples = "; ".join(dict.fromkeys([next(iter(refusals)), next(reversed(refusals))]))
        raise tree.error(f"the arm {name} has no valid configuration: {examples}. Change its settings or ranges.")
    return Survey(region, configs, complete=region.grid_size <= most)


def _region(arm: Arm, tree: Node) -> Region:
    for path, value in flatten(arm.model_dump(include={"task", "model", "train"})).items():
        if is_range(value):
            node = tree.nearest(path.split("."))
            if path in ("task", "model", "train", "task.kind", "model.kind"):
                raise node.error(f"{path} cannot be a range. Make each of its values an arm.")
            try:
                Range.parse(value)
            except ValueError as error:
                raise node.error(f"{path} is {show(value)}: {error}") from None
    return Region(arm)


def _refuse_coercions(region: Region, tree: Node) -> None:
    """Pydantic would take `true` for 1, and the ends of a continuous range for whole numbers."""
    for path, value in region.written.items():
        *parents, name = path.split(".")
        schema, axis, node = (
            schema_at(TrialConfig, parents, tree),
            region.ranges.get(path),
            tree.nearest([*parents, name]),
        )
        annotation = schema.model_fields[name].annotation if schema and name in schema.model_fields else None
        types = {annotation, *get_args(annotation)}
        if types & {int, float} and any(isinstance(option, bool) for option in (axis.choices if axis else [value])):
            raise node.error(f"{path} is {show(value)}, but it should be a number.")
        if types & {int, bool} and axis and not axis.discrete:
            raise node.error(f"{path} takes whole numbers. Write {{int: [{axis.low:g}, {axis.high:g}]}}.")


def _check_stage_tasks(region: Region, tree: Node) -> None:
    """Finds a stage's own mistakes here, where their lines are known."""
    settings = region.settings(region.grid_point(0))["task"]
    schema = schema_at(TrialConfig, ["task"], tree)
    for number, stage in enumerate(region.arm.stages if schema else ()):
        node = tree.nearest(["stages", number, "task"])
        for name, value in stage.task.items():
            if is_range(value) or name == "kind":
                raise node.error(f"{name} can be neither a range nor another task in a stage. Give one value.")
        try:
            schema and schema.model_validate(settings | stage.task)
        except ValidationError as error:
            if schema and any(found["loc"][:1] and found["loc"][0] in stage.task for found in error.errors()):
                raise explain(error, schema, node) from None


def check_effects(surveys: dict[str, Survey], trees: dict[str, Node]) -> None:
    """Refuses a written setting that has no effect in any arm that it reaches."""
    unused: dict[tuple[str, str], str] = {}
    used = set()
    for name, found in surveys.items():
        idle = found.idle_everywhere()
        for path, value in found.region.written.items():
            node = trees[name].nearest(path.split("."))
            if path in idle and value is not False and (path, value) != ("train.replay", 0):
                message = f"{path} (set to {show(value)}) has no effect in the arm {name}: {idle[path]}. Remove it."
                unused.setdefault((node.where, path), message)
            else:
                used.add((node.where, path))
    for (where, path), message in unused.items():
        if (where, path) not in used:
            raise Node(None, where).error(message)


def check_exam(space: Space, name: str, found: Survey, tree: Node) -> None:
    """Refuses an exam that a range would change, that the models cannot sit, or that lacks a named metric."""
    tasks = list(dict.fromkeys(config.task for config in found.configs))
    for path in found.region.ranges:
        section, setting = path.split(".")[:2]
        if section == "task" and setting not in {*tasks[0].presentation, *space.eval.task}:
            raise tree.nearest(["arms", name, *path.split(".")]).error(
                f"{path} is a range, so trials would sit different exams. "
                f"Pin it, as in 'eval: {{task: {{{setting}: {show(_pin(tasks, setting))}}}}}'."
            )
    for task in dict.fromkeys([*tasks[:_TASKS_EXAMINED], tasks[-1]]):
        _check_slices(space, task, tree)
    probed = name in space.eval.probes
    erased = erasure_names(tasks[0]) if probed else set()
    for key, split in (("objective", "val"), ("confirm", "test")):
        metric, names = getattr(space, key).metric, metric_names(tasks[0], space.eval, split)  # type: ignore[arg-type]
        if split == "test":
            names |= continual_names(found.configs[0], space.eval) | erased
        elif metric.endswith("repeat_rate"):
            raise tree.nearest([key, "metric"]).error(f"{metric} cannot rank trials: one without mistakes has none.")
        if metric not in names:
            message = f"{key}.metric is {metric}, which the arm {name} does not measure."
            raise tree.nearest([key, "metric"]).error(f"{message} {suggest(metric, sorted(names))}")
    threshold, names = space.eval.threshold, metric_names(tasks[0], Eval(task=space.eval.task), "test")
    if threshold and threshold.metric not in names:
        message = f"eval.threshold.metric is {threshold.metric}, which the default slice does not measure."
        raise tree.nearest(["eval", "threshold"]).error(f"{message} {suggest(threshold.metric, sorted(names))}")
    if probed and not (erased and isinstance(found.configs[0].model, EncoderDecoderConfig)):
        message = f"the arm {name} cannot be probed: that needs an encoder_decoder, and a task with features."
        raise tree.nearest(["eval", "probes"]).error(message)


def _pin(tasks: list[Task], setting: str) -> Any:
    """A value of the setting that the models of both ends of its range can be asked."""
    try:
        tasks[0].changed({setting: getattr(tasks[-1], setting)}).check_fits(tasks[0].layout())
    except ValueError:
        return getattr(tasks[0], setting)
    return getattr(tasks[-1], setting)


def check_stages(name: str, found: Survey, tree: Node) -> None:
    """Refuses stages that would not train as they are written."""
    config, node = found.configs[0], tree.nearest(["arms", name, "stages"])
    ends = [config.budget.units(end) for end in config.stage_ends]
    if empty := [number for number in range(1, len(ends)) if ends[number] == ends[number - 1]]:
        raise node.error(f"stage {empty[0]} of the arm {name} would get no step. Raise its share, or the budget.")
    buffered = any(each.replay(number) for each in found.configs for number in range(len(ends)))
    if config.stages and config.stages[0].replay and not buffered:
        raise node.error("replay has no effect in the first stage. Give it to the stages that replay earlier ones.")


def check_data(found: Survey) -> None:
    """Reads each training file as each of the arm's tasks would."""
    pairs = {(task, c.train.data) for c in found.configs if c.train.data for task in c.stage_tasks()}
    for task, name in pairs:
        training_set(task, name)


def _check_slices(space: Space, task: Task, tree: Node) -> None:
    entries: list[tuple[list[Any], dict[str, Any]]] = [(["eval", "task"], {})]
    for split in ("val", "test"):
        entries += [(["eval", split, index], entry) for index, entry in enumerate(getattr(space.eval, split))]
    named: dict[tuple[str, str], Task] = {}
    for location, entry in entries:
        node = tree.nearest(location)
        try:
            for part in expand(task.changed(space.eval.task), entry, space.eval.examples, task.layout()):
                if named.setdefault((location[1], part.name), part.task) != part.task:
                    raise ValueError(f"two slices are named {part.name}")
        except ValidationError as error:
            raise explain(error, type(task), node, also=list(SliceOptions.model_fields)) from None
        except ValueError as error:
            raise node.error(f"{location[0]}.{location[1]} cannot be scored: {error}.") from None
