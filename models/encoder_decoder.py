"""Two transformers: one reads the question, and the other writes the answer while it attends to the first."""

from typing import NamedTuple

from torch import Tensor, nn

from models.base import Inputs
from models.loop import Run
from models.transformer import Transformer


class _Part(NamedTuple):
    """One side's inputs. Every position of it is read."""

    tokens: Tensor
    positions: None = None

    @property
    def answers(self) -> int:
        return self.tokens.shape[1]


def question(inputs: Inputs) -> Inputs:
    return _Part(inputs.tokens[:, : -inputs.answers])


def answer_so_far(inputs: Inputs) -> Inputs:
    return _Part(inputs.tokens[:, -inputs.answers :])


class EncoderDecoder(nn.Module):
    def __init__(self, encoder: Transformer, decoder: Transformer, looped: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.looped = looped

    def forward(self, inputs: Inputs, unrolls: int | Run, every_unroll: bool = False) -> Tensor:
        run = Run.of(unrolls, every_unroll)
        encoded = self.encode(inputs, run)
        return self.decoder(answer_so_far(inputs), side_run("decoder", self.looped, run), encoder_output=encoded)

    def encode(self, inputs: Inputs, run: Run) -> Tensor:
        """[examples, question length, width]."""
        return self.encoder(question(inputs), side_run("encoder", self.looped, run))[0]


def side_run(side: str, looped: str, run: Run) -> Run:
    if looped not in (side, "both"):
        return Run(1)
    return run if side == "decoder" else run._replace(readouts=1)
