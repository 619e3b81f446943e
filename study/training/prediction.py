"""A trained model on a user's own examples: its answers, its logits and its states."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.inspection import loop_states
from models.settings import BlockSettings
from search_spaces.errors import BadInput
from search_spaces.load.messages import reason
from search_spaces.spec.trial import TrialConfig
from study.training.decoding import answer
from study.training.stopping import Stopping, every_readout
from tasks.base import Batch

_UNROLLS = "unrolls"
_MOST_UNROLLS = 100_000
_MOST_ROWS = 256


class _Group(NamedTuple):
    """Examples that can be run together."""

    rows: list[int]
    problems: Any
    batch: Batch
    level: int
    unrolls: int | None
    """The count that they ask for."""


def predict(model: nn.Module, config: TrialConfig, examples: Any) -> list[Any]:
    """The answer to each row of a data frame or each dict of a list. A key `unrolls` sets an example's count."""
    backend = Backend(model)
    found: dict[int, Any] = {}
    for group in _groups(config, examples):
        own = Stopping(backend, config) if config.model.loop.halts and not group.unrolls else backend
        [answered] = answer(own, config, group.batch, (group.unrolls or config.model.loop.scored(group.level),))
        found |= dict(zip(group.rows, config.task.decode(group.problems, answered.answers.tokens), strict=True))
    return [found[row] for row in sorted(found)]


def logits(model: nn.Module, config: TrialConfig, examples: Any, unrolls: int | None) -> Tensor:
    """[unrolls, examples, answers, classes]."""

    def read(batch: Batch, count: int) -> Tensor:
        return every_readout(Backend(model), config, batch, count)[..., : config.layout.classes]

    return _by_unroll(read, config, examples, unrolls)


def states(model: nn.Module, config: TrialConfig, examples: Any, unrolls: int | None) -> Tensor:
    """[unrolls, examples, positions, width]."""
    if not isinstance(config.model, BlockSettings) and not hasattr(model, "states"):
        raise BadInput(f"The network of {config.model.kind} needs a method states(inputs, unrolls) for that.")
    return _by_unroll(
        getattr(model, "states", None) or (lambda *given: loop_states(model, *given)), config, examples, unrolls
    )


@torch.no_grad()
def _by_unroll(read: Callable[[Batch, int], Tensor], config: TrialConfig, examples: Any, unrolls: Any) -> Tensor:
    """Without a count, all run as long as the one that needs most."""
    try:
        count = _checked_unrolls(unrolls)
    except ValueError as error:
        raise BadInput(f"{error}.") from None
    groups = list(_groups(config, examples))
    if not groups:
        raise BadInput("There are no examples.")
    count = count or max(group.unrolls or config.model.loop.scored(group.level) for group in groups)
    parts = [read(group.batch, count) for group in groups]
    if len({part.shape[2:] for part in parts}) > 1:
        raise BadInput("The examples have different lengths, so they make no one tensor. Give each length by itself.")
    order = torch.tensor([row for group in groups for row in group.rows]).argsort()
    return torch.cat(parts, dim=1)[:, order]


def _groups(config: TrialConfig, examples: Any) -> Iterator[_Group]:
    """Every example is checked before any is run."""
    alike = defaultdict(list)
    for row, record in enumerate(_records(examples)):
        try:
            problems, levels, unrolls = _parse(config, record)
        except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError, KeyError) as error:
            cause = reason(error) if isinstance(error, ValueError) else error
            raise BadInput(f"Example {row + 1}: {cause}.") from None
        alike[levels, unrolls, tuple(field.shape for field in problems)].append((row, problems))
    for (levels, unrolls, _), members in alike.items():
        for start in range(0, len(members), _MOST_ROWS):
            rows, each = zip(*members[start : start + _MOST_ROWS], strict=True)
            problems = type(each[0])(*map(torch.cat, zip(*each, strict=True)))
            batch = config.task.encode(problems, config.layout, levels)
            _check_length(config, batch, rows[0])
            yield _Group(list(rows), problems, batch, levels.start, unrolls)


def _parse(config: TrialConfig, record: Any) -> tuple[Any, range, int | None]:
    if not isinstance(record, Mapping):
        raise ValueError(f"it is a {type(record).__name__}, and should be a dict")
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
    # Other keys are let be, as a data frame may have more columns.
    for name in plain:
        if name != _UNROLLS and difflib.get_close_matches(str(name).lower(), [_UNROLLS], cutoff=0.8):
            raise ValueError(f"{name} is not a known key. It may stand for {_UNROLLS}")
    return *config.task.parse(plain, config.layout), _checked_unrolls(plain.get(_UNROLLS))


def _check_length(config: TrialConfig, batch: Batch, row: int) -> None:
    """A user's own model is left to judge for itself."""
    length = batch.tokens.shape[1]
    remedy = isinstance(config.model, BlockSettings) and config.model.tied_to_length(config.layout)
    if remedy and batch.positions is None and length > config.layout.length:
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
