"""Whether a loop settles: the size of its state, and how much the last unroll changed it."""

from typing import Any

import torch
from torch import Tensor

from models.backend import Backend
from models.looped import run_loop
from search_spaces.spec.metrics import STATE_CHANGE, STATE_NORM
from search_spaces.spec.trial import TrialConfig
from tasks.batch import Batch

# Only the reference back end exposes its states, and it is slow. So a long run measures only some of the examples.
_MOST_TOKEN_UNROLLS = 2**17
_FEWEST_EXAMPLES = 8
_TOKENS_AT_ONCE = 2**12


@torch.no_grad()
def settling(backend: Backend, config: TrialConfig, batch: Batch, counts: tuple[int, ...]) -> list[dict[str, Tensor]]:
    """For each unroll count, the state's norm and its relative change, each [examples]. A skipped example has NaN."""
    if len(counts) > 1 and not config.model.passes_through_shorter_runs:
        return [settling(backend, config, batch, (count,))[0] for count in counts]
    examples, length = batch.tokens.shape[:2]
    cost = length * max(counts) * max(1, config.parameters // 2**20)
    measured = min(examples, max(_FEWEST_EXAMPLES, _MOST_TOKEN_UNROLLS // cost))
    found = torch.full([len(counts), 2, examples], torch.nan)
    evenly_spaced = torch.arange(measured) * examples // measured
    for rows in evenly_spaced.split(max(1, _TOKENS_AT_ONCE // length)):
        with backend.products():
            found[:, :, rows] = _of_a_piece(backend, config, batch.rows(rows).to(backend.device), counts).cpu()
    return [{STATE_NORM: norm, STATE_CHANGE: change} for norm, change in found]


def _of_a_piece(backend: Backend, config: TrialConfig, batch: Batch, counts: tuple[int, ...]) -> Tensor:
    """The state's norm and its relative change after each of the unroll counts, [counts, 2, examples]."""
    network: Any = backend.network
    run = backend.scoring_run(max(counts))
    padding = config.layout.positions_after_the_last_target(batch)
    before = _x_of(network.begin_run(batch, run))
    found = []
    for done, state in enumerate(run_loop(network, batch, run), start=1):
        x = _x_of(state)
        if done in counts:
            norm = _mean_norm(x, padding)
            change = _mean_norm(x - before, padding) if x.shape == before.shape else norm * torch.nan
            found.append(torch.stack([norm, change / norm]))
        before = x
    return torch.stack(found)


def _x_of(state: Any) -> Tensor:
    return state if isinstance(state, Tensor) else state.x


def _mean_norm(x: Tensor, padding: Tensor) -> Tensor:
    """The norm along the last dimension, as a mean over each example's positions without its padding."""
    norms = (x.abs() if x.dim() == 1 else x.float().norm(dim=-1)).reshape(len(x), -1)
    positions = norms.shape[1]
    if x.dim() != 3 or positions <= int(padding.max()):
        return norms.mean(1)
    counted = torch.arange(positions, device=x.device) < (positions - padding)[:, None]
    return norms.where(counted, 0).sum(1) / counted.sum(1)
