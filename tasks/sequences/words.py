"""Rows whose tokens have spaces between them. The vocabulary is that of the training file.

token    011  t1  .  |    011  010
target               011  010  end
"""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from tasks.batch import IGNORE
from tasks.draws import key
from tasks.errors import BadInput
from tasks.reading.examples import Examples
from tasks.reading.rows import Rows
from tasks.reading.tables import Table
from tasks.sequences.problems import PAD, Row, Sequences, Sizes, check_lengths, first_tokens, sizes_of, targets_of

_SEPARATOR, _END, _UNKNOWN = range(1, 4)
_SPECIAL = ("<pad>", "<separator>", "<end>", "<unknown>")


def _split(cell: Any) -> list[str]:
    """The words of a cell, which is a text, a list or None."""
    return cell.split() if isinstance(cell, str) else list(map(str, cell or []))


def write_vocabulary(training: Table, out: IO[bytes]) -> None:
    """Reads the training file, and writes the arguments of `Words` as JSON."""
    words: set[str] = set()
    lengths: set[tuple[int, int]] = set()

    def take(rows: Rows) -> None:
        for row, cells in enumerate(zip(rows.columns["input"], rows.columns["target"], strict=True)):
            question, answer = map(str.split, cells)
            check_lengths(row, len(question), len(answer))
            words.update(question, answer)
            lengths.add((len(question), len(answer)))

    training.read(take)
    if not words:
        raise BadInput(f"{training.file.name} has no examples.")
    out.write(json.dumps({"words": sorted(words), **sizes_of(lengths)._asdict()}).encode())


class _Tokens(dict[str, int]):
    def __missing__(self, word: str) -> int:
        """Gives each unknown word a negative token of its own, so that two inputs with such words still differ."""
        return -1 - zlib.crc32(word.encode(errors="replace")) // 2


class Words:
    """The `Coding` in which each word of the training file is a token."""

    def __init__(self, words: list[str], **sizes: Any) -> None:
        self._tokens = _Tokens({word: token for token, word in enumerate(words, len(_SPECIAL))})
        self._words = [*_SPECIAL, *words]
        self.size = len(self._words)
        self.id = f"{key(*words):x}"
        self.sizes = Sizes(**sizes)

    def rows(self, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Row]:
        token_of = self._tokens.__getitem__
        return [
            ([*map(token_of, _split(question)), _SEPARATOR], [*map(token_of, _split(answer)), _END])
            for question, answer in zip(inputs, targets, strict=True)
        ]

    @staticmethod
    def lengths(row: Row) -> tuple[int, int]:
        return len(row[0]) - 1, len(row[1]) - 1

    def with_room(self, row: Row, room: int) -> Row:
        given, (*answer, end) = row
        return given, [*answer, *[self._tokens[""]] * (room - len(answer)), end]

    def for_the_model(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens < 0, _UNKNOWN)

    def inputs(self, problems: Sequences) -> Tensor:
        return first_tokens(problems, problems.input_length)

    def text_of_the_input(self, tokens: list[int]) -> str:
        return " ".join(self._words[_UNKNOWN if token < 0 else token] for token in tokens if token != PAD)

    def text_of_the_answer(self, written: list[int]) -> str:
        return " ".join(self._words[token] for token in itertools.takewhile(_END.__ne__, written))

    def are_right(self, problems: Sequences, targets: Tensor, written: Tensor) -> Tensor:
        return (((written == targets) & (targets != _UNKNOWN)) | (targets == IGNORE)).all(dim=1)

    def remarks(self, training: Examples, scored: Examples) -> Iterator[str]:
        """Counts the rows with a token that training never sees. Raises BadInput if no row can be right.

        A row cannot be right if training misses a token of its target, or every token of its input.
        """
        seen = torch.zeros(self.size + 1, dtype=torch.bool)  # the last stands for all unknown words
        for problems in training.pieces(1):
            seen[problems.tokens] = True
        seen[PAD] = True
        with_a_new_token = 0
        unanswerable = 0
        for problems in scored.pieces(1):
            inputs = self.inputs(problems).clamp(min=-1)
            has_a_new_target = (~seen[targets_of(problems).clamp(min=-1)]).any(1)
            is_new = ~seen[inputs]  # [examples, length]
            has_only_new_inputs = (is_new | (inputs == PAD)).all(1)
            with_a_new_token += int((has_a_new_target | is_new.any(1)).sum())
            unanswerable += int((has_a_new_target | has_only_new_inputs).sum())
        if unanswerable == len(scored):
            raise BadInput(
                f"No scored row of {scored.source} can be right: training sees no token of its input, or not all of "
                "its target. Tokens need spaces between them, as in '1 2 + 3 4'."
            )
        if with_a_new_token:
            rows = f"{with_a_new_token:,} of {len(scored):,} scored rows of {scored.source}"
            yield f"{rows} have a token that training never sees."
