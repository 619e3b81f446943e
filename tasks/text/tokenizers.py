"""From text to tokens and back: by character, by byte, or with a tokenizer of Hugging Face's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tasks.errors import BadInput, first_line
from tasks.reading.data_file import DataFile

_CODE_POINTS = 0x110000
_CHARACTERS_A_CALL = 2**14
_START_OF_A_SPACE = re.compile(r"(?<=\S) ")
_HUB_NAME = re.compile(r"(?!.*\.json$)\w[\w.-]*(/\w[\w.-]*)?")
_NEEDS_THE_EXTRA = "A tokenizer of Hugging Face's needs an extra: pip install 'loopstudy[tokenizers]'."


class Tokenizer(Protocol):
    @property
    def size(self) -> int: ...

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of the text that these make in a row."""

    def decode(self, tokens: Sequence[int]) -> str: ...


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


def alphabet_of(pieces: Iterable[str]) -> str:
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

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (self._tokens[_code_points(piece)] for piece in pieces)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in tokens)


class Bytes:
    """Those of the text in UTF-8."""

    size = 256

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (np.frombuffer(piece.encode(errors="replace"), np.uint8) for piece in pieces)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class TokenizerFile(DataFile):
    """A `tokenizer.json`, its folder, or the name of a model on the Hugging Face Hub."""

    @classmethod
    def locate(cls, path: Path, written: str) -> Path:
        if path.is_dir():
            return path / "tokenizer.json"
        if path.exists() or not _HUB_NAME.fullmatch(written):
            return path
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise BadInput(f"{written} is neither characters, bytes nor a file. {_NEEDS_THE_EXTRA}") from None
        try:
            return Path(hf_hub_download(written, "tokenizer.json"))
        except Exception as error:  # its errors and those of its HTTP client share no base class
            raise BadInput(
                f"{written} is neither characters, bytes nor a file, and the Hugging Face Hub gives no tokenizer.json "
                f"for it: {first_line(error)}."
            ) from None


class Pretrained:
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
        self._tokenizer.no_truncation()  # a model's file may ask for both
        self._tokenizer.no_padding()
        self.size: int = 1 + max(self._tokenizer.get_vocab().values(), default=0)

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        begun = ""
        for piece in pieces:
            *whole, begun = _cut_between_words(begun + piece)
            yield from self._tokens(whole)
        yield from self._tokens([begun])

    def _tokens(self, texts: list[str]) -> Iterator[np.ndarray]:
        for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            yield np.array(encoding.ids, np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


def _cut_between_words(text: str) -> list[str]:
    """Into short parts, which the library works on together. No usual token reaches over the start of a space."""
    parts = []
    start = 0
    while len(text) - start > 2 * _CHARACTERS_A_CALL:
        space = _START_OF_A_SPACE.search(text, start + _CHARACTERS_A_CALL, start + 2 * _CHARACTERS_A_CALL)
        stop = space.start() if space else start + _CHARACTERS_A_CALL
        parts.append(text[start:stop])
        start = stop
    return [*parts, text[start:]]
