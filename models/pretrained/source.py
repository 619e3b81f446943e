"""A pretrained model taken apart into its layers and its two ends, with a check that the parts give its logits."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from models.pretrained.ends import Ends

M = TypeVar("M", bound=nn.Module)

TOLERANCE = 1e-4
"""The most by which two logits may differ and still count as equal."""
_TOKENS_TRIED = 6


class Source:
    """A pretrained model in parts. Its weights never change: a network takes copies of the parts that it uses."""

    def __init__(self, model: Any, start_tokens: Sequence[int] = ()) -> None:
        """Takes a `transformers` model apart, in place. `start_tokens` are what its tokenizer puts before a text.

        Raises ValueError if the model cannot be looped. The message continues a sentence that begins with its name.
        """
        model.eval().requires_grad_(False)
        self.start_tokens = list(start_tokens)
        self.config = model.config.get_text_config(decoder=True)
        self.longest_input: int | None = getattr(self.config, "max_position_embeddings", None)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        path = _find_layers(model, getattr(self.config, "num_hidden_layers", 0))
        self.layers: list[nn.Module] = list(model.get_submodule(path))

        tokens = self.some_tokens(_TOKENS_TRIED)
        logits, first_output = _run_original(model, self.layers[0], tokens)
        _check_is_causal(model, tokens, logits)
        extra_outputs = None if isinstance(first_output, Tensor) else len(first_output) - 1
        self.ends = Ends(model, path, extra_outputs)
        self.width = self._checked_width(tokens, logits)
        self.rows: int = logits.shape[-1]
        """The number of logits, which can be more than the tokenizer has tokens."""
        self.embedding_weights = self._weights_used_by(lambda: self.ends.embed(tokens)[0])
        self.head_weights = self._weights_used_by(lambda: self.ends.logits(torch.zeros(1, self.width)))

    def some_tokens(self, length: int) -> Tensor:
        """Arbitrary tokens, [1, length], which are the same at every call."""
        return torch.randint(self.vocabulary, (1, length), generator=torch.Generator().manual_seed(0))

    def copy_of(self, part: M) -> M:
        """A trainable copy of the ends or of a layer. It is on torch's default device, which may be `meta`."""
        # `deepcopy` takes these in place of the originals, so the configs are shared and the weights are new.
        copies: dict[int, Any] = {id(self.config): self.config, id(self.ends.model.config): self.ends.model.config}
        for weight in part.parameters():
            copies[id(weight)] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype).copy_(weight))
        return copy.deepcopy(part, copies)

    def _checked_width(self, tokens: Tensor, expected: Tensor) -> int:
        """Checks that the parts, run one by one, give the `expected` logits. Returns the hidden states' width."""
        problem = "is more than a list of layers that each hand one state on"
        try:
            x, calls = self.ends.embed(tokens)
            for layer, call in zip(self.layers, calls, strict=True):
                x = call.apply(layer, x)
            difference = float((self.ends.logits(x) - expected).abs().max())
        except Exception as error:  # an architecture that we do not know can raise anything
            raise ValueError(f"{problem}: run one by one, they raise {type(error).__name__}: {error}") from None
        if not difference <= TOLERANCE:  # NaN fails too
            raise ValueError(f"{problem}: run one by one, they give logits that are off by {difference:.2g}")
        return x.shape[-1]

    def _weights_used_by(self, compute: Any) -> dict[str, Tensor]:
        """The weights of the ends that the result of `compute()` depends on. A tied one has all its names."""
        weights = list(self.ends.parameters())
        with trainable(weights), torch.enable_grad():
            used = _leaves_of(compute())
        return {name: weight for name, weight in self.ends.named_parameters(remove_duplicate=False) if weight in used}


@contextmanager
def trainable(weights: Sequence[Tensor]) -> Iterator[None]:
    """Makes these weights of a source require gradients for the length of a `with` block."""
    for weight in weights:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(False)


def _leaves_of(result: Tensor) -> set[Tensor]:
    """The tensors that would get a gradient from `result`, found by walking its autograd graph."""
    leaves = set()
    pending: list[Any] = [result.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.add(node.variable)
            pending += [earlier for earlier, _ in node.next_functions]
    return leaves


def _find_layers(model: nn.Module, count: int) -> str:
    """The path of the model's list of layers: of its module lists of length `count`, the one with most weights."""
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    }
    if not sizes:
        raise ValueError("has no one list of its layers")
    return max(sizes, key=sizes.__getitem__)


def _run_original(model: Any, first_layer: nn.Module, tokens: Tensor) -> tuple[Tensor, Any]:
    """The unchanged model's logits, [1, length, rows], and what its first layer returns on the way."""
    outputs = []
    with first_layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
        logits = model(input_ids=tokens, use_cache=False).logits
    if not outputs:
        raise ValueError("does not call the layers in its list")
    return logits, outputs[0]


def _check_is_causal(model: Any, tokens: Tensor, logits: Tensor) -> None:
    changed = tokens.clone()
    changed[:, -1] = (changed[:, -1] + 1) % model.get_input_embeddings().weight.shape[0]
    other_logits = model(input_ids=changed, use_cache=False).logits
    if not torch.allclose(logits[:, :-1], other_logits[:, :-1], rtol=TOLERANCE, atol=TOLERANCE):
        raise ValueError("is an encoder: its positions see later tokens, so it cannot be scored on the next one")
