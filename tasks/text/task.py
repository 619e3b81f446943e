"""Next-token prediction on a text file.

token    T  o     b  e
target   o     b  e  ,
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import IO, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from tasks.answers import Answers, Ratio, Shortcuts
from tasks.base import Continuation, Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import key
from tasks.measures import ACCURACY, LOSS, SUCCESS_RATE, Measure
from tasks.parsing import Parsed, Records, rows_by_key
from tasks.reading.content import Content
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.text import as_utf8
from tasks.text.copies import Excerpt, copied
from tasks.text.corpus import Corpus, write_tokens
from tasks.text.letters import Letters
from tasks.text.ngrams import Ngrams
from tasks.text.spans import HeldOutAt, Stretch, pieces_of, stretches_of, without
from tasks.text.tokenizers import Bytes, Characters, Pretrained, Tokenizer, TokenizerFile, alphabet_of
from tasks.text.windows import TextExamples, Windows

BITS_PER_BYTE = "bits_per_byte"

_LOG_LOSS = Measure("lower", (0, math.inf), has_shortcuts=True)


class _Request(BaseModel):
    """The options of `predict`, beside the prompt."""

    tokens: int = Field(200, ge=1, le=100_000)
    temperature: float = Field(0.8, ge=0, le=1e6)
    seed: int = 0


class Text(Task):
    kind: Literal["text"] = "text"
    context: int = Field(64, ge=1, le=131_072, description="How many tokens the model sees at once.")
    tokenizer: Literal["characters", "bytes"] | TokenizerFile = Field(
        "characters", description="characters, bytes, or a Hugging Face tokenizer: its name on the Hub, or its file."
    )
    held_out: float = Field(0.05, gt=0, le=0.25, description="The share of train.data for each split that has no file.")
    held_out_at: HeldOutAt = Field("blocks", description="Hold out blocks spread through the file, or its end.")
    unchecked: bool = Field(
        False, description="Passages that training has too are scored, and a lossy tokenizer gets bits_per_byte."
    )

    presentation = frozenset({"context", "tokenizer"})
    splitting = frozenset({"held_out", "held_out_at", "unchecked"})
    has_identity = False

    def plain(self) -> "Text":
        """Returns the task unchanged, because every setting affects how a file is read."""
        return self

    def layout(self) -> Layout:
        size, vocabulary_id = self.once(("vocabulary", self._vocabulary_key), self._vocabulary)
        return Layout(size, self.context, size, answers=self.context, causal=True, vocabulary_id=vocabulary_id)

    @property
    def _vocabulary_key(self) -> str:
        """A cache key that names all that the vocabulary depends on."""
        training_file = self.training_file
        return f"characters of {training_file}" if self.tokenizer == "characters" else str(self.tokenizer)

    def _vocabulary(self) -> tuple[int, str]:
        """The vocabulary's size and id. The study caches the size, so that workers need no tokenizer library."""
        size = int(self.kept(f"size of {self._vocabulary_key}", lambda out: out.write(b"%d" % self._tokenizer().size)))
        if isinstance(self.tokenizer, TokenizerFile):
            return size, self.tokenizer.vocabulary_id
        meaning = self._alphabet() if self.tokenizer == "characters" else "bytes"
        return size, f"{key(meaning):x}"

    def _alphabet(self) -> str:
        """The characters of the training file, in order."""

        def find() -> bytes:
            text = self._text_of(self.training_file)
            return alphabet_of(map(bytes.decode, pieces_of(text, range(len(text))))).encode()

        return str(self.kept(self._vocabulary_key, lambda out: out.write(find())), "utf-8")

    def _tokenizer(self) -> Tokenizer:
        def make() -> Tokenizer:
            if isinstance(self.tokenizer, TokenizerFile):
                return Pretrained(self.tokenizer)
            return Bytes() if self.tokenizer == "bytes" else Characters(self._alphabet())

        return self.once(("tokenizer", self._vocabulary_key), make)

    def _text_of(self, file: DataFile) -> Content:
        return self.once(("text", file.digest), lambda: as_utf8(file.content(), file.name))

    def read_file(self, file: DataFile) -> Examples:
        def write(out: IO[bytes]) -> None:
            text = self._text_of(file)
            if file == self.training_file:
                stretches = stretches_of(text, self.held_out, self.held_out_at)
                scored_parts = range(1, 3)
            else:
                stretches = [Stretch(range(len(text)), 0)]
                scored_parts = range(1)
            write_tokens(text, stretches, self._tokenizer(), scored_parts, out)

        about = f"tokens of {file} by {self._vocabulary_key}, with {self.held_out} held out"
        if self.held_out_at == "blocks" or not self.unchecked:  # stored studies have the shorter name
            about += f" of {self.training_file} at {self.held_out_at}"
        return TextExamples(file, Corpus.read(self.kept(about, write)), self.context, self._has_bits_per_byte)

    def _has_bits_per_byte(self, corpus: Corpus) -> bool:
        return corpus.is_lossless or self.unchecked

    def scores_copies(self) -> bool:
        return self.unchecked

    def apart_from(self, scored: Any, other: Any) -> Examples:
        """Cuts out the passages that `other` has too.

        The rest is tokenized anew, so that every tokenizer is scored on the same bytes.
        """
        left = without(scored.corpus.spans, self._copied(scored, other))
        if left == scored.corpus.spans:
            return scored

        def write(out: IO[bytes]) -> None:
            stretches = (Stretch(span, 0) for span in left)
            write_tokens(self._text_of(scored.file), stretches, self._tokenizer(), range(0), out)

        written = self.kept(f"tokens of {scored.file} by {self._vocabulary_key} in {left}", write)
        has_bits_per_byte = self._has_bits_per_byte(scored.corpus)
        return replace(scored, corpus=Corpus.read(written), has_bits_per_byte=lambda _: has_bits_per_byte)

    def _copied(self, scored: TextExamples, other: TextExamples) -> list[range]:
        """The spans of the scored text that `other` has too, cached with the study."""
        spans = scored.corpus.spans
        if other.split == "train" and scored.corpus.written.obj is other.corpus.written.obj:
            held_out = replace(scored.corpus, parts=range(other.corpus.parts.stop, 3)).spans
            spans = spans if without(spans, held_out) else held_out  # one pass then serves validation and the test

        def excerpt(file: DataFile, spans: list[range]) -> Excerpt:
            return Excerpt(self.once(("letters", file.digest), lambda: Letters(self._text_of(file))), spans)

        def write(out: IO[bytes]) -> None:
            found = copied(excerpt(scored.file, spans), excerpt(other.file, other.corpus.spans))
            out.write(np.array([(span.start, span.stop) for span in found], "<i8").tobytes())

        about = f"copies in {spans} of {scored.file} from {other.corpus.spans} of {other.file}"
        edges = np.frombuffer(self.kept(about, write), "<i8").reshape(-1, 2)
        return [range(start, stop) for start, stop in edges.tolist()]

    def encode(self, problems: Windows, layout: Layout, levels: range) -> Batch:
        return Batch(problems.tokens[:, :-1].clamp(min=0), problems.tokens[:, 1:])

    def learned_shortcuts(self, training: Any) -> Shortcuts:
        return Ngrams(training.corpus.tokens(), self.layout().vocabulary)

    def score(self, problems: Windows, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        tokens = (targets != IGNORE).sum(1)
        scores = {ACCURACY: Ratio(((answers.tokens == targets) & (targets != IGNORE)).sum(1), tokens)}
        if answers.losses is not None:
            nats = answers.losses.double().sum(1)
            scores[LOSS] = Ratio(nats, tokens)
            if not problems.bytes_a_token.isnan().any():
                scores[BITS_PER_BYTE] = Ratio(nats / math.log(2), tokens * problems.bytes_a_token)
        return scores

    def measures(self) -> dict[str, Measure]:
        return {
            ACCURACY: replace(SUCCESS_RATE, per_token=True),
            LOSS: replace(_LOG_LOSS, per_token=True),
            BITS_PER_BYTE: _LOG_LOSS,
        }

    def remarks(self, training: Any, scored: Any) -> list[str]:
        remarks = []
        name = f"a held-out part of {scored.source}" if scored.file == training.file else scored.source
        if unseen := int(scored.corpus.counts()[training.corpus.counts() == 0].sum()):
            unit = "tokens" if isinstance(self.tokenizer, TokenizerFile) else self.tokenizer
            remarks.append(
                f"{unseen:,} of the {scored.token_count:,} {unit} of {name} never occur in training. "
                "They are scored like any other."
            )
        if self.unchecked and not scored.corpus.is_lossless:
            remarks.append(f"The tokenizer does not give all of {name} back, so its {BITS_PER_BYTE} is too low.")
        return [*remarks, *self.unmeasured(scored).values()]

    def unmeasured(self, scored: Any) -> dict[str, str]:
        if scored.has_bits_per_byte(scored.corpus):
            return {}
        tokenizer = self.tokenizer.name if isinstance(self.tokenizer, TokenizerFile) else self.tokenizer
        cause = f"The tokenizer {tokenizer} does not give all the scored text of {scored.source} back"
        return {BITS_PER_BYTE: f"{cause}, so it has no {BITS_PER_BYTE}. The tokenizer bytes loses nothing."}

    def decode(self, problems: Windows, tokens: Tensor) -> list[Any]:
        rows = zip(tokens, problems.tokens[:, 1:] != IGNORE, strict=True)
        return [self._tokenizer().decode(row[is_text].tolist()) for row, is_text in rows]

    def _prompt(self, record: Mapping[str, Any]) -> list[int]:
        """The tokens of an example's prompt. Raises ValueError if there are none."""
        prompt = record.get("prompt", record.get("input"))
        encoded = self._tokenizer().encode([prompt] if isinstance(prompt, str) else [])
        tokens = [token for _, own in encoded for token in own.tolist()]
        if not tokens:
            raise ValueError("an example has a prompt, which is a text of at least one token")
        return tokens

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        """Each window is the end of a prompt. The target of its last token is not known, and stands as 0."""
        windows = [[*self._prompt(record)[-self.context :], 0] for record in records]
        groups = []
        for rows in rows_by_key(map(len, windows)):
            tokens = torch.tensor([windows[row] for row in rows])  # [examples, length + 1]
            groups.append(Parsed(rows, Windows(tokens, torch.ones(len(rows), dtype=torch.float64)), self.levels()))
        return groups

    def continuation(self, record: Mapping[str, Any]) -> Continuation:
        request = _Request.model_validate({name: value for name, value in record.items() if value is not None})
        return self._sample(self._prompt(record), request)

    def _sample(self, tokens: list[int], request: _Request) -> Continuation:
        before = self._tokenizer().decode(tokens)
        draw = partial(torch.multinomial, generator=torch.Generator().manual_seed(key(request.seed)))
        for _ in range(request.tokens):
            logits = (yield tokens[-self.context :]).double()
            chances = ((logits - logits.max()) / (request.temperature or 1)).softmax(0)
            tokens.append(int(draw(chances, 1) if request.temperature else chances.argmax()))
        return self._tokenizer().decode(tokens)[len(before) :]

    def about(self) -> str:
        unit = "token" if isinstance(self.tokenizer, TokenizerFile) else self.tokenizer.removesuffix("s")
        return f"predict the next {unit} of {self.training_file.name}, from up to {self.context:,} before it"
