"""A validated space. Nothing here imports torch, so that a stored study opens at once."""

import math
from fractions import Fraction
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SerializeAsAny,
    StrictFloat,
    StrictInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from models.optimizer_config import OptimizerConfig, OptimizerName
from search_spaces.spec.laws import LawName
from search_spaces.spec.schedules import SCHEDULES
from tasks.reading.data_file import DataFile

MAX_ARMS = 1000
MAX_TRIALS_PER_ARM = 100_000
REPEATS_TO_STOP_ON = 8
MAX_SEEDS = 1000
MAX_STAGES = 32
MAX_LADDER = 32
MAX_PARAMETERS = 10**10

Mode = Literal["min", "max"]


def _as_int_if_whole(value: Any) -> Any:
    is_whole = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_whole else value


WholeNumber = Annotated[StrictInt, BeforeValidator(_as_int_if_whole)]
"""An integer that may be written as 1e4, but not as `true`."""
# With `WholeNumber | None`, pydantic would leave a field's bounds out of the JSON Schema.
OptionalWholeNumber = Annotated[StrictInt | None, BeforeValidator(_as_int_if_whole)]


class Section(BaseModel):
    """A part of a space. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def share(value: float) -> Fraction:
    """A share of the budget as the fraction that was meant: floats drift, and 0.1 × 3 misses 0.3."""
    return Fraction(value).limit_denominator(1_000_000)


class Budget(Section):
    flops: StrictFloat | None = Field(None, gt=0, le=1e30, description="Training FLOPs of each trial.")
    steps: OptionalWholeNumber = Field(
        None, ge=0, le=10**12, description="Optimizer steps of each trial; 0 only scores it."
    )

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if (self.flops is None) == (self.steps is None):
            raise ValueError("a budget is {flops: N} or {steps: N}; an arm's can also be {times: N}")
        return self

    @property
    def amount(self) -> int:
        """The budget in its own unit: whole FLOPs, or steps."""
        return max(1, round(self.flops)) if self.flops else self.steps or 0

    @property
    def trains(self) -> bool:
        return self.amount > 0

    def units(self, part: Fraction) -> int:
        """A share of the budget in whole steps or FLOPs, so that no point on it drifts or is skipped."""
        return math.ceil(part * self.amount)


class Objective(Section):
    metric: str = Field("val/loss", description="The validation metric that the search ranks trials by.")
    mode: Mode | None = Field(None, description="Which way is better, in place of what the measure declares.")

    @model_validator(mode="after")
    def _on_validation(self) -> Self:
        if not self.metric.startswith("val/"):
            raise ValueError(f"the search sees only metrics that start with val/, and {self.metric} does not")
        return self


class Threshold(Section):
    metric: str = Field("test/accuracy", description="An accuracy of the default test slice.")
    value: StrictFloat = Field(gt=0, le=1, description="The steps and FLOPs that it takes to get here become metrics.")


class Eval(Section):
    examples: WholeNumber = Field(1024, ge=1, le=1_000_000, description="Examples in each slice.")
    most_examples: dict[
        Literal["val", "test"], Annotated[StrictInt, Field(ge=1), BeforeValidator(_as_int_if_whole)]
    ] = Field({}, description="By split, the most examples of a file that are scored. They are evenly spaced in it.")
    times: WholeNumber = Field(8, ge=1, le=10_000, description="Evaluations, evenly spaced over the budget.")
    seed: WholeNumber = Field(0, ge=0, description="The seed of the validation and test examples.")
    task: dict[str, Any] = Field({}, description="Task settings pinned for every slice.")
    val: list[dict[str, Any]] = Field([], description="More validation slices, scored at every evaluation.")
    test: list[dict[str, Any]] = Field([], description="More test slices, scored when a confirm trial ends.")
    threshold: Threshold | None = Field(None, description="A score whose time is measured in confirm trials.")
    probes: list[str] = Field([], description="The arms whose encoders are probed in their confirm trials.")
    val_data: DataFile | None = Field(None, description="A file of examples, in place of the default validation slice.")
    test_data: DataFile | None = Field(None, description="A file of examples, in place of the default test slice.")
    splits: Literal["held_out", "streams"] = Field(
        "held_out",
        description="With streams, each split is only its own random stream, so training can meet a test example.",
    )

    def with_files(self) -> dict[str, Any]:
        """The settings of `eval` that name files of examples."""
        slices = {split: [entry for entry in getattr(self, split) if "data" in entry] for split in ("val", "test")}
        files = self.model_dump(mode="json", include={"val_data", "test_data"}) | slices
        return {name: value for name, value in files.items() if value}


_OPTIMIZER_NAME: TypeAdapter[OptimizerName] = TypeAdapter(OptimizerName)


def _optimizer(value: Any) -> OptimizerName | OptimizerConfig:
    """Validates `train.optimizer`.

    Only a `TrialConfig` knows its plug-in, so it replaces a mapping with a function that validates that mapping.
    """
    if callable(value):
        return value()
    return value if isinstance(value, OptimizerConfig) else _OPTIMIZER_NAME.validate_python(value)


class Train(Section):
    batch_size: WholeNumber = Field(64, ge=1, le=1_000_000, description="Examples in a step.")
    micro_batch: OptionalWholeNumber = Field(
        None, ge=1, le=1_000_000, description="Compute a batch in pieces of this size."
    )
    optimizer: Annotated[
        OptimizerName | OptimizerConfig,
        PlainValidator(_optimizer, json_schema_input_type=OptimizerName | dict[str, Any]),
        SerializeAsAny(),
    ] = Field(
        "adamw",
        description="Muon leaves all but hidden matrices to AdamW. A plug-in's optimizer is a mapping with a kind.",
    )
    beta1: StrictFloat = Field(0.9, ge=0, lt=1, description="The decay of AdamW's mean of the gradients.")
    beta2: StrictFloat = Field(0.99, ge=0, lt=1, description="The decay of AdamW's mean of the squared gradients.")
    charge_optimizer: bool = Field(True, description="The optimizer's matrix products count as training FLOPs.")
    lr: StrictFloat = Field(3e-3, gt=0, le=1e30, description="The peak learning rate.")
    schedule: Literal[tuple(SCHEDULES)] = Field(  # type: ignore[valid-type]
        "cosine", description="The learning rate's course after warm-up."
    )
    cooldown: StrictFloat = Field(
        0.2, gt=0, le=1, description="The last share of a stage, in which cooldown falls to zero."
    )
    warmup: StrictFloat = Field(0.05, ge=0, lt=1, description="The share of the budget spent warming up.")
    weight_decay: StrictFloat = Field(0.01, ge=0, description="Decoupled decay of the hidden matrices.")
    clip: StrictFloat = Field(1.0, ge=0, description="The largest gradient norm; 0 switches clipping off.")
    dense_supervision: bool = Field(False, description="A loss on every unroll, against the work done so far.")
    last_unrolls: OptionalWholeNumber = Field(None, ge=1, le=4096, description="A loss on this many last unrolls.")
    progressive: StrictFloat = Field(0.0, ge=0, le=1, description="The weight of the progressive loss.")
    segments: WholeNumber = Field(
        1, ge=1, le=4096, description="The steps that an example stays for, each going on from the last one's state."
    )
    refill: bool = Field(False, description="An example that is solved leaves before its last segment.")
    ema: StrictFloat = Field(
        0.0, ge=0, lt=1, description="The decay of an average of the weights, which is what is scored."
    )
    curriculum: StrictFloat = Field(
        0.0, ge=0, le=1, description="The share of each stage over which the greatest difficulty rises."
    )
    examples: OptionalWholeNumber = Field(
        None, ge=1, le=10**15, description="A fixed training set of this size a stage; else fresh data."
    )
    data: DataFile | None = Field(None, description="A file of examples to train on, in the task's format.")
    replay: WholeNumber = Field(
        0, ge=0, le=10**15, description="The replay buffer's size, in each stage that does not give its own."
    )
    replay_share: StrictFloat = Field(0.25, gt=0, lt=1, description="The share of a batch that comes from the buffer.")
    stage_order: Literal["written", "by_seed"] = Field(
        "written", description="With by_seed, each seed takes the stages' tasks in another order."
    )
    shared_start: bool = Field(
        False, description="A borrower's own parts start from the weights that its donor's started from."
    )
    backend: Literal["auto", "reference"] = Field(
        "auto", description="The fastest path that supports the model, or the plain torch of its definition."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The precision of training's matrix products. With auto, bfloat16 if the first workers have it.",
    )

    @property
    def has_a_plugins_optimizer(self) -> bool:
        return isinstance(self.optimizer, OptimizerConfig)


class Source(Section):
    """Where a stage borrows the weights of a part from: another arm, or a checkpoint's file."""

    arm: str | None = Field(None, description="The donor: this arm's confirm trial with the same seed.")
    at: StrictFloat = Field(
        1, gt=0, le=1, description="The share of the donor's budget at which its weights are taken."
    )
    file: DataFile | None = Field(None, description="A checkpoint's file, in place of an arm.")

    @model_validator(mode="after")
    def _one_donor(self) -> Self:
        if (self.arm is None) == (self.file is None) or (self.file and self.at != 1):
            raise ValueError("a part is borrowed as {arm: NAME}, {arm: NAME, at: 0.5} or {file: PATH}")
        return self


