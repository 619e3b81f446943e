"""Compiles the kernel for this CPU, and stores the library in the user's cache folder."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from models.fast.kernel.instruction import CODES, Call, Update

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fPIC"),
    "-DEACH_OPERATION(X)=" + " ".join(f"X({struct})" for struct in CODES),
)
_COMPILE_SECONDS = 300


class BuildFailed(Exception):
    """The kernel cannot be built or loaded. The message says what a user can do about it."""


class Library:
    """The compiled kernel, with the functions that `kernel.cpp` exports."""

    def __init__(self, path: Path) -> None:
        loaded = ctypes.CDLL(str(path))
        self.lanes: int = loaded.lanes()
        loaded.has_bfloat16.restype = ctypes.c_bool
        self.has_bfloat16: bool = loaded.has_bfloat16()
        self.run = loaded.run
        self.run.argtypes = [ctypes.POINTER(Call)]
        self.run.restype = None
        self.optimize = loaded.optimize
        self.optimize.argtypes = [ctypes.POINTER(Update)]
        self.optimize.restype = None
        self.train = loaded.train
        pointer = ctypes.c_void_p
        self.train.argtypes = [pointer, ctypes.c_int64, pointer, pointer, ctypes.POINTER(Update), pointer]
        self.train.restype = ctypes.c_bool


@cache
def library_or_advice() -> tuple[Library | None, str]:
    """The library, or else None and advice on how to get it. A process tries only once."""
    try:
        return load_library(), ""
    except BuildFailed as error:
        return None, str(error)


def load_library() -> Library:
    """Loads the cached library, and compiles it first if necessary.

    Workers that start together may each compile it. That is safe, because the file enters the cache atomically.
    """
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    cached = cache_folder() / f"kernel-{_digest(compiler)}.so"
    with suppress(OSError):  # it is not there yet, or it is damaged
        return Library(cached)
    with _build_folder(cached.parent) as folder:
        built = Path(folder, cached.name)
        _run([*compiler, "-shared", "-o", str(built), str(_SOURCES / "kernel.cpp")])
        try:
            library = Library(built)
        except OSError as error:
            raise BuildFailed(f"It was built, and cannot be loaded: {error}. Set XDG_CACHE_HOME elsewhere.") from None
        with suppress(OSError):
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(cached)
        return library


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(home, "loopstudy")


def _build_folder(home: Path) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder inside the cache, so that the library can be renamed into place.

    If the cache is not writable, the folder is the system's temporary one, and each process compiles for itself.
    """
    try:
        home.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def _digest(compiler: list[str]) -> str:
    """The library's cache key: a hash of the command, the compiler's predefined macros and the sources.

    The macros identify the compiler's version and this CPU's instruction set, so different machines can share a cache.
    """
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    digest = hashlib.sha256(repr([compiler, sorted(macros.splitlines())]).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _run(command: list[str]) -> str:
    try:
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = f"There is no {command[0]}" if isinstance(error, FileNotFoundError) else f"{command[0]} did not run"
        raise BuildFailed(f"{cause} to build it: install g++ or clang++, or name one in CXX.") from None
    if ran.returncode:
        errors = [line for line in ran.stderr.splitlines() if "error" in line] or [f"status {ran.returncode}"]
        raise BuildFailed(f"{command[0]} cannot build it ({errors[0][-200:]}): name another g++ or clang++ in CXX.")
    return ran.stdout
