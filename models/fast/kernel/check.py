"""Trusts a build of the kernel only once it has given the reference's results on this machine."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.backend import Backend
from models.catalog import MODELS
from models.fast.kernel.backend import Kernel
from models.fast.kernel.build import BuildFailed, Library, load_library
from models.loop import Run
from models.loss import Targets

_UNEVEN = {"width": 18, "mlp_width": 32, "heads": 2, "zero_init": False}  # sizes that fill no vector evenly
# Between them, these have every operation and every kind of attention.
_MODELS: list[dict[str, Any]] = [
    {"kind": "encoder_decoder", "encoder": {"depth": 1}, "decoder": {"depth": 1}},
    {"kind": "transformer", "positions": "alibi", "input_injection": "concat", "initial_state": "random"},
    {"kind": "transformer", "positions": "rotary", "heads": 3, "normalizer": "rms", "activation": "swiglu"},
]


class _Sizes(NamedTuple):
    vocabulary: int = 7
    length: int = 11
    outputs: int = 5
    answers: int = 4
    hardest: int = 1
    stride: int = 1
    ordered: bool = True
    causal: bool = True


class _Examples(NamedTuple):
    tokens: Tensor
    answers: int
    positions: None = None

    def rows(self, which: slice) -> "_Examples":
        return self._replace(tokens=self.tokens[which])


@cache
def checked_library() -> tuple[Library | None, str]:
    """The library, or else what a user can do to get it. A process asks only once."""
    try:
        library = load_library()
    except BuildFailed as error:
        return None, str(error)
    if not agrees_with_the_reference(library):
        return None, "The kernel that this compiler built gives wrong results: name another g++ or clang++ in CXX."
    return library, ""


def agrees_with_the_reference(library: Library) -> bool:
    return all(_agrees_on(library, settings) for settings in _MODELS)


def _agrees_on(library: Library, settings: dict[str, Any]) -> bool:
    sizes = _Sizes()
    examples = 19
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = MODELS[settings["kind"]].model_validate(_UNEVEN | settings).build(sizes)
        inputs = _Examples(torch.randint(sizes.vocabulary, (examples, sizes.length)), sizes.answers)
        targets = Targets(torch.randint(sizes.outputs, (examples, sizes.answers, 1)))

        results = []
        for backend in (Backend(network), Kernel(network, library)):
            loss, gradients, _ = backend.differentiator(list(network.parameters()))(inputs, Run(1), targets)
            results.append(torch.cat([each.flatten() for each in (loss, backend.logits(inputs, 1), *gradients)]))
    return torch.allclose(results[0], results[1], rtol=1e-3, atol=1e-5)
