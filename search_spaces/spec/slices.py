"""The slices of an evaluation: which problems each one asks, and which metrics it gives."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, ConfigDict, Field, StrictFloat
from torch import Tensor

from models.halting import Exit
from search_spaces.spec import metrics
from search_spaces.spec.counted import exits_by_token, shows_its_states
from search_spaces.spec.examples import Data, data_of, examples_of
from search_spaces.spec.metrics import Metric, metric_name, on_test
from search_spaces.spec.schema import Eval, OptionalWholeNumber, Section, WholeNumber
from search_spaces.spec.trial import TrialConfig
from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Layout
from tasks.draws import Draws, Split
from tasks.reading.data_file import DataFile

MAX_SLICES = 1000
BEST_UNROLLS = "best_unrolls"
RANDOM_DIRECTION = "random"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


_Levels = Annotated[list[Annotated[StrictFloat, Field(gt=0)]], BeforeValidator(_listed)]


class Exits(Section):
    """The rules for stopping early at which a slice is scored."""

    confidence: _Levels = Field([], description="Stop once the likeliest answer has this chance.")
    kl: _Levels = Field([], description="Stop once an unroll changes the chances by less than this KL divergence.")
    per_token: bool = Field(False, description="A position that has stopped is computed and charged no further.")

    def each(self) -> list[Exit]:
        """One `Exit` for each confidence and each KL. Raises ValueError if there is none, or one can never be taken."""
        if max(self.confidence, default=0) > 1:
            raise ValueError("an exit's confidence is a chance, so it is at most 1")
        if self.model_fields_set and not self.confidence and not self.kl:
            raise ValueError("an exit needs a confidence or a kl")
        by_confidence = [Exit("confidence", level, self.per_token) for level in self.confidence]
        return [*by_confidence, *(Exit("kl", level, self.per_token) for level in self.kl)]


class SliceOptions(Section):
    """The keys of a slice that are not task settings."""

    model_config = ConfigDict(extra="ignore")

    name: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_-]+$", description="The slice's name, in place of the derived one."
    )
    unrolls: Annotated[list[Annotated[WholeNumber, Field(ge=1, le=100_000)]], BeforeValidator(_listed)] = Field(
        [], description="Unroll counts to score at, in place of the model's own."
    )
    examples: OptionalWholeNumber = Field(
        None, ge=1, le=1_000_000, description="The number of examples, in place of eval.examples."
    )
    temperature: Annotated[list[Annotated[StrictFloat, Field(ge=0, le=1e6)]], BeforeValidator(_listed)] = Field(
        [], description="Temperatures to sample the answers at, in place of taking the likeliest."
    )
    samples: WholeNumber = Field(
        8, ge=2, le=1024, description="The answers sampled for each example, at a temperature."
    )
    exit: Exits = Field(Exits(), description="Stop each answer once it is this sure, or changes by less than this.")
    data: Annotated[list[DataFile], BeforeValidator(_listed)] = Field(
        [], description="A file of examples for this slice alone. Several make a slice each."
    )

    @classmethod
    def of(cls, entry: Mapping[str, Any], task: Task) -> tuple["SliceOptions", dict[str, Any]]:
        """Splits an entry of `eval.val` or `eval.test` into its options and its task settings.

        If the task has a setting called `data`, that key is the task's.
        """
        own = cls.model_fields.keys() - ({"data"} & type(task).model_fields.keys())
        options = cls.model_validate({name: value for name, value in entry.items() if name in own})
        return options, {name: value for name, value in entry.items() if name not in own}


def within_samples(samples: int) -> str:
    """The name of the accuracy of the best of this many sampled answers, in the form `SLICE/MEASURE`."""
    return f"within_{samples}/{metrics.ACCURACY}"


def loss_places(task: Task, problems: Any, targets: Tensor) -> dict[str, Tensor]:
    """For each measure of the loss, a mask [examples, answers] of the answers that it is the mean over."""
    parts = {f"{name}/{metrics.LOSS}": places for name, places in task.loss_parts(problems).items()}
    return {metrics.LOSS: targets != IGNORE, **parts}


@dataclass(frozen=True)
class Slice:
    """A named part of an evaluation: some examples of a task, and how the model is run on them."""

    name: str
    task: Task
    examples: int
    unrolls: tuple[int, ...] = ()
    temperature: float | None = None
    samples: int = 1
    exit: Exit | None = None
    data: Data | None = None
    """The file that the examples come from, if they are not generated."""
    validation_data: Data | None = None
    """The file of the examples on which the best unroll count is picked, if they are not generated."""

    @property
    def unroll_names(self) -> list[str]:
        """The name of each unroll count at which the slice is scored. The model's own count has the empty name."""
        return [metrics.unroll_name(count) for count in self.unrolls] or [""]

    def metric(self, split: str, measure: str, unroll_name: str = "") -> str:
        """The full name of a task's `MEASURE` or `SLICE/MEASURE` within this slice."""
        inner_slice, _, measure = measure.rpartition("/")
        return metric_name(split, measure, self.name, inner_slice, unroll_name)

    def rates_answers(self, measure: str) -> bool:
        """Whether shortcuts and unroll counts compete on the measure."""
        if metrics.measure_name(measure) in (metrics.REPEAT_RATE, metrics.CAP_REACHED):
            return False
        declared = Metric.of(measure, self.task.measures()).measure
        return declared.bounded or declared.has_shortcuts

    def stops_by_itself(self, config: TrialConfig) -> bool:
        """Whether the model decides how many unrolls to run, by an exit or by its gate.

        A slice's own unroll counts override a gate, and are the caps of an exit.
        """
        return self.exit is not None or (config.model.loop.halts and not self.unrolls)

    def measures_the_state(self, config: TrialConfig) -> bool:
        """Whether the state's norm and change are measured, which takes set unroll counts and a `Looped`."""
        has_set_counts = bool(self.unrolls) and self.exit is None and self.temperature is None
        return has_set_counts and shows_its_states(config.model, config.layout)

    def check_can_be_scored(self, config: TrialConfig) -> None:
        """Raises ValueError if this configuration's model cannot be asked this."""
        config.check_takes(self.task)
        if (self.exit or self.temperature is not None) and not self.task.picks_the_likeliest():
            raise ValueError(f"an exit or a temperature needs the chances of classes, which {self.task.kind} lacks")
        if self.exit and self.exit.per_token and not config.layout.causal:
            raise ValueError(
                f"an exit for each token needs a task that is read from left to right, which {self.task.kind} is not"
            )
        if self.exit and self.exit.per_token and not exits_by_token(config.model, config.layout):
            raise ValueError(
                "an exit for each token needs the keys and values of a transformer, or of a subclass of it"
            )

    def unrolls_at(self, level: int) -> list[str]:
        """The measures that the unroll count of an example of this difficulty goes into."""
        if len(self.task.levels()) == 1:
            return [metrics.UNROLLS]
        return [metrics.UNROLLS, f"{self.task.level_name(level)}/{metrics.UNROLLS}"]

    def measures(self, config: TrialConfig, split: Split) -> set[str]:
        """The measures that scoring will give, found by scoring the right answers to one problem of each level."""
        found = {metrics.INFERENCE_FLOPS} if split == "test" else set()
        if self.temperature is not None:
            return found | {metrics.ACCURACY, within_samples(self.samples), metrics.REPEAT_RATE}
        if self.measures_the_state(config):
            found |= {metrics.STATE_NORM, metrics.STATE_CHANGE}
        for level in self.task.levels()[: self.examples]:
            levels = range(level, level + 1)
            problems = self.task.draw(Draws.at(0, "val", 0, 1), levels)
            targets = self.task.encode(problems, config.layout, levels).targets
            if self.stops_by_itself(config):
                found.update([metrics.CAP_REACHED, *self.unrolls_at(level)])
            found.update(loss_places(self.task, problems, targets))
            right_answers = Answers(targets, losses=torch.zeros(targets.shape))
            found.update(self.task.score(problems, targets, right_answers, levels))
        if self.data:
            found -= self.task.unmeasured(examples_of(self.task, self.data, self.task.study_files)).keys()
        return found


