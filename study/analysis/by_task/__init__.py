"""The report's sections that belong to one task."""

from collections.abc import Callable

from study.analysis.by_task import lego, pointer
from study.analysis.results import Results
from study.analysis.section import Section

SECTIONS: dict[str, list[Callable[[Results], Section | list[Section] | None]]] = {
    "pointer": [pointer.by_hops, pointer.hops_by_unrolls],
    "lego": [lego.layers_by_heads, lego.by_variable, lego.by_operation, lego.attention],
}
