"""What metrics are called, and the measures that every task has. Nothing here imports torch.

A metric is a measure on some examples: `SPLIT/MEASURE` or `SPLIT/SLICE/MEASURE`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from search_spaces.spec.schema import Mode
from tasks.measures import ACCURACY as ACCURACY
from tasks.measures import LOSS as LOSS
from tasks.measures import SUCCESS_RATE, Measure

_AMOUNT = Measure("lower", (0, math.inf))
_COST_OF_A_RUN = replace(_AMOUNT, sampled=False)
_CHANGE_IN_ACCURACY = Measure("higher", (-1, 1))

REPEAT_RATE = "repeat_rate"
UNROLLS = "unrolls"
CAP_REACHED = "cap_reached"
INFERENCE_FLOPS = "inference_flops"
STATE_NORM = "state_norm"
STATE_CHANGE = "state_change"
STEPS_TO_THRESHOLD = "steps_to_threshold"
FLOPS_TO_THRESHOLD = "flops_to_threshold"
THRESHOLD_REACHED = "threshold_reached"
DONOR_STEPS = "donor_steps"
DONOR_FLOPS = "donor_flops"
TASK_ACCURACY = "task_accuracy"
GENERALIZATION_ACCURACY = "generalization_accuracy"
FORWARD_TRANSFER = "forward_transfer"
TRANSFER_LOG_RATIO = "transfer_log_ratio"
PERFORMANCE_MAINTENANCE = "performance_maintenance"
ACROSS_STAGES = (FORWARD_TRANSFER, TRANSFER_LOG_RATIO, PERFORMANCE_MAINTENANCE)
PROBE_KINDS = ("linear", "nonlinear")
_PROBE = "probe"
_AT_UNROLLS = "unrolls_"

_KNOWN_BY_ENDING: Mapping[str, Measure] = {
    LOSS: _AMOUNT,
    ACCURACY: SUCCESS_RATE,
    REPEAT_RATE: Measure("lower", (0, 1)),
    STEPS_TO_THRESHOLD: _AMOUNT,
    FLOPS_TO_THRESHOLD: _AMOUNT,
    THRESHOLD_REACHED: replace(SUCCESS_RATE, sampled=False),
    TASK_ACCURACY: SUCCESS_RATE,
    GENERALIZATION_ACCURACY: SUCCESS_RATE,
    FORWARD_TRANSFER: _CHANGE_IN_ACCURACY,
    PERFORMANCE_MAINTENANCE: _CHANGE_IN_ACCURACY,
}
BUILT_IN: Mapping[str, Measure] = {
    **_KNOWN_BY_ENDING,
    TRANSFER_LOG_RATIO: Measure("higher"),
    DONOR_STEPS: _COST_OF_A_RUN,
    DONOR_FLOPS: _COST_OF_A_RUN,
    UNROLLS: _AMOUNT,
    CAP_REACHED: Measure("lower", (0, 1)),
    INFERENCE_FLOPS: _AMOUNT,
    STATE_NORM: _AMOUNT,
    STATE_CHANGE: _AMOUNT,
}


def metric_name(split: str, measure: str, *slice_parts: str) -> str:
    """The name `SPLIT/SLICE/MEASURE`. Dots join the parts of the slice's name, and empty parts are left out."""
    slice_name = re.sub(r"[^\w.-]", "_", ".".join(filter(None, slice_parts)), flags=re.ASCII)
    return "/".join(filter(None, [split, slice_name, measure]))


def on_test(measure: str, *slice_parts: str) -> str:
    """The name of a metric on the test split."""
    return metric_name("test", measure, *slice_parts)


def measure_name(metric: str) -> str:
    """The last part of a metric's name, such as `accuracy` for `test/hops_8/accuracy`."""
    return metric.rpartition("/")[2]


def probe_metric(feature: str, layer: int, kind: str, untrained: bool = False) -> str:
    return on_test(ACCURACY, _PROBE, feature, f"layer_{layer}", kind, "untrained" if untrained else "")


def unroll_name(count: int) -> str:
    return f"{_AT_UNROLLS}{count}"


def erasure_metric(direction: str) -> str:
    return on_test(ACCURACY, f"erased_{direction}")


def stage_metric(measure: str, stage: int, after: int) -> str:
    """The name of a measure on the task of `stage`, scored at the end of the stage `after`."""
    return on_test(measure, f"stage_{stage}", f"after_{after}")


TRAINING_LOSS = metric_name("train", LOSS)
VALIDATION_LOSS = metric_name("val", LOSS)


def _guessed(name: str) -> Measure:
    """The direction and bounds of a measure that nothing declares, guessed from the end of its name."""
    by_ending = {**_KNOWN_BY_ENDING, "_to_threshold": _AMOUNT}
    return next((measure for ending, measure in by_ending.items() if name.endswith(ending)), Measure("higher"))


@dataclass(frozen=True)
class Metric:
    """A metric's name, with the direction and the bounds of its measure."""

    name: str
    measure: Measure
    declared: bool
    """False if the direction is only a guess."""

    @classmethod
    def of(cls, name: str, task_measures: Mapping[str, Measure], mode: Mode | None = None) -> Self:
        """Looks the measure up among the task's and the built-in ones. `mode` overrides its direction."""
        own = measure_name(name)
        declared = task_measures.get(own) or BUILT_IN.get(own)
        measure = declared or _guessed(own)
        if mode:
            measure = replace(measure, better="lower" if mode == "min" else "higher")
        return cls(name, measure, declared=bool(declared or mode))

    def cost(self, value: float) -> float:
        """The value with the sign that makes lower better."""
        return self.measure.cost(value)

    def guess_notice(self, mode_key: str) -> str:
        """What to tell the user if the direction is a guess."""
        return (
            f"Nothing declares which way {self.name} is better, so {self.measure.better} counts as better. "
            f"Set {mode_key} to min or max, or declare {measure_name(self.name)} in the task's measures()."
        )
