"""The report's sections that apply to only one task. `SECTIONS` lists their makers by the task's kind."""

from collections.abc import Callable

from study.analysis.results import Results
from study.report.by_task import collatz, lego, path_star, pointer, regression, sequences, sudoku, text, word_problem
from study.report.section import Section

SECTIONS: dict[str, list[Callable[[Results], Section | list[Section] | None]]] = {
    "pointer": [pointer.by_hops, pointer.hops_by_unrolls],
    "lego": [lego.layers_by_heads, lego.by_variable, lego.by_operation, lego.attention],
    "path_star": [path_star.by_position, path_star.by_temperature, path_star.example],
    "collatz": [collatz.by_base],
    "word_problem": [word_problem.by_length, word_problem.length_by_unrolls],
    "sudoku": [sudoku.one_grid],
    "regression": [regression.by_points],
    "sequences": [sequences.mistakes],
    "text": [text.samples],
}
