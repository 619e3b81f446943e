"""A user's `Looped` gets every way of looping."""

import math

import pytest
import torch
from support import ROOT, command, drive, resumed_at_every_step, write_space

from models.counter import counting_flops
from search_spaces.validate.space import read_space
from study import api
from study.training.interface import Assignment
from study.training.trainer import Trainer

PLUGIN = [str(ROOT / "examples" / "looped_gru.py"), str(ROOT / "tests" / "fixtures" / "own_parts.py")]
THRICE = {"unrolls": 3}
WAYS = {
    "fixed": (THRICE, {}),
    "dynamic": ({"kind": "dynamic", "max_unrolls": 4, "backprop": 2}, {}),
    "aligned": ({"kind": "aligned"}, {"dense_supervision": True}),
    "progressive": (THRICE, {"progressive": 0.5}),
    "segments": (THRICE, {"segments": 3, "refill": True}),
    **{rule: ({"kind": "halting", "rule": rule, "max_unrolls": 4}, {}) for rule in ("act", "ponder", "supervised")},
}


def space_of(home, way, kind="looped_gru", **changes):
    loop, train = WAYS[way]
    settings = {
        "plugin": PLUGIN,
        "task": {"kind": "pointer", "states": 3, "max_hops": 2},
        "model": {"kind": kind, "loop": loop},
        "train": {"batch_size": 32, "lr": 0.01, **train},
        "eval": {"times": 2, "examples": 32},
        "arms": None,
        "confirm": {"seeds": 1},
    }
    return write_space(home, **settings | changes)


def trainer_of(space):
    valid = read_space(space)
    assignment = Assignment(valid.configs_by_arm["main"].configs[0].model_dump(mode="json"), 0, valid.space.eval)
    return Trainer(assignment, torch.device("cpu"), valid.files)


@pytest.mark.parametrize("way", WAYS)
def test_it_ends_the_same_after_a_kill_at_every_step_and_is_charged_what_it_computes(tmp_path, way):
    space = space_of(tmp_path, way, budget={"steps": 5})
    unbroken = trainer_of(space)
    results = list(unbroken.run())
    assert resumed_at_every_step(lambda: trainer_of(space)) == (results, unbroken.checkpoint().to_bytes())

    batch, unrolls = unbroken.stream.draw(0, 0, 9, 1.0)
    unbroken.learner.step(batch, unrolls)  # which counts what that run costs
    with counting_flops() as counter:
        step = unbroken.learner.step(batch, unrolls)
    assert step.flops == counter.get_total_flops()


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_it_fits_its_training_problems(tmp_path, way):
    *_, last = trainer_of(space_of(tmp_path, way, budget={"steps": 200})).run()
    assert last.metrics["train/loss"] < math.log(3) / 2


def test_its_states_can_be_read_and_patched_and_it_can_exit(tmp_path):
    evaluation = {"times": 1, "examples": 8, "test": [{"exit": {"kl": 1000}, "unrolls": 9}]}
    study = api.open_study(drive(space_of(tmp_path, "fixed", eval=evaluation), tmp_path).path)
    assert study.summary().filter(metric="test/exit_kl_1000.unrolls_9/unrolls")["mean"].item() == 2
    model = study.load_model("main")
    pair = [{"table": [1, 2, 0], "start": start, "hops": 1} for start in (0, 1)]
    plain = model.run(pair)
    assert torch.equal(plain.states, model.states(pair))
    assert plain.attention.shape[:3] == (3, 0, 2)
    patched = model.run(pair, patch={2: plain.states[1].flip(0)})
    assert torch.equal(patched.logits[0], plain.logits[0])
    torch.testing.assert_close(patched.logits[1], plain.logits[1].flip(0))
    assert not torch.allclose(patched.logits[2], plain.logits[2])


def test_a_plain_module_halts_too(tmp_path):
    *_, last = trainer_of(space_of(tmp_path, "ponder", "recurrent")).run()
    assert 1 <= last.metrics["test/unrolls"] <= 4


@pytest.mark.parametrize("way", ["dynamic", "progressive", "segments"])
def test_a_plain_module_has_no_state_to_cut_the_gradient_at(tmp_path, capsys, way):
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space_of(tmp_path, way, "recurrent"))
    assert status == 2
    assert "cuts the gradient at the state between two unrolls" in error


def test_a_modules_metrics_and_its_extra_loss_are_logged(tmp_path):
    space = space_of(tmp_path, "fixed", "reporting")
    for micro_batch in (None, 5):
        train = {"batch_size": 32, "micro_batch": micro_batch}
        first, _ = trainer_of(space_of(tmp_path, "fixed", "reporting", train=train)).run()
        assert first.metrics["train/unrolls_run"] == pytest.approx(3)
        assert first.metrics["train/extra_loss"] == pytest.approx(0.25)
    assert "train/unrolls_run" in api.open_study(drive(space, tmp_path).path).metrics()["metric"]


@pytest.mark.parametrize("way", ["dynamic", "progressive"])
def test_a_hook_on_the_whole_network_leaves_the_gradient_cut_as_it_was(tmp_path, way):
    hooked, plain = (
        trainer_of(space_of(tmp_path, way, kind, train=WAYS[way][1] | {"backend": "reference"})).advance()
        for kind in ("hooked", "transformer")
    )
    assert hooked == plain


def test_a_hooked_network_in_segments_is_refused_but_its_configuration_still_opens_and_scores(
    tmp_path, capsys, monkeypatch
):
    space = space_of(tmp_path, "segments", "hooked")
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space)
    assert status == 2
    assert "Move that code into begin, step or read" in error
    monkeypatch.setattr("search_spaces.validate.space.check_unrolls_matter", lambda *_: None)
    trainer = trainer_of(space)
    assert trainer.validate()["val/loss"].value > 0
    with pytest.raises(ValueError, match="Move that code"):
        trainer.advance()
