"""Path-star graphs: the Clever Hans pattern, and the paths that a model writes."""

from collections.abc import Iterator
from typing import NamedTuple

from search_spaces.spec.metrics import ACCURACY, on_test
from search_spaces.spec.slices import Slice
from study.analysis.finding import Finding, Part
from study.analysis.results import Results
from study.record.entries import Trial
from study.training.backends import reference_backend
from study.training.scoring.decoding import answer
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.stopping import Stopping

FIRST_STEP = on_test(ACCURACY, "first_step")
LATER_STEPS = on_test(ACCURACY, "later_steps")
_CANDIDATES = 32  # The graph that is drawn is one of this many.


class Graph(NamedTuple):
    """One test graph, with its right path and the path that a model wrote."""

    edges: list[list[int]]
    right_path: list[int]
    model_path: list[int]

    @property
    def solved(self) -> bool:
        return self.model_path == self.right_path


def is_clever_hans(first_step: float, later_steps: float, degree: int) -> bool:
    """Whether the accuracy on the later steps of a path is high, while that on the first step is near chance.

    Such a model only follows an edge from the node that it is given, and has not learned to choose a branch.
    """
    chance = 1 / degree
    return later_steps >= 0.9 and abs(first_step - chance) <= 0.1 * (1 - chance)


def shows_clever_hans(results: Results, trial: Trial) -> bool:
    first_step = results.summaries[FIRST_STEP][trial.arm].estimate.mean
    later_steps = results.summaries[LATER_STEPS][trial.arm].estimate.mean
    return is_clever_hans(first_step, later_steps, trial.config["task"]["degree"])


def clever_hans(results: Results) -> Iterator[Finding]:
    """Yields a finding that names the path-star arms which show the Clever Hans pattern, if any do."""
    if arms := [arm for arm, trial in results.winners("path_star").items() if shows_clever_hans(results, trial)]:
        yield Finding(Part.FURTHER, "clever_hans", families=arms)


def written_paths(results: Results, trial: Trial) -> list[Graph]:
    """The first few test graphs, with the paths that the trial's last checkpoint writes."""
    model, config = results.load_model(trial)
    evaluation = results.space.eval
    part = Slice("", config.task.changed(evaluation.task), _CANDIDATES)
    *_, examples = eval_batches(part, results.splits(trial), "test")
    unrolls = config.scored_unrolls(examples.levels.start)
    backend = reference_backend(model, config)
    backend = Stopping(backend, config) if part.stops_by_itself(config) else backend
    answers = answer(backend, config, examples.batch, (unrolls,))[0].answers
    right_paths = config.task.decode(examples.problems, examples.batch.targets)
    model_paths = config.task.decode(examples.problems, answers.tokens)
    edges = examples.problems.edges.tolist()
    return [Graph(*fields) for fields in zip(edges, right_paths, model_paths, strict=True)]
