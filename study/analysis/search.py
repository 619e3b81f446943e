"""The report's sections on how the study went: curves, settings, failures, and how to run it again."""

from collections import Counter, defaultdict

from matplotlib.lines import Line2D

from search_spaces.load.messages import show
from search_spaces.load.writer import to_yaml
from study.analysis import style
from study.analysis.answer import listed, what_did_it
from study.analysis.formats import duration, number
from study.analysis.results import Results
from study.analysis.section import Section, Table
from study.record.entries import Trial
from study.record.standings import Standing, asha_savings, chosen
from study.tuning.importance import importances

_MOST_CURVES = 60
_MOST_FAILURES = 50
_MOST_VALUES = 8


def curves(results: Results) -> Section | None:
    metric = results.space.objective.metric
    rows = [row for row in results.standings.values() if any(results.curves[t.id] for t in row.search + row.confirm)]
    if not rows:
        return None
    figure, plots = style.panels(len(rows := rows[: style.MOST_ARMS]), 2.5, sharey=True)
    drawn = []
    for axes, row in zip(plots, rows, strict=True):
        for trial in [*row.search[-_MOST_CURVES:], *row.confirm[:_MOST_CURVES]]:
            points = [
                (point.flops, point.metrics[metric]) for point in results.curves[trial.id] if metric in point.metrics
            ]
            color = style.look(results, row.arm)["color"] if trial.phase == "confirm" else "#b0b0b0"
            if points:
                axes.plot(*zip(*points, strict=True), ".-", color=color, linewidth=1, markersize=2)
                drawn += [value for _, value in points]
            if points and trial.outcome in ("pruned", "diverged"):
                axes.plot(
                    *points[-1],
                    "x" if trial.outcome == "pruned" else "^",
                    color="black",
                    markersize=5,
                    zorder=3,
                )
        axes.set(title=style.label(row.arm), xlabel="training FLOPs", xlim=(0, None))
    if results.study.objective.measure.better == "lower" and drawn and 0 < 20 * min(drawn) < max(drawn):
        style.log_scale(plots[0], "y")
    figure.supylabel(metric, fontsize="medium")
    stopped, saved, share = asha_savings(results.trials)
    notes, keys = ["Colored lines are the confirm seeds of each arm's winner."], []
    if any(row.search for row in rows):
        keys.append(Line2D([], [], color="#b0b0b0", label="search trial"))
    if stopped:
        notes.append(f"ASHA stopped {stopped} search trials, which saved {saved:.2e} FLOPs: {share:.0%} of the search.")
        keys.append(Line2D([], [], color="black", marker="x", linestyle="", label="stopped by ASHA"))
    if any(row.count("diverged") for row in rows):
        keys.append(Line2D([], [], color="black", marker="^", linestyle="", label="diverged after this"))
    if keys:
        style.legend(figure, results, [], *keys)
    return Section("curves", "Learning curves", [" ".join(notes)], figure)


def spared(results: Results) -> Section | None:
    """What became of the trials that `asha.spare` let run on."""
    trials = [trial for trial in results.trials if trial.spared and trial.finished]
    if not results.space.asha or not results.space.asha.spare:
        return None
    rows, cost = [], results.study.objective.cost
    for trial in trials:
        ended = [other for other in results.standings[trial.arm].search if other.outcome == "completed"]
        ahead = sum(cost(other.objective or 0) < cost(trial.objective or 0) for other in ended)
        rank = f"{ahead + 1} of {len(ended)}" if trial in ended else trial.outcome
        rung = results.space.asha.rungs()[max(trial.rungs)]
        rows.append(
            [trial.id, f"{float(rung):.0%}", number(trial.rungs[max(trial.rungs)]), number(trial.objective), rank]
        )
    won = [trial.id for trial in trials if trial is results.standings[trial.arm].winner]
    note = f"Of the trials that ASHA would have stopped, {len(trials)} ran on, and {len(won)} of those won their arm."
    finding = f"ASHA would have stopped the winner {listed(won)}: set asha.first_rung later, or asha to false."
    header = ["trial", "would have stopped at", "objective then", "at the end", "rank in its arm"]
    tables = [Table(header, rows)] * bool(rows)
    return Section("spared", "A check on early stopping", [note], tables=tables, findings=[finding] * bool(won))


