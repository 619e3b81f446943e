"""A trial's answer to each example of a test slice."""

from collections.abc import Callable
from typing import Any

import polars as pl
from torch import nn

from search_spaces.spec.metrics import ACCURACY
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.record.folder import Snapshot
from study.training.backends import scoring_backend
from study.training.scoring.decoding import answer
from study.training.scoring.eval_batches import EvalBatch, Level, eval_batches, levels_of
from study.training.scoring.stopping import Stopping
from tasks.answers import of_each_example
from tasks.errors import BadInput, suggest


def examples_table(
    network: nn.Module,
    config: TrialConfig,
    snapshot: Snapshot,
    slice_name: str | None,
    progress: Callable[[int, int], None],
) -> pl.DataFrame:
    """A row for each example, with its greedy answer. `input` is the problem as its task shows it."""
    evaluation = snapshot.study.space.eval
    part, unrolls, level = _find(slices(config.task, evaluation, "test"), slice_name or "")

    def is_wanted(examples: Level | EvalBatch, own_level: int) -> bool:
        return not examples.excluded_from_total if level is None else level == own_level

    splits = Splits(config, evaluation, snapshot.files)
    total = sum(len(each.numbers) for each in levels_of(part, splits, "test") if is_wanted(each, each.level))
    backend = None
    rows: dict[int, dict[str, Any]] = {}
    for examples in eval_batches(part, splits, "test"):
        if not is_wanted(examples, examples.levels.start):
            continue
        if backend is None:
            backend = scoring_backend(network, config, examples.batch, total)
            backend = Stopping(backend, config, part.exit) if part.stops_by_itself(config) else backend
        problems = examples.problems
        count = unrolls or config.scored_unrolls(examples.levels.start)
        [answered] = answer(backend, config, examples.batch, (count,))
        accuracy = examples.score(part, answered.answers).get(ACCURACY)
        unjudged = [None] * len(examples.numbers)
        columns = {
            "input": part.task.show(problems),
            "target": part.task.decode(problems, examples.batch.targets),
            "answer": part.task.decode(problems, answered.answers.tokens),
            "correct": unjudged if accuracy is None else (of_each_example(accuracy) == 1).tolist(),
            "unrolls": answered.unrolls.tolist(),
            "slice": [part.name] * len(examples.numbers),
        }
        for place, number in enumerate(examples.numbers.tolist()):
            rows[number] = {name: values[place] for name, values in columns.items()}
        progress(len(rows), total)
    return pl.DataFrame([rows[number] for number in sorted(rows)], infer_schema_length=None)


def _find(parts: list[Slice], name: str) -> tuple[Slice, int | None, int | None]:
    """The slice, the unroll count and the difficulty that a name of the metrics picks out."""
    named: dict[str, tuple[Slice, int | None, int | None]] = {}
    for part in parts:
        for count, unroll_name in zip(part.unrolls or [None], part.unroll_names, strict=True):
            named[".".join(filter(None, [part.name, unroll_name]))] = (part, count, None)
    default = parts[0]
    for level in default.task.levels() if len(default.task.levels()) > 1 else ():
        named.setdefault(default.task.level_name(level), (default, None, level))
    if name not in named:
        raise BadInput(f"The study has no test slice {name}. {suggest(name, filter(None, named))}")
    return named[name]
