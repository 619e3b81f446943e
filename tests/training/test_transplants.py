"""Frozen, reset, rewound and borrowed weights, and the time to a threshold."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import answer, command_json, drive, resumed_at_every_step, statements, substance, trials_of, write_space
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.analysis.thresholds import plateau, speed_up
from study.report.thresholds import speed_up_text
from study.search.messages import Update
from study.training.checkpoint import Checkpoint, build_model
from study.training.interface import Assignment, Score
from study.training.scoring.scorers import time_to
from study.training.trainer import Trainer
from tasks.errors import BadInput

MODEL = {"kind": "encoder_decoder", "width": 8, "heads": 2}
TAKE = {"encoder": {"arm": "scratch"}, "decoder": {"arm": "scratch", "at": 0.3}}


def trainer(stages, model=MODEL, task=None, **train):
    config = {
        "task": task or {"kind": "collatz"},
        "model": model,
        "train": {"batch_size": 4, **train},
        "stages": stages,
        "budget": {"steps": 6},
    }
    evaluation = Eval(examples=4, times=3, threshold={"value": 0.5})
    return Trainer(Assignment(config, 0, evaluation), torch.device("cpu"))


def same(first, second, part):
    names = [name for name in first if name.startswith(f"{part}.")]
    return bool(names) and all(torch.equal(first[name], second[name]) for name in names)


shapes = st.fixed_dictionaries(
    {"norm": st.sampled_from(["pre", "post"]), "loop": st.sampled_from([{}, {"unrolls": 2}])}
)
two_sided = st.tuples(
    st.fixed_dictionaries(
        {
            "looped": st.sampled_from(["encoder", "decoder", "both"]),
            "decoder": st.sampled_from([{"depth": 1}, {"stem": 1, "mlp_width": 5}]),
        }
    ).map(MODEL.__or__),
    st.sampled_from([[], ["encoder"], ["decoder"]]),
    st.just({"kind": "collatz"}),
)
flags = {name: st.booleans() for name in ("frozen_context", "unroll_embeddings")}
one_sided = st.tuples(
    st.fixed_dictionaries(
        {"width": st.just(8), "stem": st.just(1), "embedding_width": st.sampled_from([None, 3]), **flags}
    ),
    st.lists(st.sampled_from(["embeddings", "stem", "looped", "head"]), max_size=3, unique=True),
    st.just({"kind": "pointer"}),
)


@pytest.mark.parametrize("cases", [two_sided, one_sided], ids=["encoder_decoder", "transformer"])
@given(data=st.data(), shape=shapes, dense=st.booleans())
def test_flops_with_frozen_parts_are_torchs(cases, data, shape, dense):
    model, frozen, task = data.draw(cases)
    run = trainer([{"freeze": frozen}], model | shape, task, dense_supervision=dense, backend="reference")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run.train_steps()
    assert run.state.flops == counter.get_total_flops()
    assert run.config.parameters == sum(parameter.numel() for parameter in run.model.parameters())


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_parts_are_frozen_rewound_and_reset_and_a_trial_resumes_anywhere(optimizer):
    stages = [{}, {"freeze": ["encoder"], "rewind": {"decoder": 0.1}}, {"freeze": ["decoder"], "reset": ["decoder"]}]
    whole, weights = trainer(stages, optimizer=optimizer), []
    for _ in range(6):
        whole.advance(lambda: True)
        weights.append(whole._copy_weights())
    assert same(weights[1], weights[3], "encoder")
    assert not same(weights[3], weights[4], "encoder")
    assert same(weights[4], weights[5], "decoder")
    assert not weights[5]["decoder.looped.0.down.weight"].any()
    whole.stages.begin(1)
    assert same(whole.model.state_dict(), weights[0], "decoder")

    expected = list(trainer(stages, optimizer=optimizer).run())
    assert resumed_at_every_step(lambda: trainer(stages, optimizer=optimizer))[0] == expected
    assert expected[-1].flops == pytest.approx(whole.config.flops)


def space(home, **arms):
    arms = {
        "both": {"stages": [{"borrow": TAKE, "freeze": ["encoder"]}]},
        "early": {"stages": [{"borrow": {"decoder": TAKE["decoder"]}, "freeze": ["decoder"]}]},
        "scratch": {},
        **arms,
    }
    evaluation = {"examples": 8, "times": 2, "threshold": {"value": 0.9}}
    settings = {
        "task": {"kind": "collatz"},
        "model": MODEL,
        "train": {"batch_size": 4},
        "eval": evaluation,
        "asha": False,
    }
    return write_space(home, arms=arms, search={"trials_per_arm": 2}, **settings)


@pytest.fixture(scope="module")
def transplanted(tmp_path_factory):
    home = tmp_path_factory.mktemp("transplant")
    return drive(space(home), home)


def weights(folder, trial, step=None):
    snapshot = folder.snapshot()
    return Checkpoint.from_bytes(folder.checkpoint(snapshot.study, snapshot.trial(trial), step)).parts["model"]


def test_borrowed_weights_are_those_of_the_donor_with_the_same_seed(transplanted, capsys):
    assert sorted(trial.arm for trial in trials_of(transplanted)) == [
        "both",
        "both",
        "early",
        "early",
        "scratch",
        "scratch",
    ]
    for seed in range(2):
        assert same(weights(transplanted, f"both-c{seed}"), weights(transplanted, f"scratch-c{seed}"), "encoder")
        assert same(weights(transplanted, f"early-c{seed}"), weights(transplanted, f"scratch-c{seed}", 3), "decoder")
    scores = {arm: transplanted.snapshot().trial(arm).scores for arm in ("both", "early")}
    assert [own["test/donor_steps"].value for own in scores.values()] == [8, 3]
    assert (scores["both"]["test/threshold_reached"].value, scores["both"]["test/steps_to_threshold"].value) == (0, 8)
    assert command_json(capsys, "replay", transplanted.path, "both")["identical"]


def test_a_donor_is_trained_once_across_kills_and_its_borrowed_checkpoints_are_kept(transplanted, tmp_path):
    for _ in range(30):
        folder = drive(space(tmp_path), tmp_path, ["checkpoints.keep=last"], kill_after=3)
        if folder.snapshot().state == "finished":
            break
    assert substance(folder) == substance(transplanted)
    assert [stored.step for stored in folder.snapshot().trial("scratch").checkpoints] == [3, 8]


def test_a_part_comes_from_a_file(transplanted, tmp_path):
    shutil.copy(transplanted.path / transplanted.snapshot().trial("scratch").checkpoints[-1].path, tmp_path / "donor")
    stages = [{"borrow": {"encoder": {"file": "donor"}}, "freeze": ["encoder"]}]
    folder = drive(space(tmp_path, both={"stages": stages}, early=None, scratch=None), tmp_path)
    assert same(weights(folder, "both-c1"), weights(transplanted, "scratch"), "encoder")
    with pytest.raises(BadInput, match=r"model\.heads is 2 there and 4 here"):
        read_space(space(tmp_path, both={"stages": stages, "model": {"heads": 4}}))
    (tmp_path / "donor").write_bytes((tmp_path / "donor").read_bytes().replace(b'format\\": 3', b'format\\": 9'))
    with pytest.raises(BadInput, match="donor has checkpoint format 9"):
        read_space(space(tmp_path, both={"stages": stages}))
    (tmp_path / "donor").write_text("no checkpoint")
    with pytest.raises(BadInput, match="donor is not a study's checkpoint"):
        read_space(space(tmp_path, both={"stages": stages}))


def test_borrowers_follow_a_donors_new_winner(tmp_path):
    path = space(tmp_path, scratch={"train": {"lr": {"log_uniform": [1e-4, 1e-1]}}})
    drive(path, tmp_path, ["search.trials_per_arm=1"])

    def unbeatable(job, update):
        update.result.metrics["val/loss"] = 0.0
        return update

    folder = drive(path, tmp_path, ["search.trials_per_arm=2"], tamper=unbeatable)
    assert {trial.arm for trial in trials_of(folder) if trial.superseded} == {"both", "early", "scratch"}
    assert same(weights(folder, "both"), weights(folder, "scratch"), "encoder")


def test_the_last_finite_weights_of_a_diverged_donor_are_borrowed(tmp_path, monkeypatch):
    """The donor is evaluated at the steps 3 and 4, and blows up after that."""
    real_advance = Trainer.advance
    at_step_4 = {}

    def advance(self, *arguments):
        if not self.config.stages and self.state.step == 4:
            at_step_4[self.state.seed] = {name: weight.clone() for name, weight in self.model.state_dict().items()}
            self.model.encoder.tokens.weight.data.fill_(torch.nan)
        return real_advance(self, *arguments)

    monkeypatch.setattr(Trainer, "advance", advance)
    folder = drive(space(tmp_path), tmp_path)
    outcomes = {trial.arm: trial.outcome for trial in trials_of(folder)}
    assert outcomes == {"scratch": "diverged", "both": "completed", "early": "completed"}
    for seed in range(2):
        assert same(weights(folder, f"both-c{seed}"), at_step_4[seed], "encoder")
        assert not same(weights(folder, f"scratch-c{seed}", 3), at_step_4[seed], "encoder")


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"stages": [{"borrow": {"encoder": {"arm": "both"}}}]}, "wait on each other: (both|scratch) borrows from"),
        ({"stages": [{"borrow": {"encoder": {"arm": "bth"}}}]}, r"Did you mean both\?"),
        ({"stages": [{"borrow": {"encoder": {"at": 0.5}}}]}, "a part is borrowed as"),
        ({"model": {"width": 16}}, r"line \d+: the encoder of the arm scratch does not fit: .*\[11, 16\] there"),
        ({"model": {"decoder": {"depth": {"int": [2, 3]}}}}, "the decoder of the arm scratch does not fit"),
        ({"stages": [{"freeze": ["encodr"]}]}, r"Did you mean encoder\?"),
        ({"stages": [{"freeze": ["encoder", "decoder"]}]}, "nothing would train"),
        ({"stages": [{}, {"rewind": {"decoder": 0.7}}]}, "only to a point of an earlier stage"),
    ],
)
def test_surgery_that_cannot_work_is_refused_before_training(tmp_path, arm, message):
    with pytest.raises(BadInput, match=message):
        read_space(space(tmp_path, scratch=arm))


def test_the_time_to_a_threshold():
    curve = [(10, 100, 0.2), (20, 300, 0.6), (30, 400, 0.3), (40, 500, 0.8)]
    assert time_to(0.5, curve) == pytest.approx((17.5, 250))
    assert [time_to(value, curve) for value in (0.1, 0.9)] == [(5, 50), None]


def test_missing_the_threshold_sooner_is_no_win(tmp_path):
    arms = {"short": {"budget": {"steps": 2}}, "boom": {"train": {"lr": 1e12}}}
    path = space(tmp_path, both=None, early=None, **arms)
    results = Results(
        drive(path, tmp_path, ["confirm.metric=test/steps_to_threshold", "confirm.baseline=scratch", "confirm.seeds=4"])
    )
    assert {row.arm: row.estimate.mean for row in results.headline} == {"short": 2, "scratch": 8, "boom": 8}
    assert not any(verdict.clear for verdict in Findings(results).compared.verdicts)
    assert "no verdict on short and scratch: short has seeds that miss the threshold" in answer(results.folder)[0]


def test_a_time_before_the_first_evaluation_is_called_a_guess(tmp_path):
    def head_start(job, update):
        if update.result and job.trial == "early-c1":
            update.result.metrics["test/accuracy"] = 1.0
        return update

    said = statements(drive(space(tmp_path), tmp_path, tamper=head_start))
    assert any(text.endswith("a rough guess: in early. A higher eval.times would measure it.") for text in said)


def test_a_donor_may_not_train_on_the_borrowers_test_integers(tmp_path):
    assert read_space(space(tmp_path, scratch={"task": {"test_tenths": 5}}))
    with pytest.raises(BadInput, match="scratch trains on this arm's test examples: test_tenths is 1 there and 2 here"):
        read_space(space(tmp_path, scratch={"task": {"test_tenths": 1}}))


def test_the_report_owns_up_to_a_failed_donor_and_to_its_cost(tmp_path):
    def fail(job, update):
        return Update(error="MemoryError") if job.trial == "scratch-c1" else update

    text = " ".join(statements(drive(space(tmp_path), tmp_path, tamper=fail)))
    assert "fewer seeds than planned" in text
    assert "both (1 of 2)" in text
    assert "borrowed weights are outside the budget" in text


def test_a_speed_up_is_a_bound_where_a_run_never_got_there():
    def runs(*steps, donor=0):
        values = [{"steps_to_threshold": n, "threshold_reached": n < 100, "donor_steps": donor} for n in steps]
        return [
            SimpleNamespace(seed=seed, scores={f"test/{k}": Score(v, 1, 0) for k, v in own.items()})
            for seed, own in enumerate(values)
        ]

    assert speed_up_text(speed_up(runs(40, 80, 60), runs(20, 20, 20), "steps", False)) == "2.88× [1.21, 6.85]"
    assert speed_up_text(speed_up(runs(40, 40), runs(10, 10, donor=70), "steps", True)) == "0.50× [0.50, 0.50]"
    assert speed_up_text(speed_up(runs(100), runs(50), "steps", False)) == "at least 2.00×"
    assert speed_up_text(speed_up(runs(50), runs(100), "steps", False)) == "at most 0.50×"
    assert speed_up_text(speed_up(runs(100), runs(100), "steps", False)) == "unknown"


def test_a_plateau_is_long_level_and_off_the_floor():
    def found(*values):
        return plateau(list(enumerate(values, 1)), 0.7)

    assert found(0.1, 0.45, 0.5, 0.48, 0.52, 0.8, 1, 1, 1, 1) == (2, 5)
    assert not found(0, 0, 0, 0, 0.4, 0.8, 1, 1, 1)
    assert not found(0.1, 0.25, 0.4, 0.55, 0.7)


@pytest.mark.parametrize("shared_start", [False, True])
def test_a_borrowers_own_part_starts_from_its_donors_first_weights_only_if_that_is_asked_for(shared_start):
    settings = {"task": {"kind": "collatz"}, "model": {"kind": "encoder_decoder", "width": 8}, "budget": {"steps": 1}}
    stages = [{"borrow": {"encoder": {"arm": "scratch"}}}]
    borrower = TrialConfig(**settings, stages=stages, train={"shared_start": shared_start})
    ours, donors = (build_model(config, 4).decoder.head.weight for config in (borrower, TrialConfig(**settings)))
    assert torch.equal(ours, donors) == shared_start
    assert borrower.id != TrialConfig(**settings, stages=stages, train={"shared_start": not shared_start}).id
