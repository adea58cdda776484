"""Reads `{"train": [[row, ...], ...], "validation": [...], "test": [...]}`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fedweave.datasets.images import ImageSet
from fedweave.datasets.partition import SPLITS, Rows
from fedweave.errors import UsageError
from fedweave.settings.values import suggest

LARGEST_ROW = 2**53


def read_partition_file(path: Path) -> dict[str, list[Rows]]:
    """The splits that the file has, `train` always among them. No row is given out twice."""
    content = _read_json(path)
    if not isinstance(content, dict) or "train" not in content:
        raise UsageError(f'{path} should hold {{"train": [[row, ...], ...], "test": [...]}}.')
    for key in content.keys() - SPLITS:
        # Notes such as "alpha" may stay, but a misspelt split must not be skipped in silence.
        if isinstance(content[key], list) and any(isinstance(item, list) for item in content[key]):
            hint = suggest(key.lower(), SPLITS) or f" The splits are {', '.join(SPLITS)}."
            raise UsageError(f'{path}: "{key}" is not a split.{hint}')
    splits = {
        split: _read_split(content[split], f'{path}: "{split}"')
        for split in SPLITS
        if split == "train" or content.get(split) is not None
    }
    clients = len(splits["train"])
    if not clients:
        raise UsageError(f'{path}: "train" lists no client.')
    for split, lists in splits.items():
        if not lists:
            splits[split] = [np.empty(0, np.int64)] * clients
        elif len(lists) != clients:
            raise UsageError(f'{path}: "train" has {clients} clients but "{split}" {len(lists)}.')
    _check_unique(splits["train"] + splits.get("validation", []), "training", path)
    _check_unique(splits.get("test", []), "test", path)
    return splits


def read_within(
    path: Path, data: ImageSet, train_limit: int, test_limit: int
) -> dict[str, list[Rows]]:
    """The file's splits, without the rows beyond the limits."""
    splits = read_partition_file(path)
    for split, lists in splits.items():
        source, limit = (data.test, test_limit) if split == "test" else (data.train, train_limit)
        if (highest := max(rows.max(initial=0) for rows in lists)) >= len(source):
            raise UsageError(
                f'{path}: "{split}" names row {highest}, but the data has rows 0 to '
                f"{len(source) - 1}. Was the file made for another data set?"
            )
        splits[split] = [rows[rows < limit] for rows in lists]
    if not any(map(len, splits["train"])):
        raise UsageError(f"{path} gives no client any training row within the data set's limits.")
    return splits


def _read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) != len(pairs):
            raise ValueError("a key stands twice")
        return dict(pairs)

    try:
        # Given bytes, json recognizes UTF-16 and byte-order marks.
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise UsageError(f"The partition file {path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error


def _read_split(lists: Any, where: str) -> list[Rows]:
    if not isinstance(lists, list) or not all(isinstance(rows, list) for rows in lists):
        raise UsageError(f"{where} should hold one list of row numbers for each client.")
    for client, rows in enumerate(lists):
        for row in rows:
            if type(row) not in (int, float) or not 0 <= row < LARGEST_ROW or row % 1:
                raise UsageError(
                    f"{where} of client {client} holds {json.dumps(row)[:40]}, "
                    "which is not a row number (a whole number from 0)."
                )
    return [np.array(rows, np.int64) for rows in lists]


def _check_unique(lists: list[Rows], kind: str, path: Path) -> None:
    if lists:
        rows, uses = np.unique(np.concatenate(lists), return_counts=True)
        if (uses > 1).any():
            raise UsageError(f"{path} gives out {kind} row {rows[uses > 1][0]} more than once.")
