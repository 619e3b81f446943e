"""Pointer chasing in the report: accuracy by hop count, and by hop count and unroll count."""

from study.analysis import difficulty
from study.analysis.results import Results
from study.analysis.section import Section

_HOPS = difficulty.Axis("pointer", r"(?P<variant>[a-z]+)_hops_(?P<level>\d+)", "hops")


def by_hops(results: Results) -> Section | None:
    note = (
        "A random function soon falls into a short cycle, so stopping early is often right by luck: a score on it "
        "shows extrapolation only above the dashed line. One cycle through all states allows no such luck, "
        "unless two hop counts agree modulo the number of states."
    )
    return difficulty.accuracy(results, _HOPS, "slices", "Accuracy by hop count", note)


def hops_by_unrolls(results: Results) -> Section | None:
    note = "A model that makes one hop an unroll shows a diagonal or a staircase."
    return difficulty.against_unrolls(results, _HOPS, "unrolls", "Hops against unrolls", note)
