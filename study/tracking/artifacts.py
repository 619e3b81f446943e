"""Sends a trial's checkpoints to its MLflow run."""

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
_SLOWEST_BYTES_PER_SECOND = 200_000


@contextmanager
def time_to_upload(size: int) -> Iterator[None]:
    """Raises MLflow's request timeout inside a `with` block, so that `size` bytes can be uploaded.

    MLflow has one timeout for all requests, which it reads from the environment for each.
    """
    usual = os.environ[_TIMEOUT]
    os.environ[_TIMEOUT] = str(max(int(usual), _LEAST_UPLOAD_SECONDS + size // _SLOWEST_BYTES_PER_SECOND))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


class RunCheckpoints:
    """The checkpoints among the artifacts of one MLflow run."""

    def __init__(self, client: Any, info: Any, is_new: bool) -> None:
        """`info` is MLflow's `RunInfo`. A run that `is_new` has no artifacts, so they need not be listed."""
        self._client = client
        self._run = info.run_id
        self._uri = info.artifact_uri
        self._sizes: dict[str, int | None] | None = {} if is_new else None

    @property
    def sizes(self) -> dict[str, int | None]:
        """The size of each checkpoint that the store holds, by its file name."""
        if self._sizes is None:
            listed = self._repository().list_artifacts(_FOLDER)
            self._sizes = {Path(file.path).name: file.file_size for file in listed}
        return self._sizes

    def send(self, checkpoint: StoredCheckpoint, places: list[Storage]) -> None:
        """Uploads a checkpoint, unless the store has it in full. An upload that was cut short has the wrong size."""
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
        """The run's artifact repository, which is used directly for what MLflow's client cannot do.

        The client cannot delete a file. To list files it asks for logged models, which a server of MLflow 2 lacks.
        """
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(self._uri, tracking_uri=self._client.tracking_uri)

    def _put(self, name: str, data: bytes, checkpoint: StoredCheckpoint, places: list[Storage]) -> None:
        from mlflow.utils.file_utils import local_file_uri_to_path

        if self._uri.startswith("file:"):
            # MLflow would write into an existing file, which may be a hard link to the study's own checkpoint.
            target = Path(local_file_uri_to_path(self._uri), _FOLDER, name)
            intact_copies = (place for place in places if not place.remote and read_checkpoint(checkpoint, place))
            if not hard_link(checkpoint.path, intact_copies, target):
                write_whole(target, data)
            return
        with tempfile.TemporaryDirectory() as scratch, time_to_upload(len(data)):
            Path(scratch, name).write_bytes(data)
            self._client.log_artifact(self._run, str(Path(scratch, name)), _FOLDER)


def hard_link(path: str, places: Iterable[Storage], target: Path) -> bool:
    """Links `target` to the study's file `path` in the first of `places` that allows it. Says whether one did.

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
