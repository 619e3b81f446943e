"""A launch from start to end: opens the study, runs its trials, and writes its report."""

import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Protocol

from search_spaces.load.writer import to_yaml
from search_spaces.spec import plugins
from search_spaces.validate.space import ValidSpace
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.analysis.widths import next_repeat
from study.cluster.executor import Executor
from study.cluster.request import Request, check_cluster_answers, symmetric_run
from study.cluster.stop import Stop
from study.record.entries import Launch, Study, Trial
from study.record.errors import StudyFailed, summarize
from study.record.folder import Folder
from study.record.hold import Hold
from study.record.ledger import Ledger
from study.record.storage import SPACE, write_whole
from study.report.export import export
from study.report.wording import summary_of
from study.search.planner import Planner
from study.session import disk_space, preflight
from study.session.growth import Plan
from study.session.opening import plan_launch, read_for_launch, shipped_digest
from study.session.options import Options
from study.tracking.background import BackgroundMirror
from study.tracking.outputs import RESULT_FILES, outputs_are_current
from study.tracking.store import Store
from tasks.errors import BadInput
from tasks.reading.files import Files

_MIRROR_SECONDS_AFTER_SIGNAL = 30
_TAKEN_OVER = "Another launch has taken this study over, so this one ends."


class Progress(Protocol):
    """A display of a launch's progress."""

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        """Starts the display. `trials` is a live view, which changes as the study runs."""

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        """Shows the current state. `notices` hold only for now, and `last` says that training has ended."""

    def say_once(self, notice: str) -> None:
        """Shows a notice that holds for the whole launch, unless it has been shown before."""

    def end(self) -> None:
        """Closes the display."""


@dataclass(frozen=True)
class Ending:
    """How a launch ended."""

    folder: Folder
    launch: Launch
    warnings: list[str]
    signal: int | None
    """The signal that interrupted the launch, if one did."""


def launch(options: Options, progress: Progress, executor: Executor) -> Ending:
    """Starts a study or continues it. Bad input raises BadInput before any trial starts."""
    stop = Stop(options.time_limit, symmetric_run())
    record = options.new_launch()
    valid, folder, notices = read_for_launch(options)
    storage = options.check(folder)
    disk_space.check_room_for_the_files(valid, folder)
    check_cluster_answers(options.request)
    if not storage and not folder.ledger_path.exists():
        plan_launch(valid, folder, redo=options.redo)  # a study that is refused leaves no folder
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot create {folder.path}: {error.strerror}. Choose another --out.") from None

    with ExitStack() as stack:
        held = stack.enter_context(Hold(folder, storage))
        if held.restored:  # the study may be of an earlier version of its space
            write_whole(folder.path / SPACE, to_yaml(folder.snapshot(running=False).study.space).encode())
            valid, folder, notices = read_for_launch(options)
        ledger, plan = open_study(folder, valid, shipped_digest(options), options.redo)
        stack.callback(ledger.close)
        study = plan.study
        store = Store.choose(folder.path.parent, options.tracking_uri, study.tracking_uri)
        study.tracking_uri = store.remembered
        held.move_in(study)
        adopt(plan, valid, folder, ledger)

        planner = Planner(ledger, folder.places(study), next_repeat)
        ledger.put_launch(record)
        held.start_copying(is_urgent=lambda: bool(stop.signals))
        progress.begin(folder, planner.study, planner.trials.values())
        stack.callback(progress.end)
        for notice in [
            *held.notices,
            *notices,
            *preflight.notices(plan, valid),
            *disk_space.notices(plan, valid, folder, store),
        ]:
            progress.say_once(notice)
        run = _Run(folder, planner, record, held, store, stop, progress, stack)
        run.train(executor, options.request, valid)
        return run.finish()


def open_study(
    folder: Folder, valid: ValidSpace, digest: str | None = None, redo: tuple[str, ...] = ()
) -> tuple[Ledger, Plan]:
    """Opens or creates the ledger, and plans the launch. The caller holds the study's lock.

    `digest` is the hash of a shipped space's file, and `redo` names the arms to train again.
    """
    plan = plan_launch(valid, folder, digest, redo)
    path = folder.ledger_path
    ledger = Ledger(path) if path.exists() else Ledger.create(path, plan.study)
    return ledger, plan


def adopt(plan: Plan, valid: ValidSpace, folder: Folder, ledger: Ledger) -> None:
    """Writes the plan to the ledger. The space's files are copied first, so the ledger never names a missing one."""
    _trust_the_plugins(plan, valid.files.including(Files(*folder.places(plan.study))))
    for place in folder.places(plan.study):
        valid.files.keep_in(place)
    ledger.put_study(plan.study, *plan.changed)
    for place in folder.places(plan.study):
        place.write(SPACE, to_yaml(plan.study.space).encode())


