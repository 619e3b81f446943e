"""A table's rows as tensors, and the interface of a coding, which turns rows into tokens."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tasks.reading.examples import Examples
from tasks.reading.rows import BadRow, Numbers

PAD = 0
MOST_TOKENS = 16_384

Row = tuple[list[int], list[int]]
"""The tokens that a model is given, and those that it is to write. None of them is PAD."""


class Sequences(NamedTuple):
    tokens: Tensor  # [examples, length]: what is given, what is to be written, and PAD
    input_length: Tensor  # [examples]: the place of the last token that is given


class Sizes(NamedTuple):
    """The sizes of the training file's rows, in tokens."""

    length: int
    """The positions that the longest row takes."""
    longest_input: int
    growth: float
    """The largest ratio of a target's length to its input's."""


class Coding(Protocol):
    """Turns the cells of a row into tokens, and tokens back into text."""

    size: int
    """How many different tokens a model sees."""
    id: str
    """Identifies the vocabulary: it differs wherever the tokens mean something else."""
    sizes: Sizes

    def rows(self, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Row]:
        """Tokenizes each input and its target."""

    def lengths(self, row: Row) -> tuple[int, int]:
        """How many tokens the input and the target have, without a separator and an end."""

    def with_room(self, row: Row, room: int) -> Row:
        """Pads the row's answer, so that a model can write a target of `room` tokens and end it."""

    def for_the_model(self, tokens: Tensor) -> Tensor:
        """Maps the tokens of `Sequences` to the tokens that a model sees and writes."""

    def inputs(self, problems: Sequences) -> Tensor:
        """Each row's input, padded with PAD: [examples, length]."""

    def text_of_the_input(self, tokens: list[int]) -> str:
        """Decodes one row of `inputs`."""

    def text_of_the_answer(self, written: list[int]) -> str:
        """Decodes the tokens that a model has written, up to the answer's end."""

    def are_right(self, problems: Sequences, targets: Tensor, written: Tensor) -> Tensor:
        """Whether each written answer is exactly its target, [examples]."""

    def remarks(self, training: Examples, scored: Examples) -> Iterator[str]:
        """Warnings about scored rows that a model cannot get right after this training."""


def check_lengths(row: int, input_length: int, target_length: int) -> None:
    """Raises BadRow if the row's input or target is empty, or if both together are too long."""
    if not input_length or not target_length:
        raise BadRow(row, f"its {'target' if input_length else 'input'} is empty")
    if input_length + target_length > MOST_TOKENS:
        raise BadRow(row, f"it has {input_length + target_length:,} tokens, above the limit of {MOST_TOKENS:,}")


def sizes_of(lengths: set[tuple[int, int]]) -> Sizes:
    """The sizes of a file whose rows have these lengths of input and target, without a separator and an end."""
    longest_input = max(question for question, _ in lengths)
    growth = max(answer / question for question, answer in lengths)
    return Sizes(1 + max(map(sum, lengths)), longest_input, growth)


def problems_of(rows: Sequence[Row]) -> Sequences:
    """Stacks rows of tokens into problems, padded to the longest."""
    tokens = torch.tensor([token for given, written in rows for token in (*given, *written)])
    lengths = torch.tensor([len(given) + len(written) for given, written in rows])
    joined = Numbers(tokens, lengths).padded(int(lengths.max()), PAD)
    return Sequences(joined, torch.tensor([len(given) - 1 for given, _ in rows]))


def first_tokens(problems: Sequences, counts: Tensor) -> Tensor:
    """The first `counts` tokens of each row, padded with PAD: [examples, length]."""
    places = torch.arange(problems.tokens.shape[1], device=problems.tokens.device)
    return problems.tokens * (places < counts[:, None])


def targets_of(problems: Sequences) -> Tensor:
    """The tokens that are to be written, moved to the front and padded with PAD: [examples, length]."""
    length = problems.tokens.shape[1]
    places = problems.input_length[:, None] + 1 + torch.arange(length)
    return problems.tokens.gather(1, places.clamp(max=length - 1)) * (places < length)


def written_in(problems: Sequences, tokens: Tensor) -> list[list[int]]:
    """For each example, the part of a model's `tokens` [examples, answers] that follows the given input."""
    return [row[start:] for row, start in zip(tokens.tolist(), problems.input_length.tolist(), strict=True)]
