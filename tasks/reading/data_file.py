"""The type of a setting that names a file. Nothing here imports torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import core_schema

from tasks.reading.content import Content
from tasks.reading.files import Files, base_name
from tasks.reading.text import decode, lines_of


class Context(NamedTuple):
    """Pydantic's validation context, through which settings find their study's files."""

    files: Files
    training_file: str | None = None


class DataFile(str):
    """A setting that names a file. The file is hashed, stored with the study and sent to its workers.

    A space gives a path. Within a study, the string is the name of the study's copy, which depends on the content.
    Outside a study, the string stays a path.
    """

    _files: Files | None = None

    @classmethod
    def among(cls, files: Files | None, name: str) -> "DataFile":
        """The file of this name among a study's `files`. Without `files`, the name is a path."""
        file = cls(name)
        file._files = files
        return file

    @classmethod
    def add_to(cls, files: Files, path: Path, written: str) -> str:
        """Adds the file that a setting names, and returns the name of its copy. A subclass may look further for it.

        `written` is the setting as it stands in the space, and `path` the same as a path.
        """
        return files.add(path)

    @property
    def name(self) -> str:
        """The file's name without its folders, for messages."""
        return base_name(self)

    @property
    def digest(self) -> str:
        """The hash of the file's content within a study, and its path outside one."""
        return self.rpartition("/")[0] if self._files else str(self)

    def content(self) -> Content:
        """The file's bytes, memory-mapped if the file is large."""
        if self._files is None:
            own = Files()
            return own.content(self.add_to(own, Path(self), self))
        return self._files.content(self)

    def read_bytes(self) -> bytes:
        return self.content()[:]

    def read_text(self) -> str:
        """The file's text, whichever encoding it was saved in, with line ends and unusual spaces normalized."""
        return decode(self.content(), self.name)

    def lines(self) -> Iterator[str]:
        """Yields the file's lines, decoded and normalized as by `read_text`."""
        return lines_of(self.content(), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain string, because another process has its own `Files`."""
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> "DataFile":
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def bound(name: str, info: core_schema.ValidationInfo) -> DataFile:
            return cls.among(info.context.files if isinstance(info.context, Context) else None, name)

        return core_schema.with_info_after_validator_function(bound, core_schema.str_schema())
