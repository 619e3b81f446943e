"""A study's standing while it runs: a live table in a terminal or a notebook, and plain lines anywhere else."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from study.analysis.formats import duration, number, plural
from study.cli.terminal import console, table
from study.record.entries import Study, Trial
from study.record.folder import Folder
from study.record.standings import Standing, overhead_seconds, seconds_left, share_done, standings

_LINE_SECONDS = 15  # between two lines of progress, where there is no live table
_NOTICE_PREFIX = 40  # Notices are told apart by this many characters, as the end of one can differ each time.
_MAY_GROW = "Repeats are added until the intervals are as narrow as asked, so the trials and the time left can grow."


def interval_widths(study: Study, trials: Collection[Trial]) -> list[dict[str, Any]]:
    """For each comparison, how wide its interval is `now`, and what `confirm.span` or `confirm.width` asks."""
    if not study.space.confirm.settles:
        return []
    from study.analysis.widths import as_asked, asked_of, widths  # scipy is slow to import

    return [
        {**width.pair._asdict(), "aim": aim, "now": as_asked(aim, width.now), "asked": as_asked(aim, asked)}
        for aim, asked in asked_of(study).items()
        for width in widths(study, trials, aim)
    ]


def _interval_widths_text(study: Study, trials: Collection[Trial]) -> str:
    """The intervals' widths as the end of the progress line."""
    by_aim = defaultdict(list)
    for row in interval_widths(study, trials):
        name = row["arm"] if study.space.confirm.baseline else f"{row['arm']} against {row['reference']}"
        by_aim[f"{row['aim']} (asked: {row['asked']:g})"].append(f"{name} {row['now']:.3g}")
    return "".join(f"; {aim}: {', '.join(texts)}" for aim, texts in by_aim.items())


def time_left(study: Study, rows: list[Standing], trials: Collection[Trial], workers: int) -> float | None:
    """The estimated seconds until the study ends, or None if that cannot be told yet.

    For a study that decides itself when to stop, this includes a forecast of the trials that are not planned yet.
    """
    left = seconds_left(rows, workers) if workers else None
    if left is None or not study.space.confirm.settles:
        return left
    from study.analysis.forecast import Forecast  # scipy is slow to import

    overhead = overhead_seconds(trials)
    return left + Forecast(study, trials, lambda trial: trial.seconds + overhead).unplanned() / workers


def progress_line(study: Study, rows: list[Standing], trials: Collection[Trial], workers: int) -> str:
    """One line: the work done, the compute spent, the time left if there are workers, and the intervals' widths."""
    settles = study.space.confirm.settles
    planned = sum(row.planned for row in rows)
    ended = sum(trial.finished for row in rows for trial in row.search + row.confirm)
    line = f"{ended} of {planned} trials ended, {share_done(rows):.0%} of the work done"
    if settles:
        line = f"{ended} trials ended, of {planned} planned so far"
    if spent := sum(trial.flops for trial in trials):
        line += f", {spent:.2e} FLOPs spent"
    left = time_left(study, rows, trials, workers)
    if left:
        line += f", about {duration(left)} left on {plural(workers, 'worker')}"
    return line + _interval_widths_text(study, trials)


def standings_table(study: Study, rows: list[Standing]) -> Table:
    """A table with a row for each arm: its trials so far, and its best scores."""
    objective = study.space.objective.metric
    metric = study.space.confirm.metric
    result = table("arm", "search", "stopped", "running", f"best {objective}", "confirm", metric, "trouble")
    for row in rows:
        if not row.planned:
            continue
        result.add_row(
            row.arm,
            f"{sum(trial.finished for trial in row.search)}/{row.search_planned}" if row.search_planned else "-",
            str(row.count("pruned")),
            str(row.count("running")),
            number(row.best_search_trial.objective if row.best_search_trial else None),
            f"{sum(trial.finished for trial in row.confirm)}/{row.confirm_planned}",
            number(row.mean(metric)),
            ", ".join(f"{row.count(outcome)} {outcome}" for outcome in ("diverged", "failed") if row.count(outcome)),
        )
    return result


def overview(study: Study, trials: Collection[Trial], workers: int, notices: Sequence[str] = ()) -> Padding:
    """The table of standings, with the progress line and the notices below it, for a terminal or a notebook."""
    rows = standings(study, trials)
    lines = [progress_line(study, rows, trials, workers), *notices]
    return Padding(Group(standings_table(study, rows), "", *map(Text, lines)), 0, expand=False)


def progress_display() -> "Progress | NotebookProgress":
    """The display that suits where this process runs."""
    return NotebookProgress() if Console().is_jupyter else Progress()


class NotebookProgress:
    """Shows progress as one output of a notebook's cell, which is replaced at each update."""

    def __init__(self) -> None:
        self._lasting_notices: dict[str, None] = {}

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        from IPython.display import DisplayHandle  # installed wherever a notebook runs

        self._study = study
        self._trials = trials
        self._output = DisplayHandle()
        self._output.display(overview(study, trials, 0, ["Starting."]))

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        self._output.update(overview(self._study, self._trials, workers, [*self._lasting_notices, *notices]))

    def say_once(self, notice: str) -> None:
        self._lasting_notices[notice] = None

    def end(self) -> None:
        if hasattr(self, "_output"):
            self.update(0, [])


class Progress:
    """Shows progress on standard error, which leaves standard output to the results."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        # Rich exits on a broken pipe, but a study must go on when nobody reads its progress any more.
        self._console.on_broken_pipe = lambda: setattr(self._console, "quiet", True)  # type: ignore[method-assign]
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._last_notices: set[str] = set()
        self._said_once: set[str] = set()
        self._last_line_time = time.monotonic()

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        self._study = study
        self._trials = trials
        verb = "Continuing" if trials else "Starting"
        self._console.print(f"{verb} {study.name} in {folder.path}", soft_wrap=True)
        if study.space.confirm.settles:
            self._console.print(_MAY_GROW, soft_wrap=True)
        if self._console.is_terminal:
            self._live.start()
            self.update(0, ["Starting Ray."])

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        if self._live.is_started:
            self._live.update(overview(self._study, self._trials, workers, notices), refresh=True)
            return
        if last or time.monotonic() - self._last_line_time > _LINE_SECONDS:
            self._print_line(workers)
        for notice in notices:
            if notice[:_NOTICE_PREFIX] not in self._last_notices:
                self._console.print(notice, soft_wrap=True)
        self._last_notices = {notice[:_NOTICE_PREFIX] for notice in notices}

    def _print_line(self, workers: int) -> None:
        self._last_line_time = time.monotonic()
        rows = standings(self._study, self._trials)
        line = progress_line(self._study, rows, self._trials, workers)
        space = self._study.space
        at_full_budget = [row for row in rows if row.arm in space.arms]
        scores = [f"{row.arm} {number(row.mean(space.confirm.metric))}" for row in at_full_budget if row.scored]
        best = [
            f"{row.arm} {number(row.best_search_trial.objective)}" for row in at_full_budget if row.best_search_trial
        ]
        if scores and not space.confirm.settles:
            line += f"; {space.confirm.metric} so far: {', '.join(scores)}"
        elif best and not scores:
            line += f"; best {space.objective.metric}: {', '.join(best)}"
        self._console.print(line, soft_wrap=True)

    def say_once(self, notice: str) -> None:
        if notice not in self._said_once:
            self._said_once.add(notice)
            self._console.print(notice, soft_wrap=True)

    def end(self) -> None:
        if self._live.is_started:
            self._live.stop()
