"""What the winners of a study on text write."""

from study.analysis.results import Results
from study.record.entries import Trial
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.prediction import Predictor

_PROMPT_CHARACTERS = 48
_WRITTEN = {"characters": 240, "bytes": 240}
_TOKENS_WRITTEN = 60


def prompt(results: Results, trial: Trial) -> str:
    """The start of the test text."""
    part = results.test_slices(trial.arm)[0]
    examples = next(eval_batches(part, results.splits(trial), "test"))
    return str(part.task.decode(examples.problems, examples.batch.targets)[0][:_PROMPT_CHARACTERS])


def continuation(results: Results, trial: Trial, start: str) -> str:
    tokens = _WRITTEN.get(trial.settings["task.tokenizer"], _TOKENS_WRITTEN)
    return str(Predictor(*results.load_model(trial)).predict([{"prompt": start, "tokens": tokens}])[0])
