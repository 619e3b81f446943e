"""A model's answers: read all at once, or written token by token."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from models.backend import Backend
from models.loss import logits_at_once, losses_of
from search_spaces.spec.trial import TrialConfig
from study.training.scoring.stopping import Stopping
from tasks.answers import Answers
from tasks.batch import IGNORE, Batch, Layout, first_field

Choose = Callable[[Tensor, int], Tensor]
"""A function that picks one token for each example, given the logits [examples, classes] and the answer's index."""

_TOKENS_AT_ONCE = 2**12  # on a CPU, which bounds the memory of keys and values
_MOST_LOGITS_OF_A_RUN = 2**26


@torch.no_grad()
def write(backend: Backend, layout: Layout, batch: Batch, unrolls: int, choose: Choose) -> Tensor:
    """Decodes autoregressively. Returns the tokens [examples, answers], each chosen given the ones before it."""
    tokens = batch.tokens.clone(memory_format=torch.contiguous_format)
    fed_back = first_field(tokens)[:, tokens.shape[1] - batch.answers + 1 :]  # [examples, answers - 1], a view
    decode = backend.decoder(replace(batch, tokens=tokens), unrolls)
    # A prompt may reach into the answer positions. Its tokens, which come before the first target, must stay.
    is_given = (batch.targets != IGNORE).cumsum(1) == 0  # [examples, answers]
    chosen = []
    for place in range(batch.answers):
        chosen.append(choose(decode(place)[:, : layout.classes], place))
        if layout.feeds_back and place < fed_back.shape[1]:
            fed_back[:, place] = fed_back[:, place].where(is_given[:, place], chosen[-1])
    return torch.stack(chosen, dim=1)


