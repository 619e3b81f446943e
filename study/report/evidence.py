"""The tables behind the answer, which the page and the terminal share."""

from contextlib import suppress
from statistics import geometric_mean

from search_spaces.load.messages import show
from search_spaces.spec.paths import value_at
from search_spaces.spec.trust import Untrusted
from study.analysis.caveats import codes
from study.analysis.comparisons import Comparison, Comparisons
from study.analysis.costs import best_trial, size_of, unit_of_inference
from study.analysis.finding import Estimated
from study.analysis.formats import flops, form_for
from study.analysis.learning import learned, on_validation
from study.analysis.results import Results
from study.analysis.runs import Budgets, Summary
from study.analysis.scaling import Multiplier
from study.record.entries import Trial
from study.report.table import Cell, Score, Table, marked, shortcut_cell
from study.report.wording import bound_text, in_brief, p_text


def costs_table(compared: Comparisons) -> Table:
    """A row for each family and reference, with the family's cost of reaching the target and its multiplier."""
    results = compared.results
    against: dict[str, list[Multiplier | None]] = {family: [] for family in compared.costs}
    for row in compared.multipliers:
        against[row.family].append(row)
    rows = []
    for family, multipliers in against.items():
        costs = compared.costs[family]
        outside = sum(cost.bound is not None for cost in costs)
        bounds = {cost.bound for cost in costs} - {None}
        bound = bound_text("unknown" if len(bounds) > 1 else next(iter(bounds), None))
        mean = f"{bound}{flops(geometric_mean(cost.flops for cost in costs))}"
        family_cells = [family, mean, str(len(costs)), str(outside or "-")]
        rows += [[*family_cells, *_multiplier_cells(row)] for row in multipliers or [None]]
    header = ["family", "FLOPs", "repeats", "outside the ladder", "reference", "multiplier [95%]", "finding"]
    note = (
        "FLOPs are the geometric mean of the repeats' costs. A multiplier is the reference's FLOPs over the family's, "
        "so above 1 the family is cheaper."
    )
    caption = f"The training FLOPs to first reach a {results.metric} of {results.space.confirm.target:g}"
    return Table(header, rows, caption, note)


def _multiplier_cells(row: Multiplier | None) -> list[str]:
    """The cells for the reference, the multiplier and the finding."""
    if row is None:
        return ["-", "-", "-"]
    if row.multiplier is None or row.low is None or row.high is None or row.bound == "unknown":
        return [row.reference, "-", row.finding]
    ratio = Estimated(row.multiplier, row.low, row.high, ".2f")
    return [
        row.reference,
        f"{bound_text(row.bound)}{ratio}",
        {"better": "cheaper", "worse": "dearer"}.get(row.finding, row.finding),
    ]


def scores_table(results: Results, summaries: list[Summary], caption: str = "The scores") -> Table:
    """A row for each summary, with its score, how many runs beat the best shortcut, and that shortcut."""
    rows: list[list[Cell]] = []
    for row in summaries:
        validation = on_validation(results, row.runs)
        rows.append(
            [
                row.runs.family,
                str(row.runs.budgets),
                marked(row),
                Score(validation) if validation else "-",
                str(learned(results, row.runs) or "-"),
                shortcut_cell(row),
            ]
        )
    if len({cells[1] for cells in rows}) == 1:  # A budget that all rows share is stated in the table's note.
        rows = [[family, "-", *others] for family, _, *others in rows]
    header = [
        "arm",
        "budget",
        f"{results.metric} [95%]",
        "on validation [95%]",
        "runs beyond the shortcut [95%]",
        "best shortcut",
    ]
    note = ""
    if results.space.confirm.span:
        note = (
            "Only the repeats that run at this budget whatever they score count here, as the others are no fair sample."
        )
    return Table(header, rows, caption, note)