def expand(
    task: Task, entry: Mapping[str, Any], examples: int, layout: Layout, split: Split = "test"
) -> Iterator[Slice]:
    """The slices of one entry under `eval.val` or `eval.test`: one for each combination of its lists."""
    options, settings = SliceOptions.of(entry, task)
    lists = {name: _listed(value) for name, value in settings.items()}
    sources: list[Data | None] = [Data(str(file), split) for file in options.data]
    sources = sources or [None]
    temperatures: list[float | None] = [*options.temperature] or [None]
    exits: list[Exit | None] = [*options.exit.each()] or [None]
    count = math.prod(map(len, lists.values())) * len(temperatures) * len(exits) * len(sources)
    most = 1 if options.name else MAX_SLICES
    if count == 0 or count > most:
        allowed = "exactly 1, as it has a name" if options.name else f"from 1 to {MAX_SLICES}"
        raise ValueError(f"its lists make {count} slices, and should make {allowed}")
    if "samples" in entry and not options.temperature:
        raise ValueError("samples has no effect without a temperature")
    if options.data and options.examples:
        raise ValueError("examples has no effect, as every example of a file is scored")

    unrolls = tuple(sorted(set(options.unrolls)))
    combinations = itertools.product(sources, itertools.product(*lists.values()), temperatures, exits)
    for data, values, temperature, exit in combinations:
        sliced = task.changed(dict(zip(lists, values, strict=True)))
        sliced.check_fits(layout.stretched_for(sliced.layout()))  # `TrialConfig.check_takes` knows the model
        name_parts = [re.sub(r"[^\w-]", "_", PurePosixPath(data.file).stem, flags=re.ASCII) if data else ""]
        name_parts.append(sliced.slice_name({setting: _as_a_name(getattr(sliced, setting)) for setting in lists}))
        if temperature is not None:
            name_parts.append(f"temperature_{temperature:g}")
        if exit is not None:
            name_parts.append(f"exit_{exit.kind}_{exit.level:g}" + ("_per_token" if exit.per_token else ""))
        name = options.name or ".".join(filter(None, name_parts))
        yield Slice(name, sliced, options.examples or examples, unrolls, temperature, options.samples, exit, data)


