"""`--dry-run --estimate`: how long a study will take on this machine, from a few timed steps."""

import random
import time
from collections.abc import Callable, Mapping
from statistics import fmean, median

import psutil
import torch

from search_spaces.errors import BadInput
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

_CONFIGS_TIMED = 12  # in all, though each arm gets one
_BYTES_A_PARAMETER = 20  # the weights, a copy, the gradients and two numbers of the optimizer
_STEPS = 4
_ROUNDS = 3
_SIMULATED_TRIALS = 2000
_START_AND_END_SECONDS = 25


def _check_fits_in_memory(config: TrialConfig, on: torch.device) -> None:
    """The system would sooner kill this process than refuse it the memory."""
    needed = _BYTES_A_PARAMETER * config.parameters
    free = torch.cuda.mem_get_info(on)[0] if on.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(f"{config.parameters:,} parameters need {size(needed)}, and {size(free)} are free")


def _trial_seconds(config: TrialConfig, valid: ValidSpace, on: torch.device) -> tuple[float, float]:
    """Those of training with its validations, and those that a confirm trial's tests add."""
    _check_fits_in_memory(config, on)
    trainer = Trainer(Assignment(config.without_donors().model_dump(), 0, valid.space.eval), on, valid.files)

    def clock() -> float:
        if on.type == "cuda":
            torch.cuda.synchronize(on)
        return time.perf_counter()

    def seconds(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    def seconds_a_flop() -> float:
        flops = trainer.state.flops
        taken = seconds(lambda: trainer.train_steps(_STEPS))
        return taken / (trainer.state.flops - flops)

    seconds_a_flop()  # the first steps also make batches, and trace the model
    training = config.flops * median(seconds_a_flop() for _ in range(_ROUNDS))
    times = valid.space.eval.times
    validation = times * seconds(trainer.validate)
    testing = (times - 1) * seconds(lambda: trainer.test(ended=False)) + seconds(lambda: trainer.test(ended=True))
    return training + validation, testing


def searched_share(asha: Asha | None, trials: int) -> float:
    """The mean share of the budget that a search trial gets, if trials keep their order from rung to rung."""
    if asha is None or not trials:
        return 1.0
    generator = random.Random(0)
    shares = asha.rungs()
    spent = []
    for _ in range(1 + _SIMULATED_TRIALS // trials):
        rungs = Rungs(asha)
        for _ in range(min(trials, _SIMULATED_TRIALS)):
            cost = generator.random()
            stops = (float(share) for rung, share in enumerate(shares) if not rungs.add(rung, cost))
            spent.append(next(stops, 1.0))
    return asha.spare + (1 - asha.spare) * fmean(spent)


def estimate(
    valid: ValidSpace, study: Study, left: Mapping[str, tuple[int, int]], request: Request
) -> tuple[float, int]:
    """The seconds for the search and confirm trials that are `left` in each arm, and the workers that they assume."""
    on = device.prepare(max(1, int(request.cpus or 1)), gpu=request.gpus != 0)
    space = study.space
    workers = local_workers(request, valid, sum(map(sum, left.values())))
    total = 0.0
    longest = 0.0
    for name, found in valid.configs_by_arm.items():
        searches, confirms = left[name]
        if not searches + confirms:
            continue
        count = min(len(found.configs), max(1, _CONFIGS_TIMED // len(valid.configs_by_arm)))
        try:
            timed = [_trial_seconds(config, valid, on) for config in random.Random(0).sample(found.configs, count)]
        except (MemoryError, RuntimeError) as error:  # the latter is how torch says that memory has run out
            raise BadInput(f"--estimate cannot train {name} on this machine. {summarize(error)}") from None
        training, testing = map(fmean, zip(*timed, strict=True))
        total += training * searches * searched_share(space.asha, -(-searches // space.search.repeats))
        total += (training + testing) * confirms
        longest = max(longest, training + testing)
    return _START_AND_END_SECONDS + max(longest, total / workers), workers
