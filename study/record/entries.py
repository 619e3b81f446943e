"""What the ledger holds. A new field needs a default, so that older studies still open."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from search_spaces.spec.former_defaults import Defaults
from search_spaces.spec.ladder import Contender, contenders
from search_spaces.spec.metrics import Metric
from search_spaces.spec.schema import Space
from study.training.interface import Assignment, Score
from tasks.measures import Measure

Origin = Literal["random", "tpe", "grid", "start", "winner", "fixed"]
Aim = Literal["span", "width"]
"""What a repeat is for: `span` to climb the ladder, or `width` to run at the full budget."""
Outcome = Literal["pending", "running", "completed", "pruned", "diverged", "failed", "interrupted"]


class Entry(BaseModel):
    """A record of the ledger. It keeps fields that it does not know."""

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")


class Version(Entry):
    """A space that the study had before an edit, with the time of that edit and its changes."""

    space: Space
    until: float
    changes: list[str]
    after_a_look: bool
    """Whether test scores existed at the time of the edit."""
    further_shares: list[float] = []


class Study(Entry):
    id: str
    """A random id. It stays when the study is moved, and a copy gets another."""
    name: str
    created: float
    space: Space
    written: list[str]
    """The paths in the space that were set, as opposed to defaults."""
    defaults: Defaults = Defaults()
    """The defaults that the study began with and that have changed since. New arms get them too, to be comparable."""
    home: str | None = None
    """The folder in which the study was last launched."""
    storage: str | None = None
    tracking_uri: str | None = None
    """MLflow's address, without credentials. None stands for the store beside the study's folder."""
    exhausted: list[str] = []
    """The searches that have no untried configuration left."""
    seeds_at_first_look: int | None = None
    """The number of an arm's confirm trials before it was raised, if test scores existed by then."""
    question_changed: bool = False
    """Whether the comparisons were changed after test scores existed."""
    confirm_searches: list[int] = []
    """The `confirm_plan` of the last launch."""
    further_shares: list[float] = []
    """The shares of the budget beyond the ladder that a repeat may climb to."""
    repeats: dict[Aim, dict[str, int]] = {}
    """By aim and family, the number of repeats, where it is above the initial number. See `schedule.py`."""
    shipped_digest: str | None = None
    """The hash of the shipped space's file that the study began with."""
    measures: dict[str, Measure] = {}
    """The measures that the tasks declare, so that a study can be read without running its tasks."""
    presentation: dict[str, list[str]] = {}
    """By the kind of task, the settings that change only how a problem is shown."""
    scored_once: list[str] = []
    """The families that draw nothing at random, so that one seed stands for all."""
    earlier: list[Version] = []
    precision: str = "auto"
    """What `train.precision: auto` stands for in all trials, once the first worker has come."""
    data_notes: list[str] = []
    """What a reader must know of the examples, such as that some occur in two splits."""

    @property
    def contenders(self) -> dict[str, Contender]:
        """Every arm at every budget, by name."""
        return contenders(self.space, self.further_shares)

    @property
    def versions(self) -> list[Space]:
        """Each space that the study has had, the oldest first."""
        return [*(version.space for version in self.earlier), self.space]

    @property
    def every_contender(self) -> dict[str, Contender]:
        """Every arm that the study has or had. A removed one has its last settings."""
        earlier = [contenders(version.space, version.further_shares) for version in self.earlier]
        return {name: contender for each in [*earlier, self.contenders] for name, contender in each.items()}

    @property
    def confirm_plan(self) -> list[int]:
        """For each confirm seed, the search that it belongs to, which is the same in every arm.

        Each search has at least one seed, and no seed ever moves to another search.
        """
        plan = list(self.confirm_searches)
        counts = [plan.count(search) for search in range(self.space.most_repeats)]
        while len(plan) < self.space.confirm.seeds or 0 in counts:
            plan.append(counts.index(min(counts)))
            counts[plan[-1]] += 1
        return plan

    def family(self, arm: str) -> str:
        return arm if arm in self.space.arms else self.every_contender[arm].family

    def metric(self, name: str) -> Metric:
        confirm = self.space.confirm
        return Metric.of(name, self.measures, confirm.mode if name == confirm.metric else None)

    @property
    def objective(self) -> Metric:
        """What the search ranks trials by."""
        return Metric.of(self.space.objective.metric, self.measures, self.space.objective.mode)

    @property
    def verdict_metric(self) -> Metric:
        return self.metric(self.space.confirm.metric)

    def guesses(self) -> list[str]:
        """Notices for the metrics whose direction nothing declares, and so is guessed."""
        by_key = {"objective.mode": self.objective, "confirm.mode": self.verdict_metric}
        return [metric.guess_notice(key) for key, metric in by_key.items() if not metric.declared]

    def assignment(self, trial: "Trial") -> Assignment:
        """What a worker needs to run a trial. For a trial that was set aside, it follows the space of that time."""
        family = self.family(trial.arm)
        until = len(self.versions) if trial.redone_in is None else trial.redone_in
        space = next(space for space in reversed(self.versions[:until]) if family in space.arms)
        backend = space.arms[family].train.get("backend", "")
        assignment = Assignment(
            trial.config, trial.seed, space.eval, space.asha, backend=backend, precision=self.precision
        )
        if trial.phase == "search":
            return replace(assignment, objective=space.objective.metric)
        probed = family in space.eval.probes
        return replace(assignment, borrowed_at=space.borrowed_at(family), probed=probed, compared=space.confirm.metric)


