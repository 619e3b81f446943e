"""Plug-in tasks that read files: the files are hashed, stored with the study, and mapped if they are large."""

import itertools
import json

import pytest
from support import ROOT, command, command_json, drive, study, trials_of, write_space

from study.record.storage import Storage
from study.tracking.store import Store
from tasks.errors import BadInput
from tasks.reading.content import SMALL
from tasks.reading.files import Files

SHARED = {
    "plugin": str(ROOT / "examples" / "word_list.py"),
    "model": {"width": 8},
    "arms": {"only": {}},
    "confirm": {"seeds": 1},
}


def test_a_setting_that_names_a_file_is_hashed_kept_and_logged(tmp_path, capsys):
    import mlflow.pyfunc

    (tmp_path / "007").write_text("one two three four five six", encoding="utf-16")
    (tmp_path / "few.txt").write_text("one two three four")
    evaluation = {"examples": 8, "times": 1, "test": [{"words": "few.txt"}]}
    space = write_space(tmp_path, **SHARED, task={"kind": "first_in_order", "words": "007"}, train={}, eval=evaluation)
    assert command_json(capsys, "check", space)["passed"]
    folder = drive(space, tmp_path / "runs")
    assert "test/words_few/accuracy" in trials_of(folder)[0].scores
    (tmp_path / "007").write_text("six five four three two one")
    with pytest.raises(BadInput, match=r"task\.words was files/"):
        drive(space, tmp_path / "runs")
    (tmp_path / "007").unlink()
    assert command_json(capsys, "replay", folder.path, "only")["identical"]

    command_json(capsys, "sync", folder.path)
    client = Store.local(tmp_path / "runs").client()
    [logged] = client.search_logged_models([client.get_experiment_by_name("tiny").experiment_id])
    assert mlflow.pyfunc.load_model(logged.artifact_location).predict(["six two one"])[0] in range(6)


def test_a_task_with_only_a_reader_is_split_trained_and_checked(tmp_path, capsys):
    lines = [f"{''.join(letters)} {int('A' in letters)}" for letters in itertools.product("ACGT", repeat=4)]
    (tmp_path / "dna.txt").write_text("\n".join(lines))
    space = write_space(tmp_path, **SHARED, task={"kind": "labelled"}, train={"data": "dna.txt"}, eval={"times": 1})
    assert command_json(capsys, "check", space)["passed"]
    score = trials_of(drive(space, tmp_path))[0].scores["test/accuracy"]
    assert 15 < score.examples < 40
    assert score.shortcut is None
    (tmp_path / "dna.txt").write_text("\n".join([*lines, "GATTACA 1"]))
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space)
    assert status == 2
    assert "dna.txt, line 257: it should be 4 letters" in error


def test_a_large_file_is_mapped_from_the_studys_copy(tmp_path):
    (tmp_path / "large").write_bytes(content := b"0123456789" * (SMALL // 9))
    files = Files()
    name = files.add(tmp_path / "large")
    assert files.made("its end", lambda out: out.write(content[5:])) == content[5:]
    files.keep_in(place := Storage(str(tmp_path / "study")))
    of_a_worker = Files(place)
    assert not isinstance(of_a_worker.content(name), bytes)
    assert of_a_worker.read(name) == content
    assert of_a_worker.made("its end", lambda out: pytest.fail("made again")) == content[5:]


@pytest.mark.slow
def test_workers_check_and_train_a_task_whose_setting_names_a_large_file(tmp_path):
    (tmp_path / "words.txt").write_text("one two three four five six" + " " * 2 * SMALL)
    task = {"kind": "first_in_order", "words": "words.txt"}
    space = write_space(tmp_path, **SHARED, task=task, train={}, eval={"examples": 8, "times": 1})
    result = json.loads(study("launch", "--space", space, "--json", cwd=tmp_path).out)
    assert result["state"] == "finished"
    assert result["arms"]["only"]["shortcut_name"] == "first_word"
