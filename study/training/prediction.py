"""A trained model's answers to a user's own examples."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from models.backend import Backend
from models.settings import BlockSettings
from search_spaces.errors import BadInput
from search_spaces.load.messages import reason
from search_spaces.spec.trial import TrialConfig
from study.training.decoding import answer
from study.training.stopping import Stopping
from tasks.base import Batch


def predict(model: nn.Module, config: TrialConfig, examples: Any) -> list[Any]:
    """The answer to each row of a data frame or each dict of a list. A key `unrolls` sets an example's count."""
    backend = Backend(model)
    found = []
    for number, record in enumerate(_records(examples), 1):
        try:
            plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
            problems, levels = config.task.parse(plain, config.layout)
            unrolls = _unrolls(plain)
            batch = config.task.encode(problems, config.layout, levels)
            _check_length(config, batch)
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            cause = reason(error) if isinstance(error, ValueError) else error
            raise BadInput(f"Example {number}: {cause}.") from None
        own = Stopping(backend, config) if config.model.loop.halts and not unrolls else backend
        [answered] = answer(own, config, batch, (unrolls or config.model.loop.scored(levels.start),))
        found += config.task.decode(problems, answered.answers.tokens)
    return found


def _check_length(config: TrialConfig, batch: Batch) -> None:
    """A user's own model is left to judge for itself."""
    length = batch.tokens.shape[1]
    remedy = isinstance(config.model, BlockSettings) and config.model.tied_to_length(config.layout)
    if remedy and batch.positions is None and length > config.layout.length:
        raise ValueError(f"it has a length of {length}, and the model is built for {config.layout.length}, as {remedy}")


def _records(examples: Any) -> Iterable[Mapping[str, Any]]:
    if isinstance(examples, Mapping):
        return [examples]
    if hasattr(examples, "columns"):  # a data frame, of polars or of pandas
        return examples.to_dicts() if hasattr(examples, "to_dicts") else examples.to_dict("records")
    return examples


def _unrolls(record: Mapping[str, Any]) -> int | None:
    unrolls = record.get("unrolls")
    if unrolls is None or unrolls != unrolls:  # a frame's empty cell: None, or NaN in pandas
        return None
    if not isinstance(unrolls, int | float) or unrolls < 1 or unrolls % 1:
        raise ValueError(f"unrolls should be a whole number from 1, not {unrolls}")
    return int(unrolls)
