"""A winner is one trial everywhere, and can leave its study."""

import pytest
import torch
import yaml
from support import ROOT, command, command_json, drive, trials_of, write_space

from study.analysis.results import Results
from study.api import open_study
from study.tracking.store import TRIAL_TAG, Store
from study.training.trainer import Trainer


def exported(capsys, folder, tmp_path, name, *flags):
    """The export's own study, launched from another folder."""
    status, text, _ = command(capsys, "export", folder.path, name, *flags)
    assert status == 0
    assert len(text.splitlines()) <= 40
    assert text == open_study(folder.path).export(name, weights=bool(flags))
    (elsewhere := tmp_path / "elsewhere").mkdir(exist_ok=True)
    (elsewhere / "winner.yaml").write_text(text, encoding="utf-8")
    return drive(elsewhere / "winner.yaml", elsewhere, name=name + "".join(flags)), yaml.safe_load(text)


def values(trial):
    return {name: score.value for name, score in trial.scores.items()}


def test_an_export_trains_the_same_configuration_and_writes_no_default(copied, tmp_path, capsys):
    again, settings = exported(capsys, copied, tmp_path, "looped")
    winner = Results(copied).winner("looped")
    assert {trial.config_id for trial in trials_of(again)} == {winner.config_id}
    assert values(next(trial for trial in trials_of(again) if trial.seed == winner.seed)) == values(winner)
    assert settings["train"].keys() == {"batch_size", "lr", "optimizer"}


@pytest.fixture
def with_files(tmp_path):
    """A plug-in, data files, a slice's file whose rows are in the training file too, and a donor."""
    rows = [f"{a} {b} {c}\t{c} {a}\n" for a in "pqrs" for b in "pqrs" for c in "pqrs"]
    (home := tmp_path / "a: #1 é").mkdir()
    (home / "train.tsv").write_text("".join(rows))
    (home / "own.tsv").write_text("".join(rows[:9]))
    settings = {
        "plugin": str(ROOT / "examples" / "gated_update.py"),
        "task": {"kind": "sequences", "columns": [1, 2]},
        "model": {"kind": "gated", "width": 8, "loop": {"unrolls": 2}},
        "train": {"data": "train.tsv"},
        "eval": {"times": 1, "test": [{"data": "own.tsv"}]},
        "arms": {"donor": {}, "borrower": {"stages": [{"borrow": {"looped": {"arm": "donor"}}}, {"freeze": ["head"]}]}},
        "confirm": {"seeds": 1},
    }
    folder = drive(write_space(home, **settings), home)
    (home / "train.tsv").unlink()
    return folder


@pytest.mark.parametrize("arm", ["donor", "borrower"])
def test_an_export_has_its_plugin_its_files_and_its_donor(with_files, tmp_path, capsys, arm):
    again, _ = exported(capsys, with_files, tmp_path, arm)
    assert values(trials_of(again)[0]) == values(Results(with_files).winner(arm))


def test_with_weights_it_starts_from_the_checkpoint(with_files, tmp_path, capsys):
    again, _ = exported(capsys, with_files, tmp_path, "donor", "--weights")
    snapshot = again.snapshot()
    trainer = Trainer(snapshot.study.assignment(snapshot.trials[0]), torch.device("cpu"), snapshot.files)
    torch.testing.assert_close(
        trainer.model.state_dict(), open_study(with_files.path).load_model("donor").network.state_dict()
    )


def test_the_winner_is_of_the_best_search_everywhere_and_no_logged_model_is_deleted(tmp_path, capsys):
    def later_searches_are_better(job, update):
        if update.result and update.result.metrics and "-r1-" in job.trial:
            update.result.metrics["val/loss"] -= 1
        return update

    def study_with(repeats):
        space = write_space(
            tmp_path, arms={"only": {}}, search={"trials_per_arm": 2, "repeats": repeats}, confirm={"seeds": 1}
        )
        folder = drive(space, tmp_path, tamper=later_searches_are_better)
        command_json(capsys, "sync", folder.path)
        return folder

    study_with(repeats=1)
    folder = study_with(repeats=2)
    assert open_study(folder.path).winners() == {"only": "only-c1"}
    assert command_json(capsys, "report", folder.path)["arms"]["only"]["winner"] == "only-c1"
    assert "only-c1" in command(capsys, "report", folder.path)[1]
    assert "only-c1" in (folder.path / "report.html").read_text()
    assert command_json(capsys, "status", folder.path)["arms"]["only"]["winner"] == "only-c1"
    assert {command_json(capsys, name, folder.path, "only")["trial"] for name in ("export", "evaluate", "replay")} == {
        "only-c1"
    }
    study = open_study(folder.path)
    assert (
        study.load_model("only").settings
        == study.load_model("only-c1").settings
        != study.load_model("only-c0").settings
    )
    client = Store.local(tmp_path).client()
    models = client.search_logged_models([client.get_experiment_by_name("tiny").experiment_id])
    assert {model.tags[TRIAL_TAG]: model.tags["winner"] for model in models} == {"only-c0": "false", "only-c1": "true"}