class Stage(Section):
    task: dict[str, Any] = Field({}, description="Task settings that differ in this stage.")
    share: StrictFloat = Field(
        1, ge=1e-4, le=1e9, description="The stage's part of the budget, relative to the other stages'."
    )
    replay: OptionalWholeNumber = Field(
        None, ge=0, le=10**15, description="Examples of earlier stages to keep training on."
    )
    borrow: dict[str, Source] = Field({}, description="Parts of the model that start the stage with a donor's weights.")
    rewind: dict[str, Annotated[StrictFloat, Field(ge=0, lt=1)]] = Field(
        {}, description="Parts that go back to what they were at this share of the trial's budget."
    )
    reset: list[str] = Field([], description="Parts that are drawn afresh.")
    freeze: list[str] = Field([], description="Parts that do not train in this stage.")


class Search(Section):
    trials_per_arm: WholeNumber = Field(8, ge=1, le=MAX_TRIALS_PER_ARM, description="Trials in each search of an arm.")
    repeats: WholeNumber = Field(1, ge=1, le=MAX_SEEDS, description="Independent searches of each arm.")
    max_repeats: WholeNumber = Field(
        64, ge=2, le=MAX_SEEDS, description="The most repeats that confirm.span or width may call for."
    )
    sampler: Literal["tpe", "random", "grid"] = Field("tpe", description="What proposes configurations.")
    startup_trials: WholeNumber = Field(
        4, ge=1, le=MAX_TRIALS_PER_ARM, description="Trials that end before TPE's model takes over."
    )
    seed: WholeNumber = Field(0, ge=0, lt=1_000_000, description="Seeds the sampler and every trial.")
    start: list[dict[str, Any]] = Field([], description="Settings that each search tries first, if in its ranges.")


