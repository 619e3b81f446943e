"""Scaling laws, fitted to tables as people save them and to studies."""

import itertools

import numpy as np
import polars as pl
import pytest
from laws import fitted_phi, simulated_runs
from support import ROOT, answer, command, command_json, drive, report_page, statements, write_space

from study import api
from study.analysis.laws.fitting import fit
from study.analysis.laws.forms import form_of
from study.analysis.laws.of_a_table import runs_of_a_table

SIZES = (1e6, 3e6, 1e7, 3e7, 1e8)
TOKENS = (1e8, 4e8, 2e9, 1e10)


def size_rows(floor=1.7):
    noise = np.random.default_rng(0).normal(0, 0.001, len(SIZES) * len(TOKENS))
    grid = itertools.product(SIZES, TOKENS)
    return [
        (int(size), int(tokens), round((floor + 400 / size**0.34 + 410 / tokens**0.28) * (1 + own), 4))
        for (size, tokens), own in zip(grid, noise, strict=True)
    ]


def table(tmp_path, heading, rows, name="runs.csv"):
    path = tmp_path / name
    path.write_text("\n".join([heading, *(",".join(map(str, row)) for row in rows)]) + "\n", encoding="utf-8")
    return path


def by_name(document):
    return {(each["name"], each["family"]): each for each in document["parameters"]}


def covers(parameter, truth):
    return parameter["low"] <= truth <= parameter["high"]


def test_the_law_size_finds_the_exponents_and_forecasts_the_costliest_runs(tmp_path, capsys):
    rows = [(size, 6 * size * tokens, loss) for size, tokens, loss in size_rows()]
    source = table(tmp_path, "N,flops,Final loss", rows)
    flags = ["--column", "parameters=N", "--column", "loss=Final loss", "--figure", tmp_path / "fit.png"]
    document = command_json(capsys, "fit", source, "--law", "size", *flags)
    for name, truth in {"E": 1.7, "alpha": 0.34, "beta": 0.28, "size_exponent": 0.28 / 0.62}.items():
        assert covers(by_name(document)[name, None], truth), name
    values = {name: each["value"] for (name, _), each in by_name(document).items()} | document["factors"]
    size, tokens, loss = size_rows()[7]
    by_hand = values["E"] + values["A"] / size ** values["alpha"] + values["B"] / tokens ** values["beta"]
    assert by_hand == pytest.approx(loss, rel=0.005)
    assert 0 < document["forecast_error"] < 0.02
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_the_law_compute_tells_a_steeper_family_from_a_shifted_one(tmp_path, capsys):
    generator = np.random.default_rng(0)
    laws = {"shifted": (2.1, 0.2), "plain": (2, 0.2), "steeper": (2, 0.23)}
    rows = [
        (family, 1e15 * 4**step, (1.5 + factor * 4 ** (-gamma * step)) * (1 + generator.normal(0, 0.001)))
        for family, (factor, gamma) in laws.items()
        for step in range(7)
    ]
    source = table(tmp_path, "family,flops,loss", rows)
    document = command_json(capsys, "fit", source, "--law", "compute", "--baseline", "plain")
    assert covers(by_name(document)["gamma_gain", "steeper"], 0.03)
    assert ("gamma_gain", "plain") not in by_name(document)
    assert "shifted falls neither clearly faster" in document["findings"][0]
    assert "steeper falls faster" in document["findings"][1]


@pytest.mark.parametrize("seeds", [2, 4])
def test_seeds_that_lie_on_both_sides_of_a_curve_widen_its_interval(tmp_path, seeds):
    """Many curves pass between them with the same absolute error, so the runs cannot tell these families apart."""
    rows = [
        (family, 1e15 * 4**step, (1.5 + 2 * 4 ** (-0.2 * step)) * (1.02 if seed % 2 else 0.98))
        for family in ("plain", "twin")
        for step in range(7)
        for seed in range(seeds)
    ]
    runs, _ = runs_of_a_table(table(tmp_path, "family,flops,loss", rows), "compute", {})
    [gain] = [each for each in fit("compute", runs, resamples=40).parameters if each.name == "gamma_gain"]
    assert gain.low < -0.005
    assert gain.high > 0.005


