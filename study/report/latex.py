"""The report's main tables for a paper."""

from collections.abc import Iterable

from study.report.section import Section, Table

_ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # at the start of a row, these would be options of \\
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
        "⚠": r"\dag{}",
    }
)
_LONGEST_UNBROKEN = 30  # characters
_PAGE_CHARACTERS = 90


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cell.translate(_ESCAPES) for cell in cells) + r" \\"


def _column(cells: Iterable[str]) -> str:
    """A column of long texts wraps."""
    if max(map(len, cells)) <= _LONGEST_UNBROKEN:
        return "l"
    return rf"p{{{_LONGEST_UNBROKEN / _PAGE_CHARACTERS:.2f}\linewidth}}"


def _tabular(table: Table, title: str) -> str:
    columns = "".join(map(_column, zip(table.header, *table.rows, strict=True)))
    lines = [
        f"% {title.translate(_ESCAPES)}. It needs the package booktabs.",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _row(table.header),
        r"\midrule",
        *map(_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def files(sections: Iterable[Section]) -> dict[str, str]:
    """The tables that the page shows unfolded, by file name: `arms.tex`, `arms_2.tex` and so on."""
    found = {}
    for section in sections:
        shown = [table for table in section.tables if table.header and not table.folded]
        for number, table in enumerate(shown, start=1):
            name = section.name if number == 1 else f"{section.name}_{number}"
            found[f"{name}.tex"] = _tabular(table, table.caption or section.title)
    return found
