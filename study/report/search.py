"""The report's sections on the searches: which settings won, and a check on early stopping."""

from collections import Counter

from search_spaces.load.messages import show
from search_spaces.spec.schema import Asha
from study.analysis.costs import best_trial
from study.analysis.formats import number
from study.analysis.further import rivals_of, spared_trials
from study.analysis.results import Results
from study.analysis.runs import Runs
from study.record.entries import Trial
from study.record.standings import chosen, final_costs
from study.report import style
from study.report.section import Section
from study.report.table import Table
from study.search.importance import importances


def _rank_in_search(results: Results, trial: Trial) -> str:
    """The trial's final rank in its search, such as `2 of 8`, or its outcome if it did not complete."""
    costs = final_costs(rivals_of(results, trial), results.study.objective)
    if trial.id not in costs:
        return trial.outcome
    return f"{1 + sum(cost < costs[trial.id] for cost in costs.values())} of {len(costs)}"


def _spared_table(results: Results, asha: Asha, trials: list[Trial]) -> Table:
    rows = []
    for trial in trials:
        rung = max(trial.rungs)
        share_of_budget = f"{float(asha.rungs()[rung]):.0%}"
        objectives = [number(trial.rungs[rung]), number(trial.objective)]
        rows.append([trial.id, share_of_budget, *objectives, _rank_in_search(results, trial)])
    return Table(
        ["trial", "would have stopped at", "objective then", "at the end", "rank in its arm"],
        rows,
        "The trials that were spared",
    )


def spared(results: Results) -> Section | None:
    """The section on the trials that ASHA would have stopped, but that `asha.spare` let run on."""
    asha = results.space.asha
    if not asha:
        return None
    return Section("spared", "A check on early stopping", tables=[_spared_table(results, asha, spared_trials(results))])


def _winning_values(winners: list[Trial], path: str) -> str:
    """The winners' values of one setting as text: a range if they are differing floats, else each with its count."""
    values = [trial.settings.get(path) for trial in winners]
    numbers = [value for value in values if isinstance(value, float)]
    if len(numbers) == len(values) and len(set(values)) > 1:
        return f"{min(numbers):.3g} to {max(numbers):.3g}"
    counts = Counter(f"{value:.3g}" if isinstance(value, float) else show(value) for value in values)
    return " · ".join(f"{value} ({count})" if len(values) > 1 else value for value, count in counts.most_common())


def _importances(results: Results, runs: Runs) -> dict[str, str]:
    """Each searched setting's importance, as a percentage, in the searches at the budget of the family's best trial.

    Only one budget is used, because scores at different budgets cannot be ranked together.
    """
    arm = best_trial(results, runs).arm
    shares = importances(
        results.study, arm, [trial for trial in runs.search if trial.arm == arm], results.snapshot.files
    )
    return {path: f"{share:.0%}" for path, share in shares.items()}


def settings(results: Results) -> Section | None:
    """The section with the winners' values of the searched settings, and each setting's importance."""
    searched = {family: runs for family, runs in list(results.behind.items())[: style.MOST_ARMS] if runs.search}
    winning_values = {}
    for family, runs in searched.items():
        searched_paths = chosen(runs.winners[0], results.space.arms[family])
        winning_values[family] = {path: _winning_values(runs.winners, path) for path in searched_paths}
    importance = {family: _importances(results, runs) for family, runs in searched.items()}
    paths = dict.fromkeys(path for by_path in winning_values.values() for path in by_path)

    def rows(by_family: dict[str, dict[str, str]]) -> list[list[str]]:
        """A row for each setting that some family has a value for."""
        all_rows = ([path, *(by_path.get(path, "-") for by_path in by_family.values())] for path in paths)
        return [row for row in all_rows if set(row[1:]) != {"-"}]

    header = ["setting", *searched]
    has_several_winners = any(len(runs.winners) > 1 for runs in searched.values())
    counts = "In brackets is how many winners have a value." if has_several_winners else ""
    method = (
        "This is Optuna's PED-ANOVA on the ranks of the search trials, at the budget of each family's best "
        "configuration. They have one seed each, and vary several settings at once, so take it as a lead."
    )
    caption = "The searched settings of the winners behind the answer"
    tables = [
        Table(header, rows(winning_values), caption, counts, list(searched.values())),
        Table(header, rows(importance), "Each setting's importance", method),
    ]
    return Section("settings", "Which settings won", tables=tables)
