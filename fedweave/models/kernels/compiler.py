"""Compiles the C kernels once for each source, compiler and CPU, and keeps them in the cache."""

import ctypes
import errno
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedweave.core.files import cache_root, checksum_of, replacing
from fedweave.errors import system_fault

if TYPE_CHECKING:
    from torch import Tensor

NATIVE_MODELS = ("lenet5", "cnn4", "resnet18", "squeezenet")
# The source is in vectors already, and GCC's vectorizer would push its sums out of the registers.
FLAGS = ("-O2", "-fno-tree-vectorize", "-march=native", "-ffp-contract=fast", "-x", "c")
SOURCE_FOLDER = Path(__file__).with_name("c")
SOURCE_DIGEST = "d1b0a2872a3c4184f8645bad"  # after an edit, a test gives the new one
NO_COMPILER = "train.native: %s. Until then torch's slower kernels run, with other last bits."
TRIES = 3  # at a compiler that is killed
KILLED = re.compile("Killed|signal terminated|with signal|out of memory|Cannot allocate")
INCLUDE = re.compile('#include "(.+)"')

log = logging.getLogger(__name__)


def build_failure() -> str | None:
    """Say why the kernels cannot be built here, with the remedy. None if they can."""
    found = _load("pooling", _command(), ())
    return found if isinstance(found, str) else None


def has_bf16() -> bool:
    """Whether the kernels can multiply in bf16 on this CPU."""
    return _is_predefined("__AVX512BF16__")


def has_amx() -> bool:
    """Whether this CPU has matrix units for bf16, which torch uses and the kernels do not."""
    return _is_predefined("__AMX_BF16__")


def warn_if_unbuildable() -> None:
    """Warn that torch's kernels will run, if the C kernels cannot be built here."""
    if cause := build_failure():
        log.warning(NO_COMPILER, cause)


@cache
def library_of(name: str, **macros: object) -> Any:
    """Load the library of c/`name`.c. Warn and return None if it cannot be built."""
    found = _load(name, _command(), tuple(f"-D{key}={text}" for key, text in macros.items()))
    if isinstance(found, str):
        _warn_once(found)
        return None
    return found


def call(function: Any, *arguments: "int | Tensor | None") -> None:
    """Call a C function. Tensors go by address, so the caller sees to their type and layout."""
    if function(*map(_as_c, arguments)):
        raise MemoryError("There is no memory left for a layer.")


def _as_c(argument: "int | Tensor | None") -> ctypes.c_long | ctypes.c_void_p:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


@cache
def find_sources() -> dict[str, str] | None:
    """Find the C sources. A Flower bundle has none, and takes an installed copy with its digest."""
    if own := read_sources(SOURCE_FOLDER):
        return own
    installed = (read_sources(Path(entry, "fedweave/models/kernels/c")) for entry in sys.path)
    return next((sources for sources in installed if digest(sources) == SOURCE_DIGEST), None)


def read_sources(folder: Path) -> dict[str, str]:
    """Read each kernel's text, with what it includes in it. Empty if any file cannot be read."""

    def text_of(file: Path) -> str:
        return INCLUDE.sub(lambda line: text_of(folder / line[1]), file.read_text("utf-8"))

    try:
        return {file.stem: text_of(file) for file in sorted(folder.glob("*.c"))}
    except (OSError, UnicodeError):
        return {}


def digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:24]


def _is_predefined(macro: str) -> bool:
    return not build_failure() and f"#define {macro} 1" in _target(_command())


def _command() -> tuple[str, ...]:
    return *shlex.split(os.environ.get("CC") or "cc"), *FLAGS


@cache
def _warn_once(cause: str) -> None:
    log.warning(NO_COMPILER, cause)


@cache
def _load(name: str, command: tuple[str, ...], macros: tuple[str, ...]) -> ctypes.CDLL | str:
    """Load or build a library. A failure is returned as text, so that it is cached too."""
    if not (sources := find_sources()):
        return "a Flower bundle cannot hold the kernels' C files; install the same fedweave here"
    source = sources[name]
    try:
        key = digest((source, command, macros, _target(command)))
        return _open_cached(key) or _build(key, source, [*command, *macros])
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().partition("\n")[0]
    except OSError as error:
        if system_fault(error):
            raise
        cause = error
    return (
        f"{command[0]} is missing or cannot build the kernels ({cause}); "
        "install GCC or Clang, or name it in CC"
    )


def _open_cached(key: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        for file in (cache_root() / "kernels").glob(f"{key}-*.so"):
            if file == _cached_as(key, file):
                return ctypes.CDLL(str(file))
    return None


def _build(key: str, source: str, command: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernel.so")
        _run([*command, "-shared", "-fPIC", "-o", str(built), "-", "-lm"], source)
        # A cache that is full, read-only or mounted noexec must not change a run's bits.
        with suppress(OSError), replacing(_cached_as(key, built)) as scratch:
            shutil.copy(built, scratch)
        return _open_cached(key) or ctypes.CDLL(str(built))


def _cached_as(key: str, library: Path) -> Path:
    """Name a library by its checksum too, since a damaged one may load and compute nonsense."""
    return cache_root() / "kernels" / f"{key}-{checksum_of(library):08x}.so"


@cache
def _target(command: tuple[str, ...]) -> list[str]:
    """List the predefined macros, which name the compiler's version and this CPU's instructions."""
    return sorted(_run([*command, "-dM", "-E", "-"], "").splitlines())


def _run(command: list[str], text: str) -> str:
    """Run the compiler. A full disk or a kill raises OSError, as a fallback would change bits."""
    in_english = os.environ | {"LC_ALL": "C"}
    for _ in range(TRIES):
        done = subprocess.run(
            command, input=text, capture_output=True, errors="replace", env=in_english, check=False
        )
        for number in (errno.ENOSPC, errno.EDQUOT):
            if done.returncode and os.strerror(number) in done.stderr:
                raise OSError(number, os.strerror(number), tempfile.gettempdir())
        if done.returncode == 0 or (done.returncode > 0 and not KILLED.search(done.stderr)):
            done.check_returncode()
            return done.stdout
    raise OSError(errno.ENOMEM, "The C compiler is killed each time, so memory may be short")
