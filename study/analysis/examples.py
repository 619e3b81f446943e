"""A trial's answer to each example of a test slice."""

from typing import Any

import polars as pl

from models.backend import Backend
from search_spaces.spec.metrics import ACCURACY
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.record.folder import Snapshot
from study.training.scoring.decoding import answer
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.stopping import Stopping
from tasks.answers import of_each_example
from tasks.errors import BadInput, suggest


def examples_table(backend: Backend, config: TrialConfig, snapshot: Snapshot, slice_name: str | None) -> pl.DataFrame:
    """`input` is the problem as its task shows it. Answers are the likeliest, and not sampled."""
    evaluation = snapshot.study.space.eval
    part, unrolls, level = _find(slices(config.task, evaluation, "test"), slice_name or "")
    if part.stops_by_itself(config):
        backend = Stopping(backend, config, part.exit)
    rows: dict[int, dict[str, Any]] = {}
    for examples in eval_batches(part, Splits(config, evaluation, snapshot.files), "test"):
        if examples.apart if level is None else level != examples.levels.start:
            continue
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
    return pl.DataFrame([rows[number] for number in sorted(rows)], infer_schema_length=None)


def _find(parts: list[Slice], name: str) -> tuple[Slice, int | None, int | None]:
    """By its name in the metrics: the slice, and the unroll count and the difficulty that the name picks out."""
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
