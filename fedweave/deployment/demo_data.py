"""Writes a simulated client's examples as a device's own data, for `deploy demo`."""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.encoded import columns_of
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.tables.table import Column, column_key

Splits = Mapping[str, Split]
"""A client's raw examples under `train`, `val` and `test`."""
Keys = dict[str, Any]
"""The table [dataset] of its device.toml."""

MILLISECONDS_IN_A_DAY = 86_400_000


def write_device_data(folder: Path, data: ImageSet, splits: Splits, run: DatasetSettings) -> Keys:
    """Write the examples, and return the keys that read them again."""
    held = {name: split for name, split in splits.items() if len(split)}
    return {"test_share": 0} | WRITERS[data.inputs.kind](folder, data, held, run)


def keys_of_server(data: ImageSet) -> dict[str, Any]:
    """Return the keys of `dataset=devices` that keep the inputs as they are."""
    if data.inputs.kind != "image":
        return {"kind": data.inputs.kind}
    height, width, channels = data.shape
    return {"size": (height, width), "channels": channels}


def _write_images(folder: Path, data: ImageSet, splits: Splits, run: DatasetSettings) -> Keys:
    """Write an npz file, or else files and a list, in which several targets keep their names."""
    if data.train.labels.ndim == 1:
        return _write_arrays(folder, data, splits, run)
    (folder / "data").mkdir()
    with (folder / "data/list.csv").open("w", encoding="utf-8", newline="") as file:
        (listed := csv.writer(file)).writerow(["image file", "of split", *data.classes])
        for name, split in splits.items():
            for row, pixels in enumerate(split.images):
                image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
                image.save(folder / "data" / (own := f"{name}-{row}.png"))
                listed.writerow([own, name, *split.labels[row].tolist()])
    columns = {"image_column": "image file", "split_column": "of split"}
    return {"name": "folder", "path": "data/list.csv", "label_column": data.classes, **columns}


def _write_arrays(folder: Path, data: ImageSet, splits: Splits, run: DatasetSettings) -> Keys:
    arrays: dict[str, NDArray[Any]] = {}
    for name, split in splits.items():
        arrays |= {f"x_{name}": split.images, f"y_{name}": _targets(data, split)}
    np.savez(folder / "data.npz", allow_pickle=False, **arrays)
    keys = {"name": "npz", "path": "data.npz", "exact_names": True, "kind": data.inputs.kind}
    return keys | ({"ignore": "axis_order"} if "axis_order" in (run.ignore or ()) else {})


def _write_table(folder: Path, data: ImageSet, splits: Splits, run: DatasetSettings) -> Keys:
    import pyarrow as pa
    import pyarrow.parquet as pq

    parts = splits.values()
    rows = Split(
        np.concatenate([each.images for each in parts]),
        np.concatenate([each.labels for each in parts]),
    )
    columns = columns_of(data.schema, rows.images)
    table = {name: _cells(each) for name, each in columns.items()}

    def add(name: str, values: NDArray[Any]) -> str:
        while column_key(name) in map(column_key, table):
            name = f"own {name}"
        table[name] = values
        return name

    targets = _targets(data, rows).reshape(len(rows), -1).T
    names = data.classes if rows.labels.ndim > 1 else ["class"]
    keys = {
        "label_column": [add(name, values) for name, values in zip(names, targets, strict=True)],
        "split_column": add("split", np.repeat(list(splits), list(map(len, parts)))),
        "types": {name: each.kind for name, each in columns.items()},
        "min_subjects": run.min_subjects,
    }
    known = [each.identities["subject"] for each in parts if each.identities is not None]
    if known and (subjects := np.concatenate(known)).any():
        keys["group_column"] = add("subject", np.array([f"s{n:x}" if n else "" for n in subjects]))
    arrays = {name: pa.array(values, from_pandas=True) for name, values in table.items()}
    pq.write_table(pa.table(arrays), folder / "data.parquet")
    exact = {} if run.exact_names is None else {"exact_names": run.exact_names}
    return {"name": "table", "path": "data.parquet", **keys, **exact}


def _targets(data: ImageSet, split: Split) -> NDArray[Any]:
    return np.array(data.classes)[split.labels] if split.labels.ndim == 1 else split.labels


def _cells(column: Column) -> NDArray[Any]:
    if column.is_categorical:
        return np.array([*column.names, None], object).take(column.values)  # −1 is missing
    if column.kind == "date":
        return np.array((column.values * MILLISECONDS_IN_A_DAY).round(), "datetime64[ms]")
    return column.values


WRITERS: dict[str, Callable[[Path, ImageSet, Splits, DatasetSettings], Keys]] = {
    "image": _write_images,
    "signal": _write_arrays,
    "table": _write_table,
}
