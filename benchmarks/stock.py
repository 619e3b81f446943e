"""The models that a researcher would write instead of ours, from torch's and Hugging Face's layers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from models.block import Block
from models.encoder_decoder import EncoderDecoder
from models.layers import Attention, PositionMLP
from models.transformer import Transformer
from search_spaces.spec.trial import TrialConfig


def _copy_attention(ours: Attention, theirs: nn.MultiheadAttention) -> None:
    projections = (ours.query, ours.key, ours.value)
    theirs.in_proj_weight.data = torch.cat([projection.weight.detach() for projection in projections])
    theirs.in_proj_bias.data = torch.cat([projection.bias.detach() for projection in projections])
    theirs.out_proj.load_state_dict(ours.out.state_dict())


class _MixerLayer(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.across = nn.Sequential(block.attention.up, nn.GELU(), block.attention.down)
        self.norm1, self.norm2, self.linear1, self.linear2 = block.attention_norm, block.mlp_norm, block.up, block.down

    def forward(self, x: Tensor, mask: None, is_causal: bool) -> Tensor:
        x = x + self.across(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.linear2(nn.functional.gelu(self.linear1(self.norm2(x))))


def _layer(block: Block) -> nn.Module:
    block, cross = copy.deepcopy(block), hasattr(block, "cross")
    if isinstance(block.attention, PositionMLP):
        return _MixerLayer(block)
    kind = nn.TransformerDecoderLayer if cross else nn.TransformerEncoderLayer
    sizes = block.up.in_features, block.attention.heads, block.up.out_features
    layer = kind(
        *sizes, dropout=0.0, activation="gelu", batch_first=True, norm_first=True, device=block.up.weight.device
    )
    _copy_attention(block.attention, layer.self_attn)
    layer.linear1, layer.linear2, layer.norm1, layer.norm2 = block.up, block.down, block.attention_norm, block.mlp_norm
    if cross:
        _copy_attention(block.cross, layer.multihead_attn)
        layer.norm2, layer.norm3 = block.cross_norm, block.mlp_norm
    return layer


class _Stack(nn.Module):
    def __init__(self, ours: Transformer, unrolls: int) -> None:
        super().__init__()
        self.unrolls, self.causal = unrolls, getattr(ours.looped[0].attention, "causal", False)
        self.tokens, self.positions = copy.deepcopy((ours.tokens, ours.positions))
        self.layers = nn.ModuleList(map(_layer, ours.looped))
        self.head = copy.deepcopy(nn.Sequential(ours.head_norm, ours.head))
        self.injects, self.unroll_norm = ours.initial_state is not None, copy.deepcopy(ours.unroll_norm)

    def forward(self, tokens: Tensor, answers: int, source: Tensor | None = None) -> Tensor:
        x = self.tokens(tokens) if tokens.dim() == 2 else self.tokens(tokens).sum(2)
        x = x + self.positions.weight if self.positions else x
        mask = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1) if self.causal else None
        embedded, x = x, torch.zeros_like(x) if self.injects else x
        for _ in range(self.unrolls):
            x = x + embedded if self.injects else x
            for layer in self.layers:
                x = (
                    layer(x, mask, is_causal=self.causal)
                    if source is None
                    else layer(x, source, mask, tgt_is_causal=True)
                )
            x = self.unroll_norm(x)
        return self.head(x[:, -answers:])


class TorchLayers(nn.Module):
    """Our model with its weights, made of nn.TransformerEncoderLayer and nn.TransformerDecoderLayer."""

    def __init__(self, ours: nn.Module, config: TrialConfig) -> None:
        super().__init__()
        two_sided, self.answers = isinstance(ours, EncoderDecoder), config.layout.answers
        self.encoder = _Stack(ours.encoder, 1) if two_sided else None
        self.stack = _Stack(ours.decoder if two_sided else ours, config.model.loop.unrolls)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.encoder is None:
            return self.stack(tokens, self.answers)
        question = tokens[:, : -self.answers]
        return self.stack(tokens[:, -self.answers :], self.answers, self.encoder(question, question.shape[1]))


class Albert(nn.Module):
    """Hugging Face's, at the same sizes. It is post-norm, so its numbers differ from ours."""

    def __init__(self, config: TrialConfig) -> None:
        from transformers import AlbertConfig, AlbertModel

        super().__init__()
        model, layout = config.model, config.layout
        settings = AlbertConfig(
            vocab_size=layout.vocabulary, max_position_embeddings=layout.length, embedding_size=model.width,
            hidden_size=model.width, intermediate_size=model.hidden, num_attention_heads=model.heads,
            num_hidden_layers=model.loop.unrolls, hidden_act="gelu", attn_implementation="sdpa",
        )  # fmt: skip
        self.body, self.head = AlbertModel(settings, add_pooling_layer=False), nn.Linear(model.width, layout.classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(tokens).last_hidden_state[:, -1:])
