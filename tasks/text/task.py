"""Next-token prediction on a text file.

token    T  o     b  e
target   o     b  e  ,
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from tasks.answers import Answers, Ratio, Shortcuts
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import key
from tasks.errors import BadInput
from tasks.measures import ACCURACY, LOSS, SUCCESS_RATE, Measure
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.text import Decoder
from tasks.text.corpus import Corpus, TextExamples, Windows, write_tokens
from tasks.text.ngrams import Ngrams
from tasks.text.tokenizers import Bytes, Characters, Pretrained, Tokenizer, TokenizerFile, alphabet_of

BITS_PER_BYTE = "bits_per_byte"

_SURPRISE = Measure("lower", (0, math.inf), has_shortcuts=True)
_PASSAGES = 16  # of a scored text, which are looked for in the training text
_BYTES_A_PASSAGE = 400


class _Request(BaseModel):
    """What `predict` is asked, beside the prompt."""

    tokens: int = Field(200, ge=1, le=100_000)
    temperature: float = Field(0.8, ge=0, le=1e6)
    seed: int = 0


class Text(Task):
    kind: Literal["text"] = "text"
    context: int = Field(64, ge=1, le=131_072, description="The tokens that the model sees at once.")
    tokenizer: Literal["characters", "bytes"] | TokenizerFile = Field(
        "characters", description="Or a tokenizer of Hugging Face's: its name on the Hub, or its file."
    )
    held_out: float = Field(
        0.05, gt=0, le=0.25, description="The share of train.data, at its end, for each split that has no file."
    )

    presentation = frozenset({"context", "tokenizer"})
    has_identity = False

    def plain(self) -> "Text":
        """Every setting bears on how a file is read."""
        return self

    def layout(self) -> Layout:
        size, vocabulary_id = self.once(("vocabulary", self._made_of), self._vocabulary)
        return Layout(size, self.context, size, answers=self.context, causal=True, vocabulary_id=vocabulary_id)

    @property
    def _made_of(self) -> str:
        """All that the vocabulary depends on."""
        training_file = self.training_file
        return f"characters of {training_file}" if self.tokenizer == "characters" else str(self.tokenizer)

    def _vocabulary(self) -> tuple[int, str]:
        """Its size and its id. The study keeps the size, so that workers need no library to read a tokenizer."""
        size = int(self.kept(f"size of {self._made_of}", lambda out: out.write(b"%d" % self._tokenizer().size)))
        meaning = self._alphabet() if self.tokenizer == "characters" else self.tokenizer.rpartition("/")[0] or "bytes"
        return size, f"{key(meaning):x}"

    def _alphabet(self) -> str:
        def find() -> bytes:
            content = self.training_file.content()
            return alphabet_of(Decoder(content, self.training_file.name).up_to(len(content))).encode()

        return str(self.kept(self._made_of, lambda out: out.write(find())), "utf-8")

    def _tokenizer(self) -> Tokenizer:
        def make() -> Tokenizer:
            if isinstance(self.tokenizer, TokenizerFile):
                return Pretrained(self.tokenizer)
            return Bytes() if self.tokenizer == "bytes" else Characters(self._alphabet())

        return self.once(("tokenizer", self._made_of), make)

    def read_file(self, file: DataFile) -> Examples:
        about = f"tokens of {file} by {self._made_of}, with {self.held_out} held out"
        written = self.kept(about, lambda out: write_tokens(file, self._tokenizer(), self.held_out, out))
        return TextExamples(Corpus.read(written), self.context, file.name)

    def encode(self, problems: Windows, layout: Layout, levels: range) -> Batch:
        return Batch(problems.tokens[:, :-1].clamp(min=0), problems.tokens[:, 1:])

    def learned_shortcuts(self, training: Any) -> Shortcuts:
        return Ngrams(training.tokens, self.layout().vocabulary)

    def score(self, problems: Windows, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        tokens = (targets != IGNORE).sum(1)
        scores = {ACCURACY: Ratio(((answers.tokens == targets) & (targets != IGNORE)).sum(1), tokens)}
        if answers.losses is not None:
            nats = answers.losses.double().sum(1)
            scores[LOSS] = Ratio(nats, tokens)
            scores[BITS_PER_BYTE] = Ratio(nats / math.log(2), tokens * problems.bytes_a_token)
        return scores

    def measures(self) -> dict[str, Measure]:
        return {
            ACCURACY: replace(SUCCESS_RATE, per_token=True),
            LOSS: replace(_SURPRISE, per_token=True),
            BITS_PER_BYTE: _SURPRISE,
        }

    def remarks(self, training: Any, scored: Any) -> list[str]:
        remarks = []
        is_a_file_of_its_own = len(scored.corpus.parts) == 3
        name = scored.source if is_a_file_of_its_own else f"a held-out part of {scored.source}"
        if is_a_file_of_its_own or scored.corpus.written.obj is not training.corpus.written.obj:
            remarks += _on_shared_passages(training, scored)
        if unseen := int(scored.corpus.counts()[training.corpus.counts() == 0].sum()):
            unit = "tokens" if isinstance(self.tokenizer, TokenizerFile) else self.tokenizer
            remarks.append(
                f"{unseen:,} of the {len(scored.tokens):,} {unit} of {name} never occur in training. "
                "They are scored like any other."
            )
        if not training.corpus.facts["is_lossless"]:
            remarks.append(
                f"The tokenizer does not give {training.source} back as it is written, "
                f"so its {BITS_PER_BYTE} is lower than it should be beside another tokenizer's."
            )
        return remarks

    def decode(self, problems: Windows, tokens: Tensor) -> list[Any]:
        rows = zip(tokens, problems.tokens[:, 1:] != IGNORE, strict=True)
        return [self._tokenizer().decode(row[is_text].tolist()) for row, is_text in rows]

    def _prompt(self, record: Mapping[str, Any]) -> list[int]:
        prompt = record.get("prompt", record.get("input"))
        tokens = np.concatenate(list(self._tokenizer().encode([prompt]))).tolist() if isinstance(prompt, str) else []
        if not tokens:
            raise ValueError("an example has a prompt, which is a text of at least one token")
        return list(tokens)

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Windows, range]:
        """The end of the prompt. Its last token's target is not known, and stands as 0."""
        tokens = torch.tensor([[*self._prompt(record)[-self.context :], 0]])
        return Windows(tokens, torch.ones(1, dtype=torch.float64)), self.levels()

    def continuation(self, record: Mapping[str, Any], next_logits: Callable[[Tensor], Tensor]) -> str:
        request = _Request.model_validate({name: value for name, value in record.items() if value is not None})
        tokens = self._prompt(record)
        before = self._tokenizer().decode(tokens)
        draw = partial(torch.multinomial, generator=torch.Generator().manual_seed(key(request.seed)))
        for _ in range(request.tokens):
            logits = next_logits(torch.tensor(tokens[-self.context :])).double()
            chances = ((logits - logits.max()) / (request.temperature or 1)).softmax(0)
            tokens.append(int(draw(chances, 1) if request.temperature else chances.argmax()))
        return self._tokenizer().decode(tokens)[len(before) :]

    def about(self) -> str:
        unit = "token" if isinstance(self.tokenizer, TokenizerFile) else self.tokenizer.removesuffix("s")
        return f"predict the next {unit} of {self.training_file.name}, from up to {self.context:,} before it"


def _on_shared_passages(training: TextExamples, scored: TextExamples) -> list[str]:
    """A licence or a refrain may well be in both. More than a quarter of the passages means that the text is."""
    length = math.ceil(_BYTES_A_PASSAGE * len(scored.tokens) / scored.corpus.size_in_bytes)
    count = max(1, min(_PASSAGES, len(scored.tokens) // length))
    starts = np.linspace(0, max(0, len(scored.tokens) - length), count + 2).astype(int)[1:-1]
    shared = sum(training.corpus.has(scored.tokens[start : start + length]) for start in starts)
    finding = f"{shared} of {count} passages that were tried from {scored.source} are also in {training.source}"
    if shared > count / 4:
        raise BadInput(f"{finding}, so it would be trained on. Take it out of the training text.")
    return [f"{finding}, which flatters its scores."] if shared else []
