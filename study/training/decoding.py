"""A model's answers: read all at once, or written token by token."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from models.backend import Backend
from models.loss import cross_entropy
from tasks.base import IGNORE, Answers, Batch, Layout

Choose = Callable[[Tensor, int], Tensor]
"""From the logits [examples, classes] of the answer at a place to its tokens."""

_TOKENS_AT_ONCE = 2**12  # on a CPU, which bounds the memory of keys and values


def likeliest(logits: Tensor, _place: int = 0) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def write(backend: Backend, layout: Layout, batch: Batch, unrolls: int, choose: Choose) -> Tensor:
    """[examples, answers], each given those before it."""
    tokens = batch.tokens.clone(memory_format=torch.contiguous_format)
    first_field = tokens if tokens.dim() == 2 else tokens[:, :, 0]
    fed_back = first_field[:, tokens.shape[1] - batch.answers + 1 :]
    decode = backend.decoder(replace(batch, tokens=tokens), unrolls)
    chosen = []
    for place in range(batch.answers):
        chosen.append(choose(decode(place)[:, : layout.classes], place))
        if layout.feeds_back:
            fed_back[:, place : place + 1] = chosen[-1][:, None]
    return torch.stack(chosen, dim=1)


def _pieces(backend: Backend, batch: Batch) -> Iterator[tuple[slice, Batch]]:
    examples, length = batch.tokens.shape[:2]
    size = examples
    if backend.device.type == "cpu":
        size = 1 << (max(1, _TOKENS_AT_ONCE // length).bit_length() - 1)  # a power of two fills whole vectors
    for start in range(0, examples, size):
        rows = slice(start, start + size)
        yield rows, batch.rows(rows).to(backend.device)


def answer(backend: Backend, layout: Layout, batch: Batch, unrolls: tuple[int, ...]) -> list[tuple[Answers, Tensor]]:
    """For each unroll count, the model's greedy answers and each example's loss, on the CPU."""
    several = len(unrolls) > 1
    if layout.causal and several:
        return [answer(backend, layout, batch, (count,))[0] for count in unrolls]
    guesses = []
    losses = []
    for _, piece in _pieces(backend, batch):
        logits = backend.logits(piece, max(unrolls), several)[..., : layout.classes]
        if several:  # one long run passes through every shorter one
            logits = logits[[count - 1 for count in unrolls]]
        loss = cross_entropy(logits, piece.targets.expand(len(unrolls), -1, -1))
        losses.append(loss.sum(-1) / (piece.targets != IGNORE).sum(-1))
        guesses.append(likeliest(logits))

    found = [Answers(tokens) for tokens in torch.cat(guesses, 1).cpu()]
    if layout.feeds_back:
        forced = found[0].tokens
        found = [Answers(_free_running(backend, layout, batch, unrolls[0], forced), forced)]
    return list(zip(found, torch.cat(losses, 1).cpu(), strict=True))


def _free_running(backend: Backend, layout: Layout, batch: Batch, unrolls: int, forced: Tensor) -> Tensor:
    """Where each answer was right given the true ones before it, running free writes the same, so it is not run."""
    tokens = forced.clone()
    wrong = ((forced != batch.targets) & (batch.targets != IGNORE)).any(dim=1)
    if wrong.any():
        written = [
            write(backend, layout, piece, unrolls, likeliest) for _, piece in _pieces(backend, batch.rows(wrong))
        ]
        tokens[wrong] = torch.cat(written).cpu()
    return tokens


def sample(backend: Backend, layout: Layout, batch: Batch, unrolls: int, temperature: float, noise: Tensor) -> Tensor:
    """Answers at a temperature, on the CPU. `noise` is uniform, with a number for each answer."""
    sampled = []
    for rows, piece in _pieces(backend, batch):
        uniform = noise[rows].to(backend.device)
        if layout.feeds_back:
            sampled.append(write(backend, layout, piece, unrolls, partial(_draw_at, temperature, uniform)))
        else:
            logits = backend.logits(piece, unrolls)[0, :, :, : layout.classes]
            sampled.append(_draw(logits, temperature, uniform))
    return torch.cat(sampled).cpu()


def _draw_at(temperature: float, uniform: Tensor, logits: Tensor, place: int) -> Tensor:
    return _draw(logits, temperature, uniform[:, place])


def _draw(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    if not temperature:
        return likeliest(logits)
    shifted = logits - logits.amax(-1, keepdim=True)
    cumulative = (shifted.double() / temperature).softmax(-1).cumsum(-1)
    return (cumulative <= uniform[..., None]).sum(-1).clamp(max=logits.shape[-1] - 1)
