"""Sudoku. Every cell is answered at once.

token    3 1 0 2  2 0 0 0  ...     0 is a blank
target   3 1 4 2  2 4 3 1  ...     as classes from 0
"""

import random
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers, Ratio
from tasks.base import Task
from tasks.batch import Batch, Layout
from tasks.draws import Draws, key
from tasks.errors import BadInput
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.splits import SPLITS
from tasks.sudoku.batch_solver import solve_batch
from tasks.sudoku.board import Board
from tasks.sudoku.generator import Search
from tasks.sudoku.lines import digits_of, read_puzzles
from tasks.sudoku.solver import solutions

_PUZZLES_AT_ONCE = 128
_MOST_IDLE_ROUNDS = 8  # after this many rounds without a new puzzle, the size is taken to have no more
_ROWS_AT_ONCE = 4096
_GRIDS_IN_CACHE = 384  # hashing makes many passes over its grids

Solved = tuple[list[int], list[int]]
"""A puzzle and a solution of it."""


class Puzzles(NamedTuple):
    givens: Tensor  # [examples, cells]
    solution: Tensor  # [examples, cells]
    invariant: Tensor  # [examples]: a hash that no symmetry changes
    by_singles: Tensor  # [examples]: 1 if naked and hidden singles solve the puzzle


