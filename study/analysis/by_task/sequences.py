"""The task `sequences`: examples of what a trained model gets wrong."""

from search_spaces.spec.metrics import ACCURACY
from search_spaces.spec.slices import slices, slices_by_metric
from study.analysis.results import Results
from study.record.entries import Trial
from study.training.backends import backend_for
from study.training.scoring.decoding import answer
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.stopping import Stopping
from tasks.batch import rows_of

_ROWS_TRIED = 64
_SHOWN = 3


def wrong_answers(results: Results, trial: Trial) -> list[tuple[str, str, str]]:
    """The (input, target, answer), as text, of a few of the first test rows that the trial answers wrongly."""
    network, config = results.load_model(trial)
    evaluation = results.space.eval
    verdict_slice = slices_by_metric(config, evaluation, "test").get(results.metric)
    part = verdict_slice or slices(config.task, evaluation, "test")[0]
    examples = next(eval_batches(part, results.splits(trial), "test"))
    first = slice(_ROWS_TRIED)
    examples = examples._replace(problems=rows_of(examples.problems, first), batch=examples.batch.rows(first))
    backend = backend_for(network, config, "torch")
    if part.stops_by_itself(config):
        backend = Stopping(backend, config, part.exit)
    unrolls = part.unrolls[-1] if part.unrolls else config.scored_unrolls(1)
    [answered] = answer(backend, config, examples.batch, (unrolls,))
    accuracy = examples.score(part, answered.answers)[ACCURACY]  # [examples]
    wrong = (accuracy < 1).nonzero()[:_SHOWN, 0]  # type: ignore[operator]
    problems = rows_of(examples.problems, wrong)
    targets = part.task.decode(problems, examples.batch.targets[wrong])
    answers = part.task.decode(problems, answered.answers.tokens[wrong])
    return list(zip(part.task.show(problems), targets, answers, strict=True))
