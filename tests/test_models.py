from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randomized
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models import lookup
from models.lookup import projections
from search_spaces.reader import read_space
from search_spaces.trial import TrialConfig
from study.training.checkpoint import build_model
from study.training.loss import loss_and_gradients
from tasks.draws import Draws

LOOPS = [
    {"kind": "fixed", "unrolls": 1},
    {"kind": "fixed", "unrolls": 3},
    {"kind": "dynamic", "min_unrolls": 2, "max_unrolls": 4},
    {"kind": "aligned", "margin": 2},
]
FLAGS = ("unroll_embeddings", "input_injection", "unroll_norm", "frozen_context")


def configure(dense=False, task=None, **model):
    return TrialConfig(
        task=task or {"kind": "pointer", "states": 7, "max_hops": 3},
        model={"width": 24, "zero_init": False, **model},
        train={"batch_size": 6, "dense_supervision": dense},
        budget={"steps": 1},
    )


def batch_of(config):
    levels = config.task.levels()
    return config.task.encode(config.task.draw(Draws.at(0, "train", 0, 6), levels), config.layout, levels)


def step(model, config, unrolls, plain, rows=6):
    model.plain = plain
    dense = config.train.dense_supervision
    return loss_and_gradients(model, model.parameters(), batch_of(config), unrolls, dense, rows, config.layout.ahead)


configs = st.builds(
    configure,
    dense=st.booleans(),
    task=st.sampled_from([None, {"kind": "pointer", "states": 90, "max_hops": 2, "hop_token": False}]),
    norm=st.sampled_from(["pre", "post"]),
    embedding_width=st.sampled_from([None, 5]),
    loop=st.sampled_from(LOOPS),
    depth=st.integers(1, 2),
    stem=st.integers(0, 1),
    heads=st.sampled_from([1, 2, 4]),
    mlp_width=st.sampled_from([None, 10]),
    **{flag: st.booleans() for flag in FLAGS},
)


configs |= st.builds(
    configure,
    dense=st.booleans(),
    task=st.sampled_from(
        [
            {"kind": "lego"},
            {"kind": "lego", "encoding": "published"},
            {"kind": "path_star", "future_tokens": 2},
            {"kind": "path_star", "degree": 9},
        ]
    ),
    loop=st.sampled_from(LOOPS),
    norm=st.sampled_from(["pre", "post"]),
)


def assert_counts(config):
    model = build_model(config, 0)
    assert config.parameters == sum(parameter.numel() for parameter in model.parameters())
    for unrolls in {count for level in config.task.levels() for count in config.model.loop.counts(level)}:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            step(model, config, unrolls, plain=True)
        assert config.step_flops(unrolls) == counter.get_total_flops()


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop["kind"])
@pytest.mark.parametrize("frozen", [False, True])
def test_flops_are_torchs_for_every_loop(loop, frozen):
    assert_counts(configure(dense=True, loop=loop, stem=1, frozen_context=frozen))


@given(configs)
def test_counts_are_torchs(config):
    assert_counts(config)


def assert_fast_is_plain(config, look_up):
    """Returns whether the first block's projections were looked up."""
    model, unrolls = randomized(config), config.model.most_unrolls(config.layout)
    with patch.object(lookup, "pays", return_value=look_up), patch.object(lookup, "projections") as spy:
        spy.side_effect = projections
        fast = step(model, config, unrolls, plain=False, rows=4)
    torch.testing.assert_close(fast, step(model, config, unrolls, plain=True), rtol=1e-4, atol=1e-5)
    return spy.called


@given(configs, st.booleans())
def test_the_fast_path_gives_the_plain_loss_and_gradients(config, look_up):
    assert_fast_is_plain(config, look_up)


@pytest.mark.parametrize(("stem", "flag"), [(stem, flag) for stem in (0, 1) for flag in FLAGS])
def test_looked_up_projections_are_the_computed_ones(stem, flag):
    used = assert_fast_is_plain(configure(stem=stem, loop={"unrolls": 2}, **{flag: True}), look_up=True)
    assert used == (stem == 1 or flag != "frozen_context")


def test_a_loop_is_its_unrolled_copy_with_tied_weights():
    looped, unrolled = configure(stem=1, depth=2, loop={"unrolls": 3}), configure(stem=1, depth=6)
    tied, copy = randomized(looped), build_model(unrolled, 1)
    copy.load_state_dict(tied.state_dict(), strict=False)
    for index, block in enumerate(copy.looped):
        block.load_state_dict(tied.looped[index % 2].state_dict())
    batch = batch_of(looped)
    outputs = tied(batch, 3), copy(batch, 1)
    assert torch.equal(*outputs)
    (outputs[0].square().sum() + outputs[1].square().sum()).backward()
    summed = sum(block.up.weight.grad for block in copy.looped[::2])
    torch.testing.assert_close(tied.looped[0].up.weight.grad, summed)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [3, 40, 90])  # attention has a way of its own for each
def test_a_block_is_torchs_encoder_layer(length, causal):
    block = randomized(configure(heads=4)).looped[0]
    block.attention.causal = causal
    layer = torch.nn.TransformerEncoderLayer(24, 4, 96, 0.0, "gelu", norm_first=True)
    projections = (block.attention.query, block.attention.key, block.attention.value)
    layer.self_attn.in_proj_weight.data = torch.cat([projection.weight for projection in projections])
    layer.self_attn.in_proj_bias.data = torch.cat([projection.bias for projection in projections])
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.attention.out, block.up, block.down
    layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
    x, mask = torch.randn(length, 9, 24), torch.nn.Transformer.generate_square_subsequent_mask(length)
    torch.testing.assert_close(block(x), layer(x, mask if causal else None), rtol=1e-4, atol=1e-4)


@given(configs)
def test_each_readout_is_that_of_a_shorter_run(config):
    """Also past the trained range, which is what lets one run score every unroll count."""
    model, batch = randomized(config), batch_of(config)
    every = model(batch, 7, True)
    for unrolls in (1, 4, 7):
        torch.testing.assert_close(every[unrolls - 1], model(batch, unrolls)[0], rtol=1e-4, atol=1e-4)


def test_zero_started_blocks_begin_as_the_identity():
    x = torch.randn(2, 9, 24)
    assert torch.equal(build_model(configure(zero_init=True), 0).looped[0](x), x)


def test_the_paper_scale_has_the_published_sizes():
    reading = read_space("recurrent_depth", "paper")
    assert len(reading.surveys) == 9
    for name, found in reading.surveys.items():
        [config], published = found.configs, reading.space.arms[name].published
        assert config.flops == pytest.approx(published.flops, rel=0.02)
        assert config.parameters == pytest.approx(published.parameters, rel=0.05)
    assert reading.surveys["fixed_4"].configs[0].flops == pytest.approx(2.19e15, rel=0.02)
