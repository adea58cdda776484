"""Keeps a table as one array, and turns raw inputs and targets into what a network takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.images import Schema, Split
from fedweave.datasets.strata import Data
from fedweave.datasets.tables.table import Column


def as_array(columns: Mapping[str, Column], rows: int) -> tuple[NDArray[np.float64], Schema]:
    """Return a table's columns as rows × columns, and what `columns_of` needs to undo that."""
    values = np.empty((rows, len(columns)))
    for at, column in enumerate(columns.values()):
        values[:, at] = column.values
    return values, tuple((name, each.kind, each.names) for name, each in columns.items())


def columns_of(schema: Schema, values: NDArray[Any]) -> dict[str, Column]:
    """Return the columns of some raw rows, such as `data.train.images[rows]`. Others have none."""
    columns = {}
    for at, (name, kind, names) in enumerate(schema):
        column = Column(kind, values[:, at], names)
        is_coded = column.is_categorical
        columns[name] = (
            replace(column, values=column.values.astype(np.int64)) if is_coded else column
        )
    return columns


def encoded(data: Data, encoding: Encoding | None) -> Data:
    """Return the data as a network takes it: in float32, and on the scales of `encoding`."""
    if encoding is None:
        return data

    def encode(split: Split) -> Split:
        inputs = split.images
        if data.schema:
            inputs = encoding.encode(columns_of(data.schema, inputs), len(split))
        elif encoding.channels:
            inputs = encoding.encode_signals(inputs)
        return replace(split, images=inputs, labels=encoding.scale_targets(split.labels))

    train = encode(data.train)
    test = train if data.test is data.train else encode(data.test)
    return replace(data, train=train, test=test, schema=())
