"""One test puzzle, as a trial fills it in unroll by unroll."""

from typing import Any, NamedTuple

from torch import Tensor

from study.analysis.results import Results
from study.record.entries import Trial
from study.training.backends import reference_backend
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.stopping import every_readout
from tasks.batch import rows_of

_CANDIDATES = 32
_MOST_UNROLLS = 128


class Solving(NamedTuple):
    """One puzzle, and the model's answer after each unroll."""

    givens: Tensor  # [cells]
    solution: Tensor  # [cells]
    grids: Tensor  # [unrolls, cells]: ends with the first right grid, if there is one
    box_rows: int


def solving(results: Results, trial: Trial) -> Solving:
    """How the trial solves the puzzle that takes it the most unrolls, among the first few test puzzles.

    If it solves none of them, the first puzzle is returned with all its unrolls.
    """
    network, config = results.load_model(trial)
    part = results.test_slices(trial.arm)[0]
    task: Any = part.task
    examples = next(eval_batches(part, results.splits(trial), "test"))
    puzzles = rows_of(examples.problems, slice(_CANDIDATES))
    unrolls = min(_MOST_UNROLLS, config.scored_unrolls(1))
    logits = every_readout(reference_backend(network, config), config, examples.batch.rows(slice(_CANDIDATES)), unrolls)
    grids = 1 + logits[..., : config.layout.classes].argmax(-1)  # [unrolls, examples, cells]
    right = (grids == puzzles.solution).all(2)  # [unrolls, examples]
    unrolls_needed = (1 + right.int().argmax(0)) * right.any(0)  # [examples], 0 if never solved
    chosen = int(unrolls_needed.argmax())
    shown = int(unrolls_needed[chosen]) or len(grids)
    return Solving(
        puzzles.givens[chosen],
        puzzles.solution[chosen],
        grids[:shown, chosen],
        task.board.box_rows,
    )
