"""Training in segments, and the average of the weights, against naive forms of both."""

import copy
from dataclasses import replace
from typing import Literal

import pytest
import torch
from support import drive, resumed_at_every_step, trials_of, write_space
from torch.nn import functional as F

from models.backend import Backend
from models.catalog import TransformerConfig
from models.counter import counting_flops
from models.transformer import Transformer
from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from study.api import open_study
from study.training.backends import reference_backend
from study.training.checkpoint import Checkpoint, build_model
from study.training.interface import Assignment
from study.training.steps.step import Learner
from study.training.trainer import Trainer
from tasks.draws import Draws
from tasks.reading.files import Files

FILES = Files()
SUDOKU = {"kind": "sudoku", "size": 4}
POINTER = {"kind": "pointer", "states": 6, "max_hops": 5}


def settings_of(task=SUDOKU, model=(), steps=7, **train):
    model = {"width": 8, "heads": 2, "zero_init": False, "loop": {"unrolls": 2}, **dict(model)}
    return {"task": task, "model": model, "train": {"batch_size": 5, **train}, "budget": {"steps": steps}}


def trainer_of(settings, backend=""):
    return Trainer(Assignment(settings, 0, Eval(examples=8, times=2), backend=backend), torch.device("cpu"), FILES)


def batch_at(config, step):
    levels = config.task.levels()
    return config.task.encode(config.task.draw(Draws.at(0, "train", step, 5), levels), config.layout, levels)


class Momentum(Transformer):
    """The manual's second state, with an update of its own."""

    def step(self, state, unroll):
        after = super().step(state, unroll)
        velocity = after.x - state.x + (0 if state.memory is None else 0.5 * state.memory)
        return after._replace(x=state.x + velocity, memory=velocity)

    def update(self, old, new, unroll):
        return old + (new - old) / (1 + unroll)


class WithMomentum(TransformerConfig):
    kind: Literal["momentum"] = "momentum"
    network_class = Momentum


MODELS = [
    {},
    {"input_injection": True, "update": "gate", "stem": 1},
    {"input_injection": True, "initial_state": "random", "mixer": "mlp", "update": "scaled", "coda": 1},
    {"input_injection": "concat", "loop": {"unrolls": 2, "backprop": 1}},
    WithMomentum(width=8, heads=2, zero_init=False, loop={"unrolls": 2}, input_injection=True, update="gate"),
]


def config_with(model, task=SUDOKU, **train):
    settings = settings_of(task, model if isinstance(model, dict) else {}, **train)
    return TrialConfig.of(settings if isinstance(model, dict) else settings | {"model": model}, FILES)


