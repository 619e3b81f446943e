"""Scores a model, and the shortcuts, on the examples of a split."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from models.backend import Backend
from models.loop import Run
from models.settings import BlockSettings
from search_spaces.spec.metrics import ACCURACY, CAP_REACHED, INFERENCE_FLOPS, LOSS, REPEAT_RATE, Metric
from search_spaces.spec.model_kinds import MODELS
from search_spaces.spec.slices import BEST_UNROLLS, Slice, loss_places, within_samples
from search_spaces.spec.splits import Splits
from study.training.checkpoint import TrialState
from study.training.interface import Score
from study.training.scoring.by_example import pack
from study.training.scoring.decoding import answer, sample
from study.training.scoring.eval_batches import EvalBatch, eval_batches
from study.training.scoring.settling import settling
from study.training.scoring.shortcuts import Shortcut, best_shortcuts
from study.training.scoring.stopping import Stopping
from tasks.answers import Answers, Ratio, Scored, of_each_example
from tasks.batch import IGNORE, Batch
from tasks.draws import Draws, Split, key

_MOST_CACHED_TOKENS = 2**20  # examples beyond this are made again for each evaluation

Scores = dict[str, Score]


def score_of(values: Tensor) -> Score:
    """The mean and the standard deviation of one value for each example."""
    return Score(float(values.double().mean()), len(values), float(values.double().std(correction=0)))


def over_samples(right: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """Each example's measures over several sampled answers.

    `right` is [examples, samples], and `tokens` is [examples, samples, answers]. The repeat rate is the share of an
    example's wrong answers, after the first, that repeat an earlier one.
    """
    wrong = right < 1
    same = (tokens[:, :, None] == tokens[:, None]).all(-1)  # [examples, samples, samples]
    repeated = same.tril(-1).any(-1) & wrong
    return {
        ACCURACY: right.mean(1),
        within_samples(right.shape[1]): right.amax(1),
        REPEAT_RATE: repeated.sum(1) / (wrong.sum(1) - 1).clamp(min=0),
    }


class _Pool:
    """Collects each measure's values over the batches of a slice."""

    def __init__(self, part: Slice) -> None:
        self._part = part
        self._parts: dict[str, list[Any]] = defaultdict(list)
        self._trained_on: set[str] = set()

    def add(self, examples: EvalBatch, measures: Scored) -> None:
        for measure, values in examples.counted(self._part, measures).items():
            self._parts[measure].append(values)
            if examples.trained_on:
                self._trained_on.add(measure)

    def scores(self, keeps_examples: Callable[[str], bool]) -> Scores:
        """Each measure's score, unless it is not finite. `keeps_examples` picks the measures that get `by_example`."""
        scores = {}
        for measure, parts in self._parts.items():
            is_a_ratio = isinstance(parts[0], Ratio)
            values = _as_values(parts) if is_a_ratio else torch.cat(parts).double()  # [examples]
            # A task leaves an example out with NaN, but a loss of NaN is a fault.
            counted = values if measure == LOSS else values[~values.isnan()]
            if math.isfinite(counted.mean()):
                by_example = pack(values.numpy()) if keeps_examples(measure) else ""
                trained_on = measure in self._trained_on
                scores[measure] = replace(score_of(counted), trained_on=trained_on, by_example=by_example)
        return scores


def _as_values(parts: list[Ratio]) -> Tensor:
    """Linearizes a ratio of sums into one value for each example, by the delta method.

    The values' mean is the ratio, and their spread gives the ratio's standard error.
    """
    amounts, counts = (torch.cat(each).double() for each in zip(*parts, strict=True))
    ratio = amounts.nansum() / counts[~amounts.isnan()].sum()
    return ratio + (amounts - ratio * counts) / counts.mean()


def _cost(part: Slice, measure: str, value: float) -> float:
    return Metric.of(measure, part.task.measures()).cost(value)


