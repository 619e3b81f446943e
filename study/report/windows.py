"""The report's section on a pretrained model: what each window of looped layers scored in the search."""

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from search_spaces.spec.model_kinds import PretrainedConfig
from study.analysis.formats import number, plural
from study.analysis.results import Results
from study.record.entries import Trial
from study.record.schedule import searched_paths
from study.report import style
from study.report.section import Section
from study.report.table import Table

_WINDOW_SETTINGS = {"model.stem", "model.skip", "model.depth", "model.coda"}
_BEST_LISTED = 8
_LINEAR_WITHIN = 0.01  # The y axis is linear within this distance from the first reference, and logarithmic beyond.


def _looped_layers(results: Results, trial: Trial) -> range:
    model = results.config(trial).model
    assert isinstance(model, PretrainedConfig)
    return model.window(len(model.source.loaded().source.layers)).looped


def _step_size(trial: Trial) -> float:
    return float(trial.settings.get("model.step_size", 1))


def _searches_of_windows(results: Results) -> dict[str, list[Trial]]:
    """The completed search trials of each family that searches which of a pretrained model's layers to loop."""
    found = {}
    for family, arm in results.space.arms.items():
        trials = results.standings[family].search
        completed = [trial for trial in trials if trial.outcome == "completed" and trial.objective is not None]
        if completed and arm.model.get("kind") == "pretrained" and _WINDOW_SETTINGS.intersection(searched_paths(arm)):
            found[family] = completed
    return found


def _references(results: Results) -> dict[str, float]:
    """The objective of each deterministic family without a search, such as the model as it was published."""
    rows = (row for row in results.standings.values() if row.exact and row.winner and not row.search)
    return {row.arm: row.winner.objective for row in rows if row.winner and row.winner.objective is not None}


def _draw(axes: Axes, results: Results, trials: list[Trial], colors: ScalarMappable, origin: float) -> None:
    """Draws a line for each trial across its looped layers, at the height of its objective minus `origin`."""
    for trial in trials:
        layers = _looped_layers(results, trial)
        color = colors.to_rgba(_step_size(trial))  # type: ignore[arg-type]
        axes.hlines((trial.objective or 0) - origin, layers.start - 0.4, layers.stop - 0.6, color=color, linewidth=1.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="the source's layers that loop, counted from 0")


def section(results: Results) -> Section | None:
    searches = dict(list(_searches_of_windows(results).items())[: style.MOST_ARMS])
    if not searches:
        return None
    references = _references(results)
    step_sizes = {_step_size(trial) for trials in searches.values() for trial in trials}
    colors = ScalarMappable(Normalize(min(step_sizes), max(step_sizes)), "viridis")
    first_reference, origin = next(iter(references.items()), ("", 0.0))
    figure, plots = style.panels(len(searches), 3.4, columns=2, share_a_column=False, sharey=True)
    for axes, (family, trials) in zip(plots, searches.items(), strict=True):
        _draw(axes, results, trials, colors, origin)
        axes.set_title(style.label(family))
        for reference, value in references.items():
            axes.axhline(value - origin, color=style.look(results, reference)["color"], linestyle="--", linewidth=1)
    metric = results.space.objective.metric
    plots[0].set_ylabel(f"{metric} less that of {style.label(first_reference)}" if references else metric)
    if references:  # The good windows score close to the reference, and a bad one can be far from it.
        plots[0].set_yscale("symlog", linthresh=_LINEAR_WITHIN)
        plots[0].yaxis.set_major_formatter(style.short_numbers())
    if len(step_sizes) > 1:
        style.color_bar(figure, colors, "step size")
    keys = [Line2D([], [], color=style.GREY, linewidth=1.6, label="one search trial")]
    for reference in references:
        color = style.look(results, reference)["color"]
        keys.append(Line2D([], [], color=color, linestyle="--", linewidth=1, label=style.label(reference)))
    style.legend(figure, results, [], *keys)

    all_trials = [trial for trials in searches.values() for trial in trials]
    scale = f"The scale is linear within ±{_LINEAR_WITHIN}, and logarithmic beyond. " if references else ""
    note = (
        f"Each line spans the layers that one of {plural(len(all_trials), 'search trial')} looped, at the height of "
        f"its score on validation. {scale}"
        "The best of many such scores is flattered by luck, so the verdict rests on the test."
    )
    return Section("windows", "The windows that were tried", [note], figure, [_best_windows(results, all_trials)])


def _best_windows(results: Results, trials: list[Trial]) -> Table:
    objective = results.study.objective
    rows = []
    for trial in sorted(trials, key=lambda trial: objective.cost(trial.objective or 0))[:_BEST_LISTED]:
        layers = _looped_layers(results, trial)
        span = " to ".join(map(str, dict.fromkeys([layers[0], layers[-1]])))
        unrolls = results.config(trial).scored_unrolls(1)
        rows.append([trial.id, span, str(unrolls), f"{_step_size(trial):.2f}", number(trial.objective)])
    header = ["trial", "looped layers", "unrolls", "step size", objective.name]
    note = " ".join(f"The arm {arm} has {number(value)}." for arm, value in _references(results).items())
    return Table(header, rows, "The best windows on validation", note)
