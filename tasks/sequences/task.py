"""Any table of sequences: the model reads a row's input, and writes its target token by token.

Padding comes after a row's end, and no position sees a later one. So padding changes no score.
"""

import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers, Shortcuts
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.measures import ACCURACY
from tasks.parsing import Parsed, Records, rows_by_key
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.rows import Rows
from tasks.reading.tables import Table
from tasks.sequences.problems import (
    MOST_TOKENS,
    PAD,
    Coding,
    Row,
    Sequences,
    Sizes,
    check_lengths,
    problems_of,
    targets_of,
    written_in,
)
from tasks.sequences.subwords import Subwords
from tasks.sequences.words import Words, write_vocabulary
from tasks.text.tokenizers import Pretrained, TokenizerFile

_MOST_NEIGHBORS = 16_384  # training inputs, evenly spaced, among which the nearest is looked for
_COMPARISONS_AT_ONCE = 2**24


def _padded(tokens: Tensor, length: int) -> Tensor:
    """Pads tokens [examples, positions] with PAD to at least this length."""
    return torch.nn.functional.pad(tokens, (0, max(0, length - tokens.shape[1])))


def _with_room_for_an_answer(row: Row, coding: Coding, layout: Layout) -> Row:
    """Pads a user's row so that a model can write its answer. Raises ValueError."""
    input_length, _ = coding.lengths(row)
    if not input_length:
        raise ValueError("an example has an input: a text, or a list of its tokens")
    room = layout.length - len(row[0])
    if input_length > coding.sizes.longest_input:
        room = max(room, math.ceil(coding.sizes.growth * input_length))
    if input_length + room > MOST_TOKENS:
        raise ValueError(f"with its answer it may have more tokens than the limit of {MOST_TOKENS:,}")
    return coding.with_room(row, room)