class Asha(Section):
    first_rung: StrictFloat = Field(0.25, ge=1e-4, lt=1, description="The share of the budget at the first rung.")
    reduction: StrictFloat = Field(
        2, ge=1.1, description="One trial in this many goes on; rungs are this factor apart."
    )
    min_trials: WholeNumber = Field(3, ge=2, description="Scores that a rung needs before it stops any trial.")
    spare: StrictFloat = Field(
        0, ge=0, le=1, description="The share of stopped trials that run on, as a check on ASHA."
    )

    def rungs(self) -> list[Fraction]:
        """The shares of the budget at which ASHA may stop a trial."""
        rungs = [share(self.first_rung)]
        while (rung := rungs[-1] * share(self.reduction)) < 0.95:
            rungs.append(share(float(rung)))
        return rungs


class Confirm(Section):
    seeds: WholeNumber = Field(
        5, ge=1, le=MAX_SEEDS, description="Fresh seeds for each arm, shared among its searches."
    )
    metric: str = Field("test/accuracy", description="The test metric that verdicts rest on.")
    baseline: str | None = Field(None, description="The arm that the others are compared with; else the leader.")
    mode: Mode | None = Field(None, description="Which way is better, in place of what the measure declares.")
    pairs: list[Annotated[list[str], Field(min_length=2, max_length=2)]] = Field(
        [], description="The comparisons, each as [arm, reference], in place of a baseline."
    )
    target: StrictFloat | None = Field(None, description="The score whose cost in FLOPs is read off the ladder.")
    margin: StrictFloat | None = Field(None, gt=0, description="Arms that differ by less than this are equivalent.")
    span: StrictFloat | None = Field(
        None, gt=1, description="Add repeats until each multiplier's high / low is at most this."
    )
    width: StrictFloat | None = Field(
        None, gt=0, description="Add repeats until high - low of each difference at the full budget is at most this."
    )

    @property
    def settles(self) -> bool:
        """Whether the study decides itself when to stop."""
        return self.span is not None or self.width is not None

    @model_validator(mode="after")
    def _one_set_of_comparisons(self) -> Self:
        if self.pairs and self.baseline is not None:
            raise ValueError("pairs and baseline each name the comparisons: keep one, and set the other to null")
        if len({frozenset(pair) for pair in self.pairs if pair[0] != pair[1]}) < len(self.pairs):
            raise ValueError("each of the pairs is of two different arms, and is given once")
        return self

    @model_validator(mode="after")
    def _on_test(self) -> Self:
        if not self.metric.startswith("test/"):
            raise ValueError(f"verdicts rest on a metric that starts with test/, and {self.metric} does not")
        return self


