"""The word problem in the report: accuracy by length and by unroll count, and the positions that an unroll solves."""

from dataclasses import replace

from study.analysis.by_task.word_problem import SOLVED, longest_solved, positions_per_unroll
from study.analysis.difficulty import grids
from study.analysis.results import Results
from study.report import difficulty
from study.report.section import Section
from study.report.table import Table

_LENGTH = difficulty.Axis("word_problem", "elements")


def by_length(results: Results) -> Section | None:
    note = "A word counts as right only if the product at each of its positions is."
    return difficulty.accuracy(results, _LENGTH, "lengths", "Accuracy by the word's length", note)


def length_by_unrolls(results: Results) -> Section | None:
    """The section with accuracy by length and unroll count, and a table of the positions solved per unroll."""
    note = (
        f"A length is solved if {SOLVED:.0%} of its words are right, in the mean over seeds. The speed is the "
        "slope of the longest solved length, over the unroll counts up to the trained one. Zhang et al. "
        "(arXiv 2607.20594) find that it is about the trained length over the trained unrolls."
    )
    section = difficulty.against_unrolls(results, _LENGTH, "length_by_unrolls", "Length against unrolls", note)
    if section is None:
        return None
    rows = []
    for (arm, _), cells in grids(results, _LENGTH.task, _LENGTH.variant).items():
        config = results.config(results.winner(arm))
        unrolls = config.model.most_unrolls(config.layout)
        longest = longest_solved(cells)
        speed = positions_per_unroll(longest, unrolls)
        if speed is not None:
            best = max(longest, key=longest.__getitem__)
            expected = config.trained.hardest / unrolls
            rows.append([arm, f"{speed:.2f}", f"{expected:.2f}", f"{longest[best]} at {best} unrolls"])
    header = ["arm", "positions solved per unroll", "trained length / unrolls", "longest solved"]
    runs = [results.runs(arm) for arm, *_ in rows]
    return replace(section, tables=[Table(header, rows, "Speeds of the mean over seeds, with no interval", note, runs)])
