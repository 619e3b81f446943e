"""Pointer chasing: apply a fresh mapping f to a start x, k times.

    position   0    1    2    3    hops  start
    token      2    0    3    1    k=2   x=0       position i holds f(i)
    target                               3         f(f(0)) = f(2) = 3

After the study eac123/ptr-recurrent-depth, which does not give its tokens: this encoding is ours. With a scratchpad
the targets are 2 and 3, and each but the last is the next token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records, rows_by_key
from tasks.reading.rows import Rows
from tasks.splits import fingerprints, split_by

# Hop counts up to here have a token each, trained or not. Longer ones share the last, an untrained one.
_HOP_TOKENS = 64
_FEW_HOPS = 8  # what `hop_draw: counting` takes to be within a loop's reach


class Chases(NamedTuple):
    table: Tensor  # [examples, states]
    start: Tensor  # [examples]
    hops: Tensor  # [examples]


def walk(chases: Chases, steps: int) -> Tensor:
    """The state after 0, 1, ... hops, [examples, steps + 1]. Once a chase is over, its last state repeats."""
    states = chases.start[:, None]
    jump = chases.table  # makes as many hops at once as `states` has columns, so each round doubles them
    while states.shape[1] <= steps:
        states = torch.cat([states, jump.gather(1, states[:, : steps + 1 - states.shape[1]])], dim=1)
        if states.shape[1] <= steps:
            jump = jump.gather(1, jump)
    done = torch.minimum(torch.arange(steps + 1, device=chases.hops.device), chases.hops[:, None])
    return states.gather(1, done)


def _ends(chases: Chases) -> Tensor:
    """The state after the last hop, [examples], found by repeated squaring of the table."""
    state = chases.start[:, None]
    jump = chases.table
    for digit in range(int(chases.hops.max()).bit_length()):
        has_this_digit = ((chases.hops[:, None] >> digit) & 1) == 1
        state = torch.where(has_this_digit, jump.gather(1, state), state)
        jump = jump.gather(1, jump)
    return state[:, 0]


class Pointer(Task):
    kind: Literal["pointer"] = "pointer"
    states: int = Field(16, ge=2, le=4096, description="How many states the mapping is on.")
    max_hops: int = Field(4, ge=1, le=4096, description="Hop counts are uniform from 1 to this.")
    hops: int | None = Field(None, ge=1, le=100_000, description="One fixed hop count, in place of max_hops.")
    mapping: Literal["function", "permutation", "cycle"] = Field(
        "function", description="Any function, a permutation, or one cycle through all states."
    )
    hop_token: bool = Field(True, description="Whether the input tells the hop count.")
    hop_digits: int | None = Field(None, ge=1, le=17, description="Give the hop count as this many binary digits.")
    count_loss: bool = Field(False, description="A halting loop gets a loss on the digits of the hops that are left.")
    hop_draw: Literal["uniform", "counting"] = Field(
        "uniform", description="With counting, training has more short chases, and more long borrows in the count."
    )
    scratchpad: bool = Field(False, description="The model writes the state after each hop.")

    presentation = frozenset({"hop_token", "hop_digits", "count_loss", "hop_draw", "scratchpad"})
    headings = ("table,start,hops", "table,start,hops,target")

    @model_validator(mode="after")
    def _digits_fit(self) -> Self:
        if self.count_loss and not self.hop_digits:
            raise ValueError("count_loss needs hop_digits")
        if self.hop_digits and not self.hop_token:
            raise ValueError("hop_digits tells the hop count, and hop_token: false says not to")
        if self.hop_digits and self.levels()[-1] >= 2**self.hop_digits:
            raise ValueError(f"{self.levels()[-1]} hops do not fit in {self.hop_digits} hop_digits")
        return self

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """Setting `max_hops` clears a fixed `hops`, as it asks for a range of hop counts."""
        if "max_hops" in settings:
            settings = {"hops": None, **settings}
        return super().changed(settings)

    def levels(self) -> range:
        return range(self.hops, self.hops + 1) if self.hops else range(1, self.max_hops + 1)

    def level_name(self, level: int) -> str:
        return f"{self.mapping}_hops_{level}"

    def layout(self) -> Layout:
        hardest = self.levels()[-1]
        own_position = self.hop_token and not self.hop_digits  # digits are fields of the start's position
        hop_tokens = max(_HOP_TOKENS, hardest + 1) if own_position else 2 * (self.hop_digits or 0)
        answers = hardest if self.scratchpad else 1
        return Layout(
            vocabulary=self.states + hop_tokens,
            length=self.states + own_position + answers,
            classes=self.states,
            answers=answers,
            hardest=hardest,
            causal=self.scratchpad,
            feeds_back=self.scratchpad,
            fixed=tuple(
                (name, getattr(self, name)) for name in ("hop_token", "hop_digits", "count_loss", "scratchpad")
            ),
            repeated_positions=answers - 1,
            count_digits=(self.hop_digits or 0) if self.count_loss else 0,
        )

    def draw(self, draws: Draws, levels: range) -> Chases:
        if self.mapping == "function":
            table = draws.integers(self.states, self.states)
        else:
            table = draws.permutation(self.states)
        if self.mapping == "cycle":  # each state of a shuffled order points to the next
            table = table.scatter(1, table, table.roll(-1, dims=1))
        start = draws.integers(self.states, 1)[:, 0]
        hops = levels.start + draws.integers(len(levels), 1)[:, 0]
        if self.hop_draw == "counting" and draws.split == "train":
            hops = _for_counting(hops, draws, levels)
        return Chases(table, start, hops)

    def encode(self, problems: Chases, layout: Layout, levels: range) -> Batch:
        table, start, hops = problems
        states = walk(problems, max(levels[-1], self.layout().answers))  # [examples, steps + 1]
        question = [start[:, None]]
        if self.hop_token and not self.hop_digits:
            question.insert(0, (layout.classes - 1 + hops[:, None]).clamp(max=layout.vocabulary - 1))
        written = states[:, 1:-1] if self.scratchpad else states[:, :0]
        tokens = torch.cat([table, *question, written], dim=1)  # [examples, length]
        start_place = table.shape[1] + len(question) - 1

        positions = None
        if table.shape[1] < layout.classes or self.scratchpad:
            positions = torch.arange(tokens.shape[1], device=table.device).clamp(max=start_place)
            positions[table.shape[1] :] += layout.classes - table.shape[1]  # the question stays where it was trained
            positions = positions.expand_as(tokens)
        if self.hop_digits:
            tokens = _with_digits(tokens, start_place, hops, self.hop_digits, first_token=layout.classes)
        if not self.scratchpad:
            return Batch(tokens, states[:, -1:], states[:, None, 1:], positions, difficulty=hops)
        over = torch.arange(1, states.shape[1], device=table.device) > hops[:, None]
        return Batch(tokens, states[:, 1:].masked_fill(over, IGNORE), positions=positions, difficulty=hops)

    def identity(self, problems: Chases, layout: Layout) -> Tensor:
        return torch.cat([problems.hops[:, None], problems.start[:, None], 1 + problems.table], dim=1)

    def split_of(self, problems: Chases, layout: Layout) -> Tensor:
        """The split ignores the hop count, because dense supervision and a scratchpad teach every shorter chase too."""
        return split_by(fingerprints(self.identity(problems, layout)[:, 1:]))

    def solve(self, problem: Any) -> list[int]:
        states = [problem.start]
        for _ in range(problem.hops):
            states.append(problem.table[states[-1]])
        if self.scratchpad:
            return states[1:] + [IGNORE] * (self.layout().answers - problem.hops)
        return states[-1:]

    def shortcuts(self, problems: Chases, levels: range, trained: Layout) -> dict[str, Answers]:
        # Stopping after as many hops as training had solves the trained range, so it is a shortcut only beyond.
        longest = trained.hardest if levels[-1] > trained.hardest else 1
        states = walk(problems, longest)
        guesses = {
            "answer_start": states[:, 0],
            "most_common_target": problems.table.mode(dim=1).values,
            **{f"stop_after_{hops}": states[:, hops] for hops in range(1, longest + 1)},
        }
        answers = self.layout().answers
        return {name: Answers(guess[:, None].expand(-1, answers)) for name, guess in guesses.items()}

    def score(self, problems: Chases, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = {ACCURACY: (self._last(problems, answers.tokens) == self._last(problems, targets)).float()}
        if self.hops is None:
            scores[accuracy_of(self.level_name(levels.start))] = scores[ACCURACY]
        return scores

    def decode(self, problems: Chases, tokens: Tensor) -> list[Any]:
        return self._last(problems, tokens).tolist()

    def _last(self, problems: Chases, tokens: Tensor) -> Tensor:
        """Each example's final answer, [examples]. With a scratchpad, that is the state after the last hop."""
        return tokens.gather(1, problems.hops[:, None] - 1)[:, 0] if self.scratchpad else tokens[:, 0]

    def read_rows(self, rows: Rows) -> tuple[Chases, Tensor]:
        table = rows.several("table", range(self.states), count=self.states)
        chases = Chases(table, rows.single("start", range(self.states)), rows.single("hops", self.levels()))
        rows.check_target(_ends(chases))
        return chases, chases.hops

    def agrees_with(self, problems: Chases) -> bool:
        return True  # reading has checked them

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        tables, starts, hop_counts = zip(*map(_chase_in, records), strict=True)
        groups = []
        for rows in rows_by_key(zip(map(len, tables), hop_counts, strict=True)):
            states = len(tables[rows[0]])
            hops = hop_counts[rows[0]]
            self.changed({"states": states, "hops": hops}).check_fits(layout)
            table = torch.tensor([tables[row] for row in rows])  # [examples, states]
            start = torch.tensor([starts[row] for row in rows])  # [examples]
            if any(part.min() < 0 or part.max() >= states for part in (table, start)):
                raise ValueError(f"a table of {states} entries and its start hold states from 0 to {states - 1}")
            groups.append(Parsed(rows, Chases(table, start, torch.full_like(start, hops)), range(hops, hops + 1)))
        return groups

    def check_fits(self, layout: Layout) -> None:
        if self.states > layout.classes:
            raise ValueError(f"the model is built for at most {layout.classes} states, not {self.states}")
        # Hop counts beyond the vocabulary share its last token.
        super().check_fits(replace(layout, vocabulary=self.layout().vocabulary))

    def slice_name(self, changes: Mapping[str, Any]) -> str:
        rest = {name: value for name, value in changes.items() if name not in ("mapping", "hops")}
        first = self.level_name(self.hops or 0) if "hops" in changes else changes.get("mapping", "")
        return ".".join(filter(None, [first, super().slice_name(rest)]))

    def about(self) -> str:
        hops = self.hops or f"up to {self.max_hops}"
        return f"follow a table of {self.states} pointers for {hops} hops, and say where they end"

    def help_given(self) -> list[str]:
        given = []
        if self.scratchpad:
            given.append("is taught each hop, and is told the hop count through the number of tokens that it writes")
        if self.count_loss:
            given.append("is taught to count the hops down")
        if self.hop_digits:
            given.append("sees the digits of every hop count that it trains on, however few unrolls it runs for them")
        return given

    def idle_settings(self) -> dict[str, str]:
        return dict.fromkeys(("max_hops", "hop_draw"), "hops gives every example the same count") if self.hops else {}


