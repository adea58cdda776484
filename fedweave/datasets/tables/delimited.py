"""Reads a CSV file's cells, whatever separates them and whatever stands around the table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedweave.datasets.images import Rows
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import note, warn
from fedweave.datasets.sources.rows import MOST_TITLE_ROWS
from fedweave.datasets.sources.text import read_text
from fedweave.datasets.tables.cells import NO_QUANTITY, Sheet, tidy
from fedweave.datasets.tables.extra_rows import data_rows
from fedweave.datasets.tables.limits import check_size
from fedweave.errors import UsageError

SEPARATORS = "\t;,| "  # of two that fit equally, the earlier is less likely to be within cells
SAMPLED_LINES = 100
SAMPLED_CHARACTERS = 2**21
SAMPLED_COLUMNS = 200
BLOCK = 2**24
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
QUANTITY = re.compile(r"\W{0,3}\d[\d\W]*(e[-+]?\d+|T[\d\W]+Z?)?", re.IGNORECASE)
ABSENT = re.compile(NO_QUANTITY, re.IGNORECASE)

IsWanted = Callable[[str], bool]
"""Tells whether a text is a heading that the caller looks for."""


class Line(NamedTuple):
    end: int  # how many lines of the file have been read with it
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_delimited(path: Path, encoding: str | None, is_wanted: IsWanted) -> Sheet:
    lines = _count_lines(path)
    text = read_text(path, encoding).replace("\r\r\n", "\n").replace("\r\n", "\n")
    text = text.replace("\r", "\n").rstrip("\x1a\0\n")
    separators = SEPARATORS
    if declared := SEPARATOR_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    text = _unwrapped(text)
    samples = {each: _sample(text, each) for each in separators}
    separator = max(samples, key=lambda each: _fit(samples[each], each, is_wanted))
    if not (sample := samples[separator]):
        raise UsageError(f"{path} is empty.")
    if separator == " ":
        text = re.sub(r"(?m)^ +| +$| (?= )", "", text)
        sample = _sample(text, separator)
    header, above = _header(sample, is_wanted, path)
    check_size(path, lines, len(header))
    body = "".join(text.split("\n", above)[above:])
    if body.startswith('"') and _lacks_index_heading(header, _sample(body, separator)):
        header = ["", *header]
    columns, numbers = _parse(body, separator, len(header), above, path)
    sheet = Sheet.of(str(path), zip(header, columns, strict=True), numbers, separator)
    return data_rows(sheet)


def _count_lines(path: Path) -> int:
    """Count the lines below the first, and refuse too large a file before it is decoded."""
    check_size(path, text_bytes=path.stat().st_size)
    feeds = returns = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            check_size(path, (feeds or returns) - 1)
    return (feeds or returns) - 1


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _sample(text: str, separator: str) -> list[Line]:
    """Split the first lines that are not empty."""
    start = text[: text.find("\n", SAMPLED_CHARACTERS) + 1 or None]
    reader, sample = _reader(start, separator), []
    with suppress(csv.Error):  # with the wrong separator, a cell may be too long
        for row in islice(filter(lambda row: "".join(row).strip(), reader), SAMPLED_LINES):
            sample.append(Line(reader.line_num, [cell.strip() for cell in row]))
    return sample


def _unwrapped(text: str) -> str:
    """Undo the quotes of a spreadsheet that had each whole line in one cell."""
    sample = _sample(text, ",") if text.startswith('"') else []
    if sample and all(len(cells) == 1 and "," in cells[0] for _, cells in sample):
        return re.sub(r'(?m)^"(.*)"$', lambda line: line[1].replace('""', '"'), text)
    return text


def _fit(sample: list[Line], separator: str, is_wanted: IsWanted) -> tuple[float, ...]:
    """Rate a separator by the headings that it reveals, and then by how evenly it splits."""
    if not sample:
        return (-1,)
    found = max(sum(map(is_wanted, line.cells)) for line in sample[:MOST_TITLE_ROWS])
    width, even = Counter(len(line.cells) for line in sample).most_common(1)[0]
    split = sum(len(line.cells) > 1 for line in sample)
    # One column of decimal commas is not two columns below a title.
    is_split = width > 1 and not _is_list(sample, is_wanted)
    return (found, is_split and separator != " ", (split + even) * is_split)


def _is_list(sample: list[Line], is_wanted: IsWanted) -> bool:
    return len(sample[0].cells) == 1 and is_wanted(sample[0].cells[0]) and _is_data(sample[1:])


def _header(sample: list[Line], is_wanted: IsWanted, path: Path) -> tuple[list[str], int]:
    """Return the headings, and the number of lines above the first row."""
    usual = Counter(line.filled for line in sample).most_common(1)[0][0]
    wide = [at for at, line in enumerate(sample) if 2 * line.filled > usual]
    wide = [at for at in wide if not sample[at].cells[0].startswith(("# ", "##"))] or wide
    first = wide[0]
    if sum(map(is_wanted, sample[max(first - 1, 0)].cells)) and _is_data(sample[first:]):
        first = max(first - 1, 0)  # numpy writes the header as a comment
    named = {
        at: found
        for at in (first, *wide[:MOST_TITLE_ROWS])
        if (found := sum(map(is_wanted, sample[at].cells)))
        and (at == first or not _is_data(sample[at:]))
    }
    at = max(named, key=lambda at: (named[at], sample[at].filled), default=first)
    end, header = sample[at]
    if not named and header != list(map(str, range(len(header)))) and _is_data(sample[at:]):
        note(f"{path.name} has no header, so its columns are called column 1, column 2 and so on.")
        width = max(len(line.cells) for line in sample)
        return [f"column {n + 1}" for n in range(width)], sample[at - 1].end if at else 0
    if at:
        note(f"The header of {path.name} is on line {end}, and what is above it is left out.")
    if _are_units(sample[at + 1 :]):
        end = sample[at + 1].end
        note(f"Line {end} of {path.name} is taken for units, and is left out.")
    return [header[0].removeprefix("# "), *header[1:]], end


def _first_and_rest(sample: list[Line]) -> list[tuple[str, list[str], bool]]:
    """Give each column's first cell, the values below it, and whether those are quantities."""
    columns = []
    cells = zip_longest(*(line.cells for line in sample), fillvalue="")
    for first, *rest in islice(cells, SAMPLED_COLUMNS):
        rest = [cell for cell in rest if not ABSENT.fullmatch(cell)]
        if not ABSENT.fullmatch(first):
            quantities = sum(bool(QUANTITY.fullmatch(cell)) for cell in rest)
            columns.append((first, rest, 2 * quantities > len(rest)))
    return columns