class Checkpoints(Section):
    keep: Literal["all", "last", "winners"] = Field(
        "all", description="Keep the checkpoints at rungs and stage ends, each trial's last, or only the winners' last."
    )
    every_seconds: StrictFloat = Field(180, gt=0, description="The longest that a trial trains without a checkpoint.")


class Bounds(Section):
    min: StrictFloat | None = Field(None, ge=0)
    max: StrictFloat | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g})")
        return self


class Published(Section):
    """An arm's figures in the source, for the report to set beside ours."""

    parameters: OptionalWholeNumber = Field(None, ge=1)
    flops: StrictFloat | None = Field(None, gt=0)
    scores: dict[str, StrictFloat] = Field({}, description="Values by metric name.")


class Arm(Section):
    """An arm with the top level merged in. Settings under task, model and train may be ranges."""

    task: dict[str, Any]
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    stages: list[Stage] = Field([], max_length=MAX_STAGES)
    budget: Budget
    constraints: dict[Literal["parameters", "flops", "steps", "inference_flops"], Bounds] = {}
    published: Published | None = None
    about: str | None = Field(
        None, max_length=200, description="A plain phrase that describes the arm, for the report."
    )
    plugin: str | None = Field(
        None, description="A Python file with tasks and models of your own, several, or a folder."
    )

    def donors(self) -> list[Source]:
        """The sources in other arms from which this arm borrows weights."""
        return [source for stage in self.stages for source in stage.borrow.values() if source.arm]


class Space(Section):
    name: str = Field(description="The study's name; the file's if unset.")
    question: str = Field("", description="The question, for the report.")
    notes: list[str] = Field([], description="What a reader of the report must know.")
    objective: Objective = Objective()
    eval: Eval = Eval()
    ladder: list[Annotated[StrictFloat, Field(ge=1e-9, le=1e6)]] = Field(
        [], max_length=MAX_LADDER, description="Further budgets for every arm, as shares of its own."
    )
    search: Search = Search()
    asha: Asha | None = Asha()
    confirm: Confirm = Confirm()
    fit: LawName | None = Field(None, description="A scaling law to fit to the confirm trials, for the report.")
    checkpoints: Checkpoints = Checkpoints()
    arms: Annotated[dict[str, Arm], Field(min_length=1, max_length=MAX_ARMS)]

    @field_validator("ladder")
    @classmethod
    def _each_share_once(cls, shares: list[float]) -> list[float]:
        if 1 in shares:
            raise ValueError("every arm runs at its full budget anyway, so leave the share 1 out")
        if len({f"{share:.12g}" for share in shares}) < len(shares):
            raise ValueError("a share is given twice")
        return shares

    @property
    def asks_only_for_a_law(self) -> bool:
        """Whether the space fits a law and names no comparison, so that the law is its answer."""
        confirm = self.confirm
        names_a_comparison = confirm.baseline or confirm.pairs or confirm.target is not None or confirm.settles
        return self.fit is not None and not names_a_comparison

    @property
    def first_repeats(self) -> int:
        """The number of repeats that every family gets at first.

        A study that stops on an interval's width begins with several, as the width from only a few is mostly noise.
        """
        if not self.confirm.settles:
            return self.search.repeats
        asked = self.search.repeats if self.search.repeats > 1 else min(REPEATS_TO_STOP_ON, self.search.max_repeats)
        return max(asked, self.confirm.seeds)

    @property
    def most_repeats(self) -> int:
        """The number of repeats that a family can come to have."""
        return max(self.first_repeats, self.search.max_repeats if self.confirm.settles else 0)

    def borrowed_at(self, arm: str) -> tuple[float, ...]:
        """The shares of an arm's budget at which other arms borrow its weights."""
        sources = [source for borrower in self.arms.values() for source in borrower.donors()]
        return tuple(sorted({source.at for source in sources if source.arm == arm}))
