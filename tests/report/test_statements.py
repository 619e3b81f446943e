"""In made-up studies, every number that is stated equals the one in the tables, wherever it is stated."""

import html
import math
import random
import re
from decimal import Decimal
from statistics import geometric_mean

import polars as pl
import pytest
from support import command, command_json, drive, write_space

from study.analysis.statistics import units_needed
from study.cluster.attempt import Update
from study.tracking.store import Store, find_experiment
from study.training.interface import Score

STEPS = 16
EXAMPLES = 5000
FAMILIES = ["ant", "bee", "cat"]


def made_up(seed, home):
    """Training is real, and the test scores are planted. They rise with the budget, from a cost of each family."""
    draw = random.Random(seed)
    measure = ["accuracy", "loss"][seed % 2]
    shape = ["one budget", "ladder", "climb"][seed % 3]
    families = FAMILIES[: draw.choice([2, 2, 3] if shape != "one budget" else [1, 2, 3])]
    is_searched = shape == "climb" or draw.random() < 0.4
    runs = draw.choice([2, 4, 5])
    costs = {family: draw.choice([0.01, 0.35, 0.45, 0.7, 0.9, 40]) for family in families}
    noise = draw.choice([0.003, 0.03])

    def as_measured(accuracy):
        return accuracy if measure == "accuracy" else round(3 - 2 * accuracy, 9)

    confirm = {"seeds": runs, "baseline": "ant", "metric": f"test/{measure}"}
    search = {"trials_per_arm": 2, "repeats": draw.choice([1, runs]) if is_searched else 1}
    if shape != "one budget":
        confirm["target"] = as_measured(0.6)
    if shape == "climb":
        confirm["span"] = 1.5
        search |= {"repeats": runs, "max_repeats": runs + 1}
    space = write_space(
        home,
        budget={"steps": STEPS},
        ladder=[] if shape == "one budget" else [0.25, 0.5],
        task={"kind": "pointer", "states": 4, "max_hops": 1},
        eval={"examples": 4, "times": 1},
        model={"width": 4, "heads": 1},
        train={"batch_size": 2, "lr": {"choice": [0.001, 0.01, 0.1]} if is_searched else 0.01},
        arms={family: {} for family in families},
        asha=False,
        search=search,
        confirm=confirm,
    )
    failing = f"{families[-1]}-c1" if seed % 7 == 3 else None
    shortcut = draw.choice([0.2, 0.2, 0.65])

    def plant(job, update):
        if job.trial == failing:
            return Update(error="MemoryError")
        if update.result and update.result.scores:
            doublings = math.log2(update.result.step / STEPS / costs[job.trial[:3]])
            accuracy = min(0.99, max(0.2, 0.6 + 0.07 * doublings + draw.gauss(0, noise)))
            score = Score(as_measured(accuracy), EXAMPLES, 0.4, as_measured(shortcut), "guess")
            update.result.scores[f"test/{measure}"] = score
            update.result.metrics[f"test/{measure}"] = score.value
        return update

    return drive(space, home, tamper=plant, kill_after=draw.randrange(3, 30) if seed % 5 == 4 else None)


def numbers_in(text):
    """As they are written, without those in the names of trials."""
    text = re.sub(r"\b(ant|bee|cat)-\S+|95%", "", text).replace("p < 0.001", "p = 0.000")
    return [found.replace(",", "") for found in re.findall(r"[-+]?\d(?:,?\d)*(?:\.\d+)?(?:e[-+]?\d+)?", text)]


def rounds_to(value, written):
    last_digit = 10.0 ** Decimal(written).as_tuple().exponent
    return abs(value - float(written)) <= (0.001 if written == "0.000" else 0.5001 * last_digit)


def ends(values):
    return list(dict.fromkeys([min(values), max(values)]))


