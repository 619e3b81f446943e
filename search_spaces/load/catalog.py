"""The shipped spaces, and finding a space by name or path."""

from pathlib import Path

from tasks.errors import BadInput, suggest


def shipped() -> dict[str, Path]:
    """The file of each shipped space, by its name."""
    return {path.stem: path for path in sorted(Path(__file__).parents[1].glob("*.yaml"))}


def locate(source: str | Path, folder: Path = Path()) -> Path:
    """The file that `source` means: a shipped space of that name, or else a path relative to `folder`."""
    spaces = shipped()
    if isinstance(source, str) and source in spaces:
        return spaces[source]
    try:
        path = folder / Path(source).expanduser()
        if path.exists() and not path.is_dir():
            return path
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Cannot read {source}: {error}") from None
    if path.is_dir():
        raise BadInput(f"{source} is a folder. Name a space file, or one of: {', '.join(spaces)}.")
    raise BadInput(f"{source} is neither a file nor a shipped space. {suggest(path.stem, spaces)}")
