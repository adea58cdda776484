"""Reads the cells of Parquet files and of tables in memory, which have types of their own.

Their values become text without loss, so that a column means the same in any format.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedweave.datasets.notes import warn
from fedweave.datasets.tables.cells import Sheet
from fedweave.datasets.tables.limits import check_size
from fedweave.errors import UsageError

TEXT = pa.large_string()
TICKS_IN_AN_HOUR = {"s": 3.6e3, "ms": 3.6e6, "us": 3.6e9, "ns": 3.6e12}


def read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as opened:
            file = pq.ParquetFile(opened)
            check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            return sheet_of(file.read(use_threads=False), str(path))
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from error


def sheet_of(table: Any, name: str) -> Sheet:
    """Take an Arrow table, a DataFrame, or a mapping from names to columns."""
    if not isinstance(table, pa.Table):
        arrays = {str(heading): _array(values) for heading, values in table.items()}
        if len({len(each) for each in arrays.values()}) > 1:
            raise UsageError(f"The columns of {name} differ in length.")
        table = pa.table(arrays)
    columns = [
        each
        for heading, values in zip(table.column_names, table.columns, strict=True)
        for each in _flattened(heading, values.combine_chunks(), name)
    ]
    check_size(name, len(table), len(columns))
    texts = ((heading, _text(values)) for heading, values in columns)
    return Sheet.of(name, texts, np.arange(len(table)) + 1)


def _array(values: Any) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # such as numbers, with `?` among them
        return pa.array(["" if value is None else str(value) for value in values])


def _flattened(heading: str, values: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Make a column of each field of a record, and of each place in a vector."""
    kind = values.type
    if pa.types.is_struct(kind):
        for part, field in zip(values.flatten(), kind, strict=True):
            yield from _flattened(f"{heading}.{field.name}", part, name)
    elif pa.types.is_dictionary(kind):
        yield from _flattened(heading, values.dictionary_decode(), name)
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _flattened(heading, values.storage, name)
    elif pa.types.is_map(kind) or not (pa.types.is_nested(kind) or _is_plain(values)):
        warn(f"The column {heading!r} of {name} holds {kind}, and is left out.")
    elif not pa.types.is_nested(kind):
        yield heading, values
    elif (length := _vector_length(values)) is not None:
        check_size(name, len(values), length)
        for at in range(length):
            yield from _flattened(f"{heading}[{at}]", pc.list_element(values, at), name)
    elif pa.types.is_nested(kind.value_type) or pa.types.is_floating(kind.value_type):
        warn(f"The column {heading!r} of {name} holds lists of varying length, and is left out.")
    else:
        joined = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
        yield heading, pc.binary_join_element_wise("[", joined, "]", "")


def _vector_length(lists: Any) -> int | None:
    """Return the length that all lists have, unless they are lists of names."""
    lengths = pc.unique(pc.list_value_length(lists).drop_null()).to_pylist()
    is_text = lists.type.value_type in (pa.string(), TEXT)
    return int(lengths[0]) if len(lengths) == 1 and not is_text else None


def _is_plain(values: Any) -> bool:
    """Tell text, which some writers store as bytes, from other bytes."""
    if "binary" in str(values.type):
        try:
            values.cast(TEXT)
        except pa.ArrowInvalid:
            return False
    return True


def _text(values: Any) -> Any:
    kind = values.type
    if pa.types.is_duration(kind):
        values = pc.divide(
            values.cast(pa.int64()).cast("f8", safe=False), TICKS_IN_AN_HOUR[kind.unit]
        )
    elif pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp(kind.unit))  # in UTC
    return values.cast(TEXT)
