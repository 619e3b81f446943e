"""Lists an arm's configurations before anything starts, to find what cannot work and what the arm spans."""

from dataclasses import dataclass

from pydantic import ValidationError

from search_spaces.load.document import Node
from search_spaces.load.messages import explain, reason, show
from search_spaces.load.schema_lookup import leaf_types, schema_at
from search_spaces.spec import plugins
from search_spaces.spec.paths import flatten, is_range, nest, within
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from search_spaces.spec.schema import Arm
from search_spaces.spec.sections import task_of
from search_spaces.spec.trial import TrialConfig
from tasks.errors import BadInput
from tasks.reading.files import Files

_MOST_POINTS = 2000
_FEWEST_POINTS = 100
_POINTS_IN_ALL_ARMS = 20_000
_POINTS_TO_FIND_ONE = 30_000
_NEVER_A_RANGE = ("task", "model", "train", "task.kind", "model.kind", "train.optimizer.kind")


@dataclass(frozen=True)
class ArmConfigs:
    """The valid configurations of an arm: all of them, or in a very large arm a sample with its extremes."""

    region: Region
    configs: list[TrialConfig]
    complete: bool
    """Whether `configs` has every point of the arm's grid."""

    def span(self, quantity: str) -> tuple[float, float]:
        """The least and the greatest value of a `TrialConfig` attribute, such as `parameters`."""
        values = [getattr(config, quantity) for config in self.configs]
        return min(values), max(values)

    def idle_everywhere(self) -> dict[str, str]:
        """The settings that have no effect in any configuration, each with the reason."""
        idle = self.configs[0].idle_settings()
        for config in self.configs[1:]:
            idle_here = config.idle_settings()
            idle = {path: why for path, why in idle.items() if path in idle_here}
        return idle

    def resolved(self) -> Arm:
        """The arm with every default written out, so that it keeps its meaning if a default changes."""
        ranges = self.region.ranges
        settings = flatten(self.configs[0].model_dump(mode="json", include={"task", "model", "train"}))
        settings = {path: value for path, value in settings.items() if not within(path, ranges)}
        if "task.tokenizer" not in self.region.written and "model.source" in ranges:  # each source brings its own
            settings.pop("task.tokenizer", None)
        settings |= {path: self.region.written[path] for path in ranges}
        idle = self.idle_everywhere()
        kept = {path: value for path, value in settings.items() if path not in idle and value is not None}
        return self.region.arm.model_copy(update=nest(kept))


def list_configs(name: str, arm: Arm, tree: Node, files: Files, arm_count: int) -> ArmConfigs:
    """Validates the points of an arm, and returns the valid configurations. Raises BadInput if there is none.

    `tree` is the arm as written. The more arms the space has, the fewer points of each are tried.
    """
    _check_ranges(arm, tree)
    region = Region(arm, files)
    known = plugins.kinds(arm.plugin, files)
    _refuse_fractional_ranges(region, tree, known)
    _check_stage_tasks(region, tree, known)

    most = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL_ARMS // arm_count))
    configs: list[TrialConfig] = []
    refusals: list[str] = []
    for tried, point in enumerate(region.test_points(most)):
        if tried >= (most if configs else _POINTS_TO_FIND_ONE):
            break
        try:
            configs.append(region.config(point))
        except BadInput:  # a file's fault, which no other point would be without
            raise
        except ValueError as error:
            # A value that is wrong by itself is a mistake. Values that are wrong together are just no point.
            if isinstance(error, ValidationError) and any(each["type"] != "value_error" for each in error.errors()):
                raise explain(error, TrialConfig, tree, known=known) from None
            refusals.append(reason(error))
    if not configs:
        examples = "; ".join(dict.fromkeys([refusals[0], refusals[-1]]))
        raise tree.error(f"the arm {name} has no valid configuration: {examples}. Change its settings or ranges.")
    return ArmConfigs(region, configs, complete=region.grid_size <= most)


def _check_ranges(arm: Arm, tree: Node) -> None:
    for path, value in flatten(arm.model_dump(include={"task", "model", "train"})).items():
        if not is_range(value):
            continue
        node = tree.nearest(path.split("."))
        if path in _NEVER_A_RANGE:
            raise node.error(f"{path} cannot be a range. Make each of its values an arm.")
        if path == "train.backend":
            raise node.error(f"{path} cannot be a range: every back end computes the same thing.")
        try:
            Range.parse(value)
        except ValueError as error:
            raise node.error(f"{path} is {show(value)}: {error}") from None


def _refuse_fractional_ranges(region: Region, tree: Node, known: plugins.Kinds) -> None:
    """Refuses a range of real numbers for a setting that takes whole ones. Its ends alone might pass validation."""
    for path, axis in region.ranges.items():
        *parents, name = path.split(".")
        schema = schema_at(TrialConfig, parents, tree, known)
        field = schema.model_fields.get(name) if schema else None
        if axis.fractional and field and leaf_types(field.annotation) & {int, bool}:
            message = f"{path} takes whole numbers. Write {{int: [{axis.low:g}, {axis.high:g}]}}."
            raise tree.nearest([*parents, name]).error(message)


def _check_stage_tasks(region: Region, tree: Node, known: plugins.Kinds) -> None:
    """Refuses a mistake in a stage's task settings. It is found here, where the stage's lines are known."""
    schema = schema_at(TrialConfig, ["task"], tree, known)
    if schema is None:
        return
    settings = region.settings(region.grid_point(0))
    for number, stage in enumerate(region.arm.stages):
        node = tree.nearest(["stages", number, "task"])
        for name, value in stage.task.items():
            if is_range(value) or name == "kind":
                raise node.error(f"{name} can be neither a range nor another task in a stage. Give one value.")
        try:
            task_of(settings | {"task": settings["task"] | stage.task}, region.files)
        except ValidationError as error:
            wrong_settings = {each["loc"][0] for each in error.errors() if each["loc"]}
            if wrong_settings & stage.task.keys():
                raise explain(error, schema, node) from None