class SequenceTable(Task):
    kind: Literal["sequences"] = "sequences"
    columns: list[Annotated[int, Field(ge=1)] | str] = Field(
        ["input", "target"],
        min_length=2,
        max_length=2,
        description="The names of the input's and the target's columns, or their places from 1 if there is no heading.",
    )

    tokenizer: Literal["words"] | TokenizerFile = Field(
        "words", description="With words, tokens have spaces between them. Otherwise, the tokenizer for the cells."
    )
    end: str = Field("\n", min_length=1, description="With a tokenizer, the text that ends an answer.")

    @model_validator(mode="after")
    def _two_columns(self) -> Self:
        first, second = self.columns
        if type(first) is not type(second) or str(first).lower() == str(second).lower():
            raise ValueError("columns are two different names, or two different places")
        return self

    def layout(self) -> Layout:
        coding = self._coding()
        size = coding.size
        length = coding.sizes.length
        return Layout(size, length, size, answers=length, causal=True, feeds_back=True, vocabulary_id=coding.id)

    def _table(self, file: DataFile) -> Table:
        return Table.with_columns(file, dict(zip(("input", "target"), self.columns, strict=True)))

    def _coding(self) -> Coding:
        """The coding of the training file, cached for this process."""
        about = f"vocabulary of {self.training_file} in {self.columns}"
        tokenizer = self.tokenizer
        if isinstance(tokenizer, TokenizerFile):
            about = f"sizes of {self.training_file} in {self.columns} by {tokenizer} with {self.end!r}"
            return self.once(about, partial(self._subwords, tokenizer, about))
        return self.once(about, partial(self._words, about))

    def _words(self, about: str) -> Coding:
        kept = self.kept(about, lambda out: write_vocabulary(self._table(self.training_file), out))
        return Words(**json.loads(bytes(kept)))

    def _subwords(self, tokenizer: TokenizerFile, about: str) -> Coding:
        coding = Subwords(Pretrained(tokenizer), tokenizer.vocabulary_id, self.end)
        kept = self.kept(about, lambda out: coding.write_sizes(self._table(self.training_file), out))
        coding.sizes = Sizes(*json.loads(bytes(kept)))
        return coding

    def read_file(self, file: DataFile) -> Examples:
        return Examples.of_table(self._table(file), self.read_rows)

    def read_rows(self, rows: Rows) -> tuple[Sequences, Tensor]:
        coding = self._coding()
        found = coding.rows(rows.columns["input"], rows.columns["target"])
        for row, tokens in enumerate(found):
            check_lengths(row, *coding.lengths(tokens))
        problems = problems_of(found)
        return problems, torch.ones_like(problems.input_length)

    def encode(self, problems: Sequences, layout: Layout, levels: range) -> Batch:
        padded = _padded(problems.tokens, layout.length + 1)
        places = torch.arange(padded.shape[1] - 1, device=padded.device)
        has_no_target = (places < problems.input_length[:, None]) | (padded[:, 1:] == PAD)
        tokens = self._coding().for_the_model(padded)
        return Batch(tokens[:, :-1], tokens[:, 1:].masked_fill(has_no_target, IGNORE))

    def identity(self, problems: Sequences, layout: Layout) -> Tensor:
        return self._coding().inputs(problems)

    def score(self, problems: Sequences, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        return {ACCURACY: self._coding().are_right(problems, targets, answers.tokens).float()}

    def scores_only_exact_matches(self) -> bool:
        """With subwords, other tokens can spell the right text."""
        return self.tokenizer == "words" and type(self).score is SequenceTable.score

    def learned_shortcuts(self, training: Examples) -> Shortcuts:
        known = training.at(torch.linspace(0, len(training) - 1, min(len(training), _MOST_NEIGHBORS)).long())
        return partial(self._recall_shortcuts, known)

    def _recall_shortcuts(self, known: Sequences, problems: Sequences) -> dict[str, Answers]:
        """Answers from memory: the commonest target of `known`, and the target of the nearest known input.

        The nearest input is the one that differs at the fewest positions.
        """
        coding = self._coding()
        targets, counts = targets_of(known).unique(dim=0, return_counts=True)
        width = 1 + int(max(known.input_length.max(), problems.input_length.max()))
        known_inputs = _padded(coding.inputs(known), width)[:, :width].int()  # [known, width]
        inputs = _padded(coding.inputs(problems), width)[:, :width].int()  # [examples, width]
        pieces = inputs.split(max(1, _COMPARISONS_AT_ONCE // known_inputs.numel()))
        distances = ((piece[:, None] != known_inputs).sum(2, dtype=torch.int32) for piece in pieces)
        nearest = torch.cat([each.argmin(1) for each in distances])  # [examples]
        guesses = {
            "commonest_target": targets[counts.argmax()].expand(len(inputs), -1),
            "nearest_input": targets_of(known)[nearest],
        }
        length = max(problems.tokens.shape[1] - 1, coding.sizes.length)
        places = (torch.arange(length) - problems.input_length[:, None]).clamp(min=0)
        written = {name: _padded(guess, length).gather(1, places) for name, guess in guesses.items()}
        return {name: Answers(coding.for_the_model(tokens)) for name, tokens in written.items()}

    def remarks(self, training: Examples, scored: Examples) -> list[str]:
        return [*self._padding_remarks(training), *self._coding().remarks(training, scored)]

    def _padding_remarks(self, training: Examples) -> Iterator[str]:
        """Yields a warning with the share of the training compute that goes to padding, if there is any."""
        length = self._coding().sizes.length
        tokens = sum(int((problems.tokens != PAD).sum()) for problems in training.pieces(1))
        mean_length = tokens / len(training) - 1  # a row's last token is only a target
        if mean_length < length:
            yield (
                f"{1 - mean_length / length:.1%} of what training pays for is padding. Every row of {training.source} "
                f"takes the {length:,} positions of the longest, and needs {mean_length:,.1f} on average."
            )

    def decode(self, problems: Sequences, tokens: Tensor) -> list[Any]:
        return list(map(self._coding().text_of_the_answer, written_in(problems, tokens)))

    def show(self, problems: Sequences) -> list[Any]:
        coding = self._coding()
        return list(map(coding.text_of_the_input, coding.inputs(problems).tolist()))

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        """Leaves as much room for each answer as the training rows had, whatever target the example has."""
        coding = self._coding()
        input_column, target_column = map(str, self.columns)
        questions = [record.get("input", record.get(input_column)) for record in records]
        answers = [record.get("target", record.get(target_column)) for record in records]
        padded = [_with_room_for_an_answer(row, coding, layout) for row in coding.rows(questions, answers)]
        return [
            Parsed(rows, problems_of([padded[row] for row in rows]), self.levels())
            for rows in rows_by_key(len(given) + len(written) for given, written in padded)
        ]

    def idle_settings(self) -> dict[str, str]:
        return {"end": "there is no tokenizer"} if self.tokenizer == "words" else {}

    def about(self) -> str:
        return f"write the target of an input like those in {self.training_file.name}, with no token wrong"