def _pieces(backend: Backend, layout: Layout, batch: Batch, is_written: bool = False) -> Iterator[tuple[slice, Batch]]:
    """Splits a batch into pieces whose logits fit in memory. Yields each piece's rows, and the piece on the device.

    `is_written` says that the answers are decoded token by token. A network with a cache then holds only one token's
    logits at a time.
    """
    examples, length = batch.tokens.shape[:2]
    has_a_cache = is_written and hasattr(backend.network, "decoding") and not isinstance(backend, Stopping)
    # Each piece goes through all the weights, so a large network gets larger pieces.
    most_logits = max(logits_at_once(backend.device), backend.parameter_count // 4)
    logits_an_example = (1 if has_a_cache else batch.answers) * layout.outputs
    size = most_logits // logits_an_example
    if backend.device.type == "cpu":
        size = min(size, _TOKENS_AT_ONCE // length)
    size = 1 << (max(1, size).bit_length() - 1)  # rounded down to a power of two, which fills whole SIMD vectors
    for start in range(0, examples, size):
        rows = slice(start, start + size)
        yield rows, batch.rows(rows).to(backend.device)


class Answered(NamedTuple):
    """A model's answers to a batch at one unroll count. Each tensor is on the CPU, with a row for each example."""

    answers: Answers
    """The tokens and their losses. The losses are teacher-forced, and are 0 where there is no target."""
    unrolls: Tensor
    """Each example's unroll count under teacher forcing. `Stopping.unrolls_used` says how it is counted."""
    capped: Tensor
    """Whether a model that picks its own count ran to the cap."""


def answer(
    backend: Backend, config: TrialConfig, batch: Batch, unrolls: tuple[int, ...], only_to_compare: bool = False
) -> list[Answered]:
    """The model's greedy answers at each unroll count.

    `only_to_compare` saves work for a caller that only checks for an exact match. An answer is then valid only up to
    its first wrong token or its last target, whichever comes first.
    """
    layout = config.layout
    one_run_serves_all = config.model.passes_through_shorter_runs and not isinstance(backend, Stopping)
    if len(unrolls) > 1 and (layout.feeds_back or not one_run_serves_all):
        return [answer(backend, config, batch, (count,), only_to_compare)[0] for count in unrolls]
    by_piece = [_read(backend, config, piece, unrolls, only_to_compare) for _, piece in _pieces(backend, layout, batch)]
    joined = [torch.cat(parts, dim=1).cpu() for parts in zip(*by_piece, strict=True)]  # each is [counts, examples, ...]
    found = []
    for count, tokens, losses, used, capped in zip(unrolls, *joined, strict=True):
        answers = Answers(tokens, losses=losses)
        if layout.feeds_back:
            written = tokens if only_to_compare else _free_running(backend, config, batch, count, tokens)
            answers = Answers(written, tokens, losses)
        found.append(Answered(answers, used, capped))
    return found


def _read(
    backend: Backend, config: TrialConfig, batch: Batch, unrolls: tuple[int, ...], skips_padding: bool
) -> tuple[Tensor, ...]:
    """Runs a batch with teacher forcing, at each unroll count.

    Returns the tokens, the losses, the unrolls used and whether the cap was reached, each as [counts, examples, ...].
    """
    layout = config.layout
    if isinstance(backend, Stopping):
        stopped = backend.stopped(batch, unrolls[0])
        by_count: Iterable[Tensor] = [stopped.logits]
        used, capped = (each[None] for each in backend.unrolls_used(batch, stopped, unrolls[0]))
    else:
        needed_answers = None
        if skips_padding:
            padding = layout.positions_after_the_last_target(batch)  # [examples]
            needed_answers = batch.answers - padding // layout.stride
        by_count = _logits_at(backend, layout, batch, unrolls, needed_answers)
        used = torch.tensor(unrolls)[:, None].expand(-1, len(batch.tokens))
        capped = torch.zeros_like(used, dtype=torch.bool)
    tokens = []
    losses = []
    for logits in by_count:
        tokens.append(config.task.decide(logits[..., : layout.classes]))
        losses.append(losses_of(config.task.loss, logits[..., : layout.classes], batch.targets))
    return torch.stack(tokens), torch.stack(losses), used, capped


def _logits_at(
    backend: Backend, layout: Layout, batch: Batch, counts: tuple[int, ...], needed_answers: Tensor | None
) -> Iterator[Tensor]:
    """The logits [examples, answers, outputs] at each unroll count.

    The longest run serves all the counts, unless the logits of all its unrolls would take too much memory.
    """
    if len(counts) == 1 or max(counts) * batch.targets.numel() * layout.outputs > _MOST_LOGITS_OF_A_RUN:
        return (backend.logits(batch, count, needed_answers=needed_answers)[0] for count in counts)
    logits = backend.logits(batch, max(counts), every_unroll=True, needed_answers=needed_answers)
    return (logits[count - 1] for count in counts)


def _free_running(backend: Backend, config: TrialConfig, batch: Batch, unrolls: int, forced: Tensor) -> Tensor:
    """The answers that the model writes when it is fed its own tokens, [examples, answers].

    `forced` has the teacher-forced answers. An example that is all right there would come out the same, so only the
    others are decoded.
    """
    layout = config.layout

    def decide(outputs: Tensor, _place: int) -> Tensor:
        return config.task.decide(outputs[:, None])[:, 0]

    tokens = forced.clone()
    wrong = ((forced != batch.targets) & (batch.targets != IGNORE)).any(dim=1)
    if wrong.any():
        written = [
            write(backend, layout, piece, unrolls, decide)
            for _, piece in _pieces(backend, layout, batch.rows(wrong), is_written=True)
        ]
        tokens[wrong] = torch.cat(written).cpu()
    return tokens


def sample(backend: Backend, layout: Layout, batch: Batch, unrolls: int, temperature: float, noise: Tensor) -> Tensor:
    """Samples answers at a temperature, and returns them on the CPU. `noise` is uniform, [examples, answers]."""
    sampled = []
    for rows, piece in _pieces(backend, layout, batch, is_written=layout.feeds_back):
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
    """Samples a class from each row of logits, by inverting its cumulative distribution at `uniform`."""
    if not temperature:
        return logits.argmax(-1)
    shifted = logits - logits.amax(-1, keepdim=True)
    cumulative = (shifted.double() / temperature).softmax(-1).cumsum(-1)
    return (cumulative <= uniform[..., None]).sum(-1).clamp(max=logits.shape[-1] - 1)
