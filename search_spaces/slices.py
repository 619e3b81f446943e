"""The slices of an exam: which problems each one asks, and what its metrics are called."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from search_spaces.schema import Eval, Section
from search_spaces.trial import TrialConfig
from tasks import Task
from tasks.base import Answers, Layout
from tasks.draws import Draws, Split

MAX_SLICES = 1000


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class SliceOptions(Section):
    """The keys of a slice that are not task settings."""

    model_config = ConfigDict(extra="ignore")

    name: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]+$", description="In place of the derived name.")
    unrolls: Annotated[list[Annotated[int, Field(ge=1, le=100_000)]], BeforeValidator(_listed)] = Field(
        [], description="Unroll counts to score at, in place of the model's own."
    )
    examples: int | None = Field(None, ge=1, le=1_000_000, description="In place of eval.examples.")
    temperature: Annotated[list[Annotated[float, Field(ge=0, le=1e6)]], BeforeValidator(_listed)] = Field(
        [], description="Temperatures to sample the answers at, in place of taking the likeliest."
    )
    samples: int = Field(8, ge=2, le=1024, description="The answers sampled for each example, at a temperature.")


@dataclass(frozen=True)
class Slice:
    name: str
    task: Task
    examples: int
    unrolls: tuple[int, ...] = ()
    temperature: float | None = None
    samples: int = 1

    def metric(self, split: str, measure: str, suffix: str = "") -> str:
        """The full name of a task's `MEASURE` or `SLICE/MEASURE` within this slice."""
        inner, _, measure = measure.rpartition("/")
        path = re.sub(r"[^\w.-]", "_", ".".join(filter(None, [self.name, inner, suffix])), flags=re.ASCII)
        return "/".join(filter(None, [split, path, measure]))


def expand(task: Task, entry: Mapping[str, Any], examples: int, layout: Layout) -> Iterator[Slice]:
    """The slices of one entry under `eval.val` or `eval.test`: one for each combination of its lists."""
    options = SliceOptions.model_validate(entry)
    lists = {name: _listed(value) for name, value in entry.items() if name not in SliceOptions.model_fields}
    count = math.prod(map(len, lists.values())) * max(1, len(options.temperature))
    if not 1 <= count <= MAX_SLICES or (options.name and count > 1):
        allowed = "exactly 1, as it has a name" if options.name else f"from 1 to {MAX_SLICES}"
        raise ValueError(f"its lists make {count} slices, and should make {allowed}")
    if "samples" in entry and not options.temperature:
        raise ValueError("samples has no effect without a temperature")
    temperatures: list[float | None] = [*options.temperature] or [None]
    for *values, temperature in itertools.product(*lists.values(), temperatures):
        sliced = task.changed(dict(zip(lists, values, strict=True)))
        sliced.check_fits(layout)
        names = [sliced.slice_name({key: getattr(sliced, key) for key in lists})]
        names += [] if temperature is None else [f"temperature_{temperature:g}"]
        name, unrolls = options.name or ".".join(filter(None, names)), tuple(sorted(set(options.unrolls)))
        yield Slice(name, sliced, options.examples or examples, unrolls, temperature, options.samples)


def slices(task: Task, exam: Eval, split: Split) -> list[Slice]:
    """The default slice, which is the task as trained, and then those that `eval` adds."""
    layout, pinned = task.layout(), task.changed(exam.task)
    entries = [{}, *(exam.val if split == "val" else exam.test)]
    return [part for entry in entries for part in expand(pinned, entry, exam.examples, layout)]


def metric_names(task: Task, exam: Eval, split: Split) -> set[str]:
    """The metrics that a split will have, found by scoring the right answers to one problem a level."""
    names = set()
    for part in slices(task, exam, split):
        measures = {"loss"}
        for level in part.task.levels()[: part.examples]:
            levels = range(level, level + 1)
            problems = part.task.draw(Draws.at(0, split, 0, 1), levels)
            targets = part.task.encode(problems, task.layout(), levels).targets
            measures |= set(part.task.score(problems, targets, Answers(targets), levels))
        if part.temperature is not None:
            measures = {"accuracy", f"within_{part.samples}/accuracy", "repeat_rate"}
        suffixes = [f"unrolls_{count}" for count in part.unrolls] or [""]
        names |= {part.metric(split, measure, suffix) for measure in measures for suffix in suffixes}
        if split == "test" and len(part.unrolls) > 1:
            names |= {part.metric(split, m, "best_unrolls") for m in measures if m.endswith("accuracy")}
    if split == "test" and exam.threshold:
        names |= {"test/steps_to_threshold", "test/flops_to_threshold", "test/threshold_reached"}
    return names


def stage_slices(config: TrialConfig, exam: Eval, seed: int) -> list[Slice]:
    """A test slice for each stage's task, in the order of training. A trial of one stage has none."""
    tasks = config.stage_tasks(seed) if len(config.stages) > 1 else []
    return [Slice(f"stage_{number}", task.changed(exam.task), exam.examples) for number, task in enumerate(tasks)]


def continual_names(config: TrialConfig, exam: Eval) -> set[str]:
    """The test metrics that a trial has for having several stages."""
    if not (parts := stage_slices(config, exam, 0)):
        return set()
    measures = config.task.continual_measures()
    names = {f"test/{name}" for name in [*measures, "forward_transfer", "performance_maintenance"]}
    names |= {f"test/{part.name}.after_{t}/{name}" for part in parts for t in range(len(parts)) for name in measures}
    return names | {part.metric("test", measure) for part in parts for measure in ("accuracy", *measures.values())}


def erasure_names(task: Task) -> set[str]:
    features = task.features(task.draw(Draws.at(0, "train", 0, 1), task.levels()))
    return {f"test/erased_{name}/accuracy" for name in [*list(features)[:1], "random"] if features}
