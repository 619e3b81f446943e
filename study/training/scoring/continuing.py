"""Generates continuations of many prompts in batches, a token at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from models.backend import Backend
from study.training.scoring.stopping import Stopping
from tasks.base import Continuation
from tasks.batch import Batch

PROMPTS_AT_ONCE = 64


class _NextLogits:
    """Maps the tokens of some texts, [examples, length], to the logits of each next token, [examples, outputs].

    A network with a method `decoding` has a cache. It is given only the newest tokens, as long as each call extends the
    texts of the call before it by one token.
    """

    def __init__(self, backend: Backend, unrolls: int) -> None:
        self._backend = backend
        self._unrolls = unrolls
        self._previous_tokens = torch.zeros(0, dtype=torch.int64)

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        network: Any = self._backend.network
        if isinstance(self._backend, Stopping) or not hasattr(network, "decoding"):
            return self._backend.logits(Batch(tokens, tokens[:, -1:]), self._unrolls)[0, :, -1]
        has_grown = torch.equal(self._previous_tokens, tokens[:, :-1])
        if not has_grown:
            self._advance = network.decoding(self._unrolls)
        self._previous_tokens = tokens
        with self._backend.products():
            return self._advance(tokens[:, -1:] if has_grown else tokens)


def continue_all(
    continuations: Mapping[int, Continuation], backend: Backend, unrolls: int, classes: int
) -> Iterator[tuple[int, Any]]:
    """Runs the continuations, and yields each one's key and answer as it ends.

    Texts of equal length make a batch. The shortest go first, so they catch up with the longer ones and join their
    batch.
    """
    keys = list(continuations)
    for start in range(0, len(keys), PROMPTS_AT_ONCE):
        next_logits = _NextLogits(backend, unrolls)
        by_length: dict[int, dict[int, list[int]]] = defaultdict(dict)  # the texts that wait for logits, by key
        replies: dict[int, Any] = dict.fromkeys(keys[start : start + PROMPTS_AT_ONCE])  # None starts a generator
        while True:
            for key, reply in replies.items():
                try:
                    tokens = continuations[key].send(reply)
                    by_length[len(tokens)][key] = tokens
                except StopIteration as end:
                    yield key, end.value
            if not by_length:
                break
            texts = by_length.pop(min(by_length))
            logits = next_logits(torch.tensor(list(texts.values())))[:, :classes]  # [texts, classes]
            replies = dict(zip(texts, logits, strict=True))
