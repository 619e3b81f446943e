"""How many trials share a GPU when the user does not say.

A small trial cannot keep a card busy, as launching its kernels takes longer than running them. The limits are
cautious, since a share of a GPU is no memory limit: they suit a card of 16 GB.
"""

from collections.abc import Iterable

from search_spaces.survey import Survey

_MOST = 8
_FLOPS_THAT_FILL = 2e12  # of a step
_BYTES_TO_SHARE, _BYTES_OF_A_PROCESS = 12e9, 1e9
_BYTES_A_PARAMETER = 24  # the weight, its gradient, two moments, a sound copy and a half-precision one
_FLOPS_A_BYTE = 50  # of a step, for each byte of activations that it keeps, at a width of 64 or more


def trials_per_gpu(surveys: Iterable[Survey]) -> int:
    """For the study's largest configuration."""
    configs = [config for found in surveys for config in found.configs]
    flops = max(config.step_flops(config.model.most_unrolls(config.layout)) for config in configs)
    weights = _BYTES_A_PARAMETER * max(config.parameters for config in configs)
    memory = _BYTES_OF_A_PROCESS + weights + flops / _FLOPS_A_BYTE
    return max(1, int(min(_MOST, _FLOPS_THAT_FILL / max(1, flops), _BYTES_TO_SHARE / memory)))


def gpu_share(wanted: int, cpus: float, gpus: float, cpus_per_trial: float) -> float:
    """A trial's share on a node of this size. Each trial needs its CPUs, and no card should be left idle."""
    return int(10_000 / max(1, min(wanted, int(cpus / cpus_per_trial / gpus)))) / 10_000  # Ray counts in these
