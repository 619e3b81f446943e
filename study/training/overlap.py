"""Finds out which problems a finished trial trained on, by going through its training data again."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from search_spaces.spec.slices import Slice
from search_spaces.spec.splits import Splits
from study.training.interface import Assignment
from study.training.scoring.eval_batches import eval_batches
from study.training.steps.stream import Request, Stream, numbers_of
from study.training.timeline import Timeline
from tasks.draws import key

_MOST_STEPS = 50_000
_MOST_EXAMPLES = 4_000_000
_EXAMPLES_AT_ONCE = 16_384


class Overlap(NamedTuple):
    """How many of some test examples a trial has trained on."""

    shared: int
    examples: int
    at_least: bool
    """Whether `shared` is a lower bound, as only the start of a long training run was checked."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.shared:,} of the {self.examples:,} test examples"


def overlap(trained: Splits, seed: int, steps: int, part: Slice, scored: Splits) -> Overlap:
    """Counts the examples of a test slice that occurred in a trial's first `steps` steps.

    `trained` and `seed` are the trial's. `scored` has the slice's splits, which may belong to another trial.
    """
    if not part.task.has_identity:
        return Overlap(0, 0, at_least=False)
    held_out = [each for each in eval_batches(part, scored, "test") if not each.trained_on]
    if not held_out:
        return Overlap(0, 0, at_least=False)
    test_fingerprints = torch.cat([scored.fingerprints(part.task, each.problems) for each in held_out])
    most_steps = min(_MOST_STEPS, max(1, _MOST_EXAMPLES // trained.config.train.batch_size))
    stream = Stream(trained, seed, torch.device("cpu"))
    by_stage_and_levels: dict[tuple[int, range], list[Request]] = defaultdict(list)
    for request in _requests(stream, min(steps, most_steps)):
        by_stage_and_levels[request.stage, request.levels].append(request)

    seen = torch.zeros_like(test_fingerprints, dtype=torch.bool)  # [test examples]
    for (stage, levels), requests in by_stage_and_levels.items():
        for numbers in numbers_of(requests).split(_EXAMPLES_AT_ONCE):
            problems = stream.problems(stage, numbers, levels)
            seen |= torch.isin(test_fingerprints, scored.fingerprints(stream.tasks[stage], problems))
    return Overlap(int(seen.sum()), len(seen), at_least=steps > most_steps)


def _requests(stream: Stream, steps: int) -> Iterator[Request]:
    """Yields the requests for examples that a trial's first steps made.

    The budget is spent as the trainer spends it, except that a halting loop is assumed to run to its cap.
    """
    config = stream.config
    timeline = Timeline(config, Assignment({}, stream.seed, stream.splits.evaluation))
    flops = cache(config.run_flops)
    update_flops = cache(config.update_flops)
    spent = 0
    stage = 0
    stage_start = 0
    for step in range(steps):
        if timeline.stage_at(spent) != stage:
            stage = timeline.stage_at(spent)
            stage_start = step
        progress = timeline.stage_progress(stage, spent)
        requests = stream.requests(stage, stage_start, step, progress)
        yield from requests
        if config.budget.steps:
            spent += 1
        else:
            unrolls = stream.unrolls(requests[0].levels, step, progress)
            step_seed = key(stream.seed, "network", step)
            spent += sum(flops(loop_pass.run, stage) for loop_pass in config.passes(unrolls, step_seed))
            spent += update_flops(stage)
