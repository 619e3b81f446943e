"""What a stage does to the weights before it trains: it borrows, rewinds, resets and freezes parts."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from search_spaces.spec.model_kinds import whole_weights
from search_spaces.spec.schema import Source, Stage, share
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import Checkpoint, TrialState, build_model
from tasks.draws import key
from tasks.reading.files import Files

ReadDonor = Callable[[Source], bytes]
"""A function that returns the bytes of the checkpoint that this trial borrows from another arm."""


class Stages:
    """Applies each stage's changes to a network's weights, and holds the snapshots that later stages rewind to."""

    def __init__(
        self, model: nn.Module, config: TrialConfig, state: TrialState, files: Files, read_donor: ReadDonor | None
    ) -> None:
        self.model = model
        self.config = config
        self.state = state
        self.files = files
        self.read_donor = read_donor
        self._trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.snapshots: dict[str, Tensor] = {}
        """The weights that a later stage rewinds to. A key is the stage's number, a dot and the weight's name."""

    def advance_to(self, number: int) -> bool:
        """Begins each stage up to `number`. Returns whether the optimizer must start afresh."""
        changed = False
        while self.state.stage < number:
            changed |= self.begin(self.state.stage + 1)
        return changed

    def begin(self, number: int) -> bool:
        """Applies a stage's changes. Returns whether any weights were replaced, frozen or unfrozen."""
        self.state.stage = number
        self.state.stage_start = self.state.step
        stage = self.config.stages[number] if self.config.stages else Stage()
        for part, source in stage.borrow.items():
            self._borrow(part, source)
        for part in stage.rewind:
            self._load(part, {name.removeprefix(f"{number}."): weight for name, weight in self.snapshots.items()})
        for part in stage.reset:
            self._load(part, build_model(self.config, key(self.state.seed, "reset", number)).state_dict())
        return self.freeze(number) or bool(stage.borrow or stage.rewind or stage.reset)

    def freeze(self, number: int) -> bool:
        """Freezes the parts that a stage freezes, and unfreezes the rest. Returns whether anything changed."""
        if not self.config.stages:
            return False
        parameters = dict(self.model.named_parameters())
        before = [parameter.requires_grad for parameter in parameters.values()]
        frozen = self.config.frozen(number)
        for part in self.config.model.parts():
            for name, parameter in self.config.part(parameters, part).items():
                parameter.requires_grad_(part not in frozen and name in self._trainable)
        return before != [parameter.requires_grad for parameter in parameters.values()]

    def take_snapshots(self, spent: int) -> None:
        """Copies the weights of each part whose rewind point has been reached, unless they were copied before."""
        for number, stage in enumerate(self.config.stages):
            for part, at in stage.rewind.items():
                if self.config.budget.units(share(at)) > spent:
                    continue
                for name, weight in self.config.part(self.model.state_dict(), part).items():
                    self.snapshots.setdefault(f"{number}.{name}", weight.clone())

    def _borrow(self, part: str, source: Source) -> None:
        """Loads a part's weights from a donor, and records what the donor's training cost."""
        data = self.read_donor(source) if self.read_donor and source.arm else self.files.read(source.file or "")
        donor = Checkpoint.from_bytes(data)
        config = self.config
        weights = whole_weights(
            donor.state.config.get("model", {}), donor.parts["model"], config.model, config.layout, self.files
        )
        self._load(part, weights)
        self.state.hardest = max(self.state.hardest, donor.state.hardest)
        costs = donor.state.donors | {source.arm or source.file or "": [donor.state.step, donor.state.flops]}
        for name, cost in costs.items():
            self.state.donors[name] = max(cost, self.state.donors.get(name, cost))

    def _load(self, part: str, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in self.config.part(self.model.state_dict(), part).items():
            tensor.copy_(weights[name])
