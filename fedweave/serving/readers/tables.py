"""Reads raw rows by the names and the kinds of the columns that a model was trained on."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.encoding.encoding import COLUMN_LIMIT, Encoding, Feature, Floats
from fedweave.datasets.for_model import check_absent, needed_columns
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import collecting_notes, refuse_doubts
from fedweave.datasets.sources.own import find_path
from fedweave.datasets.tables.table import Column, column_key
from fedweave.errors import UsageError, describe_os_error
from fedweave.serving.readers.base import Found, Reader

if TYPE_CHECKING:
    from fedweave.datasets.tables.reading import Features

BATCH = 1024
ROLES = ("client_column", "split_column", "group_column")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableReader(Reader):
    absent: Sequence[str] = ()  # the columns that a table may lack
    keys: Mapping[str, Any] = field(default_factory=dict)  # of `dataset`, beside the run's

    source = "table"

    def expecting(self, absent: Sequence[str], **keys: Any) -> Self:
        return replace(self, absent=absent, keys=keys)

    def checked(self, dataset: DatasetSettings, typed: Collection[str]) -> DatasetSettings:
        """Let a table do without the run's columns of sites, splits and subjects."""
        path = find_path(dataset)
        header = set(map(column_key, self._features(path, str(path), dataset).header))
        named = {key: getattr(dataset, key) for key in ROLES if key not in typed}
        gone = {key: None for key, name in named.items() if name and column_key(name) not in header}
        if "group_column" in gone:
            log.warning(
                "%s has no column %s, so subjects are not known.", path, dataset.group_column
            )
        return dataset.model_copy(update=gone)

    def open(self, paths: Sequence[str]) -> Iterator[Found]:
        return (self._find(Path(path), path) for path in paths)

    def read(self, examples: Any) -> Iterable[Floats]:
        if isinstance(examples, str | Path):
            return self._find(Path(examples), str(examples)).batches
        if isinstance(examples, Mapping):
            if any(np.isscalar(each) or each is None for each in examples.values()):
                raise UsageError("Give a list of rows, even if there is only one.")
        elif not hasattr(examples, "columns"):
            if not (rows := list(examples)):
                return []
            examples = self._by_column(rows)
        return self._find(examples, "The table").batches

    @property
    def _encoding(self) -> Encoding:
        assert self.model.encoding
        return self.model.encoding

    def _find(self, source: Any, name: str) -> Found:
        usual = self.usual_dataset()
        added = {
            key: (getattr(usual, key) or {}) | (self.keys.get(key) or {})
            for key in ("types", "missing")
        }
        with collecting_notes() as notes:
            rows = self._features(source, name, usual.model_copy(update={**self.keys, **added}))
        refuse_doubts(notes)
        for note in notes:  # all, since a row that is left out gets no answer
            log.warning("%s", note.text)
        return Found(
            {"row": rows.lines.tolist(), **rows.ids}, self._encode(rows.columns, len(rows))
        )

    def _features(self, source: Any, name: str, settings: DatasetSettings) -> "Features":
        from fedweave.datasets.tables.reading import read_features

        try:
            rows = read_features(source, needed_columns(self._encoding), settings)
        except OSError as error:
            raise UsageError(f"{name} cannot be read: {describe_os_error(error)}.") from error
        check_absent(self._encoding, rows.absent, self.absent, name, rows.header)
        for each in self._encoding.features:
            if each.name in rows.columns:
                _warn_of_strange_values(each, rows.columns[each.name])
        return rows

    def _encode(self, columns: Mapping[str, Column], count: int) -> Iterator[Floats]:
        for start in range(0, count, BATCH):
            part = {name: each.take(slice(start, start + BATCH)) for name, each in columns.items()}
            yield self._encoding.encode(part, min(BATCH, count - start))

    def _by_column(self, rows: list[Any]) -> dict[str, list[Any]]:
        """Turn rows into columns. A row may leave a key out, unless it seems to misspell it."""
        if not all(isinstance(row, Mapping) for row in rows):
            raise UsageError(
                "This model takes columns by name: give a DataFrame, an Arrow table, or a list "
                "of dicts."
            )
        spelling = {key: column_key(str(key)) for key in {key for row in rows for key in row}}
        rows = [{spelling[key]: value for key, value in row.items()} for row in rows]
        needed = {column_key(name): name for name in needed_columns(self._encoding)}
        strays = {*spelling.values()} - needed.keys() - set.intersection(*map(set, rows))
        for number, row in enumerate(rows):
            if own := sorted(strays & row.keys()):
                lacking = [name for key, name in needed.items() if key not in row]
                check_absent(self._encoding, lacking, self.absent, f"Row {number}", own)
        return {key: [row.get(key) for row in rows] for key in sorted({*spelling.values()})}


def _warn_of_strange_values(feature: Feature, column: Column) -> None:
    """Tell of values that training has not prepared the model for, as in another unit."""
    if feature.scale:
        is_odd = np.abs(feature.scale.standardize(column.values, COLUMN_LIMIT)) == COLUMN_LIMIT
        what = f"lie {COLUMN_LIMIT:g} deviations or more from the training mean, and are clipped"
    elif feature.categories:
        known = set(feature.categories)
        new = {at: name for at, name in enumerate(column.names) if name not in known}
        is_odd = np.isin(column.values, list(new))
        what = f"have a category that was rare or absent in training: {some_of([*new.values()])}"
    else:
        return
    if is_odd.any():
        log.warning("In %r, %d of %d rows %s.", feature.name, is_odd.sum(), len(is_odd), what)
