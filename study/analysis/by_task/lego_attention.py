"""Where LEGO models attend, read from their checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor

from models.inspection import attention_maps
from models.transformer import Transformer
from search_spaces.spec.slices import Slice
from study.analysis.results import Results
from study.record.entries import Trial
from study.training.checkpoint import Checkpoint
from study.training.eval_batches import eval_batches

TARGETS = ("preceding clause", "first clause", "identical tokens")
_EXAMPLES = 64


def by_clause(maps: Tensor, order: Tensor) -> Tensor:
    """From [layers, examples, heads, tokens, tokens] to the same between clauses, in the chain's order."""
    clauses = order.shape[1]
    pooled = maps.unflatten(-1, (clauses, -1)).sum(-1).unflatten(-2, (clauses, -1)).mean(-2)
    shown_at = order.argsort(dim=1)[None, :, None]
    return pooled.take_along_dim(shown_at[..., :, None], -2).take_along_dim(shown_at[..., None, :], -1)


def weights(maps: Tensor, order: Tensor) -> Tensor:
    """[targets, layers, heads]: the mean weight on each of TARGETS.

    The second clause is left out of the first two, as for it they are the same clause.
    """
    clauses, chain = order.shape[1], by_clause(maps, order)
    preceding, first = chain.diagonal(-1, -2, -1)[..., 1:], chain[..., 2:, 0]
    if (size := maps.shape[-1] // clauses) == 1:  # a clause is one token, which shares a name with each neighbor
        forwards, backwards = chain.diagonal(1, -2, -1), chain.diagonal(-1, -2, -1)
    else:  # a name stands first in its own clause, and next to last in the following one
        shown_at = order.argsort(dim=1) * size
        defined, used, examples = shown_at[:, :-1], shown_at[:, 1:] + size - 2, torch.arange(len(order))[:, None]
        by_example = maps.permute(1, 3, 4, 0, 2)
        forwards, backwards = (
            by_example[examples, *pair].permute(2, 0, 3, 1) for pair in ((defined, used), (used, defined))
        )
    return torch.stack([part.mean((1, 3)) for part in (preceding, first, torch.cat([forwards, backwards], -1))])


def similarity(before: Tensor, after: Tensor) -> Tensor:
    """[layers]: the cosine between two sets of maps, as the mean over examples and heads."""
    return torch.cosine_similarity(before.flatten(-2), after.flatten(-2), dim=-1).mean((1, 2))


@dataclass(frozen=True)
class Attention:
    """One trial's, on test examples of its first stage's task, at the end of that stage."""

    example: Tensor  # [layers, clauses, clauses], the mean over heads
    weights: Tensor  # [targets, layers, heads]
    similarity: Tensor | None  # [layers]: with the same at the end of the second stage


def analyze(results: Results, trial: Trial) -> Attention | None:
    """Raises BadInput or OSError if a checkpoint that it needs is not to be had."""
    ends = list({point.stage: point.step for point in results.curves[trial.id]}.values())[:2]
    maps, sheet = [], None
    for step in ends:
        model, config = Checkpoint.from_bytes(results.folder.checkpoint(results.study, trial, step)).load_model(
            results.snapshot.files
        )
        if not isinstance(model, Transformer) or config.layout.answers < 3:
            return None
        part = Slice("", config.stage_tasks(trial.seed)[0], _EXAMPLES)
        sheet = next(eval_batches(part, config.layout, results.space.eval.seed, "test"))
        maps.append(torch.stack(attention_maps(model, sheet.batch, config.model.most_unrolls(config.layout))))
    if sheet is None:
        return None
    order = sheet.problems.order
    changed = similarity(*maps) if len(maps) == 2 else None
    return Attention(by_clause(maps[0], order)[:, 0].mean(1), weights(maps[0], order), changed)