class Tables:
    """What the study's files give for each kind of statement, in the order in which it is said."""

    def __init__(self, folder):
        self.confirm = folder.snapshot().study.space.confirm
        self.trials = pl.read_parquet(folder.path / "trials.parquet")
        self.behind = self.trials.filter("behind_the_answer")
        self.summary = pl.read_csv(folder.path / "summary.csv", schema_overrides={"budget_share": pl.Float64})
        self.summary = self.summary.filter(metric=self.confirm.metric)
        self.verdicts = pl.read_csv(folder.path / "verdicts.csv")
        self.scaling = pl.read_csv(folder.path / "scaling.csv")
        scores = pl.read_parquet(folder.path / "metrics.parquet").filter(metric=self.confirm.metric)
        self.scores = self.trials.join(scores.select("trial", "value"), on="trial")

    def score(self, family):
        row = self.summary.filter(arm=family).row(0, named=True)
        return [row[key] for key in ("mean", "low", "high") if row[key] is not None], row["seeds"]

    def budgets(self, *families):
        return ends(self.behind.filter(pl.col("family").is_in(families))["steps"])

    def outside(self, family, side):
        """The FLOPs at which each repeat is counted that lies outside the ladder on that side."""
        sign = 1 if "accuracy" in self.confirm.metric else -1
        own = self.scores.filter(family=family).with_columns(
            reached=sign * (pl.col("value") - self.confirm.target) >= 0
        )
        repeats = own.sort("flops").partition_by("seed")
        if side == "above":
            return [each["flops"][-1] for each in repeats if not each["reached"].any()]
        return [each["flops"][0] for each in repeats if each["reached"][0]]

    def expected(self, kind, family, reference, statement):
        target = self.confirm.target
        pair = self.scaling.filter(family=family, reference=reference) if reference and len(self.scaling) else None
        match kind:
            case "cheaper" | "dearer" | "cost_unclear":
                assert pair["finding"].item() == {"cheaper": "better", "dearer": "worse"}.get(kind, "unclear")
                return [target, *pair.select("multiplier", "low", "high", "p").row(0)]
            case "never_reached" | "reached_at_once":
                assert pair.select("multiplier", "low", "high").row(0) == (None, None, None)
                return [target, *self.budgets(family, reference)]
            case "better" | "worse" | "unclear":
                steps = int(numbers_in(statement)[0])
                arm = self.trials.filter(family=family, steps=steps)["arm"][0]
                row = self.verdicts.filter(arm=arm)
                assert row["finding"].item() == kind
                return [steps, *row.select("difference", "low", "high", "p").row(0)]
            case "no_verdict":
                assert self.verdicts.filter(arm=family)["finding"].item() == "none"
                return [STEPS]
            case "score" | "leader":
                score, seeds = self.score(family)
                best = max if "accuracy" in self.confirm.metric else min
                assert score[0] == best(self.summary.filter(budget_share=1)["mean"])
                return [STEPS, *score, seeds]
            case "from_seeds" | "from_searches":
                unit = "seed" if kind == "from_seeds" else "search"
                return ends(self.behind.group_by("family").agg(pl.col(unit).n_unique())[unit])
            case "shortcut_reaches":
                return [self.summary["shortcut"][0], target]
            case "not_learned":
                mean = self.scores.filter("behind_the_answer", family=family)["value"].mean()
                interval = list(map(float, numbers_in(statement)))[-3:-1] if "[" in statement else []
                assert not interval or interval[0] <= mean <= interval[1]
                return [*self.budgets(family), mean, *interval, self.summary["shortcut"][0]]
            case "above_the_ladder" | "below_the_ladder":
                outside = self.outside(family, kind[:5])
                repeats = self.scaling.filter(family=family)["repeats"][0]
                return [repeats, len(outside), target, geometric_mean(outside)]
            case "unsettled":
                return [(pair["high"] / pair["low"]).item(), self.confirm.span]
            case "at_range_edge":
                winners = self.behind.filter(family=family).unique(["arm", "search"])["train.lr"]
                at_the_end = (winners == (0.1 if "highest" in statement else 0.001)).sum()
                return [*self.budgets(family), at_the_end, len(winners)]
            case "few_learned":
                own = self.scores.filter("behind_the_answer", family=family)
                learners = int(numbers_in(statement)[-2])
                sign = 1 if "accuracy" in self.confirm.metric else -1
                leads = sign * (own["value"] - self.summary["shortcut"][0])
                assert (leads > 0.04).sum() <= learners <= (leads > 0).sum()
                return [*self.budgets(family), learners, len(own)]
            case "split_seeds" | "still_rising":
                return [STEPS]
            case "too_few_runs":
                return [self.confirm.seeds]
            case "interrupted":
                return [self.trials["outcome"].is_in(["completed", "failed"]).sum(), int(numbers_in(statement)[1])]
            case "leading_trial":
                searched = self.trials.filter(phase="search", budget_share=1, outcome="completed")
                assert searched.sort("objective")["trial"][0] in statement
                return [STEPS, searched["objective"].min()]
            case "fewer_seeds":
                return [
                    self.summary.filter(arm=self.trials.filter(outcome="failed")["arm"][0])["seeds"].item(),
                    self.confirm.seeds,
                ]
        return []


