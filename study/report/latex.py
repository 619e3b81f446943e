"""The report's figures and tables for a paper. Each is a float that fits one of two columns, with a whole caption."""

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
_WIDE = re.compile(r"[A-Zmw%#&@<>_✓]")
_PIECES = re.compile(r"[^\s_/=-]*[_/=-]*\s*")
# Widths are in digits of 7 pt, of which a column of 3.2 inches holds this many.
_COLUMN = 57
_GAP = 1.6
_WIDEST_UNBROKEN = 14
_WIDEST_CELL = 24
_MOST_LINES = 48


def _width(text: str) -> float:
    return len(text) + 0.75 * len(_WIDE.findall(text)) + 8 * sum(map(_is_foreign, text))


def _is_foreign(character: str) -> bool:
    return character not in _ESCAPES and not _PLAIN.match(character)


def escaped(text: str, width: float = _WIDEST_CELL) -> str:
    """A name may break after a sign such as `_`, and anywhere if it would still be wider than this."""
    pieces = []
    for piece in filter(None, _PIECES.findall(text)):
        characters = [f"{{[U+{ord(each):04X}]}}" if _is_foreign(each) else _ESCAPES.get(each, each) for each in piece]
        written = (r"\allowbreak{}" if _width(piece.strip()) > width else "").join(characters)
        may_break = piece[-1] in "_/=" and _width(text) > width
        pieces.append(written + r"\allowbreak{}" * may_break)
    return "".join(pieces)


def _caption(text: str, label: str) -> str:
    return rf"\caption{{\protect\raggedright {escaped(text)}}}\label{{{label}}}"


def figure(name: str, caption: str, sheets: Sequence[str]) -> str:
    """`sheets` are the names of its PDF files."""
    floats = ["% It needs the package graphicx, and the folder figures beside the paper."]
    for number, sheet in enumerate(sheets):
        text = caption if number == 0 else rf"Continued. {caption}"
        floats += [r"\begin{figure}", rf"\includegraphics[width=\linewidth]{{figures/{sheet}}}"]
        floats += [_caption(text, f"fig:{name}{f'-{number + 1}' if number else ''}"), r"\end{figure}"]
    return "\n".join(floats) + "\n"


class _Column:
    def __init__(self, heading: str, cells: Sequence[str]) -> None:
        self.cells = [heading, *cells]
        pieces = [piece.strip() for cell in self.cells for piece in _PIECES.findall(cell)]
        means = [_width(found[0]) for cell in cells if (found := re.search(r"\[[^]]*\]", cell))]  # intervals stay whole
        self.least = min(_WIDEST_UNBROKEN, max(map(_width, pieces)))
        self.liked = max(self.least, min(_WIDEST_CELL, max(map(_width, cells))))
        self.least = max(self.least, min(self.liked, max(means, default=0)), min(self.liked, _WIDEST_UNBROKEN - 2))


def _side_by_side(first: _Column, others: Sequence[_Column]) -> Iterator[list[_Column]]:
    """As many as fit. Each such part repeats the first."""
    part = [first]
    for column in others:
        if len(part) > 1 and sum(each.least + _GAP for each in (*part, column)) > _COLUMN + _GAP:
            yield part
            part = [first]
        part.append(column)
    yield part


def _widths(columns: list[_Column]) -> list[float]:
    spare = _COLUMN + _GAP - sum(column.least + _GAP for column in columns)
    wishes = [column.liked - column.least + 0.01 for column in columns]
    return [column.least + spare * wish / sum(wishes) for column, wish in zip(columns, wishes, strict=True)]


def _tabulars(columns: list[_Column]) -> Iterator[tuple[str, int]]:
    """Each with its lines, of which it has no more than a float can hold."""
    widths = _widths(columns)
    form = "".join(rf">{{\raggedright\arraybackslash}}p{{{width / (_COLUMN + 0.5):.3f}\linewidth}}" for width in widths)
    rows = []
    for cells in zip(*(column.cells for column in columns), strict=True):
        pairs = list(zip(cells, widths, strict=True))
        lines = max(math.ceil(1.15 * _width(cell) / width) if _width(cell) > width else 1 for cell, width in pairs)
        rows.append((" & ".join(escaped(cell, width) for cell, width in pairs) + r" \\", lines))
    (heading, heading_lines), *rows = rows
    while rows:
        count = max(
            1, sum(total <= _MOST_LINES - heading_lines for total in itertools.accumulate(lines for _, lines in rows))
        )
        body = [text for text, _ in rows[:count]]
        parts = [
            rf"\begin{{tabular}}{{@{{}}{form}@{{}}}}",
            r"\toprule",
            heading,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        yield "\n".join(parts), heading_lines + 2 + sum(lines for _, lines in rows[:count])
        rows = rows[count:]


def table(name: str, caption: str, content: Table) -> str:
    first, *others = (
        _Column(str(heading), list(map(str, cells)))
        for heading, *cells in zip(content.header, *content.rows, strict=True)
    )
    floats: list[list[str]] = [[]]
    used = 0
    for tabular, lines in (each for part in _side_by_side(first, others) for each in _tabulars(part)):
        if floats[-1] and used + lines > _MOST_LINES:
            floats.append([])
            used = 0
        floats[-1].append(tabular)
        used += lines
    written = ["% It needs the packages array and booktabs."]
    for number, tabulars in enumerate(floats):
        label = f"tab:{name}{f'-{number + 1}' if number else ''}"
        written += [r"\begin{table}", _caption(f"Continued. {caption}" if number else caption, label)]
        written += [rf"\smallskip\scriptsize\setlength{{\tabcolsep}}{{{_GAP / 2 / (_COLUMN + 0.5):.4f}\linewidth}}"]
        written += ["\n\\par\\smallskip\n".join(tabulars), r"\end{table}"]
    return "\n".join(written) + "\n"
