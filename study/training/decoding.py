"""A model's answers: read all at once, or written token by token."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from study.training.device import autocast
from study.training.loss import cross_entropy, rows_at_once
from tasks.base import IGNORE, Answers, Batch, Layout

Choose = Callable[[Tensor, int], Tensor]
"""From the logits [examples, classes] of the answer at a place to its tokens."""


def write(model: nn.Module, layout: Layout, batch: Batch, unrolls: int, choose: Choose) -> Tensor:
    """[examples, answers], each given those before it. A model with `decoding` sees each token only once."""
    tokens, seen, chosen = batch.tokens.clone(), 0, []
    fed = tokens if tokens.dim() == 2 else tokens[:, :, 0]
    advance = model.decoding(unrolls) if hasattr(model, "decoding") else None  # type: ignore[operator]
    for place, end in enumerate(range(tokens.shape[1] - batch.answers + 1, tokens.shape[1] + 1)):
        with autocast(tokens.device):
            if advance:
                logits, seen = advance(tokens[:, seen:end]), end
            else:
                logits = model(replace(batch, tokens=tokens), unrolls, False)[0, :, place]
        chosen.append(choose(logits[:, : layout.classes], place))
        if layout.feeds_back:
            fed[:, end : end + 1] = chosen[-1][:, None]
    return torch.stack(chosen, dim=1)


def _pieces(model: nn.Module, batch: Batch) -> list[tuple[slice, Batch]]:
    device = next(model.parameters()).device
    rows = rows_at_once(len(batch.tokens), batch.tokens.shape[1], device)
    parts = [slice(start, start + rows) for start in range(0, len(batch.tokens), rows)]
    return [(part, batch.rows(part).to(device)) for part in parts]


@torch.no_grad()
def answer(model: nn.Module, layout: Layout, batch: Batch, unrolls: tuple[int, ...]) -> list[tuple[Answers, Tensor]]:
    """For each unroll count, the model's greedy answers and each example's loss, on the CPU."""
    if layout.causal and len(unrolls) > 1:
        return [answer(model, layout, batch, (count,))[0] for count in unrolls]
    guesses, losses = [], []
    for _, piece in _pieces(model, batch):
        with autocast(piece.tokens.device):  # one long run passes through every shorter one
            logits = model(piece, max(unrolls), len(unrolls) > 1)[..., : layout.classes]
        if len(unrolls) > 1:
            logits = logits[[count - 1 for count in unrolls]]
        loss = cross_entropy(logits, piece.targets.expand(len(unrolls), -1, -1))
        losses.append(loss.sum(-1) / (piece.targets != IGNORE).sum(-1))
        guesses.append(logits.argmax(-1))
    found = [Answers(tokens) for tokens in torch.cat(guesses, 1).cpu()]
    if layout.feeds_back:
        found = [Answers(_free_running(model, layout, batch, unrolls[0], found[0].tokens), forced=found[0].tokens)]
    return list(zip(found, torch.cat(losses, 1).cpu(), strict=True))


def _free_running(model: nn.Module, layout: Layout, batch: Batch, unrolls: int, forced: Tensor) -> Tensor:
    """Where each answer was right given the true ones before it, running free writes the same, so it is not run."""
    tokens, astray = forced.clone(), ((forced != batch.targets) & (batch.targets != IGNORE)).any(dim=1)
    if astray.any():
        pieces = _pieces(model, batch.rows(astray))
        written = [write(model, layout, piece, unrolls, lambda logits, _: logits.argmax(-1)) for _, piece in pieces]
        tokens[astray] = torch.cat(written).cpu()
    return tokens


@torch.no_grad()
def sample(model: nn.Module, layout: Layout, batch: Batch, unrolls: int, temperature: float, noise: Tensor) -> Tensor:
    """Answers at a temperature, on the CPU. `noise` is uniform, with a number for each answer."""

    def draw(logits: Tensor, uniform: Tensor) -> Tensor:
        if not temperature:
            return logits.argmax(-1)
        shifted = logits.float() - logits.amax(-1, keepdim=True)
        below = (shifted.double() / temperature).softmax(-1).cumsum(-1) <= uniform[..., None]
        return below.sum(-1).clamp(max=layout.classes - 1)

    def sampled(piece: Batch, uniform: Tensor) -> Tensor:
        if layout.feeds_back:
            return write(model, layout, piece, unrolls, lambda logits, place: draw(logits, uniform[:, place]))
        with autocast(uniform.device):
            return draw(model(piece, unrolls, False)[0, :, :, : layout.classes], uniform)

    return torch.cat([sampled(p, noise[rows].to(p.tokens.device)) for rows, p in _pieces(model, batch)]).cpu()
