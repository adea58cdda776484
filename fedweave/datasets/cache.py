"""Decoded data sets on disk: written once under a lock, then mapped by every process."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedweave.datasets.decoding import Pixels
from fedweave.datasets.images import ImageSet, Split
from fedweave.errors import UsageError
from fedweave.files import cache_root

# Part of every entry's name. Raise it when a source's output or the layout below changes.
CACHE_VERSION = 2


@dataclass(frozen=True)
class CachedSet(ImageSet):
    digest: str  # of the pixels and labels, wherever they came from


def cached(
    name: str, files: Iterable[str | Path], decode: Callable[[], ImageSet], variant: str = ""
) -> CachedSet:
    """The result of `decode`, which runs again only when one of the files changes.

    `variant` says which data of that name is meant, and how it is decoded.
    """
    family = cache_root() / "decoded" / f"{name}-v{CACHE_VERSION}-{_digest([variant])}"
    entry = family / _digest(map(_stamp, files))
    if found := _open(entry):
        return found
    with writing_lock(family):
        if found := _open(entry):  # another process was first
            return found
        # What is there is out of date. A process that has mapped it can go on reading.
        shutil.rmtree(family, ignore_errors=True)
        _write(entry, decode())
        return _read(entry)


def writing_lock(entry: Path) -> FileLock:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The cache at {cache_root()} cannot be written: {error.strerror}. "
            "Set FEDWEAVE_CACHE to another folder."
        ) from error
    return FileLock(entry.with_name(f"{entry.name}.lock"))


def _stamp(file: str | Path) -> str:
    try:
        status = os.stat(file)  # noqa: PTH116 (making a Path takes longer than this call)
    except OSError:  # the source will name it
        return f"{file}"
    # Copying and unpacking can keep a file's size and its time of writing, but not its ctime.
    return f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(os.fsencode(f"{text}\0"))
    return digest.hexdigest()[:16]


def _open(entry: Path) -> CachedSet | None:
    try:
        return _read(entry)
    except (OSError, ValueError, EOFError):  # absent or damaged: either way it is decoded anew
        return None


def _read(entry: Path) -> CachedSet:
    facts = json.loads((entry / "facts.json").read_bytes())
    train, test = (
        Split(
            _map(entry / f"{split}-images.npy"),
            **{column: np.load(entry / f"{split}-{column}.npy") for column in facts[split]},
        )
        for split in ("train", "test")
    )
    classes, sites, skipped = (tuple(facts[key]) for key in ("classes", "sites", "skipped"))
    return CachedSet(train, test, classes, facts["digest"], sites=sites, skipped=skipped)


def _map(path: Path) -> Pixels:
    try:
        # Copy-on-write maps share their pages between processes, and torch accepts them.
        images: Pixels = np.load(path, "c")
    except OSError:  # Linux refuses one that is larger than its memory
        images = np.load(path, "r")
    return images


def _write(entry: Path, data: ImageSet) -> None:
    scratch = entry.with_name("partial")
    scratch.mkdir(parents=True)
    digest = hashlib.sha256()
    facts = {"classes": data.classes, "sites": data.sites, "skipped": data.skipped}
    for name, split in (("train", data.train), ("test", data.test)):
        with (scratch / f"{name}-images.npy").open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": split.images.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for block in split.blocks():
                digest.update(block)
                file.write(block)
        columns = {"labels": split.labels, "sites": split.sites, "held_out": split.held_out}
        present = {column: values for column, values in columns.items() if values is not None}
        for column, values in present.items():
            digest.update(values.tobytes())
            np.save(scratch / f"{name}-{column}.npy", values)
        facts[name] = tuple(present)
    (scratch / "facts.json").write_text(json.dumps(facts | {"digest": digest.hexdigest()}))
    scratch.rename(entry)
