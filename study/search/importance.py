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


def importances(study: Study, arm: str, trials: Sequence[Trial], files: Files) -> dict[str, float]:
    """Shares that sum to 1, by path; none if there are too few trials, or only one setting.

    Trials are taken by rank, as a stopped one has no final score: by how far they got, then by their objective.
    """
    judged = [trial for trial in trials if trial.outcome in ("completed", "pruned", "diverged")]
    region = Region(study.contenders[arm].arm, files)
    if len(judged) < _FEWEST_TRIALS or len(region.ranges) < 2:
        return {}
    costs = final_costs(judged, study.objective)
    judged.sort(
        key=lambda trial: (
            ("completed", "pruned", "diverged").index(trial.outcome),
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
