"""One point of a space: everything that training needs but the seed."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from models.base import ModelConfig
from search_spaces.errors import suggest
from search_spaces.spec import plugins
from search_spaces.spec.files import Files
from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import MAX_PARAMETERS, Budget, Section, Stage, Train, share
from tasks.base import Layout, Task

T = TypeVar("T")


def config_class(section: str, settings: dict[str, Any], known: plugins.Kinds) -> type[BaseModel]:
    """The class that validates the `task` or `model` settings, by their kind."""
    kinds = known[section]
    kind = settings.get("kind", "transformer" if section == "model" else None)
    if not isinstance(kind, str) or kind not in kinds:
        problem = "needs a kind." if kind is None else f"has the unknown kind {kind}."
        raise PydanticCustomError("kind", "{text}", {"text": f"{problem} {suggest(str(kind or ''), kinds)}"})
    return kinds[kind]


class TrialConfig(Section):
    plugin: str | None = None
    task: SerializeAsAny[Task]
    model: SerializeAsAny[ModelConfig]
    train: Train = Train()
    stages: list[Stage] = Field([])
    budget: Budget

    @classmethod
    def of(cls, settings: Mapping[str, Any], files: Files) -> Self:
        """`files` must hold the plug-in, if the settings name one."""
        return cls.model_validate(settings, context=files)

    @field_validator("task", "model", mode="before")
    @classmethod
    def _by_kind(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict):
            return value
        known = plugins.kinds(info.data.get("plugin"), info.context or Files())
        return config_class(str(info.field_name), value, known).model_validate(value)

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        self.model.check_fits(self.layout)
        if self.stages:
            self._check_stages()
        if self.train.data and self.train.examples:
            raise ValueError("train.data and train.examples each make a training set: keep one")
        if self.budget.steps and self.budget.steps < len(self.stages):
            raise ValueError(f"{self.budget.steps} steps are too few for {len(self.stages)} stages")
        if self.parameters > MAX_PARAMETERS:
            raise ValueError(f"{self.parameters:,} parameters are above the limit of {MAX_PARAMETERS:,}")
        return self

    def _check_stages(self) -> None:
        for number, task in enumerate(self.stage_tasks()):
            task.check_fits(self.layout)
            if task.layout().length != self.layout.length:  # the FLOP count and the replay buffer rest on this
                raise ValueError(f"stage {number} has inputs of another length than the task")
            self._check_parts(number)

    def _check_parts(self, number: int) -> None:
        """Checks what a stage borrows, rewinds, resets and freezes."""
        stage = self.stages[number]
        parts = self.model.parts()
        replaced = [*stage.borrow, *stage.rewind, *stage.reset]
        for part in [*replaced, *stage.freeze]:
            if part not in parts:
                hint = suggest(part, parts).rstrip(".") if parts else "It names none"
                raise ValueError(f"stage {number} names {part}, which is no part of the model. {hint}")
            if replaced.count(part) > 1:
                raise ValueError(f"stage {number} gives {part} new weights twice")
        if parts and parts.keys() <= {*stage.freeze}:
            raise ValueError(f"stage {number} freezes every part, so nothing would train")
        for point in stage.rewind.values():
            if number == 0 or share(point) > self.stage_ends[number - 1]:
                raise ValueError(f"stage {number} can rewind only to a point of an earlier stage")

    def part(self, named: Mapping[str, T], part: str) -> dict[str, T]:
        """Of a network's tensors, those of one part."""
        modules = self.model.parts().get(part, ())
        return {name: tensor for name, tensor in named.items() if within(name, modules)}

    def without_donors(self) -> Self:
        """For timing some steps, before there is any donor."""
        return self.model_copy(update={"stages": [stage.model_copy(update={"borrow": {}}) for stage in self.stages]})

    def frozen(self, stage: int) -> list[str]:
        return self.stages[stage].freeze if self.stages else []

    @cached_property
    def layout(self) -> Layout:
        return self.task.layout()

    @cached_property
    def trained(self) -> Layout:
        """The layout with the greatest difficulty of any stage, which can be above the one that it is sized for."""
        return replace(self.layout, hardest=max(task.layout().hardest for task in self.stage_tasks()))

    @cached_property
    def parameters(self) -> int:
        return self.model.parameters(self.layout)

    def step_flops(self, unrolls: int, stage: int = 0) -> int:
        """The FLOPs of a training step. Where nothing is frozen, the backward pass is twice the forward one."""
        each = self.model.training_flops(self.layout, unrolls, self.dense, self.frozen(stage))
        return self.train.batch_size * each

    @cached_property
    def dense(self) -> bool:
        return self.train.dense_supervision and self.model.most_readouts(self.layout) > 1

    def stage_tasks(self, seed: int = 0) -> list[Task]:
        """Each stage's task, in the order that this seed takes them. Seeds in a row give different orders."""
        written = [self.task.changed(stage.task) for stage in self.stages] or [self.task]
        # Read in a mixed radix, the code picks one of the remaining tasks with each digit. Zero keeps their order.
        code = seed if self.train.stage_order == "by_seed" else 0
        ordered = []
        while written:
            code, index = divmod(code, len(written))
            ordered.append(written.pop(index))
        return ordered

    @cached_property
    def stage_ends(self) -> list[Fraction]:
        """As shares of the budget."""
        shares = [share(stage.share) for stage in self.stages] or [Fraction(1)]
        return [end / sum(shares) for end in itertools.accumulate(shares)]

    def replay(self, stage: int) -> int:
        """The size of the stage's buffer."""
        if not stage:
            return 0
        own = self.stages[stage].replay
        return self.train.replay if own is None else own

    def levels_at(self, task: Task, progress: float) -> range:
        """The difficulties that training draws from, once this share of the task's stage is spent."""
        levels = task.levels()
        if progress >= self.train.curriculum:
            return levels
        return levels[: 1 + int(progress / self.train.curriculum * (len(levels) - 1))]

    @cached_property
    def steps(self) -> int:
        """The steps that the budget buys: an expectation, where unroll counts are drawn."""
        if self.budget.steps:
            return self.budget.steps
        return math.ceil(sum(part * self.budget.amount / cost for part, cost in self._costs()))

    @cached_property
    def flops(self) -> float:
        """The FLOPs that the budget buys, likewise."""
        return self.budget.flops or sum(part * self.budget.amount * cost for part, cost in self._costs())

    def _costs(self) -> Iterator[tuple[float, float]]:
        """Each stage, or each phase of its curriculum: its share of the budget, and its mean FLOPs a step."""
        loop = self.model.loop
        bounds = [Fraction(0), *self.stage_ends]
        for stage, task in enumerate(self.stage_tasks()):
            stage_share = bounds[stage + 1] - bounds[stage]
            for part, levels in self._phases(task.levels()):
                # A step's cost is linear in its unrolls, so the mean of the two extremes is the mean of all.
                fewest = loop.counts(levels[0])[0]
                most = loop.scored(levels[-1])
                cost = fmean([self.step_flops(fewest, stage), self.step_flops(most, stage)])
                yield float(part * stage_share), cost

    def _phases(self, levels: range) -> list[tuple[float, range]]:
        """The phases of a stage's curriculum: each one's share of the stage, and the difficulties that it draws."""
        rising = []
        if self.train.curriculum:
            for count in range(1, len(levels)):
                rising.append((self.train.curriculum / (len(levels) - 1), levels[:count]))
        rest = 1 - sum(part for part, _ in rising)
        return [*rising, (rest, levels)]

    def idle_settings(self) -> dict[str, str]:
        """The paths of the settings that have no effect in this configuration, each with the reason."""
        idle = {f"task.{name}": why for name, why in self.task.idle_settings().items()}
        idle |= {f"model.{name}": why for name, why in self.model.idle_settings(self.layout).items()}
        if self.model.most_readouts(self.layout) == 1:
            idle["train.dense_supervision"] = "the model has one unroll"
        if all(len(task.levels()) == 1 for task in self.stage_tasks()):
            idle["train.curriculum"] = "the task has one level of difficulty"
        if len(self.stages) < 2:
            idle["train.stage_order"] = "there is one stage"
        if all(stage.replay is not None for stage in self.stages[1:]):
            idle["train.replay"] = "no stage after the first takes its buffer's size from it"
        if not any(map(self.replay, range(len(self.stages)))):
            idle["train.replay_share"] = "there is no replay buffer"
        return idle

    def settings(self) -> dict[str, Any]:
        """The settings that have an effect, by path."""
        idle = self.idle_settings()
        flat = flatten(self.model_dump(mode="json"))
        return {path: value for path, value in flat.items() if path not in idle and value not in (None, [])}

    @property
    def id(self) -> str:
        """The same for configurations that train alike. It leaves defaults out, so a new setting changes no id."""
        kinds = {"task.kind": self.task.kind, "model.kind": self.model.kind}
        changed = kinds | flatten(self.model_dump(mode="json", exclude_defaults=True))
        telling = {path: changed[path] for path in self.settings() if path in changed}
        telling.pop("train.backend", None)  # every back end computes the same thing
        return hashlib.sha256(json.dumps(telling, sort_keys=True).encode()).hexdigest()[:12]