def _trust_the_plugins(plan: Plan, files: Files) -> None:
    """Records that the user trusts the space's plug-ins: launching with one lets later commands run it too."""
    for plugin in plugins.used_in(plan.study.space):
        plugins.kinds(plugin, files)
    try:
        plugins.trust_all([plan.study.space], files)
    except OSError as error:
        plan.notices.append(f"Later commands cannot know that you trust the plug-in: {summarize(error)}")


@dataclass
class _Run:
    """The part of a launch that follows its checks: training, and then the report."""

    folder: Folder
    planner: Planner
    record: Launch
    held: Hold
    store: Store
    stop: Stop
    progress: Progress
    stack: ExitStack
    mirror: BackgroundMirror | None = None
    had_work: bool = False

    def train(self, executor: Executor, request: Request, valid: ValidSpace) -> None:
        """Runs the trials, and notes in the launch's record whether it finished, was interrupted or failed."""
        record = self.record
        try:
            self.had_work = self.planner.has_work()
            finished = not self.had_work or executor(self.planner, request, valid, self.stop, self._tick)
            record.state = "finished" if finished else "interrupted"
        except StudyFailed as error:
            self._fail(str(error))
        record.ended = time.time()
        empty = self.planner.arms_without_a_result()
        if record.state == "finished" and empty:
            self._fail(f"No trial completed in the arm {', '.join(empty)}.")

    def _fail(self, message: str) -> None:
        """Marks the launch as failed. If it has failed before, the first message is kept."""
        self.record.state = "failed"
        self.record.message = self.record.message or message

    def _tick(self, workers: int, notices: list[str]) -> None:
        """Records the number of workers and updates the display. The executor calls this about once a second."""
        if self.held.lost:
            raise StudyFailed(_TAKEN_OVER)
        if workers != self.record.workers or (self.planner.first_step and not self.record.first_step):
            self.record.workers = workers
            self.record.first_step = self.planner.first_step
            self.planner.ledger.put_launch(self.record)
        if self.planner.first_step:  # loading MLflow takes seconds, so it waits until the workers have started
            self._start_mirror()
        self._pass_on_notices()
        stopping = ["Stopping once the running trials have written a checkpoint."] if self.stop.requested else []
        self.progress.update(workers, [*self._warnings(), *notices, *stopping])

    def _start_mirror(self) -> BackgroundMirror:
        if self.mirror is None:
            self.mirror = BackgroundMirror(self.folder, self.store, self._headline)
            self.stack.callback(self.mirror.stop)
        return self.mirror

    def _headline(self) -> list[str]:
        return summary_of(Findings(Results(self.folder, running=True)).headline)

    def _pass_on_notices(self) -> None:
        for notice in sorted(self.planner.notices):
            self.progress.say_once(notice)

    def _warnings(self) -> list[str]:
        """A warning for each copy of the study that is behind the ledger: MLflow's, and the one in storage."""
        warnings = []
        if self.mirror and self.mirror.problem:
            warnings.append(f"MLflow at {self.store.public} is behind; 'study sync' catches up. {self.mirror.problem}")
        if self.held.backup and self.held.backup.problem:
            warnings.append(f"The ledger's copy in storage is behind. {self.held.backup.problem}")
        return warnings

    def finish(self) -> Ending:
        """Writes the report and brings MLflow up to date. It goes on after errors, as the disk may be full."""
        record = self.record
        stop = self.stop
        self._pass_on_notices()
        if self.held.lost:  # the ledger, the files and MLflow are the other launch's now
            self._fail(_TAKEN_OVER)
            return Ending(self.folder, record, [], None)
        with stop.listening():
            with suppress(StudyFailed):
                self.planner.interrupt_live()
                self.planner.ledger.put_launch(record)
            self.held.copy_now()  # before the report, as a job that is stopped may be killed within seconds
            self.progress.update(record.workers, ["Writing the report, and bringing MLflow up to date."], last=True)
            self._publish()
        signal = stop.signals[0] if stop.signals and record.state == "interrupted" else None
        return Ending(self.folder, record, self._warnings(), signal)

    def _publish(self) -> None:
        """Brings the result files and MLflow up to date, unless an earlier launch has left them so."""

        def give_up() -> bool:
            return bool(self.stop.signals) and self.stop.overdue(_MIRROR_SECONDS_AFTER_SIGNAL)

        is_current = not self.had_work and outputs_are_current(
            self.folder, self.planner.ledger, self.store, self.record.state
        )
        mirrored = not is_current and self._start_mirror().catch_up(give_up)
        findings = None if is_current else Findings(Results(self.folder, running=False))
        try:
            if findings:
                export(findings)
            for place in self.planner.places[1:]:
                place.check_is_there()
                for name in RESULT_FILES:
                    place.write(name, (self.folder.path / name).read_bytes())
        except OSError as error:
            self._fail(f"Cannot write the results: {summarize(error)}")
        if findings and mirrored:
            self._start_mirror().catch_up(give_up, self.record.state, summary_of(findings.all))
