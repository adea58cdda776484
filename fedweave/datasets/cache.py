"""Keeps decoded data sets on disk, written once under a lock and mapped by every process."""

import hashlib
import io
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fedweave.core.files import cache_root, close_cache, make_durable, make_private
from fedweave.datasets.checksum import matches_checksum, write_checksum
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.notes import Note, collecting_notes
from fedweave.datasets.streaming import StreamedSet
from fedweave.errors import UsageError

# Part of every entry's name. Raise it when a source's output or the layout below changes.
CACHE_VERSION = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedSet(ImageSet):
    """A data set whose inputs are mapped from the cache."""

    digest: str  # of the inputs and targets, wherever they came from
    notes: tuple[Note, ...] = ()
    entry: Path | None = None
    sorted_by_class: bool = False  # in the source

    @property
    def metadata(self) -> DataMetadata:
        known = self.classes, self.shape, self.digest, self.pixel_range, self.task
        return DataMetadata(*known, date_orders=self.date_orders)

    def read_files(self) -> list[list[str]]:
        """Return where the training and the test examples are, if each is a file or a line."""
        listed = self.entry and self.entry / "files.json"
        return list(json.loads(listed.read_bytes())) if listed and listed.exists() else []


class CacheEntry:
    """The place of one data set in the cache, which moves when any of its files changes."""

    def __init__(
        self, name: str, files: Iterable[str | Path], variant: str = "", within: Path | None = None
    ) -> None:
        """Locate the entry. `variant` says which data of that name is meant, and how it is read.

        An entry `within` another is removed with it.
        """
        close_cache()
        parent = within.parent if within else cache_root() / "decoded"
        self._family = parent / f"{name}-v{CACHE_VERSION}-{_digest([variant])}"
        self._path = self._family / _digest(map(_stamp, files))

    def open(self) -> CachedSet | None:
        """Return the data set, or None if it is absent or damaged."""
        try:
            return _read(self._path) if matches_checksum(self._path) else None
        except Exception:  # a damaged header can make numpy raise nearly anything
            return None

    def fill(self, decode: Callable[[], StreamedSet]) -> CachedSet:
        """Store what `decode` gives, unless another process has been quicker."""
        with writing_lock(self._family):
            if found := self.open():
                return found
            if self._path.exists():
                log.warning(
                    "The cached examples in %s fail their checksum, and are decoded anew.",
                    self._path,
                )
            # What is there is out of date. A process that has mapped it can go on reading.
            shutil.rmtree(self._family, ignore_errors=True)
            with collecting_notes() as notes:
                data = decode()
            _write(self._path, data, notes)
            return _read(self._path)


def cached(
    name: str, files: Iterable[str | Path], decode: Callable[[], StreamedSet], variant: str = ""
) -> CachedSet:
    """Return what `decode` gives. It runs again only if a file changes or the entry is damaged."""
    entry = CacheEntry(name, files, variant)
    return entry.open() or entry.fill(decode)


@contextmanager
def writing_lock(entry: Path) -> Iterator[None]:
    with writing_to_cache():
        make_private(entry.parent)
        held = FileLock(entry.with_name(f"{entry.name}.lock")).acquire()
    with held:
        yield


@contextmanager
def writing_to_cache() -> Iterator[None]:
    """Report a failed write as the cache's, so that a full disk is not blamed on the data set."""
    try:
        yield
    except OSError as error:
        raise unwritable(error) from error


def unwritable(error: OSError) -> UsageError:
    return UsageError(
        f"The cache at {cache_root()} cannot be written: {error.strerror or error}. "
        "Make room there, or set FEDWEAVE_CACHE to another folder."
    )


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


