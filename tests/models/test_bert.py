"""BERT and ALBERT as settings of our transformer, against Hugging Face's. Nothing is downloaded."""

import pytest
import torch
from transformers import AlbertConfig, AlbertModel, BertConfig, BertModel

from models.inspection import attention_maps
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.training.checkpoint import build_model
from tasks.draws import Draws

TASK = {"kind": "lego", "encoding": "published"}


def reference(config, albert):
    model = config.model
    sizes = {
        "vocab_size": config.layout.vocabulary,
        "max_position_embeddings": config.layout.length,
        "hidden_size": model.width,
        "intermediate_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_hidden_layers": model.depth * model.loop.unrolls,
        "type_vocab_size": 1,
        "attn_implementation": "eager",
    }
    if albert:
        return AlbertModel(AlbertConfig(embedding_size=model.embedding_width, **sizes), add_pooling_layer=False)
    return BertModel(BertConfig(**sizes), add_pooling_layer=False)


def twins(ours, theirs):
    """Each of our modules with theirs."""
    yield ours.tokens, theirs.embeddings.word_embeddings
    yield ours.positions, theirs.embeddings.position_embeddings
    yield ours.embedding_norm, theirs.embeddings.LayerNorm
    if isinstance(theirs, AlbertModel):
        yield ours.projection, theirs.encoder.embedding_hidden_mapping_in
        layer = theirs.encoder.albert_layer_groups[0].albert_layers[0]
        parts = [(layer.attention, layer.attention, layer.ffn, layer.ffn_output, layer.full_layer_layer_norm)]
    else:
        parts = [
            (x.attention.self, x.attention.output, x.intermediate.dense, x.output.dense, x.output.LayerNorm)
            for x in theirs.encoder.layer
        ]
    for block, (attention, output, up, down, norm) in zip(ours.looped, parts, strict=True):
        yield from ((getattr(block.attention, name), getattr(attention, name)) for name in ("query", "key", "value"))
        yield from ((block.attention.out, output.dense), (block.attention_norm, output.LayerNorm))
        yield from ((block.up, up), (block.down, down), (block.mlp_norm, norm))


@pytest.mark.parametrize("albert", [False, True])
def test_with_weights_copied_in_the_stacks_agree(albert):
    shape = {"loop": {"unrolls": 3}, "embedding_width": 8, "activation": "gelu_tanh"} if albert else {"depth": 3}
    config = TrialConfig(task=TASK, model={"width": 32, "norm": "post", **shape}, budget={"steps": 1})
    ours, theirs = build_model(config, 0).double(), reference(config, albert).double().eval()
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.embeddings.token_type_embeddings.weight.data.zero_()  # one segment, so a constant
    for mine, other in twins(ours, theirs):
        mine.load_state_dict(other.state_dict())
    task = config.task
    batch = task.encode(task.draw(Draws.at(0, "test", 0, 4), task.levels()), config.layout, task.levels())
    expected = theirs(batch.tokens, output_attentions=True)
    torch.testing.assert_close(ours(batch, config.model.loop.unrolls)[0], ours.head(expected.last_hidden_state[:, ::5]))
    torch.testing.assert_close(attention_maps(ours, batch, config.model.loop.unrolls), list(expected.attentions))


@pytest.mark.parametrize("arm", ["untied", "albert"])
def test_the_paper_scale_has_their_full_size(arm):
    [config] = read_space("continual_lego", "paper").configs_by_arm[arm].configs
    assert (config.model.width, config.model.hidden, config.model.heads) == (768, 3072, 12)
    with torch.device("meta"):
        theirs = reference(config, arm == "albert")
    assert theirs.config.num_hidden_layers == 12
    head, segment = 769 * 6, theirs.embeddings.token_type_embeddings.weight.numel()
    assert config.parameters - head == theirs.num_parameters() - segment


@pytest.mark.parametrize("scale", [None, "paper"])
def test_the_pairs_are_equal_where_they_should_be(scale):
    tied, untied, narrow = (
        read_space("continual_lego", scale).configs_by_arm[a].configs[0] for a in ("tied", "untied", "untied_narrow")
    )
    assert tied.step_flops(tied.model.loop.unrolls) == untied.step_flops(1)
    assert {path for path, value in tied.settings().items() if untied.settings().get(path, value) != value} == {
        "model.depth",
        "model.loop.unrolls",
    }
    assert narrow.parameters == pytest.approx(tied.parameters, rel=0.02)
