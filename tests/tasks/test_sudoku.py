"""Sudoku's generator against its solver, its symmetries, its scores and its files."""

import itertools
import random

import pytest
import torch
from support import command_json, data_file, drive, parse_examples, report_page, trials_of, write_space

from study.api import open_study
from study.training.trainer import Trainer
from tasks.answers import Answers, of_each_example
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.sudoku.board import Board
from tasks.sudoku.generator import Search
from tasks.sudoku.solver import solutions
from tasks.sudoku.task import Sudoku

LEVELS = range(1, 2)
TASKS = {size: Sudoku(size=size, puzzles=24) for size in (4, 6, 9)}
PUZZLE, ANSWER = "0102200002100320", "3142243142131324"


def drawn(task, split="train", count=6):
    return task.draw(Draws.at(0, split, 0, count), LEVELS)


def count_of(found, most=50):
    return sum(1 for _ in itertools.islice(found, most))


def test_both_searches_find_the_288_grids_of_size_4():
    board = Board(4)
    assert sorted(solutions(board, [0] * 16)) == sorted(Search(board).solutions([0] * 16))
    assert count_of(solutions(board, [0] * 16), 999) == 288


def test_the_pools_hold_the_36_essentially_different_minimal_puzzles_of_size_4():
    assert sum(map(len, Sudoku(size=4)._pools())) == 36


@pytest.mark.parametrize("size", TASKS)
def test_a_puzzle_has_one_solution_and_no_given_to_spare(size):
    task = TASKS[size]
    for puzzle, solution, *_ in zip(*(field.tolist() for field in drawn(task, count=2)), strict=True):
        assert list(solutions(task.board, puzzle)) == [solution]
        for cell in itertools.compress(range(size**2), puzzle):
            assert count_of(solutions(task.board, [*puzzle[:cell], 0, *puzzle[cell + 1 :]]), 2) == 2


def test_givens_is_the_fewest():
    assert (drawn(Sudoku(size=6, givens=20, puzzles=8)).givens > 0).sum(1).tolist() == [20] * 6


@pytest.mark.parametrize("size", [4, 6])
def test_both_searches_count_alike_whatever_the_givens(size):
    board = Board(size)
    search = Search(board)
    rng = random.Random(0)
    counts = set()
    for _ in range(150):
        puzzle, _ = search.puzzle(rng, 0)
        puzzle[rng.randrange(size**2)] = rng.randint(0, size)
        counts.add(count := count_of(solutions(board, puzzle)))
        assert count_of(search.solutions(puzzle)) == count
    assert {0, 1, 2} <= counts


def by_singles(board, puzzle):
    grid = list(puzzle)
    while True:
        seen = [{grid[other] for unit in board.units if cell in unit for other in unit} for cell in range(len(grid))]
        options = [
            (cell, digit)
            for cell in range(len(grid))
            for digit in range(1, board.size + 1)
            if not grid[cell] and digit not in seen[cell]
        ]
        rivals = [[move for move in options if move[0] == cell] for cell in range(len(grid))]
        rivals += [
            [move for move in options if move[0] in unit and move[1] == digit]
            for unit in board.units
            for digit in range(1, board.size + 1)
        ]
        singles = [moves[0] for moves in rivals if len(moves) == 1]
        if not singles:
            return all(grid)
        for cell, digit in singles:
            grid[cell] = digit


def test_the_slice_singles_is_what_naked_and_hidden_singles_solve():
    puzzles = drawn(TASKS[9], count=10)
    expected = [by_singles(Board(9), puzzle) for puzzle in puzzles.givens.tolist()]
    assert puzzles.by_singles.tolist() == expected
    assert len(set(expected)) == 2


@pytest.mark.parametrize("size", TASKS)
def test_the_splits_share_no_puzzle_under_any_symmetry(size):
    task = TASKS[size]
    by_split = [drawn(task, split, 400) for split in ("train", "val", "test")]
    for puzzles in by_split:
        assert torch.equal(task.board.invariant(puzzles.givens), puzzles.invariant)
        assert task.board.keeps_the_rules(puzzles.solution).all()
        assert len(puzzles.givens.unique(dim=0)) > 380
    classes = [set(puzzles.invariant.tolist()) for puzzles in by_split]
    assert len(set().union(*classes)) == sum(map(len, classes))


def test_the_symmetries_are_the_whole_group():
    grid = torch.tensor([[1, 0, 0, 0, 0, 2, 0, 3, 1, 1, 1, 0, 0, 0, 0, 0]]).expand(60_000, -1)
    [images] = Board(4).under_a_symmetry(Draws.at(0, "train", 0, len(grid)), grid)
    assert len(images.unique(dim=0)) == 128 * 24


