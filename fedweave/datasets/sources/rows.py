"""Splits a table in a text file into its header and rows, however its cells are separated."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.decoding.image import IMAGE_SUFFIXES
from fedweave.datasets.names import is_split, split_named
from fedweave.datasets.notes import note
from fedweave.datasets.sources.columns import matching
from fedweave.datasets.sources.text import read_text
from fedweave.errors import UsageError

Row = tuple[int, list[str]]
"""A line number, and the cells."""
Table = tuple[list[str], Iterator[Row]]
"""The header, and the rows below it."""

DELIMITERS = ",;\t|"
BLANKS = " \t\n\xa0\ufeff\u200b\x1a\0"
MOST_TITLE_ROWS = 30
SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# A path at the start of a line may hold spaces, since its suffix shows where it ends.
LEADING_PATH = re.compile(rf'([^"]+?(?:{SUFFIX}))(?!\S)(.*)', re.IGNORECASE)
CELL_BETWEEN_SPACES = re.compile(r'"([^"]*)"|(\S+)')
NUMBER = re.compile(r"[-+]?[0-9.]+")


def read_table(path: Path, settings: DatasetSettings) -> Table:
    """Read a table with the delimiter that reveals a header, or else a column of images."""
    text = read_text(path, settings.encoding)
    readers: list[Callable[[], Iterator[Row]]] = [
        *(partial(_delimited_rows, text, delimiter, path) for delimiter in DELIMITERS),
        spaced := partial(_spaced_rows, text),
    ]
    openings = [
        (read, above, cells)
        for read in readers
        for above, (_, cells) in enumerate(islice(read(), MOST_TITLE_ROWS))
    ]

    def roles_in(cells: list[str]) -> int:
        return sum(bool(matching(cells, role, settings)) for role in ("image", "label"))

    def below(above: int, read: Callable[[], Iterator[Row]]) -> Table:
        (line, header), *first = islice(read(), above, above + 2)
        if read is spaced or (first and len(first[0][1]) == 1 and _is_spaced(first[0][1][0])):
            return header, _fitted(text, line, header, settings)
        return header, islice(read(), above + 1, None)

    for read, above, cells in openings:
        if roles_in(cells) == 2 and not (read is spaced and any(map(_is_image, cells))):
            return below(above, read)
    for read, above, cells in openings:
        if len(cells) > 1 and any(map(_is_image, cells)):
            if above:  # there is a header, though not all of its names are known
                named = (n for of, n, row in openings if of is read and n < above and roles_in(row))
                return below(max(named, default=above - 1), read)
            if _is_image(cells[0]) and (table := _without_header(read, read is spaced, path)):
                return table
            break
    else:
        for read, above, cells in openings:
            if len(cells) > 1 and roles_in(cells) and read is not spaced:
                return below(above, read)
        if table := _labelled_by_folder(text, path):
            return table
    raise UsageError(
        f"{path} has no header that names an image column and a label column. Add a first line "
        "with a name for each column, such as path,label or path,label,client, separated as the "
        "rows are: by commas, semicolons, tabs or spaces. For other names, set "
        "dataset.image_column and dataset.label_column."
    )


def read_headed_table(path: Path, is_heading: Callable[[str], bool]) -> Table | None:
    """Read any table, whose header is the first row with the most headings. None if it has none."""
    text = read_text(path)
    readers = [partial(_delimited_rows, text, delimiter, path) for delimiter in DELIMITERS]
    readers.append(partial(_spaced_rows, text, path_leads=False))
    most, table = 0, None
    for read in readers:
        for above, (_, cells) in enumerate(islice(read(), MOST_TITLE_ROWS)):
            if (headings := sum(map(is_heading, cells))) > most:
                most, table = headings, (cells, islice(read(), above + 1, None))
    return table


def _without_header(read: Callable[[], Iterator[Row]], is_spaced: bool, path: Path) -> Table | None:
    """Supply a header, or return None if it is unclear what the cells after the path mean."""
    rows = read()
    _, (_, label, *rest) = next(read())
    is_numbered = bool(NUMBER.fullmatch(label))
    if is_spaced and not is_numbered and len({len(cells) for _, cells in read()}) > 1:
        header = ["path", "label"]  # of one word or of several
        rows = ((line, _joined(cells, len(header))) for line, cells in rows)
    elif not rest:
        header = ["path", "label"]
    elif len(rest) == 1 and (is_numbered or not is_spaced or is_split(rest[0])):
        header = ["path", "label", "split" if split_named(rest[0]) else "client"]
    elif len(rest) > 1 and not is_numbered and all(map(NUMBER.fullmatch, rest)):  # such as a box
        header = ["path", "label", *(f"number {n + 1}" for n in range(len(rest)))]
    else:
        return None
    note(f"{path.name} has no header, and its columns are taken for {', '.join(header)}.")
    return header, rows


def _labelled_by_folder(text: str, path: Path) -> Table | None:
    """Label a list of nothing but paths, such as `apple_pie/1005649`, by their folders."""
    paths = [(line, content.replace("\\", "/")) for line, content in _lines(text)]
    if not paths or not all(re.fullmatch(r"[^,;\t|]+/[^/,;\t|]+", each) for _, each in paths):
        return None
    note(f"{path.name} lists only paths, so each image's folder is taken for its label.")
    return ["path", "label"], ((line, [each, each.split("/")[-2]]) for line, each in paths)


def _delimited_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty, without trailing empty cells or spaces around cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip(BLANKS) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"Line {line} of {path} is not CSV: {error}.") from error


def _spaced_rows(text: str, path_leads: bool = True) -> Iterator[Row]:
    for line, content in _lines(text):
        found = LEADING_PATH.match(content) if path_leads else None
        first, rest = ([found[1]], found[2]) if found else ([], content)
        yield line, [*first, *map("".join, CELL_BETWEEN_SPACES.findall(rest))]


def _fitted(
    text: str, header_line: int, header: list[str], settings: DatasetSettings
) -> Iterator[Row]:
    """Split the rows below a header at spaces. A label in the last column may be several words."""
    label_is_last = len(header) - 1 in matching(header, "label", settings)
    for line, cells in _spaced_rows(text, path_leads=0 in matching(header, "image", settings)):
        if line > header_line:
            yield line, _joined(cells, len(header)) if label_is_last else cells


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if content := line.strip(BLANKS).removeprefix("# "):
            yield number, content


def _joined(cells: list[str], width: int) -> list[str]:
    return [*cells[: width - 1], " ".join(cells[width - 1 :])]


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _is_spaced(cell: str) -> bool:
    return " " in cell and not _is_image(cell)