@pytest.mark.parametrize("law", ["compute", "size", "depth"])
def test_a_laws_derivatives_are_those_of_its_formula(law):
    runs = simulated_runs(0.5, 0)
    form = form_of(law, runs)
    inputs = form.inputs(runs)
    [point] = form.starts(np.random.default_rng(0), 1)
    steps = 1e-6 * np.eye(len(point))
    slopes = [(form.predict(point + step, inputs)[0] - form.predict(point - step, inputs)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(form.predict(point, inputs)[1], np.transpose(slopes), atol=1e-6)


@pytest.mark.parametrize("phi", [0, 0.5, 1])
def test_phi_is_found_in_a_simulated_study(phi):
    found = fitted_phi(simulated_runs(phi, seed=0), resamples=100)
    assert found.value == pytest.approx(phi, abs=0.1)
    assert found.high - found.low < 0.4  # in benchmarks/laws.py, its median is 0.10 to 0.24


@pytest.mark.parametrize("design", [{"unrolls": (1,)}, {"unrolls": (4,)}, {"widths": (32,)}])
def test_with_one_unroll_count_or_one_size_phi_is_unknown(design):
    assert fitted_phi(simulated_runs(0.5, 0, **design), resamples=20)[2:] == (None, None, None, False)


def test_a_parameter_on_its_bound_is_unknown(tmp_path):
    runs, _ = runs_of_a_table(table(tmp_path, "parameters,tokens,loss", size_rows(floor=-0.5)), "size", {})
    floor, alpha, *_ = fit("size", runs, resamples=20).parameters
    assert floor[2:] == (None, None, None, True)
    assert alpha.value is not None


def test_the_forecast_does_not_see_the_runs_that_it_is_tried_on():
    runs = simulated_runs(0.5, 0)
    before = fit("depth", runs, resamples=2)
    runs.loss[runs.costliest()] += 0.2
    after = fit("depth", runs, resamples=2)
    np.testing.assert_array_equal(after.forecast, before.forecast)
    assert after.forecast_error == pytest.approx(0.2, abs=0.03)


AS_PEOPLE_SAVE_IT = {
    "german": lambda *row: ";".join(f"{each:,}".translate(str.maketrans(",.", ".,")) for each in row),
    "thousands": lambda *row: ",".join(f'"{each:,}"' for each in row),
    "spaces": lambda *row: "\t".join(f"{each:,}".replace(",", "\N{NO-BREAK SPACE}") for each in row),
    "mixed": lambda size, tokens, loss: f"{size:.3e};{tokens:.6e};{str(loss).replace('.', ',')}",
    "excel": lambda size, tokens, loss: f"{size:.2E},{tokens:.2E}, {loss} ,",
}


@pytest.mark.parametrize("way", AS_PEOPLE_SAVE_IT)
def test_numbers_are_read_as_people_save_them(tmp_path, way):
    delimiter = {"german": ";", "mixed": ";", "spaces": "\t"}.get(way, ",")
    lines = [delimiter.join(["Parameters", "Tokens", "Loss"]), *itertools.starmap(AS_PEOPLE_SAVE_IT[way], size_rows())]
    (tmp_path / "runs.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    runs, _ = runs_of_a_table(tmp_path / "runs.csv", "size", {})
    assert list(zip(runs.parameters, runs.tokens, runs.loss, strict=True)) == size_rows()


@pytest.mark.parametrize(
    ("cause", "heading", "rows"),
    [
        ("it has no column loss", "parameters,tokens,val", size_rows()),
        ("line 3: its loss is '-0.1'", "parameters,tokens,loss", [size_rows()[0], (1, 2, -0.1)]),
        ("its loss is 'nan'", "parameters,tokens,loss", [*size_rows(), (1, 2, "nan")]),
        ("its tokens is '2B'", "parameters,tokens,loss", [*size_rows(), (1, "2B", 3)]),
        ("needs at least 6 runs", "parameters,tokens,loss", size_rows()[:5] * 2),
        ("has no run with a loss", "parameters,tokens,loss", []),
    ],
)
def test_a_bad_table_is_refused(tmp_path, capsys, cause, heading, rows):
    status, _, error = command(capsys, "fit", table(tmp_path, heading, rows), "--law", "size")
    assert status == 2
    assert cause in error


def law_space(folder, **changes):
    space = {
        "fit": "depth",
        "budget": {"flops": 4e8},
        "ladder": [0.25, 0.5],
        "task": {"kind": "text", "context": 8, "held_out": 0.2},
        "eval": {"times": 2},
        "model": {"heads": 2, "stem": 1},
        "train": {"data": str(ROOT / "LICENSE"), "batch_size": 8, "lr": {"log_uniform": [1e-3, 3e-2]}},
        "sweep": {"model.width": [8, 16]},
        "arms": {
            "stack": {"model": {"loop": {"unrolls": 2}, "tied": False}},
            "loop": {"model": {"loop": {"unrolls": 2}}},
        },
        "search": {"trials_per_arm": 3},
        "asha": {"min_trials": 2},
        "confirm": {"seeds": 1, "metric": "test/loss"},
    }
    return write_space(folder, **space | changes)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("law")
    studied = drive(law_space(folder), folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "__defaults__", (None, 20))  # resamples. Such tiny runs tell nothing anyway
        report_page(studied)
        yield studied


def test_a_studys_table_has_the_columns_of_every_law(fitted):
    trials = api.open_study(fitted.path).trials()
    assert "pruned" in trials["outcome"]
    assert trials.filter(pl.col("loss").is_not_null())["phase"].to_list() == ["confirm"] * 12
    block = 12 * 8**2 + 13 * 8
    for arm, expected in {"loop-width_8": (block, block, 2), "stack-width_8": (block, 2 * block, 1)}.items():
        row = trials.filter(arm=arm, phase="confirm")
        assert row.select("parameters_once", "parameters_looped", "unrolls").row(0) == expected
        assert row["tokens"].item() == row["steps"].item() * 8 * 8


def test_the_command_the_method_and_the_file_give_one_fit(fitted, capsys):
    document = command_json(capsys, "fit", fitted.path)
    frame = api.open_study(fitted.path).laws()
    assert document["runs"] == 12
    assert frame.select("name", "family", "value", "low", "high", "at_bound").to_dicts() == document["parameters"]
    assert pl.read_csv(fitted.path / "laws.csv", schema=frame.schema).equals(frame)
    assert command_json(capsys, "fit", fitted.path / "trials.parquet", "--law", "compute")["runs"] == 12


def test_the_report_answers_with_the_law_and_says_what_limits_it(fitted):
    [verdict] = answer(fitted)
    assert "φ" in verdict
    said = " ".join(statements(fitted))
    assert "went through their training data more than once" in said
    assert "the best size was the" in said
    assert "No finding is possible" not in said
    assert (fitted.path / "figures" / "law.pdf").exists()


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("needs at least 7 runs", {"ladder": []}),
        (
            "a part named looped",
            {"task": {"kind": "collatz"}, "train": {}, "model": {"kind": "encoder_decoder"}, "arms": None},
        ),
    ],
)
def test_a_law_that_a_space_could_never_fit_is_refused(tmp_path, capsys, cause, changes):
    status, _, error = command(capsys, "launch", "--space", law_space(tmp_path, **changes), "--dry-run")
    assert status == 2
    assert cause in error


def test_refill_leaves_the_tokens_unknown_and_so_the_laws_that_need_them(tmp_path, capsys):
    refilled = {"loop": {"model": {"loop": {"unrolls": 2}}, "train": {"segments": 2, "refill": True}}}
    changes = {"arms": refilled, "search": {"trials_per_arm": 1}, "sweep": {"model.width": [8, 12, 16]}}
    status, _, error = command(capsys, "launch", "--space", law_space(tmp_path, **changes), "--dry-run")
    assert status == 2
    assert "train.refill leaves unknown" in error
    study = api.open_study(drive(law_space(tmp_path, **changes, fit=None), tmp_path).path)
    assert study.trials()["tokens"].is_null().all()
    with pytest.raises(api.BadInput, match="refill leaves unknown"):
        study.laws("size")
