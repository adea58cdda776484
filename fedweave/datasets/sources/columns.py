"""Finds the columns of a table by the names that people give them, and says which are unused."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.names import (
    NO_VALUE,
    SPLIT_NAMES,
    bare,
    is_split,
    some_of,
    split_named,
    words_of,
)
from fedweave.datasets.notes import doubt, how_to_ignore, ignored, note, warn
from fedweave.datasets.sources.subjects import subject_columns
from fedweave.errors import UsageError

Cells = Mapping[str, Sequence[str]]
"""Whole columns, by their names."""

# For each role, its names from the plainest down. Two of one rank are ambiguous.
USUAL_NAMES = {
    "image": (
        ("path", "filepath", "imagepath", "imgpath"),
        ("file", "filename", "image", "img", "imagename", "imagefile"),
        ("filepaths", "filenames", "images", "imageid", "imgid", "imgname", "isicid", "fname"),
        ("id", "idcode"),
        ("imageindex",),
    ),
    "label": (
        ("label",),
        ("labels", "finelabel", "class", "classname", "category", "target"),
        ("classid", "labelid", "labelname", "diagnosis", "dx"),
    ),
    "client": (("client", "clientid"), ("site", "siteid")),
    "split": (("split",),),
}
# A column with one of these words in its name may have the role, but only the user knows.
TELLING_WORDS = {
    "split": {"split", "fold", "kfold", "set", "subset", "partition", "usage", *SPLIT_NAMES},
    "client": {
        *("client", "site", "center", "centre", "hospital", "institution", "clinic", "lab"),
        *("domain", "source", "dataset", "device", "scanner", "location", "node", "silo"),
        *("user", "writer", "author"),
    },
    "label": {"label", "class", "category", "target", "diagnosis", "dx", "grade", "finding"},
}
SITE_NAME = re.compile(
    r"(client|site|cent(er|re)|hospital|institution|clinic|silo)(id|name|code)?s?"
)
SPLIT_NAME = re.compile(
    rf"(is|in|for)?({'|'.join(SPLIT_NAMES)})(set|img|image|mask)?|(data)?splits?"
)
# Beside one of these, a site or a location is a place in the body or in the picture.
NOT_A_PLACE = re.compile(r"anatom|body|lesion|tumou?r|biopsy|organ(?!i[sz])|box|(?<![a-z])[xyz]$")
MOST_SPLITS = 20  # as folds
MOST_NAMED_COLUMNS = 8


def matching(header: Sequence[str], role: str, settings: DatasetSettings) -> list[int]:
    chosen = _chosen(role, settings)
    if chosen in header:
        return [index for index, name in enumerate(header) if name == chosen]
    plain = ["" if ignored(name, settings) else bare(name) for name in header]
    for names in [(bare(chosen),)] if chosen else USUAL_NAMES[role]:
        if found := [index for index, name in enumerate(plain) if name in names]:
            return found
    return []


def is_usual(name: str, role: str) -> bool:
    return any(bare(name) in names for names in USUAL_NAMES[role])


def find_columns(
    header: Sequence[str], settings: DatasetSettings, table: object, split: str | None = None
) -> dict[str, str]:
    """Return the name of each role's column. `image` and `label` are always among them.

    A table that is all of an evaluation `split` may lack the client.
    """
    is_common = split in ("validation", "test")
    columns = {}
    for role in USUAL_NAMES:
        found, chosen = matching(header, role, settings), _chosen(role, settings)
        remedy = f"Choose with dataset.{role}_column=NAME"
        if len(found) > 1:
            rivals = [header[index] for index in found]
            remedy = remedy if len(set(rivals)) == len(rivals) else "Rename one"
            raise UsageError(
                f"{table} has the columns {' and '.join(rivals)} for the {role}. {remedy}."
            )
        if found:
            columns[role] = header[found[0]]
        elif role in ("image", "label") or (chosen and not (role == "client" and is_common)):
            listed = ", ".join(repr(name[:40]) for name in header[:20])
            if role == "image" and not chosen:
                remedy += ", or use dataset=table if its rows are measurements"
            raise UsageError(f"{table} has no column {chosen or role}, only {listed}. {remedy}.")
    return columns


def label_columns(
    header: Sequence[str], found: str, settings: DatasetSettings, table: object
) -> list[str]:
    """Return all the label columns, given the one that `find_columns` found."""
    others = (settings.model_copy(update={"label_column": n}) for n in settings.label_columns[1:])
    return [found, *(find_columns(header, each, table, "test")["label"] for each in others)]


def may_have_role(name: str, first_cell: str = "") -> bool:
    """Tell whether an unused column is worth keeping in memory for the functions below."""
    return bool(_role_by_name(name)) or is_split(first_cell)


def find_split_by_cells(
    columns: Mapping[str, str], cells: Cells, settings: DatasetSettings
) -> dict[str, str]:
    """Add the first column whose cells say train and test or val, if none is called split."""
    if "split" not in columns:
        for name in (name for name in cells if not ignored(name, settings)):
            if name not in columns.values() and {"train"} < _splits_in(cells[name]):
                return {**columns, "split": name}
    return dict(columns)


def report_columns(
    table: str,
    header: Sequence[str],
    columns: Mapping[str, str],
    cells: Cells,
    settings: DatasetSettings,
) -> None:
    used = ", ".join(f"{role} from {name!r}" for role, name in columns.items())
    taken = {*columns.values(), *settings.label_columns, *subject_columns(header, settings)}
    unused = [name for name in header if name and name not in taken]
    rest = f" It does not use {some_of(unused, MOST_NAMED_COLUMNS)}." if unused else ""
    note(f"In {table}, fedweave takes the {used}.{rest}")
    for name in (name for name in unused if len(set(cells.get(name, ()))) > 1):
        holds_splits = bool(_splits_in(cells[name]))
        role = "split" if holds_splits else _role_by_name(name)
        if not role or _chosen(role, settings) or ignored(name, settings):
            continue
        if columns.get(role) in cells and _say_the_same(
            cells[name], cells[columns[role]], holds_splits
        ):
            continue
        remedy = f"add {shlex.quote(f'dataset.{role}_column={name}')}"
        if role == "split" and not holds_splits:
            remedy = f"write train, val or test in each of its cells, and {remedy}"
        kind = "sites" if role == "client" else f"{role}s"
        unheeded = f"The column {name!r} of {table} looks as if it holds {kind}, and is not used."
        if role not in columns and probable_role(name, cells[name]):
            otherwise = f"Add {how_to_ignore(name, settings)} if it does not."
            doubt(f"{unheeded} {otherwise} To use it, {remedy}.")
        else:
            warn(f"{unheeded} To use it, {remedy}.")


def probable_role(name: str, cells: Sequence[str]) -> str | None:
    """Return `split` or `client` if a column probably holds that.

    A vague name, such as `source` or `fold`, counts if its values are few enough to be such.
    """
    if (distinct := len(set(cells))) < 2:
        return None
    if _splits_in(cells) or SPLIT_NAME.fullmatch(bare(name)):
        return "split"
    if SITE_NAME.fullmatch(bare(name)):
        return "client"
    role = place_or_split(name)
    most = min(len(cells) // 2, MOST_SPLITS if role == "split" else len(cells))
    return role if distinct <= most else None


def place_or_split(name: str) -> str | None:
    """Return `split` or `client` if a name speaks of that, however vaguely."""
    role = _role_by_name(name)
    is_place = role == "client" and not NOT_A_PLACE.search(name.lower())
    return role if is_place or role == "split" else None


def is_decisive(name: str) -> bool:
    """Tell whether a name leaves no doubt that its column holds sites or splits."""
    return bool(SITE_NAME.fullmatch(bare(name)) or SPLIT_NAME.fullmatch(bare(name)))


def client_named(cell: str, split: str | None, where: str, settings: DatasetSettings) -> str:
    """Return the site in a cell. Only a test image may do without one."""
    is_missing = NO_VALUE.fullmatch(cell) or cell in ("None", "<NA>")
    if not is_missing or settings.exact_names:
        return cell
    if split == "test":
        return ""
    raise UsageError(
        f"{where} has the client {cell!r}, which looks like a missing value. "
        "Correct it, or add dataset.exact_names=true if it is a site."
    )


def _chosen(role: str, settings: DatasetSettings) -> str | None:
    if role == "label":  # the first stands for several
        return next(iter(settings.label_columns), None)
    chosen: str | None = getattr(settings, f"{role}_column")
    return chosen


def _role_by_name(name: str) -> str | None:
    words = set(words_of(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    words |= {word.removesuffix(ending) for word in words for ending in ("s", "es", "id")}
    return next((role for role, telling in TELLING_WORDS.items() if words & telling), None)


def _splits_in(cells: Sequence[str]) -> set[str | None]:
    """Return the splits that the cells name, if most do. Any other cell is refused later."""
    named = {value: count for value, count in Counter(cells).items() if is_split(value)}
    return set(map(split_named, named)) if 2 * sum(named.values()) > len(cells) else set()


def _say_the_same(first: Sequence[str], second: Sequence[str], as_splits: bool) -> bool:
    pairs = set(zip(first, second, strict=True))
    if as_splits:
        return all(split_named(one) == split_named(other) for one, other in pairs)
    return len(pairs) == len(set(first)) == len(set(second))
