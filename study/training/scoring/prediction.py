"""A trained model on a user's own examples: its answers, and what its loop holds after each unroll."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, starmap
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.looped import Patch, is_a_loop, run_loop
from models.settings import BlockSettings
from search_spaces.load.messages import reason
from search_spaces.spec.slices import Slice
from search_spaces.spec.trial import TrialConfig
from study.training.backends import reference_backend, scoring_backend
from study.training.scoring.continuing import PROMPTS_AT_ONCE, continue_all
from study.training.scoring.decoding import answer
from study.training.scoring.stopping import Stopping, every_readout
from tasks.base import Continuation, Task
from tasks.batch import Batch, rows_of
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.parsing import Parsed, concatenated
from tasks.reading.rows import BadRow

_UNROLLS = "unrolls"
_MOST_UNROLLS = 100_000
_MOST_ROWS = 256
_USUAL_NEW_TOKENS = 100


class Unrolled(NamedTuple):
    """A loop's run, with a row for each unroll."""

    states: Tensor  # [unrolls, examples, ...]: in a transformer, positions and width
    logits: Tensor  # [unrolls, examples, answers, classes]
    attention: Tensor  # [unrolls, blocks, examples, heads, queries, keys]


class _Group(NamedTuple):
    """Examples that can be run together."""

    rows: list[int]
    task: Task
    problems: Any
    batch: Batch
    unrolls: int
    picks_its_own: bool
    """Whether the count is only the cap of a loop that halts."""


