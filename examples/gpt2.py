"""Hugging Face's GPT-2 as a model of a study, trained from scratch. It needs `pip install transformers`."""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model

from study.plugin import Inputs, ModelConfig, Sizes


class Network(nn.Module):
    def __init__(self, config: GPT2Config, outputs: int) -> None:
        super().__init__()
        self.body = GPT2Model(config)
        self.head = nn.Linear(config.n_embd, outputs)

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        states = self.body(inputs.tokens).last_hidden_state  # [examples, length, width]
        return self.head(states[None, :, -inputs.answers :])  # [1, examples, answers, outputs]


class Gpt2(ModelConfig):
    kind: Literal["gpt2"] = "gpt2"
    width: int = Field(64, ge=1)
    layers: int = Field(2, ge=1)
    heads: int = Field(4, ge=1)

    def build(self, sizes: Sizes) -> nn.Module:
        config = GPT2Config(
            vocab_size=sizes.vocabulary,
            n_positions=sizes.length,
            n_embd=self.width,
            n_layer=self.layers,
            n_head=self.heads,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            initializer_range=self.width**-0.5,  # the default of 0.02 suits a width of hundreds
            use_cache=False,
            bos_token_id=None,
            eos_token_id=None,
        )
        return Network(config, sizes.outputs)