class Launch(Entry):
    """One run of the launch command on the study."""

    started: float
    command: str
    """A command line that repeats the launch, to be shown to a reader."""
    code: str
    space: str = ""
    """The name or path that was given as `--space`."""
    scale: str | None = None
    settings: list[str] = []
    """The text of each `--set`, without credentials."""
    ended: float | None = None
    state: Literal["running", "finished", "interrupted", "failed"] = "running"
    message: str = ""
    workers: int = 0
    first_step: float | None = None
    """The time at which a trial of this launch was first known to train."""


class StoredCheckpoint(Entry):
    step: int
    path: str
    """The file's path, relative to the study's folder or to its place in storage."""
    sha256: str
    borrowed_at: list[float] = []
    """The shares of the trial's budget at which other arms borrow this checkpoint."""
    for_recovery: bool = False
    """Whether it was written only because time had passed, or the launch was ending."""
    size: int | None = None


class Donor(Entry):
    """The weights that a trial borrows from another arm."""

    arm: str
    at: float
    trial: str
    checkpoint: StoredCheckpoint


class Hardware(Entry):
    device: str
    threads: int
    torch: str
    node: str = ""
    gpus: list[str] = []
    """The ids that Ray granted."""


class Trial(Entry):
    id: str
    arm: str
    phase: Literal["search", "confirm"]
    number: int
    """The proposal's number in its search, or the confirm seed's."""
    search: int = 0
    """The number of the search that the trial is part of, or confirms."""
    seed: int
    origin: Origin
    point: dict[str, int | float]
    config: dict[str, Any]
    config_id: str
    settings: dict[str, Any]
    parameters: int
    budget_flops: float
    created: float
    donors: list[Donor] = []

    outcome: Outcome = "pending"
    steps: int = 0
    flops: float = 0
    optimizer_flops: float = 0
    progress: float = 0
    seconds: float = 0
    objective: float | None = None
    validation_loss: float | None = None
    rungs: dict[int, float] = {}
    """The objective at each rung reached."""
    spared: bool = False
    """Whether ASHA would have stopped the trial at its last rung, and it ran on as a check."""
    scores: dict[str, Score] = {}
    hardest: int | None = None
    """The greatest difficulty that the trial or its donors trained on."""
    checkpoints: list[StoredCheckpoint] = []
    error: str = ""
    hardware: Hardware | None = None
    backend: str = ""
    precision: str = ""
    """The precision that the trial last trained with, as `backend` is its last back end."""
    code: str = ""
    ended: float | None = None
    superseded: bool = False
    """Whether the trial no longer counts, as `validity.py` decides."""
    redone_in: int | None = None
    """The version of the space in which the trial's arm was begun again. The trial is then superseded for good."""
    scored_on: list[dict[str, Any]] = []
    """The entries of `eval.test` that the trial was scored on."""
    unscored: list[str] = []
    """The metrics that the trial still lacks, since their slices were added or changed after it had ended."""
    scored_again: bool = False
    replaced_at: float | None = None
    """The time at which a score last replaced another of the same name."""
    late: bool = False
    """Whether this confirm seed was added after test scores had been seen."""
    revision: int = 0
    """A number that rises with each change that MLflow should see."""

    @property
    def finished(self) -> bool:
        return self.outcome in ("completed", "pruned", "diverged", "failed")

    @property
    def pays_for_its_optimizer(self) -> bool:
        """Whether `optimizer_flops` is a part of `flops`."""
        return bool(self.settings["train.charge_optimizer"])

    @property
    def cause(self) -> str:
        """The error without its traceback."""
        return self.error.partition("\n")[0]

    @property
    def kept(self) -> bool:
        """Whether the next launch leaves the trial as it is: it has finished, and has not failed."""
        return self.finished and self.outcome != "failed"
