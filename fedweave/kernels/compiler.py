"""Compiles the C kernels once for each source, compiler and CPU, and keeps them in the cache."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedweave.files import cache_root, replacing
from fedweave.kernels.c import pooling

if TYPE_CHECKING:
    from torch import Tensor

# The quickest `train.native`. Stored runs of the larger two may have `true`, and keep torch's.
NATIVE_BY_MODEL: dict[str, bool | str] = {
    "lenet5": True,
    "cnn4": True,
    "resnet18": "all",
    "squeezenet": "all",
}
# The source is in vectors already, and GCC's vectorizer would push its sums out of the registers.
FLAGS = ("-O2", "-fno-tree-vectorize", "-march=native", "-ffp-contract=fast", "-x", "c")
NO_COMPILER = (
    "train.native: %s, so torch's slower ones run, with other last bits. "
    "Install GCC or Clang, or name it in CC."
)


log = logging.getLogger(__name__)


def compiler_obstacle() -> str | None:
    """None if the kernels can be had here."""
    found = _load(pooling.SOURCE, _command(), ())
    return found if isinstance(found, str) else None


@cache
def library_of(source: str, **macros: object) -> ctypes.CDLL | None:
    """None, with a warning, if it cannot be built."""
    found = _load(source, _command(), tuple(f"-D{name}={text}" for name, text in macros.items()))
    if isinstance(found, str):
        _warn_once(found)
        return None
    return found


def call(function: Any, *arguments: "int | Tensor | None") -> None:
    """A tensor is passed by its address, so the caller sees to its type and its layout."""
    if function(*map(_as_c, arguments)):
        raise MemoryError("There is no memory left for a convolution.")


def _as_c(argument: "int | Tensor | None") -> ctypes.c_long | ctypes.c_void_p:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _command() -> tuple[str, ...]:
    return *shlex.split(os.environ.get("CC") or "cc"), *FLAGS


@cache
def _warn_once(cause: str) -> None:
    log.warning(NO_COMPILER, cause)


@cache
def _load(source: str, command: tuple[str, ...], macros: tuple[str, ...]) -> ctypes.CDLL | str:
    """The library, or what went wrong, so that a failure is not tried again either."""
    try:
        key = hashlib.sha256(repr((source, command, macros, _target(command))).encode())
        file = cache_root() / "kernels" / f"{key.hexdigest()[:24]}.so"
        with suppress(OSError):
            return _build(file, source, [*command, *macros])
        # A cache that is damaged, read-only or mounted noexec must not change a run's bits.
        with tempfile.TemporaryDirectory() as folder:
            return _build(Path(folder, file.name), source, [*command, *macros])
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().partition("\n")[0]
    except OSError as error:
        cause = error
    return f"{command[0]} is missing or cannot build the kernels ({cause})"


def _build(file: Path, source: str, command: list[str]) -> ctypes.CDLL:
    if not file.exists():
        with replacing(file) as scratch:
            scratch.touch()  # fails here, and not in the compiler, if the folder is read-only
            _run([*command, "-shared", "-fPIC", "-o", str(scratch), "-"], source)
    return ctypes.CDLL(str(file))


@cache
def _target(command: tuple[str, ...]) -> list[str]:
    """The predefined macros, which name the compiler's version and this CPU's instructions."""
    return sorted(_run([*command, "-dM", "-E", "-"], "").splitlines())


def _run(command: list[str], text: str) -> str:
    return subprocess.check_output(command, input=text, stderr=subprocess.PIPE, errors="replace")