def _as_a_name(value: Any) -> Any:
    return PurePosixPath(value).stem if isinstance(value, DataFile) else value


def slices(task: Task, evaluation: Eval, split: Split) -> list[Slice]:
    """The default slice, which is the task as trained, and then those that `eval` adds."""
    layout = task.layout()
    pinned = task.changed(evaluation.task)
    added = evaluation.val if split == "val" else evaluation.test
    parts = [part for entry in [{}, *added] for part in expand(pinned, entry, evaluation.examples, layout, split)]
    return [on_its_file(part, pinned, evaluation, split) for part in parts]


def on_its_file(part: Slice, default: Task, evaluation: Eval, split: Split) -> Slice:
    """The slice with the file that it is scored on. `default` is the task of the default slice.

    A split's file serves every slice that has none of its own, unless the slice asks a generator for other problems.
    """
    if part.task != default and part.task.generates():
        return part
    data = part.data or data_of(part.task, split, evaluation)
    return replace(part, data=data, validation_data=data_of(part.task, "val", evaluation))


def slices_with_a_file(task: Task, evaluation: Eval, split: Split) -> list[Slice]:
    """The slices of a split that name a file of their own."""
    pinned = task.changed(evaluation.task)
    entries = [entry for entry in (evaluation.val if split == "val" else evaluation.test) if "data" in entry]
    parts = (part for entry in entries for part in expand(pinned, entry, evaluation.examples, task.layout(), split))
    return [part for part in parts if part.data]


def stage_slices(config: TrialConfig, evaluation: Eval, seed: int) -> list[Slice]:
    """A test slice for each stage's task, in the order of training. A trial of one stage has none."""
    if len(config.stages) < 2 or not config.task.continual_measures():
        return []
    data = None if config.task.generates() else data_of(config.task, "test", evaluation)
    return [
        Slice(f"stage_{number}", task.changed(evaluation.task), evaluation.examples, data=data)
        for number, task in enumerate(config.stage_tasks(seed))
    ]


def slices_by_metric(config: TrialConfig, evaluation: Eval, split: Split) -> dict[str, Slice]:
    """For each metric, the slice that it is a score of, with only the unroll counts that bear on that metric.

    If several slices give a metric, the last counts.
    """
    found = {}
    for part in slices(config.task, evaluation, split):
        for measure in sorted(part.measures(config, split)):
            for place, unroll_name in enumerate(part.unroll_names):
                found[part.metric(split, measure, unroll_name)] = replace(part, unrolls=part.unrolls[place : place + 1])
            if split == "test" and len(part.unrolls) > 1 and part.rates_answers(measure):
                found[part.metric(split, measure, BEST_UNROLLS)] = part
    return found


def metric_names(config: TrialConfig, evaluation: Eval, split: Split) -> set[str]:
    """The metrics that a split will have."""
    names = set(slices_by_metric(config, evaluation, split))
    if split == "test" and evaluation.threshold:
        names.update(map(on_test, (metrics.STEPS_TO_THRESHOLD, metrics.FLOPS_TO_THRESHOLD, metrics.THRESHOLD_REACHED)))
    return names


def continual_names(config: TrialConfig, evaluation: Eval) -> set[str]:
    """The test metrics that a trial has for having several stages."""
    parts = stage_slices(config, evaluation, 0)
    if not parts:
        return set()
    measures = config.task.continual_measures()
    names = set(map(on_test, [*measures, *metrics.ACROSS_STAGES]))
    for stage, after in itertools.product(range(len(parts)), repeat=2):
        names.update(metrics.stage_metric(name, stage, after) for name in measures)
    for part in parts:
        names.update(part.metric("test", measure) for measure in (metrics.ACCURACY, *measures.values()))
    return names


def feature_names(task: Task) -> list[str]:
    """The names of the task's features, which a probe predicts."""
    return list(task.features(task.draw(Draws.at(0, "train", 0, 1), task.levels())))


def erasure_names(task: Task) -> set[str]:
    """The metrics of a probed trial's accuracy after a direction is erased. A task without features has none."""
    features = feature_names(task)
    if not features:
        return set()
    return {metrics.erasure_metric(features[0]), metrics.erasure_metric(RANDOM_DIRECTION)}
