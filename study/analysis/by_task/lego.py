"""LEGO: where the models attend, read from their checkpoints, and the arms by their layers and heads."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from models.inspection import attention_maps
from models.looped import is_a_loop
from models.transformer import Transformer
from search_spaces.spec.metrics import (
    TASK_ACCURACY,
    on_test,
)
from search_spaces.spec.slices import Slice
from study.analysis.results import Results
from study.record.entries import Trial
from study.training.scoring.eval_batches import eval_batches
from tasks.errors import BadInput

TARGETS = ("preceding clause", "first clause", "identical tokens")
"""The positions whose attention weight is measured."""
_EXAMPLES = 64
_PARAMETERS_TO_LOAD = 2e7  # This bounds how many seeds the attention analysis reads.


def by_clause(maps: Tensor, order: Tensor) -> Tensor:
    """Pools attention between tokens into attention between clauses, and sorts the clauses into the chain's order.

    `maps` is [layers, examples, heads, tokens, tokens]. `order` is [examples, clauses], and has each shown clause's
    position in the chain. The result is [layers, examples, heads, clauses, clauses].
    """
    clauses = order.shape[1]
    to_clauses = maps.unflatten(-1, (clauses, -1)).sum(-1)  # [layers, examples, heads, tokens, clauses]
    pooled = to_clauses.unflatten(-2, (clauses, -1)).mean(-2)  # [layers, examples, heads, clauses, clauses]
    shown_at = order.argsort(dim=1)[None, :, None]  # [1, examples, 1, clauses]
    rows_in_order = pooled.take_along_dim(shown_at[..., :, None], -2)
    return rows_in_order.take_along_dim(shown_at[..., None, :], -1)


def _between_identical_tokens(maps: Tensor, order: Tensor) -> Tensor:
    """[layers, examples, heads, pairs]: the weights between the two mentions of each name, in both directions."""
    clause_length = maps.shape[-1] // order.shape[1]
    if clause_length == 1:
        # A clause is one token, which shares a name with each neighbor in the chain.
        chain = by_clause(maps, order)
        forwards = chain.diagonal(1, -2, -1)
        backwards = chain.diagonal(-1, -2, -1)
    else:
        # A name stands first in its own clause, and next to last in the following one.
        starts = order.argsort(dim=1) * clause_length  # [examples, clauses]
        defined = starts[:, :-1]  # [examples, clauses - 1]
        used = starts[:, 1:] + clause_length - 2  # [examples, clauses - 1]
        examples = torch.arange(len(order))[:, None]
        by_example = maps.permute(1, 3, 4, 0, 2)  # [examples, tokens, tokens, layers, heads]
        forwards = by_example[examples, defined, used].permute(2, 0, 3, 1)
        backwards = by_example[examples, used, defined].permute(2, 0, 3, 1)
    return torch.cat([forwards, backwards], -1)


def weights(maps: Tensor, order: Tensor) -> Tensor:
    """[targets, layers, heads]: the mean weight on each of TARGETS.

    The chain's second clause is left out of the first two targets, because its preceding clause is the first clause.
    """
    chain = by_clause(maps, order)
    preceding = chain.diagonal(-1, -2, -1)[..., 1:]  # [layers, examples, heads, clauses - 2]
    first = chain[..., 2:, 0]
    identical = _between_identical_tokens(maps, order)
    return torch.stack([target.mean((1, 3)) for target in (preceding, first, identical)])


def similarity(before: Tensor, after: Tensor) -> Tensor:
    """[layers]: the cosine similarity of two sets of attention maps, averaged over examples and heads."""
    return torch.cosine_similarity(before.flatten(-2), after.flatten(-2), dim=-1).mean((1, 2))


@dataclass(frozen=True)
class Attention:
    """One trial's attention at the end of its first stage, on test examples of that stage's task."""

    example: Tensor  # [layers, clauses, clauses]: the first example's map, averaged over heads
    weights: Tensor  # [targets, layers, heads]
    similarity: Tensor | None  # [layers]: between these maps and the maps at the end of the second stage


def analyze(results: Results, trial: Trial) -> Attention | None:
    """Reads a trial's attention from its checkpoints at the ends of its first two stages.

    Returns None unless the model is the built-in transformer and answers at least three variables. Raises BadInput or
    OSError if a checkpoint cannot be loaded.
    """
    last_step_by_stage = {point.stage: point.step for point in results.curves[trial.id]}
    steps = list(last_step_by_stage.values())[:2]
    if not steps:
        return None
    maps = []
    for step in steps:
        model, config = results.load_model(trial, step)
        if not is_a_loop(model) or not isinstance(model, Transformer) or config.layout.answers < 3:
            return None
        part = Slice("", config.stage_tasks(trial.seed)[0], _EXAMPLES)
        examples = next(eval_batches(part, results.splits(trial), "test"))
        unrolls = config.model.most_unrolls(config.layout)
        maps.append(torch.stack(attention_maps(model, examples.batch, unrolls)))
    order = examples.problems.order
    return Attention(
        example=by_clause(maps[0], order)[:, 0].mean(1),
        weights=weights(maps[0], order),
        similarity=similarity(*maps) if len(maps) == 2 else None,
    )


class Shape(NamedTuple):
    layers: int
    """How many times the model applies a block."""
    heads: int


def _kind_and_shape(results: Results, trial: Trial) -> tuple[str, Shape]:
    """Whether the trial's model is "tied" (it reuses its weights) or "untied", and its layers and heads."""
    config = results.config(trial)
    unrolls = config.model.most_unrolls(config.layout)
    kind = "tied" if unrolls > 1 and trial.settings.get("model.tied", True) else "untied"
    layers = trial.settings.get("model.stem", 0) + trial.settings.get("model.depth", 1) * unrolls
    return kind, Shape(layers, trial.settings.get("model.heads", 0))


def shape_grids(results: Results) -> dict[str, dict[Shape, str]]:
    """For "tied" and for "untied" models, the first arm of each shape. A kind with only one shape is left out."""
    grids: dict[str, dict[Shape, str]] = defaultdict(dict)
    for arm, trial in results.winners("lego").items():
        kind, shape = _kind_and_shape(results, trial)
        if arm in results.summaries.get(on_test(TASK_ACCURACY), {}):
            grids[kind].setdefault(shape, arm)
    return {kind: arms for kind, arms in grids.items() if len(arms) > 1}


def largest_arms(results: Results) -> list[str]:
    """The largest tied arm and the largest untied arm, by layers and then by heads."""
    shapes: dict[str, Shape] = {}
    arms = {}
    for arm, trial in results.winners("lego").items():
        kind, shape = _kind_and_shape(results, trial)
        if shape > shapes.get(kind, Shape(0, 0)):
            shapes[kind] = shape
            arms[kind] = arm
    return list(arms.values())


def attention_by_seed(results: Results, arm: str) -> list[Attention]:
    """The attention of the arm's first few seeds. Empty if its model cannot be analyzed or a checkpoint is missing."""
    trials = results.standings[arm].scored
    most_seeds = 1 + int(_PARAMETERS_TO_LOAD / trials[0].parameters)
    try:
        seeds = [analyze(results, trial) for trial in trials[:most_seeds]]
    except (BadInput, OSError):
        return []
    return [seed for seed in seeds if seed]
