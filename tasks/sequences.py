"""Any table of sequences: the model reads a row's input, and writes its target token by token.

    token    011  t1  .  |    011  010
    target               011  010  end

What fills a row up comes after its end, and no position sees a later one. So padding changes no score.
"""

import itertools
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers, Shortcuts
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import key
from tasks.errors import BadInput
from tasks.measures import ACCURACY
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.rows import BadRow, Numbers, Rows
from tasks.reading.tables import Table

_PAD, _SEPARATOR, _END, _UNKNOWN = range(4)
_SPECIAL = ("<pad>", "<separator>", "<end>", "<unknown>")
_MOST_TOKENS = 16_384
_MOST_NEIGHBORS = 16_384  # training inputs, evenly spaced, among which the nearest is looked for
_COMPARISONS_AT_ONCE = 2**24


class Sequences(NamedTuple):
    tokens: Tensor  # [examples, length]: the input, a separator, the target, an end, and zeros
    """One that the vocabulary lacks is a negative number of its own, so that two such inputs still differ."""
    input_length: Tensor  # [examples]


class _Vocabulary(dict[str, int]):
    """With the sizes of the training file's rows."""

    def __init__(self, words: list[str], length: int, longest_input: int, growth: float) -> None:
        super().__init__({word: token for token, word in enumerate(words, len(_SPECIAL))})
        self.words = [*_SPECIAL, *words]
        self.id = f"{key(*words):x}"
        self.length = length
        self.longest_input = longest_input
        self.growth = growth
        """The most that a target is longer than its input, as a factor."""

    def __missing__(self, word: str) -> int:
        return -1 - zlib.crc32(word.encode(errors="replace")) // 2


def _words(rows: Rows) -> list[tuple[list[str], list[str]]]:
    """Each row's input and target."""
    found = list(zip(map(str.split, rows.columns["input"]), map(str.split, rows.columns["target"]), strict=True))
    for row, (question, answer) in enumerate(found):
        if not question or not answer:
            raise BadRow(row, f"its {'target' if question else 'input'} is empty")
        if len(question) + len(answer) > _MOST_TOKENS:
            raise BadRow(row, f"it has {len(question) + len(answer):,} tokens, above the limit of {_MOST_TOKENS:,}")
    return found


def _split(cell: Any) -> list[str]:
    return cell.split() if isinstance(cell, str) else list(map(str, cell or []))


def _inputs(problems: Sequences) -> Tensor:
    """[examples, length], with zeros after each."""
    places = torch.arange(problems.tokens.shape[1], device=problems.tokens.device)
    return problems.tokens * (places < problems.input_length[:, None])


def _targets(problems: Sequences) -> Tensor:
    """[examples, length], each from the first place on, with its end and then zeros."""
    length = problems.tokens.shape[1]
    places = problems.input_length[:, None] + 1 + torch.arange(length)
    return problems.tokens.gather(1, places.clamp(max=length - 1)) * (places < length)


def _filled_up(tokens: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, max(0, length - tokens.shape[1])))


def _on_unseen_tokens(seen: Tensor, scored: Examples) -> Iterator[str]:
    """A row cannot be right if training never sees a token of its target, or sees none of its input."""
    with_one = 0
    hopeless = 0
    for problems in scored.pieces(1):
        inputs = _inputs(problems).clamp(min=-1)
        has_a_new_target = (~seen[_targets(problems).clamp(min=-1)]).any(1)
        with_one += int((has_a_new_target | (~seen[inputs]).any(1)).sum())
        hopeless += int((has_a_new_target | (~seen[inputs] | (inputs == _PAD)).all(1)).sum())
    if hopeless == len(scored):
        raise BadInput(
            f"No scored row of {scored.source} can be right: training sees no token of its input, or not all of its "
            "target. Tokens need spaces between them, as in '1 2 + 3 4'."
        )
    if with_one:
        yield f"{with_one:,} of {len(scored):,} scored rows of {scored.source} have a token that training never sees."


