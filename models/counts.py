"""A transformer's parameters, and the matrix products of its training step at 2 FLOPs a multiply-add.

The FLOPs leave out embeddings, norms, softmax, biases and activations, and count causal attention as the whole square.
A tensor is live if the backward pass needs its gradient: if it trains, or something before it does.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from models.base import Sizes
from models.loop import Run
from models.settings import TransformerSettings
from models.transformer import position_rows


def count_parameters(settings: TransformerSettings, sizes: Sizes, most_unrolls: int, cross: bool = False) -> int:
    width = settings.width
    embedding_width = settings.embedding_width or width

    def linear(inputs: int, outputs: int) -> int:
        return (inputs + 1) * outputs

    def norm(features: int) -> int:
        return features if settings.normalizer == "rms" else 2 * features

    sublayer_norms = (2 if settings.norm == "sandwich" else 1) * norm(width)
    attention = 4 * linear(width, width) + sublayer_norms

    def mlp(size: int, hidden: int) -> int:
        return _mlp_inputs(settings) * linear(size, hidden) + linear(hidden, size) + sublayer_norms

    mixer = mlp(sizes.length, settings.mixer_hidden(sizes.length)) if settings.mixer == "mlp" else attention
    block = mixer + cross * attention + mlp(width, settings.hidden)

    looped = settings.depth * (1 if settings.tied else most_unrolls)
    total = (settings.stem + looped + settings.coda) * block + linear(width, sizes.outputs)
    total += linear(sizes.channels, embedding_width) if sizes.channels else 0
    total += 0 if settings.tie_embeddings else sizes.vocabulary * embedding_width
    total += norm(embedding_width if settings.norm == "post" else width)  # after the embeddings, or before the head
    total += position_rows(settings, sizes) * embedding_width
    if settings.embedding_width:
        total += linear(embedding_width, width)
    if settings.unroll_embeddings:
        total += most_unrolls * width
    if settings.unroll_norm:
        total += norm(width)
    if settings.input_injection == "concat":
        total += linear(2 * width, width)
    if settings.update == "gate":
        total += linear(2 * width, width)
    return total


def _mlp_inputs(settings: TransformerSettings) -> int:
    return 2 if settings.activation == "swiglu" else 1


class EncoderOutput(NamedTuple):
    """What a decoder attends to. A model without an encoder has one of length 0."""

    length: int = 0
    live: bool = False


def count_training_flops(
    settings: TransformerSettings,
    sizes: Sizes,
    run: Run,
    frozen: Collection[str],
    encoded: EncoderOutput,
) -> int:
    """Those of one example. `frozen` names parts."""
    not_differentiated = _Blocks(settings, False, encoded._replace(live=False), _Context())
    reaches_the_input = not run.untrained or bool(settings.input_injection) or settings.frozen_context
    stem = _Blocks(settings, "stem" not in frozen, encoded, _Context()) if reaches_the_input else not_differentiated

    live = "embeddings" not in frozen and reaches_the_input
    total = _product(sizes.length * (settings.embedding_width or 0) * settings.width, live, live)
    total += _product(sizes.length * sizes.channels * (settings.embedding_width or settings.width), False, live)
    if settings.stem:
        total += stem.in_a_row(settings.stem, sizes.length, live) + settings.stem * stem.keys_and_values_computed_once()
        live = stem.output_live(live)

    # From here on, `live` is said of the loop's input.
    length = sizes.answers if settings.frozen_context else sizes.length
    context = _Context(sizes.length - sizes.answers, live) if settings.frozen_context else _Context()
    looped = _Blocks(settings, "looped" not in frozen, encoded, context)
    coda = _Blocks(settings, "coda" not in frozen, encoded, context)
    untrained = replace(not_differentiated, context=_Context(context.length))
    if settings.tied:
        total += settings.depth * looped.keys_and_values_computed_once()
    else:
        total += settings.depth * run.untrained * untrained.keys_and_values_computed_once()
        total += settings.depth * (run.unrolls - run.untrained) * looped.keys_and_values_computed_once()
    total += settings.coda * coda.keys_and_values_computed_once()

    total += run.untrained * untrained.unroll(length, False)
    first_live = live and (bool(settings.input_injection) or not run.untrained)
    later_live = looped.output_live(first_live)
    total += looped.unroll(length, first_live) + (run.unrolls - run.untrained - 1) * looped.unroll(length, later_live)

    def readout(live: bool) -> int:
        head_trains = "head" not in frozen
        in_the_coda = coda.in_a_row(settings.coda, length, live) if settings.coda else 0
        live = coda.output_live(live) if settings.coda else live
        head = sizes.answers * settings.width * sizes.outputs
        return in_the_coda + _product(head, live or (head_trains and settings.norm != "post"), head_trains)

    trained_readouts = min(run.readouts, run.unrolls - run.untrained)
    return total + trained_readouts * readout(later_live) + (run.readouts - trained_readouts) * readout(False)


def _product(multiply_adds: int, first_live: bool, second_live: bool) -> int:
    """One product forwards, and one backwards for each live factor."""
    return 2 * multiply_adds * (1 + first_live + second_live)


class _Context(NamedTuple):
    """A frozen context. Blocks that attend to their own input have one of length 0."""

    length: int = 0
    live: bool = False


@dataclass(frozen=True)
class _Blocks:
    """Blocks that all train, or are all frozen. `live` is always said of their input."""

    settings: TransformerSettings
    train: bool
    encoded: EncoderOutput
    context: _Context

    def unroll(self, length: int, live: bool) -> int:
        """`live` is said of the state and the injected input together."""
        live = live or (self.train and self.settings.unroll_embeddings)
        of_two_states = 2 * length * self.settings.width**2
        gate = _product(of_two_states, self.output_live(live), self.train) if self.settings.update == "gate" else 0
        if self.settings.input_injection != "concat":
            return gate + self.in_a_row(self.settings.depth, length, live)
        injection = _product(of_two_states, live, self.train)
        return gate + injection + self.in_a_row(self.settings.depth, length, live or self.train)

    def in_a_row(self, count: int, length: int, live: bool) -> int:
        return self._block(length, live) + (count - 1) * self._block(length, self.output_live(live))

    def keys_and_values_computed_once(self) -> int:
        of_the_encoder = 2 * _product(self.encoded.length * self.settings.width**2, self.encoded.live, self.train)
        return of_the_encoder + self._keys_and_values(*self.context)

    def output_live(self, live: bool) -> bool:
        return live or self.train or self.encoded.live or self.context.live

    def _block(self, length: int, live: bool) -> int:
        if self.settings.mixer == "mlp":
            total = self._position_mlp(length, live)
        elif self.context.length:
            total = self._attention(length, self.context.length, live, self.context.live)
        else:
            total = self._keys_and_values(length, live) + self._attention(length, length, live, live)
        if self.encoded.length:
            total += self._attention(length, self.encoded.length, live or self.train, self.encoded.live)
        mlp = length * self.settings.width * self.settings.hidden
        return total + (_mlp_inputs(self.settings) + 1) * _product(mlp, self.output_live(live), self.train)

    def _position_mlp(self, length: int, live: bool) -> int:
        layer = self.settings.width * length * self.settings.mixer_hidden(length)
        inwards = _mlp_inputs(self.settings) * _product(layer, self._normed_live(live), self.train)
        return inwards + _product(layer, live or self.train, self.train)

    def _keys_and_values(self, keys: int, live: bool) -> int:
        return 2 * _product(keys * self.settings.width**2, self._normed_live(live), self.train)

    def _normed_live(self, live: bool) -> bool:
        return live or (self.train and self.settings.norm != "post")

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
