"""Two transformers: one reads the question, and the other writes the answer while it attends to the first."""

from typing import NamedTuple

from torch import Tensor, nn

from models.base import Inputs
from models.transformer import Transformer


class _Part(NamedTuple):
    """The question or the answer so far, as one side's inputs. Every position of it is read."""

    tokens: Tensor
    positions: None = None

    @property
    def answers(self) -> int:
        return self.tokens.shape[1]


class EncoderDecoder(nn.Module):
    def __init__(self, encoder: Transformer, decoder: Transformer, question_length: int, looped: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.question_length = question_length
        self.looped = looped

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        encoder_output = self.encode(inputs.tokens, unrolls)
        answer_so_far = _Part(inputs.tokens[:, self.question_length :])
        return self.decoder(answer_so_far, side_unrolls("decoder", self.looped, unrolls), every_unroll, encoder_output)

    def encode(self, tokens: Tensor, unrolls: int) -> Tensor:
        """[examples, question length, width]."""
        question = _Part(tokens[:, : self.question_length])
        return self.encoder(question, side_unrolls("encoder", self.looped, unrolls))[0]


def side_unrolls(side: str, looped: str, unrolls: int) -> int:
    return unrolls if looped in (side, "both") else 1
