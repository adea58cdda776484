"""Reads a fleet from a table: a row for each client, with its speed, links and availability."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from fedweave.core.settings.values import shorten, suggest
from fedweave.datasets.names import NameKey, name_key
from fedweave.datasets.sources.rows import Row, read_headed_table
from fedweave.errors import UsageError
from fedweave.federation.clock.profile import Profile

CLIENT = "client"
HEADINGS = {
    CLIENT: r"(client|site)(id|name)?",
    "speed": r"(relative)?speed(factor)?",
    "uplink": r"up(link|load)?(speed)?",
    "downlink": r"down(link|load)?(speed)?",
    "availability": r"availab(ility|le)",
}
# Each as a multiple of the column's own unit. Only the case of the B tells bits from bytes.
LINK_UNITS = {
    rf"(?i:{prefix}){unit}": factor * bits
    for prefix, factor in (("k", 1e-3), ("m", 1), ("g", 1e3))
    for unit, bits in (("(Bp?s|(?i:bytes?s))", 8), ("(bs|(?i:bps|bits?s?))", 1))
}
UNITS: dict[str, dict[str, float]] = {
    CLIENT: {},
    "speed": {"x": 1},
    "uplink": LINK_UNITS,
    "downlink": LINK_UNITS,
    "availability": {"%|(?i:percent|pct)": 0.01},
}
RANGES = dict.fromkeys(("speed", "uplink", "downlink"), (1e-6, 1e9)) | {"availability": (0, 1)}
NUMBER = re.compile(r"([-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(\D*)")
THOUSANDS_OR_NOT = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
MOST_BYTES = 2**24
EXAMPLE = "client,speed,uplink,downlink,availability"


class Column(NamedTuple):
    at: int
    unit: float | None  # if its heading names one


def read_fleet_file(path: Path, clients: int, names: Sequence[str] = ()) -> list[Profile]:
    """Return each client's profile. Without a column of clients, the rows are dealt in turn."""
    header, rows = _read(path)
    columns = _find_columns(header, rows, path)
    of_client = columns.pop(CLIENT, None)
    mark = _decimal_mark(cells[each.at] for _, cells in rows for each in columns.values())
    profiles = [
        Profile(**{key: _value(key, column, row, mark, path) for key, column in columns.items()})
        for row in rows
    ]
    if of_client is None:
        return list(islice(cycle(profiles), clients))
    labels = [(line, cells[of_client.at]) for line, cells in rows]
    return [profiles[at] for at in _rows_of_clients(labels, clients, names, path)]


def _read(path: Path) -> tuple[list[str], list[Row]]:
    """Return the header, and the rows with a cell for each of its columns."""
    try:
        if not path.is_file():
            hint = suggest(path.name, ["uniform", "phones"])
            raise UsageError(
                f"fleet should be uniform, phones or a file, and {path} is none.{hint}"
            )
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(
                f"fleet={path} is over {MOST_BYTES >> 20} MB. It needs a row a client."
            )
        table = read_headed_table(path, lambda cell: _meaning(cell) is not None)
    except OSError as error:
        raise UsageError(f"fleet={path} cannot be read: {error.strerror}.") from error
    if table is None:
        raise UsageError(f"{path} has no header. Save it as CSV, with a line such as {EXAMPLE}.")
    header, rows = table[0], [row for row in table[1] if row[1] != table[0]]
    if not rows:
        raise UsageError(f"{path} has no row below its header.")
    for line, cells in rows:
        if len(cells) > len(header):
            raise UsageError(
                f"Line {line} of {path} has {len(cells)} cells, and its header has {len(header)}. "
                "Write decimals with a point."
            )
        cells += [""] * (len(header) - len(cells))
    return header, rows


def _meaning(heading: str) -> tuple[str, float | None] | None:
    """Return the key that a heading such as "Uplink (MB/s)" stands for, and its unit."""
    for key, pattern in HEADINGS.items():
        if found := re.fullmatch(f"(?i:{pattern})(.*)", _letters(heading)):
            rest = found.groups()[-1]
            if (unit := _unit(key, rest)) or not rest:
                return key, unit
    return None


def _unit(key: str, text: str) -> float | None:
    return next((size for unit, size in UNITS[key].items() if re.fullmatch(unit, text)), None)


def _letters(text: str) -> str:
    return re.sub(r"[^\w%]|_", "", text)


def _find_columns(header: list[str], rows: list[Row], path: Path) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for at, heading in enumerate(header):
        if meaning := _meaning(heading):
            key, unit = meaning
            if (first := columns.setdefault(key, Column(at, unit)).at) != at:
                raise UsageError(f"{path} has both {header[first]} and {heading}. Remove one.")
        elif heading and all(NUMBER.fullmatch(cells[at]) for _, cells in rows):
            raise UsageError(
                f"{path} has a column of numbers, {shorten(heading)!r}, that would have no effect. "
                f"Remove it, or give it one of the names {EXAMPLE}. The links are in Mbit/s, "
                "unless a unit follows, as in uplink (MB/s)."
            )
    if columns.keys() <= {CLIENT}:
        raise UsageError(f"{path} has no column speed, uplink, downlink or availability.")
    return columns


def _decimal_mark(cells: Iterable[str]) -> str:
    numbers = (found[1] for found in map(NUMBER.fullmatch, cells) if found)
    has_comma = any("," in each and not THOUSANDS_OR_NOT.fullmatch(each) for each in numbers)
    return "," if has_comma else "."


def _value(key: str, column: Column, row: Row, mark: str, path: Path) -> float:
    line, cell = row[0], row[1][column.at]
    where, (least, most) = f"Line {line} of {path} has {key} {shorten(cell)!r}", RANGES[key]
    value = math.nan
    if found := NUMBER.fullmatch(cell):
        if (doubtful := THOUSANDS_OR_NOT.fullmatch(found[1])) and doubtful[1] != mark:
            whole, part = found[1].split(doubtful[1])
            raise UsageError(f"{where}. Write {whole}{part} or {whole}{mark}{part}.")
        unit = _unit(key, _letters(found[2])) if found[2] else column.unit or 1
        # Rounded, so that 90% is 0.9.
        value = float(f"{float(found[1].replace(',', '.')) * (unit or math.nan):.12g}")
    if not least <= value <= most:
        wanted = "a share from 0 to 1" if key == "availability" else "a number from 1e-6 to 1e9"
        raise UsageError(f"{where}, which should be {wanted}.")
    return value


def _rows_of_clients(
    labels: list[tuple[int, str]], clients: int, names: Sequence[str], path: Path
) -> list[int]:
    """Find each client's row by the clients' names, or else by their numbers."""
    rows: dict[NameKey, int] = {}
    for at, (line, label) in enumerate(labels):
        if (first := rows.setdefault(name_key(label), at)) != at:
            raise UsageError(
                f"{path} has client {shorten(label)!r} on lines {labels[first][0]} and {line}. "
                "Remove one."
            )
    numbers = list(map(str, range(clients)))
    wanted = names if any(name_key(name) in rows for name in names) else numbers
    if missing := [each for each in wanted if name_key(each) not in rows]:
        known = f"from 0 to {clients - 1}" if wanted is numbers else "by the data's names for them"
        raise UsageError(
            f"{path} has no row for client {shorten(missing[0])}. List the clients {known}, or "
            "remove that column to have the rows dealt to them in turn."
        )
    return [rows[name_key(each)] for each in wanted]
