"""How many trials share a GPU when the user does not say.

Processes take turns on a card, so sharing it helps only trials that leave it waiting for the host. A share of a GPU
is no limit on memory. So both are measured, on the card itself, for the study's heaviest configurations.
"""

import math
from collections.abc import Sequence

from search_spaces.spec.files import Files
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.training import device
from study.training.gpu_need import GpuNeed, measure_need
from study.training.interface import Assignment

_MOST_TRIALS = 8
_MEMORY_MARGIN = 1.25  # for the test slices, and for configurations that were not measured


def heaviest_trials(valid: ValidSpace) -> list[Assignment]:
    """The configuration with the largest step, and the one with the most parameters."""
    configs = [config for arm in valid.configs_by_arm.values() for config in arm.configs]
    heaviest = [max(configs, key=TrialConfig.costliest_step), max(configs, key=lambda config: config.parameters)]
    distinct = {config.id: config for config in heaviest}.values()
    return [Assignment(config.without_donors().model_dump(), 0, valid.space.eval) for config in distinct]


def measure_needs(assignments: Sequence[Assignment], files: Files) -> list[GpuNeed]:
    """None where torch cannot use the card, as trials then train on the CPU."""
    return [] if device.why_no_gpu() else [measure_need(assignment, files) for assignment in assignments]


def trials_per_gpu(needs: Sequence[GpuNeed]) -> int:
    """Enough to keep the card busy, if they fit."""
    limits = [_MOST_TRIALS]
    for need in needs:
        limits.append(math.ceil(0.9 / max(need.busy, 0.01)))
        limits.append(int(need.card_bytes / (_MEMORY_MARGIN * need.trial_bytes)))
    return max(1, min(limits))


def gpu_share(wanted: int, cpus: float, gpus: float, cpus_per_trial: float) -> float:
    """A trial's share on a node of this size. Each trial needs its CPUs, and no card should be left idle."""
    on_a_card = max(1, min(wanted, int(cpus / cpus_per_trial / gpus)))
    return int(10_000 / on_a_card) / 10_000  # Ray counts in ten-thousandths
