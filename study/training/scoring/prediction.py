"""A trained model on a user's own examples: its answers, and what its loop holds after each unroll."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from models.backend import Backend
from models.looped import Patch, is_a_loop, run_loop
from models.settings import BlockSettings
from search_spaces.load.messages import reason
from search_spaces.spec.slices import Slice
from search_spaces.spec.trial import TrialConfig
from study.training.backends import reference_backend
from study.training.scoring.decoding import answer
from study.training.scoring.stopping import Stopping, every_readout
from tasks.base import Task
from tasks.batch import Batch
from tasks.draws import Draws
from tasks.errors import BadInput

_UNROLLS = "unrolls"
_MOST_UNROLLS = 100_000
_MOST_ROWS = 256


class Unrolled(NamedTuple):
    """A loop's run, with a row for each unroll."""

    states: Tensor  # [unrolls, examples, ...]: in a transformer, positions and width
    logits: Tensor  # [unrolls, examples, answers, classes]
    attention: Tensor  # [unrolls, blocks, examples, heads, queries, keys]


class _Example(NamedTuple):
    task: Task
    problems: Any
    levels: range
    unrolls: int | None
    """The count that it asks for."""


class _Group(NamedTuple):
    """Examples that can be run together."""

    rows: list[int]
    task: Task
    problems: Any
    batch: Batch
    unrolls: int
    picks_its_own: bool
    """Whether the count is only the cap of a loop that halts."""


class _NextLogits:
    """From the tokens of a text, [length], to the logits of the next one.

    A network with a method `decoding` is given only the tokens that are new, for as long as the text just grows.
    """

    def __init__(self, backend: Backend, unrolls: int, classes: int) -> None:
        self._backend = backend
        self._unrolls = unrolls
        self._classes = classes
        self._given = torch.zeros(0, dtype=torch.int64)

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        network: Any = self._backend.network
        if isinstance(self._backend, Stopping) or not hasattr(network, "decoding"):
            batch = Batch(tokens[None], tokens[None, -1:])
            return self._backend.logits(batch, self._unrolls)[0, 0, -1, : self._classes]
        has_grown = len(self._given) > 0 and torch.equal(self._given, tokens[:-1])
        if not has_grown:
            self._advance = network.decoding(self._unrolls)
        self._given = tokens
        return self._advance(tokens[None, -1:] if has_grown else tokens[None])[0, : self._classes]


@dataclass(frozen=True)
class Predictor:
    """Its examples are the rows of a data frame, or the dicts of a list. A key `unrolls` sets an example's count.

    A text stands for a dict that has it as `input`.
    """

    network: nn.Module
    config: TrialConfig
    slices: tuple[Slice, ...] = ()
    """Those that an example from the study's own table can name."""

    def predict(self, examples: Any) -> list[Any]:
        backend = self._backend
        found: dict[int, Any] = {}
        others = {}
        for row, record in enumerate(_records(examples)):
            with _blaming(row):
                found[row] = self._continuation(backend, _plain(record))
            if found[row] is None:
                others[row] = record
        for group in self._groups(others):
            own = Stopping(backend, self.config) if group.picks_its_own else backend
            [answered] = answer(own, self.config, group.batch, (group.unrolls,))
            found |= dict(zip(group.rows, group.task.decode(group.problems, answered.answers.tokens), strict=True))
        return [found[row] for row in sorted(found)]

    def _continuation(self, backend: Backend, record: Mapping[str, Any]) -> Any:
        if _is_from_a_slice(record):
            return None
        unrolls = _checked_unrolls(record.get(_UNROLLS))
        if self.config.model.loop.halts and not unrolls:
            backend = Stopping(backend, self.config)
        count = unrolls or self.config.scored_unrolls(self.config.layout.hardest)
        return self.config.task.continuation(record, _NextLogits(backend, count, self.config.layout.classes))

    @torch.no_grad()
    def logits(self, examples: Any, unrolls: int | None) -> Tensor:
        groups, count = self._all_at_once(examples, unrolls)
        parts = [every_readout(self._backend, self.config, group.batch, count) for group in groups]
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
    def _backend(self) -> Backend:
        return reference_backend(self.network, self.config)

    def _states(self, batch: Batch, unrolls: int, patch: Patch) -> Iterator[Any]:
        network: Any = self.network
        return run_loop(network, batch, self._backend.scoring_run(unrolls), patch=patch)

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
        alike = defaultdict(list)
        for row, record in records.items():
            with _blaming(row):
                task, problems, levels, unrolls = self._parse(_plain(record))
            alike[task, levels, unrolls, tuple(field.shape for field in problems)].append((row, problems))

        loop = self.config.model.loop
        groups = []
        for (task, levels, unrolls, _), members in alike.items():
            for start in range(0, len(members), _MOST_ROWS):
                rows, each = zip(*members[start : start + _MOST_ROWS], strict=True)
                problems = tree_map(lambda *fields: torch.cat(fields), *each)
                batch = task.encode(problems, self.config.layout, levels)
                _check_length(self.config, batch, rows[0])
                count = unrolls or self.config.scored_unrolls(levels.start)
                groups.append(_Group(list(rows), task, problems, batch, count, loop.halts and not unrolls))
        return groups

    def _parse(self, plain: Mapping[str, Any]) -> _Example:
        unrolls = _checked_unrolls(plain.get(_UNROLLS))
        if _is_from_a_slice(plain):
            return _Example(*self._from_a_slice(plain["slice"], plain["input"]), unrolls)
        return _Example(self.config.task, *self.config.task.parse(plain, self.config.layout), unrolls)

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
        if name != _UNROLLS and difflib.get_close_matches(str(name).lower(), [_UNROLLS], cutoff=0.8):
            raise ValueError(f"{name} is not a known key. It may stand for {_UNROLLS}")
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}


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
