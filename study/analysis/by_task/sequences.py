"""What a winner of a study on a table gets wrong."""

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
    """The input, the target and the answer, as text, of a few among the first rows."""
    network, config = results.load_model(trial)
    evaluation = results.space.eval
    part = (
        slices_by_metric(config, evaluation, "test").get(results.metric) or slices(config.task, evaluation, "test")[0]
    )
    examples = next(eval_batches(part, results.splits(trial), "test"))
    first = slice(_ROWS_TRIED)
    examples = examples._replace(problems=rows_of(examples.problems, first), batch=examples.batch.rows(first))
    backend = backend_for(network, config, "torch")
    if part.stops_by_itself(config):
        backend = Stopping(backend, config, part.exit)
    [answered] = answer(backend, config, examples.batch, part.unrolls[-1:] or (config.scored_unrolls(1),))
    wrong = (examples.score(part, answered.answers)[ACCURACY] < 1).nonzero()[:_SHOWN, 0]  # type: ignore[operator]
    problems = rows_of(examples.problems, wrong)
    written = (
        part.task.decode(problems, tokens[wrong]) for tokens in (examples.batch.targets, answered.answers.tokens)
    )
    return list(zip(part.task.show(problems), *written, strict=True))