@dataclass(frozen=True)
class Predictor:
    """Its examples are the rows of a data frame, or the dicts of a list. A key `unrolls` sets an example's count.

    A text stands for a dict that has it as `input`.
    """

    network: nn.Module
    config: TrialConfig
    slices: tuple[Slice, ...] = ()
    """Those that an example from the study's own table can name."""

    def predict(self, examples: Any, progress: Callable[[int, int], None] = lambda done, total: None) -> list[Any]:
        """Each example's answer. `progress` is told how many of the examples are done."""
        continuations: dict[int | None, dict[int, Continuation]] = defaultdict(dict)  # by the unrolls asked for
        others = {}
        records = list(_records(examples))
        for row, record in enumerate(records):
            with _blaming(row):
                plain = _plain(record)
                if not _is_from_a_slice(plain) and (continuation := self.config.task.continuation(plain)):
                    continuations[_checked_unrolls(plain.get(_UNROLLS))][row] = continuation
                else:
                    others[row] = record
        found = {}
        for row, own_answer in chain(self._answers(others), *starmap(self._continued, continuations.items())):
            found[row] = own_answer
            progress(len(found), len(records))
        return [found[row] for row in range(len(records))]

    def _answers(self, records: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
        groups = self._groups(records)
        backend = scoring_backend(self.network, self.config, len(records)) if groups else self._reference
        for group in groups:
            own = Stopping(backend, self.config) if group.picks_its_own else backend
            [answered] = answer(own, self.config, group.batch, (group.unrolls,))
            yield from zip(group.rows, group.task.decode(group.problems, answered.answers.tokens), strict=True)

    def _continued(self, unrolls: int | None, continuations: Mapping[int, Continuation]) -> Iterator[tuple[int, Any]]:
        together = min(len(continuations), PROMPTS_AT_ONCE)
        backend = scoring_backend(self.network, self.config, together, _USUAL_NEW_TOKENS)
        if self.config.model.loop.halts and not unrolls:
            backend = Stopping(backend, self.config)
        count = unrolls or self.config.scored_unrolls(self.config.layout.hardest)
        return continue_all(continuations, backend, count, self.config.layout.classes)

    @torch.no_grad()
    def logits(self, examples: Any, unrolls: int | None) -> Tensor:
        groups, count = self._all_at_once(examples, unrolls)
        backend = scoring_backend(self.network, self.config, sum(len(group.rows) for group in groups))
        parts = [every_readout(backend, self.config, group.batch, count) for group in groups]
        return _joined(groups, parts, dim=1)[..., : self.config.layout.classes]

    @torch.no_grad()
    def states(self, examples: Any, unrolls: int | None) -> Tensor:
        own = getattr(self.network, "states", None)
        if own is None and not is_a_loop(self.network):
            raise BadInput(f"The network of {self.config.model.kind} needs a method states(inputs, unrolls) for that.")

        def ours(batch: Batch, count: int) -> Tensor:
            return torch.stack([state.x for state in self._states(batch, count, {})])

        groups, count = self._all_at_once(examples, unrolls)
        return _joined(groups, [(own or ours)(group.batch, count) for group in groups], dim=1)

    @torch.no_grad()
    def run(self, examples: Any, unrolls: int | None, patch: Patch) -> Unrolled:
        if not is_a_loop(self.network):
            raise BadInput(
                f"The network of {self.config.model.kind} cannot be opened: that needs a Looped, "
                "with no forward of its own and no hook on the whole."
            )
        groups, count = self._all_at_once(examples, unrolls)
        if not isinstance(patch, Mapping):
            raise BadInput("patch should be a dict, from a number of unrolls to the state after them.")
        if patch:
            [first] = self._states(groups[0].batch, 1, {})
            patch = _checked_patch(patch, count, (sum(len(group.rows) for group in groups), *first.x.shape[1:]))

        network: Any = self.network

        def attention_of(state: Any) -> Tensor:
            weights = network.attention_weights(state)
            return torch.stack(weights) if weights else torch.zeros(0, len(state.x), 0, 0, 0)

        def run_of(group: _Group) -> Unrolled:
            own_patch = {after: x[group.rows] for after, x in patch.items()}
            states = self._states(group.batch, count, own_patch)
            rows = [(state.x, network.read(state), attention_of(state)) for state in states]
            return Unrolled(*map(torch.stack, zip(*rows, strict=True)))

        states, logits, attention = zip(*map(run_of, groups), strict=True)
        return Unrolled(
            _joined(groups, states, dim=1),
            _joined(groups, logits, dim=1)[..., : self.config.layout.classes],
            _joined(groups, attention, dim=2),
        )

    @property
    def _reference(self) -> Backend:
        return reference_backend(self.network, self.config)

    def _states(self, batch: Batch, unrolls: int, patch: Patch) -> Iterator[Any]:
        network: Any = self.network
        return run_loop(network, batch, self._reference.scoring_run(unrolls), patch=patch)

    def _all_at_once(self, examples: Any, unrolls: Any) -> tuple[list[_Group], int]:
        """Without a count, all run as long as the one that needs most."""
        try:
            count = _checked_unrolls(unrolls)
        except ValueError as error:
            raise BadInput(f"{error}.") from None
        groups = self._groups(dict(enumerate(_records(examples))))
        if not groups:
            raise BadInput("There are no examples.")
        if len({group.batch.tokens.shape[1:] for group in groups}) > 1:
            raise BadInput(
                "The examples have different lengths, so they make no one tensor. Give each length by itself."
            )
        return groups, count or max(group.unrolls for group in groups)

    def _groups(self, records: Mapping[int, Any]) -> list[_Group]:
        """`records` are by row."""
        loop = self.config.model.loop
        groups = []
        for task, unrolls, parsed in self._parse(records):
            for start in range(0, len(parsed.rows), _MOST_ROWS):
                some = slice(start, start + _MOST_ROWS)
                rows, problems = parsed.rows[some], rows_of(parsed.problems, some)
                batch = task.encode(problems, self.config.layout, parsed.levels)
                _check_length(self.config, batch, rows[0])
                count = unrolls or self.config.scored_unrolls(parsed.levels.start)
                groups.append(_Group(rows, task, problems, batch, count, loop.halts and not unrolls))
        return groups

    def _parse(self, records: Mapping[int, Any]) -> Iterator[tuple[Task, int | None, Parsed]]:
        """Yields batches of examples, each with its task and the unroll count that it asks for."""
        own: dict[int | None, dict[int, Any]] = defaultdict(dict)
        from_slices: dict[tuple[Task, int | None], dict[int, Any]] = defaultdict(dict)
        for row, record in records.items():
            with _blaming(row):
                plain = _plain(record)
                unrolls = _checked_unrolls(plain.get(_UNROLLS))
                if _is_from_a_slice(plain):
                    task, problems, levels = self._from_a_slice(plain["slice"], plain["input"])
                    from_slices[task, unrolls][row] = problems, levels
                else:
                    own[unrolls][row] = plain

        def by_row(batches: list[Parsed], rows: list[int]) -> list[Parsed]:
            return [each._replace(rows=[rows[index] for index in each.rows]) for each in batches]

        for unrolls, members in own.items():
            try:
                batches = self.config.task.parse_many(list(members.values()), self.config.layout)
            except BadRow as bad:
                with _blaming(list(members)[bad.row]):
                    raise bad.__cause__ or bad from None
            yield from ((self.config.task, unrolls, each) for each in by_row(batches, list(members)))
        for (task, unrolls), members in from_slices.items():
            yield from ((task, unrolls, each) for each in by_row(concatenated(list(members.values())), list(members)))

    def _from_a_slice(self, name: str, fields: Mapping[str, Any]) -> tuple[Task, Any, range]:
        """A row of `Study.examples` has a problem as the slice's task made it."""
        task = next((part.task for part in self.slices if part.name == name), None)
        if task is None:
            raise ValueError(f"this model has no test slice {name!r}")
        like = task.draw(Draws.at(0, "test", 0, 1), task.levels())
        problems = type(like)(*(torch.tensor([fields[key]], dtype=each.dtype) for key, each in like._asdict().items()))
        batch = task.encode(problems, self.config.layout, task.levels())
        if batch.tokens.max() >= self.config.layout.vocabulary:
            raise ValueError("it has a number that the model has no token for")
        level = task.levels().start if batch.difficulty is None else int(batch.difficulty)
        return task, problems, range(level, level + 1)


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError, KeyError) as error:
        cause = reason(error) if isinstance(error, ValueError) else error
        cause = f"it has no {error}" if isinstance(error, KeyError) else cause
        raise BadInput(f"Example {row + 1}: {str(cause).rstrip('.')}.") from None