class Sudoku(Task):
    kind: Literal["sudoku"] = "sudoku"
    size: Literal[4, 6, 9] = Field(9, description="The cells in a row. A box of size 6 has 2 rows and 3 columns.")
    givens: int | None = Field(None, ge=1, description="The fewest givens. If unset, no given can be left out.")
    puzzles: int = Field(1024, ge=1, le=1_000_000, description="Puzzles in each split's pool, up to symmetry.")

    @model_validator(mode="after")
    def _has_a_blank(self) -> Self:
        if self.givens and self.givens >= self.size**2:
            raise ValueError(f"{self.givens} givens leave no blank among {self.size**2} cells")
        return self

    @property
    def board(self) -> Board:
        return self.once(("board", self.size), lambda: Board(self.size))

    @property
    def _search(self) -> Search:
        return self.once(("search", self.size), lambda: Search(self.board))

    def layout(self) -> Layout:
        cells = self.size**2
        fixed = (("size", self.size),)
        return Layout(self.size + 1, cells, self.size, answers=cells, fixed=fixed, grid=self.board.coordinates)

    def draw(self, draws: Draws, levels: range) -> Puzzles:
        pool = self._pools()[SPLITS.index(draws.split)]
        picked = draws.integers(len(pool), 1)[:, 0]
        fields = (torch.tensor(pool[name].copy(), device=draws.device)[picked] for name in Puzzles._fields)
        return self.vary(Puzzles(*(field.long() for field in fields)), draws)

    def vary(self, problems: Puzzles, draws: Draws) -> Puzzles:
        givens, solution = self.board.under_a_symmetry(draws, problems.givens, problems.solution)
        return problems._replace(givens=givens, solution=solution)

    @property
    def _record_dtype(self) -> np.dtype:
        """The layout in bytes of a puzzle that is cached with the study."""
        grid = ("i1", self.size**2)
        return np.dtype([("givens", *grid), ("solution", *grid), ("invariant", "<i8"), ("by_singles", "i1")])

    def _records(self, solved: Sequence[Solved]) -> np.ndarray:
        """The puzzles as an array of `_record_dtype`, with their invariants and whether singles solve them."""
        records = np.zeros(len(solved), self._record_dtype)
        records["givens"], records["solution"] = zip(*solved, strict=True)
        records["invariant"] = self.board.invariant(torch.tensor([puzzle for puzzle, _ in solved])).numpy()
        records["by_singles"] = [self._search.is_solved_by_singles(puzzle) for puzzle, _ in solved]
        return records

    def _pools(self) -> list[np.ndarray]:
        """The generated puzzles of each split. No two of them are related by a symmetry."""
        about = f"pools of {self.puzzles} of size {self.size} with {self.givens} givens"

        def read() -> list[np.ndarray]:
            records = np.frombuffer(self.kept(about, self._write_pools), self._record_dtype)
            return [records[records["invariant"] % len(SPLITS) == split] for split in range(len(SPLITS))]

        return self.once(about, read)

    def _write_pools(self, out: IO[bytes]) -> None:
        """Generates puzzles until each split's pool is full, or until no new ones turn up."""
        rng = random.Random(key("sudoku", self.size, self.givens or 0))
        pools: list[dict[int, bytes]] = [{} for _ in SPLITS]
        idle_rounds = 0
        while min(map(len, pools)) < self.puzzles and idle_rounds < _MOST_IDLE_ROUNDS:
            idle_rounds += 1
            for record in self._records([self._search.puzzle(rng, self.givens or 0) for _ in range(_PUZZLES_AT_ONCE)]):
                pool = pools[record["invariant"] % len(SPLITS)]
                if len(pool) < self.puzzles and record["invariant"] not in pool:
                    pool[record["invariant"]] = record.tobytes()
                    idle_rounds = 0
        if not all(pools):
            raise BadInput(
                f"Sudoku of size {self.size} has too few puzzles with {self.givens} givens to fill three splits."
            )
        out.writelines(record for pool in pools for record in pool.values())

    def encode(self, problems: Puzzles, layout: Layout, levels: range) -> Batch:
        return Batch(problems.givens, problems.solution - 1)

    def identity(self, problems: Puzzles, layout: Layout) -> Tensor:
        return problems.givens

    def kin(self, problems: Puzzles, layout: Layout) -> Tensor:
        return problems.invariant[:, None]

    def split_of(self, problems: Puzzles, layout: Layout) -> Tensor:
        return problems.invariant % len(SPLITS)

    def solve(self, problem: Any) -> list[int]:
        return [digit - 1 for digit in next(solutions(self.board, problem.givens))]

    def shortcuts(self, problems: Puzzles, levels: range, trained: Layout) -> dict[str, Answers]:
        """The shortcut fills each blank with the lowest digit that no given rules out."""
        lowest = self.board.candidates(problems.givens).int().argmax(2)
        return {"one_elimination": Answers(lowest.where(problems.givens == 0, problems.givens - 1))}

    def score(self, problems: Puzzles, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        """Scores by the rules of the game. If a puzzle has several solutions, each counts as right in every cell."""
        blank = problems.givens == 0
        grids = answers.tokens + 1
        solved = ((grids == problems.givens) | blank).all(1) & self.board.keeps_the_rules(grids)
        right = ((answers.tokens == targets) | solved[:, None]) & blank
        return {
            ACCURACY: solved.float(),
            accuracy_of("cells"): Ratio(right.sum(1), blank.sum(1)),
            accuracy_of("singles"): solved.float().where(problems.by_singles == 1, torch.nan),
            accuracy_of("search"): solved.float().where(problems.by_singles == 0, torch.nan),
        }

    def _first_solution(self, givens: list[int]) -> list[int]:
        solution = next(self._search.solutions(givens), None)
        if solution is None:
            raise ValueError("its puzzle has no solution")
        return solution

    def _solved(self, puzzle: str, answer: str) -> Solved:
        """Parses a puzzle, and checks its answer or finds one if that is empty. Raises ValueError."""
        givens = digits_of(puzzle, self.size)
        if not answer.strip():
            return givens, self._first_solution(givens)
        solution = digits_of(answer, self.size, "answer")
        keeps_the_givens = all(given in (0, digit) for given, digit in zip(givens, solution, strict=True))
        if not keeps_the_givens or 0 in solution or not self._search.is_solved_by_singles(solution):
            raise ValueError("its answer does not solve its puzzle")
        return givens, solution

    def read_file(self, file: DataFile) -> Examples:
        def write(out: IO[bytes]) -> None:
            solved: list[Solved] = []

            def take(puzzle: str, answer: str) -> None:
                if len(solved) == _ROWS_AT_ONCE:
                    out.write(self._records(solved).tobytes())
                    solved.clear()
                solved.append(self._solved(puzzle, answer))

            read_puzzles(file, self.size, take)
            out.write(self._records(solved).tobytes() if solved else b"")

        records = np.frombuffer(self.kept(f"puzzles of size {self.size} in {file}", write), self._record_dtype)
        return Examples([(_as_problems(records), torch.ones(len(records), dtype=torch.int64))], file.name)

    def agrees_with(self, problems: Puzzles) -> bool:
        return True  # reading has checked them

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        givens = np.array([digits_of(_puzzle_in(record), self.size) for record in records])  # [examples, cells]
        chunks = [givens[start : start + _ROWS_AT_ONCE] for start in range(0, len(givens), _ROWS_AT_ONCE)]
        fields = zip(*map(self._with_solutions, chunks), strict=True)
        return [Parsed(list(range(len(records))), Puzzles(*map(torch.cat, fields)), self.levels())]

    def _with_solutions(self, givens: np.ndarray) -> Puzzles:
        """The problems with these givens, [examples, cells]. Raises ValueError if one has no solution."""
        solution, by_singles = solve_batch(self.board, givens)
        for row in np.flatnonzero(solution[:, 0] == 0):
            puzzle = givens[row].tolist()
            solution[row] = self._first_solution(puzzle)
            by_singles[row] = self._search.is_solved_by_singles(puzzle)
        grids = torch.from_numpy(givens).long()
        invariant = torch.cat([self.board.invariant(part) for part in grids.split(_GRIDS_IN_CACHE)])
        return Puzzles(grids, torch.from_numpy(solution).long(), invariant, torch.from_numpy(by_singles).long())

    def decode(self, problems: Puzzles, tokens: Tensor) -> list[Any]:
        return ["".join(map(str, row)) for row in (tokens + 1).tolist()]

    def about(self) -> str:
        return f"fill in a whole {self.size}×{self.size} Sudoku, with no cell wrong"


def _puzzle_in(record: Mapping[str, Any]) -> str:
    """The cells of a user's example, as a text. Raises ValueError."""
    puzzle = next((record[name] for name in ("puzzle", "question", "input") if name in record), None)
    if not isinstance(puzzle, str | list):
        raise ValueError("an example has a puzzle: its cells as a text or a list, with . or 0 for a blank")
    return puzzle if isinstance(puzzle, str) else "".join(map(str, np.ravel(puzzle).tolist()))


def _as_problems(records: np.ndarray) -> Puzzles:
    return Puzzles(*(torch.from_numpy(records[name].copy()) for name in Puzzles._fields))
