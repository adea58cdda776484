"""Finds the columns of a table by the names that people give them."""

from collections.abc import Sequence

from fedweave.datasets.names import folded
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings

# For each role, its names from the plainest down. Two of one rank are ambiguous.
USUAL_NAMES = {
    "image": (
        ("path", "filepath", "imagepath", "imgpath"),
        ("file", "filename", "image", "img", "imagename", "imagefile"),
    ),
    "label": (("label",), ("labels", "finelabel", "class", "classname", "category", "target")),
    "client": (("client", "clientid"), ("site", "siteid")),
    "split": (("split",),),
}


def matching(header: Sequence[str], role: str, settings: DatasetSettings) -> list[int]:
    chosen = getattr(settings, f"{role}_column", None)
    if chosen in header:
        return [index for index, name in enumerate(header) if name == chosen]
    plain = list(map(_plain, header))
    for names in [(_plain(chosen),)] if chosen else USUAL_NAMES[role]:
        if found := [index for index, name in enumerate(plain) if name in names]:
            return found
    return []


def is_usual(name: str, role: str) -> bool:
    return any(_plain(name) in names for names in USUAL_NAMES[role])


def find_columns(header: Sequence[str], settings: DatasetSettings, table: object) -> dict[str, int]:
    """The position of each role's column. `image` and `label` are always among them."""
    columns = {}
    for role in USUAL_NAMES:
        found, chosen = matching(header, role, settings), getattr(settings, f"{role}_column", None)
        remedy = "Remove one" if role == "split" else f"Choose with dataset.{role}_column=NAME"
        if len(found) > 1:
            rivals = " and ".join(header[index] for index in found)
            raise UsageError(f"{table} has the columns {rivals} for the {role}. {remedy}.")
        if found:
            columns[role] = found[0]
        elif chosen or role in ("image", "label"):
            listed = ", ".join(repr(name[:40]) for name in header[:20])
            raise UsageError(f"{table} has no column {chosen or role}, only {listed}. {remedy}.")
    return columns


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, folded(name)))
