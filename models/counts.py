"""A transformer's parameters, and the matrix products of its training step at 2 FLOPs a multiply-add.

The FLOPs leave out embeddings, norms, softmax, biases and GELU, and count causal attention as the whole square.
A tensor is live if the backward pass needs its gradient: if it trains, or something before it does.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from models.base import Sizes
from models.settings import TransformerSettings


def count_parameters(settings: TransformerSettings, sizes: Sizes, most_unrolls: int, cross: bool = False) -> int:
    width = settings.width
    embedding_width = settings.embedding_width or width

    def linear(inputs: int, outputs: int) -> int:
        return (inputs + 1) * outputs

    norm = 2 * width
    attention = 4 * linear(width, width) + norm
    mlp = linear(width, settings.hidden) + linear(settings.hidden, width) + norm
    block = (2 if cross else 1) * attention + mlp

    total = (settings.stem + settings.depth) * block + linear(width, sizes.outputs)
    total += sizes.vocabulary * embedding_width
    total += norm if settings.norm == "pre" else 2 * embedding_width  # before the head, or after the embeddings
    if sizes.ordered:
        total += sizes.length * embedding_width
    if settings.embedding_width:
        total += linear(embedding_width, width)
    if settings.unroll_embeddings:
        total += most_unrolls * width
    if settings.unroll_norm:
        total += norm
    return total


class EncoderOutput(NamedTuple):
    """What a decoder attends to. A model without an encoder has one of length 0."""

    length: int = 0
    live: bool = False


def count_training_flops(
    settings: TransformerSettings,
    sizes: Sizes,
    unrolls: int,
    every_unroll: bool,
    frozen: Collection[str],
    encoded: EncoderOutput,
) -> int:
    """Those of one example. `frozen` names parts."""
    stem = _Blocks(settings, "stem" not in frozen, encoded)
    looped = _Blocks(settings, "looped" not in frozen, encoded)

    live = "embeddings" not in frozen
    total = _product(sizes.length * (settings.embedding_width or 0) * settings.width, live, live)
    if settings.stem:
        total += stem.in_a_row(settings.stem, sizes.length, live) + settings.stem * stem.encoder_keys_and_values()
        live = stem.output_live(live)

    applications = settings.depth * unrolls
    first_live = live or (looped.train and settings.unroll_embeddings)
    if settings.frozen_context:
        context = sizes.length - sizes.answers
        total += settings.depth * looped.keys_and_values(context, live)
        total += looped.rest(sizes.answers, context, first_live, live)
        total += (applications - 1) * looped.rest(sizes.answers, context, looped.output_live(live), live)
    else:
        total += looped.in_a_row(applications, sizes.length, first_live)
        total += settings.depth * looped.encoder_keys_and_values()

    head_trains = "head" not in frozen
    read = (unrolls if every_unroll else 1) * sizes.answers
    read_live = looped.output_live(live) or (head_trains and settings.norm == "pre")
    return total + _product(read * settings.width * sizes.outputs, read_live, head_trains)


def _product(multiply_adds: int, first_live: bool, second_live: bool) -> int:
    """One product forwards, and one backwards for each live factor."""
    return 2 * multiply_adds * (1 + first_live + second_live)


@dataclass(frozen=True)
class _Blocks:
    """Blocks that all train, or are all frozen. `live` is always said of their input."""

    settings: TransformerSettings
    train: bool
    encoded: EncoderOutput

    def in_a_row(self, count: int, length: int, live: bool) -> int:
        return self._whole(length, live) + (count - 1) * self._whole(length, self.output_live(live))

    def keys_and_values(self, keys: int, live: bool) -> int:
        return 2 * _product(keys * self.settings.width**2, self._normed_live(live), self.train)

    def encoder_keys_and_values(self) -> int:
        return 2 * _product(self.encoded.length * self.settings.width**2, self.encoded.live, self.train)

    def rest(self, queries: int, keys: int, live: bool, context_live: bool) -> int:
        """All of one block but its keys and values."""
        total = self._attention(queries, keys, live, context_live)
        live = live or context_live or self.train
        if self.encoded.length:
            total += self._attention(queries, self.encoded.length, live, self.encoded.live)
        mlp = queries * self.settings.width * self.settings.hidden
        return total + 2 * _product(mlp, live or self.encoded.live, self.train)

    def output_live(self, live: bool) -> bool:
        return live or self.train or self.encoded.live

    def _whole(self, length: int, live: bool) -> int:
        return self.keys_and_values(length, live) + self.rest(length, length, live, live)

    def _normed_live(self, live: bool) -> bool:
        return live or (self.train and self.settings.norm == "pre")

    def _attention(self, queries: int, keys: int, live: bool, context_live: bool) -> int:
        queries_live = live or self.train
        keys_live = context_live or self.train
        projection = queries * self.settings.width**2
        pairs = queries * keys * self.settings.width
        return (
            _product(projection, self._normed_live(live), self.train)  # the queries
            + _product(pairs, queries_live, keys_live)  # the scores
            + _product(pairs, queries_live or keys_live, keys_live)  # the weighted values
            + _product(projection, queries_live or keys_live, self.train)  # the output
        )
