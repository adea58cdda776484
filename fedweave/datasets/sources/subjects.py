"""Finds the subject of each image, such as its patient, in a column or in its file's name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import PureWindowsPath

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.listing import Entry
from fedweave.datasets.names import NO_VALUE, bare, spelling_key
from fedweave.datasets.notes import doubt, how_to_ignore, ignored, note
from fedweave.errors import UsageError

# From the widest down: a patient has several studies, and a study several slides.
SUBJECT_WORDS = (
    *("patient", "pat", "mrn", "medicalrecord", "subject", "subj", "participant", "person"),
    *("individual", "donor"),
    *("animal", "case", "study", "exam", "specimen", "lesion", "slide", "wsi", "video", "group"),
)
# On their own, these are as likely to name a cohort or a kind.
ONLY_WITH_ID = {"pat", "animal", "case", "study", "exam", "specimen", "lesion", "video", "group"}
SUBJECT_COLUMN = re.compile(
    f"({'|'.join(SUBJECT_WORDS)})(u?u?id|no|nr|nbr|num|number|code|name|key|identifier|index|idx)?s?"
)
SUBJECT_IN_PATH = re.compile(
    r"(?<![a-z])(?:patient|subject|subj|sub|participant|person|lesion|case)[-_ ]?(?:id[-_ ]?)?\d+",
    re.IGNORECASE,
)
UNKNOWN = {"", "-1", "none", "<na>", "unknown"}
NOT_NAMES = {"yes", "no", "true", "false", "y", "n"}
AS_ABOVE = {"", '"', "''", "〃", "ditto", "same", "same as above"}
MANY_BLANKS = 0.05  # of the rows
NEARLY_ALL = 0.9


def subject_columns(header: Iterable[str], settings: DatasetSettings) -> list[str]:
    """Return the columns that may name the subject, the widest first."""
    names = list(header)
    if chosen := settings.group_column:
        return [chosen] if chosen in names else [n for n in names if bare(n) == bare(chosen)][:1]
    if settings.group_pattern:
        return []
    ranks = {
        name: SUBJECT_WORDS.index(found[1])
        for name in names
        if (found := SUBJECT_COLUMN.fullmatch(bare(name)))
        and (found[2] or found[1] not in ONLY_WITH_ID)
        and not ignored(name, settings)
    }
    return sorted(ranks, key=ranks.__getitem__)


def no_subject_column(table: object, header: Sequence[str], chosen: str) -> UsageError:
    listed = ", ".join(repr(name[:40]) for name in header[:20])
    return UsageError(
        f"{table} has no column {chosen}, only {listed}. Correct dataset.group_column."
    )


def with_subjects(
    entries: Sequence[Entry],
    cells: Mapping[str, Sequence[str]],
    paths: Sequence[str],
    settings: DatasetSettings,
    noun: str = "images",
) -> list[Entry]:
    """Give each entry its subject.

    `cells` holds whole columns. `paths` is relative to the data, and empty without files.
    """
    if settings.group_column and settings.group_pattern:
        raise UsageError("dataset.group_column and dataset.group_pattern are both set. Drop one.")
    if settings.group_pattern:
        origin = f"dataset.group_pattern={settings.group_pattern}"
        subjects = _by_pattern(settings.group_pattern, paths)
    elif columns := _telling_columns(entries, cells, settings):
        origin = " or else ".join(f"the column {name!r}" for name in columns)
        named = ([name + ":" + each if each else "" for each in columns[name]] for name in columns)
        subjects = [next(filter(None, row), "") for row in zip(*named, strict=True)]
        _doubt_blank_cells(widest := next(iter(columns)), cells[widest], entries, settings, noun)
    else:
        subjects = _in_paths(entries, paths, settings)
        origin = "words such as patient12 in the paths (dataset.ignore=subjects_in_paths)"
    if not any(subjects):
        return list(entries)
    unknown = f" {subjects.count('')} {noun} have none." if "" in subjects else ""
    note(f"The {len(set(subjects) - {''})} subjects are from {origin}.{unknown}")
    return [entry._replace(subject=each) for entry, each in zip(entries, subjects, strict=True)]


def _telling_columns(
    entries: Sequence[Entry], cells: Mapping[str, Sequence[str]], settings: DatasetSettings
) -> dict[str, list[str]]:
    columns = {name: list(map(_subject, cells[name])) for name in subject_columns(cells, settings)}
    if settings.group_column:
        if not any(map(any, columns.values())):
            raise UsageError(f"dataset.group_column={settings.group_column} names no subject.")
        return columns
    return {name: column for name, column in columns.items() if _are_subjects(column, entries)}


def _doubt_blank_cells(
    name: str, column: Sequence[str], entries: Sequence[Entry], settings: DatasetSettings, noun: str
) -> None:
    """Doubt a column that names a subject only on its first row, as merged cells are saved."""
    cells = ["" if cell.strip().casefold() in AS_ABOVE else cell for cell in column]
    named = {entry.split for cell, entry in zip(cells, entries, strict=True) if cell}
    rows = [row for row in zip(cells, entries, strict=True) if row[1].split in named]
    counts = Counter(cell for cell, _ in rows)
    if (blanks := counts.pop("", 0)) <= MANY_BLANKS * len(rows):
        return
    are_named_once = list(counts.values()).count(1) >= NEARLY_ALL * len(counts)
    # A subject may have several such blocks of rows, such as one for each visit.
    are_blocks = all(
        cell != above if cell else (entry.label, entry.site) == (before.label, before.site)
        for (above, before), (cell, entry) in pairwise(rows)
    )
    if (are_named_once or (are_blocks and rows[0][0])) and not ignored("blank_subjects", settings):
        doubt(
            f"The column {name!r} names no subject for {blanks} of {len(rows)} {noun}, and looks "
            "as if only a subject's first row had its name, as merged cells are saved. One subject "
            f"would be both trained and tested on. Write the name in every row. If those {noun} "
            f"are all of different subjects, add {how_to_ignore('blank_subjects', settings)}."
        )


def _subject(cell: str) -> str:
    """Return one name for P7 and p7, or for 7 and 7.0, and none for a missing value."""
    name = str(spelling_key(cell)[1])
    return "" if name in UNKNOWN or NO_VALUE.fullmatch(cell) else name


def _are_subjects(names: Sequence[str], entries: Sequence[Entry]) -> bool:
    """Tell whether names say more than the class or the site, which a test set has to share."""
    known = [(name, entry) for name, entry in zip(names, entries, strict=True) if name]
    distinct = {name for name, _ in known}
    kinds = {(name, entry.label) for name, entry in known}
    places = {(name, entry.site) for name, entry in known}
    is_class = len(kinds) == len(distinct) == len({entry.label for entry in entries})
    is_site = len(places) == len(distinct) == len({entry.site for entry in entries} - {""})
    is_one = len(distinct) == 1 and len(known) == len(entries)
    return not (distinct <= NOT_NAMES or is_class or is_site or is_one)


def _by_pattern(pattern: str, paths: Sequence[str]) -> list[str]:
    """Match the files' names, or their whole paths if the pattern fits no name."""
    if not paths or not all(paths):
        raise UsageError("dataset.group_pattern needs file names. Use dataset.group_column.")
    files, search = list(map(PureWindowsPath, paths)), re.compile(pattern).search
    matches = [search(file.name) for file in files]
    if not any(matches):
        matches = [search(file.as_posix()) for file in files]
    subjects = []
    for path, found in zip(paths, matches, strict=True):
        if not (subject := found and ("/".join(filter(None, found.groups())) or found[0])):
            raise UsageError(
                f"dataset.group_pattern={pattern} finds no subject in {path}. "
                "Correct it, or rename the file."
            )
        subjects.append(subject.casefold())
    return subjects


def _in_paths(
    entries: Sequence[Entry], paths: Sequence[str], settings: DatasetSettings
) -> list[str]:
    if not paths or ignored("subjects_in_paths", settings):
        return []
    subjects = []
    for entry, path in zip(entries, paths, strict=True):
        taken = {bare(str(entry.label)), bare(entry.site)}
        found = [name for name in map(bare, SUBJECT_IN_PATH.findall(path)) if name not in taken]
        subjects.append(found[0] if found else "")
    return subjects if _are_subjects(subjects, entries) else []
