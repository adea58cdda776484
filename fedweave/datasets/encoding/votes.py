"""Finds the names of the common categories from a sum, without showing which site has which.

A site votes only for the categories that enough of its own subjects have, so nothing of a rare one
leaves it. Its votes go into an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011).
The sum of such tables is the table of all votes, and the names can be read back from it.
"""

import hashlib
import struct
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.tables.table import Column

Votes = dict[tuple[int, bytes], int]
"""The number of subjects, by the column's position and the category's name."""

MOST_CATEGORIES = 100  # of a column; the others count as rare
LENGTH_STEP, LENGTHS = 16, 16  # so a name has at most 256 bytes, or it counts as rare
PARTS = 3  # of a table; a vote goes into one cell of each
HEAD = struct.Struct("<IH")  # the column's position and the name's length
CHECK_BYTES = 8


def common_categories(column: Column, units: NDArray[np.int64], fewest: int) -> dict[bytes, int]:
    """Count the subjects of each category that at least `fewest` have."""
    known, size = ~column.is_missing, max(len(column.names), 1)
    pairs = np.unique(units[known] * size + column.values[known])
    codes, counts = np.unique(pairs % size, return_counts=True)
    common = zip(codes[counts >= fewest], counts[counts >= fewest].tolist(), strict=True)
    named = {column.names[code].encode(errors="replace"): count for code, count in common}
    return commonest({name: n for name, n in named.items() if len(name) <= LENGTH_STEP * LENGTHS})


def commonest(counts: Mapping[bytes, int]) -> dict[bytes, int]:
    names = sorted(counts, key=lambda name: (-counts[name], name))
    return {name: counts[name] for name in names[:MOST_CATEGORIES]}


def count_lengths(votes: Votes) -> NDArray[np.int64]:
    """Count the votes by the length of their names, from which a table is sized."""
    steps = [max(len(name) - 1, 0) // LENGTH_STEP for _, name in votes]
    return np.bincount(np.array(steps, np.int64), minlength=LENGTHS)


def table_shape(cells: int, name_bytes: int) -> tuple[int, int]:
    """Return the shape of a table. A cell sums a count, and a vote in pieces of two bytes."""
    return PARTS * cells, 1 + (HEAD.size + name_bytes + CHECK_BYTES) // 2


def table_of(votes: Votes, cells: int, name_bytes: int) -> NDArray[np.int64]:
    table = np.zeros(table_shape(cells, name_bytes), np.int64)
    for (column, name), count in votes.items():
        if len(name) <= name_bytes:  # unless the site has come since the lengths were counted
            vote = HEAD.pack(column, len(name)) + name.ljust(name_bytes, b"\0")
            places, pieces = _entry(vote, cells)
            table[places] += count * pieces
    return table


def read_table(table: NDArray[np.int64]) -> Votes | None:
    """Take out each vote that is alone in a cell, until none is left. None if it is too full."""
    table, votes = table.copy(), Votes()
    waiting = np.flatnonzero(table[:, 0]).tolist()
    while waiting:
        cell = table[waiting.pop()].copy()
        if (count := int(cell[0])) <= 0:
            continue
        vote = (cell[1:] // count).astype("<u2").tobytes()[:-CHECK_BYTES]
        places, pieces = _entry(vote, len(table) // PARTS)
        column, length = HEAD.unpack_from(vote)
        key = column, vote[HEAD.size :][:length]
        if np.array_equal(cell, count * pieces) and key not in votes:
            votes[key] = count
            table[places] -= cell
            waiting += places
    return None if table.any() else votes


def _entry(vote: bytes, cells: int) -> tuple[list[int], NDArray[np.int64]]:
    """Return the cells of a vote, and what one subject adds to each."""
    digest = hashlib.sha256(vote + cells.to_bytes(8)).digest()
    numbers = struct.unpack_from(f"<{PARTS}Q", digest, CHECK_BYTES)
    places = [part * cells + number % cells for part, number in enumerate(numbers)]
    return places, np.frombuffer(b"\1\0" + vote + digest[:CHECK_BYTES], "<u2").astype(np.int64)
