"""What a stage does to the weights before it trains: borrows, rewinds, resets and freezes parts."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from search_spaces import files
from search_spaces.schema import Source, share
from search_spaces.trial import TrialConfig
from study.training.checkpoint import Checkpoint, build_model
from tasks.draws import key

Lender = Callable[[Source], bytes]
"""Gives the checkpoint that another arm has for this trial."""


class Surgeon:
    def __init__(self, model: nn.Module, config: TrialConfig, seed: int, lender: Lender | None) -> None:
        self.model, self.config, self.seed, self.lender = model, config, seed, lender
        self.kept: dict[str, Tensor] = {}
        """The weights that a later stage rewinds to, as STAGE.NAME."""
        self.donors: dict[str, list[int]] = {}
        """The steps and the FLOPs that went into each donor, up to the last point that was borrowed."""
        self.rewinds = [
            (number, part, config.budget.units(share(at)))
            for number, stage in enumerate(config.stages)
            for part, at in stage.rewind.items()
        ]

    def keep(self, before: int, spent: int) -> None:
        """Copies each part whose rewind point lies between these two amounts of the budget."""
        for number, part, at in self.rewinds:
            if before < at <= spent:
                weights = self.config.part(self.model.state_dict(), part)
                self.kept |= {f"{number}.{name}": weight.clone() for name, weight in weights.items()}

    def operate(self, number: int) -> bool:
        """Readies the model for a stage, and says whether the optimizer must start afresh."""
        if not self.config.stages:
            return False
        stage = self.config.stages[number]
        for part, source in stage.borrow.items():
            donor = Checkpoint.from_bytes(
                self.lender(source) if self.lender and source.arm else files.read(source.file or "")
            )
            self._load(donor.parts["model"], part)
            own = {source.arm or source.file or "": [donor.header.step, donor.header.flops]}
            for name, cost in (donor.header.donors | own).items():
                self.donors[name] = max(cost, self.donors.get(name, cost))
        for part in stage.rewind:
            self._load({name.removeprefix(f"{number}."): weight for name, weight in self.kept.items()}, part)
        for part in stage.reset:
            self._load(build_model(self.config, key(self.seed, "reset", number)).state_dict(), part)
        return self.freeze(number) or bool(stage.borrow or stage.rewind or stage.reset)

    def freeze(self, number: int) -> bool:
        """Lets just those parameters train that the stage does not freeze, and says whether that is a change."""
        parameters = dict(self.model.named_parameters())
        before = [parameter.requires_grad for parameter in parameters.values()]
        frozen = self.config.frozen(number)
        for part in self.config.model.parts():
            for parameter in self.config.part(parameters, part).values():
                parameter.requires_grad_(part not in frozen)
        return before != [parameter.requires_grad for parameter in parameters.values()]

    def _load(self, weights: Mapping[str, Tensor], part: str) -> None:
        for name, own in self.config.part(self.model.state_dict(), part).items():
            own.copy_(weights[name])
