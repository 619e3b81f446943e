"""The shipped models by kind, and the config of a pretrained model, which is here because it names a file."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from models.base import ModelConfig, Sizes
from models.catalog import EncoderDecoderConfig, TransformerConfig
from models.loop import Run
from models.pretrained.network import PretrainedLoop
from models.pretrained.settings import PretrainedSettings
from models.pretrained.source import Source
from search_spaces.spec.source_file import TOKENIZER, SourceFile
from tasks.base import Task
from tasks.errors import BadInput
from tasks.reading.data_file import Context, DataFile
from tasks.reading.files import Files, PlaceFailed, base_name


class PretrainedConfig(PretrainedSettings, ModelConfig):
    kind: Literal["pretrained"] = "pretrained"
    source: SourceFile = Field(description="A causal language model: its name on the Hugging Face Hub, or its folder.")

    meaning = frozenset({"update"})
    sets_the_gate_bias = True
    is_pretrained = True

    @property
    def _source(self) -> Source:
        return self.source.loaded().source

    def build(self, sizes: Sizes) -> nn.Module:
        return PretrainedLoop(self._source, self, self.most_unrolls(sizes), self.loop.first_gate_bias)

    def with_its_tokenizer(self, task: type[Task], settings: Mapping[str, Any], files: Files) -> dict[str, Any]:
        """The task's settings with the source's tokenizer. Raises ValueError if the task cannot have that."""
        if "tokenizer" not in task.model_fields:
            raise ValueError(
                f"a pretrained model knows only the tokens of its own tokenizer, and the task {settings['kind']} has "
                "others. Write its examples as text into a table, for the task sequences"
            )
        own = files.once((self.source, TOKENIZER), lambda: files.add_content(self.source.loaded().tokenizer, TOKENIZER))
        given = str(settings.get("tokenizer", own))
        if DataFile.among(files, given).digest != DataFile.among(files, own).digest:
            raise ValueError(
                f"task.tokenizer ({base_name(given)}) is another tokenizer than that of {self.source.model_name}. "
                "Leave it out, and the source's is taken"
            )
        return {**settings, "tokenizer": given}

    def classes(self, of_the_task: int) -> int:
        return self._source.rows

    def parts(self) -> dict[str, tuple[str, ...]]:
        source = self._source
        return {
            "embeddings": tuple(f"readout.ends.{name}" for name in source.embedding_weights),
            "stem": ("stem",),
            "looped": ("looped", "injection", "readout.gate"),
            "coda": ("coda",),
            "head": tuple(f"readout.ends.{name}" for name in source.head_weights),
        }

    def inseparable(self) -> set[str]:
        source = self._source
        return {"embeddings", "head"} if source.embedding_weights.keys() & source.head_weights.keys() else set()

    def has_formula(self, count: Literal["parameters", "flops"]) -> bool:
        return type(self).build is PretrainedConfig.build

    def parameters(self, sizes: Sizes) -> int:
        return self.parameters_in(sizes, self.parts()) or 0

    def parameters_in(self, sizes: Sizes, parts: Collection[str]) -> int | None:
        return self.source.loaded().counts.parameters(self, self.most_unrolls(sizes), self.loop.halts, parts)

    def run_flops(self, sizes: Sizes, run: Run, frozen: Collection[str] | None) -> int | None:
        return self.source.loaded().counts.flops(self, sizes, run, self.parts() if frozen is None else frozen)

    def whole(self) -> "PretrainedConfig":
        """The config of the source as it was published, with every layer and no loop."""
        return PretrainedConfig.model_construct(source=self.source)

    def check_fits(self, sizes: Sizes) -> None:
        source = self._source
        self.window(len(source.layers))
        self.check_takes_length(sizes, sizes.length)
        if not sizes.causal or sizes.stride > 1 or sizes.channels or sizes.outputs != source.rows + self.loop.halts:
            raise ValueError("a pretrained model predicts the next token of a text, and this task asks something else")
        if sizes.vocabulary > min(source.vocabulary, source.rows):
            raise ValueError(
                f"the tokenizer of {self.source.model_name} has {sizes.vocabulary:,} tokens, "
                f"and its weights have rows for {min(source.vocabulary, source.rows):,}"
            )

    def check_takes_length(self, sizes: Sizes, length: int) -> None:
        source = self._source
        if not source.longest_input:
            return
        longest = source.longest_input - len(source.start_tokens)
        if length > longest:
            raise ValueError(
                f"a context of {length:,} tokens is beyond the {longest:,} that {self.source.model_name} takes"
            )

    def tied_to_length(self, sizes: Sizes) -> str:
        return ""

    def check_takes_segments(self) -> None:
        if not self.tied:
            raise ValueError("train.segments repeats one loop, so its unrolls cannot have layers of their own")

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1:
            idle["tied"] = "the model has one unroll"
        if self.update != "damped":
            idle["step_size"] = "the update is not damped"
        return idle


def whole_weights(
    donor: Mapping[str, Any], stored: Mapping[str, Tensor], borrower: ModelConfig, sizes: Sizes, files: Files
) -> Mapping[str, Tensor]:
    """All weights of a donor's network, from its model's settings `donor` and its checkpoint's weights `stored`.

    A pretrained donor takes the rest from its source, which the borrower's study may have under another name.
    """
    if donor.get("kind") != "pretrained":
        return stored
    model = PretrainedConfig.model_validate(donor, context=Context(files))
    if isinstance(borrower, PretrainedConfig) and borrower.source.digest == model.source.digest:
        model = model.model_copy(update={"source": borrower.source})
    try:
        model.source.content()
    except PlaceFailed:
        raise
    except BadInput:
        raise BadInput(f"The donor began as {model.source.model_name}, and this study lacks that source.") from None
    network = model.build(sizes)
    network.load_state_dict(stored, strict=False)
    return network.state_dict()


MODELS: dict[str, type[ModelConfig]] = {
    "transformer": TransformerConfig,
    "encoder_decoder": EncoderDecoderConfig,
    "pretrained": PretrainedConfig,
}
