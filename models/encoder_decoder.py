"""Two transformers: one reads the question, and the other writes the answer while it attends to the first."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from models.attention import Memory
from models.base import Inputs, Loop, Sizes
from models.block import Block
from models.config import BlockSettings, TransformerConfig
from models.transformer import Transformer


class Side(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: int = Field(2, ge=1, le=1024, description="Its blocks; those inside the loop, if it is looped.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks before those.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="In place of model.mlp_width.")


@dataclass(frozen=True)
class _Sizes:
    vocabulary: int
    length: int
    answers: int
    outputs: int
    hardest: int
    ordered: bool
    causal: bool
    stride: int = 1


class EncoderDecoderConfig(BlockSettings):
    kind: Literal["encoder_decoder"] = "encoder_decoder"
    encoder: Side = Field(Side(), description="The side that reads the question.")
    decoder: Side = Field(Side(), description="The side that writes the answer.")
    looped: Literal["decoder", "encoder", "both"] = Field("decoder", description="The side that the loop applies to.")

    def side(self, name: str, sizes: Sizes) -> tuple[TransformerConfig, Sizes]:
        own = getattr(self, name).model_dump(exclude_none=True)
        shared = {setting: getattr(self, setting) for setting in BlockSettings.model_fields if setting != "kind"}
        config = TransformerConfig(**shared | own | ({} if self.looped in (name, "both") else {"loop": Loop()}))
        writes = name == "decoder"
        length = sizes.answers if writes else sizes.length - sizes.answers
        ordered = writes or sizes.ordered
        return config, _Sizes(sizes.vocabulary, length, length, writes * sizes.outputs, sizes.hardest, ordered, writes)

    def unrolls_of(self, name: str, unrolls: int) -> int:
        return unrolls if self.looped in (name, "both") else 1

    def build(self, sizes: Sizes) -> nn.Module:
        return EncoderDecoder(self, sizes)

    def parts(self) -> dict[str, tuple[str, ...]]:
        return {"encoder": ("encoder",), "decoder": ("decoder",)}

    def parameters(self, sizes: Sizes) -> int:
        (encoder, reads), (decoder, writes) = (self.side(name, sizes) for name in self.parts())
        return encoder.parameters(reads) + decoder.parameters(writes, cross=True)

    def training_flops(self, sizes: Sizes, unrolls: int, every_unroll: bool, frozen: Collection[str] = ()) -> int:
        total = 0
        for name, source in (("encoder", 0), ("decoder", sizes.length - sizes.answers)):
            config, own = self.side(name, sizes)
            still, live = config.parts() if name in frozen else (), bool(source) and "encoder" not in frozen
            total += config.training_flops(own, self.unrolls_of(name, unrolls), every_unroll, still, source, live)
        return total

    def check_fits(self, sizes: Sizes) -> None:
        if not sizes.causal:
            raise ValueError("an encoder_decoder needs a task whose answer is written token by token")

    def most_readouts(self, sizes: Sizes) -> int:
        return self.unrolls_of("decoder", self.most_unrolls(sizes))

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1:
            idle["looped"] = "the model has one unroll"
        return idle


class EncoderDecoder(nn.Module):
    def __init__(self, config: EncoderDecoderConfig, sizes: Sizes) -> None:
        super().__init__()
        self.config, self.question = config, sizes.length - sizes.answers
        self.encoder = Transformer(*config.side("encoder", sizes))
        self.decoder = Transformer(*config.side("decoder", sizes), cross=True)
        self.edit: Callable[[Tensor], Tensor] = lambda states: states
        """What happens to the encoder's output on its way to the decoder: a place for interventions."""

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        sources, x = self._sources(inputs.tokens, unrolls), self.decoder.embed(inputs.tokens[:, self.question :])
        return self.decoder.run(x, len(x), self.config.unrolls_of("decoder", unrolls), every_unroll, sources)

    def encode(self, tokens: Tensor, unrolls: int) -> Tensor:
        """[length, examples, width]."""
        x = self.encoder.embed(tokens[:, : self.question])
        return self.encoder.run(x, len(x), self.config.unrolls_of("encoder", unrolls))[0].transpose(0, 1)

    def layers(self, tokens: Tensor, unrolls: int) -> Tensor:
        """[layers, length, examples, width]: the encoder's input to each block that it applies, then its output."""
        inputs: list[Tensor] = []
        hooks = [
            block.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
            for block in [*self.encoder.stem, *self.encoder.looped]
        ]
        try:
            output = self.encode(tokens, unrolls)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.stack([*inputs, output])

    def decoding(self, unrolls: int) -> Callable[[Tensor], Tensor]:
        """As the transformer's. The first call is given the whole question."""
        write = None

        def advance(tokens: Tensor) -> Tensor:
            nonlocal write
            if write is None:
                write = self.decoder.decoding(
                    self.config.unrolls_of("decoder", unrolls), self._sources(tokens, unrolls)
                )
                tokens = tokens[:, self.question :]
            return write(tokens)

        return advance

    def _sources(self, tokens: Tensor, unrolls: int) -> dict[Block, Memory]:
        states = self.edit(self.encode(tokens, unrolls))
        return {block: block.cross.remember(states) for block in [*self.decoder.stem, *self.decoder.looped]}
