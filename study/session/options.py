"""What a launch is asked to do."""

import os
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from search_spaces.load.file_settings import Origin
from search_spaces.validate.space import Begun, ValidSpace, read_space
from study.cluster.request import Request, check_request
from study.record.entries import Launch
from study.record.errors import redact
from study.record.folder import Folder
from study.record.provenance import code_version
from study.record.storage import Storage
from study.tracking.store import Store
from tasks.errors import BadInput


@dataclass(frozen=True)
class Options:
    space: str | Path
    scale: str | None = None
    settings: tuple[str, ...] = ()
    out: str | Path = "runs"
    name: str | None = None
    request: Request = field(default_factory=Request)
    storage: str | None = None
    tracking_uri: str | None = None
    time_limit: float | None = None
    redo: tuple[str, ...] = ()
    origin: Origin = field(default_factory=Origin)

    def read(self) -> ValidSpace:
        return read_space(self.space, self.scale, self.settings, self.origin, self._begun)

    def _begun(self, space_name: str) -> Begun:
        """What the space takes over from the study in its folder, if one is there.

        A bad name or a damaged ledger is ignored here, and reported later by the launch.
        """
        begun = Begun()
        with suppress(BadInput):
            folder = self.folder(space_name)
            if os.access(folder.path / "files", os.R_OK | os.X_OK):
                begun = begun._replace(places=[Storage(str(folder.path))])
            with folder.ledger() as ledger:
                if ledger.has_trials():
                    study = ledger.study()
                    earlier_shares = [share for version in study.earlier for share in version.further_shares]
                    further = study.further_shares + earlier_shares
                    begun = begun._replace(
                        defaults=study.defaults, further_shares=further, space=study.space, written=study.written
                    )
        return begun

    def folder(self, space_name: str) -> Folder:
        """The study's folder under `out`. Raises BadInput for a name that cannot be a folder's."""
        name = self.name or "-".join(filter(None, [space_name, self.scale]))
        reserved = name.startswith((".", "mlflow.db")) or name == "artifacts"
        bad_characters = not name.isprintable() or any(character in name for character in "/\\?")
        if reserved or bad_characters or len(name.encode()) > 200:
            raise BadInput(
                f"{name!r} cannot name a study's folder. Give a short --name without / \\ ? or a leading dot."
            )
        return Folder(Path(self.out) / name)

    def check(self, folder: Folder) -> Storage | None:
        """Refuses what can be refused without writing or connecting, and returns the storage that is asked for."""
        check_request(self.request)
        Store.choose(folder.path.parent, self.tracking_uri)
        nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise BadInput(
                f"Cannot write {folder.path}: {nearest} is no folder that you may write. Choose another --out."
            )
        return Storage.parse(self.storage) if self.storage else None

    def new_launch(self) -> Launch:
        """The ledger's entry for a launch with these options that starts at this moment."""
        return Launch(
            started=time.time(),
            command=self.command(),
            code=code_version(),
            space=redact(str(self.space)),
            scale=self.scale or None,
            settings=[redact(setting) for setting in self.settings],
        )

    def command(self) -> str:
        """A command line that repeats the study anywhere. It has no address, and no path but the space's."""
        words = ["--space", str(self.space)]
        if self.scale:
            words += ["--scale", self.scale]
        for setting in self.settings:
            words += ["--set", setting]
        return redact(f"python -m study.launch {shlex.join(words)}")
