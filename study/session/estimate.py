"""`--dry-run --estimate`: how long a study will take on this machine, from a few timed steps."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median
from typing import NamedTuple

import psutil
import torch

from search_spaces.spec.schema import Asha
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import size
from study.cluster.packing import local_workers
from study.cluster.request import Request
from study.record.entries import Study
from study.record.errors import summarize
from study.search.asha import Rungs
from study.training import device
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.errors import BadInput

_CONFIGS_TIMED = 24  # over all arms, though each arm gets at least one
_BYTES_PER_PARAMETER = 20  # the weights, a copy, the gradients and the optimizer's two moments
_BYTES_PER_UNCHANGED_PARAMETER = 4
_WARMUP_STEPS = 6  # these trace the model or record its CUDA graphs, and so are slower
_SECONDS_TIMED = 0.1
_SIMULATED_TRIALS = 2000
_START_AND_END_SECONDS = 25
_OVERHEAD_SECONDS_PER_TRIAL = 0.1  # for Tune, Optuna, the ledger and MLflow, on cores that the workers would use

Counts = Mapping[str, tuple[int, int]]
"""The number of search trials and of confirm trials to train, by arm."""


class _TrialSeconds(NamedTuple):
    """How long the parts of one trial take."""

    start: float
    """Building the trainer, and the warm-up steps."""
    training: float
    """The other steps, the validations and the checkpoints."""
    testing: float
    """Scoring on the test split, which only a confirm trial does."""


def _check_fits_in_memory(config: TrialConfig, on: torch.device) -> None:
    """Raises MemoryError if the trial is too large. The system would rather kill this process than do so."""
    unchanged = config.parameters_in(config.unchanged_parts)
    needed = _BYTES_PER_PARAMETER * (config.parameters - unchanged) + _BYTES_PER_UNCHANGED_PARAMETER * unchanged
    free = torch.cuda.mem_get_info(on)[0] if on.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(f"{config.parameters:,} parameters need {size(needed)}, and {size(free)} are free")


def _trial_seconds(config: TrialConfig, valid: ValidSpace, on: torch.device) -> _TrialSeconds:
    """Times a few steps, a validation, a checkpoint and a test, and extrapolates them to the whole trial."""
    _check_fits_in_memory(config, on)

    def clock() -> float:
        if on.type == "cuda":
            torch.cuda.synchronize(on)
        return time.perf_counter()

    def seconds(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    started = clock()
    trainer = Trainer(Assignment(config.without_donors().model_dump(), 0, valid.space.eval), on, valid.files)
    trainer.train_steps(min(_WARMUP_STEPS, config.steps))
    start = clock() - started

    warmup_flops = trainer.state.flops
    timed_seconds = 0.0
    while config.budget.trains and timed_seconds < _SECONDS_TIMED:
        timed_seconds += seconds(lambda: trainer.train_steps(trainer.state.step))  # doubles the steps taken
    timed_flops = trainer.state.flops - warmup_flops
    steps = timed_seconds * max(0, config.flops - warmup_flops) / max(1, timed_flops)

    evaluations = valid.space.eval.times if config.budget.trains else 1
    rungs = len(valid.space.asha.rungs()) if valid.space.asha else 0
    # The first validation and the first test are not timed: they make the examples, which a worker then caches.
    trainer.validate()
    checkpoints = (1 + rungs) * seconds(trainer.checkpoint().to_bytes)
    trainer.test(ended=True)
    testing = (evaluations - 1) * seconds(lambda: trainer.test(ended=False)) + seconds(lambda: trainer.test(ended=True))
    validations = evaluations * seconds(trainer.validate)
    return _TrialSeconds(start, steps + validations + checkpoints, testing)


def contention_slowdown(workers: int) -> float:
    """How many times longer work takes when `workers` cores are busy. Two logical cores may share a physical one."""
    square = torch.randn(256, 256)

    def work(_: int) -> None:
        for _ in range(150):
            square @ square

    def seconds(threads: int) -> float:
        started = time.perf_counter()
        list(pool.map(work, range(threads)))
        return time.perf_counter() - started

    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as pool:
        return max(1.0, median(seconds(workers) / seconds(1) for _ in range(5)))


def searched_share(asha: Asha | None, trials: int) -> float:
    """The mean share of the budget that a search trial gets, if trials keep their order from rung to rung."""
    if asha is None or not trials:
        return 1.0
    generator = random.Random(0)
    rung_shares = asha.rungs()
    spent = []
    for _ in range(1 + _SIMULATED_TRIALS // trials):
        rungs = Rungs(asha)
        for _ in range(min(trials, _SIMULATED_TRIALS)):
            cost = generator.random()
            # The generator is lazy, so a trial is added to no rung beyond the one that stops it.
            stops = (float(share) for rung, share in enumerate(rung_shares) if not rungs.add(rung, cost))
            spent.append(next(stops, 1.0))
    return asha.spare + (1 - asha.spare) * fmean(spent)


def estimate(valid: ValidSpace, study: Study, plans: Sequence[Counts], request: Request) -> tuple[list[float], int]:
    """The seconds that each of the `plans` would take, and the number of workers that this assumes."""
    on = device.prepare(max(1, int(request.cpus or 1)), gpu=request.gpus != 0)
    space = study.space
    most_trials = max(sum(searches + confirms for searches, confirms in counts.values()) for counts in plans)
    workers = local_workers(request, valid, most_trials)
    slowdown = 1.0 if request.address or on.type == "cuda" else contention_slowdown(workers)
    arms = [name for name in valid.configs_by_arm if any(sum(counts[name]) for counts in plans)]
    if arms:  # a warm-up, as a process's first trial also loads the kernel and the examples
        _arm_seconds(arms[0], valid, on, count=1)
    timed = {name: _arm_seconds(name, valid, on, max(1, _CONFIGS_TIMED // len(arms))) for name in arms}
    share = searched_share(space.asha, space.search.trials_per_arm)

    def seconds(counts: Counts) -> float:
        total = 0.0
        longest = 0.0
        for name, (start, training, testing) in timed.items():
            searches, confirms = counts[name]
            total += (searches + confirms) * (start + _OVERHEAD_SECONDS_PER_TRIAL)
            total += searches * share * training + confirms * (training + testing)
            if searches + confirms:
                longest = max(longest, start + training + testing)
        return _START_AND_END_SECONDS + max(longest, slowdown * total / workers)

    return list(map(seconds, plans)), workers


def _arm_seconds(name: str, valid: ValidSpace, on: torch.device, count: int) -> _TrialSeconds:
    """The mean times of up to `count` of the arm's configurations, drawn at random."""
    configs = valid.configs_by_arm[name].configs
    sample = random.Random(name).sample(configs, min(count, len(configs)))
    try:
        timed = [_trial_seconds(config, valid, on) for config in sample]
    except (MemoryError, RuntimeError) as error:  # the latter is how torch says that memory has run out
        raise BadInput(f"--estimate cannot train {name} on this machine. {summarize(error)}") from None
    return _TrialSeconds(*map(fmean, zip(*timed, strict=True)))