def _by_value(results: Results, row: Standing, path: str) -> str:
    """The best final objective at each of a setting's values, if it has few."""
    groups: dict[str, list[Trial]] = defaultdict(list)
    for trial in row.search:
        if path in trial.settings and trial.finished:
            groups[show(trial.settings[path])].append(trial)
    if len(groups) > _MOST_VALUES or any(isinstance(trial.point.get(path), float) for trial in row.search):
        return "-"
    parts = []
    for value, trials in sorted(groups.items(), key=lambda item: item[0].zfill(12)):
        ends = [trial.objective for trial in trials if trial.outcome == "completed" and trial.objective is not None]
        best = number(min(ends, key=results.study.objective.cost)) if ends else "all stopped"
        parts.append(f"{value}: {best} ({len(trials)})")
    return " · ".join(parts)


def settings(results: Results) -> Section | None:
    tables = []
    for row in list(results.standings.values())[: style.MOST_ARMS]:
        if row.winner:
            shares = importances(results.study, row.arm, row.search, results.snapshot.files)
            values = chosen(row.winner, results.space.arms[row.arm])
            cells = [
                [
                    path,
                    f"{shares[path]:.0%}" if path in shares else "-",
                    f"{values[path]:.3g}" if isinstance(values[path], float) else show(values[path]),
                    _by_value(results, row, path),
                ]
                for path in sorted(values, key=lambda path: -shares.get(path, 0))
            ]
            header = [
                "setting",
                "importance",
                "winner",
                f"best {results.space.objective.metric} at each value (trials)",
            ]
            tables.append(Table(header, cells, f"{row.arm}: {len(row.search)} search trials"))
    notes = [what_did_it(results)]
    if tables:
        notes.append(
            "Importance is Optuna's PED-ANOVA on the ranks of the search trials. These have one seed each and vary "
            "several settings at once, so take the tables as leads. To get a verdict on a setting, sweep it."
        )
    notes = list(filter(None, notes))
    return Section("settings", "Which settings mattered", notes, tables=tables) if notes else None


def failures(results: Results) -> Section:
    counts = Counter(trial.outcome for trial in results.trials)
    troubled = [trial for trial in results.trials if trial.outcome in ("failed", "diverged")]
    notes = [f"Of {len(results.trials)} trials: {', '.join(f'{n} {outcome}' for outcome, n in counts.most_common())}."]
    notes[0] += "" if troubled else " None failed or diverged."
    notes += [launch.message.partition("\n")[0] for launch in results.snapshot.launches[-1:] if launch.message]
    rows = [
        [trial.id, trial.outcome, f"{trial.steps:,}", trial.error.partition("\n")[0] or "the loss blew up"]
        for trial in troubled[:_MOST_FAILURES]
    ]
    return Section(
        "failures",
        "What failed",
        notes,
        tables=[Table(["trial", "outcome", "step", "cause"], rows)] * bool(rows),
    )


def rerun(results: Results) -> Section:
    launches = results.snapshot.launches
    hardware = {
        f"{h.device} (torch {h.torch}, {h.threads} thread{'s' * (h.threads > 1)} a trial)"
        for t in results.trials
        if (h := t.hardware)
    }
    wall = sum(launch.ended - launch.started for launch in launches if launch.ended)
    facts = [
        ["command", launches[-1].command if launches else "-"],
        ["code", ", ".join(dict.fromkeys(trial.code for trial in results.trials))],
        ["hardware", "; ".join(sorted(hardware))],
        [
            "time",
            f"{duration(wall)} on the clock, {duration(sum(trial.seconds for trial in results.trials))} in workers",
        ],
    ]
    note = (
        "The text below has every setting. It is space.yaml in the study's folder, beside any files that it names: "
        "run python -m study.launch --space FOLDER/space.yaml --name again. "
        "A trial repeats exactly on the same kind of CPU; a whole search repeats with --max-concurrent 1."
    )
    return Section("rerun", "How to run it again", [note], tables=[Table([], facts)], code=to_yaml(results.space))
