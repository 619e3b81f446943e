"""The files of one MLflow run."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from study.record.entries import StoredCheckpoint
from study.record.folder import read_checkpoint
from study.record.storage import Storage, write_whole

_FOLDER = "checkpoints"
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# A proxy can take in a whole file, and answer only once it has passed it on.
_LEAST_UPLOAD_SECONDS = 120
_SLOWEST_BYTES_A_SECOND = 200_000


@contextmanager
def time_to_upload(size: int) -> Iterator[None]:
    """MLflow has one limit for all requests, which it reads at each."""
    usual = os.environ[_TIMEOUT]
    os.environ[_TIMEOUT] = str(max(int(usual), _LEAST_UPLOAD_SECONDS + size // _SLOWEST_BYTES_A_SECOND))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


class RunCheckpoints:
    def __init__(self, client: Any, info: Any, is_new: bool) -> None:
        """`info` is MLflow's about the run."""
        self._client = client
        self._run = info.run_id
        self._uri = info.artifact_uri
        self._sizes: dict[str, int | None] | None = {} if is_new else None

    @property
    def sizes(self) -> dict[str, int | None]:
        """Of those that the store holds, by name."""
        if self._sizes is None:
            listed = self._repository().list_artifacts(_FOLDER)
            self._sizes = {Path(file.path).name: file.file_size for file in listed}
        return self._sizes

    def send(self, checkpoint: StoredCheckpoint, places: list[Storage]) -> None:
        """Unless the store has it whole. An upload that was cut short shows in its size."""
        name = Path(checkpoint.path).name
        if name in self.sizes and self.sizes[name] == checkpoint.size:
            return
        data = read_checkpoint(checkpoint, *places)
        if data is None and name not in self.sizes:
            raise FileNotFoundError("the study's own copy is missing or damaged")
        if data is not None and self.sizes.get(name) != len(data):
            self._put(name, data, checkpoint, places)
            self.sizes[name] = len(data)

    def keep_only(self, checkpoints: list[StoredCheckpoint]) -> None:
        for name in self.sizes.keys() - {Path(checkpoint.path).name for checkpoint in checkpoints}:
            self._repository().delete_artifacts(f"{_FOLDER}/{name}")
            del self.sizes[name]

    def _repository(self) -> Any:
        """The client cannot delete a file, and to list files it asks for logged models, which MLflow 2 lacks."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(self._uri, tracking_uri=self._client.tracking_uri)

    def _put(self, name: str, data: bytes, checkpoint: StoredCheckpoint, places: list[Storage]) -> None:
        from mlflow.utils.file_utils import local_file_uri_to_path

        if self._uri.startswith("file:"):
            # MLflow would write into a file that is there, which may be the study's own under another name.
            target = Path(local_file_uri_to_path(self._uri), _FOLDER, name)
            with_it_whole = (place for place in places if not place.remote and read_checkpoint(checkpoint, place))
            if not share(checkpoint.path, with_it_whole, target):
                write_whole(target, data)
            return
        with tempfile.TemporaryDirectory() as scratch, time_to_upload(len(data)):
            Path(scratch, name).write_bytes(data)
            self._client.log_artifact(self._run, str(Path(scratch, name)), _FOLDER)


def share(path: str, places: Iterable[Storage], target: Path) -> bool:
    """Gives a study's file a second name, from the first place where that works, and says whether one did.

    A hard link takes no more space, and stays when the study's own name for the file is deleted.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    for place in places:
        with suppress(OSError):
            draft.hardlink_to(Path(place.location, path))
            draft.replace(target)
            return True
    return False
