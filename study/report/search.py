"""The report's sections on how the study went: curves, settings, failures, and how to run it again."""

from collections import Counter, defaultdict
from datetime import date

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from search_spaces.load.messages import show
from search_spaces.load.writer import to_yaml
from search_spaces.spec.schema import Asha
from study.analysis.findings import Findings
from study.analysis.formats import duration, flops, listed, number, plural
from study.analysis.results import Results
from study.record.entries import Hardware, Trial
from study.record.standings import Standing, asha_savings, chosen, final_costs, winner
from study.report import style
from study.report.answer import what_did_it
from study.report.section import Section, Table
from study.report.setting import EVERY_BUDGET
from study.search.importance import importances

_MOST_CURVES = 60
_MOST_FAILURES = 50
_MOST_VALUES = 8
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
    return Line2D([], [], color="black", marker=_END_MARKERS[outcome], linestyle="", label=label)


def curves(results: Results) -> Section | None:
    rows = [row for row in results.standings.values() if _has_curves(results, row)][: style.MOST_ARMS]
    if not rows:
        return None
    figure, plots = style.panels(len(rows), 2.5, sharey=True)
    drawn = []
    for axes, row in zip(plots, rows, strict=True):
        for trial in [*row.search[-_MOST_CURVES:], *row.confirm[:_MOST_CURVES]]:
            drawn += _draw_curve(axes, results, trial)
        axes.set(title=style.label(row.arm), xlabel="training FLOPs", xlim=(0, None))
        axes.xaxis.set_major_formatter(style.short_numbers())
    if results.study.objective.measure.better == "lower" and drawn and 0 < 20 * min(drawn) < max(drawn):
        style.log_scale(plots[0], "y")
    figure.supylabel(results.space.objective.metric, fontsize="medium")

    note = "Each colored line is a confirm trial: one seed of the arm, trained to the end."
    keys = [Line2D([], [], color=style.look(results, rows[0].arm)["color"], label="confirm trial, in its arm's color")]
    if any(row.search for row in rows):
        keys.append(Line2D([], [], color=_SEARCH_COLOR, label="search trial"))
    stopped, saved, share = asha_savings(results.trials)
    if stopped:
        note += f" ASHA stopped {stopped} search trials, which saved {saved:.2e} FLOPs: {share:.0%} of the search."
        keys.append(_end_key("pruned", "stopped by ASHA"))
    if any(row.count("diverged") for row in rows):
        keys.append(_end_key("diverged", "diverged after this"))
    style.legend(figure, results, [], *keys)
    return Section("curves", "Learning curves", [note], figure)


def _rank_in_arm(results: Results, trial: Trial) -> str:
    costs = final_costs(_rivals(results, trial), results.study.objective)
    if trial.id not in costs:
        return trial.outcome
    return f"{1 + sum(cost < costs[trial.id] for cost in costs.values())} of {len(costs)}"


def _spared_table(results: Results, asha: Asha, trials: list[Trial]) -> Table:
    rows = []
    for trial in trials:
        rung = max(trial.rungs)
        share_of_budget = f"{float(asha.rungs()[rung]):.0%}"
        objectives = [number(trial.rungs[rung]), number(trial.objective)]
        rows.append([trial.id, share_of_budget, *objectives, _rank_in_arm(results, trial)])
    return Table(
        ["trial", "would have stopped at", "objective then", "at the end", "rank in its arm"],
        rows,
        "The trials that were spared",
    )


def _rivals(results: Results, trial: Trial) -> list[Trial]:
    """The trials of its search, and itself."""
    return [other for other in results.all_standings[trial.arm].search if other.search == trial.search]


def spared(results: Results) -> Section | None:
    """What became of the trials that `asha.spare` let run on."""
    asha = results.space.asha
    if not asha or not asha.spare:
        return None
    trials = [trial for trial in results.trials if trial.spared and trial.finished and not trial.superseded]
    trials = [trial for trial in trials if trial.arm in results.contenders]
    won = [trial.id for trial in trials if trial is winner(_rivals(results, trial), results.study.objective)]
    note = f"Of the trials that ASHA would have stopped, {len(trials)} ran on, and {len(won)} of those won their arm."
    tables = [_spared_table(results, asha, trials)] if trials else []
    findings = []
    if won:
        findings.append(
            f"ASHA would have stopped the winner {listed(won)}: set asha.first_rung later, or asha to false."
        )
    return Section("spared", "A check on early stopping", [note], tables=tables, findings=findings, budget=EVERY_BUDGET)


def _by_value(results: Results, row: Standing, path: str) -> str:
    """The best final objective at each of a setting's values, if it has few."""
    groups: dict[str, list[Trial]] = defaultdict(list)
    for trial in row.search:
        if path in trial.settings and trial.finished:
            groups[show(trial.settings[path])].append(trial)
    continuous = any(isinstance(trial.point.get(path), float) for trial in row.search)
    if continuous or len(groups) > _MOST_VALUES:
        return "-"
    parts = []
    for value in sorted(groups, key=lambda text: text.zfill(12)):  # The padding sorts whole numbers by size.
        trials = groups[value]
        ends = [trial.objective for trial in trials if trial.outcome == "completed" and trial.objective is not None]
        best = number(min(ends, key=results.study.objective.cost)) if ends else "all stopped"
        parts.append(f"{value}: {best} ({len(trials)})")
    return " · ".join(parts)


