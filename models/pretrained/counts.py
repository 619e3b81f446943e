"""The parameters and FLOPs of a looped pretrained model.

Torch's FLOP counter runs one layer of each shape, the embeddings and the head. A configuration's FLOPs are a sum of
those counts. What a backward pass costs depends on two flags. `trains` says that a module's weights need gradients.
`live` says that its input needs a gradient, because something before the module trains.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache

import torch
from torch import Tensor

from models.base import Sizes
from models.counter import flops_of
from models.loop import Run
from models.pretrained.settings import PretrainedSettings
from models.pretrained.source import Source, trainable

_STRIDE = 256
"""An input longer than three strides is not run. Its FLOPs are extrapolated from one, two and three strides."""


class Counts:
    """Counts parameters and FLOPs for any loop over one source. What it has measured is cached."""

    def __init__(self, source: Source) -> None:
        self._source = source
        shapes = [(type(layer), *(weight.shape for weight in layer.parameters())) for layer in source.layers]
        self._first_of_same_shape = [shapes.index(shape) for shape in shapes]
        self._layer_sizes = [_size(layer.parameters()) for layer in source.layers]
        self._layer_flops = cache(self._count_layer)
        self._embedding_flops = cache(self._count_embeddings)
        self._head_flops = cache(self._count_head)

    def parameters(self, settings: PretrainedSettings, unrolls: int, gates: int, parts: Collection[str]) -> int:
        """The number of parameters in these parts. A weight that two of them share counts once.

        `unrolls` is the number of copies in an untied loop, and `gates` is 1 for a loop that halts, else 0.
        """
        source = self._source
        window = settings.window(len(source.layers))
        stem, looped, coda = (sum(self._layer_sizes[number] for number in numbers) for numbers in window)
        looped *= 1 if settings.tied else unrolls
        if settings.input_injection:
            looped += 2 * source.width**2
        looped += gates * (source.width + 1)
        in_layers = {"stem": stem, "looped": looped, "coda": coda}
        in_ends = {"embeddings": source.embedding_weights, "head": source.head_weights}
        weights = {weight for part in parts for weight in in_ends.get(part, {}).values()}
        return _size(weights) + sum(in_layers.get(part, 0) for part in parts)

    def flops(self, settings: PretrainedSettings, sizes: Sizes, run: Run, frozen: Collection[str]) -> int:
        """FLOPs of one example's forward pass, and of the backward pass to the parts that are not `frozen`."""
        source = self._source
        window = settings.window(len(source.layers))
        length = len(source.start_tokens) + sizes.length
        loop_trains = "looped" not in frozen

        def layers(numbers: range, live: bool, trains: bool) -> int:
            total = 0
            for number in numbers:
                total += _at_length(self._layer_flops, length, self._first_of_same_shape[number], live, trains)
                live = live or trains
            return total

        def unroll(live: bool, trains: bool) -> int:
            if not settings.input_injection:
                return layers(window.looped, live, trains)
            # A product of [length, 2 * width] and [2 * width, width]: once forward, and once for each gradient.
            injection = 2 * length * 2 * source.width**2 * (1 + live + trains)
            return injection + layers(window.looped, live or trains, trains)

        def readout(live: bool) -> int:
            coda_trains = "coda" not in frozen and bool(window.coda)
            head_live = live or coda_trains
            gates = 2 * sizes.answers * source.width * (sizes.outputs - source.rows) * (1 + head_live + loop_trains)
            head = _at_length(self._head_flops, sizes.answers, head_live, "head" not in frozen, stride=1)
            return layers(window.coda, live, coda_trains) + head + gates

        # With truncated backpropagation, gradients reach the stem only through the input injection.
        reaches_the_input = not run.untrained or bool(settings.input_injection)
        embeddings_train = reaches_the_input and "embeddings" not in frozen
        stem_trains = reaches_the_input and "stem" not in frozen and bool(window.stem)
        total = _at_length(self._embedding_flops, length, embeddings_train)
        total += layers(window.stem, embeddings_train, stem_trains)

        first_live = embeddings_train or stem_trains
        later_live = first_live or loop_trains
        trained_unrolls = run.unrolls - run.untrained
        total += run.untrained * unroll(False, False)
        total += unroll(first_live, loop_trains) + (trained_unrolls - 1) * unroll(later_live, loop_trains)
        trained_readouts = min(run.readouts, trained_unrolls)
        return total + trained_readouts * readout(later_live) + (run.readouts - trained_readouts) * readout(False)

    def _count_embeddings(self, length: int, trains: bool) -> int:
        source = self._source
        weights = set(source.embedding_weights.values()) if trains else ()
        return _count(lambda: source.ends.embed(source.some_tokens(length))[0], weights)

    def _count_layer(self, length: int, number: int, live: bool, trains: bool) -> int:
        layer = self._source.layers[number]
        x, calls = self._source.ends.embed(self._source.some_tokens(length))
        inputs = [x] if live else []
        weights = layer.parameters() if trains else ()
        return _count(lambda: calls[number].apply(layer, x), [*inputs, *weights])

    def _count_head(self, answers: int, live: bool, trains: bool) -> int:
        x = torch.zeros(answers, self._source.width)
        weights = set(self._source.head_weights.values()) if trains else ()
        inputs = [x] if live else []
        return _count(lambda: self._source.ends.logits(x), [*inputs, *weights])


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _count(forward: Callable[[], Tensor], differentiated: Iterable[Tensor]) -> int:
    """The FLOPs of `forward()`, and of the backward pass to the `differentiated` tensors."""
    tensors = list(differentiated)
    with trainable(tensors):
        return flops_of(forward, tensors)


def _at_length(count: Callable[..., int], length: int, *more: object, stride: int = _STRIDE) -> int:
    """The value of `count(length, *more)`, without running a long input.

    FLOPs are a quadratic function of the length, so three counts give all others by Newton's interpolation formula.
    """
    if length <= 3 * stride:
        return count(length, *more)
    first, second, third = (count(steps * stride, *more) for steps in (1, 2, 3))
    past_first = length - stride
    # Both terms are written over the common denominator 2 * stride**2, so that the arithmetic stays in integers.
    linear = (second - first) * past_first * 2 * stride
    quadratic = (third - 2 * second + first) * past_first * (past_first - stride)
    return first + (linear + quadratic) // (2 * stride**2)
