"""The reference models against naive forms, and their counts against torch's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import batch_of, configure, randomized
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.backend import Backend
from search_spaces.validate.space import read_space
from study.training.checkpoint import build_model
from study.training.steps.step import Learner

LOOPS = [
    {"kind": "fixed", "unrolls": 1},
    {"kind": "fixed", "unrolls": 3},
    {"kind": "dynamic", "min_unrolls": 2, "max_unrolls": 4},
    {"kind": "aligned", "margin": 2},
]
RULES = ("act", "ponder", "entropy", "supervised")
FLAGS = ("unroll_embeddings", "input_injection", "unroll_norm", "frozen_context")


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
    for part in config.frozen(0):
        for parameter in config.part(dict(model.named_parameters()), part).values():
            parameter.requires_grad_(False)
    for unrolls in {count for level in config.task.levels() for count in config.model.loop.counts(level)}:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            step = Learner(Backend(model), config, 0).step(batch_of(config), unrolls, step_seed=config.parameters)
        assert step.flops == counter.get_total_flops()
        if not (config.model.loop.halts and config.model.loop.rule == "act"):
            assert step.flops == config.step_flops(unrolls, seed=config.parameters)


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop["kind"])
@pytest.mark.parametrize("frozen", [False, True])
def test_flops_are_torchs_for_every_loop(loop, frozen):
    assert_counts(configure(dense=True, loop=loop, stem=1, frozen_context=frozen))


@given(configs)
def test_counts_are_torchs(config):
    assert_counts(config)


@st.composite
def with_every_option(draw):
    def one_of(*options):
        return draw(st.sampled_from(options))

    loop = one_of(*LOOPS, *({"kind": "halting", "rule": rule, "max_unrolls": 5} for rule in RULES))
    loop = loop | {"backprop": None if loop.get("rule") == "act" else one_of(None, 1, 2)}
    model = {
        "norm": one_of("pre", "post", "sandwich"),
        "normalizer": one_of("layer", "rms"),
        "activation": one_of("gelu", "swiglu"),
        "positions": one_of("learned", "none", "rotary", "alibi"),
        "train": {"last_unrolls": one_of(None, 2), "progressive": one_of(0, 0.5, 1)},
        "dense": one_of(False, True),
        "tied": one_of(True, False),
        "loop": loop,
    }
    if "rule" not in loop and one_of(False, False, True):
        sides = {side: {"depth": 1, "stem": one_of(0, 1)} for side in ("encoder", "decoder")}
        model |= {"looped": one_of("encoder", "decoder", "both"), "frozen": one_of([], ["encoder"], ["decoder"])}
        return configure(task={"kind": "collatz"}, kind="encoder_decoder", **sides, **model)
    model |= {flag: one_of(False, True) for flag in FLAGS}
    model |= {"stem": 1, "coda": one_of(0, 1, 2), "input_injection": one_of(False, True, "concat")}
    model["initial_state"] = one_of("input", "zero", "random") if model["input_injection"] else "input"
    parts = ["embeddings", "stem", "looped", "head", *["coda"] * bool(model["coda"])]
    model["frozen"] = draw(st.lists(st.sampled_from(parts), max_size=3, unique=True))
    counting = {"kind": "pointer", "states": 7, "max_hops": 9, "hop_digits": 4, "count_loss": "rule" in loop}
    causal = [{"kind": "pointer", "states": 7, "scratchpad": True}, {"kind": "word_problem", "length": 3}]
    return configure(task=one_of(None, counting, *([] if model["frozen_context"] else causal)), **model)


@pytest.mark.slow
@settings(max_examples=80)
@given(with_every_option())
def test_they_are_with_truncated_gradients_halting_and_every_other_option(config):
    assert_counts(config)


def naive_block(weights, x, context, heads):
    """One pre-norm block on one example, from its state dict, a head at a time."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    queries = linear("attention.query", norm("attention_norm", x)).chunk(heads, -1)
    keys = linear("attention.key", norm("attention_norm", context)).chunk(heads, -1)
    values = linear("attention.value", norm("attention_norm", context)).chunk(heads, -1)
    mixed = [(q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    x = x + linear("attention.out", torch.cat(mixed, -1))
    return x + linear("down", F.gelu(linear("up", norm("mlp_norm", x))))


def naive_logits(model, tokens, unrolls, option):
    """One example's outputs after each unroll, with a stem of one block, a loop of two and three unroll embeddings."""
    x = model.tokens.weight[tokens] + model.positions.weight
    x = start = naive_block(model.stem[0].state_dict(), x, x, heads=4)
    logits = []
    for unroll in range(unrolls):
        if option == "unroll_embeddings":
            x = x + model.unrolls.weight[[0, 1, 2, 2, 2][unroll]]
        if option == "input_injection" and unroll >= 1:
            x = x + start
        for block in model.looped:
            x = naive_block(block.state_dict(), x, start[:-1] if option == "frozen_context" else x, heads=4)
        if option == "unroll_norm":
            x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
            x = x * model.unroll_norm.weight + model.unroll_norm.bias
        logits.append(model.head(model.head_norm(x[-1:])))
    return torch.stack(logits)


@pytest.mark.parametrize("option", [None, *FLAGS])
def test_each_option_of_the_loop_is_its_naive_form(option):
    config = configure(stem=1, depth=2, loop={"unrolls": 3}, **({option: True} if option else {}))
    model = randomized(config).double()
    batch = batch_of(config)
    expected = torch.stack([naive_logits(model, tokens, 5, option) for tokens in batch.tokens], dim=1)
    torch.testing.assert_close(model(batch, 5, True), expected)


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
def test_a_block_is_torchs_encoder_layer(causal):
    block = randomized(configure(heads=4)).looped[0]
    block.attention.causal = causal
    layer = torch.nn.TransformerEncoderLayer(24, 4, 96, 0.0, "gelu", batch_first=True, norm_first=True)
    projections = (block.attention.query, block.attention.key, block.attention.value)
    layer.self_attn.in_proj_weight.data = torch.cat([projection.weight for projection in projections])
    layer.self_attn.in_proj_bias.data = torch.cat([projection.bias for projection in projections])
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.attention.out, block.up, block.down
    layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
    x, mask = torch.randn(3, 9, 24), torch.nn.Transformer.generate_square_subsequent_mask(9)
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
    assert len(reading.configs_by_arm) == 9
    for name, found in reading.configs_by_arm.items():
        [config], published = found.configs, reading.space.arms[name].published
        assert config.flops == pytest.approx(published.flops, rel=0.02)
        assert config.parameters == pytest.approx(published.parameters, rel=0.05)
    assert reading.configs_by_arm["fixed_4"].configs[0].flops == pytest.approx(2.19e15, rel=0.02)
