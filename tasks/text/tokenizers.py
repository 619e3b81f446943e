"""From text to tokens and back: by character, by byte, or with a tokenizer of Hugging Face's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tasks.draws import key
from tasks.errors import BadInput, first_line
from tasks.reading.data_file import DataFile
from tasks.reading.files import Files

_CODE_POINTS = 0x110000
_CHARACTERS_A_CALL = 2**14
_START_OF_A_SPACE = re.compile(r"(?<=\S) ")
_HUB_NAME = re.compile(r"(?!.*\.json$)\w[\w.-]*(/\w[\w.-]*)?")
_NEEDS_THE_EXTRA = "A tokenizer of Hugging Face's needs an extra: pip install 'loopstudy[tokenizers]'."

Encoded = tuple[str, np.ndarray]
"""A piece of text, and its tokens."""


class Tokenizer(Protocol):
    @property
    def size(self) -> int: ...

    def encode(self, pieces: Iterable[str]) -> Iterator[Encoded]:
        """Tokenizes the text that the pieces make in a row. Yields it in pieces again, which may be cut elsewhere."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def gives_back(self, text: str, tokens: np.ndarray) -> bool:
        """Whether nothing of the text is lost in its tokens."""


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


def alphabet_of(pieces: Iterable[str]) -> str:
    """The distinct characters of the pieces, in the order of their code points."""
    occurs = np.zeros(_CODE_POINTS, bool)
    for piece in pieces:
        occurs[_code_points(piece)] = True
    return "".join(map(chr, np.flatnonzero(occurs)))


class Characters:
    """A token for each character of the alphabet, and a last one for any other."""

    def __init__(self, alphabet: str) -> None:
        self._characters = f"{alphabet}\N{REPLACEMENT CHARACTER}"
        self.size = len(self._characters)
        self._tokens = np.full(_CODE_POINTS, len(alphabet), np.int32)
        self._tokens[_code_points(alphabet)] = np.arange(len(alphabet))

    def encode(self, pieces: Iterable[str]) -> Iterator[Encoded]:
        return ((piece, self._tokens[_code_points(piece)]) for piece in pieces)

    def gives_back(self, text: str, tokens: np.ndarray) -> bool:
        return self.size - 1 not in tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in tokens)


class Bytes:
    """A token for each byte of the text in UTF-8."""

    size = 256

    def encode(self, pieces: Iterable[str]) -> Iterator[Encoded]:
        return ((piece, np.frombuffer(piece.encode(errors="replace"), np.uint8)) for piece in pieces)

    def gives_back(self, text: str, tokens: np.ndarray) -> bool:
        return True

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class TokenizerFile(DataFile):
    """A `tokenizer.json`, its folder, or the name of a model on the Hugging Face Hub."""

    @property
    def vocabulary_id(self) -> str:
        return f"{key(self.digest):x}"

    @classmethod
    def add_to(cls, files: Files, path: Path, written: str) -> str:
        if path.is_dir():
            return files.add(path / "tokenizer.json")
        if path.exists() or not _HUB_NAME.fullmatch(written):
            return files.add(path)
        return files.pinned(f"the tokenizer {written}", lambda: files.add(_downloaded(written)))


def _downloaded(name: str) -> Path:
    """Downloads the `tokenizer.json` of a model on the Hub, and returns its path."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise BadInput(f"{name} is neither characters, bytes nor a file. {_NEEDS_THE_EXTRA}") from None
    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # its errors and those of its HTTP client share no base class
        raise BadInput(
            f"{name} is neither characters, bytes nor a file, and the Hugging Face Hub gives no tokenizer.json "
            f"for it: {first_line(error)}."
        ) from None


class Pretrained:
    """A Hugging Face tokenizer, without truncation, padding or dropout."""

    def __init__(self, file: DataFile) -> None:
        try:
            import tokenizers
        except ImportError:
            raise BadInput(_NEEDS_THE_EXTRA) from None
        text = file.read_bytes().decode("utf-8-sig", errors="replace")
        try:
            self._tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"{file.name} is no tokenizer.json of Hugging Face's: {error}.") from None
        self._name = file.name
        self._tokenizer.no_truncation()  # a model's file may ask for both, and for dropout
        self._tokenizer.no_padding()
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None
        self.size: int = 1 + max(self._tokenizer.get_vocab().values(), default=0)
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {token for token, properties in added.items() if properties.special}
        normalizer = self._tokenizer.normalizer
        self._prepends_a_space = normalizer is not None and normalizer.normalize_str("a") == "▁a"  # as Llama 2's

    def encode(self, pieces: Iterable[str]) -> Iterator[Encoded]:
        unfinished = ""
        is_the_start = True
        for piece in pieces:
            *whole, unfinished = _cut_between_words(unfinished + piece)
            yield from self._encoded(whole, is_the_start)
            is_the_start = is_the_start and not whole
        yield from self._encoded([unfinished], is_the_start)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text by itself."""
        try:
            return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"The tokenizer {self._name} cannot encode the text: {first_line(error)}.") from None

    def _encoded(self, texts: list[str], is_the_start: bool) -> Iterator[Encoded]:
        """Tokenizes consecutive parts of one text. `is_the_start` says whether the first of them begins that text."""
        given = texts
        if self._prepends_a_space:  # within a text, the prepended space stands for the one at the cut
            untouched = 1 if is_the_start else 0
            given = [*texts[:untouched], *(text.removeprefix(" ") for text in texts[untouched:])]
        return zip(texts, (np.array(tokens, np.int64) for tokens in self.encode_each(given)), strict=True)

    def gives_back(self, text: str, tokens: np.ndarray) -> bool:
        """Whether decoding gives the text back. Leading spaces are ignored, as many tokenizers add or drop one."""
        return self.decode(tokens.tolist()).lstrip(" ") == text.lstrip(" ")

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


def _cut_between_words(text: str) -> list[str]:
    """Cuts a text into short parts, which the library tokenizes in parallel.

    The cuts are before a space where possible, as no usual token reaches across that.
    """
    parts = []
    start = 0
    while len(text) - start > 2 * _CHARACTERS_A_CALL:
        space = _START_OF_A_SPACE.search(text, start + _CHARACTERS_A_CALL, start + 2 * _CHARACTERS_A_CALL)
        stop = space.start() if space else start + _CHARACTERS_A_CALL
        parts.append(text[start:stop])
        start = stop
    return [*parts, text[start:]]
