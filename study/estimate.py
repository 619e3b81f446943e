"""`--dry-run --estimate`: how long a study will take on this machine, from a few timed steps."""

import random
import time
from collections.abc import Mapping
from statistics import fmean, median

import torch

from search_spaces.schema import Asha, Space, Stage
from search_spaces.survey import Survey
from search_spaces.trial import TrialConfig
from study.training import device
from study.training.report import Assignment
from study.training.trainer import Trainer
from study.tuning.asha import Rungs
from study.tuning.cluster import Request, local_workers

_CONFIGS_TIMED = 12  # in all, though each arm gets one
_WARM_STEPS, _STEPS, _ROUNDS = 2, 3, 3
_START_AND_END_SECONDS = 25


def _trial_seconds(config: TrialConfig, space: Space, on: torch.device) -> tuple[float, float]:
    """Those of training with its validations, and those that a confirm trial's tests add."""
    stages = [Stage(task=stage.task, share=stage.share, freeze=stage.freeze) for stage in config.stages]  # no donor yet
    trainer = Trainer(Assignment(config.model_copy(update={"stages": stages}).model_dump(), 0, space.eval), on)

    def clock() -> float:
        if on.type == "cuda":
            torch.cuda.synchronize(on)
        return time.perf_counter()

    def pace(steps: int) -> float:
        started, flops = clock(), trainer.flops
        for _ in range(steps):
            trainer.train_step()
        return (clock() - started) / (trainer.flops - flops)

    pace(_WARM_STEPS)
    training, started = config.flops * median(pace(_STEPS) for _ in range(_ROUNDS)), clock()
    trainer.validate()
    validated = clock()
    trainer.tester.scores(0, 1, 1, 1, ended=False)
    tested = clock()
    trainer.tester.scores(0, 1, 1, 1, ended=True)
    times = space.eval.times
    return training + times * (validated - started), (times - 1) * (tested - validated) + clock() - tested


def searched_share(asha: Asha | None, trials: int) -> float:
    """The mean share of the budget that a search trial gets, if trials keep their order from rung to rung."""
    if asha is None or not trials:
        return 1.0
    generator, spent = random.Random(0), []
    for _ in range(1 + 2000 // trials):
        rungs = Rungs(asha)
        for cost in (generator.random() for _ in range(min(trials, 2000))):
            spent.append(next((float(at) for n, at in enumerate(asha.rungs()) if not rungs.add(n, cost)), 1.0))
    return asha.spare + (1 - asha.spare) * fmean(spent)


def estimate(
    space: Space, surveys: Mapping[str, Survey], searches: Mapping[str, int], request: Request
) -> tuple[float, int]:
    """The seconds of the whole study from its start, and the workers that they assume."""
    on = device.prepare(max(1, int(request.cpus or 1)), gpu=request.gpus != 0)
    workers, total, longest = local_workers(request, surveys.values()), 0.0, 0.0
    for name, found in surveys.items():
        count = min(len(found.configs), max(1, _CONFIGS_TIMED // len(surveys)))
        timed = [_trial_seconds(config, space, on) for config in random.Random(0).sample(found.configs, count)]
        training, testing = map(fmean, zip(*timed, strict=True))
        total += training * searches[name] * searched_share(space.asha, searches[name])
        total += (training + testing) * space.confirm.seeds
        longest = max(longest, training + testing)
    return _START_AND_END_SECONDS + max(longest, total / workers), workers
