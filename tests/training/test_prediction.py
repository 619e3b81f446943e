"""A trained model's answers are the same however they are computed, and a long call shows that it is alive."""

import random
import time

import pytest
import torch
from support import randomized

from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from study import api
from study.session import signs_of_life
from study.training import backends
from study.training.interface import Assignment
from study.training.scoring import prediction
from study.training.scoring.prediction import Predictor
from study.training.trainer import Trainer
from tasks.reading.files import Files
from tasks.sequences.task import SequenceTable

GENERATOR = random.Random(0)
TEXT = "".join(GENERATOR.choices("abcde \n", k=5000))
WORDS = list(dict.fromkeys(" ".join(GENERATOR.choices("abc", k=GENERATOR.randint(1, 7))) for _ in range(900)))
TABLE = "input,target\n" + "".join(f"{words},{' '.join(words.split()[::2])}\n" for words in WORDS)
EXAMPLES = {
    "text": [{"prompt": TEXT[row : 2 * row + 1], "tokens": 3 + row % 9, "seed": row} for row in range(20)],
    "sequences": WORDS[:20],
    "pointer": [{"table": GENERATOR.choices(range(7), k=7), "start": 0, "hops": 1 + row % 3} for row in range(20)],
}
TASKS = {"text": {"context": 12}, "sequences": {}, "pointer": {"states": 7, "max_hops": 3}}


def config_of(kind, files, loop=None):
    data = {"text": TEXT, "sequences": TABLE}.get(kind)
    settings = {
        "task": {"kind": kind, **TASKS[kind]},
        "model": {"width": 16, "heads": 2, "zero_init": False, "loop": loop or {"unrolls": 2}},
        "train": {"data": data and files.add_content(data.encode(), "data.txt"), "optimizer": "muon", "lr": 0.02},
        "budget": {"steps": 150},
    }
    return TrialConfig.of(settings, files)


@pytest.mark.parametrize("loop", [None, {"kind": "halting", "max_unrolls": 3}], ids=["fixed", "halting"])
@pytest.mark.parametrize("kind", EXAMPLES)
def test_many_examples_on_a_fast_path_get_what_each_gets_alone_on_the_reference(kind, loop, monkeypatch):
    config = config_of(kind, Files(), loop)
    predictor = Predictor(randomized(config).eval(), config)
    taken = []

    def noted(*arguments):
        taken.append(backends.scoring_backend(*arguments))
        return taken[-1]

    monkeypatch.setattr(prediction, "scoring_backend", noted)
    monkeypatch.setattr(backends, "_FLOPS_THAT_REPAY_A_PROOF", 0)
    together = predictor.predict(EXAMPLES[kind])
    assert [backend.name for backend in taken] == ["kernel"]
    monkeypatch.setattr(backends, "_FLOPS_THAT_REPAY_A_PROOF", float("inf"))
    assert together == [predictor.predict([example])[0] for example in EXAMPLES[kind]]
    assert taken[-1].name == "reference"


def test_scores_are_the_same_if_wrong_answers_are_written_out(monkeypatch):
    files = Files()
    config = config_of("sequences", files)
    trainer = Trainer(Assignment(config.model_dump(mode="json"), 0, Eval()), torch.device("cpu"), files)
    trainer.train_steps(40)
    quick = {name: score.value for name, score in trainer.validate().items()}
    assert 0 < quick["val/accuracy"] < 1
    monkeypatch.setattr(SequenceTable, "scores_only_exact_matches", lambda task: False)
    assert {name: score.value for name, score in trainer.validate().items()} == pytest.approx(quick, rel=1e-5)


def test_a_small_model_runs_on_one_thread_and_the_callers_setting_stays():
    config = config_of("pointer", Files())
    model = api.Model(Predictor(randomized(config), config))
    seen = set()
    model.network.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    torch.set_num_threads(3)
    try:
        model.predict(EXAMPLES["pointer"])
        with pytest.raises(api.BadInput):
            model.predict([{"hops": 1}])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert seen == {1}


def test_only_a_long_call_shows_progress(capsys, monkeypatch):
    with signs_of_life.showing_progress("Answering"):
        pass
    assert not capsys.readouterr().err
    monkeypatch.setattr(signs_of_life, "_SECONDS_OF_SILENCE", 0.01)
    shown = ""
    with signs_of_life.showing_progress("Answering") as note:
        note(1200, 5000)
        for _ in range(1000):
            shown += capsys.readouterr().err
            if "1,200" in shown:
                break
            time.sleep(0.01)
    assert "Answering: 1,200 of 5,000 after " in shown
