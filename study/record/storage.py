"""A place for a study's files: a folder, or a prefix on S3."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from filelock import FileLock

from tasks.errors import BadInput
from tasks.reading.content import SMALL, Content, content_of, pieces

SPACE = "space.yaml"
"""Every place of a study has this file."""
_FORMS = "--storage is a folder or s3://BUCKET/PREFIX, with at most ?endpoint_override=URL&region=R."


def user_path(text: str | Path) -> Path:
    """A path as a user gave it, made absolute."""
    expanded = os.path.expanduser(text)  # noqa: PTH111 (pathlib raises RuntimeError on an unknown user)
    if expanded.startswith("~") and not Path(Path(expanded).parts[0]).exists():
        raise BadInput(f"{text} starts with the home of a user that this machine does not have.")
    try:
        return Path(expanded).resolve()
    except (OSError, RuntimeError, ValueError) as error:  # a loop of links, or a null character
        raise BadInput(f"{str(text)!r} is no usable path: {error}.") from None


def write_whole(path: Path, data: Content | Iterable[bytes]) -> None:
    """Writes a file so that it is never seen, or left, half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces(data) if isinstance(data, Content) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _file_system(bucket: str = "", options: str = "") -> Any:
    """The pyarrow file system of an S3 bucket, or without a bucket that of this machine."""
    from pyarrow import fs  # slow to import, and most commands need only the ledger

    if not bucket:
        return fs.LocalFileSystem()
    given = dict(parse_qsl(options))
    region = given.pop("region", None)
    if not region:
        region = "us-east-1" if "endpoint_override" in given else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        region=region,
        connect_timeout=5,
        request_timeout=30,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=4),
        **given,
    )


@dataclass(frozen=True)
class Storage:
    """A folder or a prefix on S3. Every failure is an OSError. It holds no credentials: each machine uses its own."""

    location: str
    """An absolute path, or s3://BUCKET/PREFIX with the endpoint and the region as its query."""

    @classmethod
    def parse(cls, text: str) -> "Storage":
        """The storage that the text of `--storage` means. Raises BadInput."""
        if "://" not in text or text.startswith("file://"):
            return cls(str(user_path(text.removeprefix("file://"))))
        try:
            parts = urlsplit(text)
        except ValueError:
            raise BadInput(_FORMS) from None
        options = {
            "endpoint_override": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            "region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
            **dict(parse_qsl(parts.query)),
        }
        if "@" in text or {"@", "?"} & set(options["endpoint_override"] or ""):
            raise BadInput("--storage takes no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if parts.scheme != "s3" or not parts.netloc or not options.keys() <= {"endpoint_override", "region", "scheme"}:
            raise BadInput(_FORMS)
        query = urlencode({name: value for name, value in options.items() if value}, safe=":/")
        return cls(f"s3://{parts.netloc}{parts.path.rstrip('/')}" + (f"?{query}" if query else ""))

    def __truediv__(self, name: str) -> "Storage":
        if not self.remote:
            return Storage(str(Path(self.location) / name))
        if "?" not in self.location:
            return Storage(f"{self.location}/{name}")
        base, _, query = self.location.rpartition("?")
        return Storage(f"{base}/{name}?{query}")

    @property
    def remote(self) -> bool:
        return self.location.startswith("s3://")

    def read(self, path: str) -> bytes:
        system, key = self._object(path)
        with system.open_input_file(key) as file:
            return bytes(file.read())

    def content(self, path: str) -> Content:
        """A file's bytes, mapped into memory if there are many.

        A large file on S3 is fetched into the user's cache, once for all the processes of this machine.
        """
        system, key = self._object(path)
        if not self.remote:
            with Path(key).open("rb") as file:
                return content_of(file)
        found = system.get_file_info(key)
        if not found.is_file or found.size <= SMALL:
            return self.read(path)
        from models.fast.kernel.build import cache_folder

        version = hashlib.sha256(repr((self.location, path, found.size, found.mtime_ns)).encode()).hexdigest()
        copy = cache_folder() / "files" / version[:32]
        copy.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(f"{copy}.lock"):
            if not copy.exists():
                with system.open_input_stream(key, compression=None) as stream:
                    write_whole(copy, iter(partial(stream.read, SMALL), b""))
        return Storage(str(copy.parent)).content(copy.name)

    def find(self, path: str) -> bytes | None:
        """A file's bytes, or None if there is no such file."""
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def write(self, path: str, data: Content) -> None:
        if not self.remote:  # S3 itself shows an object whole or not at all
            return write_whole(Path(self.location, path), data)
        system, key = self._object(path)
        with system.open_output_stream(key, compression=None) as file:
            for piece in pieces(data):
                file.write(piece)

    def exists(self, path: str) -> bool:
        system, key = self._object(path)
        return bool(system.get_file_info(key).is_file)

    def check_is_there(self) -> None:
        """Raises OSError unless the study is here.

        A folder that is not mounted looks empty, and would take files that nobody finds again.
        """
        if not self.exists(SPACE):
            raise OSError(f"the study's {SPACE} is not there")

    def paths(self, folder: str) -> list[str]:
        """The files under the folder, without the drafts that a kill may have left."""
        from pyarrow.fs import FileSelector

        system, key = self._object(folder)
        listed = system.get_file_info(FileSelector(key, allow_not_found=True, recursive=True))
        return [folder + file.path.removeprefix(key) for file in listed if file.is_file and file.base_name[0] != "."]

    def fill_from(self, other: "Storage") -> None:
        """Copies from `other` the checkpoints and the space's files that this storage lacks."""
        for folder in ("files", "checkpoints"):
            for path in sorted(set(other.paths(folder)) - set(self.paths(folder))):
                try:
                    content = other.content(path)
                except FileNotFoundError:
                    continue
                self.write(path, content)

    def delete(self, path: str) -> None:
        system, key = self._object(path)
        with suppress(FileNotFoundError):
            system.delete_file(key)

    def _object(self, path: str) -> tuple[Any, str]:
        """The file system that has a path, and the path's key in it."""
        if not self.remote:
            return _file_system(), str(Path(self.location, path).absolute())
        base, _, query = self.location.removeprefix("s3://").partition("?")
        return _file_system(base.partition("/")[0], query), f"{base}/{path}"
