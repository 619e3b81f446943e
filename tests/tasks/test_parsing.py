"""A user's examples parse alike whether they come one at a time or many together."""

import random

import numpy as np
import pytest
import torch
from support import data_file

from search_spaces.spec.trial import TrialConfig
from tasks.batch import rows_of
from tasks.collatz import Collatz
from tasks.path_star import NONE
from tasks.reading.files import Files
from tasks.reading.rows import BadRow
from tasks.sudoku.batch_solver import solve_batch
from tasks.sudoku.board import Board
from tasks.sudoku.generator import Search

# For each task: its settings, some good examples, a bad one, and the message for that.
CASES = {
    "collatz": ({}, [{"n": 27}, {"n": 6}], {"n": True}, "a whole number from 1 to 10000"),
    "lego": (
        {"variables": 3, "supervised": 2},
        [{"first": 1, "operations": [0, 3]}, {"first": 4, "operations": [5, 1]}],
        {"first": 6, "operations": [0, 0]},
        "numbered from 0 to 5",
    ),
    "path_star": (
        {"min_length": 3},
        [
            {"line": "4,9|7,2|7,4|2,5/7,9"},
            {"line": "0,1|1,2|2,3|0,4|4,5|5,6/0,6"},
            {"line": "4,9|7,2|7,4|2,5/7,5=7,2,5"},
        ],
        {"line": "4,9|7,2|7,4|2,5/7,8"},
        "no path leads",
    ),
    "pointer": (
        {},
        [
            {"table": [1, 0], "start": 0, "hops": 1},
            {"table": [1, 2, 0], "start": 2, "hops": 1},
            {"table": (2, 2, 0), "start": np.int64(1), "hops": 3},
        ],
        {"table": [1, 2], "start": 0, "hops": 1},
        "hold states from 0 to 1",
    ),
    "word_problem": ({}, [{"word": [3, 58]}, {"word": [7]}, {"word": [1, 2]}], {"word": []}, "a list of elements"),
    "regression": (
        {"dimensions": 1},
        [{"x": [[1.0], [2.0]], "y": [3.0]}, {"x": [[1.0]], "y": [2.0]}],
        {"x": [[1.0]], "y": [float("nan")]},
        "a list of points",
    ),
    "sudoku": (
        {"size": 4},
        [{"puzzle": "0102200002100320"}, {"input": [[3, 1, 0, 2], [2, 0, 0, 0], [0, 2, 1, 0], [0, 3, 2, 0]]}],
        {"puzzle": "1100000000000000"},
        "no solution",
    ),
    "sequences": ({}, [{"input": "a"}, {"input": "a b a b a"}, {"input": ["b", "new"]}], {"input": ""}, "has an input"),
    "text": ({"context": 4}, [{"prompt": "a"}, {"prompt": "input,target"}], {"prompt": ""}, "at least one token"),
}


def task_of(kind):
    files = Files()
    has_a_file = kind in ("sequences", "text")
    train = {"data": str(data_file("input,target\n" + "a b,b a\n" * 40, "rows", files))} if has_a_file else {}
    settings = {"task": {"kind": kind, **CASES[kind][0]}, "model": {}, "train": train, "budget": {"steps": 1}}
    return TrialConfig.of(settings, files).task


@pytest.mark.parametrize("kind", CASES)
def test_many_examples_parse_as_each_does_by_itself(kind):
    task = task_of(kind)
    records = CASES[kind][1] * 6
    groups = task.parse_many(records, task.layout())
    assert sorted(row for group in groups for row in group.rows) == list(range(len(records)))
    for rows, problems, levels in groups:
        for index, row in enumerate(rows):
            alone, its_levels = task.parse(records[row], task.layout())
            assert levels == its_levels
            torch.testing.assert_close(rows_of(problems, slice(index, index + 1)), alone, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CASES)
def test_the_first_bad_example_is_named_with_its_own_error(kind):
    task = task_of(kind)
    _, good, bad, message = CASES[kind]
    with pytest.raises(BadRow, match=message) as raised:
        task.parse_many([*good * 6, bad, *good, {}], task.layout())
    assert raised.value.row == 6 * len(good)
    assert type(raised.value.__cause__) is ValueError


@pytest.mark.parametrize("line", ["4,9|7,2|7,4|2,5/7,9", "4,9|7,2|7,4|2,5/7,9=7,4,9", " 4, 9|7,2|7,4|2,5/7,9=\n"])
def test_a_graph_may_come_with_or_without_its_path(line):
    task = task_of("path_star")
    [parsed] = task.parse_many([{"line": line}] * 2, task.layout())
    assert parsed.problems.path.tolist() == [[7, 4, 9, NONE]] * 2


def test_a_subclass_with_its_own_parse_is_asked():
    class FromText(Collatz):
        def parse(self, record, layout):
            return super().parse({"n": int(record["input"])}, layout)

    [parsed] = FromText().parse_many([{"input": "27"}, {"input": "6"}], Collatz().layout())
    assert parsed.problems.n.tolist() == [27, 6]


@pytest.mark.parametrize("size", [4, 6, 9])
def test_sudokus_batch_solver_agrees_with_the_search(size):
    board = Board(size)
    search = Search(board)
    generator = random.Random(0)
    puzzles = [search.puzzle(generator, 0)[0] for _ in range(40)]
    for puzzle in puzzles[20:]:  # a changed cell leaves no solution, one, or several
        puzzle[generator.randrange(board.cells)] = generator.randint(0, size)
    puzzles.append([0] * board.cells)
    # Eight copies of each keep the batch large enough that the solver gives up on none.
    solutions, by_singles = (part[: len(puzzles)] for part in solve_batch(board, np.array(puzzles * 8)))
    solved = solutions.all(1)
    assert solved.tolist() == [any(search.solutions(puzzle)) for puzzle in puzzles]
    assert by_singles.tolist() == list(map(search.is_solved_by_singles, puzzles))
    assert board.keeps_the_rules(torch.from_numpy(solutions[solved]).long()).all()
    assert ((solutions == puzzles) | (np.array(puzzles) == 0))[solved].all()