class Evaluator:
    """Scores one network on slices. It caches their batches from one evaluation to the next."""

    def __init__(self, backend: Backend, splits: Splits, state: TrialState | None = None, compared: str = "") -> None:
        """`state` says how hard the problems of the trial's donors were, which the shortcuts may use too.

        `compared` is the metric whose score keeps each example's contribution, as in `Assignment`.
        """
        self._compared = compared
        self.backend = backend
        self.splits = splits
        self.config = splits.config
        self.state = state
        self._cached: dict[tuple[Slice, Split], list[EvalBatch]] = {}
        self._cached_tokens = 0

    def scores(self, parts: Sequence[Slice], split: Split) -> Scores:
        """Every metric of the slices. Test scores come with their best shortcut."""
        found: Scores = {}
        for part in parts:
            found |= self._slice_scores(part, split)
        return found

    def _slice_scores(self, part: Slice, split: Split) -> Scores:
        by_unrolls = self.by_unrolls(part, self._batches(part, split), split)
        shortcuts = {}
        if split == "test":
            shortcuts = self._best_shortcuts(part)
            if len(part.unrolls) > 1:
                by_unrolls[BEST_UNROLLS] = self._at_best_unrolls(part, by_unrolls)
        found = {}
        for unroll_name, scores in by_unrolls.items():
            for measure, score in scores.items():
                if shortcut := shortcuts.get(measure):
                    score = replace(score, shortcut=shortcut.value, shortcut_name=shortcut.name)
                found[part.metric(split, measure, unroll_name)] = score
        return found

    def by_unrolls(self, part: Slice, batches: Iterable[EvalBatch], split: Split) -> dict[str, Scores]:
        """The scores by measure, under each of the slice's `unroll_names`."""
        pools = {name: _Pool(part) for name in part.unroll_names}
        was_training = self.backend.network.training
        self.backend.network.eval()
        for examples in batches:
            for pool, measures in zip(pools.values(), self._measure(part, examples, split), strict=True):
                pool.add(examples, measures)
        self.backend.network.train(was_training)

        def is_compared(unroll_name: str, measure: str) -> bool:
            return any(part.metric(split, measure, name) == self._compared for name in (unroll_name, BEST_UNROLLS))

        return {name: pool.scores(partial(is_compared, name)) for name, pool in pools.items()}

    def _batches(self, part: Slice, split: Split) -> Iterator[EvalBatch]:
        """Yields a slice's batches, and caches them if they fit. A large slice is never in memory all at once."""
        if (part, split) in self._cached:
            yield from self._cached[part, split]
            return
        to_cache = []
        tokens = 0
        for examples in eval_batches(part, self.splits, split):
            tokens += examples.batch.tokens.numel()
            if self._cached_tokens + tokens <= _MOST_CACHED_TOKENS:
                to_cache.append(examples)
            yield examples
        if self._cached_tokens + tokens <= _MOST_CACHED_TOKENS:
            self._cached[part, split] = to_cache
            self._cached_tokens += tokens

    def _measure(self, part: Slice, examples: EvalBatch, split: Split) -> list[Scored]:
        """For each unroll count, each measure's value on each example."""
        unrolls = part.unrolls or (self.config.scored_unrolls(examples.levels.start),)
        stops = part.stops_by_itself(self.config)
        backend = Stopping(self.backend, self.config, part.exit) if stops else self.backend
        if part.temperature is not None:
            return [self._sampled(backend, part, examples, split, count) for count in unrolls]
        loss_masks = loss_places(part.task, examples.problems, examples.batch.targets)
        found: list[Scored] = []
        only_to_compare = part.task.scores_only_exact_matches()
        for answered in answer(backend, self.config, examples.batch, unrolls, only_to_compare):
            losses: Any = answered.answers.losses  # [examples, answers]
            measures = {name: (losses * mask).sum(1) / mask.sum(1) for name, mask in loss_masks.items()}
            if stops:
                measures[CAP_REACHED] = answered.capped
                measures |= dict.fromkeys(part.unrolls_at(examples.levels.start), answered.unrolls)
            if split == "test":
                measures[INFERENCE_FLOPS] = self._inference_flops(part, examples.batch, answered.unrolls)
            found.append({**measures, **examples.score(part, answered.answers)})
        if part.measures_the_state(self.config):
            state_measures = settling(self.backend, self.config, examples.batch, unrolls)
            return [{**of_state, **of_answers} for of_state, of_answers in zip(state_measures, found, strict=True)]
        return found

    def _inference_flops(self, part: Slice, batch: Batch, unrolls: Tensor) -> Tensor:
        """The FLOPs of each example's forward pass. A causal model is not charged for tokens after its last answer."""
        layout = self.config.layout
        takes_shorter_inputs = self.config.model.kind in MODELS or isinstance(self.config.model, BlockSettings)
        padding = layout.positions_after_the_last_target(batch) * takes_shorter_inputs
        is_by_token = part.exit is not None and part.exit.per_token

        @cache
        def flops(count: int, spared: int) -> int:
            tokens = batch.tokens[:1, : batch.tokens.shape[1] - spared]
            answers = tokens.shape[1] if is_by_token else batch.answers - spared // layout.stride
            needed = replace(batch, tokens=tokens, targets=batch.targets.new_zeros(1, answers))
            return self.config.forward_flops(needed, Run.of(count, every_unroll=part.stops_by_itself(self.config)))

        def at_a_mean_count(count: float, spared: int) -> float:
            """FLOPs at a fractional unroll count, which is the mean over an example's positions.

            They are linear in the count: attention is charged as the full square, so an unroll costs the same at every
            position.
            """
            return flops(1, spared) + (count - 1) * (flops(2, spared) - flops(1, spared))

        each = map(at_a_mean_count if is_by_token else flops, unrolls.tolist(), padding.tolist())
        return torch.tensor(list(each), dtype=torch.float64)

    def _sampled(
        self, backend: Backend, part: Slice, examples: EvalBatch, split: Split, unrolls: int
    ) -> dict[str, Tensor]:
        """Each example's measures over `part.samples` answers that are sampled at the slice's temperature."""
        draws = Draws(key(self.splits.evaluation.seed, "sampling"), split, examples.numbers)
        batch = examples.batch
        written = [
            sample(backend, self.config.layout, batch, unrolls, part.temperature or 0, draws.uniform(batch.answers))
            for _ in range(part.samples)
        ]
        accuracies = [of_each_example(examples.score(part, Answers(tokens))[ACCURACY]) for tokens in written]
        right = torch.stack(accuracies, dim=1)  # [examples, samples]
        samples = torch.stack(written, dim=1)  # [examples, samples, answers]
        measures = over_samples(right, samples.masked_fill(batch.targets[:, None] == IGNORE, 0))
        if split == "test":
            used = torch.full([len(right)], unrolls)
            if isinstance(backend, Stopping):
                used = answer(backend, self.config, batch, (unrolls,))[0].unrolls
            measures[INFERENCE_FLOPS] = self._inference_flops(part, batch, used)
        return measures

    def _best_shortcuts(self, part: Slice) -> dict[str, Shortcut]:
        trained = self.config.trained
        if self.state and self.state.hardest > trained.hardest:
            trained = replace(trained, hardest=self.state.hardest)
        return best_shortcuts(part, "test", self._batches(part, "test"), self.splits, trained)

    def _at_best_unrolls(self, part: Slice, test: dict[str, Scores]) -> Scores:
        """The test scores at the unroll counts that did best on the validation split."""
        best: Scores = {}
        lowest: dict[str, float] = {}
        batches = self._batches(replace(part, data=part.validation_data), "val")
        for unroll_name, scores in self.by_unrolls(part, batches, "val").items():
            for measure, score in scores.items():
                # A measure that applies to no example at some count is missing there.
                if not part.rates_answers(measure) or measure not in test[unroll_name]:
                    continue
                cost = _cost(part, measure, score.value)
                if cost < lowest.get(measure, math.inf):
                    lowest[measure] = cost
                    best[measure] = test[unroll_name][measure]
        return best
