"""The report's sections on how the study went: learning curves, winning settings, failures, and how to rerun it."""

from collections import Counter
from datetime import date

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from search_spaces.load.messages import show
from search_spaces.spec.schema import Asha
from study.analysis.costs import best_trial
from study.analysis.formats import duration, number, plural
from study.analysis.further import rivals_of, spared_trials
from study.analysis.results import Results
from study.analysis.runs import Budgets, Runs
from study.record.entries import Hardware, Trial
from study.record.standings import Standing, chosen, final_costs
from study.report import style
from study.report.section import Section
from study.report.table import Table
from study.search.importance import importances

_MOST_CURVES = 60
_MOST_FAILURES = 50
_SEARCH_COLOR = "#b0b0b0"
_END_MARKERS = {"pruned": "x", "diverged": "^"}


def _has_curves(results: Results, row: Standing) -> bool:
    return any(len(results.curves[trial.id]) > 1 for trial in row.search + row.confirm)


def _draw_curve(axes: Axes, results: Results, trial: Trial) -> list[float]:
    """Draws the trial's objective against its FLOPs, and returns the values that it drew."""
    metric = results.space.objective.metric
    evaluations = [point for point in results.curves[trial.id] if metric in point.metrics]
    if not evaluations:
        return []
    spent = [point.flops for point in evaluations]
    values = [point.metrics[metric] for point in evaluations]
    color = style.look(results, trial.arm)["color"] if trial.phase == "confirm" else _SEARCH_COLOR
    axes.plot(spent, values, ".-", color=color, linewidth=1, markersize=2)
    if trial.outcome in _END_MARKERS:
        axes.plot(spent[-1], values[-1], _END_MARKERS[trial.outcome], color="black", markersize=5, zorder=3)
    return values


def _end_key(outcome: str, label: str) -> Line2D:
    """The legend entry for the mark at the end of a curve whose trial had this outcome."""
    return Line2D([], [], color="black", marker=_END_MARKERS[outcome], linestyle="", label=label)


def curves(results: Results) -> Section | None:
    """The section with a plot for each arm, of its trials' objective against their training FLOPs."""
    rows = [row for row in results.standings.values() if _has_curves(results, row)][: style.MOST_ARMS]
    if not rows:
        return None
    figure, plots = style.panels(len(rows), 1.9, columns=4, sharey=True)
    drawn = []
    for axes, row in zip(plots, rows, strict=True):
        for trial in [*row.search[-_MOST_CURVES:], *row.confirm[:_MOST_CURVES]]:
            drawn += _draw_curve(axes, results, trial)
        axes.set(title=style.label(row.arm), xlabel="training FLOPs", xlim=(0, None))
        axes.xaxis.set_major_formatter(style.short_numbers())
    lowest, highest = min(drawn, default=0), max(drawn, default=0)
    has_a_wide_range = lowest > 0 and highest > 20 * lowest
    if results.study.objective.measure.better == "lower" and has_a_wide_range:
        style.log_scale(plots[0], "y")
    figure.supylabel(results.space.objective.metric, fontsize="medium")

    budgets = Budgets.of(trial for row in rows for trial in row.search + row.confirm)
    note = f"The trials at the full budget, {budgets}."
    keys = [Line2D([], [], color=style.look(results, rows[0].arm)["color"], label="confirm trial, in its arm's color")]
    if any(row.search for row in rows):
        note += " A confirm trial trains a search's winner again, on a fresh seed."
        keys.append(Line2D([], [], color=_SEARCH_COLOR, label="search trial"))
    if any(row.count("pruned") for row in rows):
        keys.append(_end_key("pruned", "stopped early, as it was behind"))
    if any(row.count("diverged") for row in rows):
        keys.append(_end_key("diverged", "diverged after this"))
    style.legend(figure, results, [], *keys)
    return Section("curves", "Learning curves", [note], figure)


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


def failures(results: Results) -> Section | None:
    """The section with the last launch's error message, and the trials that failed or diverged."""
    launches = results.snapshot.launches
    notes = [launches[-1].message.partition("\n")[0]] if launches and launches[-1].message else []
    rows = [
        [trial.id, trial.outcome, f"{trial.steps:,}", trial.cause or "the loss blew up"]
        for trial in results.troubled[:_MOST_FAILURES]
    ]
    caption = f"{len(results.troubled):,} of the {len(results.trials):,} trials failed or diverged"
    return Section(
        "failures", "What failed", notes, tables=[Table(["trial", "outcome", "step", "cause"], rows, caption)]
    )


def _hardware_text(hardware: Hardware) -> str:
    return f"{hardware.device} (torch {hardware.torch}, {plural(hardware.threads, 'thread')} a trial)"


def rerun(results: Results) -> Section:
    """The section with the command, code version, hardware and time of the study, and the changes to its space."""
    launches = results.snapshot.launches
    hardware = {_hardware_text(trial.hardware) for trial in results.trials if trial.hardware}
    wall_seconds = sum(launch.ended - launch.started for launch in launches if launch.ended)
    worker_seconds = sum(trial.seconds for trial in results.trials)
    facts = [
        ["command", launches[-1].command if launches else "-"],
        ["code", ", ".join(dict.fromkeys(trial.code for trial in results.trials))],
        ["hardware", "; ".join(sorted(hardware))],
        ["time", f"{duration(wall_seconds)} on the clock, {duration(worker_seconds)} in workers"],
        *([f"on {date.fromtimestamp(version.until)}", "; ".join(version.changes)] for version in results.study.earlier),
    ]
    note = (
        "Every setting is in space.yaml in the study's folder: python -m study.launch --space "
        "FOLDER/space.yaml --name again. "
        "A trial repeats exactly on the same kind of CPU, and a whole search does with --max-concurrent 1."
    )
    return Section("rerun", "How to run it again", [note], tables=[Table([], facts, "")])
