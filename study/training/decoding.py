"""A model's answers: read all at once, or written token by token."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from models.backend import Backend
from models.loss import cross_entropy
from search_spaces.spec.trial import TrialConfig
from study.training.stopping import Stopping
from tasks.base import IGNORE, Answers, Batch, Layout, first_field

Choose = Callable[[Tensor, int], Tensor]
"""From the logits [examples, classes] of the answer at a place to its tokens."""

_TOKENS_AT_ONCE = 2**12  # on a CPU, which bounds the memory of keys and values


def likeliest(logits: Tensor, _place: int = 0) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def write(backend: Backend, layout: Layout, batch: Batch, unrolls: int, choose: Choose) -> Tensor:
    """[examples, answers], each given those before it."""
    tokens = batch.tokens.clone(memory_format=torch.contiguous_format)
    fed_back = first_field(tokens)[:, tokens.shape[1] - batch.answers + 1 :]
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


class Answered(NamedTuple):
    """All of it is on the CPU, with a row for each example."""

    answers: Answers
    losses: Tensor
    """Of each answer, given the true ones before it. It is 0 where there is no target."""
    unrolls: Tensor
    """Those of the example's slowest answer, given the true answers before it."""
    capped: Tensor
    """Whether a model that picks its own count had not halted by the cap."""


def answer(backend: Backend, config: TrialConfig, batch: Batch, unrolls: tuple[int, ...]) -> list[Answered]:
    """The model's greedy answers at each unroll count."""
    layout = config.layout
    one_run_serves_all = config.model.passes_through_shorter_runs and not isinstance(backend, Stopping)
    if len(unrolls) > 1 and (layout.feeds_back or not one_run_serves_all):
        return [answer(backend, config, batch, (count,))[0] for count in unrolls]
    by_piece = [_read(backend, layout, piece, unrolls) for _, piece in _pieces(backend, batch)]
    by_count = zip(*(torch.cat(parts, dim=1).cpu() for parts in zip(*by_piece, strict=True)), strict=True)
    found = []
    for count, (tokens, losses, used, capped) in zip(unrolls, by_count, strict=True):
        answers = Answers(tokens)
        if layout.feeds_back:
            answers = Answers(_free_running(backend, layout, batch, count, tokens), forced=tokens)
        found.append(Answered(answers, losses, used, capped))
    return found


def _read(backend: Backend, layout: Layout, batch: Batch, unrolls: tuple[int, ...]) -> tuple[Tensor, ...]:
    """The tokens, the losses, the unrolls used and whether the cap was reached, each as [counts, examples, ...]."""
    counted = batch.targets != IGNORE
    if isinstance(backend, Stopping):
        stopped = backend.stopped(batch, unrolls[0])
        logits = stopped.logits[None]
        used = (stopped.unrolls * counted).amax(dim=1)[None]
        capped = (counted & ~stopped.halted).any(dim=1)[None]
    else:
        logits = backend.logits(batch, max(unrolls), every_unroll=len(unrolls) > 1)
        if len(unrolls) > 1:
            logits = logits[[count - 1 for count in unrolls]]
        used = torch.tensor(unrolls)[:, None].expand(-1, len(counted))
        capped = torch.zeros_like(used, dtype=torch.bool)
    logits = logits[..., : layout.classes]
    losses = cross_entropy(logits, batch.targets.expand(len(unrolls), -1, -1))
    return likeliest(logits), losses, used, capped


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
