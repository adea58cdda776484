"""Takes from a data set what an agreement needs: its schema, and one site's training rows."""

import numpy as np

from fedweave.datasets.encoded import columns_of
from fedweave.datasets.encoding.questions import Sample, Schema
from fedweave.datasets.identities import identities_of
from fedweave.datasets.images import ImageSet, Rows
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.tables.table import Column, Kind
from fedweave.datasets.units import number_units


def kinds_of(data: ImageSet) -> dict[str, Kind]:
    return {name: kind for name, kind, _ in data.schema}


def schema_of(data: DataMetadata, kinds: dict[str, Kind]) -> Schema:
    """Say what there is to encode in data whose columns, if it has any, are of these kinds."""
    return Schema(
        kinds=kinds,
        channels=data.shape[0] if data.inputs.kind == "signal" else 0,
        targets=len(data.classes) if data.task == "regression" else 0,
    )


def sample_of(data: ImageSet, rows: Rows, schema: Schema, min_subjects: int) -> Sample:
    """Return what the schema names of these rows of the raw training split."""
    train = data.train
    inputs = train.images[rows] if schema.kinds or schema.channels else np.empty(0)
    columns = columns_of(data.schema, inputs) if schema.kinds else {}
    for name in schema.kinds.keys() - columns.keys():
        missing = np.nan if name in schema.numeric else -1
        columns[name] = Column(schema.kinds[name], np.full(len(rows), missing))
    return Sample(
        schema,
        number_units(identities_of(train)["subject"][rows]),
        columns,
        inputs if schema.channels else None,
        train.labels[rows] if schema.targets else None,
        min_subjects,
    )
