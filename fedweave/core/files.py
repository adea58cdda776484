"""Finds the cache, locks and closes folders, and writes files that are whole or absent."""

import json
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

PARTIAL_FILES = ".*.partial"
OTHERS_RIGHTS = stat.S_IRWXG | stat.S_IRWXO
BLOCK_BYTES = 2**18  # stays in the CPU's cache between reading and summing


def cache_root() -> Path:
    if chosen := os.environ.get("FEDWEAVE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedweave"


def close_cache() -> None:
    """Close the cache's folders. Its root may be one that the user keeps other things in."""
    for name in ("decoded", "downloads"):
        close_to_others(cache_root() / name)


def close_to_others(path: Path) -> bool:
    """Take all rights to `path` from other users, if it is ours. Tell whether they have none."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & OTHERS_RIGHTS:
            path.chmod(mode & ~OTHERS_RIGHTS)
        return not path.stat().st_mode & OTHERS_RIGHTS
    return False


def make_private(folder: Path) -> None:
    """Make a folder for this user alone, or close the one that is there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    close_to_others(folder)


def append_private(path: Path, text: str) -> None:
    """Add text to a log that only this user can read, and wait until it is on the disk."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    with naming_in_errors(path), open(path, "a+b", opener=opener) as file:
        size = file.seek(0, os.SEEK_END)
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a kill or a full disk
        file.write((b"\n" if is_cut else b"") + text.encode(errors="backslashreplace"))
        file.flush()
        os.fsync(file.fileno())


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
        with naming_in_errors(path):
            yield scratch
            if durable:
                make_durable(scratch)
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def naming_in_errors(path: Path) -> Iterator[None]:
    """Put the file's name into an error from writing to it, which otherwise lacks one."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = error.filename or str(path)
        raise


def checksum_of(path: Path, start: int = 0) -> int:
    """Return the CRC-32 of a file's bytes from `start` on."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def checksum_of_json(content: object, before: int = 0) -> int:
    """Return the CRC-32 of the values, so that other line ends or indents are no damage."""
    return zlib.crc32(json.dumps(content).encode(), before)


def make_durable(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def link_or_copy(file: Path, copy: Path) -> None:
    """Link a tensor file, which is only ever replaced whole. Copy any other, as it may grow."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".safetensors":
        try:
            return copy.hardlink_to(file)
        except OSError:  # another file system, or one without links
            pass
    shutil.copyfile(file, copy)
    return make_durable(copy)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
