"""One point of a space: everything that training needs but the seed."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property, partial
from statistics import fmean
from typing import Any, Self, TypeVar

from pydantic import Field, SerializeAsAny, ValidationError, ValidationInfo, field_validator, model_validator
from torch.utils._pytree import tree_leaves

from models.base import ModelConfig
from models.loop import Run
from search_spaces.spec.config_id import KINDS, config_id
from search_spaces.spec.counted import (
    counted_flops,
    counted_optimizer_flops,
    counted_parameters,
    counted_parameters_in,
)
from search_spaces.spec.curriculum import mean_costs
from search_spaces.spec.model_kinds import MODELS
from search_spaces.spec.passes import Pass, passes
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import MAX_PARAMETERS, Budget, Section, Stage, Train, share
from search_spaces.spec.sections import context_of, task_for, validated_section
from search_spaces.spec.trial_checks import check_loop, check_parts
from tasks.base import Task
from tasks.batch import Batch, Layout
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.reading.data_file import Context, DataFile
from tasks.reading.files import Files

T = TypeVar("T")
FORMULA_TOLERANCE = 0.01


class TrialConfig(Section):
    """The settings of one trial, and what follows from them: its sizes, its stages, its FLOPs and its id."""

    plugin: str | None = None
    model: SerializeAsAny[ModelConfig]
    task: SerializeAsAny[Task]
    train: Train = Train()
    stages: list[Stage] = Field([])
    budget: Budget

    @classmethod
    def of(cls, settings: Mapping[str, Any], files: Files) -> Self:
        """Validates a trial's settings. `files` must hold the files that they name."""
        try:
            return cls.model_validate(settings, context=context_of(settings, files))
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            raise (cause if isinstance(cause, BadInput) else error) from None  # such as a plug-in that is lost

    @field_validator("task", "model", mode="before")
    @classmethod
    def _by_kind(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict):
            return value
        plugin = info.data.get("plugin")
        context = info.context or Context(Files())
        if info.field_name == "task":
            return task_for(info.data.get("model"), value, plugin, context)
        return validated_section("model", value, plugin, context)

    @field_validator("train", mode="before")
    @classmethod
    def _optimizer_by_kind(cls, value: Any, info: ValidationInfo) -> Any:
        optimizer = value.get("optimizer") if isinstance(value, dict) else None
        if not isinstance(optimizer, dict):
            return value
        context = info.context or Context(Files())
        validate = partial(validated_section, "optimizer", optimizer, info.data.get("plugin"), context)
        return value | {"optimizer": validate}  # `Train` calls it, so that an error gets this field's location

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        self.model.check_fits(self.layout)
        check_loop(self.model, self.train, self.layout, self.example)
        if self.taught_difficulty and len(self.task.levels()) > 1 and self.example().difficulty is None:
            raise ValueError(f"supervised halting needs Batch.difficulty, which {self.task.kind} does not give")
        if self.stages:
            self._check_stages()
        if self.train.data and self.train.examples:
            raise ValueError("train.data and train.examples each make a training set: keep one")
        if self.budget.steps and self.budget.steps < len(self.stages):
            raise ValueError(f"{self.budget.steps} steps are too few for {len(self.stages)} stages")
        if self.parameters > MAX_PARAMETERS:
            raise ValueError(f"{self.parameters:,} parameters are above the limit of {MAX_PARAMETERS:,}")
        if self.train.has_a_plugins_optimizer:
            self.optimizer_flops()  # this builds it and takes some steps, so that its faults show before training
        return self

    def example(self, count: int = 1) -> Batch:
        """A batch of the easiest training examples, which shows what the task's batches hold."""
        levels = self.task.levels()[:1]
        return self.task.encode(self.task.draw(Draws.at(0, "train", 0, count), levels), self.layout, levels)

    def files_in_settings(self) -> list[DataFile]:
        """The files that the settings of the task and the model name."""
        values = tree_leaves([dict(self.task), dict(self.model)])
        return [value for value in values if isinstance(value, DataFile)]

    def check_takes(self, task: Task) -> None:
        """Raises ValueError if the model cannot be given this task's problems."""
        task.check_fits(self.layout.stretched_for(task.layout()))
        self.model.check_takes_length(self.layout, task.layout().length)
        remedy = self.model.tied_to_length(self.layout)
        try:
            if remedy:
                task.check_fits(self.layout)
        except ValueError as error:
            raise ValueError(f"{error}, as {remedy}") from None

    def _check_stages(self) -> None:
        starts = [Fraction(0), *self.stage_ends]
        for number, task in enumerate(self.stage_tasks()):
            task.check_fits(self.layout)
            if task.layout().length != self.layout.length:  # the FLOP count and the replay buffer rest on this
                raise ValueError(f"stage {number} has inputs of another length than the task")
            check_parts(self.model, self.stages[number], number, starts[number], self.budget.trains)
        unrolls = self.model.most_unrolls(self._layout_at_hardest)
        if not getattr(self.model, "tied", True) and unrolls > self.model.most_unrolls(self.layout):
            raise ValueError(
                f"a stage runs {unrolls} unrolls, and an untied loop has blocks only for those of the arm's own task. "
                "Make that the hardest task, and the easier ones the stages' changes"
            )

    def part(self, named: Mapping[str, T], part: str) -> dict[str, T]:
        """The tensors among `named` that belong to one part of the model."""
        return {name: tensor for name, tensor in named.items() if self.model.is_in(name, [part])}

    def without_donors(self) -> Self:
        """A copy that borrows no weights, for timing some steps before any donor has trained."""
        return self.model_copy(update={"stages": [stage.model_copy(update={"borrow": {}}) for stage in self.stages]})

    @property
    def borrows(self) -> bool:
        return any(stage.borrow for stage in self.stages)

    def frozen(self, stage: int) -> list[str]:
        """The parts of the model that do not train in a stage."""
        return self.stages[stage].freeze if self.stages else []

    @cached_property
    def unchanged_parts(self) -> list[str]:
        """The parts of a pretrained model that keep the source's weights throughout, so that no checkpoint has them."""
        if not self.model.is_pretrained:
            return []
        borrowed = {part for stage in self.stages for part in stage.borrow}
        stages = range(len(self.stage_ends) if self.budget.trains else 0)
        always_frozen = (part for part in self.model.parts() if all(part in self.frozen(stage) for stage in stages))
        return [part for part in always_frozen if part not in borrowed]

    @property
    def depends_on_the_seed(self) -> bool:
        """Whether the scores vary with the seed. Only an untrained pretrained model without a donor arm is exempt."""
        has_a_donor_arm = any(source.arm for stage in self.stages for source in stage.borrow.values())
        return self.budget.trains or has_a_donor_arm or not self.model.is_pretrained

    @cached_property
    def layout(self) -> Layout:
        """The task's layout, with the outputs that the model and its loop add."""
        own = self.task.layout()
        return replace(own, classes=self.model.classes(own.classes), gates=int(self.model.loop.halts))

    @cached_property
    def trained(self) -> Layout:
        """The layout with the greatest difficulty that any stage trains on.

        That can be above the difficulty that the model is sized for. A halting loop cuts it off at `max_unrolls`.
        """
        hardest = max(task.layout().hardest for task in self.stage_tasks())
        loop = self.model.loop
        return replace(self.layout, hardest=min(hardest, loop.max_unrolls) if loop.halts else hardest)

    @cached_property
    def _layout_at_hardest(self) -> Layout:
        """The layout at the greatest difficulty of the task or a stage. An aligned loop may unroll only there."""
        return replace(self.layout, hardest=max(self.layout.hardest, self.trained.hardest))

    @property
    def taught_difficulty(self) -> bool:
        """Whether the loss tells the model how many steps each example needs."""
        return self.model.loop.halts and (self.model.loop.rule == "supervised" or self.layout.count_digits > 0)

    @cached_property
    def parameters(self) -> int:
        if self.model.has_formula("parameters"):
            return self.model.parameters(self.layout)
        return counted_parameters(self.model, self.layout)

    def parameters_in(self, parts: Collection[str]) -> int:
        """The number of parameters in these parts of the model."""
        by_formula = self.model.parameters_in(self.layout, parts)
        return counted_parameters_in(self.model, self.layout, parts) if by_formula is None else by_formula

    def scored_unrolls(self, difficulty: int) -> int:
        """The unroll count at which the model is scored on this difficulty, or its cap if it halts by itself."""
        return self.train.segments * self.model.loop.scored(difficulty)

    def passes(self, unrolls: int, seed: int = 0) -> list[Pass]:
        """The passes through the loop of a training step with this unroll count. `seed` is the step's own."""
        return passes(self.model, self.train, unrolls, self._has_several_readouts, seed)

    def run_flops(self, run: Run, stage: int = 0) -> int:
        """FLOPs of a batch's forward and backward pass, for planning. It trusts the model's formula if it has one."""
        frozen = self.frozen(stage)
        by_formula = self.model.run_flops(self.layout, run, frozen)
        if by_formula is not None:
            return self.train.batch_size * by_formula
        return self.train.batch_size * counted_flops(self.model, self.layout, self.example(), run, frozen)

    def charged_flops(self, run: Run, stage: int = 0) -> int:
        """FLOPs of a batch's forward and backward pass, as a trial is charged. A user's formula is verified first."""
        return self.train.batch_size * self._verified_flops(self.layout, self.example, run, self.frozen(stage))

    def why_too_long(self, batch: Batch) -> str:
        """Why the model cannot take a batch that is longer than its training's, with the remedy. Empty if it can."""
        is_longer = batch.positions is None and batch.tokens.shape[1] > self.layout.length
        return self.model.tied_to_length(self.layout) if is_longer else ""

    @cached_property
    def inference_flops(self) -> float:
        """The mean FLOPs of one example's forward pass over the trained difficulties, at a halting loop's cap."""
        runs = [Run.of(self.scored_unrolls(level), self.model.loop.halts) for level in self.task.levels()]
        example = self.example()
        return fmean(map(cache(partial(self.forward_flops, example)), runs))

    def forward_flops(self, like: Batch, run: Run) -> int:
        """FLOPs of the forward pass of one example that has the shapes of the batch `like`."""
        sizes = replace(self.layout, length=like.tokens.shape[1], answers=like.answers)
        return self._verified_flops(sizes, lambda: like, run, frozen=None)

    def _verified_flops(self, sizes: Layout, like: Callable[[], Batch], run: Run, frozen: list[str] | None) -> int:
        """FLOPs of one example by the model's formula, or as counted in the network where that formula is wrong.

        A user's formula may hold for some settings only. `frozen` is None for the forward pass alone.
        """
        by_formula = self.model.run_flops(sizes, run, frozen)
        if by_formula is not None and self.model.kind in MODELS:
            return by_formula
        counted = counted_flops(self.model, self.layout, like(), run, frozen)
        if by_formula is not None and abs(by_formula - counted) <= FORMULA_TOLERANCE * counted:
            return by_formula
        return counted

    def step_flops(self, unrolls: int, stage: int = 0, seed: int = 0) -> int:
        """FLOPs of a training step's forward and backward passes, unless it halts early."""
        return sum(self.run_flops(each.run, stage) for each in self.passes(unrolls, seed))

    def optimizer_flops(self, stage: int = 0) -> int:
        """FLOPs of the matrix products in one update of the weights."""
        return counted_optimizer_flops(self.model, self.layout, self.train, self.frozen(stage))

    def update_flops(self, stage: int = 0) -> int:
        """FLOPs that a step is charged for its optimizer."""
        return self.optimizer_flops(stage) if self.train.charge_optimizer else 0

    def costliest_step(self) -> int:
        """The most FLOPs that one step can be charged."""
        unrolls = self.model.most_unrolls(self.trained)
        stages = range(len(self.stage_ends))
        return max(self.step_flops(unrolls, stage) + self.update_flops(stage) for stage in stages)

    @cached_property
    def _has_several_readouts(self) -> bool:
        """Whether the model can be read after more than one unroll."""
        return self.model.most_readouts(self._layout_at_hardest) > 1

    @cached_property
    def dense(self) -> bool:
        """Whether every unroll has a loss."""
        return self.train.dense_supervision and self._has_several_readouts

    def stage_tasks(self, seed: int = 0) -> list[Task]:
        """Each stage's task, in the order in which this seed takes them. Consecutive seeds give different orders."""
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
        """The share of the budget at which each stage ends. A trial without stages has one, which ends at 1."""
        shares = [share(stage.share) for stage in self.stages] or [Fraction(1)]
        return [end / sum(shares) for end in itertools.accumulate(shares)]

    def replay(self, stage: int) -> int:
        """The size of the stage's replay buffer."""
        if not stage:
            return 0
        own = self.stages[stage].replay
        return self.train.replay if own is None else own

    @cached_property
    def steps(self) -> int:
        """The number of steps that the budget buys. Where unroll counts are drawn, this is an expectation."""
        if self.budget.steps is not None:
            return self.budget.steps
        return math.ceil(sum(part * self.budget.amount / cost for part, cost in self._step_costs()))

    @cached_property
    def flops(self) -> float:
        """The FLOPs that the budget buys. Where unroll counts are drawn, this is an expectation."""
        return self.budget.flops or sum(part * self.budget.amount * cost for part, cost in self._step_costs())

    def _step_costs(self) -> Iterator[tuple[float, float]]:
        """For each phase of training, its share of the budget and its mean FLOPs a step, at a halting loop's cap."""
        bounds = [Fraction(0), *self.stage_ends]
        for stage, task in enumerate(self.stage_tasks()):
            run_flops = cache(partial(self.run_flops, stage=stage))
            for part, cost in mean_costs(self.model.loop, self.train, task.levels(), self.passes, run_flops):
                yield float(part * (bounds[stage + 1] - bounds[stage])), cost + self.update_flops(stage)

    def idle_settings(self) -> dict[str, str]:
        """The paths of the settings that have no effect in this configuration, each with the reason."""
        idle = {f"task.{name}": why for name, why in self.task.idle_settings().items()}
        idle |= {f"model.{name}": why for name, why in self.model.idle_settings(self._layout_at_hardest).items()}
        loop = self.model.loop
        if not self._has_several_readouts:
            idle |= dict.fromkeys(("train.dense_supervision", "train.last_unrolls"), "the model has one unroll")
        if self.model.most_unrolls(self._layout_at_hardest) == 1:
            idle["train.progressive"] = "the model has one unroll"
        if self.train.schedule != "cooldown":
            idle["train.cooldown"] = f"the schedule is {self.train.schedule}"
        if self.train.has_a_plugins_optimizer:
            idle |= dict.fromkeys(("train.beta1", "train.beta2"), "it is AdamW's, and the optimizer is a plug-in's")
        if self.train.segments == 1:
            idle["train.refill"] = "train.segments is 1, so every example leaves after one step"
        else:
            idle.pop("model.input_injection", None)
        if loop.halts:
            decided = ["last_unrolls", "progressive"]
            if loop.rule != "supervised":
                decided.append("dense_supervision")
            idle |= {f"train.{name}": f"the rule {loop.rule} says which unrolls have a loss" for name in decided}
        if all(len(task.levels()) == 1 for task in self.stage_tasks()):
            idle["train.curriculum"] = "the task has one level of difficulty"
        if len(self.stages) < 2:
            idle["train.stage_order"] = "there is one stage"
        if not self.borrows:
            idle["train.shared_start"] = "nothing is borrowed"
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

    def changed_settings(self) -> dict[str, Any]:
        """The settings outside the stages that have an effect and differ from their default, by path."""
        changed = flatten(self.model_dump(mode="json", exclude_defaults=True, exclude={"stages"}))
        effective = self.settings()
        kinds = {path: effective[path] for path in KINDS if effective.get(path, "transformer") != "transformer"}
        return kinds | {path: value for path, value in changed.items() if path in effective or value == []}

    @property
    def id(self) -> str:
        """A hash that is equal for configurations that train alike."""
        changed = flatten(self.model_dump(mode="json", exclude_defaults=True))
        optimizer_is_charged = any(map(self.update_flops, range(len(self.stage_ends))))
        return config_id(self.settings(), changed, optimizer_is_charged)
