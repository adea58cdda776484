"""Holds a file's cells as text, with each distinct text once, before any is interpreted."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedweave.datasets.images import Rows
from fedweave.datasets.names import number_names
from fedweave.datasets.notes import warn
from fedweave.datasets.tables.table import Column, column_key

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

MISSING = (
    r"|\?+|#?n[/.]?a\.?|na[nt]|null|<na>|\(null\)|\\n|[-–—]+|\.|missing|#nv|#\S+[!?]|0000-00-00.*"
)
# These may be categories, but they are no numbers or dates.
NO_QUANTITY = (
    rf"{MISSING}|none|nil|unk(nown)?|n[/.]?d\.?|k\.? ?a\.?|[-+]?(inf(inity)?|∞)|\$ ?-"
    r"|not (available|applicable|known|measured|recorded|done|asked)"
    r"|(?-i:NI|NASK|ASKU|NAVU?|MSK)"  # HL7's, which REDCap offers
)
# A short range, since the class of all letters takes milliseconds to compile.
LETTER = r"[a-zµÀ-ӿ]"
PLAIN_CHARACTERS = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys(map(ord, "\0\x1a\ufeff\u200b\u200e\u200f")),
    ord("−"): "-",
    ord("’"): "'",
}
# After padding, in single quotes, or as a spreadsheet is told to keep a number as text.
QUOTED = r"""(?:\s+|=)"(.*)"\s*|\s*'([^']*)'\s*|'(-?\d[\d.,]*)"""
UNNAMED_INDEX = "Unnamed: 0"  # as pandas calls it


@dataclass(eq=False)
class Sheet:
    """The cells of one file."""

    name: str  # for messages
    lines: Rows  # each row's number, as a spreadsheet shows it
    separator: str = ""  # none if the file has types of its own
    columns: dict[str, "Cells"] = field(default_factory=dict)  # by `column_key`
    habits: dict[object, set[str]] = field(default_factory=dict)  # how it writes numbers and dates

    @classmethod
    def of(
        cls, name: str, columns: Iterable[tuple[str, Any]], lines: Rows, separator: str = ""
    ) -> Self:
        """Take Arrow arrays of text. Columns without a name, or with another's, are given one."""
        sheet = cls(name, lines, separator)
        for at, (heading, texts) in enumerate(columns):
            encoded = pa.chunked_array([texts]) if isinstance(texts, pa.Array) else texts
            encoded = encoded.combine_chunks().fill_null("").dictionary_encode()
            heading = tidy(heading)
            own = heading or (f"column {at + 1}" if at else UNNAMED_INDEX)
            cells = Cells(own, _tidied(encoded.dictionary), encoded.indices.to_numpy(), sheet)
            if heading or not cells.matches("").all():
                sheet._add(cells)
        return sheet

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> "Cells":
        """Return a column, which is empty if the file lacks it."""
        return self.columns.get(column_key(name)) or self.filled(name, "")

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.columns

    @property
    def header(self) -> list[str]:
        return [cells.name for cells in self.columns.values()]

    def filled(self, name: str, text: str) -> "Cells":
        return Cells(name, pa.array([text], pa.large_string()), np.zeros(len(self), np.int32), self)

    def put(self, cells: "Cells") -> None:
        self.columns[column_key(cells.name)] = cells

    def take(self, rows: Mask) -> Self:
        if rows.all():
            return self
        sheet = type(self)(self.name, self.lines[rows], self.separator)
        for key, cells in self.columns.items():
            codes = cells.codes[rows]
            is_used = np.bincount(codes, minlength=len(cells.texts)) > 0
            codes = (is_used.cumsum(dtype=np.int32) - 1)[codes]
            sheet.columns[key] = Cells(cells.name, cells.texts.filter(is_used), codes, sheet)
        return sheet

    def _add(self, cells: "Cells") -> None:
        heading, number = cells.name, 1
        while other := self.columns.get(column_key(cells.name)):
            if other.texts == cells.texts and np.array_equal(other.codes, cells.codes):
                return
            cells.name = f"{heading} ({(number := number + 1)})"
        if number > 1:
            warn(f"{self.name} repeats the heading {heading!r}. The later is {cells.name!r}.")
        self.put(cells)


