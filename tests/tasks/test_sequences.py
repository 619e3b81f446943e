"""Any table of sequences, as people publish and save one."""

import csv
import io
import itertools
import json
import random

import pytest
import torch
from support import command, command_json, data_file, drive, randomized, trials_of, write_space

from search_spaces.spec.examples import Data, examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.api import open_study
from study.record.storage import Storage
from study.training import contract
from study.training.interface import Assignment
from study.training.scoring.prediction import Predictor
from study.training.trainer import Trainer
from tasks.answers import Answers
from tasks.errors import BadInput
from tasks.reading.files import Files
from tasks.splits import TRAIN

ROWS = [("007 jump, twice", "JUMP JUMP"), ('say " naïve', "=1+1"), ("a ; b c d", "1.0 null <end>")]


def reversals(lengths, words="a b c d e"):
    inputs = (each for length in lengths for each in itertools.product(words.split(), repeat=length))
    return [(" ".join(each), " ".join(reversed(each))) for each in inputs]


def table(rows, delimiter=",", heading=("input", "target"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([heading, *rows] if heading else rows)
    return text.getvalue()


def config_of(content, files, model=(), steps=2, **task):
    settings = {
        "task": {"kind": "sequences", **task},
        "model": {"width": 32, "heads": 2, "depth": 2, **dict(model)},
        "train": {
            "data": str(data_file(content, "rows.txt", files)),
            "optimizer": "muon",
            "lr": 0.01,
            "batch_size": 32,
        },
        "budget": {"steps": steps},
    }
    return TrialConfig.of(settings, files)


def trainer_of(config, files, **evaluation):
    return Trainer(
        Assignment(config.model_dump(mode="json"), 0, Eval(times=1, **evaluation)), torch.device("cpu"), files
    )


def rows_in(config, examples):
    problems = examples.at(slice(None))
    inputs = config.task.show(problems)
    targets = config.task.encode(problems, config.layout, range(1, 2)).targets
    return list(zip(inputs, config.task.decode(problems, targets), strict=True))


SAVED = {
    "csv": (table(ROWS), {}),
    "semicolons and a byte order mark": (table(ROWS, ";").encode("utf-8-sig"), {}),
    "a spreadsheet's tabs": (table(ROWS, "\t").encode("utf-16"), {}),
    "published tabs": ("".join(f"{question}\t{answer}\t0 1\n" for question, answer in ROWS), {"columns": [1, 2]}),
    "places under a heading": (table(ROWS, quoting=csv.QUOTE_ALL), {"columns": [1, 2]}),
    "no heading": (table([(7, answer, question) for question, answer in ROWS], heading=None), {"columns": [3, 2]}),
    "other names": (table([(0, *row) for row in ROWS], heading=("", "Src ", "TGT")), {"columns": ["src", "tgt"]}),
    "json texts": ("\n\n".join(json.dumps({"id": 1, "target": b, "input": a}) for a, b in ROWS), {}),
    "json lists": ("\r\n".join(json.dumps({"input": a.split(), "target": b.split()}) for a, b in ROWS), {}),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_reads_alike(form):
    content, task = SAVED[form]
    config = config_of(content, Files(), **task)
    assert rows_in(config, config.task.examples_in(config.task.training_file)) == ROWS


@pytest.mark.parametrize(
    ("content", "task", "message"),
    [
        ("", {}, "rows.txt has no examples"),
        ("input,target\n", {}, "rows.txt has no examples"),
        ("src,target\na,b\n", {}, r"line 1: it has no column input, but src \| target"),
        ("\na b\tc\n", {}, r"line 2: it has no column input.* as in \[1, 2\]"),
        ("a b\tc\n", {"columns": [1, 3]}, "line 1: .* has no column 3"),
        ("a\tb\n\nc\n", {"columns": [1, 2]}, "line 3: its target is empty"),
        ("input,target\na,b\nc,d,e\n", {}, "line 3: it has 3 cells"),
        ('input,target\na,b\n"c,d\n', {}, "line 3: its quotes do not pair up"),
        ('{"input": "a", "target": "b"}\n{"input": "c", "targt": "d"}', {}, "line 2: it has no target. Did you mean"),
        ('{"input": "a", "target": "b"}\n{"input": "c",\n', {}, "line 2: .* no row of JSON Lines"),
        ('[\n{"input": "a", "target": "b"},\n7\n]', {}, "line 3: .* is no row"),
        ('{"input": {"a": 1}, "target": "b"}', {}, "line 1: input should be a text"),
        ("input,target\n" + "a " * 20_000 + ",b", {}, "line 2: it has 20,001 tokens"),
        (random.Random(0).randbytes(4000), {}, "rows.txt is not a text file"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_bad_input_is_told_with_its_file_and_line(content, task, message):
    with pytest.raises(BadInput, match=message):
        config_of(content, Files(), **task)


def test_the_task_keeps_the_contract():
    assert not any(contract.problems(config_of(table(reversals([1, 2, 3])), Files())).values())


@pytest.mark.parametrize("positions", ["rotary", "none", "alibi"])
def test_padding_changes_no_score(positions):
    files = Files()
    trainer = trainer_of(config_of(table(reversals([1, 2])), files, {"positions": positions}, steps=30), files)
    trainer.train_steps(30)
    short = [("a b c", "c b a"), ("e", "e")]
    long = [(" ".join("abcde" * 5), "a")]

    def total(rows):
        evaluation = {"test_data": data_file(table(rows), "test.csv", files)}
        scorer = trainer_of(trainer.config, files, **evaluation)
        scorer.model.load_state_dict(trainer.model.state_dict())
        scores = scorer.test(ended=True)
        return torch.tensor([len(rows) * scores[f"test/{name}"].value for name in ("loss", "accuracy")])

    torch.testing.assert_close(total(short + long), total(short) + total(long))


def test_a_model_learns_to_write_the_target_and_is_scored_on_rows_that_it_never_saw():
    files = Files()
    rows = reversals([2, 3, 4])
    config = config_of(table(rows), files, steps=500)
    trainer = trainer_of(config, files)
    [result] = trainer.run()
    splits = Splits(config, Eval(), files)
    parts = [rows_in(config, examples_of(config.task, data, files)) for data in splits.data.values()]
    assert sorted(itertools.chain(*parts)) == sorted(rows)
    assert all(parts)
    answers = Predictor(trainer.model, config).predict([question for question, _ in parts[2]])
    right = sum(answer == target for answer, (_, target) in zip(answers, parts[2], strict=True))
    assert 0.8 < right / len(answers) == pytest.approx(result.metrics["test/accuracy"])


def test_the_shortcuts_recall_only_what_is_trained_on():
    files = Files()
    rows = [("a a a", "x"), ("b b b", "y y"), ("c c", "z"), ("c a", "z"), ("a b c", "w")]
    scored = data_file(table([("a a b", "x"), ("b c b", "y y"), ("b b", "z"), ("a b c", "w")]), "test.csv", files)
    config = config_of(table(rows), files)
    splits = Splits(config, Eval(val_data=scored, test_data=scored), files)
    problems = examples_of(config.task, Data(scored, "test"), files).at(slice(None))
    found = config.task.learned_shortcuts(splits.training_examples(config.task))(problems)
    assert config.task.decode(problems, found["commonest_target"].tokens) == ["z"] * 4
    assert config.task.decode(problems, found["nearest_input"].tokens) == ["x", "y y", "y y", "x"]


def test_a_target_that_training_never_has_is_never_right():
    files = Files()
    config = config_of(table(reversals([2])), files)
    scored = data_file(table([("new a", "other"), ("newer a", "a"), ("a", "a")]), "test.csv", files)
    splits = Splits(config, Eval(test_data=scored), files)
    assert len(splits.scored_rows(config.task, Data(scored, "test"), 1)) == 3
    problems = examples_of(config.task, Data(scored, "test"), files).at(slice(None))
    targets = config.task.encode(problems, config.layout, range(1, 2)).targets
    assert config.task.score(problems, targets, Answers(targets), range(1, 2))["accuracy"].tolist() == [0, 1, 1]


def space_on(folder, files, **changes):
    for name, rows in files.items():
        (folder / name).write_text(table(rows, "\t"), encoding="utf-8")
    settings = {
        "task": {"kind": "sequences"},
        "model": {"width": 8, "heads": 2},
        "train": {"data": "train.tsv"},
        "arms": {"only": {}},
        "eval": {"times": 1},
        "confirm": {"seeds": 1},
    }
    return write_space(folder, **settings | changes)


def test_each_slice_has_its_file_whose_rows_are_left_out_of_training(tmp_path, capsys):
    rows = reversals([3])
    files = {
        "train.tsv": rows,
        "val.tsv": rows[:4],
        "test.tsv": rows[4:9],
        "one.tsv": rows[9:15],
        "two é.tsv": reversals([1]),
    }
    evaluation = {"val_data": "val.tsv", "test_data": "test.tsv", "test": [{"data": ["one.tsv", "two é.tsv"]}]}
    space = space_on(tmp_path, files, eval=evaluation)
    notice = "15 of the 125 rows of train.tsv are also validation or test examples, and are left out of training."
    assert notice in command_json(capsys, "launch", "--dry-run", "--space", space)["notices"]
    folder = drive(space, tmp_path)
    [trial] = trials_of(folder)
    assert [trial.scores[f"test/{name}accuracy"].examples for name in ("", "one/", "two__/")] == [5, 6, 5]
    snapshot = folder.snapshot()
    trainer = Trainer(snapshot.study.assignment(trial), torch.device("cpu"), snapshot.files)
    drawn = trainer.stream.problems(0, torch.arange(5000), range(1, 2))
    examples = examples_of(trainer.config.task, trainer.stream.splits.data[TRAIN], snapshot.files)
    assert drawn.tokens.unique(dim=0).tolist() == examples.at(slice(15, None)).tokens.tolist()
    assert open_study(folder.path).examples("only", "one")["target"].to_list() == [target for _, target in rows[9:15]]


def test_a_slice_can_be_added_unless_its_rows_were_trained_on(tmp_path):
    files = {"train.tsv": reversals([3]), "new.tsv": reversals([2]), "old.tsv": reversals([3])[:20]}
    drive(space_on(tmp_path, files), tmp_path)
    grown = drive(space_on(tmp_path, files, eval={"times": 1, "test": [{"data": "new.tsv"}]}), tmp_path)
    assert "test/new/accuracy" in trials_of(grown)[0].scores
    with pytest.raises(BadInput, match=r"Without old.tsv as a slice, \d+ of its problems belong to the training"):
        drive(space_on(tmp_path, files, eval={"times": 1, "test": [{"data": "old.tsv"}]}), tmp_path)


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        ({"train.tsv": reversals([1])[:1]}, {}, "train.tsv is too small to split"),
        (
            {"train.tsv": reversals([3]), "long.tsv": reversals([4])},
            {"eval": {"test_data": "long.tsv"}},
            "long.tsv has examples of 9 positions",
        ),
        ({"train.tsv": reversals([3])}, {"eval": {"test_data": "train.tsv"}}, "nothing left to train on"),
        (
            {"train.tsv": reversals([3]), "b.tsv": reversals([2, 3])},
            {"sweep": {"train.data": ["train.tsv", "b.tsv"]}},
            "parts of different files",
        ),
    ],
)
def test_a_study_that_would_mislead_is_refused(tmp_path, capsys, files, changes, message):
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space_on(tmp_path, files, **changes))
    assert status == 2
    assert message in error


def test_longer_inputs_are_answered_where_positions_allow_it():
    config = config_of(table(reversals([2])), Files(), {"positions": "rotary"})
    [answer] = Predictor(randomized(config), config).predict([{"input": list("abcdeabcde")}])
    assert len(answer.split()) <= 11
    learned = config_of(table(reversals([2])), Files())
    with pytest.raises(BadInput, match="positions are learned"):
        Predictor(randomized(learned), learned).predict(["a b c d e a b"])


PAIRS = [(f"say {word} {count}", " ".join([word.upper()] * count)) for word in ("red", "naïve") for count in (1, 2, 3)]
OBJECTS = [{"input": question, "target": answer} for question, answer in PAIRS]


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("".join(f"IN: {question} OUT: {answer}\r\n\n" for question, answer in PAIRS), {}),
        (json.dumps(OBJECTS), {}),
        (json.dumps(OBJECTS, indent=2), {}),
        ("[\n" + ",\n".join(map(json.dumps, OBJECTS)) + "\n]\n", {}),
        (
            json.dumps(
                [{key: [*value.split(), *[""] * 30] for key, value in row.items()} for row in OBJECTS], indent=1
            ),
            {},
        ),
        (json.dumps(PAIRS), {"columns": [1, 2]}),
        ("\n".join(json.dumps([question.split(), answer.split()]) for question, answer in PAIRS), {"columns": [1, 2]}),
    ],
)
def test_published_forms_read_as_a_plain_table_does(text, task):
    def problems(text, **task):
        files = Files()
        train = {"data": files.add_content(text.encode(), "rows")}
        settings = {"task": {"kind": "sequences", **task}, "model": {}, "train": train, "budget": {"steps": 1}}
        own = TrialConfig.of(settings, files).task
        return own.examples_in(own.training_file).at(slice(None)).tokens

    assert torch.equal(problems(text, **task), problems("\n".join(map(",".join, [("input", "target"), *PAIRS]))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IN: a OUT: b\nIN: c\n", "line 2: 'IN: c' should be IN: … OUT: …"),
        (json.dumps([*OBJECTS, {"input": "a", "target": ""}], indent=1), "line 26: its target is empty"),
        (json.dumps(OBJECTS, indent=1)[:-30], "line 22: a JSON array should go on with a whole row"),
        (json.dumps(OBJECTS)[:-1], "not with the file's end"),
        ("input,target\n" + "".join(f"{n}+{n % 7},{n + n % 7}\n" for n in range(99)), "Tokens need spaces between"),
    ],
)
def test_a_table_that_cannot_be_read_or_answered_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "rows").write_text(text)
    space = write_space(tmp_path, task={"kind": "sequences"}, train={"data": "rows"}, eval={}, arms=None)
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space)
    assert status == 2
    assert message in error


