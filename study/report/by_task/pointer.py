"""Pointer chasing in the report: accuracy by hop count, and by hop count and unroll count."""

from study.analysis.results import Results
from study.report import difficulty
from study.report.section import Section

_HOPS = difficulty.Axis("pointer", "hops", variant="mapping")


def by_hops(results: Results) -> Section | None:
    note = (
        "Each plot is of one kind of mapping. A score is evidence of following the hops only if it is above the dashed "
        "line, since stopping early is often right by luck."
    )
    return difficulty.accuracy(results, _HOPS, "slices", "Accuracy by hop count", note)


def hops_by_unrolls(results: Results) -> Section | None:
    note = "A model that makes one hop an unroll shows a diagonal or a staircase."
    return difficulty.against_unrolls(results, _HOPS, "unrolls", "Hops against unrolls", note)