@dataclass(eq=False)
class Cells:
    """One column of one file. Masks and values are for its distinct texts, and not for its rows."""

    name: str
    texts: Any  # an Arrow array
    codes: NDArray[np.int32]  # each row's position in `texts`
    sheet: Sheet
    _matched: dict[str, Mask] = field(default_factory=dict)

    @cached_property
    def counts(self) -> Rows:
        return np.bincount(self.codes, minlength=len(self.texts))

    @cached_property
    def words(self) -> list[str]:
        return list(self.texts.to_pylist())

    @cached_property
    def has_quantity(self) -> Mask:
        return ~self.matches(NO_QUANTITY)

    @property
    def has_digits(self) -> bool:
        return bool(self.matches(r".*\d.*").any())

    def matches(self, pattern: str) -> Mask:
        if pattern not in self._matched:
            self._matched[pattern] = matches(self.texts, pattern)
        return self._matched[pattern]

    def rewritten(self, name: str, texts: Any) -> Self:
        """Return a column of the same rows, with another text in place of each."""
        return type(self)(name, texts, self.codes, self.sheet)

    def by_row(self) -> list[str]:
        return [self.words[code] for code in self.codes.tolist()]

    def where(self, texts: Mask) -> str:
        """Begin a message about the first row that has one of these texts."""
        row = int(texts[self.codes].argmax())
        text = self.texts[self.codes[row]].as_py()
        return (
            f"Row {self.sheet.lines[row]} of {self.sheet.name} has {text[:40]!r} "
            f"in the column {self.name!r}"
        )


Stack = Sequence[Cells]
"""One column, through all the files."""


def spread(stack: Stack, values: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Turn a value for each text of each file into a value for each row."""
    return np.concatenate([each[cells.codes] for cells, each in zip(stack, values, strict=True)])


def number_texts(stack: Stack, masks: Sequence[Mask], exact: bool | None) -> Column:
    """Number the marked texts as classes and sites are, each under its commonest spelling."""
    texts = [text for cells in stack for text in cells.words]
    order = np.argsort(-np.concatenate([cells.counts for cells in stack]), kind="stable")
    order = order[np.concatenate(masks)[order]]
    numbers = np.full(len(texts), -1, np.int64)
    names, numbers[order] = number_names([texts[at] for at in order], [""] * len(order), exact)
    return Column("category", numbers[positions(stack)], names)


def positions(stack: Stack) -> Rows:
    """Return the position of each row's text among the texts of all the files."""
    sizes = [len(cells.texts) for cells in stack]
    return spread(stack, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]))


def matches(texts: Any, pattern: str) -> Mask:
    found = pc.match_substring_regex(texts, f"(?is)^(?:{pattern})$")
    return np.asarray(found.to_numpy(zero_copy_only=False))


def groups(texts: Any, pattern: str) -> dict[str, Any]:
    """Return what each named group matches in each text, and empty texts without a match."""
    found = pc.extract_regex(texts, f"(?i)^(?:{pattern})$")
    parts = zip(found.type, found.flatten(), strict=True)
    return {group.name: part.fill_null("") for group, part in parts}


def floats(texts: Any, valid: Mask) -> Floats:
    """Convert the valid texts, and give NaN for the others."""
    values = np.full(len(texts), np.nan)
    values[valid] = texts.filter(valid).cast(pa.float64()).to_numpy()
    return values


def tidy(text: str) -> str:
    """Remove the differences that nobody sees, and the quotes that the parser left."""
    if quoted := re.fullmatch(QUOTED, text):
        text = "".join(filter(None, quoted.groups()))
    return " ".join(unicodedata.normalize("NFC", text).translate(PLAIN_CHARACTERS).split())


def _tidied(texts: Any) -> Any:
    is_untidy = ~matches(texts, r"(?:[!-&(-<>-~][!-~]*(?: [!-~]+)*)?")
    if not is_untidy.any():
        return texts
    tidied = pa.array(map(tidy, texts.filter(is_untidy).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, is_untidy, tidied)
