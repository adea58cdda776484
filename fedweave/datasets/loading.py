"""Loads the data set that the `dataset.*` keys name, from the cache or else from its files."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings, TaskName
from fedweave.datasets.benchmarks import NAMES, load_benchmark
from fedweave.datasets.cache import CachedSet, CacheEntry, cached
from fedweave.datasets.listing import Listing, Source
from fedweave.datasets.notes import Note, collecting_notes, repeat
from fedweave.datasets.numbering import sites_of, task_of
from fedweave.datasets.sources.npz import holds_signals
from fedweave.datasets.sources.own import find_path, find_source
from fedweave.datasets.splits import assemble
from fedweave.datasets.streaming import StreamedSet
from fedweave.errors import UsageError

log = logging.getLogger(__name__)
_found: ContextVar[dict[str, "CachedSet | _Undecoded"]] = ContextVar("found")


@contextmanager
def listing_once() -> Iterator[None]:
    """List each data set's files only once in this block. Later changes to them go unseen."""
    token = _found.set({})
    try:
        yield
    finally:
        _found.reset(token)


def load_dataset(settings: DatasetSettings) -> CachedSet:
    """Return every row of the data set. The limits are applied when it is partitioned."""
    data = _find(settings)
    if isinstance(data, _Undecoded):
        data = _found.get({})[repr(settings)] = data.decode()
    return data


def site_names(settings: DatasetSettings) -> tuple[str, ...]:
    """Return the sites that the data names, from its listing."""
    if settings.name not in OWN_SOURCES:
        return ()
    sites = _find(settings).sites
    # A site whose images are all corrupt is no site.
    return load_dataset(settings).sites if sites and settings.skip_corrupt else sites


def task_in(settings: DatasetSettings) -> TaskName:
    """Return the task that the data's targets make, from its listing."""
    return _find(settings).task if settings.name in OWN_SOURCES else "classes"


def with_kind(settings: DatasetSettings) -> DatasetSettings:
    """Fill in `dataset.kind`, if an .npz file can hold nothing but signals."""
    if settings.name != "npz" or settings.kind:
        return settings
    with _explaining_failures(settings, []):
        are_signals = holds_signals(find_path(settings), settings)
    return settings.model_copy(update={"kind": "signal"}) if are_signals else settings


def _find(settings: DatasetSettings) -> "CachedSet | _Undecoded":
    found, key = _found.get({}), repr(settings)
    if key not in found:
        with collecting_notes() as notes, _explaining_failures(settings, notes):
            if settings.name in OWN_SOURCES:
                found[key] = _find_own(with_kind(settings), notes)
            elif settings.name in NAMES:
                found[key] = _with_notes(load_benchmark(settings), notes)
            else:
                raise UsageError(
                    f"dataset={settings.name} has no data to read here: "
                    "devices keep their data to themselves."
                )
    return found[key]


def _find_own(settings: DatasetSettings, notes: list[Note]) -> "CachedSet | _Undecoded":
    path = find_path(settings)
    keys = settings.model_dump(exclude={"path", "train_limit", "test_limit"})
    if settings.name == "table":  # which has nothing to decode, and so is stored at once
        return _with_notes(_load_table(path, settings, f"{path} {keys}"), notes)
    source = find_source(path, settings)
    entry = CacheEntry(settings.name, source.files, f"{path} {keys}")
    data = entry.open()
    return _with_notes(data, notes) if data else _Undecoded(settings, source, entry, notes)


def _load_table(path: Path, settings: DatasetSettings, variant: str) -> CachedSet:
    from fedweave.datasets.tables.reading import read_table, table_files  # images need no pyarrow

    def assemble() -> StreamedSet:
        from fedweave.datasets.measurements import assemble_table  # nor cached data SciPy

        return assemble_table(read_table(path, settings, settings.columns), settings)

    return cached(settings.name, table_files(path, settings), assemble, variant)


@dataclass
class _Undecoded:
    """The user's own data, whose files are found but which the cache does not hold."""

    settings: DatasetSettings
    source: Source[Listing]
    entry: CacheEntry
    search_notes: list[Note]

    @cached_property
    def sites(self) -> tuple[str, ...]:
        with collecting_notes(), _explaining_failures(self.settings, self.search_notes):
            return sites_of(self._listing[0], self.settings)

    @property
    def task(self) -> TaskName:
        with _explaining_failures(self.settings, self.search_notes):
            return task_of(self._listing[0])

    def decode(self) -> CachedSet:
        with _explaining_failures(self.settings, self.search_notes):
            return _with_notes(self.entry.fill(self._assemble), self.search_notes)

    @cached_property
    def _listing(self) -> tuple[Listing, list[Note]]:
        with collecting_notes() as notes:
            return self.source.read(), notes

    def _assemble(self) -> StreamedSet:
        listing, notes = self._listing
        repeat(notes)
        if not listing.signals:
            return assemble(listing, self.settings)
        from fedweave.datasets.measurements import assemble_signals  # cached data needs no SciPy

        return assemble_signals(listing, self.settings)


def _with_notes(data: CachedSet, search_notes: list[Note]) -> CachedSet:
    """Add the notes of the search for the files, which the cache does not keep."""
    return replace(data, notes=tuple(dict.fromkeys((*search_notes, *data.notes))))


@contextmanager
def _explaining_failures(settings: DatasetSettings, notes: list[Note]) -> Iterator[None]:
    """Log the warnings so far on a refusal, since a doubt about the encoding may explain it."""
    try:
        yield
    except (UsageError, OSError) as error:
        for doubt in (each for each in notes if each.is_warning):
            log.warning("%s", doubt.text)
        if isinstance(error, UsageError):
            raise
        place = f" from {settings.path}" if settings.path else ""
        raise UsageError(f"dataset={settings.name} cannot be loaded{place}: {error}") from error
