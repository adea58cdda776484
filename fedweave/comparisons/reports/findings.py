"""What a report is made of, as plain text. `formats.py` escapes it for each kind of file."""

from dataclasses import dataclass, field
from pathlib import Path

from fedweave.comparisons.reports.statistics import Estimate

NOTHING = "–"


class Bold(str):
    """A cell that is set in bold, where the kind of file can do that."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 2  # the others hold numbers
    title: str = ""


@dataclass
class Finding:
    """One question of a study, or one scenario of a comparison."""

    title: str
    answer: str  # a paragraph on each line
    tables: list[Table]
    notes: str  # one on each line
    # Only the page shows these.
    about: str = ""
    settings: Table | None = None
    main_plots: dict[Path, str] = field(default_factory=dict)  # which stand before the tables
    plots: dict[Path, str] = field(default_factory=dict)  # PNG files, with their captions


def with_interval(found: Estimate | None, sign: str = "", is_share: bool = True) -> str:
    """Format an estimate as mean ± margin, in percent if it is a share."""
    if found is None:
        return NOTHING
    scale, digits = (100, 1) if is_share else (1, 3)
    interval = "" if found.margin is None else f" ± {scale * found.margin:.{digits}f}"
    return f"{scale * found.mean:{sign}.{digits}f}{interval}"


def as_difference(share: Estimate | None) -> str:
    return with_interval(share, "+") + ("*" if share and share.excludes_zero else "")
