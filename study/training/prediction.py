"""A trained model's answers to a user's own examples."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from search_spaces.errors import BadInput
from search_spaces.messages import reason
from search_spaces.trial import TrialConfig
from study.training.evaluation import answer


def predict(model: nn.Module, config: TrialConfig, records: Iterable[Mapping[str, Any]]) -> list[Any]:
    """A number for each record, or a list where the task has several answers. `unrolls` sets a record's count."""
    found = []
    for number, record in enumerate(records, 1):
        try:
            plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
            problems, levels = config.task.parse(plain, config.layout)
            unrolls = plain.get("unrolls", config.model.loop.counts(levels.start)[-1])
            if not isinstance(unrolls, int) or unrolls < 1:
                raise ValueError(f"unrolls should be a whole number from 1, not {unrolls}")
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            cause = reason(error) if isinstance(error, ValueError) else error
            raise BadInput(f"Example {number}: {cause}.") from None
        [(answers, _)] = answer(model, config.task.encode(problems, config.layout, levels), (unrolls,))
        found.append(answers.tokens[0].squeeze().tolist())
    return found
