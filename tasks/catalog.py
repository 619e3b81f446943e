"""The shipped tasks, by kind."""

from tasks.base import Task
from tasks.collatz import Collatz
from tasks.lego import Lego
from tasks.path_star import PathStar
from tasks.pointer import Pointer
from tasks.regression import Regression
from tasks.sequences.task import SequenceTable
from tasks.sudoku.task import Sudoku
from tasks.text.task import Text
from tasks.word_problem import WordProblem

TASKS: dict[str, type[Task]] = {
    "pointer": Pointer,
    "lego": Lego,
    "path_star": PathStar,
    "collatz": Collatz,
    "word_problem": WordProblem,
    "sudoku": Sudoku,
    "regression": Regression,
    "text": Text,
    "sequences": SequenceTable,
}
