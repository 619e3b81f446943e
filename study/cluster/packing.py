"""How many trials a node holds, and how many share a GPU.

Processes take turns on a GPU, so sharing one helps only trials that leave it waiting for the host. And Ray's fraction
of a GPU does not limit memory. So utilization and memory are both measured on the GPU itself, for the study's heaviest
configurations.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.cluster.private_ray import usable_cpus
from study.cluster.request import Request, local_gpus
from study.training.gpu_need import GpuNeed, measure_need
from study.training.interface import Assignment
from tasks.reading.files import Files

_MOST_TRIALS_PER_GPU = 8
_MEMORY_MARGIN = 1.25  # for the test slices, and for configurations that were not measured


class Size(NamedTuple):
    """The resources of a node. GPUs that cannot be used do not count."""

    cpus: float
    gpus: float

    def slots(self, cpus: float, gpus: float) -> int:
        """How many trials the node holds, if each gets these resources. A fraction never spans two GPUs."""
        slots = int(self.cpus / cpus + 1e-6)
        if not gpus:
            return slots
        if gpus < 1:
            return min(slots, int(self.gpus) * int(1 / gpus + 1e-6))
        return min(slots, int(self.gpus // gpus))


def heaviest_trials(valid: ValidSpace) -> list[Assignment]:
    """Assignments for the configuration with the costliest step, and for the one with the most parameters."""
    configs = [config for arm in valid.configs_by_arm.values() for config in arm.configs]
    heaviest = [max(configs, key=TrialConfig.costliest_step), max(configs, key=lambda config: config.parameters)]
    distinct = {config.id: config for config in heaviest}.values()
    return [Assignment(config.without_donors().model_dump(), 0, valid.space.eval) for config in distinct]


def measure_needs(assignments: Sequence[Assignment], files: Files) -> list[GpuNeed]:
    return [measure_need(assignment, files) for assignment in assignments]


def trials_per_gpu(needs: Sequence[GpuNeed]) -> int:
    """How many trials should share a GPU: enough to keep it 90% busy, as far as they fit in its memory."""
    limits = [_MOST_TRIALS_PER_GPU]
    for need in needs:
        limits.append(math.ceil(0.9 / max(need.busy, 0.01)))
        limits.append(int(need.gpu_bytes / (_MEMORY_MARGIN * need.trial_bytes)))
    return max(1, min(limits))


def gpus_per_trial(request: Request, nodes: Sequence[Size], measure: Callable[[], list[GpuNeed]], trials: int) -> float:
    """The GPUs that a trial asks Ray for, in a study with this many `trials` left.

    `measure` is slow, so it is called only if the user has not set --gpus-per-trial.
    """
    cpus = request.cpus or 1
    gpu_nodes = [node for node in nodes if node.slots(cpus, 1)]
    if request.gpus == 0 or not gpu_nodes:
        return request.gpus or 0
    least = request.gpus or _gpu_fraction(trials_per_gpu(measure()))

    def slots(share: float) -> int:
        return sum(node.slots(cpus, share) for node in gpu_nodes)

    # Ray fills one GPU with fractions before it uses the next. So a trial gets the largest share that leaves room for
    # all the trials that run at once, which spreads them over the GPUs.
    at_once = min(trials, request.max_concurrent or trials, slots(least))
    larger = (_gpu_fraction(count) for count in range(1, math.ceil(1 / least)))
    return next((share for share in larger if slots(share) >= at_once), least)


def _gpu_fraction(count: int) -> float:
    """The largest share of a GPU that `count` trials can each have."""
    return int(10_000 / count) / 10_000  # Ray counts in ten-thousandths


def local_workers(request: Request, valid: ValidSpace, trials: int) -> int:
    """How many trials would run at once on this machine, or on a cluster for which --max-concurrent is given."""
    if request.address and request.max_concurrent:
        return request.max_concurrent
    node = Size(usable_cpus(), local_gpus(request))
    gpus = gpus_per_trial(request, [node], lambda: measure_needs(heaviest_trials(valid), valid.files), trials)
    slots = max(1, node.slots(request.cpus or 1, gpus))
    return min(slots, request.max_concurrent or slots)
