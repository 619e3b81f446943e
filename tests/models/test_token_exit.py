"""The exit for each token, against a slow version that really runs one token after another."""

from collections import defaultdict

import pytest
import torch
from support import ROOT, randomized
from torch.nn import functional as F

from models.backend import Backend
from models.counter import counting_flops
from models.halting import Exit
from models.layers import join_heads, split_heads
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.evaluation import Evaluator
from study.training.scoring.stopping import Stopping
from tasks.batch import IGNORE
from tasks.reading.files import Files

CAP = 5
MODELS = {
    "plain": {},
    "stem_and_coda": {"stem": 1, "depth": 2, "coda": 2, "positions": "rotary"},
    "untied": {"depth": 2, "tied": False, "coda": 1},
    "injected": {"input_injection": "concat", "update": "gate", "unroll_norm": True},
}


def configured(model):
    files = Files()
    settings = {
        "budget": {"steps": 1},
        "task": {"kind": "text", "context": 10},
        "train": {"data": files.add(ROOT / "LICENSE")},
        "model": {"width": 16, "heads": 2, "loop": {"unrolls": 3}, **model},
    }
    config = TrialConfig.of(settings, files)
    torch.manual_seed(0)
    return config, randomized(config).eval(), files


def scores_of(config, network, files, entry):
    evaluation = Eval(test=[{"name": "own", "unrolls": CAP, **entry}])
    splits = Splits(config, evaluation, files)
    part = slices(config.task, evaluation, "test")[1]
    scores = Evaluator(Backend(network), splits).scores([part], "test")
    [examples] = eval_batches(part, splits, "test")
    return {name.rpartition("/")[2]: score.value for name, score in scores.items()}, examples.batch


@torch.no_grad()
def token_by_token(network, batch, threshold):
    """The logits and the unroll count of each position of one example. Each query meets a whole row of keys."""
    length = batch.tokens.shape[1]
    begun = network.begin(batch)
    written = defaultdict(lambda: defaultdict(list))  # by a block's place and a position: keys and values by unroll

    def through(blocks, part, x, position, unroll):
        for number, block in enumerate(blocks):
            at = torch.tensor([[position]])
            normed = block.attention_norm(x)
            written[part, number][position].append(block.attention.keys_and_values(normed, at))
            rows = [own[min(unroll, len(own) - 1)] for own in written[part, number].values()]
            keys, values = (
                split_heads(F.pad(torch.cat([row[which] for row in rows], dim=1), (0, 0, 0, length - len(rows))), 2)
                for which in (0, 1)
            )
            queries = split_heads(block.attention._rotated(block.attention.query(normed), at), 2)
            scores = (queries @ keys.mT / 8**0.5).masked_fill(torch.arange(length) > position, -torch.inf)
            x = x + block.attention.out(join_heads(scores.softmax(-1) @ values))
            x = x + block.mlp(block.mlp_norm(x))
        return x

    found = []
    for position in range(length):
        x = begun.x[:, position : position + 1]
        state = begun._replace(x=x, input=x)
        before = None
        for unroll in range(CAP):
            new = through(network.blocks_of(unroll), "looped", network.start_unroll(state, unroll), position, unroll)
            state = state._replace(x=network.unroll_norm(network.gated(state.x, new)))
            logits = network.head(network.head_norm(through(network.coda, "coda", state.x, position, unroll)))[0, 0]
            now = logits.log_softmax(-1)
            if before is not None and (before.exp() * (before - now)).sum() < threshold:
                break
            before = now
        found.append((logits, unroll + 1))
    return torch.stack([logits for logits, _ in found]), [count for _, count in found]


def a_threshold_that_stops_some(network, batch):
    with torch.no_grad():
        second, third = network(batch, 3, True)[1:].log_softmax(-1)
    return 1.001 * float((second.exp() * (second - third)).sum(-1).median())


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_flops_are_those_of_running_token_by_token(name):
    config, network, files = configured(MODELS[name])
    threshold = a_threshold_that_stops_some(network, config.example(8))
    scores, batch = scores_of(config, network, files, {"exit": {"kl": threshold, "per_token": True}})
    losses, counts, flops = [], [], []
    for tokens, targets in zip(batch.tokens, batch.targets, strict=True):
        length = int((targets != IGNORE).sum())
        with counting_flops() as counter:
            logits, own = token_by_token(network, type(batch)(tokens[None, :length], targets[None, :length]), threshold)
        losses.append(F.cross_entropy(logits, targets[:length], reduction="none"))
        counts.append(own)
        flops.append(counter.get_total_flops())
    assert len({count for own in counts for count in own}) > 1
    assert scores["loss"] == pytest.approx(float(torch.cat(losses).mean()), rel=1e-5)
    assert scores["unrolls"] == pytest.approx(sum(sum(own) / len(own) for own in counts) / len(counts))
    assert scores["inference_flops"] == pytest.approx(sum(flops) / len(flops), rel=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_a_threshold_that_stops_nothing_gives_the_plain_loops_scores(name):
    configuration = configured(MODELS[name])
    stopped, _ = scores_of(*configuration, {"exit": {"confidence": 1, "per_token": True}})
    plain, _ = scores_of(*configuration, {})
    assert (stopped["loss"], stopped["accuracy"]) == pytest.approx((plain["loss"], plain["accuracy"]))
    assert (stopped["unrolls"], stopped["cap_reached"]) == (CAP, 1)


@pytest.mark.parametrize("name", MODELS)
def test_no_position_sees_a_later_token(name):
    config, network, _ = configured(MODELS[name])
    batch = config.example(16)
    backend = Stopping(
        Backend(network), config, Exit("kl", a_threshold_that_stops_some(network, batch), per_token=True)
    )
    before = backend.stopped(batch, CAP)
    batch.tokens[:, 6:] = batch.tokens[:, 6:].roll(1, dims=0)
    after = backend.stopped(batch, CAP)
    torch.testing.assert_close(after.logits[:, :6], before.logits[:, :6])
    assert torch.equal(after.unrolls[:, :6], before.unrolls[:, :6])
    assert not torch.equal(after.unrolls, before.unrolls)