def _is_data(sample: list[Line]) -> bool:
    """Tell whether the first line is like those below it."""
    columns = _first_and_rest(sample)
    if numeric := [first for first, _, are_quantities in columns if are_quantities]:
        return all(map(QUANTITY.fullmatch, numeric))
    recurring = sum(first in rest or bool(QUANTITY.fullmatch(first)) for first, rest, _ in columns)
    return 2 * recurring > len(columns)


def _are_units(sample: list[Line]) -> bool:
    """Tell whether the first line has only words, above quantities or in brackets."""
    if sample and set(sample[0].cells) <= {"", "-"} and "-" in sample[0].cells:
        return True
    columns = _first_and_rest(sample)
    if any(QUANTITY.fullmatch(first) or first in rest for first, rest, _ in columns):
        return False
    above = sum(numeric and not first[0].isdigit() for first, _, numeric in columns)
    return above > 1 or (above == 1 and all(n or first[0] in "([" for first, _, n in columns))


def _lacks_index_heading(header: list[str], sample: list[Line]) -> bool:
    """Tell whether the rows begin with names for which, as R writes them, there is no heading."""
    names = {cells[0] for _, cells in sample if len(cells) == len(header) + 1 and cells[-1]}
    return len(names) == len(sample)


def _parse(body: str, separator: str, width: int, above: int, path: Path) -> tuple[list[Any], Rows]:
    """Return the columns and each row's number. Rows of another width are fitted, or refused."""
    ragged: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        ragged[above + row.number] = row.text
        return "skip"

    schema = pa.schema([(str(at), pa.large_string()) for at in range(width)])
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(f"{body}\n".encode(errors="replace")),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK, column_names=schema.names),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )
        count = len(table) + len(ragged)
        if '"' in body and (count <= body.count("\n") or body.count('"') % 2):
            _check_quotes(body, separator, width, above, path)
        fitted = _fitted(ragged, separator, width, path)
    except (pa.ArrowException, csv.Error) as error:
        raise UsageError(f"{path} is not CSV, or has a quote that is not closed: {error}") from None
    numbers = np.arange(count) + above + 1
    if ragged:
        numbers = np.array([*np.setdiff1d(numbers, list(ragged)), *fitted], np.int64)
        rows = [[row[at] for row in fitted.values()] for at in range(width)]
        table = pa.concat_tables([table, pa.table(rows, schema=schema)]).take(numbers.argsort())
    return table.columns, np.sort(numbers)


def _check_quotes(body: str, separator: str, width: int, above: int, path: Path) -> None:
    """Refuse a stray quote, which would make one cell of all the rows up to the next."""
    reader, start = _reader(body, separator, strict=True), 0
    while True:
        try:
            is_stray = any(
                cell.count(separator) == cell.count("\n") * (width - 1) > 0
                and {cell[0], cell[-1]} <= {separator, "\n"}
                for cell in next(reader)
                if "\n" in cell
            )
        except StopIteration:
            return
        except csv.Error as error:
            is_stray = reader.line_num > start + 1 or "expected after" not in str(error)
        if is_stray:
            raise UsageError(f"Line {above + start + 1} of {path} has a quote that is not closed.")
        start = reader.line_num


def _fitted(ragged: dict[int, str], separator: str, width: int, path: Path) -> dict[int, list[str]]:
    fitted, short, remarks = {}, [], []
    for number, text in ragged.items():
        cells: list[str] = next(_reader(text, separator), [])
        if any(map(tidy, cells[width:])):
            raise UsageError(
                f"Row {number} of {path} has {len(cells)} cells for {width} columns. "
                f"Put quotes around a cell that holds {separator!r}, or add the missing heading."
            )
        if len(cells) == 1 and (width > 2 or not tidy(text)):
            remarks += [number] if tidy(text) else []
            continue
        short += [number] if len(cells) < width else []
        fitted[number] = [*cells[:width], *[""] * (width - len(cells))]
    if remarks:
        warn(f"These rows of {path.name} have one cell, and are left out: {some_of(remarks)}.")
    if short:
        warn(f"These rows of {path.name} are short, and lack their last values: {some_of(short)}.")
    return fitted
