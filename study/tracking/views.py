"""What MLflow's UI shows of a study: its saved views."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from search_spaces.spec.metrics import ACCURACY, measure_name
from search_spaces.spec.paths import flatten, is_range
from search_spaces.spec.schema import Space
from study.record.entries import Study
from study.record.names import mlflow_name
from study.record.schedule import searched_paths

# The keys of two views. Users keep links that contain them, so they must not change.
WINNERS = "study"
TRIALS = "trials"
WINNER_TAG = "winner"
ORDER_TAG = "shuffled"  # a hash of the trial's id, which gives an order that no score affects

# A view is saved in a tag, which holds 20,000 characters. These two limits keep it below that.
_MOST_SETTINGS = 12
_MOST_GROUPS = 50
_RUNS_LOADED = 100  # by MLflow, when it opens a view
_ROWS_ON_A_SCREEN = 14
_PIXELS_OF_A_LONG_NUMBER = 215  # MLflow shows every digit, and then the exponent
_COUNTED = "tags.budget_share = '1' and tags.superseded = 'false' and tags.removed = 'false'"


@dataclass(frozen=True)
class _View:
    key: str
    name: str
    filter: str
    order: dict[str, Any]
    charts: list[dict[str, Any]] = field(default_factory=list)
    """A view with charts opens on them, and not on the table of runs."""


def view_path(experiment: str, key: str, on_charts: bool = False) -> str:
    """The part of a view's link that follows the server's address."""
    mode = "&compareRunsMode=CHART" if on_charts else ""
    return f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={key}{mode}"


def _searched_settings(space: Space) -> list[str]:
    paths = (path for arm in space.arms.values() for path in searched_paths(arm))
    return list(dict.fromkeys(paths))[:_MOST_SETTINGS]


def _continuous_settings(space: Space) -> set[str]:
    """The paths of the settings that are drawn from a continuous range, and so have many digits."""
    settings = [each for arm in space.arms.values() for each in flatten(arm.model_dump()).items()]
    return {path for path, value in settings if is_range(value) and value.keys() & {"uniform", "log_uniform"}}


def _settings_to_show(space: Space) -> list[str]:
    """The paths of the settings that get a column: the searched ones, and those in which the arms differ."""
    arms = [flatten(arm.model_dump(include={"task", "model", "train"})) for arm in space.arms.values()]
    differing = [path for path in arms[0] if any(other.get(path, arms[0][path]) != arms[0][path] for other in arms)]
    return list(dict.fromkeys([*_searched_settings(space), *differing]))[:_MOST_SETTINGS]


def _curve_over_flops(metric: str) -> dict[str, Any]:
    return {
        "type": "LINE",
        "displayName": f"{metric} over FLOPs",
        "metricKey": metric,
        "scaleType": "linear",
        "xAxisScaleType": "linear",
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": "flops",
        "lineSmoothness": 0,
    }


def _scatter_against_setting(metric: str, path: str) -> dict[str, Any]:
    return {
        "type": "SCATTER",
        "displayName": f"{metric} against {path}",
        "xaxis": {"key": mlflow_name(path), "type": "PARAM"},
        "yaxis": {"key": metric, "type": "METRIC"},
    }


def _order_by(metric: str, better: str) -> dict[str, Any]:
    return {"orderByKey": f"metrics.`{mlflow_name(metric)}`", "orderByAsc": better == "lower"}


def _views(study: Study) -> Iterator[_View]:
    """The study's views.

    MLflow loads only the first 100 runs of a view. A view that can have more is therefore in an order that no score
    affects, or it would show only the best runs.
    """
    objective = mlflow_name(study.objective.name)
    at_random = {"orderByKey": f"tags.`{ORDER_TAG}`", "orderByAsc": True}
    confirm = study.space.confirm
    has_only_a_span = confirm.span and not confirm.width and not study.repeats.get("width")
    seeds = confirm.seeds if has_only_a_span else len(study.confirm_plan)
    by_score = _order_by(study.verdict_metric.name, study.verdict_metric.measure.better)
    order = by_score if len(study.space.arms) * seeds <= _RUNS_LOADED else at_random
    confirmed = f"tags.in_sample = 'true' and {_COUNTED}"
    yield _View(WINNERS, "Winners", confirmed, order)
    measure = measure_name(confirm.metric)
    on_validation = [f"val/{measure}"] if measure in (ACCURACY, *study.measures) else []
    curves = [_curve_over_flops(metric) for metric in dict.fromkeys([objective, *map(mlflow_name, on_validation)])]
    yield _View("curves", "Curves", confirmed, order, curves)
    if scatters := [_scatter_against_setting(objective, path) for path in _searched_settings(study.space)]:
        ended_as = f"tags.phase = 'search' and {_COUNTED} and tags.outcome ="
        yield _View("search", "Finished search trials", f"{ended_as} 'completed'", at_random, scatters)
        yield _View("stopped", "Stopped search trials", f"{ended_as} 'pruned'", at_random, scatters)
    newest_first = {"orderByKey": "attributes.start_time", "orderByAsc": False}
    yield _View(TRIALS, "All trials", "tags.phase != 'study'", newest_first, curves)


def links(experiment: str, study: Study) -> dict[str, str]:
    """The relative link to each of the study's views, by the view's name."""
    return {view.name: view_path(experiment, view.key, bool(view.charts)) for view in _views(study)}


def _view_state(study: Study, view: _View) -> dict[str, Any]:
    """The state of MLflow's UI that a saved view restores."""
    metrics = (study.verdict_metric.name, study.objective.name)
    scores = [f"metrics.`{mlflow_name(name)}`" for name in metrics]
    settings = {path: f"params.`{mlflow_name(path)}`" for path in (*_settings_to_show(study.space), "parameters")}
    columns = [
        *([f"tags.`{WINNER_TAG}`"] if view.key == WINNERS else []),
        *scores,
        *settings.values(),
        "tags.`outcome`",
    ]
    continuous = _continuous_settings(study.space)
    long_numbers = [*scores, *(column for path, column in settings.items() if path in continuous)]
    state = {
        **view.order,
        "searchFilter": view.filter,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": dict.fromkeys(long_numbers, _PIXELS_OF_A_LONG_NUMBER),
        # Without groups, the table hides the trials under their parent.
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "tag", "groupByData": "family"}]},
        "useGroupedValuesInCharts": False,
        "runsHiddenMode": "SHOW_ALL",
        "globalLineChartConfig": {"xAxisKey": "metric", "selectedXAxisMetricKey": "flops", "lineSmoothness": 0},
    }
    families = list(study.space.arms)
    rows_per_family = 1 + max(study.space.confirm.seeds, study.space.first_repeats)  # its heading and its runs
    if view.key == WINNERS and len(families) * rows_per_family > _ROWS_ON_A_SCREEN:
        state["groupsExpanded"] = {f"tag.family.{family}": False for family in families[:_MOST_GROUPS]}
    if view.charts:
        placed = {"metricSectionId": view.key, "deleted": False, "isGenerated": False}
        state["compareRunCharts"] = [
            {**chart, **placed, "uuid": f"{view.key}-{number}"} for number, chart in enumerate(view.charts)
        ]
        state["compareRunSections"] = [
            {"uuid": view.key, "name": view.name, "display": True, "isReordered": True, "columns": 2}
        ]
        state["isAccordionReordered"] = True  # which keeps our section above those that MLflow adds
    return state


def save_views(client: Any, experiment: str, study: Study) -> None:
    # Without this tag, MLflow shows the experiment in its UI for GenAI.
    client.set_experiment_tag(experiment, "mlflow.experimentKind", "custom_model_development")
    for view in _views(study):
        saved = {
            "name": view.name,
            "createdAt": int(1000 * study.created),
            "state": json.dumps(_view_state(study, view)),
        }
        client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{view.key}", json.dumps(saved))


# Okabe and Ito's palette, which stays distinct with any kind of color blindness, and then Tol's muted one.
_COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#117733"),
)


def nth_color(index: int) -> str:
    """The color of the family with this index, in MLflow and in the report alike."""
    return _COLORS[index % len(_COLORS)]
