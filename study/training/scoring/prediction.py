"""Runs a trained model on a user's own examples, for its answers or for its loop's state after each unroll."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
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
    """What a loop holds after each unroll. Each tensor has a row for each unroll."""

    states: Tensor  # [unrolls, examples, ...]: in a transformer, positions and width
    logits: Tensor  # [unrolls, examples, answers, classes]
    attention: Tensor  # [unrolls, blocks, examples, heads, queries, keys]


class _Group(NamedTuple):
    """Examples that can be run together."""

    rows: list[int]
    """The examples' indices in the user's input."""
    task: Task
    problems: Any
    batch: Batch
    unrolls: int
    picks_its_own: bool
    """Whether the loop halts by itself, so that `unrolls` is only its cap."""


@dataclass(frozen=True)
class Predictor:
    """Runs a network on examples, which are the rows of a data frame or the dicts of a list.

    An example's key `unrolls` sets its unroll count. A string is short for a dict with that string as `input`.
    """

    network: nn.Module
    config: TrialConfig
    slices: tuple[Slice, ...] = ()
    """The test slices that a row of `Study.examples` can name."""

    def predict(self, examples: Any, progress: Callable[[int, int], None] = lambda done, total: None) -> list[Any]:
        """Each example's answer. `progress` is called with the number of finished examples and their total."""
        continuations: dict[int | None, dict[int, Continuation]] = defaultdict(dict)  # by the unrolls asked for
        fixed_length = {}  # the examples whose answers are not open-ended
        records = list(_records(examples))
        for row, record in enumerate(records):
            with _blaming(row):
                plain = _plain(record)
                if not _is_from_a_slice(plain) and (continuation := self.config.task.continuation(plain)):
                    continuations[_checked_unrolls(plain.get(_UNROLLS))][row] = _blamed(continuation, row)
                else:
                    fixed_length[row] = record
        continued = [self._continued(unrolls, by_row) for unrolls, by_row in continuations.items()]
        answers = {}
        for row, prediction in chain(self._answers(fixed_length), *continued):
            answers[row] = prediction
            progress(len(answers), len(records))
        return [answers[row] for row in range(len(records))]

    def _answers(self, records: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
        """Yields each record's row and its greedy answer."""
        groups = self._groups(records)
        if not groups:
            return
        backend = scoring_backend(self.network, self.config, groups[0].batch, len(records))
        for group in groups:
            group_backend = Stopping(backend, self.config) if group.picks_its_own else backend
            [answered] = answer(group_backend, self.config, group.batch, (group.unrolls,))
            yield from zip(group.rows, group.task.decode(group.problems, answered.answers.tokens), strict=True)

    def _continued(self, unrolls: int | None, continuations: Mapping[int, Continuation]) -> Iterator[tuple[int, Any]]:
        """Each continuation's row and its answer, in the order in which they end."""
        together = min(len(continuations), PROMPTS_AT_ONCE)
        layout = self.config.layout
        window = torch.arange(layout.length)[None] % layout.classes
        backend = scoring_backend(self.network, self.config, Batch(window, window[:, -1:]), together, _USUAL_NEW_TOKENS)
        if self.config.model.loop.halts and not unrolls:
            backend = Stopping(backend, self.config)
        count = unrolls or self.config.scored_unrolls(layout.hardest)
        return continue_all(continuations, backend, count, layout.classes)

    @torch.no_grad()
    def logits(self, examples: Any, unrolls: int | None) -> Tensor:
        groups, count = self._all_at_once(examples, unrolls)
        backend = scoring_backend(self.network, self.config, groups[0].batch, sum(len(group.rows) for group in groups))
        parts = [every_readout(backend, self.config, group.batch, count) for group in groups]
        return _joined(groups, parts, dim=1)[..., : self.config.layout.classes]

    @torch.no_grad()
    def states(self, examples: Any, unrolls: int | None) -> Tensor:
        states_method = getattr(self.network, "states", None)
        if states_method is None and not is_a_loop(self.network):
            raise BadInput(f"The network of {self.config.model.kind} needs a method states(inputs, unrolls) for that.")

        def loop_states(batch: Batch, count: int) -> Tensor:
            return torch.stack([state.x for state in self._states(batch, count, {})])

        groups, count = self._all_at_once(examples, unrolls)
        states_of = states_method or loop_states
        return _joined(groups, [states_of(group.batch, count) for group in groups], dim=1)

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
            state_shape = (sum(len(group.rows) for group in groups), *first.x.shape[1:])
            patch = _checked_patch(patch, count, state_shape)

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
        """Groups examples whose results must fit in one tensor, and picks one unroll count for them all.

        If `unrolls` is None, it is the largest count that any of the examples needs.
        """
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
        """Parses and encodes records, which are keyed by their row, into groups that can be run together."""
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
        # Both hold the examples by row, in groups that ask for the same unroll count.
        from_the_user: dict[int | None, dict[int, Any]] = defaultdict(dict)
        from_slices: dict[tuple[Task, int | None], dict[int, Any]] = defaultdict(dict)
        for row, record in records.items():
            with _blaming(row):
                plain = _plain(record)
                unrolls = _checked_unrolls(plain.get(_UNROLLS))
                if _is_from_a_slice(plain):
                    task, problems, levels = self._from_a_slice(plain["slice"], plain["input"])
                    from_slices[task, unrolls][row] = problems, levels
                else:
                    from_the_user[unrolls][row] = plain

        def by_row(batches: list[Parsed], rows: list[int]) -> list[Parsed]:
            """The batches, with each index into `rows` replaced by the row itself."""
            return [each._replace(rows=[rows[index] for index in each.rows]) for each in batches]

        for unrolls, members in from_the_user.items():
            try:
                batches = self.config.task.parse_many(list(members.values()), self.config.layout)
            except BadRow as bad:
                with _blaming(list(members)[bad.row]):
                    raise bad.__cause__ or bad from None
            for parsed in by_row(batches, list(members)):
                yield self.config.task, unrolls, parsed
        for (task, unrolls), members in from_slices.items():
            batches = concatenated(list(members.values()))
            for parsed in by_row(batches, list(members)):
                yield task, unrolls, parsed

    def _from_a_slice(self, name: str, fields: Mapping[str, Any]) -> tuple[Task, Any, range]:
        """Rebuilds the problem in a row of `Study.examples`. Returns its task, the problem and its difficulty."""
        task = next((part.task for part in self.slices if part.name == name), None)
        if task is None:
            raise ValueError(f"this model has no test slice {name!r}")
        template = task.draw(Draws.at(0, "test", 0, 1), task.levels())
        tensors = [torch.tensor([fields[key]], dtype=field.dtype) for key, field in template._asdict().items()]
        problems = type(template)(*tensors)
        batch = task.encode(problems, self.config.layout, task.levels())
        if batch.tokens.max() >= self.config.layout.vocabulary:
            raise ValueError("it has a number that the model has no token for")
        level = task.levels().start if batch.difficulty is None else int(batch.difficulty)
        return task, problems, range(level, level + 1)


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    """A context that turns an error into a BadInput that names the example in this row."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError, KeyError) as error:
        cause = reason(error) if isinstance(error, ValueError) else error
        cause = f"it has no {error}" if isinstance(error, KeyError) else cause
        raise BadInput(f"Example {row + 1}: {str(cause).rstrip('.')}.") from None


def _blamed(continuation: Continuation, row: int) -> Continuation:
    """The continuation, with errors that name the example in this row."""
    with _blaming(row):
        return (yield from continuation)


def _plain(record: Any) -> dict[str, Any]:
    """An example as a dict, with lists in place of arrays."""
    if isinstance(record, str):
        return {"input": record}
    if not isinstance(record, Mapping):
        raise ValueError(f"it is a {type(record).__name__}, and should be a dict")
    # Only a likely misspelling is refused. Other unknown keys are allowed, as a data frame may have more columns.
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
    """Concatenates the groups' tensors along `dim`, with the examples in the order in which they were given."""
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
    """Raises BadInput if the model cannot take a batch of this length. A user's own model decides for itself."""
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
    is_a_whole_number = isinstance(unrolls, Real) and not isinstance(unrolls, bool) and not unrolls % 1
    if not is_a_whole_number or not 1 <= float(unrolls) <= _MOST_UNROLLS:
        raise ValueError(f"unrolls should be a whole number from 1 to {_MOST_UNROLLS:,}, not {unrolls}")
    return int(float(unrolls))