def test_any_of_several_solutions_is_right_and_a_valid_grid_without_the_givens_is_not():
    task = TASKS[4]
    puzzle = "1234" + "." * 12
    puzzles = task.read_file(data_file(f"{puzzle}\n" * 3)).at(slice(None))
    *_, other = solutions(task.board, puzzles.givens[0].tolist())
    broken = puzzles.solution[0].index_fill(0, torch.tensor([15]), puzzles.solution[0, 14])
    grids = torch.stack([torch.tensor(other), torch.tensor(list(map(int, ANSWER))), broken])
    assert not torch.equal(grids[0], puzzles.solution[0])
    scores = task.score(puzzles, puzzles.solution - 1, Answers(grids - 1), LEVELS)
    assert scores["accuracy"].tolist() == scores["search/accuracy"].tolist() == [1, 0, 0]
    assert scores["singles/accuracy"].isnan().all()
    assert of_each_example(scores["cells/accuracy"])[[0, 2]].tolist() == pytest.approx([1, 11 / 12])


@pytest.mark.parametrize(
    "content",
    [
        f"{PUZZLE}\n",
        f"# from a list of 2006\r\n{PUZZLE.replace('0', '.')} rated 1.2\r\n\r\n",
        f"{PUZZLE}:1:{ANSWER}",
        f"{PUZZLE},{ANSWER}",
        f"Puzzle,Solution\n{PUZZLE},{ANSWER}\n",
        f'source,QUESTION,answer,rating\n"a, b",{PUZZLE},,3\n',
        f'{{"puzzle": "{PUZZLE}"}}',
        "Grid 01\n0102\n2000\n0210\n0320\n",
        ". 1 | . 2\n2 . | . .\n----+----\n. 2 | 1 .\n. 3 | 2 .\n".encode("utf-16"),
    ],
)
def test_every_form_of_a_file_reads_alike(content):
    puzzles = TASKS[4].read_file(data_file(content)).at(slice(None))
    assert [TASKS[4].decode(puzzles, grid - 1) for grid in puzzles[:2]] == [[PUZZLE], [ANSWER]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{PUZZLE}\n\n1100000000000000\n", "line 3: its puzzle has no solution"),
        (f"puzzle,solution\n{PUZZLE},{ANSWER[::-1]}", "line 2: its answer does not solve"),
        (f"puzzle,solution\n{PUZZLE[1:]},{ANSWER}", "line 2: its puzzle has 15 cells.*leading zeros"),
        ("." * 81, "line 1: its puzzle has 81 cells.*Set task.size"),
        (f"{PUZZLE}\n{PUZZLE[:-1]}x", "line 2: its puzzle has 'x'"),
        (f"{PUZZLE[:-1]}7", "line 1: its puzzle has '7'"),
        ("Grid 1\n0102\n2000\nGrid 2\n", "line 2: its grid has 2 rows"),
        ("Grid 1\n0102\n", "line 2: its grid ends after 1 of 4 rows"),
        ("no puzzle here\n", "has no examples"),
    ],
)
def test_bad_input_is_told_with_its_line(content, message):
    with pytest.raises(BadInput, match=message):
        TASKS[4].examples_in(data_file(content))


def test_a_study_trains_on_a_files_symmetries_and_on_none_of_a_scored_puzzles(tmp_path, capsys):
    task = TASKS[6]
    pool = torch.tensor(task._pools()[0]["givens"].copy()).long()
    [images] = task.board.under_a_symmetry(Draws.at(0, "test", 0, 6), pool[[0, 0, 1, 1, 2, 2]])
    for name, grids in (("train.txt", pool), ("test.txt", images)):
        (tmp_path / name).write_text("\n".join("".join(map(str, grid)) for grid in grids.tolist()))
    settings = {
        "task": {"kind": "sudoku", "size": 6, "puzzles": 8},
        "model": {"width": 8, "mixer": "mlp"},
        "train": {"data": "train.txt", "segments": 2},
        "eval": {"examples": 8, "times": 1, "test_data": "test.txt", "test": [{"unrolls": [2, 8]}]},
    }
    space = write_space(tmp_path, **settings, arms={"only": {}}, confirm={"seeds": 1})
    notices = command_json(capsys, "launch", "--dry-run", "--space", space)["notices"]
    assert "3 of the 24 rows of train.txt are also test examples, and are left out of training." in notices
    folder = drive(space, tmp_path)
    [trial] = trials_of(folder)
    assert trial.scores["test/accuracy"].examples == 6
    snapshot = folder.snapshot()
    stream = Trainer(snapshot.study.assignment(trial), torch.device("cpu"), snapshot.files).stream
    trained = stream.problems(0, torch.arange(500), LEVELS).givens
    assert len(trained.unique(dim=0)) == 500
    assert set(task.board.invariant(trained).tolist()) == set(task.board.invariant(pool[3:]).tolist())
    [answer] = open_study(folder.path).load_model("only").predict(["".join(map(str, pool[0].tolist()))])
    assert len(answer) == 36
    page = report_page(folder)
    assert "One grid, unroll by unroll" in page
    assert "runs that collapse" in page


@pytest.mark.parametrize("line", ["534d6d6f19bc {} 2.5", "0000183b305c,{},1.2", "17 {}"])
def test_a_puzzle_can_stand_between_its_id_and_its_rating(line):
    examples = parse_examples(Sudoku(size=4), line.format("1.3..4.2..4..3.1"), "bank.txt")
    assert examples.at(slice(1)).givens.tolist() == [[1, 0, 3, 0, 0, 4, 0, 2, 0, 0, 4, 0, 0, 3, 0, 1]]