def as_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def assert_captions_hold(text, tables):
    def basis_after(heading):
        found = re.search(rf"{heading} From (.*?) runs? of .*? at (.*?) steps?(?:, on (\S+) test examples)?\.", text)
        return [[int(number) for number in numbers_in(part or "")] for part in found.groups()]

    full = tables.summary.filter(budget_share=1)
    if len(full):
        assert basis_after("The scores") == [ends(full["seeds"]), [STEPS], [EXAMPLES]]
        for mean, low, high in full.drop_nulls("low").select("mean", "low", "high").rows():
            assert f"{mean:.3f} [{low:.3f}, {high:.3f}]" in text
    if len(tables.behind):
        counts = tables.behind["family"].value_counts()["count"]
        assert basis_after("the runs behind the answer") == [ends(counts), ends(tables.behind["steps"]), []]


def description_in_mlflow(folder):
    client = Store.choose(folder.path.parent, None).client()
    snapshot = folder.snapshot()
    experiment = client.get_experiment(find_experiment(client, snapshot.study, snapshot.launches))
    return html.unescape(experiment.tags["mlflow.note.content"])


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))])
def test_every_number_is_the_tables_and_the_page_the_terminal_and_mlflow_agree(seed, tmp_path, capsys):
    folder = made_up(seed, tmp_path)
    terminal = command(capsys, "report", folder.path)[1]
    page = as_text((folder.path / "report.html").read_text(encoding="utf-8"))
    findings = pl.read_csv(folder.path / "findings.csv", infer_schema=False)
    tables = Tables(folder)
    assert "answer" in findings["part"]
    for part, kind, family, reference, statement in findings.rows():
        stated = numbers_in(statement)
        expected = tables.expected(kind, family, reference, statement)
        assert len(stated) == len(expected), statement
        assert all(map(rounds_to, expected, stated)), (statement, expected)
        assert statement in page
        assert statement in terminal or part == "note"
    assert_captions_hold(page, tables)
    if "too_few_runs" in findings["kind"]:
        assert f"That takes {units_needed(len(tables.trials['family'].unique()) - 1, 1)}" in page

    if seed % 4 == 0 or seed % 5 == 4:
        command_json(capsys, "sync", folder.path)
        description = description_in_mlflow(folder)
        assert description.startswith(findings["statement"][0])
        for statement in findings.filter(~pl.col("part").is_in(["further", "note"]))["statement"]:
            assert statement in description


@pytest.mark.slow
def test_a_sync_renews_the_answer_in_mlflow_and_keeps_what_a_user_wrote_there(tmp_path, capsys):
    space = write_space(tmp_path)
    folder = drive(space, tmp_path, kill_after=3)
    command_json(capsys, "sync", folder.path)
    assert description_in_mlflow(folder).startswith("The study is unfinished")
    client = Store.choose(tmp_path, None).client()
    experiment = client.get_experiment_by_name("tiny")
    edited = f"{experiment.tags['mlflow.note.content']}\n\nFor the paper's second figure."
    client.set_experiment_tag(experiment.experiment_id, "mlflow.note.content", edited)

    drive(space, tmp_path)
    command_json(capsys, "sync", folder.path)
    description = description_in_mlflow(folder)
    assert "unfinished" not in description
    assert description.endswith("\n\nFor the paper's second figure.")
    winners = client.search_runs([experiment.experiment_id], "tags.winner = 'true'")
    assert sorted(run.data.tags["arm"] for run in winners) == ["fixed", "looped"]