@pytest.mark.parametrize("model", MODELS)
def test_with_still_weights_the_segments_are_one_long_run_and_then_new_examples_come(model):
    config = config_with(model, segments=3)
    network = build_model(config, 0)
    learner = Learner(Backend(network), config, 0)
    for step in range(6):
        held = batch_at(config, step // 3 * 3)
        logits = reference_backend(network, config).logits(held, 2 * (step % 3 + 1))[0]
        expected = F.cross_entropy(logits.flatten(0, 1), held.targets.flatten())
        torch.testing.assert_close(learner.step(batch_at(config, step), 2).loss, expected.detach())
    assert config.scored_unrolls(1) == 6


def test_a_segments_gradient_stops_at_the_state_that_it_starts_from():
    config = config_with({"input_injection": True}, segments=2)
    network = build_model(config, 0)
    learner = Learner(Backend(network), config, 0)
    batch = batch_at(config, 0)
    learner.step(batch, 2)
    found = learner.step(batch_at(config, 1), 2).gradients
    state = network.begin(batch)
    for unroll in range(4):
        state = network.step(state._replace(x=state.x.detach()) if unroll == 2 else state, unroll)
    loss = F.cross_entropy(network.read(state).flatten(0, 1), batch.targets.flatten())
    expected = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    torch.testing.assert_close(found, list(expected))


def test_dense_supervision_follows_the_work_through_the_segments():
    config = config_with({}, POINTER, segments=3, dense_supervision=True)
    network = build_model(config, 0)
    learner = Learner(Backend(network), config, 0)
    batch = batch_at(config, 0)
    logits = network(batch, 6, every_unroll=True)[:, :, 0]
    targets = batch.targets_by_step(6)[:, 0].T
    for first in (0, 2, 4):
        expected = F.cross_entropy(logits[first : first + 2].flatten(0, 1), targets[first : first + 2].flatten())
        torch.testing.assert_close(learner.step(batch_at(config, first), 2).loss, expected.detach())


@pytest.mark.parametrize("refill", [False, True])
def test_with_refill_half_of_the_solved_examples_leave_and_no_other(refill):
    config = config_with({}, POINTER, segments=9, refill=refill, batch_size=2000)
    network = build_model(config, 0)
    batch = config.task.encode(config.task.draw(Draws.at(0, "train", 0, 2000), range(1, 2)), config.layout, range(1, 2))
    solved = network(batch, 2)[0].argmax(-1)[:, 0] == batch.targets[:, 0]
    learner = Learner(Backend(network), config, 0)
    learner.step(batch, 2)
    left = learner.state()["fresh"].clone()
    assert not left[~solved].any()
    assert float(left[solved].float().mean()) == pytest.approx(0.5 * refill, abs=0.08)
    later = replace(batch, tokens=batch.tokens.roll(1, 0))
    learner.step(later, 2)
    assert torch.equal(learner.state()["tokens"], later.tokens.where(left[:, None], batch.tokens))


@pytest.mark.parametrize("model", MODELS)
def test_the_flops_and_the_parameters_are_exact(model):
    config = config_with(model, segments=2, refill=True)
    network = build_model(config, 0)
    learner = Learner(Backend(network), config, 0)
    learner.step(batch_at(config, 0), 2)
    with counting_flops() as counter:
        step = learner.step(batch_at(config, 1), 2)
    assert step.flops == counter.get_total_flops()
    assert config.parameters == sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("backend", ["reference", "torch", "kernel"])
@pytest.mark.parametrize("stages", [[], [{}, {}, {"freeze": ["embeddings"]}]])
def test_a_trial_that_stops_in_the_middle_of_any_segment_ends_as_an_unbroken_one(backend, stages):
    train = {"segments": 3, "refill": True, "ema": 0.8, "optimizer": "muon", "dense_supervision": True}
    settings = settings_of(POINTER, {"input_injection": True}, **train) | {"stages": stages}
    unbroken = trainer_of(settings, backend)
    assert unbroken.backend.name == backend
    results, checkpoint = resumed_at_every_step(lambda: trainer_of(settings, backend))
    assert results == list(unbroken.run())
    assert checkpoint == unbroken.checkpoint().to_bytes()


@pytest.mark.parametrize(
    ("model", "train", "reason"),
    [
        ({"loop": {"kind": "aligned"}}, {}, "would need different counts"),
        ({"loop": {"kind": "halting"}}, {}, "each decides when an example is done"),
        ({"tied": False}, {}, "neither blocks nor embeddings of their own"),
        ({}, {"progressive": 0.5}, "keep one"),
        ({"positions": "grid"}, {}, "needs a task that gives its positions coordinates"),
        ({"mixer": "mlp", "positions": "rotary"}, {}, "act on attention"),
        ({"mixer": "mlp", "frozen_context": True}, {}, "read by attention"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(model, train, reason):
    with pytest.raises(ValueError, match=reason):
        TrialConfig.of(settings_of(POINTER, model, segments=2, **train), FILES)


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_the_average_is_that_of_the_weights_after_each_step_and_changes_no_step(backend):
    plain, averaging = (trainer_of(settings_of(ema=ema, lr=0.05), backend) for ema in (0, 0.7))
    history = []
    for _ in range(7):
        plain.train_steps()
        history.append(copy.deepcopy(plain.model.state_dict()))
    *_, result = averaging.run()
    torch.testing.assert_close(averaging.model.state_dict(), history[-1], rtol=0, atol=0)
    shares = 0.7 ** torch.arange(6.0, -1, -1)
    expected = {
        name: sum(share * own[name] for share, own in zip(shares / shares.sum(), history, strict=True))
        for name in history[0]
    }
    network, _ = Checkpoint.from_bytes(averaging.checkpoint().to_bytes()).load_model(FILES)
    torch.testing.assert_close(network.state_dict(), expected)
    plain.model.load_state_dict(expected)
    assert result.metrics["test/loss"] == pytest.approx(plain.test(ended=True)["test/loss"].value, rel=1e-5)


def test_every_recipe_can_be_searched_and_a_borrower_gets_the_average(tmp_path):
    model = {"width": 8, "mixer": {"choice": ["attention", "mlp"]}, "positions": {"choice": ["grid", "none"]}}
    model["update"] = {"choice": ["replace", "gate", "scaled"]}
    train = {"segments": {"int": [1, 3]}, "refill": {"choice": [False, True]}, "ema": {"uniform": [0.5, 0.9]}}
    arms = {
        "searched": {"model": model, "train": train},
        "donor": {"train": {"ema": 0.9}},
        "borrower": {"stages": [{"borrow": {"looped": {"arm": "donor"}}, "freeze": ["looped"]}]},
    }
    settings = {"task": SUDOKU, "model": {"width": 8, "loop": {"unrolls": 2}}, "train": {}, "eval": {"times": 1}}
    folder = drive(write_space(tmp_path, **settings, arms=arms, confirm={"seeds": 1}), tmp_path)
    assert {trial.outcome for trial in trials_of(folder)} <= {"completed", "pruned"}
    assert {trial.backend for trial in trials_of(folder)} == {"kernel"}
    donor, borrower = (
        open_study(folder.path).load_model(arm).network.looped.state_dict() for arm in ("donor", "borrower")
    )
    torch.testing.assert_close(borrower, donor, rtol=0, atol=0)
