"""Rows that are texts for a tokenizer of Hugging Face's: the input, a space, the target, and a text that ends it.

token    2  +  2  =   4
target             4  \\n

Each token is stored as its id plus one, because 0 is PAD.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from tasks.errors import BadInput
from tasks.reading.examples import Examples
from tasks.reading.rows import BadRow, Rows
from tasks.reading.tables import Table
from tasks.sequences.problems import PAD, Row, Sequences, Sizes, check_lengths, first_tokens, sizes_of, written_in
from tasks.text.tokenizers import Pretrained


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


class Subwords:
    """The `Coding` for a Hugging Face tokenizer."""

    sizes: Sizes

    def __init__(self, tokenizer: Pretrained, vocabulary_id: str, end: str) -> None:
        """`sizes` must be set afterwards, from what `write_sizes` has written."""
        self._tokenizer = tokenizer
        self._end = end
        self.size = tokenizer.size
        self.id = vocabulary_id

    def write_sizes(self, training: Table, out: IO[bytes]) -> None:
        """Tokenizes the training file, and writes its `Sizes` as JSON."""
        lengths: set[tuple[int, int]] = set()

        def take(rows: Rows) -> None:
            for row, tokens in enumerate(self.rows(rows.columns["input"], rows.columns["target"])):
                check_lengths(row, *self.lengths(tokens))
                lengths.add(self.lengths(tokens))

        training.read(take)
        if not lengths:
            raise BadInput(f"{training.file.name} has no examples.")
        sizes = sizes_of(lengths)
        out.write(json.dumps(sizes._replace(length=sizes.length - 1)).encode())  # there is no separator

    def rows(self, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Row]:
        """Tokenizes each input together with its target, and cuts the target's tokens off the end.

        If a token spans the boundary between the two, the target is tokenized by itself.
        """
        questions = list(map(_text, inputs))
        answers = list(map(_text, targets))
        for row, answer in enumerate(answers):
            if self._end in answer:
                cause = f"its target holds {self._end!r}, which ends an answer"
                raise BadRow(row, f"{cause}. Set task.end to another text, such as the tokenizer's end token")
        endings = [f" {answer}{self._end}" if answer else "" for answer in answers]
        encode = self._tokenizer.encode_each
        found = []
        wholes = encode([question + ending for question, ending in zip(questions, endings, strict=True)])
        for given, whole, ending in zip(encode(questions), wholes, endings, strict=True):
            written = whole[len(given) :] if whole[: len(given)] == given else encode([ending])[0]
            found.append(([token + 1 for token in given], [token + 1 for token in written]))
        return found

    @staticmethod
    def lengths(row: Row) -> tuple[int, int]:
        given, written = row
        if len(written) <= 1:  # one token can hold both the target and its end
            return len(given), len(written)
        return len(given), len(written) - 1

    def with_room(self, row: Row, room: int) -> Row:
        given, written = row
        return given, [*written, *[1] * (room + 1 - len(written))]

    def for_the_model(self, tokens: Tensor) -> Tensor:
        return (tokens - 1).clamp(min=0)

    def inputs(self, problems: Sequences) -> Tensor:
        return first_tokens(problems, problems.input_length + 1)

    def text_of_the_input(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token - 1 for token in tokens if token != PAD])

    def text_of_the_answer(self, written: list[int]) -> str:
        return self._up_to_the_end(written)[0]

    def _up_to_the_end(self, written: list[int]) -> tuple[str, bool]:
        """The answer's text, and whether it was ended. A special token, such as end-of-text, ends an answer too."""
        tokens = list(itertools.takewhile(lambda token: token >= 0, written))
        plain = list(itertools.takewhile(lambda token: token not in self._tokenizer.special_tokens, tokens))
        answer, end, _ = self._tokenizer.decode(plain).partition(self._end)
        return answer.strip(), bool(end) or len(plain) < len(tokens)

    def are_right(self, problems: Sequences, targets: Tensor, written: Tensor) -> Tensor:
        """Compares texts and not tokens, as a model can write one text with other tokens."""
        pairs = zip(written_in(problems, targets), written_in(problems, written), strict=True)
        return torch.tensor([self._up_to_the_end(target) == self._up_to_the_end(answer) for target, answer in pairs])

    def remarks(self, training: Examples, scored: Examples) -> Iterator[str]:
        return iter(())
