"""The shipped spaces, and finding a space by name or path."""

from pathlib import Path

from tasks.errors import BadInput, suggest


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parents[1].glob("*.yaml"))}


def locate(source: str | Path, folder: Path = Path()) -> Path:
    """A shipped space's name, or else a file, whose path is relative to the folder."""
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