def _plain(record: Any) -> dict[str, Any]:
    if isinstance(record, str):
        return {"input": record}
    if not isinstance(record, Mapping):
        raise ValueError(f"it is a {type(record).__name__}, and should be a dict")
    # Other keys are let be, as a data frame may have more columns.
    for name in record:
        if name != _UNROLLS and _resembles_unrolls(str(name)):
            raise ValueError(f"{name} is not a known key. It may stand for {_UNROLLS}")
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}


@lru_cache
def _resembles_unrolls(name: str) -> bool:
    return bool(difflib.get_close_matches(name.lower(), [_UNROLLS], cutoff=0.8))


def _is_from_a_slice(record: Mapping[str, Any]) -> bool:
    return "slice" in record and isinstance(record.get("input"), Mapping)


def _joined(groups: list[_Group], parts: Sequence[Tensor], dim: int) -> Tensor:
    """With the examples in the order in which they were given."""
    order = torch.tensor([row for group in groups for row in group.rows]).argsort()
    return torch.cat(list(parts), dim).index_select(dim, order)


def _checked_patch(patch: Patch, unrolls: int, shape: tuple[int, ...]) -> Patch:
    for after, x in patch.items():
        if after not in range(1, unrolls + 1):
            raise BadInput(f"patch has the key {after!r}, and the loop has a state after 1 to {unrolls} unrolls.")
        if not isinstance(x, Tensor) or x.shape != shape:
            found = f"has the shape {list(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise BadInput(f"patch[{after}] {found}, and should be a tensor of {list(shape)}, as a row of states is.")
    return {int(after): x.float() for after, x in patch.items()}


def _check_length(config: TrialConfig, batch: Batch, row: int) -> None:
    """A user's own model is left to judge for itself."""
    length = batch.tokens.shape[1]
    with _blaming(row):
        config.model.check_takes_length(config.layout, length)
    if isinstance(config.model, BlockSettings) and (remedy := config.why_too_long(batch)):
        built = config.layout.length
        raise BadInput(f"Example {row + 1} has a length of {length}, and the model is built for {built}, as {remedy}.")


def _records(examples: Any) -> Iterable[Any]:
    if isinstance(examples, Mapping):
        return [examples]
    if hasattr(examples, "columns"):  # a data frame, of polars or of pandas
        return examples.to_dicts() if hasattr(examples, "to_dicts") else examples.to_dict("records")
    if isinstance(examples, str | bytes) or not isinstance(examples, Iterable):
        raise BadInput(f"The examples are a {type(examples).__name__}, and should be a data frame or a list of dicts.")
    return examples


def _checked_unrolls(unrolls: Any) -> int | None:
    if unrolls is None or unrolls != unrolls:  # a frame's empty cell: None, or NaN in pandas
        return None
    if (
        isinstance(unrolls, bool)
        or not isinstance(unrolls, Real)
        or unrolls % 1
        or not 1 <= float(unrolls) <= _MOST_UNROLLS
    ):
        raise ValueError(f"unrolls should be a whole number from 1 to {_MOST_UNROLLS:,}, not {unrolls}")
    return int(float(unrolls))