def _read(entry: Path) -> CachedSet:
    metadata = json.loads((entry / "facts.json").read_bytes())
    train, test = (
        Split(
            _map(entry / f"{split}-images.npy"),
            **{column: np.load(entry / f"{split}-{column}.npy") for column in metadata[split]},
        )
        for split in ("train", "test")
    )
    classes, sites, skipped = (tuple(metadata[key]) for key in ("classes", "sites", "skipped"))
    notes = tuple(Note(*each) for each in metadata["notes"])
    given = metadata["pixel_range"]
    return CachedSet(
        train,
        test,
        classes,
        metadata["digest"],
        notes,
        entry,
        metadata["sorted_by_class"],
        names_test=metadata["names_test"],
        sites=sites,
        date_orders=metadata.get("date_orders", {}),
        absent=tuple(metadata.get("absent", ())),
        task=metadata.get("task", "classes"),
        schema=tuple(
            (name, kind, tuple(names)) for name, kind, names in metadata.get("schema", ())
        ),
        skipped=skipped,
        pixel_range=(given[0], given[1]) if given else None,
    )


def _map(path: Path) -> NDArray[Any]:
    try:
        # Copy-on-write maps share their pages between processes, and torch accepts them.
        images: NDArray[Any] = np.load(path, "c")
    except OSError:  # Linux refuses one that is larger than its memory
        images = np.load(path, "r")
    return images


def _write(entry: Path, data: StreamedSet, notes: list[Note]) -> None:
    """Write the entry whole or not at all. The next writer removes what a killed one leaves."""
    scratch = entry.with_name("partial")
    try:
        with writing_to_cache():
            scratch.mkdir(mode=0o700, parents=True)  # the cache itself may be another user's
            _write_files(scratch, data, notes)
            for file in scratch.iterdir():
                make_durable(file)
            write_checksum(scratch)
            scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def digest_of(data: StreamedSet) -> str:
    """Return the digest that the data would have in the cache."""
    digest = _begin_digest(data)
    for rows, blocks in ((data.index.train, data.train), (data.index.test, data.test)):
        for block in chain(blocks, (values.tobytes() for values in rows.columns.values())):
            digest.update(block)
    return digest.hexdigest()


def _begin_digest(data: StreamedSet) -> "hashlib._Hash":
    """Digest what gives the numbers their meaning. Images of classes need none of it."""
    index = data.index
    is_plain = (data.dtype, index.task) == ("|u1", "classes")
    meaning = [data.dtype, data.shape, index.task, index.schema]
    return hashlib.sha256(b"" if is_plain else json.dumps(meaning).encode())


def _write_files(scratch: Path, data: StreamedSet, notes: list[Note]) -> None:
    # Runs store this digest, so what it covers, and in which order, must not change.
    digest, index = _begin_digest(data), data.index
    splits = {"train": (index.train, data.train), "test": (index.test, data.test)}
    for name, (rows, blocks) in splits.items():
        with (scratch / f"{name}-images.npy").open("wb") as file:
            shape = (len(rows), *data.shape)
            header = {"descr": data.dtype, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                digest.update(block)
                file.write(block)
        for column, values in rows.columns.items():
            digest.update(values.tobytes())
            np.save(content := io.BytesIO(), values)  # its own writing hides why a disk refuses
            (scratch / f"{name}-{column}.npy").write_bytes(content.getvalue())
    for name, identities in zip(splits, data.identities, strict=False):
        np.save(content := io.BytesIO(), identities)
        (scratch / f"{name}-identities.npy").write_bytes(content.getvalue())
    own = ["identities"] if data.identities else []
    if data.files:
        (scratch / "files.json").write_text(json.dumps(data.files))
    metadata = {
        "classes": index.classes,
        "sites": index.sites,
        "task": index.task,
        "schema": index.schema,
        "date_orders": data.date_orders,
        "absent": data.absent,
        "skipped": data.skipped,
        "train": [*index.train.columns, *own],
        "test": [*index.test.columns, *own],
        "digest": digest.hexdigest(),
        "notes": notes,
        "pixel_range": data.pixel_range,
        "sorted_by_class": data.sorted_by_class,
        "names_test": data.names_test,
    }
    (scratch / "facts.json").write_text(json.dumps(metadata))
