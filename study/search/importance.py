"""How much each searched setting mattered in an arm, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Sequence

from search_spaces.spec.region import Region
from study.record.entries import Study, Trial
from study.record.standings import final_costs
from study.search.quiet import import_quietly, optuna, quiet_study
from study.search.sampler import Sampler
from tasks.reading.files import Files

_FEWEST_TRIALS = 6
_OUTCOMES_BEST_FIRST = ("completed", "pruned", "diverged")


def importances(study: Study, arm: str, trials: Sequence[Trial], files: Files) -> dict[str, float]:
    """Each searched setting's importance, by its path. They sum to 1. Empty for few trials or a single setting.

    A stopped trial has no final score, so Optuna gets the trials' ranks: by how far they got, then by their objective.
    """
    judged = [trial for trial in trials if trial.outcome in _OUTCOMES_BEST_FIRST]
    region = Region(study.contenders[arm].arm, files)
    if len(judged) < _FEWEST_TRIALS or len(region.ranges) < 2:
        return {}
    costs = final_costs(judged, study.objective)
    judged.sort(
        key=lambda trial: (
            _OUTCOMES_BEST_FIRST.index(trial.outcome),
            0 if trial.id in costs else -len(trial.rungs),
            costs.get(trial.id, study.objective.cost(trial.objective or 0.0)),
        )
    )
    distributions = Sampler(arm, region, study.space.search, study.objective).distributions
    ranked = quiet_study()
    ranked.add_trials(
        optuna.trial.create_trial(params=trial.point, distributions=distributions, value=rank)
        for rank, trial in enumerate(judged)
    )
    importance = import_quietly("optuna.importance")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        return dict(importance.get_param_importances(ranked, evaluator=evaluator))
