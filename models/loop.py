"""How many unrolls a model runs, and which of them are read and trained."""

import math
import random
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Rule = Literal["act", "ponder", "entropy", "supervised"]

_LOG_RATE_STD = 0.5  # the standard deviation of a Poisson count's log rate, as in Huginn
_DEFAULTS_BY_RULE: dict[str, dict[Rule, float]] = {
    "penalty": {"act": 0.01, "ponder": 0.01, "entropy": 0.1, "supervised": 1},
    "threshold": {"act": 0.99, "ponder": 0.5, "entropy": 0.5, "supervised": 0.5},
    "gate_bias": {"act": 1, "ponder": 0, "entropy": 0, "supervised": 0},
}
_KINDS_BY_SETTING = {
    "unrolls": ("fixed",),
    "margin": ("aligned",),
    "max_unrolls": ("dynamic", "halting"),
    **dict.fromkeys(("min_unrolls", "distribution", "mean_unrolls"), ("dynamic",)),
    **dict.fromkeys(("rule", "scored_cap", "prior", *_DEFAULTS_BY_RULE), ("halting",)),
}


class Run(NamedTuple):
    """One pass through a loop."""

    unrolls: int
    readouts: int = 1
    """How many of the last unrolls give logits."""
    untrained: int = 0
    """How many of the first unrolls get no gradient."""
    segment: int = 0
    """The unrolls in a segment, if the run is divided into segments as training was. Otherwise 0."""

    def with_only(self, readouts: int) -> "Run":
        """This run, cut short after its first `readouts` readouts."""
        return self._replace(unrolls=self.unrolls - self.readouts + readouts, readouts=readouts)

    @classmethod
    def of(cls, unrolls: "int | Run", every_unroll: bool = False) -> "Run":
        """The run with this many unrolls, read at the last one or at every one. A `Run` is returned unchanged."""
        return unrolls if isinstance(unrolls, Run) else cls(unrolls, unrolls if every_unroll else 1)


class Loop(BaseModel):
    """How often the looped blocks are applied."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Literal["fixed", "dynamic", "aligned", "halting"] = Field(
        "fixed", description="A set count, one drawn for each step, the difficulty plus a margin, or the model's own."
    )
    unrolls: int = Field(1, ge=1, le=4096, description="The count of a fixed loop.")
    min_unrolls: int = Field(2, ge=1, le=4096, description="The fewest unrolls that a uniform dynamic loop draws.")
    max_unrolls: int = Field(
        8, ge=1, le=4096, description="The most unrolls that a dynamic or a halting loop trains with."
    )
    margin: int = Field(0, ge=0, le=4096, description="The unrolls of an aligned loop beyond the difficulty.")
    distribution: Literal["uniform", "poisson"] = Field(
        "uniform", description="The distribution of a dynamic loop's count."
    )
    mean_unrolls: float = Field(4, gt=1, le=4096, description="The mean of a Poisson count, before the cap.")
    backprop: int | None = Field(None, ge=1, le=4096, description="Only this many last unrolls get gradients.")
    grow: float = Field(0, ge=0, le=1, description="The share of each stage over which the count rises.")
    rule: Rule = Field("ponder", description="How a halting loop learns to stop.")
    scored_cap: int | None = Field(
        None, ge=1, le=100_000, description="The most unrolls that a halting loop runs when it is scored."
    )
    penalty: float | None = Field(None, ge=0, le=1e6, description="The weight of the rule's own term in the loss.")
    prior: float = Field(0.2, gt=0, lt=1, description="The chance of halting at each unroll in PonderNet's prior.")
    threshold: float | None = Field(None, gt=0, lt=1, description="What the rule's sum or chance must pass to halt.")
    gate_bias: float | None = Field(None, ge=-100, le=100, description="The initial bias of the halting gate.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        least = "mean_unrolls" if self.distribution == "poisson" else "min_unrolls"
        if self.kind == "dynamic" and getattr(self, least) > self.max_unrolls:
            raise ValueError(f"{least} ({getattr(self, least):g}) is above max_unrolls ({self.max_unrolls})")
        if self.halts and self.max_unrolls == 1:
            raise ValueError("a halting loop needs max_unrolls of at least 2")
        if self.may_end_early and self.backprop:
            raise ValueError("backprop does not go with the rule act, which cannot tell which unrolls will be the last")
        return self

    @property
    def halts(self) -> bool:
        return self.kind == "halting"

    @property
    def may_end_early(self) -> bool:
        """Whether a training pass can stop before its unroll count, once no later unroll would affect the loss."""
        return self.halts and self.rule == "act"

    @property
    def first_gate_bias(self) -> float | None:
        """The initial bias of the halting gate, or None if the loop has no gate."""
        return self.by_rule("gate_bias") if self.halts else None

    def by_rule(self, name: Literal["penalty", "threshold", "gate_bias"]) -> float:
        """The value of a halting setting. If it is unset, the default comes from the source of the loop's rule."""
        value: float | None = getattr(self, name)
        return _DEFAULTS_BY_RULE[name][self.rule] if value is None else value

    def counts(self, difficulty: int) -> range:
        """The unroll counts that a training step may have, after the ramp that `grow` sets."""
        if self.kind == "dynamic":
            return range(self.min_unrolls if self.distribution == "uniform" else 1, self.max_unrolls + 1)
        count = {"fixed": self.unrolls, "aligned": difficulty + self.margin, "halting": self.max_unrolls}[self.kind]
        return range(count, count + 1)

    def count(self, difficulty: int, progress: float, seed: int) -> int:
        """The unroll count of one training step.

        `progress` is the fraction of the stage that is done. `seed` is a large random number, drawn for this step.
        """
        counts = self.counts(difficulty)
        count = counts[seed % len(counts)]
        if self.kind == "dynamic" and self.distribution == "poisson":
            count = self._poisson_count(random.Random(seed))
        if progress >= self.grow:
            return count
        start = min(count, self.backprop or 1)
        return start + int((count - start) * progress / self.grow)

    def scored(self, difficulty: int) -> int:
        """The unroll count in scoring. For a halting loop it is the cap."""
        return (self.halts and self.scored_cap) or self.counts(difficulty)[-1]

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect on this loop, each with the reason."""
        idle = {
            name: f"it belongs to a loop of kind {' or '.join(kinds)}, and this one is {self.kind}"
            for name, kinds in _KINDS_BY_SETTING.items()
            if self.kind not in kinds
        }
        unused_setting = "mean_unrolls" if self.distribution == "uniform" else "min_unrolls"
        idle.setdefault(unused_setting, f"the distribution is {self.distribution}")
        if self.rule != "ponder":
            idle.setdefault("prior", "it belongs to the rule ponder")
        return idle

    def _poisson_count(self, generator: random.Random) -> int:
        """Draws 1 + Poisson(rate), capped at `max_unrolls`. The rate is log-normal with mean `mean_unrolls` - 1."""
        rate = generator.lognormvariate(math.log(self.mean_unrolls - 1) - _LOG_RATE_STD**2 / 2, _LOG_RATE_STD)
        count = 1
        time = generator.expovariate(rate)
        while time < 1 and count < self.max_unrolls:
            count += 1
            time += generator.expovariate(rate)
        return count
