"""Writes the report's figures and tables as LaTeX floats that fit one column of a two-column paper."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from study.report.table import Table

_ESCAPES = {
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
    "✓": r"$\surd$",
    "…": r"\dots{}",
}
_PLAIN = re.compile("[ -~×·À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]")  # what pdflatex can set with any font encoding
_WIDE = re.compile(r"[A-Zmw%#&@<>_✓]")  # the characters that are clearly wider than a digit
_PIECES = re.compile(r"[^\s_/=-]*[_/=-]*\s*")  # a run of text up to the next place where a line may break
_INTERVAL = re.compile(r"\[[^]]*\]")
# The unit of all widths is the width of a digit at 7 pt.
_PAPER_COLUMN = 57  # 3.2 inches
_GAP = 1.6  # between two columns of a table
_WIDEST_UNBROKEN = 14
_WIDEST_CELL = 24
_MOST_LINES = 48  # in one float


def _width(text: str) -> float:
    """An estimate of the text's width when it is typeset."""
    return len(text) + 0.75 * len(_WIDE.findall(text)) + 8 * sum(map(_is_unsupported, text))


def _is_unsupported(character: str) -> bool:
    """Whether pdflatex cannot set the character. Such a character is written as its code point, like [U+6A21]."""
    return character not in _ESCAPES and not _PLAIN.match(character)


def escaped(text: str, width: float = _WIDEST_CELL) -> str:
    """The text with LaTeX's special characters escaped, and with line breaks allowed so that it fits `width`.

    A text that is too wide may break after `_`, `/` or `=`. A piece that is still too wide may break anywhere.
    """
    pieces = []
    for piece in filter(None, _PIECES.findall(text)):
        separator = r"\allowbreak{}" if _width(piece.strip()) > width else ""
        pieces.append(separator.join(map(_escaped_character, piece)))
        if piece[-1] in "_/=" and _width(text) > width:
            pieces.append(r"\allowbreak{}")
    return "".join(pieces)


def _escaped_character(character: str) -> str:
    if _is_unsupported(character):
        return f"{{[U+{ord(character):04X}]}}"
    return _ESCAPES.get(character, character)


def _caption(text: str, label: str, number: int) -> str:
    """The caption and label of a figure's or table's float. `number` counts its floats from 0."""
    if number:
        text = f"Continued. {text}"
        label = f"{label}-{number + 1}"
    return rf"\caption{{\protect\raggedright {escaped(text)}}}\label{{{label}}}"


def figure(name: str, caption: str, sheets: Sequence[str]) -> str:
    """The LaTeX source of a figure, with a float for each sheet. `sheets` are the base names of its PDF files."""
    floats = ["% It needs the package graphicx, and the folder figures beside the paper."]
    for number, sheet in enumerate(sheets):
        floats += [r"\begin{figure}", rf"\includegraphics[width=\linewidth]{{figures/{sheet}}}"]
        floats += [_caption(caption, f"fig:{name}", number), r"\end{figure}"]
    return "\n".join(floats) + "\n"


class _Column:
    """One column of a table, with the least width that it can have and the width that it would prefer."""

    def __init__(self, heading: str, cells: Sequence[str]) -> None:
        self.cells = [heading, *cells]
        widest_piece = max(_width(piece.strip()) for cell in self.cells for piece in _PIECES.findall(cell))
        widest_cell = max(map(_width, cells))
        widest_interval = max((_width(match[0]) for cell in cells if (match := _INTERVAL.search(cell))), default=0)
        unbroken = min(_WIDEST_UNBROKEN, widest_piece)
        self.preferred = max(unbroken, min(_WIDEST_CELL, widest_cell))
        # Intervals and short cells stay on one line.
        one_line = max(widest_interval, _WIDEST_UNBROKEN - 2)
        self.least = max(unbroken, min(self.preferred, one_line))


def _column_groups(first: _Column, others: Sequence[_Column]) -> Iterator[list[_Column]]:
    """Splits a table's columns into groups that each fit the paper's column. Every group begins with `first`."""
    group = [first]
    for column in others:
        needed = sum(member.least + _GAP for member in (*group, column))
        if len(group) > 1 and needed > _PAPER_COLUMN + _GAP:
            yield group
            group = [first]
        group.append(column)
    yield group


def _widths(columns: list[_Column]) -> list[float]:
    """Each column's least width, plus a share of the spare width in proportion to how much more it would prefer."""
    spare = _PAPER_COLUMN + _GAP - sum(column.least + _GAP for column in columns)
    wishes = [column.preferred - column.least + 0.01 for column in columns]
    return [column.least + spare * wish / sum(wishes) for column, wish in zip(columns, wishes, strict=True)]


def _line_count(cell: str, width: float) -> int:
    """An estimate of the lines that a cell takes. Wrapped lines are not full, so it allows 15% more."""
    return math.ceil(1.15 * _width(cell) / width) if _width(cell) > width else 1


def _tabulars(columns: list[_Column]) -> Iterator[tuple[str, int]]:
    """Splits the rows into tabulars that each fit one float. Yields each tabular's source and its height in lines."""
    widths = _widths(columns)
    shares = [width / (_PAPER_COLUMN + 0.5) for width in widths]
    column_spec = "".join(rf">{{\raggedright\arraybackslash}}p{{{share:.3f}\linewidth}}" for share in shares)
    rows = []  # each row's source and its height in lines
    for cells in zip(*(column.cells for column in columns), strict=True):
        source = " & ".join(map(escaped, cells, widths)) + r" \\"
        rows.append((source, max(map(_line_count, cells, widths))))
    (heading, heading_lines), *rows = rows
    while rows:
        running_totals = itertools.accumulate(lines for _, lines in rows)
        rows_that_fit = sum(total <= _MOST_LINES - heading_lines for total in running_totals)
        count = max(1, rows_that_fit)
        body, rows = rows[:count], rows[count:]
        parts = [
            rf"\begin{{tabular}}{{@{{}}{column_spec}@{{}}}}",
            r"\toprule",
            heading,
            r"\midrule",
            *(source for source, _ in body),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        yield "\n".join(parts), heading_lines + 2 + sum(lines for _, lines in body)


def table(name: str, caption: str, content: Table) -> str:
    """The LaTeX source of a table. One that is too wide or too long is split into several tabulars and floats."""
    first, *others = (
        _Column(str(heading), list(map(str, cells)))
        for heading, *cells in zip(content.header, *content.rows, strict=True)
    )
    floats: list[list[str]] = [[]]  # the tabulars in each float
    lines_used = 0
    for group in _column_groups(first, others):
        for tabular, lines in _tabulars(group):
            if floats[-1] and lines_used + lines > _MOST_LINES:
                floats.append([])
                lines_used = 0
            floats[-1].append(tabular)
            lines_used += lines
    padding = _GAP / 2 / (_PAPER_COLUMN + 0.5)
    written = ["% It needs the packages array and booktabs."]
    for number, tabulars in enumerate(floats):
        written += [r"\begin{table}", _caption(caption, f"tab:{name}", number)]
        written += [rf"\smallskip\scriptsize\setlength{{\tabcolsep}}{{{padding:.4f}\linewidth}}"]
        written += ["\n\\par\\smallskip\n".join(tabulars), r"\end{table}"]
    return "\n".join(written) + "\n"
