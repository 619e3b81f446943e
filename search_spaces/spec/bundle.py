"""A plug-in's files as the one file that a study keeps: a Python file as it is, or a zip of several."""

import ast
import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import packages_distributions
from pathlib import Path

from tasks.errors import BadInput
from tasks.reading.content import read_bytes
from tasks.reading.files import Files, base_name

MAX_FILES = 200
_MOST_BYTES = 2**31
_OURS = ("study", "search_spaces", "models", "tasks")


def add_plugin(files: Files, *paths: Path) -> str:
    """Adds a plug-in that consists of these files and folders to `files`, and returns its name there.

    A folder's Python files keep their relative paths.
    """
    found: dict[str, Path] = {}
    for path in paths:
        named_files = _python_files(path) if path.is_dir() else [(path.name, path)]
        for name, file in named_files:
            if found.setdefault(name, file) != file:
                raise BadInput(f"Two of the plug-in's files are named {name}. Rename one.")
            if len(found) > MAX_FILES:
                raise BadInput(f"{path} has more than {MAX_FILES} Python files. List those that the plug-in needs.")
    if not found:
        raise BadInput(f"{paths[0]} has no Python file.")
    sources = {name: read_bytes(file, _MOST_BYTES) for name, file in sorted(found.items())}
    own_modules = {module_name(name).partition(".")[0] for name in sources}
    for name, file in found.items():
        _check_imports(file, sources[name], own_modules)
    if len(paths) == 1 and not paths[0].is_dir():
        return files.add_content(sources[paths[0].name], paths[0].name)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, source in sources.items():
            bundle.writestr(zipfile.ZipInfo(name), source)  # undated, so that equal files give an equal name
    return files.add_content(archive.getvalue(), "plugin.zip")


def sources_of(plugin: str, files: Files) -> dict[str, bytes]:
    """The source code of each of a plug-in's files, by its path in the plug-in."""
    data = files.read(plugin)
    if not plugin.endswith(".zip"):
        return {base_name(plugin): data}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as bundle:
            return {name: bundle.read(name) for name in bundle.namelist() if name.endswith(".py")}
    except zipfile.BadZipFile as error:
        raise BadInput(f"{base_name(plugin)} is not a plug-in that a study has kept: {error}.") from None


def module_name(path: str) -> str:
    """The dotted module name of a file's path in a plug-in, such as `a.b` for `a/b.py`."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _python_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each Python file under a folder, with its relative path. It skips hidden folders, environments and studies."""
    for parent, folders, names in os.walk(folder):
        if {"pyvenv.cfg", "ledger.db", "mlflow.db"} & set(names):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name.isidentifier())
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):
                yield Path(parent, name).relative_to(folder).as_posix(), Path(parent, name)


def _imports(source: bytes) -> Iterator[tuple[str, int]]:
    """The top-level names that a file imports, with their lines."""
    with suppress(SyntaxError, ValueError):  # running the file reports this later, with the line
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield (node.module or "").partition(".")[0], node.lineno


def _check_imports(file: Path, source: bytes, own: set[str]) -> None:
    """Refuses an import of a neighboring file that is not part of the plug-in, as no worker would have that file."""
    folder = file.resolve().parent
    if folder in (Path(each).resolve() for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each):
        return
    for name, line in _imports(source):
        beside = [each for each in (folder / f"{name}.py", folder / name / "__init__.py") if each.exists()]
        if beside and name not in {*own, *_OURS} and name not in packages_distributions():
            remedy = f"plugin: [{file.name}, {name}.py]" if beside[0].parent == folder else "their folder as the plugin"
            raise BadInput(f"{file.name}, line {line}: the workers will not have {name}. Give {remedy}.")
