"""The options that the field's looped models need, each against a naive form."""

import math
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from support import batch_of, configure, randomized, resumed_at_every_step
from torch.nn import functional as F

from models.backend import Backend
from models.loop import Loop
from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import build_model
from study.training.interface import Assignment
from study.training.steps.step import Learner
from study.training.trainer import Trainer

WORDS = {"kind": "word_problem", "group": "z60", "length": 5}


def naive_attention(attention, x, positions, scheme, causal):
    """Computes one example's attention, a head and a query at a time."""
    heads = attention.heads
    size = x.shape[1] // heads

    def turned(vector, position):
        pairs = torch.view_as_complex(vector.reshape(-1, 2).contiguous())
        angles = torch.tensor([position * 10_000 ** (-2 * pair / size) for pair in range(size // 2)], dtype=x.dtype)
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten() if scheme == "rotary" else vector

    rows = []
    for own, at in enumerate(positions):
        row = []
        for head in range(heads):
            part = slice(head * size, (head + 1) * size)
            seen = range(own + 1 if causal else len(x))
            query = turned(attention.query(x[own])[part], at)
            scores = []
            for other in seen:
                score = query @ turned((attention.key.weight @ x[other])[part], positions[other]) / size**0.5
                slope = 2 ** (-8 * (head + 1) / heads) if scheme == "alibi" else 0
                scores.append(score - slope * abs(at - positions[other]))
            row.append(torch.stack(scores).softmax(0) @ attention.value(x[: len(seen)])[:, part])
        rows.append(torch.cat(row))
    return attention.out(torch.stack(rows))


@pytest.mark.parametrize("task", [None, WORDS], ids=["both ways", "causal"])
@pytest.mark.parametrize("scheme", ["none", "rotary", "alibi"])
def test_each_scheme_of_positions_is_its_naive_form(scheme, task):
    model = randomized(configure(task=task, positions=scheme)).double()
    attention = model.looped[0].attention
    x = torch.randn(1, 5, 24, dtype=torch.float64)
    positions = [0, 1, 4, 9, 9]
    expected = naive_attention(attention, x[0], positions, scheme, causal=bool(task))
    torch.testing.assert_close(attention(x, None, torch.tensor([positions]))[0], expected, rtol=1e-5, atol=1e-6)
    assert model.positions is None


@pytest.mark.parametrize("scheme", ["rotary", "alibi"])
def test_a_frozen_context_keeps_its_distance_from_the_answer(scheme):
    config = configure(positions=scheme, frozen_context=True)
    model = randomized(config)
    batch = batch_of(config)
    places = torch.arange(9).expand(6, -1)
    further = replace(batch, positions=places + (places >= 4))
    torch.testing.assert_close(model(replace(batch, positions=places + 5), 2), model(batch, 2), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(model(further, 2), model(batch, 2), atol=1e-4)


def test_huginn_is_its_naive_form():
    config = configure(
        stem=1, coda=1, norm="sandwich", normalizer="rms", activation="swiglu", positions="none",
        input_injection="concat", initial_state="random", loop={"unrolls": 3},
    )  # fmt: skip
    model = randomized(config).double()
    batch = batch_of(config)

    def rms(norm, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight

    def block(own, x):
        x = rms(own.after_attention, x + own.attention(rms(own.attention_norm, x)))
        inner = rms(own.mlp_norm, x)
        return rms(own.after_mlp, x + own.down(own.gate(inner) * own.gate(inner).sigmoid() * own.up(inner)))

    embedded = block(model.stem[0], model.tokens.weight[batch.tokens])
    state = model.initial_state(batch.tokens)
    expected = []
    for _ in range(3):
        of_the_state, of_the_input = model.injection.weight.chunk(2, dim=1)
        state = block(model.looped[0], state @ of_the_state.T + embedded @ of_the_input.T + model.injection.bias)
        expected.append(model.head(rms(model.head_norm, block(model.coda[0], state)[:, -1:])))
    torch.testing.assert_close(model(batch, 3, True), torch.stack(expected))


def test_a_state_of_zeros_with_the_input_added_starts_as_the_input():
    zero, usual = (
        configure(initial_state=state, input_injection=True, loop={"unrolls": 3}) for state in ("zero", "input")
    )
    model = randomized(zero)
    other = build_model(usual, 0)
    other.load_state_dict(model.state_dict())
    assert torch.equal(model(batch_of(zero), 3), other(batch_of(zero), 3))


@pytest.mark.parametrize("task", [None, WORDS], ids=["both ways", "causal"])
def test_the_random_state_is_normal_noise_and_a_function_of_the_seed_and_the_example(task):
    config = configure(task=task, initial_state="random", input_injection=True, loop={"unrolls": 2})
    tokens = torch.randint(7, (500, 5), generator=torch.Generator().manual_seed(0))
    noise = build_model(config, 0).initial_state(tokens)
    assert torch.equal(noise[7:9], build_model(config, 0).initial_state(tokens[7:9]))
    assert not torch.equal(noise, build_model(config, 1).initial_state(tokens))
    assert noise.abs().max() <= 3
    assert noise.std() == pytest.approx(0.987, abs=0.03)
    assert abs(noise.mean()) < 0.03
    assert len(noise[:, -1].unique(dim=0)) > 400

    tokens[:, -1] += 1
    assert torch.equal(build_model(config, 0).initial_state(tokens)[:, :-1], noise[:, :-1]) == bool(task)


def naive_loss(model, batch, unrolls, untrained, targets_by_unroll):
    """The loss of a loop with input injection, over as many of its last unrolls as there are targets."""
    x = start = model.embed(batch)
    losses = []
    for unroll in range(unrolls):
        x = model.looped[0](x + start if unroll else x)
        x = x.detach() if unroll < untrained else x
        if unrolls - unroll <= len(targets_by_unroll):
            logits = model.head(model.head_norm(x[:, -1]))
            losses.append(F.cross_entropy(logits, targets_by_unroll[unroll - unrolls]))
    return sum(losses) / len(losses)


def assert_step_is(config, naive, luck=0):
    model = randomized(config)
    batch = batch_of(config)
    step = Learner(Backend(model), config, 0).step(batch, 5, luck)
    loss = naive(model, batch)
    torch.testing.assert_close(step.loss, loss)
    expected = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close(step.gradients, list(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("backprop", "last"), [(2, None), (None, 3), (3, 3), (1, 2), (9, 9)])
@pytest.mark.parametrize("dense", [False, True])
def test_only_the_last_unrolls_get_gradients_and_a_loss(backprop, last, dense):
    loop = {"unrolls": 5, "backprop": backprop}
    config = configure(dense, input_injection=True, loop=loop, train={"last_unrolls": last})

    def naive(model, batch):
        by_unroll = [batch.trace[:, 0, min(unroll, 2)] if dense else batch.targets[:, 0] for unroll in range(5)]
        return naive_loss(model, batch, 5, 5 - (backprop or 5), by_unroll[-(last or (5 if dense else 1)) :])

    assert_step_is(config, naive)


@pytest.mark.parametrize("weight", [0.25, 1])
@pytest.mark.parametrize("luck", range(4))
def test_the_progressive_loss_is_its_naive_form(weight, luck):
    config = configure(input_injection=True, loop={"unrolls": 5}, train={"progressive": weight})
    partial = config.passes(5, luck)[0].run

    def naive(model, batch):
        targets = [batch.targets[:, 0]]
        progressive = naive_loss(model, batch, partial.unrolls, partial.untrained, targets)
        return weight * progressive + (1 - weight) * naive_loss(model, batch, 5, 0, targets)

    assert_step_is(config, naive, luck)


def test_the_progressive_loss_draws_its_two_counts_uniformly():
    config = configure(loop={"unrolls": 3}, train={"progressive": 1})
    runs = [config.passes(3, luck)[0].run for luck in range(9000)]
    drawn = Counter((run.untrained, run.unrolls - run.untrained) for run in runs)
    expected = {(skipped, more): 3000 / (3 - skipped) for skipped in range(3) for more in range(1, 4 - skipped)}
    assert drawn == pytest.approx(expected, rel=0.08)


def test_a_poisson_count_has_huginns_mean_and_spread_and_stops_at_the_cap():
    generator = random.Random(0)
    loop = Loop(kind="dynamic", distribution="poisson", mean_unrolls=33, max_unrolls=4096)
    counts = [loop.count(1, 0, generator.getrandbits(63)) for _ in range(20_000)]
    assert fmean(counts) == pytest.approx(33, rel=0.015)
    assert fmean((count - 33) ** 2 for count in counts) == pytest.approx(32 + 32**2 * math.expm1(0.25), rel=0.06)
    capped = Loop(kind="dynamic", distribution="poisson", mean_unrolls=3, max_unrolls=5)
    assert {capped.count(1, 0, luck) for luck in range(500)} == {1, 2, 3, 4, 5}


def test_a_count_grows_from_the_unrolls_that_get_gradients():
    loop = Loop(unrolls=6, backprop=2, grow=0.5)
    assert [loop.count(1, sixteenths / 16, 0) for sixteenths in range(10)] == [2, 2, 3, 3, 4, 4, 5, 5, 6, 6]


UNEVEN = [
    ({"kind": "dynamic", "distribution": "poisson", "mean_unrolls": 3, "backprop": 2}, {}),
    ({"unrolls": 6, "grow": 0.8}, {"last_unrolls": 2}),
    ({"unrolls": 6}, {"progressive": 0.5}),
]


def trainer_of(loop, train, budget):
    model = {"width": 8, "loop": loop, "input_injection": "concat", "initial_state": "random"}
    config = TrialConfig(
        task={"kind": "pointer", "states": 4}, model=model, train={"batch_size": 2, **train}, budget=budget
    )
    return Trainer(Assignment(config.model_dump(), 0, Eval(examples=8, times=2)), torch.device("cpu"))


@pytest.mark.parametrize(("loop", "train"), UNEVEN)
def test_the_planned_steps_are_those_that_the_flops_buy(loop, train):
    trainer = trainer_of(loop, train, {"flops": 1e8})
    *_, last = trainer.run()
    assert last.step == pytest.approx(trainer.config.steps, rel=0.08)


@pytest.mark.parametrize(("loop", "train"), [*UNEVEN, ({"kind": "halting", "rule": "act"}, {})])
def test_a_trial_resumes_exactly(loop, train):
    whole = trainer_of(loop, train, {"steps": 6})
    results = list(whole.run())
    assert resumed_at_every_step(lambda: trainer_of(loop, train, {"steps": 6})) == (
        results,
        whole.checkpoint().to_bytes(),
    )