def verdicts_table(results: Results, comparisons: list[Comparison], caption: str = "The comparisons") -> Table:
    """A row for each comparison, with its difference, its finding and its caveats."""
    bounds = results.study.verdict_metric.measure.bounds
    family = results.study.family
    several_budgets = len({comparison.share for comparison in comparisons}) > 1
    rows = []
    runs = []
    for comparison in comparisons:
        verdict = comparison.verdict
        first, second = results.runs(verdict.arm), results.runs(verdict.reference)
        runs += [first, second]
        difference = "-"
        if verdict.difference is not None and verdict.low is not None and verdict.high is not None:
            form = "+" + form_for(verdict.difference, bounds)
            difference = str(Estimated(verdict.difference, verdict.low, verdict.high, form))
        budget = str(Budgets.of([*first.trials, *second.trials])) if several_budgets else "-"
        finding = verdict.finding if verdict.p is None else f"{verdict.finding} ({p_text(verdict.p)})"
        caveats = in_brief(codes(comparison.caveats))
        rows.append([family(verdict.arm), family(verdict.reference), budget, difference, finding, caveats])
    header = ["arm", "reference", "budget", "difference [95%]", "finding", "caveats"]
    return Table(header, rows, caption, f"A difference is the arm's {results.metric} less the reference's.", runs)


def sizes_table(results: Results) -> Table:
    """A row for each family, with the mean parameters, steps and FLOPs of its runs behind the answer."""
    rows = []
    for family, runs in results.behind.items():
        size = size_of(results, runs)
        on_top = " on top" if size.optimizer_share and not runs.trials[0].pays_for_its_optimizer else ""
        share = f"{size.optimizer_share:.0%}{on_top}" if size.optimizer_share else "-"
        rows.append(
            [
                family,
                f"{size.parameters:,.0f}",
                f"{size.steps:,.0f}",
                flops(size.flops),
                share,
                "-" if size.inference_flops is None else flops(size.inference_flops),
            ]
        )
    header = ["family", "parameters", "steps", "training FLOPs", "the optimizer's share", "inference FLOPs"]
    units = dict.fromkeys(unit_of_inference(results, runs.trials[0]).name for runs in results.behind.values())
    note = f"Each is a mean. Inference is the forward pass of one {' or '.join(units)}."
    if results.space.confirm.target is not None:
        note += " The training FLOPs are these runs' own, and a cost lies between those and the budget before."
    return Table(header, rows, "Size and compute of the runs behind the answer", note, list(results.behind.values()))


def configurations_table(results: Results) -> Table:
    """A row for each family, with its best configuration. The settings that all share go into the note."""
    best = {family: best_trial(results, runs) for family, runs in results.behind.items()}
    settings = {family: _setting_texts(results, trial) for family, trial in best.items()}
    first, *others = settings.values()
    shared = [setting for setting in first if others and all(setting in other for other in others)]
    rows = [
        [
            family,
            trial.id,
            str(Budgets.of([trial])),
            ", ".join(setting for setting in settings[family] if setting not in shared) or "-",
        ]
        for family, trial in best.items()
    ]
    note = ""
    if any(runs.search for runs in results.behind.values()):
        note = "Each was the best on validation, at the budget where most of its family's runs for the answer are. "
    note += f"All have {', '.join(shared)}. " if shared else ""
    note += "Every other setting has its default."
    return Table(["family", "trial", "budget", "settings"], rows, "Each family's best configuration", note)


def _setting_texts(results: Results, trial: Trial) -> list[str]:
    """The trial's settings that are searched or differ from their defaults, each as `path=value`.

    The defaults are unknown if the trial's plug-in is not trusted. All its settings are then listed.
    """
    settings = trial.settings
    with suppress(Untrusted):
        config = results.config(trial)
        stages = [stage.model_dump(mode="json", exclude_defaults=True) for stage in config.stages]
        searched = {path: value_at(trial.config, path) for path in trial.point if path not in config.idle_settings()}
        settings = config.changed_settings() | searched | ({"stages": stages} if stages else {})
    return [f"{path}={_value_text(value)}" for path, value in settings.items() if not path.startswith("budget.")]


def _value_text(value: object) -> str:
    """A setting's value as short text. A file that the study has stored is shown by its name alone."""
    if isinstance(value, str) and value.startswith("files/"):
        return value.rpartition("/")[2]
    return f"{value:.3g}" if isinstance(value, float) else show(value)