def _winning_values(winners: list[Trial], path: str) -> str:
    values = [trial.settings.get(path) for trial in winners]
    numbers = [value for value in values if isinstance(value, float)]
    if len(numbers) == len(values) and len(set(values)) > 1:
        return f"{min(numbers):.3g} to {max(numbers):.3g}"
    counts = Counter(f"{value:.3g}" if isinstance(value, float) else show(value) for value in values)
    return " · ".join(f"{value} ({count})" if len(values) > 1 else value for value, count in counts.most_common())


def _settings_table(results: Results, row: Standing) -> Table:
    shares = importances(results.study, row.arm, row.search, results.snapshot.files)
    searches = {trial.search for trial in row.search}
    by_search = ([trial for trial in row.search if trial.search == search] for search in searches)
    winners = list(filter(None, (winner(trials, results.study.objective) for trials in by_search)))
    paths = chosen(winners[0], results.contenders[row.arm].arm)
    cells = []
    for path in sorted(paths, key=lambda path: -shares.get(path, 0)):
        importance = f"{shares[path]:.0%}" if path in shares else "-"
        cells.append([path, _winning_values(winners, path), importance, _by_value(results, row, path)])
    header = [
        "setting",
        "winning values (searches)",
        "importance",
        f"best {results.space.objective.metric} at each value (trials)",
    ]
    family = results.contenders[row.arm].family
    return Table(header, cells, f"{family} at {flops(winners[0].budget_flops)} FLOPs: {len(row.search)} search trials")


def _at_the_answers_budget(findings: Findings, family: str) -> Standing:
    """The one at which most of its repeats first reach the target, or else the full one."""
    arms = Counter(trial.arm for trial in findings.crossings.get(family, []) if findings.multipliers)
    return findings.results.all_standings[max(arms, key=arms.__getitem__, default=family)]


def settings(results: Results) -> Section | None:
    findings = Findings(results)
    rows = [_at_the_answers_budget(findings, family) for family in results.space.arms][: style.MOST_ARMS]
    tables = [_settings_table(results, row) for row in rows if row.best_search_trial]
    notes = []
    if difference := what_did_it(results):
        notes.append(difference)
    if tables:
        notes.append(
            "Importance is Optuna's PED-ANOVA on the ranks of the search trials. These have one seed each and vary "
            "several settings at once, so take the tables as leads. To get a verdict on a setting, sweep it."
        )
    budget = "At the budget at which most of a family's repeats first reach the target." if findings.multipliers else ""
    return Section("settings", "Which settings mattered", notes, tables=tables, budget=budget) if notes else None


def failures(results: Results) -> Section:
    counts = Counter(trial.outcome for trial in results.trials)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    tally = f"Of {len(results.trials)} trials: {outcomes}."
    if not results.troubled:
        tally += " None failed or diverged."
    notes = [tally]
    launches = results.snapshot.launches
    if launches and launches[-1].message:
        notes.append(launches[-1].message.partition("\n")[0])

    rows = []
    for trial in results.troubled[:_MOST_FAILURES]:
        cause = trial.cause or "the loss blew up"
        rows.append([trial.id, trial.outcome, f"{trial.steps:,}", cause])
    tables = [Table(["trial", "outcome", "step", "cause"], rows, "The trials that failed or diverged")] if rows else []
    return Section("failures", "What failed", notes, tables=tables, budget=EVERY_BUDGET)


def _hardware_text(hardware: Hardware) -> str:
    return f"{hardware.device} (torch {hardware.torch}, {plural(hardware.threads, 'thread')} a trial)"


def rerun(results: Results) -> Section:
    launches = results.snapshot.launches
    hardware = {_hardware_text(trial.hardware) for trial in results.trials if trial.hardware}
    wall_seconds = sum(launch.ended - launch.started for launch in launches if launch.ended)
    worker_seconds = sum(trial.seconds for trial in results.trials)
    facts = [
        ["command", launches[-1].command if launches else "-"],
        ["code", ", ".join(dict.fromkeys(trial.code for trial in results.trials))],
        ["hardware", "; ".join(sorted(hardware))],
        ["time", f"{duration(wall_seconds)} on the clock, {duration(worker_seconds)} in workers"],
        *([f"on {date.fromtimestamp(each.until)}", "; ".join(each.changes)] for each in results.study.earlier),
    ]
    note = (
        "The text below has every setting. It is space.yaml in the study's folder, beside any files that it names: "
        "run python -m study.launch --space FOLDER/space.yaml --name again. "
        "A trial repeats exactly on the same kind of CPU; a whole search repeats with --max-concurrent 1."
    )
    return Section(
        "rerun",
        "How to run it again",
        [note],
        tables=[Table([], facts, "")],
        code=to_yaml(results.space),
        budget=EVERY_BUDGET,
    )
