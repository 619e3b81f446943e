"""How much each searched setting mattered in an arm, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Sequence

import optuna

from search_spaces.region import Region
from search_spaces.schema import Space
from study.record.entries import Trial
from study.tuning.sampler import Sampler

_FEWEST_TRIALS = 6


def importances(space: Space, arm: str, trials: Sequence[Trial]) -> dict[str, float]:
    """Shares that sum to 1, by path; none if there are too few trials.

    Trials are taken by rank, as a stopped one has no final score: by how far they got, then by their objective.
    """
    judged = [trial for trial in trials if trial.outcome in ("completed", "pruned", "diverged")]
    if len(judged) < _FEWEST_TRIALS:
        return {}
    judged.sort(
        key=lambda trial: (
            ("completed", "pruned", "diverged").index(trial.outcome),
            -len(trial.rungs),
            space.objective.cost(trial.objective or 0.0),
        )
    )
    distributions = Sampler(arm, Region(space.arms[arm]), space.search, space.objective).distributions
    study = optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(params=trial.point, distributions=distributions, value=rank)
        for rank, trial in enumerate(judged)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
