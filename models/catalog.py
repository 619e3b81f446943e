"""The configs of the two built-in models. Each ties its settings to its network and to its cost formulas."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field
from torch import nn

from models.base import ModelConfig, Sizes
from models.block import Block
from models.counts import EncoderOutput, count_parameters, count_training_flops
from models.encoder_decoder import EncoderDecoder, LoopedEncoder, side_run
from models.layers import Attention
from models.loop import Run
from models.settings import BlockSettings, SideSettings, TransformerSettings
from models.transformer import Transformer

_TRANSFORMER_PARTS = {
    "embeddings": ("tokens", "values", "positions", "embedding_norm", "projection"),
    "stem": ("stem",),
    "looped": ("looped", "unrolls", "unroll_norm", "injection", "update_gate"),
    "coda": ("coda",),
    "head": ("head_norm", "head"),
}

_ONE_LOOP = "train.segments repeats one loop, so its unrolls can have neither blocks nor embeddings of their own"


class _BuiltInConfig(BlockSettings, ModelConfig):
    meaning = frozenset({"heads", "norm", "activation", "normalizer", "positions"})
    sets_the_gate_bias = True

    def has_formula(self, count: Literal["parameters", "flops"]) -> bool:
        """Whether a formula for this count is valid for the network that the config builds.

        The built-in formulas do not hold for a user's subclass that builds something else. Its FLOPs are then counted
        in the built network, and so are its parameters unless it overrides `parameters`.
        """
        config_class = type(self)
        has_built_in_build = config_class.build in (TransformerConfig.build, EncoderDecoderConfig.build)
        classes = (getattr(self, "network_class", Transformer), getattr(self, "block_class", Block))
        has_built_in_classes = classes == (Transformer, Block) and Block.attention_class is Attention
        if has_built_in_build and has_built_in_classes:
            return True
        overrides_parameters = config_class.parameters.__module__ != __name__
        return count == "parameters" and overrides_parameters

    def tied_to_length(self, sizes: Sizes) -> str:
        learned = sizes.ordered and self.positions in ("learned", "grid")
        return "its positions are learned. Set model.positions to rotary, alibi or none" if learned else ""

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.mlp_width:
            idle["mlp_ratio"] = "mlp_width gives the MLP's size"
        if self.most_unrolls(sizes) == 1:
            idle["tied"] = "the model has one unroll"
        if not sizes.ordered:
            idle["positions"] = "the order of this task's tokens means nothing"
        return idle


class TransformerConfig(TransformerSettings, _BuiltInConfig):
    kind: Literal["transformer"] = "transformer"

    meaning = _BuiltInConfig.meaning | {"update"}
    network_class: ClassVar[type[Transformer]] = Transformer
    block_class: ClassVar[type[Block]] = Block

    def build(self, sizes: Sizes) -> nn.Module:
        unrolls = self.most_unrolls(sizes)
        return self.network_class(self, sizes, unrolls, gate_bias=self.loop.first_gate_bias, block=self.block_class)

    def parts(self) -> dict[str, tuple[str, ...]]:
        absent = [part for part in ("stem", "coda") if not getattr(self, part)]
        return {part: modules for part, modules in _TRANSFORMER_PARTS.items() if part not in absent}

    def is_in(self, tensor: str, parts: Collection[str]) -> bool:
        """Whether a tensor belongs to one of these parts. A tensor that a network subclass adds counts as `looped`."""
        is_added = self.network_class is not Transformer and not super().is_in(tensor, self.parts())
        return "looped" in parts if is_added else super().is_in(tensor, parts)

    def parameters(self, sizes: Sizes) -> int:
        return count_parameters(self, sizes, self.most_unrolls(sizes))

    def run_flops(self, sizes: Sizes, run: Run, frozen: Collection[str] | None) -> int | None:
        if not self.has_formula("flops"):
            return None
        frozen_parts = self.parts() if frozen is None else frozen  # with all parts frozen, only the forward pass counts
        return count_training_flops(self, sizes, run, frozen_parts, EncoderOutput())

    def check_fits(self, sizes: Sizes) -> None:
        if self.frozen_context and (sizes.causal or sizes.answers * sizes.stride >= sizes.length):
            raise ValueError("frozen_context needs a task whose answers come all at once, after a context")
        if self.mixer == "mlp" and sizes.causal:
            raise ValueError("mixer: mlp lets a position see later ones, and this task is written from left to right")
        if self.positions == "grid" and not sizes.grid:
            raise ValueError("positions: grid needs a task that gives its positions coordinates, as sudoku does")
        if self.tie_embeddings and self.loop.halts:
            raise ValueError(
                "tie_embeddings gives each output the row of a token, and a halting loop's gate is no token"
            )
        if self.tie_embeddings and sizes.outputs != sizes.vocabulary:
            raise ValueError(
                f"tie_embeddings needs an output for each of the {sizes.vocabulary} tokens and no other, "
                f"and the head has {sizes.outputs}"
            )

    def check_takes_segments(self) -> None:
        if not self.tied or self.unroll_embeddings:
            raise ValueError(f"{_ONE_LOOP}. For more blocks, raise model.depth")

    def check_takes_length(self, sizes: Sizes, length: int) -> None:
        if length != sizes.length and (self.mixer == "mlp" or self.positions == "grid"):
            setting = "mixer: mlp" if self.mixer == "mlp" else "positions: grid"
            raise ValueError(
                f"these problems have {length} positions, and with {setting} a model takes just {sizes.length}"
            )

    def inseparable(self) -> set[str]:
        return {"embeddings", "head"} if self.tie_embeddings else set()

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1 and self.input_injection != "concat" and self.initial_state == "input":
            idle["input_injection"] = "the model has one unroll"
        if self.mixer == "mlp":
            idle["heads"] = "the mixer is an MLP"
        if self.update != "gate":
            idle["update_bias"] = "the update has no gate"
        if self.update != "damped":
            idle["step_size"] = "the update is not damped"
        return idle


@dataclass(frozen=True)
class _SideSizes:
    """The `Sizes` of an encoder or a decoder."""

    vocabulary: int
    length: int
    answers: int
    outputs: int
    ordered: bool
    causal: bool
    channels: int
    hardest: int = 1
    stride: int = 1
    grid: tuple[tuple[int, ...], ...] = ()


class _Side(NamedTuple):
    """The leading arguments of `Transformer` and of `count_parameters`, for an encoder or a decoder."""

    settings: TransformerSettings
    sizes: Sizes
    most_unrolls: int


class EncoderDecoderConfig(_BuiltInConfig):
    kind: Literal["encoder_decoder"] = "encoder_decoder"
    encoder: SideSettings = Field(SideSettings(), description="The side that reads the question.")
    decoder: SideSettings = Field(SideSettings(), description="The side that writes the answer.")
    looped: Literal["decoder", "encoder", "both"] = Field("decoder", description="The side that the loop applies to.")

    def build(self, sizes: Sizes) -> nn.Module:
        encoder = Transformer(*self._encoder(sizes))
        decoder = Transformer(*self._decoder(sizes), cross=True, gate_bias=self.loop.first_gate_bias)
        return (LoopedEncoder if self.looped == "encoder" else EncoderDecoder)(encoder, decoder, self.looped)

    def parts(self) -> dict[str, tuple[str, ...]]:
        return {"encoder": ("encoder",), "decoder": ("decoder",)}

    def parameters(self, sizes: Sizes) -> int:
        return count_parameters(*self._encoder(sizes)) + count_parameters(*self._decoder(sizes), cross=True)

    def run_flops(self, sizes: Sizes, run: Run, frozen: Collection[str] | None) -> int | None:
        if not self.has_formula("flops"):
            return None
        frozen_sides = self.parts() if frozen is None else frozen

        def count(name: str, side: _Side, encoded: EncoderOutput) -> int:
            own_run = side_run(name, self.looped, run)
            frozen_parts = _TRANSFORMER_PARTS if name in frozen_sides else ()
            return count_training_flops(side.settings, side.sizes, own_run, frozen_parts, encoded)

        encoder = self._encoder(sizes)
        encoded = EncoderOutput(encoder.sizes.length, live="encoder" not in frozen_sides)
        return count("encoder", encoder, EncoderOutput()) + count("decoder", self._decoder(sizes), encoded)

    def check_fits(self, sizes: Sizes) -> None:
        if not sizes.causal or sizes.answers >= sizes.length or sizes.stride > 1:
            raise ValueError("an encoder_decoder needs a task whose answer is written token by token, after a question")
        if self.positions == "grid":
            raise ValueError("an encoder_decoder has no positions: grid")
        if self.loop.halts and self.looped != "decoder":
            raise ValueError("an encoder's loop ends before any answer is written, so no answer's gate can halt it")

    def check_takes_segments(self) -> None:
        if self.looped == "both":
            raise ValueError("train.segments carries the state of one loop, and with looped: both there are two")
        if not self.tied:
            raise ValueError(_ONE_LOOP)

    def most_readouts(self, sizes: Sizes) -> int:
        return self._most_unrolls_of("decoder", sizes)

    @property
    def passes_through_shorter_runs(self) -> bool:
        return self.looped == "decoder"

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1:
            idle["looped"] = "the model has one unroll"
        return idle

    def _most_unrolls_of(self, side: str, sizes: Sizes) -> int:
        return side_run(side, self.looped, Run(self.most_unrolls(sizes))).unrolls

    def _encoder(self, sizes: Sizes) -> _Side:
        length = sizes.length - sizes.answers
        own = _SideSizes(sizes.vocabulary, length, length, 0, sizes.ordered, causal=False, channels=sizes.channels)
        return _Side(self._settings_of(self.encoder), own, self._most_unrolls_of("encoder", sizes))

    def _decoder(self, sizes: Sizes) -> _Side:
        length = sizes.answers
        own = _SideSizes(sizes.vocabulary, length, length, sizes.outputs, True, causal=True, channels=sizes.channels)
        return _Side(self._settings_of(self.decoder), own, self._most_unrolls_of("decoder", sizes))

    def _settings_of(self, side: SideSettings) -> TransformerSettings:
        shared = {name: getattr(self, name) for name in BlockSettings.model_fields}
        return TransformerSettings(**shared | side.model_dump(exclude_none=True))