class SequenceTable(Task):
    kind: Literal["sequences"] = "sequences"
    columns: list[Annotated[int, Field(ge=1)] | str] = Field(
        ["input", "target"],
        min_length=2,
        max_length=2,
        description="The names of the input's and the target's columns, or their places from 1 if there is no heading.",
    )

    @model_validator(mode="after")
    def _two_columns(self) -> Self:
        first, second = self.columns
        if type(first) is not type(second) or str(first).lower() == str(second).lower():
            raise ValueError("columns are two different names, or two different places")
        return self

    def layout(self) -> Layout:
        vocabulary = self._vocabulary()
        size = len(vocabulary.words)
        length = vocabulary.length
        return Layout(size, length, size, answers=length, causal=True, feeds_back=True, vocabulary_id=vocabulary.id)

    def _table(self, file: DataFile) -> Table:
        return Table.with_columns(file, dict(zip(("input", "target"), self.columns, strict=True)))

    def _vocabulary(self) -> _Vocabulary:
        about = f"vocabulary of {self.training_file} in {self.columns}"
        return self.once(about, lambda: _Vocabulary(**json.loads(bytes(self.kept(about, self._write_vocabulary)))))

    def _write_vocabulary(self, out: IO[bytes]) -> None:
        words: set[str] = set()
        lengths: set[tuple[int, int]] = set()

        def take(rows: Rows) -> None:
            found = _words(rows)
            words.update(*itertools.chain.from_iterable(found))
            lengths.update((len(question), len(answer)) for question, answer in found)

        self._table(self.training_file).read(take)
        if not words:
            raise BadInput(f"{self.training_file.name} has no examples.")
        facts = {
            "words": sorted(words),
            "length": 1 + max(map(sum, lengths)),
            "longest_input": max(question for question, _ in lengths),
            "growth": max(answer / question for question, answer in lengths),
        }
        out.write(json.dumps(facts).encode())

    def read_file(self, file: DataFile) -> Examples:
        return Examples.of_table(self._table(file), self.read_rows)

    def read_rows(self, rows: Rows) -> tuple[Sequences, Tensor]:
        problems = self._problems(_words(rows))
        return problems, torch.ones_like(problems.input_length)

    def _problems(self, rows: Sequence[tuple[list[str], list[str]]]) -> Sequences:
        token_of = self._vocabulary().__getitem__
        tokens: list[int] = []
        for question, answer in rows:
            tokens += (*map(token_of, question), _SEPARATOR, *map(token_of, answer), _END)
        lengths = torch.tensor([len(question) + len(answer) + 2 for question, answer in rows])
        joined = Numbers(torch.tensor(tokens), lengths).filled_up(int(lengths.max()), _PAD)
        return Sequences(joined, torch.tensor([len(question) for question, _ in rows]))

    def encode(self, problems: Sequences, layout: Layout, levels: range) -> Batch:
        tokens = _filled_up(problems.tokens, layout.length + 1)
        tokens = tokens.masked_fill(tokens < 0, _UNKNOWN)
        places = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        has_no_target = (places < problems.input_length[:, None]) | (tokens[:, 1:] == _PAD)
        return Batch(tokens[:, :-1], tokens[:, 1:].masked_fill(has_no_target, IGNORE))

    def identity(self, problems: Sequences, layout: Layout) -> Tensor:
        return _inputs(problems)

    def score(self, problems: Sequences, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        right = ((answers.tokens == targets) & (targets != _UNKNOWN)) | (targets == IGNORE)
        return {ACCURACY: right.all(dim=1).float()}

    def learned_shortcuts(self, training: Examples) -> Shortcuts:
        known = training.at(torch.linspace(0, len(training) - 1, min(len(training), _MOST_NEIGHBORS)).long())
        return partial(self._recalled, known)

    def _recalled(self, known: Sequences, problems: Sequences) -> dict[str, Answers]:
        """The nearest input is the one that differs at the fewest places."""
        targets, counts = _targets(known).unique(dim=0, return_counts=True)
        width = int(max(known.input_length.max(), problems.input_length.max()))
        theirs, ours = (_filled_up(_inputs(each), width)[:, :width].int() for each in (known, problems))
        pieces = ours.split(max(1, _COMPARISONS_AT_ONCE // theirs.numel()))
        nearest = torch.cat([(piece[:, None] != theirs).sum(2, dtype=torch.int32).argmin(1) for piece in pieces])
        guesses = {
            "commonest_target": targets[counts.argmax()].expand(len(ours), -1),
            "nearest_input": _targets(known)[nearest],
        }
        length = max(problems.tokens.shape[1] - 1, self._vocabulary().length)
        places = (torch.arange(length) - problems.input_length[:, None]).clamp(min=0)
        return {name: Answers(_filled_up(guess, length).gather(1, places)) for name, guess in guesses.items()}

    def remarks(self, training: Examples, scored: Examples) -> list[str]:
        seen = torch.zeros(len(self._vocabulary().words) + 1, dtype=torch.bool)  # the last stands for all others
        positions = 0
        for problems in training.pieces(1):
            seen[problems.tokens] = True
            positions += int((problems.tokens != _PAD).sum()) - len(problems.tokens)  # an end is only a target
        seen[_PAD] = True
        return [*self._on_padding(training, positions / len(training)), *_on_unseen_tokens(seen, scored)]

    def _on_padding(self, training: Examples, mean_length: float) -> Iterator[str]:
        length = self._vocabulary().length
        if mean_length < length:
            yield (
                f"{1 - mean_length / length:.1%} of what training pays for is padding. Every row of {training.source} "
                f"takes the {length:,} positions of the longest, and needs {mean_length:,.1f} on average."
            )

    def decode(self, problems: Sequences, tokens: Tensor) -> list[Any]:
        words = self._vocabulary().words
        written = (row[start:] for row, start in zip(tokens.tolist(), problems.input_length.tolist(), strict=True))
        return [" ".join(words[token] for token in itertools.takewhile(_END.__ne__, row)) for row in written]

    def show(self, problems: Sequences) -> list[Any]:
        words = self._vocabulary().words
        rows = zip(
            problems.tokens.masked_fill(problems.tokens < 0, _UNKNOWN).tolist(),
            problems.input_length.tolist(),
            strict=True,
        )
        return [" ".join(words[token] for token in row[:length]) for row, length in rows]

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Sequences, range]:
        """Whatever target it has, there is as much room for an answer as the rows of training had."""
        question = _split(record.get("input", record.get(str(self.columns[0]))))
        answer = _split(record.get("target", record.get(str(self.columns[1]))))
        if not question:
            raise ValueError("an example has an input: its tokens with spaces between them, or as a list")
        vocabulary = self._vocabulary()
        room = layout.length - len(question) - 1
        if len(question) > vocabulary.longest_input:
            room = max(room, math.ceil(vocabulary.growth * len(question)))
        if len(question) + room > _MOST_TOKENS:
            raise ValueError(f"with its answer it may have more tokens than the limit of {_MOST_TOKENS:,}")
        return self._problems([(question, [*answer, *[""] * (room - len(answer))])]), self.levels()

    def about(self) -> str:
        return f"write the target of an input like those in {self.training_file.name}, with no token wrong"
