"""Formulas for a transformer's parameter count, and for the FLOPs of its training step.

The FLOPs are those of the matrix products, at 2 FLOPs a multiply-add. They leave out embeddings, norms, softmax, biases
and activations, and count causal attention as the whole square.

A tensor is called live if the backward pass needs its gradient, as with torch's `requires_grad`: it is a trainable
parameter, or is computed from one.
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
        return _up_projections(settings) * linear(size, hidden) + linear(hidden, size) + sublayer_norms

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


def _up_projections(settings: TransformerSettings) -> int:
    """The number of linear layers that read an MLP's input. SwiGLU has a second one for its gate."""
    return 2 if settings.activation == "swiglu" else 1


class EncoderOutput(NamedTuple):
    """The encoder output that a decoder attends to. Its length is 0 in a model without an encoder."""

    length: int = 0
    live: bool = False


def count_training_flops(
    settings: TransformerSettings,
    sizes: Sizes,
    run: Run,
    frozen: Collection[str],
    encoded: EncoderOutput,
) -> int:
    """FLOPs of one example's forward and backward pass. `frozen` names the parts that do not train."""
    not_differentiated = _Blocks(settings, False, encoded._replace(live=False), _Context())
    # Untrained unrolls cut the gradient off from the loop's input, unless later unrolls read that input again.
    reaches_the_input = not run.untrained or bool(settings.input_injection) or settings.frozen_context
    stem = _Blocks(settings, "stem" not in frozen, encoded, _Context()) if reaches_the_input else not_differentiated

    # The embeddings and the stem.
    live = "embeddings" not in frozen and reaches_the_input
    total = _matmul_flops(sizes.length * (settings.embedding_width or 0) * settings.width, live, live)
    total += _matmul_flops(sizes.length * sizes.channels * (settings.embedding_width or settings.width), False, live)
    if settings.stem:
        total += stem.sequence(settings.stem, sizes.length, live) + settings.stem * stem.keys_and_values_computed_once()
        live = stem.output_live(live)

    # The keys and values that do not depend on the loop's state. From here on, `live` describes the loop's input.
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

    # The unrolls: the untrained ones, the first trained one, and the rest.
    total += run.untrained * untrained.unroll(length, False)
    first_live = live and (bool(settings.input_injection) or not run.untrained)
    later_live = looped.output_live(first_live)
    total += looped.unroll(length, first_live)
    total += (run.unrolls - run.untrained - 1) * looped.unroll(length, later_live)

    def readout(live: bool) -> int:
        head_trains = "head" not in frozen
        in_the_coda = coda.sequence(settings.coda, length, live) if settings.coda else 0
        live = coda.output_live(live) if settings.coda else live
        head = sizes.answers * settings.width * sizes.outputs
        head_norm_trains = head_trains and settings.norm != "post"
        return in_the_coda + _matmul_flops(head, live or head_norm_trains, head_trains)

    trained_readouts = min(run.readouts, run.unrolls - run.untrained)
    return total + trained_readouts * readout(later_live) + (run.readouts - trained_readouts) * readout(False)


def _matmul_flops(multiply_adds: int, first_live: bool, second_live: bool) -> int:
    """FLOPs of a matrix product: once in the forward pass, and once in the backward pass for each live factor."""
    return 2 * multiply_adds * (1 + first_live + second_live)


class _Context(NamedTuple):
    """The context of the setting `frozen_context`. Its length is 0 for blocks that attend to their own input."""

    length: int = 0
    live: bool = False


@dataclass(frozen=True)
class _Blocks:
    """FLOP formulas for blocks that all train or are all frozen. `live` says whether their input is live."""

    settings: TransformerSettings
    train: bool
    encoded: EncoderOutput
    context: _Context

    def unroll(self, length: int, live: bool) -> int:
        """FLOPs of one unroll. `live` says whether the state or the injected input is live."""
        live = live or (self.train and self.settings.unroll_embeddings)
        concat_projection = 2 * length * self.settings.width**2
        gate = (
            _matmul_flops(concat_projection, self.output_live(live), self.train)
            if self.settings.update == "gate"
            else 0
        )
        if self.settings.input_injection != "concat":
            return gate + self.sequence(self.settings.depth, length, live)
        injection = _matmul_flops(concat_projection, live, self.train)
        return gate + injection + self.sequence(self.settings.depth, length, live or self.train)

    def sequence(self, count: int, length: int, live: bool) -> int:
        """FLOPs of `count` consecutive blocks."""
        return self._block(length, live) + (count - 1) * self._block(length, self.output_live(live))

    def keys_and_values_computed_once(self) -> int:
        """FLOPs of one block's keys and values for the encoder's output and for a frozen context."""
        encoder_flops = 2 * _matmul_flops(self.encoded.length * self.settings.width**2, self.encoded.live, self.train)
        return encoder_flops + self._keys_and_values(*self.context)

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
        return total + (_up_projections(self.settings) + 1) * _matmul_flops(mlp, self.output_live(live), self.train)

    def _position_mlp(self, length: int, live: bool) -> int:
        layer = self.settings.width * length * self.settings.mixer_hidden(length)
        up_flops = _up_projections(self.settings) * _matmul_flops(layer, self._normed_live(live), self.train)
        return up_flops + _matmul_flops(layer, live or self.train, self.train)

    def _keys_and_values(self, keys: int, live: bool) -> int:
        return 2 * _matmul_flops(keys * self.settings.width**2, self._normed_live(live), self.train)

    def _normed_live(self, live: bool) -> bool:
        """Whether a sublayer's input is live. A trainable pre-norm makes it so even if the block's input is not."""
        return live or (self.train and self.settings.norm != "post")

    def _attention(self, queries: int, keys: int, live: bool, context_live: bool) -> int:
        """FLOPs of an attention layer, without the projections of its keys and values."""
        queries_live = live or self.train
        keys_live = context_live or self.train
        projection = queries * self.settings.width**2
        pairs = queries * keys * self.settings.width
        return (
            _matmul_flops(projection, self._normed_live(live), self.train)  # the queries
            + _matmul_flops(pairs, queries_live, keys_live)  # the scores
            + _matmul_flops(pairs, queries_live or keys_live, keys_live)  # the weighted values
            + _matmul_flops(projection, queries_live or keys_live, self.train)  # the output
        )