def _chase_in(record: Mapping[str, Any]) -> tuple[list[int], int, int]:
    """The table, the start and the hop count of a user's example. Raises ValueError."""
    if missing := [name for name in Chases._fields if name not in record]:
        raise ValueError(f"an example has a table, a start and hops; this one lacks {', '.join(missing)}")
    table, start, hops = record["table"], record["start"], record["hops"]
    if isinstance(table, Sequence) and table:
        types = {*map(type, table), type(start), type(hops)}
        if types == {int} or all(issubclass(each, Integral) and each is not bool for each in types):
            return list(map(int, table)), int(start), int(hops)
    raise ValueError("table is a list of whole numbers, and start and hops are whole numbers")


def _for_counting(uniform: Tensor, draws: Draws, levels: range) -> Tensor:
    """Redraws hop counts for `hop_draw: counting`.

    A third stay uniform, a third become small, and a third lie just above a multiple of a power of two, where counting
    down needs a long borrow.
    """
    few = levels.start + draws.integers(min(_FEW_HOPS, len(levels)), 1)[:, 0]
    power = 2 ** (1 + draws.integers(max(1, levels[-1].bit_length() - 1), 1)[:, 0])
    above_a_multiple = uniform // power * power + draws.integers(_FEW_HOPS, 1)[:, 0]
    options = torch.stack([uniform, few, above_a_multiple.clamp(levels.start, levels[-1])], dim=1)
    return options.gather(1, draws.integers(3, 1))[:, 0]


def _with_digits(tokens: Tensor, place: int, hops: Tensor, digits: int, first_token: int) -> Tensor:
    """Adds the hop count's binary digits to the tokens at position `place`. Returns [examples, length, 1 + digits].

    The last axis holds a position's fields, whose embeddings the model sums. The digits' fields are `IGNORE` at every
    other position. Bit i is the token `first_token + 2 * i` if it is 0, and the next token if it is 1.
    """
    bit_indices = torch.arange(digits, device=tokens.device)
    fields = torch.full((*tokens.shape, 1 + digits), IGNORE, device=tokens.device)
    fields[:, :, 0] = tokens
    fields[:, place, 1:] = first_token + 2 * bit_indices + (hops[:, None] >> bit_indices & 1)
    return fields
