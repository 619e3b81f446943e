"""Training, validation and test examples from a user's files."""

import functools

import pytest
import torch
import yaml
from support import command_json, data_file, drive, parse_examples, statements

from search_spaces.validate.space import read_space
from study import api
from study.analysis.results import Results
from study.session.data_notes import data_notes
from tasks.batch import IGNORE
from tasks.catalog import TASKS
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.word_problem import elements


def spaced(numbers):
    return " ".join(map(str, numbers))


FORMATS = {
    "pointer": ({"states": 5, "hops": 3}, "table,start,hops", lambda p: f"{spaced(p.table)},{p.start},{p.hops}"),
    "lego": (
        {"experiences": 1},
        "names,first,operations,order",
        lambda p: f"{spaced(p.names)},{p.first},{spaced(p.operations[1:])},{spaced(p.order)}",
    ),
    "collatz": ({}, "n,target", lambda p: f"{p.n},{3 * p.n + 1 if p.n % 2 else p.n // 2}"),
    "word_problem": ({"length": 4}, "seed,input,target", lambda p: f"7,{spaced(p.elements)},{spaced(p.products)}"),
}


def lines_of(kind, count, split="train"):
    settings, heading, line = FORMATS[kind]
    task = TASKS[kind](**settings)
    problems = task.draw(Draws.at(0, split, 0, count), task.levels())
    rows = zip(*(field.tolist() for field in problems), strict=True)
    return task, problems, [heading, *(line(type(problems)(*row)) for row in rows)]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: "\n".join(lines).encode(),
        lambda lines: "\n".join(lines[1:]).encode(),
        lambda lines: "".join(f"{line.replace(',', ';')};;\r\n" for line in [lines[0].upper(), *lines[1:], ""]).encode(
            "utf-16"
        ),
        lambda lines: "\n\n".join('"' + line.replace(",", '", "') + '"' for line in lines).encode("utf-8-sig"),
        lambda lines: "\n".join(
            ",".join([str(index or ""), *reversed(line.split(",")), "note"]) for index, line in enumerate(lines)
        ).encode(),
        lambda lines: "\n".join(f"{line.replace(',', ';')};0,5" for line in lines).encode(),
        lambda lines: "\n".join(
            f'"a, ""b""\nc;",{line}' if n else f"note,{line}" for n, line in enumerate(lines)
        ).encode(),
        lambda lines: "\n".join(["Examples of 3 May", "", *lines[:9], lines[0], *lines[9:]]).encode(),
    ],
    ids=[
        "clean",
        "no heading",
        "from a spreadsheet",
        "quoted",
        "with an index, other columns and another order",
        "with a decimal comma",
        "with a quoted note",
        "with a title, and joined from two",
    ],
)
def test_each_tasks_file_reads_back_as_its_problems(kind, saved):
    task, problems, lines = lines_of(kind, 20)
    found = parse_examples(task, saved(lines), "file").at(slice(None))
    assert all(map(torch.equal, found, problems))


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("pointer", "0 1 2 3,0,3", "table has 4 numbers, and should have 5"),
        ("pointer", "1 2 3 4 0,0,9", "hops has 9, and the task's settings allow 3 to 3"),
        ("pointer", "1 2 3 4 0,0,3,2", "it has 4 cells, and the file has 3 columns"),
        ("pointer", "start,table,hops", "table is 'start', and should be whole numbers"),
        ("pointer", '"1 2 3 4 0,0,3', "quotes do not pair up"),
        ("collatz", "27,83", "the target is wrong: it should be 82"),
        ("collatz", "9" * 30, "n has 9999"),
        ("lego", "0 0 1 2 3 4,0,1 1 1 1 1,0 1 2 3 4 5", "no number twice"),
        ("collatz", "10001", "allow 1 to 10000"),
        ("collatz", "1e3", "should be whole numbers"),
        ("word_problem", "1,1 2 3,1 2 3", "the word has 3 elements"),
        ("word_problem", "1,1 2 3 60,1", "input has 60"),
        ("word_problem", "1,1 2 3 4,1 2", "target has 2 numbers, and should have 4"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(kind, line, message):
    task, _, lines = lines_of(kind, 1)
    with pytest.raises(BadInput, match=f"file, line 3: .*{message}"):
        parse_examples(task, "\n".join([*lines, line, "x", lines[1]]).encode(), "file")


def space_with(home, kind, files, **more):
    for name, lines in files.items():
        (home / f"{name}.csv").write_text("\n".join(lines))
    space = {
        "budget": {"steps": 4},
        "task": {"kind": kind, **FORMATS[kind][0]},
        "model": {"width": 8, "loop": {"unrolls": 2}},
        "train": {"data": "train.csv"} if "train" in files else {},
        "eval": {
            "times": 1,
            "examples": 50,
            **{f"{name}_data": f"{name}.csv" for name in files if name != "train"},
            **more,
        },
        "confirm": {"seeds": 1},
    }
    (home / "own.yaml").write_text(yaml.safe_dump(space))
    return home / "own.yaml"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_study_is_scored_on_its_files_and_says_what_they_share(tmp_path, capsys, kind):
    train = lines_of(kind, 30)[2]
    test = lines_of(kind, 5, "test")[2] + train[1:3]
    files = {"train": train, "val": lines_of(kind, 11, "val")[2], "test": test}
    folder = drive(space_with(tmp_path, kind, files, test=[{"unrolls": [1, 2]}]), tmp_path)
    trial = folder.snapshot().trial("main")
    assert trial.scores["test/accuracy"].examples == trial.scores["test/best_unrolls/accuracy"].examples == 7
    on_the_file = command_json(capsys, "evaluate", folder.path, "main", "--data", tmp_path / "val.csv")
    assert on_the_file["metrics"]["test/loss"] == trial.objective
    assert on_the_file["examples"] == 11
    assert [note for note in statements(folder) if "are also" in note] == [
        "2 of the 30 rows of train.csv are also test examples, and are left out of training."
    ]
    assert len(api.open_study(folder.path).examples("main")) == 7


def test_a_line_far_into_a_file_is_named():
    task, _, lines = lines_of("pointer", 20_000)
    lines[15_000:15_000] = ["", "0 1 2 3 4,0,3,1"]
    lines[0] += ",target"
    with pytest.raises(BadInput, match="line 15002: the target is wrong: it should be 0"):
        parse_examples(task, "\n".join(lines).encode(), "file")


def test_the_launch_says_which_splits_are_generated(tmp_path):
    valid = read_space(space_with(tmp_path, "collatz", {"train": ["n", *map(str, range(1, 1001))]}))
    assert list(data_notes(valid, valid.space.eval)) == [
        "The validation and test examples are generated. To read them from a file too, set eval.val_data and "
        "eval.test_data."
    ]


@pytest.mark.parametrize(("largest", "idle"), [(10**10, True), (10**10 + 10, False)])
def test_the_launch_says_where_the_seed_of_the_examples_has_no_effect(tmp_path, largest, idle):
    valid = read_space(space_with(tmp_path, "collatz", {}, seed=3), None, [f"task.largest={largest}"])
    assert any("eval.seed has no effect" in note for note in data_notes(valid, valid.space.eval)) == idle


def words(rows, product):
    return ["input,target", *(f"{spaced(word)},{product(word)}" for word in rows)]


def right_first(word):
    permutations = [elements("a5")[token] for token in word]
    return elements("a5").index(functools.reduce(lambda outer, inner: tuple(outer[p] for p in inner), permutations))


def test_a_file_whose_products_apply_the_right_factor_first_sets_the_order_of_all_examples(tmp_path):
    commuting = [[0, 0, 0, token] for token in range(60)] * 5
    file = words([*commuting, [1, 7, 30, 12], [5, 44, 2, 9]], right_first)
    space = space_with(tmp_path, "word_problem", {"train": file})
    folder = drive(space, tmp_path)
    for word, targets in api.open_study(folder.path).examples("main").select("input", "target").iter_rows():
        assert targets[-1] == right_first(word["elements"])
    task = Results(folder).config(folder.snapshot().trial("main")).task
    problems = task.draw(Draws.at(0, "test", 0, 9), task.levels())
    guesses = task.shortcuts(problems, task.levels(), task.layout())["last_2"].tokens[:, -1]
    assert guesses.tolist() == [right_first(word[-2:]) for word in problems.elements.tolist()]
    with pytest.raises(BadInput, match=r"They are with task\.applied_first: right"):
        read_space(space, None, ["task.applied_first=left"])


def test_words_in_another_numbering_keep_their_targets_and_do_not_mix_with_generated_ones(tmp_path):
    files = {name: words([[token, 0, 0, 0]], lambda _: 9) for token, name in enumerate(("train", "val", "test"))}
    found = parse_examples(lines_of("word_problem", 1)[0], "\n".join(files["train"]).encode(), "A5=4.csv")
    assert found.at(slice(None)).products.tolist() == [[IGNORE, IGNORE, IGNORE, 9]]
    with pytest.raises(BadInput, match=r"train\.csv are not those of our solver"):
        drive(space_with(tmp_path, "word_problem", {"train": files["train"]}), tmp_path)
    with pytest.raises(BadInput, match="does not go with the generated slice length_3"):
        drive(space_with(tmp_path, "word_problem", files, test=[{"length": 3}]), tmp_path)
    folder = drive(space_with(tmp_path, "word_problem", files), tmp_path, ["budget.steps=60"])
    assert folder.snapshot().trial("main").scores["test/accuracy"].value == 1


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_far_into_a_file_is_read_right(encoding):
    text = "plain English words\n" * 900_000 + "naïve café\n"
    assert data_file(text.encode(encoding)).read_text()[-11:] == "naïve café\n"


@pytest.mark.parametrize("before", ["", "plain words\n" * 2000, "naïve\n" * 2000], ids=["first", "sparse", "dense"])
def test_a_stray_byte_does_not_garble_utf_8(before):
    with pytest.raises(BadInput, match=f"from line {before.count(chr(10)) + 1} on"):
        data_file(before.encode() + b"it\x92s a " + "café\n".encode()).read_text()
