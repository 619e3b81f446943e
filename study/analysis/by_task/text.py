"""The task `text`: samples of what a trained model writes."""

from study.analysis.results import Results
from study.record.entries import Trial
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.prediction import Predictor

_PROMPT_CHARACTERS = 48
# The length of a sample in tokens, by tokenizer. Any other tokenizer has longer tokens, and gets the default.
_SAMPLE_TOKENS = {"characters": 240, "bytes": 240}
_DEFAULT_SAMPLE_TOKENS = 60


def prompt(results: Results, trial: Trial) -> str:
    """The start of the test text."""
    part = results.test_slices(trial.arm)[0]
    examples = next(eval_batches(part, results.splits(trial), "test"))
    return str(part.task.decode(examples.problems, examples.batch.targets)[0][:_PROMPT_CHARACTERS])


def continuation(results: Results, trial: Trial, start: str) -> str:
    """The text that the trial's model writes after `start`."""
    tokens = _SAMPLE_TOKENS.get(trial.settings["task.tokenizer"], _DEFAULT_SAMPLE_TOKENS)
    predictor = Predictor(*results.load_model(trial))
    return str(predictor.predict([{"prompt": start, "tokens": tokens}])[0])
