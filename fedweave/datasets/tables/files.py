"""Finds the files of a table, reads each by its format, and names a site and a split after it."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.names import FILLERS, SPLIT_NAMES, some_of
from fedweave.datasets.notes import how_to_ignore, ignored
from fedweave.datasets.sources.label_files import SPREADSHEETS, TABLES
from fedweave.datasets.sources.walking import walk
from fedweave.datasets.tables.cells import Sheet
from fedweave.datasets.tables.delimited import IsWanted, read_delimited
from fedweave.datasets.tables.typed import read_parquet
from fedweave.errors import UsageError

PARQUET = (".parquet", ".parq", ".pq")
PLAIN_TEXT = (".txt", ".data", ".dat", ".tab")
SAVE_AS_CSV = "is a spreadsheet. Save its table as CSV UTF-8"
OTHER_FORMATS = {
    **dict.fromkeys((*SPREADSHEETS, ".xlsm", ".xlsb", ".numbers"), SAVE_AS_CSV),
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z"), "is packed. Unpack it"),
    **dict.fromkeys(
        (".json", ".jsonl", ".sav", ".dta", ".sas7bdat", ".rds", ".arff", ".feather", ".pkl"),
        "is neither CSV nor Parquet. Save it as one of them",
    ),
    ".npz": "holds arrays. Use dataset=npz",
}
WORKBOOK_OPENINGS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
SPLIT_WORD = rf"({'|'.join(SPLIT_NAMES)})([-_ .]?({'|'.join(sorted(FILLERS))}))?"
SPLIT_AT_AN_END = re.compile(rf"^{SPLIT_WORD}([-_ .]+|$)|[-_ .]+{SPLIT_WORD}$", re.IGNORECASE)
SHARD = re.compile(r"^(part|chunk|shard)[-_.]?\d+.*|[-_]?\d{5}-of-\d{5}.*|^[0-9a-f]{32}-\d+$")


class Origin(NamedTuple):
    """What a file's path says of all its rows."""

    site: str = ""
    split: str = "train"
    fields: tuple[tuple[str, str], ...] = ()  # from folders such as year=2020


def table_files(path: Path, settings: DatasetSettings) -> list[Path]:
    """Return the file itself, or the tables in a folder and below it."""
    if not path.is_dir():
        return [path]
    found = map(Path, walk(path, (*TABLES, *PARQUET, *PLAIN_TEXT, *SPREADSHEETS)))
    files = [each for each in found if not ignored(each.name, settings)]
    tables = [each for each in files if each.suffix.lower() in (*TABLES, *PARQUET)]
    stems = {each.with_suffix("") for each in tables}
    for file in files:
        if file.with_suffix("") in stems:
            continue
        if file.suffix.lower() in SPREADSHEETS:
            raise UsageError(f"{file} {SAVE_AS_CSV}, or add {how_to_ignore(file.name, settings)}.")
        if not re.search("readme|licen[cs]e|notes", file.name.lower()):
            tables.append(file)
    if not tables:
        raise UsageError(f"dataset.path={path} holds no CSV or Parquet file.")
    uses = Counter(each.with_suffix("") for each in tables)
    if twins := [each.name for each in tables if uses[each.with_suffix("")] > 1]:
        raise UsageError(
            f"{path} holds {some_of(twins)}, which may be one table twice. "
            f"Rename one, or add {how_to_ignore(twins[0], settings)}."
        )
    return tables


def read_sheet(path: Path, settings: DatasetSettings, is_wanted: IsWanted) -> Sheet:
    if remedy := OTHER_FORMATS.get(path.suffix.lower()):
        raise UsageError(f"{path} {remedy}.")
    try:
        with path.open("rb") as file:
            opening = file.read(5)
        if opening.startswith(WORKBOOK_OPENINGS):
            raise UsageError(f"{path} {SAVE_AS_CSV}.")
        if path.suffix.lower() in PARQUET or opening == b"PAR1\x15":
            return read_parquet(path)
        return read_delimited(path, settings.encoding, is_wanted)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error


def origins(files: list[Path], folder: Path) -> list[Origin]:
    """Read paths such as `oslo.csv`, `oslo_test.csv`, `train/oslo.csv` or `oslo/train.csv`."""
    if files == [folder]:
        return [Origin()]
    paths = [file.relative_to(folder).with_suffix("").parts for file in files]
    found = [_origin(parts, has_splits=True) for parts in paths]
    if not any(each.split == "train" for each in found) or not any(map(_names_split, paths)):
        found = [_origin(parts, has_splits=False) for parts in paths]
    # Within a site's folder, the files' own names do not matter.
    places = [each.site.split("/") for each in found]
    while len({parts[0] for parts in places}) == 1 and all(len(parts) > 1 for parts in places):
        places = [parts[1:] for parts in places]
    trained = {parts[0] for parts, each in zip(places, found, strict=True) if each.split == "train"}
    return [
        each._replace(site=parts[0] if len(trained) > 1 else "")
        for parts, each in zip(places, found, strict=True)
    ]


def _names_split(parts: tuple[str, ...]) -> bool:
    """Tell a split from a word in a site's name, as in `Test Valley` or `Val d'Oise`."""
    ends = (found[0] for part in parts if (found := SPLIT_AT_AN_END.search(part)))
    return any(end in parts or " " not in end or "train" in end.lower() for end in ends)


def _origin(parts: tuple[str, ...], has_splits: bool) -> Origin:
    names, split, fields = [], "train", []
    for part in parts:
        key, is_field, value = part.partition("=")
        if is_field:
            fields.append((key, unquote(value)))
            continue
        part = SHARD.sub("", part)
        if has_splits and (found := SPLIT_AT_AN_END.search(part)):
            split = SPLIT_NAMES[(found[1] or found[5]).lower()]
            part = SPLIT_AT_AN_END.sub("", part, count=1)
        names += [part] if part else []
    return Origin("/".join(names), split, tuple(fields))
