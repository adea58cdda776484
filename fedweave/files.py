"""The cache's place, locks, and files that are whole or absent whenever the process is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


def cache_root() -> Path:
    if chosen := os.environ.get("FEDWEAVE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedweave"


@contextmanager
def locked(lock_file: Path, if_busy: Exception, timeout: float = 0) -> Iterator[None]:
    """Keep other processes out of a folder. The operating system frees the lock of a killed one."""
    try:
        held = FileLock(lock_file).acquire(timeout)
    except Timeout:
        raise if_busy from None
    with held:
        yield


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` once it is whole.

    Unless it is `durable`, it outlasts a kill but not a power cut, until `make_durable`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        if durable:
            make_durable(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def make_durable(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
