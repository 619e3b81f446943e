"""A trained model's answers to a user's own examples."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from search_spaces.errors import BadInput
from search_spaces.messages import reason
from search_spaces.trial import TrialConfig
from study.training.decoding import answer


def predict(model: nn.Module, config: TrialConfig, examples: Any) -> list[Any]:
    """The answer to each row of a data frame or each dict of a list. A key `unrolls` sets an example's count."""
    records: Iterable[Mapping[str, Any]] = [examples] if isinstance(examples, Mapping) else examples
    if hasattr(examples, "columns"):  # a data frame, of polars or of pandas
        records = examples.to_dicts() if hasattr(examples, "to_dicts") else examples.to_dict("records")
    found = []
    for number, record in enumerate(records, 1):
        try:
            plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
            problems, levels = config.task.parse(plain, config.layout)
            unrolls = plain.get("unrolls")
            if unrolls is None or unrolls != unrolls:  # a frame's empty cell: None, or NaN in pandas
                unrolls = config.model.loop.scored(levels.start)
            if not isinstance(unrolls, int | float) or unrolls < 1 or unrolls % 1:
                raise ValueError(f"unrolls should be a whole number from 1, not {unrolls}")
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            cause = reason(error) if isinstance(error, ValueError) else error
            raise BadInput(f"Example {number}: {cause}.") from None
        [(answers, _)] = answer(
            model, config.layout, config.task.encode(problems, config.layout, levels), (int(unrolls),)
        )
        found += config.task.decode(problems, answers.tokens)
    return found
