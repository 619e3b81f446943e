"""Our transformer with one layer changed: attention weighs its keys by a ReLU, in place of a softmax."""

from typing import Literal

from torch import Tensor

from study.plugin import Attention, Block, TransformerConfig


class ReluAttention(Attention):
    def mix(self, scores: Tensor) -> Tensor:  # [examples, heads, queries, keys]
        return scores.relu() / scores.shape[-1]


class ReluBlock(Block):
    attention_class = ReluAttention


class ReluTransformer(TransformerConfig):
    kind: Literal["relu_transformer"] = "relu_transformer"
    block_class = ReluBlock