def test_the_dry_run_gives_the_share_of_padding(tmp_path, capsys):
    rows = [f"{number // 10} {number % 10},a\n" for number in range(99)]
    (tmp_path / "rows").write_text("".join(["input,target\n", *rows, f"{'1 ' * 102},a\n"]))
    (tmp_path / "held").write_text("input,target\n1 2 3,a\n")
    evaluation = {"val_data": "held", "test_data": "held"}
    settings = {"task": {"kind": "sequences"}, "model": {}, "train": {"data": "rows"}, "eval": evaluation, "arms": None}
    notices = command_json(capsys, "launch", "--dry-run", "--space", write_space(tmp_path, **settings))["notices"]
    assert f"{1 - 5 / 104:.1%} of what training pays for is padding" in str(notices)


def test_a_model_predicts_without_its_training_file(tmp_path):
    """A model that is logged to MLflow carries the vocabulary, and not the table that it was made from."""
    files = Files()
    config = config_of(table(reversals([2])), files)
    network = randomized(config)
    expected = Predictor(network, config).predict(["a b"])
    storage = Storage(str(tmp_path))
    files.keep_in(storage)
    (tmp_path / config.train.data).unlink()
    without_the_file = TrialConfig.of(config.model_dump(mode="json"), Files(storage))
    assert Predictor(network, without_the_file).predict(["a b"]) == expected
