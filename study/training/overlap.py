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
    shared: int
    examples: int
    at_least: bool
    """Whether only the start of a long training was gone through."""

    def __str__(self) -> str:
        return f"{'at least ' if self.at_least else ''}{self.shared:,} of the {self.examples:,} test examples"


def overlap(trained: Splits, seed: int, steps: int, part: Slice, scored: Splits) -> Overlap:
    """How many examples of a test slice were among those of a trial's first steps. The slice may be another trial's."""
    if not part.task.has_identity:
        return Overlap(0, 0, at_least=False)
    held_out = [each for each in eval_batches(part, scored, "test") if not each.trained_on]
    if not held_out:
        return Overlap(0, 0, at_least=False)
    wanted = torch.cat([scored.fingerprints(part.task, each.problems) for each in held_out])
    most = min(_MOST_STEPS, max(1, _MOST_EXAMPLES // trained.config.train.batch_size))
    stream = Stream(trained, seed, torch.device("cpu"))
    alike: dict[tuple[int, range], list[Request]] = defaultdict(list)
    for request in _requests(stream, min(steps, most)):
        alike[request.stage, request.levels].append(request)

    met = torch.zeros_like(wanted, dtype=torch.bool)
    for (stage, levels), own in alike.items():
        for some in numbers_of(own).split(_EXAMPLES_AT_ONCE):
            met |= torch.isin(wanted, scored.fingerprints(stream.tasks[stage], stream.problems(stage, some, levels)))
    return Overlap(int(met.sum()), len(wanted), at_least=steps > most)


def _requests(stream: Stream, steps: int) -> Iterator[Request]:
    """It follows the budget as the trainer does, but takes a halting loop to run to its cap."""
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
            spent += sum(flops(each.run, stage) for each in config.passes(unrolls, key(stream.seed, "network", step)))
            spent += update_flops(stage)
