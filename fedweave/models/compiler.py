"""Compiles the C kernels once for each source, compiler and CPU, and keeps them in the cache."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from functools import cache

from fedweave.files import cache_root, replacing
from fedweave.models.native_source import SOURCE

NATIVE_MODELS = ("lenet5", "cnn4")
# The source is in vectors already, and GCC's vectorizer would push its sums out of the registers.
FLAGS = ("-O2", "-fno-tree-vectorize", "-march=native", "-ffp-contract=fast", "-x", "c")
NO_COMPILER = (
    "train.native: %s, so torch's slower ones run, with other last bits. "
    "Install GCC or Clang, or name it in CC."
)


class CompilerError(Exception):
    """Why there are no kernels."""


def compiler_obstacle() -> str | None:
    """None if the kernels can be had here."""
    try:
        load_kernels(CHANNELS=1, HEIGHT=2, WIDTH=2, FILTERS=1, SIDE=1)
    except CompilerError as error:
        return str(error)
    return None


def load_kernels(**sizes: int) -> ctypes.CDLL:
    command = (*shlex.split(os.environ.get("CC") or "cc"), *FLAGS)
    found = _load(command, tuple(f"-D{name}={size}" for name, size in sizes.items()))
    if isinstance(found, str):
        raise CompilerError(f"{command[0]} is missing or cannot build the kernels ({found})")
    return found


@cache
def _load(command: tuple[str, ...], macros: tuple[str, ...]) -> ctypes.CDLL | str:
    """The library, or what went wrong, so that a failure is not tried again either."""
    try:
        key = hashlib.sha256(repr((SOURCE, command, macros, _target(command))).encode())
        file = cache_root() / "kernels" / f"{key.hexdigest()[:24]}.so"
        if not file.exists():
            with replacing(file) as scratch:
                _run([*command, *macros, "-shared", "-fPIC", "-o", str(scratch), "-"], SOURCE)
        return ctypes.CDLL(str(file))
    except subprocess.CalledProcessError as error:
        return str(error.stderr.strip().partition("\n")[0])
    except OSError as error:
        return str(error)


@cache
def _target(command: tuple[str, ...]) -> list[str]:
    """The predefined macros, which name the compiler's version and this CPU's instructions."""
    return sorted(_run([*command, "-dM", "-E", "-"], "").splitlines())


def _run(command: list[str], text: str) -> str:
    return subprocess.check_output(command, input=text, stderr=subprocess.PIPE, errors="replace")
